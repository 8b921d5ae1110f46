"""The forwarder's logic: it passes instructions on and gathers answers, with no I/O or clock."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from byways.protocol.bulk import Sync
from byways.protocol.fanout import Answered, Forget, Gather, Pass, Spread
from byways.protocol.messages import Buffer, Payload, encode
from byways.protocol.reports import Done

_SYNC = encode(Sync())


class Member(Protocol):
    """A connection to one of the workers to which this one forwards the proxy's instructions."""

    def send_encoded(self, encoded: Sequence[bytes], payload: Payload = b"") -> None: ...


@dataclass(slots=True)
class _Query:
    session: int
    first: int
    unanswered: int
    """A bit mask of the workers that have yet to answer, by their index in the group."""
    failed: bool = False


def lists_in(message: Pass, payload: Buffer) -> Iterator[memoryview]:
    view, at = memoryview(payload), 0
    for _, size in message.lists:
        yield view[at : (at := at + size)]


class Forwarder:
    """Passes the proxy's instructions on to a group of workers, and merges their answers for it."""

    def __init__(
        self, members: Sequence[Member], bulk: Sequence[Member], tell: Callable[..., None]
    ) -> None:
        """Each worker has a connection in `members` for instructions, and one in `bulk` for data.

        `tell` sends messages to the proxy.
        """
        self._members, self._bulk, self._tell = members, bulk, tell
        self._everyone = (1 << len(members)) - 1
        self.queries: dict[int, _Query] = {}

    def hear(self, message: Pass | Gather | Forget, payload: Buffer) -> None:
        if isinstance(message, Pass):
            self._pass_on(message, payload)
        elif isinstance(message, Gather):
            first = (message.mask & -message.mask).bit_length() - 1
            self.queries[message.query] = _Query(message.session, first, message.mask)
        else:
            kept = self.queries.items()
            self.queries = {n: each for n, each in kept if each.session != message.session}

    def spread(self, message: Spread, payload: Buffer) -> None:
        encoded = encode(message.chunk), _SYNC  # The echo of `Sync` lets us drop the payload.
        for member, link in enumerate(self._bulk):
            if message.mask >> member & 1:
                link.send_encoded(encoded, payload)

    def hear_member(self, member: int, answers: Sequence[Done]) -> None:
        if told := [each for done in answers if (each := self._count(member, done))]:
            self._tell(*told)

    def _count(self, member: int, done: Done) -> Answered | None:
        if (query := self.queries.get(done.query)) is None:
            return Answered(member, done)
        query.unanswered &= ~(1 << member)
        if not query.unanswered:
            del self.queries[done.query]
            return Answered(query.first, done)
        if done.error is None or query.failed:
            return None
        query.failed = True
        return Answered(None, done)

    def _pass_on(self, message: Pass, payload: Buffer) -> None:
        if all(mask == self._everyone for mask, _ in message.lists):
            encoded = (encode(message),)
            for link in self._members:
                link.send_encoded(encoded, payload)
            return
        lists = list(zip(message.lists, lists_in(message, payload), strict=True))
        for member, link in enumerate(self._members):
            if own := [(entry, data) for entry, data in lists if entry[0] >> member & 1]:
                passed = encode(Pass([entry for entry, _ in own]))
                link.send_encoded((passed,), b"".join(data for _, data in own))
