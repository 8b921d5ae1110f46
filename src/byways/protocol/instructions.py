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
    """The proxy's first message on the link that carries its instructions to a worker.

    The worker then works for this proxy, under the lease with id `lease`, until the link ends.
    """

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
    """The first message on a link that carries large data to a worker, from the proxy or a peer."""

    lease: str
    sender: str
    """The sending worker's lease. It is empty if the sender is the proxy."""
    origin: str = ""
    """The sending worker's name. If it is set, this link replaces that worker's previous link."""


# Instructions about the whole worker.


class Ping(Message):
    pass


class Peers(Message):
    """Gives a worker the addresses of other workers, so that it can send data to them."""

    host_slots: list[tuple[int, Address, str]]
    """For each worker: the number by which instructions name it, its address and its lease's id."""


class Lost(Message):
    """Tells a worker that the workers in `host_slots` are lost, so work that needs them fails."""

    host_slots: list[int]
    lease: str | None
    error: Failure


class Measure(Message):
    """Asks a worker for its memory use and its unfinished work. The answer is `Usage`."""

    query: int
    holdings: list[Holding]
    copies: dict[int, list[int]] = msgspec.field(default_factory=dict)
    """For each session number, the handles of the safe copies of its arrays that this worker
    holds in case a slice is lost."""
    published: int = 0
    """The number of the session that owns the arrays which clients have published to share."""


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
    """Tells a preempted worker that it may exit, since no array would be lost with it."""


class CloseSession(Message):
    session: int


# Instructions within a session.


class Scoped(Message):
    """The base of the messages that belong to one client's session."""

    session: int


class Held(Message):
    """A piece of a new shard, to be copied from an array that this worker holds already.

    The source is this host's `position`th shard of the array `handle`. `box` is the region to read
    there, and `into` is the region to fill in the new shard.
    """

    handle: int
    position: int
    box: Box | None = None
    into: Box | None = None


class Arriving(Message):
    """A piece of a new shard, whose bytes the proxy or another worker sends as `transfer`.

    `into` is the region that the piece fills in the new shard.
    """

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
    """Tells a worker to send a shard, or its region `box`, to the worker numbered `host_slot`.

    The shard is this host's `position`th shard of the array `handle`.
    """

    handle: int
    position: int
    box: Box | None
    host_slot: int
    transfer: int


class Deliver(Scoped):
    """Gives a worker the bytes that it expects under the id `transfer`, if they are few.

    Larger data comes in chunks, on the separate link for bulk data.
    """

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
    """Asks a worker for the bytes of its `position`th shard of the array `handle`.

    A small shard comes in the answer. A large one is set aside under the handle `staged`, and the
    proxy then asks for it piece by piece with `Read`.
    """

    query: int
    handle: int
    strides: Shape | None
    staged: int
    position: int = 0


class Form(Scoped):
    """Creates a gang: a set of hosts that run programs together on one list of devices.

    Every member gets the same message. A host's rank is its index in `hosts`.
    """

    gang: int
    host_slots: list[int]
    members: list[tuple[int, int]]
    """For each device that the programs run on, in order: its host's index in `hosts`, and its own
    index among that host's devices."""
    hosts: list[int]


class Load(Scoped):
    """Loads a compiled program on the group of hosts, numbered `gang`, that will run it.

    The program's `Binary` is sent separately, under the id `transfer`.
    """

    gang: int
    program: int
    signature: Signature
    transfer: int


class Unload(Scoped):
    gang: int
    program: int


class Launch(Scoped):
    """Tells a worker to run a loaded program on the arrays whose handles are `arguments`.

    Every host that takes part gets the same message, so the proxy encodes it only once.
    """

    gang: int
    program: int
    launch: int
    arguments: list[int]
    results: list[int]
    kept: list[int]
    """Indices of the arguments that the program would donate, but that the client keeps."""
    query: int
    """The id to put in the `Done` that the worker sends when the run ends, or 0 to send none."""
    fused_loop: FusedLoop | None = None
    """Set if the program is to run several times, each run feeding the next. The runs have
    consecutive numbers, of which `launch` is the last."""


class Retire(Scoped):
    """Disbands a gang, a set of hosts that run programs together, once its last run has ended."""

    gang: int


class Verdict(Scoped):
    """Tells the hosts that run a program together that each has sent its `Vote` on their next step.

    They take the step unless `error` has one host's failure. `endpoints` has the addresses, if any,
    that the hosts gave for connecting to one another.
    """

    gang: int
    error: Failure | None
    endpoints: list[Address]


class Halt(Scoped):
    """Tells a host that another, with which it runs programs, has failed in the run `launch`.

    The host finishes its earlier runs, and then stops until `Resume`.
    """

    gang: int
    launch: int


class Resume(Scoped):
    """Tells hosts that stopped after a failed run to connect to one another again, and go on.

    Their unfinished runs that have collectives and a number below `launch` fail with `error`.
    """

    gang: int
    launch: int
    error: Failure


class Entry(Scoped):
    """A value from the proxy's key-value store, through which the hosts that will run programs
    together find one another."""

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
