"""Queues instructions for workers, so that each worker gets one write per event loop pass."""

import logging
from collections.abc import Callable, Iterable, Sequence

from byways.protocol.instructions import Peers
from byways.protocol.messages import Message, encode
from byways.proxy.core.cluster.fleet import Carrier, Fleet, HostSlot

logger = logging.getLogger(__name__)

_NO_QUEUE: list[bytes] = []


class Outbox:
    """Queues instructions, and writes them to each worker directly.

    A large cluster has a `FanoutOutbox` instead.
    """

    def __init__(self, fleet: Fleet, wake: Callable[[], None]) -> None:
        """The outbox calls `wake` when it has something to send, to have `flush` called soon."""
        self._fleet, self._wake = fleet, wake
        self._dirty: list[HostSlot] = []
        self._behind: dict[HostSlot, list[bytes]] = {}
        """Maps each host with messages from `post_later` to its `queue` at the last `catch_up`.

        A write replaces that list, so if it is still the host's queue, nothing was written since.
        """

    def post(self, host_slots: Iterable[HostSlot], message: Message) -> None:
        encoded = encode(message)
        for host_slot in host_slots:
            host_slot.queue.append(encoded)
            if not host_slot.dirty:
                host_slot.dirty = True
                self._dirty.append(host_slot)
                self._wake()

    def post_later(self, host_slots: Iterable[HostSlot], message: Message) -> None:
        """Queue a message that nothing waits for. It leaves with the next one, or at `catch_up`."""
        encoded = encode(message)
        for host_slot in host_slots:
            host_slot.queue.append(encoded)
            self._behind.setdefault(host_slot, _NO_QUEUE)

    post_soon = post
    """Sends an instruction to run a program whose end nothing waits for yet.

    Here it is the same as `post`. A `FanoutOutbox` may delay the instruction a little.
    """

    def post_directly(self, host_slots: Iterable[HostSlot], message: Message) -> None:
        """Send a message straight to workers, and never through another worker that forwards it.

        It may thus overtake earlier messages. The hosts must have workers already.
        """
        self.post(host_slots, message)

    def respondents(
        self, host_slots: Iterable[HostSlot], session: int, query: int
    ) -> set[HostSlot]:
        """Returns the hosts from which to expect an answer, if `query` is sent to `host_slots`.

        Here that is all of them. In a `FanoutOutbox`, one host may answer for several.
        """
        return set(host_slots)

    def forget(self, session: int) -> None:
        """Tell the workers that merge other workers' answers to stop collecting any for `session`.

        This does nothing here, since only a `FanoutOutbox` uses such workers.
        """

    def carriers(self, host_slots: Sequence[HostSlot]) -> list[Carrier] | None:
        """Returns the connections on which to send data so that it reaches all these hosts.

        Returns None while any of them has no worker.
        """
        wires: list[Carrier] = [
            host_slot.wire for host_slot in host_slots if host_slot.wire is not None
        ]
        return wires if len(wires) == len(host_slots) else None

    def introduce(self, sender: HostSlot, receiver: HostSlot) -> None:
        """Tell `sender` the address of `receiver`, now or once the receiver's slice is placed."""
        slice_ = self._fleet.slices[receiver.slice]
        sender.peers.add(receiver)
        if (lease := slice_.lease) is None:
            slice_.senders.append((sender, receiver))
        elif not receiver.away:
            address = lease.workers[receiver.host_in_slice].address
            self.post([sender], Peers([(receiver.number, address, lease.id)]))

    def resume(self, index: int) -> None:
        """Send what was queued for slice `index`, which has just been placed."""
        for host_slot in self._fleet.host_slots_in(index):
            if not host_slot.dirty:
                host_slot.dirty = True
                self._dirty.append(host_slot)
        self._wake()

    def catch_up(self) -> bool:
        """Send what `post_later` has queued. Returns whether this has to be called again.

        Each write wakes a worker, so a message is sent by itself only if nothing was written to its
        worker for a whole interval between two calls.
        """
        behind, self._behind = self._behind, {}
        for host_slot, earlier_queue in behind.items():
            if not host_slot.queue or host_slot.dirty:
                continue
            if host_slot.queue is earlier_queue:
                host_slot.dirty = True
                self._dirty.append(host_slot)
            else:
                self._behind[host_slot] = host_slot.queue
        self.flush()
        return bool(self._behind)

    def flush(self) -> None:
        dirty, self._dirty = self._dirty, []
        for host_slot in dirty:
            host_slot.dirty = False
            if host_slot.wire is not None:
                queue, host_slot.queue = host_slot.queue, []
                host_slot.wire.instruct(queue)
            elif host_slot.lost:
                host_slot.queue.clear()
            elif host_slot.queue:
                self._announce(host_slot.slice)

    def _announce(self, index: int) -> None:
        if not (slice_ := self._fleet.slices[index]).announced:
            slice_.announced = True
            shape = self._fleet.topology.shapes[index]
            logger.warning(
                "work is waiting for slice %d (%s), which has no workers yet", index, shape
            )
