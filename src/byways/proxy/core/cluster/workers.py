"""One client's interface for sending instructions to workers, and awaiting their answers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from byways.base.errors import Failure
from byways.protocol import instructions as ins
from byways.protocol import reports
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.cluster.fleet import Fleet, HostSlot, HostSlots
from byways.proxy.core.cluster.outbox import Outbox
from byways.proxy.core.cluster.queries import Listener, Queries, Query


class Workers:
    """Sends one client's instructions to workers, and notes which slices the client has used."""

    def __init__(
        self, numbers: Iterator[int], fleet: Fleet, outbox: Outbox, queries: Queries
    ) -> None:
        self.numbers, self.fleet, self._queries = numbers, fleet, queries
        self.session = next(numbers)
        self.post, self.post_later = outbox.post, outbox.post_later
        self.post_soon, self.carriers = outbox.post_soon, outbox.carriers
        self._introduce = outbox.introduce
        self.touched = 0
        """A bit mask in which bit `i` is set if slice `i` was given any of this client's work."""

    def host_slot(self, host: int) -> HostSlot:
        host_slot = self.fleet.host_slots[host]
        self.touched |= 1 << host_slot.slice
        return host_slot

    def host_slots_of(self, device_list: DeviceList) -> HostSlots:
        self.touched |= device_list.mask
        return self.fleet.host_slots_of(device_list)

    def peer(self, sender: HostSlot, host: int) -> HostSlot:
        """Returns the `HostSlot` of `host`, and has `sender` told its address if it lacks that."""
        receiver = self.host_slot(host)
        if receiver not in sender.peers:
            self._introduce(sender, receiver)
        return receiver

    def ask(
        self,
        host_slots: Iterable[HostSlot],
        subject: Any,
        listener: Listener | None,
        last: Callable[[], None] | None = None,
        gathered: bool = True,
    ) -> int:
        return self._queries.ask(host_slots, self.session, subject, listener, last, gathered)

    def redirect(self, number: int, subject: Any, listener: Listener) -> None:
        """Have the outcome of the unanswered instruction `number` go to `listener` instead.

        It is called with `subject` and the outcome.
        """
        query = self._queries.open[number]
        query.subject, query.listener = subject, listener

    def inspect(
        self, arrays: Iterable[tuple[int, DeviceList]], then: Callable[[dict[int, Failure]], None]
    ) -> None:
        """Call `then` once every array is ready or has failed, with the failures by handle."""
        handles: dict[HostSlot, list[int]] = defaultdict(list)
        for handle, device_list in arrays:
            for host_slot in self.host_slots_of(device_list):
                handles[host_slot].append(handle)
        failures: dict[int, Failure] = {}

        def answered(host_slot: HostSlot, answer: reports.Inspected | Failure) -> None:
            asked = handles.pop(host_slot)
            if isinstance(answer, Failure):
                failures.update(dict.fromkeys(asked, answer))
            else:
                failures.update(answer.failures)
            if not handles:
                then(failures)

        for host_slot, own in handles.items():
            query = self.ask([host_slot], host_slot, answered)
            self.post([host_slot], ins.Inspect(self.session, query, own))
        if not handles:
            then(failures)

    def open_queries(self) -> list[Query]:
        """This client's instructions that workers have yet to answer, oldest first."""
        return [each for each in self._queries.open.values() if each.client == self.session]

    def subject_of(self, number: int) -> object:
        query = self._queries.open.get(number)
        return query.subject if query and query.client == self.session else None
