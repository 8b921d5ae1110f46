"""What workers tell their proxy: the answers to its queries, and news of their own."""

import msgspec

from byways.base.address import Address
from byways.base.errors import Failure
from byways.protocol.instructions import Scoped
from byways.protocol.messages import Decoder, Message
from byways.protocol.readings import Survey, Timings
from byways.protocol.runtimes import RuntimeStarted


class Attached(Message):
    pass


class Pong(Message):
    spare: int | None = None
    """The bytes of host memory that the worker could still take. It is reported only if repair, the
    recovery from lost slices, is on."""


class Resign(Message):
    """The worker cannot go on in this process, and needs its slice to be given up."""

    reason: str


class Notice(Message):
    """The worker is being preempted. It keeps serving until `Dismiss` or its grace period ends."""


class Runaway(Message):
    """A program still runs, seconds after its client has interrupted it or left."""

    program: str
    stranded: bool = False
    """True if the program was not cancelled, but is stuck in a collective with a lost peer. The
    worker then repeats this report."""


class Restarting(Message):
    """Answers `RestartProcess`, and says whether the worker is ready to restart."""

    ready: bool
    problem: str = ""
    """Why the worker cannot restart. It is empty if the worker is ready, or merely busy."""


class Done(Message):
    """Reports that the instruction with the id `query` has ended, with `error` if it failed."""

    query: int
    error: Failure | None = None
    seconds: float = 0.0
    """If this answers a `Launch`: the seconds that the program ran for."""
    busy: float = 0.0
    """If this answers a `Launch`: the total seconds of this client's runs on the same devices,
    since the last `Done` that reported this."""


class Confirmed(Message):
    """Reports that the instruction with the id `query` succeeded, straight to the proxy.

    It replaces `Done`, which another worker may forward, and which could therefore overtake the
    `Checksums` that this worker sent before.
    """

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
    """Checksums of what a checkpoint restore or a colocated call has made on this host.

    If a slice's loss makes the proxy repeat that work, they show whether the results are the same.
    """

    op: int
    values: dict[int, int]
    """The checksums: one for each handle after a restore, or one under key 0 after a call."""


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
    """Reports that a host is ready for a step that it must take together with its program's peers.

    The step is to connect to one another, to run a program for the first time, or to disband. The
    proxy answers with a `Verdict` once all have voted.
    """

    error: Failure | None = None
    endpoint: Address | None = None
    retiring: bool = False


class Halted(GangReport):
    """Reports that a host has stopped running the programs that it shares with other hosts.

    Either the proxy sent it `Halt`, or its own run number `launch` failed with `error`.
    """

    spent: int
    """The number of this host's last run that needed all the other hosts and cannot be repeated.
    The hosts can resume only after that run."""
    launch: int = 0
    error: Failure | None = None


class Put(GangReport):
    """Sets a value in the proxy's key-value store, through which the hosts that will run programs
    together find one another."""

    key: str
    value: bytes
    index: int = 0
    count: int = 0
    """If not 0, `value` is part `index` of an entry with this many parts. Once all parts are there,
    each sender gets an `Entry` that lists them all."""


class Get(GangReport):
    """Asks for a value that a host has stored in the proxy with `Put`. The answer is an `Entry`."""

    key: str


# fmt: off
Report = (
    Attached | Pong | Done | Fetched | Usage | Undelivered | Crashed | Vote | Halted | Put | Get
    | Reached | Timings | Resign | RuntimeStarted | Notice | Runaway | Restarting | Inspected
    | Checksums | Constructed | Confirmed | Hashed
)
Answer = Done | Fetched | Usage | Reached | Inspected | Confirmed | Hashed
# fmt: on
decode_reports = Decoder(Report)
