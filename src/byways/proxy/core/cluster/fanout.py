"""Sends a large cluster's instructions once for each group of hosts, instead of once a host.

One worker of each such fan-out group, its forwarder, passes them on to the others.
"""

from collections.abc import Callable, Iterable, Sequence

from byways.base.topology import Topology
from byways.protocol.bulk import Chunk
from byways.protocol.fanout import Forget, Gather, Pass, Spread
from byways.protocol.messages import Message, Payload, encode
from byways.proxy.core.cluster.fleet import (
    Batch,
    Carrier,
    FanoutGroup,
    Fleet,
    GroupMasks,
    HostSlot,
    HostSlots,
)
from byways.proxy.core.cluster.outbox import Outbox

FANOUT = 16
# A forwarder adds a hop to every call, so it pays only if it saves the proxy many writes.
_LEAST_HOSTS = 32
_LEAST_SLICE = 4
_FANOUT_GROUPS_PER_PAUSE = 32
_BATCHES_PER_FRAME = 512
_JOINED_BYTES = 16 << 10


def default_fanout(topology: Topology) -> int:
    """The most hosts in a fan-out group, or 0 if the cluster is too small to gain from groups."""
    hosts = len(topology.devices_per_host)
    return FANOUT if hosts >= max(_LEAST_HOSTS, _LEAST_SLICE * len(topology.shapes)) else 0


def _masks_of(host_slots: Iterable[HostSlot]) -> GroupMasks:
    if type(host_slots) is HostSlots and host_slots.masks:
        return host_slots.masks
    masks: GroupMasks = {}
    for host_slot in host_slots:
        assert host_slot.fanout_group is not None
        masks[host_slot.fanout_group] = masks.get(host_slot.fanout_group, 0) | host_slot.bit
    if type(host_slots) is HostSlots:
        host_slots.masks = masks
    return masks


class _Spreader:
    """Sends a chunk of data to one worker, which forwards it to the group members in `mask`."""

    def __init__(self, forwarder: Carrier, mask: int) -> None:
        self._forwarder, self._mask = forwarder, mask

    @property
    def congested(self) -> bool:
        return self._forwarder.congested

    def carry(self, message: Message, payload: Payload = b"") -> None:
        assert isinstance(message, Chunk)
        self._forwarder.carry(Spread(self._mask, message), payload)


