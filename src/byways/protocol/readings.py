"""What a worker tells its proxy about its time, its memory and its unfinished work."""

import bisect
import enum
import itertools

import msgspec

from byways.protocol.messages import Message

BOUNDS = (*(float(f"{m}e{e}") for e in range(-5, 3) for m in (1, 2.5, 5)), 1e3)
"""The upper ends of a `Histogram`'s buckets, in seconds. One more bucket takes longer times."""


class Histogram(msgspec.Struct, array_like=True, gc=False):
    """A distribution of durations, counted in the buckets of `BOUNDS`."""

    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0.0
    size: int = 0
    """The total bytes, if the samples are transfers."""

    @classmethod
    def of(cls, samples: list[float]) -> "Histogram":
        ordered = sorted(samples)
        edges = 0, *(bisect.bisect_right(ordered, bound) for bound in BOUNDS), len(ordered)
        return cls([high - low for low, high in itertools.pairwise(edges)], sum(ordered))

    def observe(self, seconds: float, size: int = 0) -> None:
        self.counts[bisect.bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds
        self.size += size

    def add(self, other: "Histogram") -> None:
        self.counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        self.seconds += other.seconds
        self.size += other.size

    def quantile(self, fraction: float) -> float | None:
        """Estimate a quantile by interpolating within its bucket, as Prometheus does."""
        rank = fraction * sum(self.counts)
        for low, high, count in zip((0, *BOUNDS), (*BOUNDS, BOUNDS[-1]), self.counts, strict=True):
            if count and rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return None


class Timed(enum.StrEnum):
    """The kinds of run and transfer whose durations workers measure."""

    PROGRAM = "program"
    COLLECTIVE = "collective"
    BETWEEN_SLICES = "between_slices"
    WITHIN_SLICE = "within_slice"
    HOST_TO_DEVICE = "host_to_device"
    DEVICE_TO_HOST = "device_to_host"


class Spent(enum.StrEnum):
    """What a slice spends its time on. Every value but `RUNNING` names what the slice waits for."""

    RUNNING = "running"
    CLIENT = "client"
    COMPILATION = "compilation"
    UPLOADS = "uploads"
    TRANSFERS = "transfers"
    REPAIR = "repair"
    ABSENT = "absent"


class Ran(msgspec.Struct, array_like=True, gc=False):
    """How often one of a session's programs has run on a worker, and for how long in all."""

    session: int
    name: str
    calls: int
    seconds: float


class Condition(msgspec.Struct, array_like=True, gc=False):
    """How well a host's CPUs served its worker, over about a second in which it ran programs."""

    seconds: float
    used: float
    """The CPU seconds that the worker used."""
    stopped: float
    """The seconds for which the whole worker stood still, as after SIGSTOP. This is an estimate."""
    queued: float
    """The seconds that the worker's threads spent waiting for a CPU, summed over the threads."""
    pace: float
    """The CPU seconds that a fixed test workload took, which shows how fast the host's CPU is."""


class Timings(Message):
    """A worker's timings since its last report. The proxy keeps the totals, across workers."""

    histograms: dict[Timed, Histogram]
    programs: list[Ran] = msgspec.field(default_factory=list)
    spent: dict[Spent, float] = msgspec.field(default_factory=dict)
    conditions: list[Condition] = msgspec.field(default_factory=list)


class Holding(msgspec.Struct, array_like=True, gc=False):
    """The handles of a client's arrays that lie on the same devices, for a worker to measure."""

    session: int
    devices: list[int]
    """The ids of this host's devices that hold the arrays, in the order of the arrays' shards."""
    handles: list[int]


class Memory(msgspec.Struct, array_like=True, gc=False):
    """What one client holds on one device."""

    session: int
    device: int
    size: int
    buffers: int


class Totals(msgspec.Struct, array_like=True, gc=False):
    """The bytes of arrays that a worker holds, for each session and for safe copies.

    Memory that several arrays share counts once: for a client if possible, or else for the arrays
    that clients have published, or else for the safe copies.
    """

    by_session: dict[int, int] = {}
    copies: int = 0
    """The bytes that are held only as safe copies, in case a slice is lost."""

    @property
    def size(self) -> int:
        return sum(self.by_session.values()) + self.copies


class Step(enum.IntEnum):
    """How far a host has got with a piece of work. The host at the lowest step delays the rest."""

    TURN = enum.auto()
    ARGUMENT = enum.auto()
    LOADING = enum.auto()
    FORMING = enum.auto()
    RUNNING = enum.auto()
    VOTING = enum.auto()


class Activity(msgspec.Struct, array_like=True, gc=False):
    """The work at the front of one of a host's queues, such as a run, and how far it has got."""

    session: int
    queue: int
    """The queue's number, which is the same on every host that takes part in the work."""
    launch: int
    name: str
    step: Step
    seconds: float | None = None
    depth: int = 1
    argument: int = 0
    """At `Step.ARGUMENT`, the index of the first argument that is not ready."""


class Survey(msgspec.Struct, array_like=True, gc=False):
    """A worker's memory use and unfinished work, for the status and the metrics."""

    memory: list[Memory] = []
    activities: list[Activity] = []
    senders: dict[int, list[int]] = {}
    """For each session number, the numbers of the workers from which this one still awaits data."""
    host_memory: int = 0
    totals: Totals = msgspec.field(default_factory=Totals)
