"""The state of the virtual slices, and the workers that are behind them."""

import enum
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from byways.base.errors import Failure
from byways.base.topology import Topology
from byways.protocol.membership import Lease
from byways.protocol.messages import Message, Payload, encode_list
from byways.proxy.core.cluster.device_lists import DeviceList

_MAX_REMEMBERED = 4096


class Carrier(Protocol):
    """A connection on which the proxy sends large data, such as arrays' bytes, to workers."""

    @property
    def congested(self) -> bool:
        """Whether so much is queued on the link that senders should wait."""

    def carry(self, message: Message, payload: Payload = b"") -> None: ...


class Wire(Carrier, Protocol):
    """The proxy's two connections to one worker: one for instructions, and one for large data."""

    def instruct(self, encoded: Sequence[bytes]) -> None: ...


class ForwarderLink(Carrier, Protocol):
    """The connections, for instructions and for large data, to a worker that forwards to others."""

    def instruct(self, encoded: Sequence[bytes], payload: Payload = b"") -> None: ...


@dataclass(slots=True, eq=False)
class HostSlot:
    """The proxy's record of the worker that serves as one of the client's virtual hosts.

    Instructions queue here until the slice has workers. If the slice is lost, the worker that
    replaces this one gets a new `HostSlot`.
    """

    number: int
    slice: int
    host_in_slice: int
    host: int
    """The virtual host's number in the topology."""
    wire: Wire | None = None
    lost: bool = False
    dirty: bool = False
    away: bool = False
    """True while the worker may be restarting."""
    spare: int | None = None
    """The bytes of free host memory that the worker last reported. Only `--repair` uses this."""
    queue: list[bytes] = field(default_factory=list)
    fanout_group: "FanoutGroup | None" = None
    """The group of hosts with which this one gets its instructions through one worker, if any.

    Instructions then queue in the group, and not in `queue`.
    """
    bit: int = 0
    """`1 << i` if this host is member `i` of `fanout_group`, for bit masks of the members."""
    peers: set["HostSlot"] = field(default_factory=set)
    """The host slots whose addresses this worker is given, because it sends data to them."""

    @property
    def name(self) -> str:
        return f"slice {self.slice} host {self.host_in_slice}"


class Batch:
    """Consecutive instructions that all go to the same workers, and so are encoded as one list."""

    def __init__(self) -> None:
        self.encoded: list[bytes] = []

    @functools.cached_property
    def data(self) -> bytes:
        """The instructions as one encoded list. Nothing may be added after this is read."""
        encoded, self.encoded = self.encoded, []
        return encode_list(encoded)


@dataclass(slots=True, eq=False)
class FanoutGroup:
    """Neighbouring hosts of a slice. The first, the forwarder, passes instructions to the rest."""

    host_slots: list[HostSlot]
    wire: ForwarderLink | None = None
    queue: list[tuple[int, Batch]] = field(default_factory=list)
    """The unsent batches of instructions, each with a bit mask of the `host_slots` that get it."""
    notes: list[Message] = field(default_factory=list)
    """The unsent messages that the group's first host is to act on itself, and not pass on."""

    def clear(self) -> None:
        self.queue.clear()
        self.notes.clear()


GroupMasks = dict[FanoutGroup, int]
"""A set of hosts: maps each group to a bit mask, in which bit `i` selects its `host_slots[i]`."""


class HostSlots(list[HostSlot]):
    """The `HostSlot` of each host in a device list. Callers share it, and must not change it."""

    def __init__(self, host_slots: Iterable[HostSlot]) -> None:
        super().__init__(host_slots)
        self.masks: GroupMasks = {}
        """The same hosts, as a bit mask of members for each `FanoutGroup`. Filled on first use."""


class State(enum.StrEnum):
    """Whether a virtual slice is waiting for workers, has them, or has lost them."""

    WAITING = "waiting"
    """The slice has no workers yet, so its instructions are queued until it is placed."""
    READY = "ready"
    LOST = "lost"
    """The slice has no workers and none are awaited, so ops that need it fail."""


@dataclass(slots=True)
class Outage:
    """Why a slice was lost, and how long `--repair` has waited for its replacement."""

    reason: str
    seconds: float = 0.0
    timed: bool = True
    """Whether `--repair-timeout` limits the wait. False if the slice left a suspended job."""


@dataclass(slots=True)
class Slice:
    """All of a virtual slice's state. Each change of `state` makes a new `Slice`."""

    state: State = State.WAITING
    lease: Lease | None = None
    loss: Failure | None = None
    outage: Outage | None = None
    leaving: list[HostSlot] | None = None
    """After a preemption notice: the workers that wait for permission to exit."""
    announced: bool = False
    senders: list[tuple[HostSlot, HostSlot]] = field(default_factory=list)
    """Pairs of a host that has data to send and its receiver on this slice, which has no workers.

    Once it is placed, each sender is told its receiver's address.
    """


