"""Tracks the queries that the proxy has sent to workers, until they are answered."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from byways.base.errors import Failure
from byways.protocol import reports
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.outbox import Outbox

NO_CLIENT = 0

Listener = Callable[[Any, Any], None]
"""Called once with a query's subject, and with the first `Failure` or else the last answer."""


@dataclass(slots=True)
class Query:
    """An instruction that was sent to some workers, and whose answers the proxy still awaits."""

    host_slots: set[HostSlot]
    """The host slots that have yet to answer."""
    client: int
    subject: Any
    listener: Listener | None
    """The function that gets the outcome. None once it was called, or if nobody wants that."""
    last: Callable[[], None] | None
    """Called once every host slot has answered or is lost, even after a failure."""


class Queries:
    """The open queries of all clients, by number."""

    def __init__(
        self, numbers: Iterator[int], outbox: Outbox, on_error: Callable[[int, Exception], None]
    ) -> None:
        """`on_error` is called with the query's client and the exception, if a listener raises."""
        self._numbers, self._outbox, self._on_error = numbers, outbox, on_error
        self.open: dict[int, Query] = {}

    def ask(
        self,
        host_slots: Iterable[HostSlot],
        client: int,
        subject: Any,
        listener: Listener | None,
        last: Callable[[], None] | None = None,
        gathered: bool = True,
    ) -> int:
        """Open a query. Returns its number, which the instruction and the answers must carry.

        Unless the answers are `gathered`, a forwarder leaves each host to answer for itself.
        """
        number, outbox = next(self._numbers), self._outbox
        respondents = (
            outbox.respondents(host_slots, client, number) if gathered else set(host_slots)
        )
        self.open[number] = Query(respondents, client, subject, listener, last)
        return number

    def answer(self, host_slot: HostSlot | None, message: reports.Answer) -> None:
        """Record a worker's answer, and call the query's listener if that decides the outcome.

        `host_slot` is None if a forwarder reports a failure before all of its group have answered.
        """
        if query := self.open.get(message.query):
            query.host_slots.discard(host_slot)
            error = message.error if type(message) is reports.Done else None
            if error is not None or not query.host_slots:
                self._tell(message.query, error or message)

    def fail_lost(self, error: Failure) -> None:
        """Fail the queries that a lost host slot had yet to answer."""
        for number, query in list(self.open.items()):
            if number in self.open and (
                lost := {host_slot for host_slot in query.host_slots if host_slot.lost}
            ):
                query.host_slots -= lost
                self._tell(number, error)

    def forget(self, client: int) -> None:
        self._outbox.forget(client)
        self.open = {n: query for n, query in self.open.items() if query.client != client}

    def _tell(self, number: int, outcome: reports.Answer | Failure) -> None:
        query = self.open[number]
        listener, query.listener = query.listener, None
        if query.last is None or not query.host_slots:
            del self.open[number]
        try:
            if query.last is not None and not query.host_slots:
                query.last()
            if listener is not None:
                listener(query.subject, outcome)
        except Exception as error:
            self._on_error(query.client, error)
