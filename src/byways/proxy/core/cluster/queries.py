"""Tracks queries, which are the instructions that workers must answer, until the answers come."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from byways.base.errors import Failure
from byways.protocol import reports
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.outbox import Outbox

NO_CLIENT = 0

Listener = Callable[[Any, Any], None]
"""A callback for the workers' answer to an instruction. It is called once.

It gets the `subject` given to `Queries.ask`, and the first `Failure` or else the last answer.
"""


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
    """The instructions of all clients that workers have yet to answer, each under a number."""

    def __init__(
        self, numbers: Iterator[int], outbox: Outbox, on_error: Callable[[int, Exception], None]
    ) -> None:
        """If the callback for an answer raises, `on_error` gets the session number and error."""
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
        """Start waiting for answers from `host_slots`. Returns the number for the instruction.

        The caller sends the instruction. `listener` then gets `subject` and the outcome. If
        `gathered`, a worker that forwards the instruction to others merges their answers.
        """
        number, outbox = next(self._numbers), self._outbox
        respondents = (
            outbox.respondents(host_slots, client, number) if gathered else set(host_slots)
        )
        self.open[number] = Query(respondents, client, subject, listener, last)
        return number

    def answer(self, host_slot: HostSlot | None, message: reports.Answer) -> None:
        """Record a worker's answer. On the first failure or the last answer, call the listener.

        `host_slot` is None if a worker that merges its group's answers reports a failure early.
        """
        if query := self.open.get(message.query):
            query.host_slots.discard(host_slot)
            error = message.error if type(message) is reports.Done else None
            if error is not None or not query.host_slots:
                self._tell(message.query, error or message)

    def fail_lost(self, error: Failure) -> None:
        """Fail, with `error`, each instruction that still awaits the answer of a lost worker."""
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
