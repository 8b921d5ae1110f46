"""What a proxy tells its workers. They answer with `reports.py`, and send bytes with `bulk.py`.

A *host slot* is one worker's time as one virtual host: a replacement gets a new slot number.
A *session* is one client. Array handles, gangs and programs all belong to a session.
"""

import msgspec

from byways.base.address import Address
from byways.base.errors import Failure
from byways.base.shapes import Box, Shape
from byways.protocol.messages import Message
from byways.protocol.programs import FusedLoop, Signature
from byways.protocol.readings import Holding

PROXY_HOST_SLOT = 0
INLINE_BYTES = 16 << 10
"""Data up to this size travels among the instructions. Larger data takes a bulk link."""


# The first message on a link to a worker.


class Attach(Message):
    """Opens the instruction link. The worker serves this lease until the link ends."""

    lease: str
    name: str
    timeout: float
    host: int
    """The worker's number among the proxy's hosts."""
    devices: list[tuple[int, int]]
    """The proxy's hosts, run-length encoded: pairs of a number of hosts and the devices on each."""
    grace: float = 0.0
    """For how many seconds the proxy wants a preempted worker to keep serving."""


class Carry(Message):
    """Opens a bulk link, from the proxy or from another worker."""

    lease: str
    sender: str
    """The sending worker's lease. It is empty if the sender is the proxy."""
    origin: str = ""
    """The sending worker's name. If it is set, this link replaces that worker's previous link."""


# Instructions about the whole worker.


class Ping(Message):
    pass


class Peers(Message):
    """Says where other workers are: before the first transfer to them, or once they are placed."""

    host_slots: list[tuple[int, Address, str]]
    """Each host slot's number, address and lease."""


class Lost(Message):
    """Tells a worker that these host slots are lost, so that work which needs them fails."""

    host_slots: list[int]
    lease: str | None
    error: Failure


class Measure(Message):
    """Asks a worker for its memory use and its unfinished work. The answer is `Usage`."""

    query: int
    holdings: list[Holding]
    copies: dict[int, list[int]] = msgspec.field(default_factory=dict)
    """For each session number, the handles under which this worker holds repair's safe copies."""
    published: int = 0
    """The session that holds the published arrays."""


class Reach(Message):
    """Asks a worker to test its connections to other workers. The answer is `Reached`."""

    query: int
    peers: list[tuple[Address, str]]
    """The address and lease of each worker to dial."""
    timeout: float


class Sabotage(Message):
    """Inject a fault: the worker freezes or kills itself."""

    freeze: bool
    thaw_after: float | None


class Dismiss(Message):
    """Answers `Notice`: the worker may exit, since it holds the only copy of no array."""


class CloseSession(Message):
    session: int


# Instructions within a session.


class Scoped(Message):
    """The base of the messages that belong to one client's session."""

    session: int


class Held(Message):
    """Part of a shard that this worker holds."""

    handle: int
    position: int
    box: Box | None = None
    into: Box | None = None


class Arriving(Message):
    """Part of a shard that the proxy or another worker sends."""

    transfer: int
    host_slot: int
    shape: Shape
    strides: Shape | None = None
    into: Box | None = None


class Residence(msgspec.Struct, array_like=True):
    """Which of a host's accelerators hold an array's shards."""

    dtype: str
    devices: list[int]
    """For each of this host's shards, its device's index on the host."""


class Assemble(Scoped):
    """Make this host's shards of an array, out of pieces that it holds or is sent.

    An `itemsize` of 0 means that the elements are opaque: strings or tokens.
    """

    handle: int
    itemsize: int
    shapes: list[Shape]
    shards: list[list[Held | Arriving]]
    """Each shard's pieces. On an accelerator, a shard with none is all zeros."""
    residence: Residence | None = None
    """The accelerators to put the shards on. With None, the shards are made in host memory."""


class Bitcast(Scoped):
    handle: int
    source: int
    source_order: Shape | None
    itemsize: int
    shape: Shape
    order: Shape | None
    dtype: str


class Send(Scoped):
    """Send a shard, or the part of it in `box`, to the worker in `host_slot`."""

    handle: int
    position: int
    box: Box | None
    host_slot: int
    transfer: int


class Deliver(Scoped):
    """Gives a worker the bytes of a transfer that is too small to need a bulk link."""

    transfer: int
    data: bytes


class FailTransfer(Scoped):
    transfer: int
    error: Failure


class Free(Scoped):
    handles: list[int]


class Await(Scoped):
    """Wait for these arrays, and answer `query` with `Done`, which has the error if one failed."""

    query: int
    handles: list[int]


class Inspect(Scoped):
    """Answer with `Inspected` once each of these arrays is ready or has failed."""

    query: int
    handles: list[int]


class Fetch(Scoped):
    """Answer with a small shard's bytes, or keep a large shard under handle `staged` for `Read`."""

    query: int
    handle: int
    strides: Shape | None
    staged: int
    position: int = 0


class Form(Scoped):
    """Create a gang. Every member gets the same message; a host's rank is its index in `hosts`."""

    gang: int
    host_slots: list[int]
    members: list[tuple[int, int]]
    """For each of the gang's devices: its host's rank, and its index on that host."""
    hosts: list[int]


class Load(Scoped):
    """Give a gang a program, whose `Binary` arrives as a transfer."""

    gang: int
    program: int
    signature: Signature
    transfer: int


class Unload(Scoped):
    gang: int
    program: int


class Launch(Scoped):
    """Run a program. The message is the same for every member, and so is encoded once."""

    gang: int
    program: int
    launch: int
    arguments: list[int]
    results: list[int]
    kept: list[int]
    """Indices of the arguments that the program would donate, but that the client keeps."""
    query: int
    """The query to answer with `Done` when the run ends, or 0 for no answer."""
    fused_loop: FusedLoop | None = None
    """Set if the program runs several times. The runs have consecutive numbers up to `launch`."""


class Retire(Scoped):
    """End a gang once its last run has finished."""

    gang: int


class Verdict(Scoped):
    """The outcome of a gang's vote, sent once every member has voted."""

    gang: int
    error: Failure | None
    endpoints: list[Address]


class Halt(Scoped):
    """Tells a gang member that another failed in `launch`: finish earlier launches, then stop."""

    gang: int
    launch: int


class Resume(Scoped):
    """Form a halted gang again. Its unfinished collective launches before `launch` fail."""

    gang: int
    launch: int
    error: Failure


class Entry(Scoped):
    """A value from the key-value store through which a gang's members find one another."""

    gang: int
    epoch: int
    key: str
    value: bytes


# fmt: off
Instruction = (
    Ping | Peers | Lost | Measure | Sabotage | CloseSession | Assemble | Bitcast | Send | Deliver
    | FailTransfer | Free | Await | Fetch | Form | Load | Unload | Launch | Retire | Verdict | Halt
    | Resume | Entry | Reach | Dismiss | Inspect
)
# fmt: on
