"""Messages that start a TPU runtime, which a slice's hosts do together before serving a lease."""

from byways.base.address import Address
from byways.protocol.messages import Message


class StartRuntime(Message):
    """Tells a worker to start its TPU runtime. This is the first message on the instruction link.

    `Attach` follows once every host of the slice has answered.
    """

    timeout: float
    shape: str
    """The slice's `TpuShape`, as text."""
    hosts: list[Address]
    """Where the runtime of each host of the slice will listen."""
    rank: int
    """The worker's own position in `hosts`."""
    slice: int
    """The number of the virtual slice."""
    slices: int
    """How many slices start together: either one, or all of the proxy's."""
    coordinator: Address
    """The address at which the slices that start together find one another."""


class RuntimeStarted(Message):
    block: int
    """The index of this host's group of chips within the slice's grid, as the cabling fixes it."""
    problem: str | None = None
