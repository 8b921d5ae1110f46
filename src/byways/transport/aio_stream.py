"""Resumable links, which outlive their connections, for an asyncio event loop."""

import asyncio
import functools
import logging
from collections.abc import Sequence

from byways.base.address import Address
from byways.base.errors import LinkError
from byways.protocol.messages import Buffer, Decoder, Payload
from byways.transport.aio import Link
from byways.transport.aio_handshake import Opening
from byways.transport.aio_retry import retry
from byways.transport.opening import Dialer, patience_after
from byways.transport.sockets import tune
from byways.transport.stream import END, OVERDUE_BYTES, ResumableStream

logger = logging.getLogger(__name__)


class StreamLink(Link):
    """A resumable link. With no connection it counts as congested, and buffers what is sent."""

    def __init__(self, decode: Decoder) -> None:
        super().__init__(decode)
        self.stream = ResumableStream()
        self._intact, self.congested = False, True
        self._broke: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

    def take_over(self, opening: Opening, position: int = 0) -> None:
        """Resume over a new connection, whose other end has received `position` bytes."""
        opening.check()
        rest = self.stream.resume(position)
        self._broke = asyncio.get_running_loop().create_future()
        self._attach(opening.transport)
        self._intact, self.congested = True, False
        if rest:
            self._write(rest)
        self.on_drain()
        self.feed(opening.unread)

    def send_encoded(self, encoded: Sequence[bytes], payload: Payload = b"") -> None:
        """Send a frame. The payload is kept until it is acknowledged, and must never change."""
        if not self.closed:
            self._write(self.stream.send(encoded, payload))

    def acknowledge(self) -> None:
        if not self.closed:
            self._write(self.stream.acknowledge())

    def close(self, flush: bool = False) -> None:
        """End the stream, and tell the other end unless the link is congested."""
        tell = not (self.closed or self.congested)
        if tell:
            self._write((END,))
        self._intact = False
        self.stream.discard()
        super().close(flush=tell)

    def connection_lost(self, exc: Exception | None) -> None:
        self._intact, self.congested = False, True
        if not self._broke.done():
            self._broke.set_result(exc)

    def eof_received(self) -> None:
        self._transport.abort()  # Closing would first wait for our writes, which nobody reads.

    def buffer_updated(self, nbytes: int) -> None:
        stream = self.stream
        stream.received += nbytes
        try:
            super().buffer_updated(nbytes)
        except Exception as error:  # The bytes already count as received, so the link must end.
            logger.exception("could not handle a message from %s", self.peer)
            self._fail(LinkError(f"one of its messages could not be handled: {error!r}"))
        if stream.owed >= OVERDUE_BYTES:
            self.acknowledge()

    def _hear_note(self, note: Buffer) -> None:
        self.stream.hear(note)

    def _write(self, parts: Sequence[Buffer]) -> None:
        if self._intact and not self._transport.is_closing():
            if len(parts) == 1:
                self._transport.write(parts[0])
            else:
                self._transport.writelines(parts)


class DialedLink(StreamLink):
    """The dialing end of a resumable link. Its owner awaits `open`, and then runs `keep`."""

    def __init__(self, address: Address, secret: bytes, decode: Decoder, timeout: float) -> None:
        super().__init__(decode)
        self._address, self._timeout, self._dialer = address, timeout, Dialer(secret)
        self.patience: float | None = None
        """If set, the seconds to keep redialing after the connection breaks. It overrides the
        link's own timeout, for an owner that decides by itself when the peer is dead."""

    async def open(self) -> None:
        await self._connect(self._timeout)

    async def keep(self) -> None:
        """Replace each connection that breaks. Raises `OSError` once the stream has ended."""
        try:
            while True:
                cause = await self._broke
                if self.closed:
                    raise self._error or LinkError("the link is closed")
                await self._connect(self.patience or patience_after(cause, self._timeout))
                logger.info(
                    "resumed a link with %s whose connection broke (%s)",
                    self.peer,
                    cause or "it was closed",
                )
        finally:
            self.close()

    async def _connect(self, seconds: float) -> None:
        backoff = self._dialer.backoff(seconds, self._timeout)
        attempt = functools.partial(self._attempt, backoff.attempt_seconds)
        await retry(attempt, functools.partial(self._dialer.pause_after, backoff))

    async def _dial(self, protocol: asyncio.BaseProtocol) -> None:
        await asyncio.get_running_loop().create_connection(lambda: protocol, *self._address)

    async def _attempt(self, seconds: float) -> None:
        opening = Opening()
        try:
            async with asyncio.timeout(seconds):
                await self._dial(opening)
                position = await opening.follow(self._dialer.say_hello(self.stream.received))
            if self.closed:
                raise LinkError("the link is closed")
            opening.check()
            tune(opening.transport.get_extra_info("socket"), self._timeout)
            self.take_over(opening, position)
        except BaseException:
            opening.close()
            raise
