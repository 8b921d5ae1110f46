"""What a proxy tells its workers, what they answer, and what they send each other.

A *host slot* is one worker's time as one virtual host: a replacement gets a new slot number.
A *session* is one client. Array handles, gangs and programs all belong to a session.
"""

import msgspec

from byways.base.address import Address
from byways.base.errors import Failure
from byways.base.shapes import Box, Shape
from byways.protocol.builds import BuildAnswer, SeekBuild, ShareBuild
from byways.protocol.messages import Decoder, Message
from byways.protocol.plugin import Call, Return
from byways.protocol.programs import FusedLoop, Signature
from byways.protocol.readings import Holding, Survey, Timings
from byways.protocol.runtimes import RuntimeStarted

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
    host_slots: list[int]
    lease: str | None
    error: Failure


class Measure(Message):
    query: int
    holdings: list[Holding]
    copies: dict[int, list[int]] = msgspec.field(default_factory=dict)
    """By session: the handles of its safe copies."""
    published: int = 0
    """The session that holds the published arrays."""


class Reach(Message):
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
    """Make this host's shards of an array. Items of size 0 are opaque: strings and tokens."""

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
    handle: int
    position: int
    box: Box | None
    host_slot: int
    transfer: int


class Deliver(Scoped):
    transfer: int
    data: bytes


class FailTransfer(Scoped):
    transfer: int
    error: Failure


class Free(Scoped):
    handles: list[int]


class Await(Scoped):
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
    gang: int


class Verdict(Scoped):
    """The outcome of a gang's vote, sent once every member has voted."""

    gang: int
    error: Failure | None
    endpoints: list[Address]


class Halt(Scoped):
    """Another member failed in `launch`: finish the earlier launches, then stop."""

    gang: int
    launch: int


class Resume(Scoped):
    """Form a halted gang again. Its unfinished collective launches before `launch` fail."""

    gang: int
    launch: int
    error: Failure


class Entry(Scoped):
    gang: int
    epoch: int
    key: str
    value: bytes


# Reports.


class Attached(Message):
    pass


class Pong(Message):
    spare: int | None = None
    """Under repair: the bytes of host memory that the worker could still take."""


class Resign(Message):
    """The worker cannot go on in this process, and needs its slice to be given up."""

    reason: str


class Notice(Message):
    """The worker is being preempted. It keeps serving until `Dismiss` or its grace period ends."""


class Runaway(Message):
    """A program still runs, seconds after its client has interrupted it or left."""

    program: str
    stranded: bool = False
    """True if the program is instead stuck on a lost peer. Such a report is sent repeatedly."""


class Restarting(Message):
    ready: bool
    problem: str = ""
    """Why the worker cannot restart. It is empty if the worker is ready, or merely busy."""


class Done(Message):
    query: int
    error: Failure | None = None
    seconds: float = 0.0
    """How long a launch's run took."""
    busy: float = 0.0
    """How long all runs of the launch's gang took, since the last `Done` that reported this."""


class Confirmed(Message):
    """Like `Done` with no error, but passes no forwarder, and so cannot overtake `Checksums`."""

    query: int


class Fetched(Message):
    query: int
    size: int
    data: bytes | None


class Inspected(Message):
    query: int
    failures: dict[int, Failure]


class Hashed(Message):
    query: int
    digests: dict[int, bytes]


class Usage(Message):
    query: int
    bytes_in_use: int
    arrays: int
    gangs: int
    survey: Survey = msgspec.field(default_factory=Survey)


class Reached(Message):
    query: int
    errors: list[str | None]


class Undelivered(Scoped):
    """A worker could not send a transfer. The proxy tells the worker that waits for it."""

    host_slot: int
    transfer: int
    error: Failure


class Checksums(Scoped):
    """Under repair: checksums of what a restore or a colocated call has made on this host."""

    op: int
    values: dict[int, int]
    """A restore has one for each array, by handle. A colocated call has one, under 0."""


class Constructed(Scoped):
    """A colocated function has turned out to be a method of the object `uid`."""

    function: int
    uid: int
    host_slots: list[int]


class Crashed(Scoped):
    """A session's work raised an unexpected error on the worker, so its state is in doubt."""

    error: Failure


class GangReport(Scoped):
    gang: int
    epoch: int


class Vote(GangReport):
    """A member is ready to form the gang, to run a program for the first time, or to retire."""

    error: Failure | None = None
    endpoint: Address | None = None
    retiring: bool = False


class Halted(GangReport):
    """A gang member has stopped: on `Halt`, or because `launch` failed with `error`."""

    spent: int
    """The member's last collective launch that cannot be run again."""
    launch: int = 0
    error: Failure | None = None


class Put(GangReport):
    key: str
    value: bytes
    index: int = 0
    count: int = 0
    """If not 0, the entry has this many parts. Each sender gets an `Entry` that lists them all."""


class Get(GangReport):
    key: str


# On bulk links.


class Chunk(Scoped):
    """Part of a transfer. The payload is the transfer's bytes from `offset` on."""

    transfer: int
    offset: int
    total: int


class Share(Message):
    """The proxy's offer of shared memory, which a worker on the same host can open."""

    pid: int
    descriptor: int
    name: str


class SharedChunk(Message):
    """A chunk whose bytes are in the shared memory of `Share`, and not in a payload."""

    chunk: Chunk
    slot: int
    size: int


class Sync(Message):
    """The receiver echoes this, so the sender knows that all earlier bytes arrived and can go."""


class Read(Scoped):
    """Read part of a shard that `Fetch` staged. The answer is a `Chunk` of transfer `staged`."""

    staged: int
    offset: int
    size: int


# fmt: off
Instruction = (
    Ping | Peers | Lost | Measure | Sabotage | CloseSession | Assemble | Bitcast | Send | Deliver
    | FailTransfer | Free | Await | Fetch | Form | Load | Unload | Launch | Retire | Verdict | Halt
    | Resume | Entry | Reach | Dismiss | Inspect
)
Report = (
    Attached | Pong | Done | Fetched | Usage | Undelivered | Crashed | Vote | Halted | Put | Get
    | Reached | Timings | Resign | RuntimeStarted | Notice | Runaway | Restarting | Inspected
    | Checksums | Constructed | Confirmed | Hashed
)
Answer = Done | Fetched | Usage | Reached | Inspected | Confirmed | Hashed
Bulk = (
    Chunk | Share | SharedChunk | Sync | Read | Call | Return | SeekBuild | ShareBuild | BuildAnswer
)
# fmt: on
decode_reports = Decoder(Report)
decode_bulk = Decoder(Bulk)
