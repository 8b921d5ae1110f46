"""Takes one client's programs through the compiler, and measures how long the client waits."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from byways.base.errors import Failure, FailureError
from byways.ifrt.replies import ReplyTo
from byways.ifrt.versions import ClientJaxlib
from byways.protocol.messages import Buffer
from byways.protocol.programs import Description, Source
from byways.proxy.core.cluster.device_lists import DeviceList, DeviceLists
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.ops.reply_queue import ReplyQueue
from byways.proxy.core.services.builds import Scratch
from byways.proxy.core.services.precompiled import read_executable

T = TypeVar("T")


class CompiledProgram(NamedTuple):
    """What the compiler returns: a program's description, and the binary that workers load."""

    description: Description
    binary: bytes
    fingerprint: bytes
    key: bytes = b""
    """The hash by which `--resume` recognizes the program in a later run. Unlike `fingerprint`, it
    ignores source locations."""


Then = Callable[[ReplyTo, CompiledProgram, DeviceList], None]


class Compiler(Scratch, Protocol):
    """What the proxy's core needs of the compiler processes."""

    def compile(
        self, client: int, source: Source, callback: Callable[[CompiledProgram | Failure], None]
    ) -> None:
        """Compile `source` in the background, and call `callback` with the outcome."""

    def aside(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """Run `work` on another thread, and call `then` with its result on the proxy's thread.

        `work` must not raise, or touch the proxy's state.
        """

    def forget(self, client: int) -> None:
        """Cancel the compilations that only this client wants, since it has left."""


class Compiling:
    """One client's compilations. An error in any step becomes the reply to the request.

    If the client's jaxlib may differ from the cluster's, the error says so.
    """

    def __init__(
        self,
        client: int,
        compiler: Compiler,
        device_lists: DeviceLists,
        uploads: Uploads,
        reply_queue: ReplyQueue,
        guard: Callable[..., None],
        clock: Callable[[], float],
    ) -> None:
        """Set up compilation for the client whose session has the number `client`.

        Each background step's callback goes through `guard`, which skips it if the client has left.
        """
        self._client, self._compiler, self._device_lists = client, compiler, device_lists
        self._uploads, self._reply_queue, self._guard = uploads, reply_queue, guard
        self._clock = clock
        self.on_compiled: Callable[[str, float], None] = lambda *_: None
        """Called with a compiled program's name, and the seconds that the client waited for it."""
        self.under_way: dict[int, tuple[float, DeviceList]] = {}
        """The start time and devices of each unfinished compilation, by `id()` of its `ReplyTo`."""
        self._waits: dict[int, float] = {}
        self._counted = 0.0
        self.jaxlib = ClientJaxlib()
        self.config = ""
        """The devices to compile for: XLA's description of a GPU, or a slice's `TpuShape`."""
        self.tiled = False
        """Whether the devices use tiled layouts, which only the compiler can choose."""

    def compile(
        self, reply_to: ReplyTo, source: Source, device_list: DeviceList, then: Then
    ) -> None:
        source = msgspec.structs.replace(source, config=self.config)

        def compiled(program: CompiledProgram) -> None:
            self.on_compiled(program.description.signature.name, self._clock() - began)
            then(reply_to, program, device_list)

        def ended(outcome: CompiledProgram | Failure) -> None:
            self._count()
            self.under_way.pop(id(reply_to), None)
            self._next_step(reply_to, compiled)(outcome)

        self._count()
        self.under_way[id(reply_to)] = (began := self._clock()), device_list
        self._compiler.compile(self._client, source, ended)

    def take_waits(self) -> dict[int, float]:
        """How long the client has waited for the compiler since this was last called.

        Each key is a bit mask of the slices that the awaited programs are for.
        """
        self._count()
        waits, self._waits = self._waits, {}
        return waits

    def _count(self) -> None:
        since, self._counted, slices = self._counted, self._clock(), 0
        for _, device_list in self.under_way.values():
            slices |= device_list.mask
        if slices:
            self._waits[slices] = self._waits.get(slices, 0.0) + self._counted - since

    def receive(self, reply_to: ReplyTo, buffer: int, offered: set[int], then: Then) -> None:
        """Load a precompiled executable, which the client uploads as host buffer `buffer`."""

        def arrived(pieces: list[Buffer]) -> None:
            reading = functools.partial(read_executable, pieces, offered)
            self._compiler.aside(reading, self._next_step(reply_to, was_read))

        def was_read(found: tuple[tuple[int, ...], Source]) -> None:
            self.compile(reply_to, found[1], self._device_lists.of(found[0]), then)

        self._uploads.collect(buffer, self._next_step(reply_to, arrived))

    def close(self) -> None:
        self._compiler.forget(self._client)

    def _next_step(
        self, reply_to: ReplyTo, step: Callable[[T], None]
    ) -> Callable[[T | Failure], None]:
        def take(outcome: T | Failure) -> None:
            try:
                if isinstance(outcome, Failure):
                    raise FailureError(outcome)
                step(outcome)
            except FailureError as error:
                self._reply_queue.reply(reply_to, self.jaxlib.explain(error.failure))

        return functools.partial(self._guard, take)
