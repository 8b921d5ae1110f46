"""The seam between Byways and JAX. Private JAX and jaxlib names appear only in this package.

Outside it, a shard is a NumPy array of unsigned integers as wide as its real elements.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy.typing as npt

from byways.link.address import Address
from byways.link.programs import Binary, Description, Signature, Source

Shard = npt.NDArray[Any]
DeviceArray = Any
"""One host's shards of an array, in the form that a program takes and returns."""
Caller = Callable[..., tuple[Any, ...]]
"""Takes a host callback's index and arguments, and has the client run it."""


class Port(Protocol):
    """A parameter or result of a loaded program."""

    fit: object
    """A result can be passed as it is to a parameter whose `fit` is the same object."""

    def place(self, shards: Sequence[Shard]) -> DeviceArray:
        """The shards are never written to, even if the program takes this argument."""

    def view(self, array: DeviceArray, position: int) -> Shard:
        """The shard stays valid, whatever later happens to the array."""


class Loaded(Protocol):
    parameters: Sequence[Port]
    results: Sequence[Port]

    def run(self, arguments: list[DeviceArray], launch: int) -> list[DeviceArray]:
        """Run to the end. Every member of a gang passes the same `launch`."""

    def fault(self) -> Exception | None:
        """From another thread: the error of a local device that the others would wait for."""


class Runner(Protocol):
    """This host's part in one formation of a gang."""

    endpoint: Address | None

    def connect(self) -> None:
        """Return once every member has called this."""

    def load(self, binary: Binary, signature: Signature, caller: Caller) -> Loaded: ...

    def watch(self, endpoints: Collection[Address], timeout: float) -> None:
        """From another thread: make the run fail if the network goes silent for `timeout`."""

    def abort(self, endpoints: Collection[Address]) -> None:
        """From another thread: make the run fail now. May have to be repeated."""


class Platform(Protocol):
    target: str
    """Names what a compiled program depends on, beyond its source and options."""

    def compile(self, source: Source) -> tuple[Binary, Description]: ...

    def runner(
        self, members: Sequence[tuple[int, int]], rank: int, host: str, rendezvous: str | None
    ) -> Runner:
        """`members` gives each device's rank and local index. One host needs no rendezvous."""

    def collect(self) -> None:
        """Release what the runtime has put off releasing."""


def load_platform(devices: int) -> Platform:
    """Call this before anything else imports jax."""
    from byways.worker.platforms.cpu import CpuPlatform

    return CpuPlatform(devices)