class FanoutOutbox(Outbox):
    """An outbox that writes to one worker of each group of hosts, which forwards to the rest.

    Consecutive instructions for the same `HostSlots` form one batch, which is encoded only once.
    """

    def __init__(self, fleet: Fleet, wake: Callable[[], None]) -> None:
        super().__init__(fleet, wake)
        self._due: dict[FanoutGroup, None] = {}
        self._later: dict[FanoutGroup, None] = {}
        self._batch = Batch()
        self._receivers: GroupMasks | None = None
        """The hosts that the newest batch of instructions is for, or None once it takes no more."""
        self._pause = 0
        """The calls of `catch_up` left until the launches that `post_soon` delayed are sent."""
        self._collected = False

    def post(self, host_slots: Iterable[HostSlot], message: Message) -> None:
        self._due.update(dict.fromkeys(self._queue(host_slots, message)))
        if self._collected:  # This message may depend on the collected launches.
            self._release()
        self._wake()

    def post_later(self, host_slots: Iterable[HostSlot], message: Message) -> None:
        self._queue(host_slots, message)

    def post_soon(self, host_slots: Iterable[HostSlot], message: Message) -> None:
        """Send an instruction to run a program whose end nothing waits for yet, perhaps delayed.

        Writing to many groups is slow, so the launches that follow it closely are collected, and
        share one write.
        """
        if self._pause:
            self._queue(host_slots, message)
            self._collected = True
        else:
            self.post(host_slots, message)
        self._pause = self._pause or round(len(_masks_of(host_slots)) / _FANOUT_GROUPS_PER_PAUSE)

    def post_directly(self, host_slots: Iterable[HostSlot], message: Message) -> None:
        encoded = [encode(message)]
        for host_slot in host_slots:
            if host_slot.wire is not None:
                host_slot.wire.instruct(encoded)

    def respondents(
        self, host_slots: Iterable[HostSlot], session: int, query: int
    ) -> set[HostSlot]:
        """Returns the hosts from which to expect an answer to `query`: one of each group of hosts.

        If several hosts of a group are asked, the worker that forwards to them is told to merge
        their answers into one.
        """
        first = set()
        for fanout_group, mask in _masks_of(host_slots).items():
            first.add(fanout_group.host_slots[(mask & -mask).bit_length() - 1])
            if mask & (mask - 1):
                fanout_group.notes.append(Gather(session, query, mask))
        return first

    def forget(self, session: int) -> None:
        for fanout_group in {host_slot.fanout_group for host_slot in self._fleet.in_use()}:
            assert fanout_group is not None
            fanout_group.notes.append(Forget(session))
            self._later[fanout_group] = None

    def carriers(self, host_slots: Sequence[HostSlot]) -> list[Carrier] | None:
        carriers: list[Carrier] = []
        for fanout_group, mask in _masks_of(host_slots).items():
            own = fanout_group.host_slots[mask.bit_length() - 1].wire
            if fanout_group.wire is None or own is None:
                return None
            carriers.append(_Spreader(fanout_group.wire, mask) if mask & (mask - 1) else own)
        return carriers

    def resume(self, index: int) -> None:
        self._due.update(dict.fromkeys(self._fleet.fanout_groups_in(index)))
        self._wake()

    def catch_up(self) -> bool:
        pause, self._pause = self._pause, max(self._pause - 1, 0)
        if not self._pause:
            if pause and self._collected:
                self._pause = round(len(self._later) / _FANOUT_GROUPS_PER_PAUSE)
            self._release()
            self.flush()
        return bool(self._pause)

    def flush(self) -> None:
        if not self._due:
            return
        due, self._due, self._receivers = self._due, {}, None
        frames: dict[tuple[tuple[int, Batch], ...], tuple[bytes, Payload]] = {}
        for fanout_group in due:
            if fanout_group.wire is None:
                self._hold(fanout_group)
                continue
            queue, fanout_group.queue = fanout_group.queue, []
            notes, fanout_group.notes = list(map(encode, fanout_group.notes)), []
            if notes and not queue:
                fanout_group.wire.instruct(notes)
            for at in range(0, len(queue), _BATCHES_PER_FRAME):
                batches = tuple(queue[at : at + _BATCHES_PER_FRAME])
                if (frame := frames.get(batches)) is None:
                    frame = frames[batches] = _frame(batches)
                fanout_group.wire.instruct([*notes, frame[0]], frame[1])
                notes = []

    def _queue(self, host_slots: Iterable[HostSlot], message: Message) -> GroupMasks:
        masks = _masks_of(host_slots)
        if masks is not self._receivers:
            self._receivers, self._batch = masks, Batch()
            for fanout_group, mask in masks.items():
                fanout_group.queue.append((mask, self._batch))
                self._later[fanout_group] = None
        self._batch.encoded.append(encode(message))
        return masks

    def _release(self) -> None:
        self._due |= self._later
        self._later, self._collected = {}, False

    def _hold(self, fanout_group: FanoutGroup) -> None:
        if fanout_group.host_slots[0].lost:
            fanout_group.clear()
        elif fanout_group.queue:
            self._announce(fanout_group.host_slots[0].slice)


def _frame(batches: Sequence[tuple[int, Batch]]) -> tuple[bytes, Payload]:
    """Returns the message and payload that have a worker forward `batches` to its group.

    Each batch of instructions comes with a bit mask of its receivers. A large payload is left in
    parts, to save a copy.
    """
    message = encode(Pass([(mask, len(batch.data)) for mask, batch in batches]))
    parts = [batch.data for _, batch in batches]
    return message, b"".join(parts) if sum(map(len, parts)) <= _JOINED_BYTES else [*parts]
