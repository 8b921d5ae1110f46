"""The proxy's end of a connection on which the client plugin uploads or fetches arrays."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from byways.base.errors import Failure
from byways.protocol import plugin
from byways.protocol.messages import Buffer
from byways.proxy.core.session.session import Session
from byways.transport.aio import Link

_CONGESTED_BACKLOG = 1 << 30


def _ignore() -> None:
    pass


class _Store:
    """One shard that is being uploaded. Pausing it pauses its whole connection."""

    def __init__(self, connection: "TransferConnection") -> None:
        self._connection, self._holding, self._choked = connection, False, False

    @property
    def holding(self) -> bool:
        return self._holding

    @holding.setter
    def holding(self, holding: bool) -> None:
        self._holding = holding
        self._connection.pause_for(self, holding or self._choked)

    def release(self) -> None:
        self.holding = False

    def choke(self, choked: bool) -> None:
        self._choked = choked
        self._connection.pause_for(self, choked or self._holding)


class _Lookup:
    """One shard that is being fetched."""

    def __init__(
        self, connection: "TransferConnection", chunk: plugin.FetchChunk, done: Callable[[], None]
    ) -> None:
        self._connection, self._chunk, self._done = connection, chunk, done
        self.on_drain: Callable[[], None] = _ignore
        self.on_cancel: Callable[[], None] = _ignore

    @property
    def backlog(self) -> int:
        return _CONGESTED_BACKLOG * self._connection.congested

    def send_chunk(self, data: Buffer) -> None:
        self._connection.link.send(self._chunk, payload=data)
        if self.on_drain is not _ignore:
            self._connection.when_drained(self.on_drain)

    def finish(self, failure: Failure | None = None) -> None:
        if failure is not None:
            self._connection.close()
        self._connection.soon(self._done)


class TransferConnection:
    """Carries the bytes of one session's uploads, or of its fetches, for the client plugin."""

    def __init__(
        self, session: Session, transport: asyncio.Transport, link: Link, uploads: bool
    ) -> None:
        self._session, self._transport, self.link, self._uploads = session, transport, link, uploads
        self._loop = asyncio.get_running_loop()
        self._pausers: set[_Store] = set()
        self._draining: set[Callable[[], None]] = set()
        self._fetches = itertools.count()
        self._tag = session.transfers.join(self)
        transport.set_protocol(link)
        link.on_messages, link.on_drain = self._hear, self._drained
        link.on_close = lambda _: self.close()
        link.send(plugin.Joined(self._tag))

    @property
    def congested(self) -> bool:
        return self.link.congested and not self.link.closed

    def lookup(self, size: int, done: Callable[[], None]) -> _Lookup:
        return _Lookup(self, plugin.FetchChunk(next(self._fetches), size), done)

    def close(self) -> None:
        """Close the connection. Fetches that are under way go on, and their bytes are dropped."""
        self.link.close()
        self.soon(self._drained)
        self._session.guard(self._session.transfers.leave, self._tag, self._uploads)

    def soon(self, step: Callable[[], None]) -> None:
        self._loop.call_soon(self._session.guard, step)

    def when_drained(self, step: Callable[[], None]) -> None:
        if not self._draining:
            self.soon(self._drained)
        self._draining.add(step)

    def _drained(self) -> None:
        while self._draining and not self.congested:
            self._session.guard(self._draining.pop())

    def pause_for(self, store: _Store, paused: bool) -> None:
        was_paused = bool(self._pausers)
        self._pausers.add(store) if paused else self._pausers.discard(store)
        if was_paused != bool(self._pausers) and not self._transport.is_closing():
            self._transport.pause_reading() if paused else self._transport.resume_reading()

    def _hear(self, messages: list[Any], payload: Buffer) -> None:
        session = self._session
        for message in messages:
            if type(message) is plugin.SmallUpload:
                session.transfers.add_small(message)
            elif type(message) is plugin.UploadChunk:
                session.guard(session.transfers.add_chunk, message, payload, lambda: _Store(self))