class Fleet:
    """The state of all of a proxy's virtual slices, and of the worker behind each virtual host."""

    def __init__(self, topology: Topology, numbers: Iterator[int], fanout: int = 0) -> None:
        """`fanout` is the most hosts that get their instructions through one forwarding worker.

        With 0, the proxy writes to every worker itself.
        """
        self.topology, self._numbers, self._fanout = topology, numbers, fanout
        self.slices = [Slice() for _ in topology.shapes]
        self.wanted = len(self.slices)
        """The number of slices that the job should have.

        Slices with higher indices were removed by a resize, and count as lost.
        """
        self._counts = Counter({State.WAITING: len(self.slices)})
        self._behind: dict[DeviceList, HostSlots] = {}
        self.lost_mask = 0
        self.host_slots = [
            host_slot
            for index in range(len(self.slices))
            for host_slot in self._new_host_slots(index)
        ]
        """For each virtual host, by its number, the record of its current or awaited worker."""
        self.by_number = {host_slot.number: host_slot for host_slot in self.host_slots}

    def extend(self) -> None:
        """Add the slices that the topology has gained."""
        for index in range(len(self.slices), len(self.topology.shapes)):
            self.slices.append(Slice())
            self._counts[State.WAITING] += 1
            self.host_slots += (host_slots := self._new_host_slots(index))
            self.by_number |= {host_slot.number: host_slot for host_slot in host_slots}

    def _new_host_slots(self, index: int) -> list[HostSlot]:
        hosts = enumerate(self.topology.hosts_of_slice[index])
        host_slots = [HostSlot(next(self._numbers), index, at, host) for at, host in hosts]
        for members in self.fanout_group_hosts(index):
            fanout_group = FanoutGroup(host_slots[members.start : members.stop])
            for position, host_slot in enumerate(fanout_group.host_slots):
                host_slot.fanout_group, host_slot.bit = fanout_group, 1 << position
        return host_slots

    def fanout_group_hosts(self, index: int) -> list[range]:
        """Divides a slice's hosts into fan-out groups of nearly the same size."""
        hosts = self.topology.shapes[index].hosts
        fanout_groups = self._fanout and -(-hosts // self._fanout)
        return [
            range(n * hosts // fanout_groups, (n + 1) * hosts // fanout_groups)
            for n in range(fanout_groups)
        ]

    def fanout_groups_in(self, index: int) -> list[FanoutGroup]:
        return [
            host_slot.fanout_group
            for host_slot in self.host_slots_in(index)
            if host_slot.fanout_group and host_slot.bit == 1
        ]

    def host_slots_of(self, device_list: DeviceList) -> HostSlots:
        if (host_slots := self._behind.get(device_list)) is None:
            if len(self._behind) >= _MAX_REMEMBERED:
                self._behind.clear()
            host_slots = self._behind[device_list] = HostSlots(
                self.host_slots[host] for host in device_list.hosts
            )
        return host_slots

    def host_slots_in(self, index: int) -> list[HostSlot]:
        return [self.host_slots[host] for host in self.topology.hosts_of_slice[index]]

    def in_use(self) -> list[HostSlot]:
        """The host slots that have a worker, or have instructions queued for one."""
        return [
            s
            for s in self.host_slots
            if s.wire or s.queue or (s.fanout_group and s.fanout_group.queue)
        ]

    def clear_unplaced(self) -> None:
        """Drop everything that is queued for slices without workers."""
        for host_slot in self.host_slots:
            if host_slot.wire is None:
                host_slot.queue.clear()
                host_slot.peers.clear()
                if host_slot.fanout_group is not None:
                    host_slot.fanout_group.clear()
        for slice_ in self.slices:
            slice_.announced = False
            slice_.senders = [pair for pair in slice_.senders if pair[0].wire]

    def loss_at(self, device_list: DeviceList) -> Failure | None:
        lost = device_list.mask & self.lost_mask
        return self.slices[lost.bit_length() - 1].loss if lost else None

    def count(self, state: State) -> int:
        return self._counts[state]

    def mask_of(self, state: State) -> int:
        """Returns a bit mask in which bit `i` is set if slice `i` is in this state."""
        return sum(1 << index for index, each in enumerate(self.slices) if each.state is state)

    def _become(self, index: int, slice_: Slice) -> None:
        self._counts[self.slices[index].state] -= 1
        self._counts[slice_.state] += 1
        self.slices[index] = slice_

    def machines(self) -> dict[int, str]:
        """The name of the machine behind each host that has a worker."""
        return {
            host: worker.hostname
            for hosts, slice_ in zip(self.topology.hosts_of_slice, self.slices, strict=True)
            if slice_.lease
            for host, worker in zip(hosts, slice_.lease.workers, strict=True)
        }

    def reopen(self, index: int) -> list[HostSlot]:
        """Make slice `index` wait for workers again, if it is lost, with a new `HostSlot` a host.

        Returns the slice's `HostSlot`s, whether they are new or not.
        """
        if self.slices[index].state is State.LOST:
            for host, host_slot in zip(
                self.topology.hosts_of_slice[index], self._new_host_slots(index), strict=True
            ):
                self.host_slots[host] = self.by_number[host_slot.number] = host_slot
            self.lost_mask &= ~(1 << index)
            self._behind.clear()
            self._become(index, Slice())
        return self.host_slots_in(index)

    def place(
        self, lease: Lease, wires: Sequence[Wire], forwarders: Sequence[ForwarderLink]
    ) -> None:
        for host_slot, wire in zip(self.reopen(lease.virtual), wires, strict=True):
            host_slot.wire = wire
        for fanout_group, forwarder in zip(
            self.fanout_groups_in(lease.virtual), forwarders, strict=True
        ):
            fanout_group.wire = forwarder
        self._become(lease.virtual, Slice(State.READY, lease))

    def lose(self, index: int, error: Failure) -> None:
        self._become(index, Slice(State.LOST, loss=error))
        self.lost_mask |= 1 << index
        for fanout_group in self.fanout_groups_in(index):
            fanout_group.wire = None
            fanout_group.clear()
        lost = self.host_slots_in(index)
        for host_slot in self.host_slots:
            if host_slot.peers:
                host_slot.peers.difference_update(lost)
        for host_slot in lost:
            host_slot.wire, host_slot.lost = None, True
            host_slot.queue.clear()
            host_slot.peers.clear()
            del self.by_number[host_slot.number]
