"""Messages to and from the resource manager.

A manager may restart, so each connection begins with the sender's whole state, and the manager
answers with every ruling that the sender needs. That also makes up for messages lost when a
connection broke.
"""

import msgspec

from byways.base.address import Address
from byways.base.topology import SliceShape
from byways.protocol.hardware import CPU, Hardware
from byways.protocol.messages import Decoder, Message

HEARTBEAT_SECONDS = 0.5
WORKERS_VARIABLE = "BYWAYS_STARTING_WORKERS"
"""How many workers a launcher is starting beside a proxy, whose first clients wait for them."""
DEFAULT_WORKER_TIMEOUT = 10.0
CUT_OFF_TIMEOUTS = 30
"""How long the head and its workers wait when the network between them seems down, as a multiple of
the timeout after which one silent worker counts as dead."""
DEFAULT_CLIENT_TIMEOUT = 30.0
DEFAULT_GRACE_PERIOD = 60.0
DEFAULT_STARTUP_TIMEOUT = 600.0


class WorkerInfo(msgspec.Struct, frozen=True, array_like=True):
    """What a worker tells the resource manager about itself when it joins."""

    incarnation: str
    """A random id, which changes whenever the worker starts with no arrays."""
    slice: int
    host: int
    shape: SliceShape
    address: Address
    hostname: str
    pid: int
    device_memory: int | None = None
    jaxlib: str = ""
    hardware: Hardware = msgspec.field(default_factory=Hardware)
    runtime_ports: tuple[int, ...] = ()
    """The ports on which a TPU runtime will listen: for its own slice, and for other slices."""

    def __str__(self) -> str:
        return f"host {self.host} ({self.hostname}, pid {self.pid})"


class Lease(msgspec.Struct, frozen=True, array_like=True):
    """A grant of real workers to a proxy, to serve as the slice that its clients know as `virtual`.

    A lease that has ended never comes back: a later grant has a new `id`.
    """

    id: str
    virtual: int
    workers: tuple[WorkerInfo, ...]

    @property
    def physical(self) -> int:
        return self.workers[0].slice


class Join(Message):
    """A worker's first message."""

    worker: WorkerInfo
    lease: str | None
    attempt: int
    """Numbers the sender's connections, so that a late message on an old one can be ignored."""


class Beat(Message):
    """A worker's heartbeat, which names the lease that it serves."""

    lease: str | None
    away: float = 0.0
    """Extra seconds for which the worker may now be silent, because it is about to restart."""


class Leave(Message):
    """A worker is preempted, or a proxy exits. This message may come on any connection."""

    identity: str = ""
    """Who is leaving: the worker process's random id, or the proxy's name."""


class Claim(Message):
    """A proxy's first message to the resource manager, which asks for slices of these `shapes`.

    `held` lists the leases that the proxy has already, so that a restarted manager learns of them.
    """

    proxy: str
    shapes: list[SliceShape]
    held: list[Lease]
    attempt: int
    platform: str = CPU
    address: Address | None = None
    """The proxy's address for clients. Once that port refuses connections, the proxy is gone."""


class Release(Message):
    """A proxy gives a slice back, and wants another."""

    lease: str


class Demand(Message):
    """A proxy's need for slices. The proxy sends this whenever the need changes."""

    needed: int
    """How many slices the proxy must have for its clients to run."""
    busy: bool
    """Whether the proxy has clients."""
    unused: list[str]
    """The ids of the leases that the proxy would give to another proxy. Their slices hold nothing,
    and this proxy is idle or has too few slices to run."""
    awaited: tuple[int, ...] = ()
    """The numbers of the proxy's lost slices that need workers to rebuild their arrays on."""


class Watch(Message):
    """A launcher's first message, which subscribes it to every `Census`."""


class Abandon(Message):
    """A launcher will not start this physical slice's workers again."""

    slice: int
    reason: str


class Welcome(Message):
    worker_timeout: float


class Fence(Message):
    """Tells a worker to drop all that it holds, and then to exit if `final`, or else join again."""

    reason: str
    final: bool


class Grant(Message):
    lease: Lease


class Revoke(Message):
    """A lease has ended. Its workers are told only once its proxy has released it, or is gone."""

    lease: str
    reason: str


class Recall(Message):
    """Asks a proxy to give back a slice that another proxy needs.

    The proxy answers `Release`, or sends a new `Demand` to keep the slice.
    """

    lease: str


class Census(Message):
    """The resource manager's view of all workers and slices, sent to proxies and launchers."""

    workers: list[WorkerInfo]
    free: list[int]
    """Whole physical slices that no proxy holds."""
    fenced: list[WorkerInfo]
    """Workers that were given up for dead, and have not been replaced."""
    leased: list[int] = msgspec.field(default_factory=list)
    """Physical slices that other proxies hold."""
    abandoned: dict[int, str] = msgspec.field(default_factory=dict)
    """The physical slices that a launcher has given up restarting, each with the reason."""


ToManager = Join | Beat | Leave | Claim | Release | Demand | Watch | Abandon
FromManager = Welcome | Fence | Grant | Revoke | Recall | Census
decode_to_manager = Decoder(ToManager)
decode_from_manager = Decoder(FromManager)
