"""Links for an asyncio event loop. Each link ends with its connection."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any, cast

from byways.base.address import Address
from byways.base.buffers import unfilled
from byways.base.errors import LinkError
from byways.protocol.messages import Buffer, Decoder, Message, Payload, encode, parts_of
from byways.transport.aio_handshake import Opening
from byways.transport.frames import HEADER, frame, read_header
from byways.transport.secret import prove
from byways.transport.sockets import tune, unpace
from byways.transport.stream import NOTE, EndedError

logger = logging.getLogger(__name__)

# Most links of a large cluster carry little, so a buffer grows only once a read has filled it.
_FIRST_BUFFER_SIZE, _BUFFER_SIZE = 1 << 10, 1 << 16
_HIGH_WATER = 4 << 20


def _ignore(*_: Any) -> None:
    pass


class Link(asyncio.BufferedProtocol):
    """A link that calls `on_messages(messages, payload)` per frame, and `on_close(reason)` once."""

    def __init__(self, decode: Decoder) -> None:
        self.on_messages: Callable[[list[Any], Buffer], None] = _ignore
        self.on_close: Callable[[str], None] = _ignore
        self.on_drain: Callable[[], None] = _ignore
        self.congested = False
        self.closed = False
        self.peer = "a child process"
        self.local = False
        """Whether both ends of the connection have the same IP address."""
        self.own_host = ""
        self._decode = decode
        self._error: OSError | None = None
        self._buffer, self._filled = bytearray(_FIRST_BUFFER_SIZE), 0
        self._capacity = _FIRST_BUFFER_SIZE
        # A payload is received straight into a buffer of its own.
        self._payload: bytearray | None = None
        self._payload_filled = 0
        self._messages: list[Any] = []

    @classmethod
    async def dial(cls, address: Address, secret: bytes, decode: Decoder, timeout: float) -> "Link":
        link, opening = cls(decode), Opening()
        try:
            async with asyncio.timeout(timeout):
                await asyncio.get_running_loop().create_connection(lambda: opening, *address)
                await opening.follow(prove(secret, dialing=True))
            link.take_over(opening)
        except BaseException:
            opening.close()
            raise
        return link

    def take_over(self, opening: Opening) -> None:
        """Make this link the protocol of the connection in `opening`, whose handshake is done."""
        opening.check()
        self._attach(opening.transport)
        self.feed(opening.unread)

    def _attach(self, transport: asyncio.Transport) -> None:
        transport.set_protocol(self)
        self.connection_made(transport)
        unpace(transport.get_extra_info("socket"))
        peer, own = (transport.get_extra_info(end) for end in ("peername", "sockname"))
        self.peer = str(Address(*(peer or ("?", 0))[:2]))
        self.local = bool(peer and own and peer[0] == own[0])
        self.own_host = own[0] if own else ""

    def feed(self, data: Buffer) -> None:
        """Take bytes that another protocol has read from the connection."""
        rest = memoryview(data)
        while rest and not self.closed:
            buffer = self.get_buffer(len(rest))
            size = min(len(buffer), len(rest))
            buffer[:size], rest = rest[:size], rest[size:]
            self.buffer_updated(size)

    data_received = feed

    def give_up_after(self, timeout: float) -> None:
        if not self._transport.is_closing():
            tune(self._transport.get_extra_info("socket"), timeout)

    def send(self, *messages: Message, payload: Payload = b"") -> None:
        self.send_encoded([encode(message) for message in messages], payload)

    def send_encoded(self, encoded: Sequence[bytes], payload: Payload = b"") -> None:
        if self.closed or self._transport.is_closing():
            return
        if len(payload):
            parts = parts_of(payload)
            self._transport.writelines((frame(encoded, sum(map(len, parts))), *parts))
        else:
            self._transport.write(frame(encoded))

    def close(self, flush: bool = False) -> None:
        """Close without calling `on_close`."""
        self.closed = True
        self.on_close = self.on_messages = self.on_drain = _ignore
        if hasattr(self, "_transport"):
            (self._transport.close if flush else self._transport.abort)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_HIGH_WATER)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        on_close, self.on_close = self.on_close, _ignore
        self.on_messages = self.on_drain = _ignore
        on_close(str(self._error or exc or "it closed its connection"))

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self.on_drain()

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._payload is not None:
            return memoryview(self._payload)[self._payload_filled :]
        return memoryview(self._buffer)[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        try:
            if self._payload is None:
                self._filled += nbytes
                self._parse()
            else:
                self._payload_filled += nbytes
                if self._payload_filled == len(self._payload):
                    payload, self._payload = self._payload, None
                    self.on_messages(self._messages, payload)
        except LinkError as error:
            self._fail(error)

    def _hear_note(self, note: Buffer) -> None:
        raise LinkError("it sent a frame with no messages")

    def _fail(self, error: LinkError) -> None:
        level = logging.DEBUG if isinstance(error, EndedError) else logging.WARNING
        logger.log(level, "closed the link with %s: %s", self.peer, error)
        self._error, self.closed = error, True
        self._transport.abort()

    def _parse(self) -> None:
        data, end = memoryview(self._buffer), self._filled
        at = needed = 0
        while end - at >= HEADER.size and not self.closed:
            size, payload_size = read_header(data, at)
            if not size:
                if end - at < NOTE.size:
                    break
                at += NOTE.size
                self._hear_note(data[at - NOTE.size : at])
                continue
            if end - at < HEADER.size + size:
                needed = HEADER.size + size
                break
            at += HEADER.size + size
            messages = self._decode(data[at - size : at])
            if end - at < payload_size:
                self._messages, self._payload = messages, unfilled(payload_size)
                self._payload_filled = end - at
                self._payload[: end - at] = data[at:end]
                at = end
                break
            at += payload_size
            self.on_messages(messages, bytes(data[at - payload_size : at]) if payload_size else b"")
        self._filled = end - at
        if end == len(data):
            self._capacity = _BUFFER_SIZE
        capacity = max(needed, self._capacity)
        if capacity != len(self._buffer):
            self._buffer = bytearray(capacity)
        elif not (at and self._filled):
            return
        self._buffer[: self._filled] = bytes(data[at:end])
