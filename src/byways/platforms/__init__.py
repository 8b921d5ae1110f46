"""The interface between Byways' servers and JAX, whose private names they use only here.

Outside this package, a shard in host memory is a NumPy array of unsigned integers as wide as its
real elements, and a shard in an accelerator's memory is opaque.
"""

import enum
import importlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import numpy.typing as npt

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.base.shapes import Box, Shape
from byways.ifrt.versions import if_untested
from byways.platforms.keyvalues import KeyValues
from byways.platforms.remedies import CHANGED_INTERFACE
from byways.protocol.hardware import Hardware
from byways.protocol.programs import Binary, Description, Signature, Source
from byways.protocol.runtimes import StartRuntime

Shard = npt.NDArray[Any]
DeviceArray = Any
"""One host's shards of an array, in the form that a program takes and returns."""
Launched = tuple[list[DeviceArray], Callable[[], object]]
"""A run's results, and a function that waits for the run to end and raises its error, if any."""
Caller = Callable[..., tuple[Any, ...]]
"""A function that has the client run a host callback, given the callback's index and arguments."""
Obtain = Callable[[str, str, Callable[[bytes], Any], Callable[[], tuple[Any, bytes]]], Any]
"""A function that returns a program's executable, which only one worker has to compile.

It takes a cache key, the program's name, a function that loads another worker's serialized
executable, and a function that compiles and returns both the executable and the bytes to share.
"""
_RAW = {0: "u1", 1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


def raw_dtype(itemsize: int) -> np.dtype[Any]:
    return np.dtype(_RAW[itemsize])


class DeviceShard(Protocol):
    """One holder's reference to a shard in device memory, which may still be being written."""

    device: int
    """The index of the shard's device on this host."""
    shape: Shape
    itemsize: int

    def share(self) -> "DeviceShard":
        """A new reference to this shard. While a shard has several, donating it makes a copy."""

    def pending(self) -> Callable[[], None] | None:
        """A function that waits until the shard is written, or None if it is written already."""

    def to_host(self, box: Box | None = None) -> Callable[[], Shard]:
        """A function that copies the region `box` of the shard, or all of it, to host memory.

        That function may wait. The caller may drop this reference meanwhile: a donation of the
        shard waits for the copy.
        """

    def stream(self, boxes: Iterable[Box]) -> Iterator[Shard]:
        """Yield a host copy of each box in turn. A few copies are started ahead of the reader."""

    def reinterpret(
        self, source_order: Shape | None, dtype: str, shape: Shape, order: Shape | None
    ) -> "DeviceShard":
        """Bitcast the shard to another `dtype` and `shape`. This may wait.

        `source_order` and `order` list the axes of the shard and of the result from major to minor.
        None means row-major.
        """


AnyShard = Shard | DeviceShard


class Draft(Protocol):
    """A shard that one thread is assembling on a device, piece by piece."""

    def write(self, source: AnyShard, box: Box | None, into: Box | None) -> None:
        """Queue a copy of `source` into the box `into` of the draft.

        `source` is a dense shard in host memory, or a shard on any local device, of which only
        `box` is copied. A box of None means the whole shard.

        This waits while many earlier copies are unfinished.
        """

    def finish(self) -> DeviceShard:
        """Return the assembled shard, which has zeros wherever nothing was written."""


class Port(Protocol):
    """A parameter or result of a loaded program."""

    fit: object
    """Identifies the layout that the port's arrays have.

    A result can be passed without conversion to a parameter with the same `fit`.
    """
    copies: bool
    """Whether `view` has to copy the shard, and so is slow."""

    def place(self, shards: Sequence[AnyShard]) -> DeviceArray:
        """Make a program's argument from this host's `shards` of an array.

        Other holders of the shards can still use them, even if the program donates the argument.
        """

    def view(self, array: DeviceArray, position: int) -> AnyShard:
        """One local shard of `array`. It stays valid whatever later happens to the array."""


class Loaded(Protocol):
    """A program that is loaded on this host's devices, and ready to launch."""

    parameters: Sequence[Port]
    results: Sequence[Port]

    def reserve(self) -> None:
        """Reserve what the program's first run needs, such as file descriptors, or raise.

        Each of the program's hosts calls this before it tells the proxy that the run can go ahead.
        """

    def launch(self, arguments: list[DeviceArray], launch: int) -> Launched:
        """Start a run. `launch` is the run's id, which must be the same on all of its hosts."""

    def fault(self, results: list[DeviceArray]) -> Exception | None:
        """The error of a local device on which the run with these `results` has failed, or None.

        The run's other devices would wait for that device for ever. So this is called from another
        thread than the one that waits for the run.
        """


class Activity(enum.Enum):
    """What an accelerator's collective run is doing, as far as that can be seen from outside."""

    WORKING = "It is computing, or waiting for a host callback."
    WAITING = "It may be waiting for another host."
    DEADLOCKED = "Some of this host's devices wait for one that has given up."


class Runner(Protocol):
    """Loads programs for one list of devices on this host, and can abort their runs.

    It lasts for one attempt of those devices' hosts to connect. After a failure, a new one is made.
    """

    endpoint: Address | None

    def connect(self) -> None:
        """Connect to the devices' other hosts. This may wait until all of them have called it."""

    def load(self, binary: Binary, signature: Signature, caller: Caller) -> Loaded: ...

    def withdraw(self) -> None:
        """Release what `Loaded.reserve` set aside, since the program will not run."""

    def watch(self, endpoints: Collection[Address], timeout: float) -> None:
        """Make the current run fail if the network to `endpoints` is silent for `timeout` seconds.

        The caller is not the thread that runs the program.
        """

    def activity(self) -> Activity:
        """What the current run is doing. Another thread asks about once a second."""

    def abort(self, endpoints: Collection[Address]) -> None:
        """Make the current run fail. Another thread calls this repeatedly, until the run ends."""

    def close(self) -> None:
        """Release the runner's resources, once none of its programs is running."""


@dataclass(frozen=True)
class Meeting:
    """What this host needs in order to connect to the other hosts behind one list of devices."""

    members: Sequence[tuple[int, int]]
    """For each device in the list: the index of its host in `hosts`, and its index on that host."""
    hosts: Sequence[int]
    """The proxy's number for each of the devices' hosts. A host's index here is its rank."""
    rank: int
    name: tuple[int, ...]
    """The id of this attempt to connect, which is the same on every host and is never reused."""
    ip: str
    keyvalues: KeyValues
    obtain: Obtain


class Platform(Protocol):
    """The interface to a worker's devices, which each of CPU, CUDA and TPU implements."""

    hardware: Hardware
    ordered: bool
    """Whether all runs on a device, even other clients', must launch in the proxy's order."""
    in_flight: int
    """How many runs may be launched on one list of devices before the first of them has ended."""
    disposable: bool
    """Whether each list of several devices gets its own PJRT client, kept alive by its arrays."""
    own_memory: bool
    """Whether devices have memory of their own. If not, all shards are in host memory."""
    spent: bool
    """Whether the worker must restart before it can be leased to a proxy again."""

    def enlist(self, host: int, devices: Sequence[int], ip: str) -> None:
        """Tell the platform that a proxy has just leased this worker, as its host number `host`.

        `devices` has the number of devices on each of that proxy's hosts, by host number.
        """

    def runner(self, meeting: Meeting) -> Runner: ...

    def draft(self, device: int, dtype: str, shape: Shape) -> Draft:
        """Begin assembling a shard on a device. This may wait. Only for `own_memory` platforms."""

    def collect(self) -> None:
        """Free the buffers and clients whose release the runtime has deferred."""

    def fatal_error(self) -> str | None:
        """Why this process can no longer use its devices, or None if it can.

        Workers ask only platforms that have `own_memory`.
        """


@runtime_checkable
class SlicePlatform(Protocol):
    """A platform whose runtime all hosts of a slice must start together."""

    runtime_ports: tuple[int, ...]

    def start_runtime(self, start: StartRuntime) -> int:
        """Start the runtime, and return this host's position in the slice, as its chips tell.

        This waits for the slice's other hosts, perhaps for ever.
        """


class Builder(Protocol):
    """Compiles programs on the head, which has none of the devices that they will run on."""

    target: str
    """Identifies what a compiled program depends on besides its source and options.

    Examples are the jaxlib version and the processor's features.
    """

    def compile(self, source: Source) -> tuple[Binary, Description]: ...


def load_platform(name: str, devices: int) -> Platform:
    """Load a worker's platform. Call this or `load_builder` before anything else imports jax."""
    return cast(Platform, _open(name, "open_platform", devices))


def load_builder(name: str) -> Builder:
    return cast(Builder, _open(name, "open_builder"))


def _open(name: str, function: str, *arguments: Any) -> Any:
    try:
        return getattr(importlib.import_module(f"{__name__}.{name}.platform"), function)(*arguments)
    except CHANGED_INTERFACE as error:
        if note := if_untested():
            raise BywaysError(f"cannot use the {name} platform: {error!r}. {note}") from error
        raise
