"""The kinds of op. An op is one validated step of a client's work, such as a run or an upload.

An op is a value. It names only virtual hosts, never a worker or a connection, and holds no
callback. So it can be kept, delayed, or sent to whichever workers are behind its hosts at the time.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import ClassVar, Self

import msgspec
from msgspec.structs import replace

from byways.base.shapes import Shape
from byways.ifrt.replies import ReplyTo
from byways.protocol import storage
from byways.protocol.programs import FusedLoop, Signature
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.ops.arrays import Array, Part

Waiter = ReplyTo | int | None
"""Who is told how an op ended: a request, the handle of a client's future, or nobody."""
DISCARDED = 0
"""The handle given to a result that is not to be kept, when an op reruns after a slice's loss."""


def _only(results: list[int], wanted: Container[int]) -> list[int]:
    return [handle if handle in wanted else DISCARDED for handle in results]


class _Numbered(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    number: int = 0
    """The op's position among its client's ops, from 1. It stays the same if the op runs again."""


class Op(_Numbered, frozen=True):
    """The base class of ops. Its methods say which devices and arrays an op uses."""

    waiter: Waiter
    replayable: ClassVar[bool] = True
    """Whether ops of this kind are kept, so that they can run again after a slice is lost."""

    def device_lists(self) -> Sequence[DeviceList]:
        """The devices that the op needs. If they are lost for good, the op fails."""
        return ()

    def reads(self) -> Sequence[int]:
        return ()

    def writes(self) -> Sequence[int]:
        return ()

    def frees(self) -> Sequence[int]:
        return ()

    def made(self) -> Iterable[tuple[int, Array]]:
        """The handle and description of each array that the op writes."""
        return ()

    def only(self, wanted: Container[int]) -> Self:
        """Returns a copy of the op that discards the results whose handles are not in `wanted`."""
        return self

    def renamed(self, names: Mapping[int, int]) -> Self:
        """Returns a copy of the op in which each array handle `h` is replaced by `names[h]`.

        Only the kinds of op that `--resume` can skip implement this.
        """
        raise NotImplementedError


# Programs.


class BoundProgram(msgspec.Struct, frozen=True, gc=False):
    """A compiled program, and the devices that it runs on."""

    number: int
    signature: Signature
    binary: bytes
    device_list: DeviceList
    results: list[Array]
    key: bytes = b""
    """Under `--resume`: a hash of everything that decides the results, except for the arguments."""


class Run(Op, frozen=True):
    """Run a compiled program once, or, with `fused_loop`, several times, each feeding the next."""

    program: BoundProgram
    arguments: list[int]
    results: list[int]
    kept: list[int]
    """The indices of arguments that the program would donate, but that the client keeps."""
    fused_loop: FusedLoop | None = None

    def device_lists(self) -> Sequence[DeviceList]:
        return (self.program.device_list,)

    def reads(self) -> Sequence[int]:
        return self.arguments

    def writes(self) -> Sequence[int]:
        return self.results

    def made(self) -> Iterable[tuple[int, Array]]:
        return zip(self.results, self.program.results, strict=True)

    def only(self, wanted: Container[int]) -> Self:
        return replace(self, results=_only(self.results, wanted))

    def renamed(self, names: Mapping[int, int]) -> Self:
        arguments, results = [names[h] for h in self.arguments], [names[h] for h in self.results]
        return replace(self, arguments=arguments, results=results)

    def keeping(self, arrays: Container[int]) -> Self:
        """The same run, but one that donates none of `arrays`."""
        donated = self.program.signature.donated
        kept = [i for i in donated if self.arguments[i] in arrays and i not in self.kept]
        return replace(self, kept=self.kept + kept) if kept else self

    @property
    def calls(self) -> int:
        return 1 if self.fused_loop is None else self.fused_loop.length

    def frees(self) -> list[int]:
        return [self.arguments[i] for i in self.program.signature.donated if i not in self.kept]


class Unload(Op, frozen=True):
    """Have the workers drop a compiled program."""

    program: BoundProgram


class Function(msgspec.Struct, frozen=True, gc=False):
    """A pickled colocated Python function, and the devices on whose hosts it runs."""

    number: int
    name: str
    code: bytes
    device_list: DeviceList
    parameters: list[Array]
    results: list[Array]


class ColocatedCall(Op, frozen=True):
    """Call a colocated Python function on each of its hosts, in a process beside the worker."""

    function: Function
    stream: int
    arguments: list[int]
    results: list[int]

    def device_lists(self) -> Sequence[DeviceList]:
        return (self.function.device_list,)

    def reads(self) -> Sequence[int]:
        return self.arguments

    def writes(self) -> Sequence[int]:
        return self.results

    def made(self) -> Iterable[tuple[int, Array]]:
        return zip(self.results, self.function.results, strict=True)

    def only(self, wanted: Container[int]) -> Self:
        return replace(self, results=_only(self.results, wanted))


class DropFunction(Op, frozen=True):
    """Have the hosts that were sent a colocated Python function forget it."""

    replayable = False
    function: int


# Arrays.


class Make(Op, frozen=True):
    """The base class of the ops that make one array."""

    handle: int
    array: Array

    def device_lists(self) -> Sequence[DeviceList]:
        return (self.array.device_list,)

    def writes(self) -> Sequence[int]:
        return (self.handle,)

    def made(self) -> Iterable[tuple[int, Array]]:
        return ((self.handle, self.array),)

    def renamed(self, names: Mapping[int, int]) -> Self:
        return replace(self, handle=names[self.handle])


class HostBuffer(msgspec.Struct, frozen=True, gc=False):
    """A buffer that the client uploads, and the indices of the shards that it fills."""

    handle: int
    shape: Shape
    strides: Shape | None
    size: int | None
    shards: Sequence[int]


class Upload(Make, frozen=True):
    """Make an array from bytes that the client sends."""

    buffers: list[HostBuffer]


class Constant(Make, frozen=True):
    """Make an array that has the same few bytes in every shard."""

    data: bytes


class Move(Make, frozen=True):
    """Make an array from parts of other arrays: a copy, alias, remap or reshard."""

    shards: Sequence[Sequence[Part]]

    def device_lists(self) -> Sequence[DeviceList]:
        return [
            self.array.device_list,
            *(part.array.device_list for parts in self.shards for part in parts),
        ]

    def reads(self) -> Sequence[int]:
        return [part.handle for parts in self.shards for part in parts]

    def renamed(self, names: Mapping[int, int]) -> Self:
        shards = [[p._replace(handle=names[p.handle]) for p in parts] for parts in self.shards]
        return replace(self, handle=names[self.handle], shards=shards)


class Alias(Move, frozen=True):
    """Make an array that is one whole shard of another array, on the same device."""

    @property
    def part(self) -> Part:
        return self.shards[0][0]


class Bitcast(Make, frozen=True):
    """Make an array that has the bytes of another array, read as another type or shape."""

    source_handle: int
    source: Array

    def reads(self) -> Sequence[int]:
        return (self.source_handle,)

    def renamed(self, names: Mapping[int, int]) -> Self:
        return replace(self, handle=names[self.handle], source_handle=names[self.source_handle])


class Pack(Make, frozen=True):
    """Join the bytes of many small arrays into one, so that the client fetches them at once."""

    device_list: DeviceList
    sources: list[int]
    shards: list[int]
    """For each shard of the joined array, the index of the shard that it takes from each source."""

    def device_lists(self) -> Sequence[DeviceList]:
        return (self.device_list,)

    def reads(self) -> Sequence[int]:
        return self.sources

    def renamed(self, names: Mapping[int, int]) -> Self:
        return replace(self, handle=names[self.handle], sources=[names[h] for h in self.sources])


class Unpack(Op, frozen=True):
    """Make many small arrays from one uploaded array of their bytes."""

    pack: int
    device_list: DeviceList
    results: list[int]
    """The handle for each array whose bytes are in `pack`, or `DISCARDED` to skip that array."""
    leaves: list[Array]

    def device_lists(self) -> Sequence[DeviceList]:
        return (self.device_list,)

    def reads(self) -> Sequence[int]:
        return (self.pack,)

    def writes(self) -> Sequence[int]:
        return list(filter(None, self.results))

    def made(self) -> Iterable[tuple[int, Array]]:
        return (pair for pair in zip(self.results, self.leaves, strict=True) if pair[0])

    def only(self, wanted: Container[int]) -> Self:
        return replace(self, results=_only(self.results, wanted))

    def renamed(self, names: Mapping[int, int]) -> Self:
        return replace(self, pack=names[self.pack], results=[h and names[h] for h in self.results])


class Adopt(Op, frozen=True):
    """Make arrays that share the buffers of the arrays `sources` of another session, `owner`.

    This op cannot run again after a slice is lost, since those arrays may be gone by then.
    """

    handles: list[int]
    arrays: list[Array]
    owner: int
    sources: list[int]

    def device_lists(self) -> Sequence[DeviceList]:
        return [array.device_list for array in self.arrays]

    def writes(self) -> Sequence[int]:
        return self.handles

    def made(self) -> Iterable[tuple[int, Array]]:
        return zip(self.handles, self.arrays, strict=True)


class Free(Op, frozen=True):
    """Free arrays on whichever of their hosts are left. A lost slice never fails this op."""

    replayable = False
    device_list: DeviceList
    handles: list[int]

    def frees(self) -> Sequence[int]:
        return self.handles


class Await(Op, frozen=True):
    """Tell the waiter when these arrays are ready, or have failed."""

    handles: dict[DeviceList, list[int]]
    program: str | None = None
    """The name of the program that made the arrays, for the error message after a loss."""

    def device_lists(self) -> Sequence[DeviceList]:
        return list(self.handles)

    def reads(self) -> Sequence[int]:
        return [handle for handles in self.handles.values() for handle in handles]


class Fetch(Op, frozen=True):
    """Fetch a shard from the first host of `device_list`, as the client's host buffer `buffer`."""

    waiter: ReplyTo | None
    """The request to reply to, or None if the bytes go on the client plugin's own connection."""
    handle: int
    device_list: DeviceList
    strides: Shape | None
    buffer: int
    staged: int
    """The handle under which the worker keeps a large shard until the client has read it.

    It is 0 for a small shard, whose bytes come with the worker's answer.
    """
    program: str | None
    position: int = 0
    """The shard's index among those of the array's shards that are on the same host."""
    is_push: bool = False
    """Whether the client's plugin asked for the shard in advance, guessing that it will be read."""

    def device_lists(self) -> Sequence[DeviceList]:
        return (self.device_list,)

    def reads(self) -> Sequence[int]:
        return (self.handle,)


# Storage.


class Save(Op, frozen=True):
    """Write arrays to a checkpoint."""

    sources: list[DeviceList]
    shares: dict[int, list[storage.Writing]]
    """Maps each host's number to the parts of the arrays that it writes."""
    arrays: list[storage.Written]

    def device_lists(self) -> Sequence[DeviceList]:
        return self.sources

    def reads(self) -> Sequence[int]:
        return [writing.handle for share in self.shares.values() for writing in share]


class Restore(Op, frozen=True):
    """Make arrays by reading them from a checkpoint."""

    targets: dict[int, Array]
    """The arrays to make, by handle."""
    shares: dict[int, list[storage.Reading]]
    """Maps each host's number to the parts of the arrays that it reads."""

    def device_lists(self) -> Sequence[DeviceList]:
        return [array.device_list for array in self.targets.values()]

    def writes(self) -> Sequence[int]:
        return list(self.targets)

    def made(self) -> Iterable[tuple[int, Array]]:
        return self.targets.items()

    def only(self, wanted: Container[int]) -> Self:
        shares = {
            host: readings
            for host, share in self.shares.items()
            if (readings := [reading for reading in share if reading.handle in wanted])
        }
        targets = {handle: array for handle, array in self.targets.items() if handle in wanted}
        return replace(self, targets=targets, shares=shares)


class Trace(msgspec.Struct, frozen=True, gc=False):
    """The settings of one profiler trace."""

    number: int
    folder: str
    max_hosts: int | None
    host_level: int
    seconds: float | None


class ToggleTrace(Op, frozen=True):
    """Start a trace on the available hosts, or stop and write the trace if it is running."""

    replayable = False
    trace: Trace


class DropTrace(Op, frozen=True):
    """Stop a trace if it is still running, without waiting for the workers."""

    replayable = False
    trace: int


# Repair, and resuming a run.


class Hash(Await, frozen=True):
    """Have the workers hash arrays whose contents do not follow from their op's inputs.

    `--resume` identifies such an array, like one read from a checkpoint, by the hash of its bytes.
    """

    shards: dict[int, list[tuple[int, list[int]]]] = {}
    """Maps each host's number to what it hashes: pairs of an array's handle and shard indices.

    An index counts among the array's shards on that host. Only one replica of a shard is listed.
    """


class Load(Make, frozen=True):
    """Make a lost or skipped array from the safe copy that was saved of it."""

    replayable = False


class SaveObject(ColocatedCall, frozen=True):
    """Save a colocated Python object's state on each host into an array, for a snapshot."""

    replayable = False
