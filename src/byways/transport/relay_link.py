"""The link between a relay and the proxy, which batches and bounds sends, and detects silence."""

import asyncio
from collections.abc import Callable
from typing import Any

from byways.base.errors import LinkError
from byways.base.silence import Silence
from byways.protocol.messages import Buffer, Decoder, Message, encode
from byways.protocol.relay import Beat, Data
from byways.transport.aio_handshake import Opening
from byways.transport.aio_stream import StreamLink

WINDOW = 64 << 20
"""The number of unacknowledged bytes above which the link is `full`."""
INLINE_BYTES = 16 << 10


class RelayLink(StreamLink):
    """One end of the resumable link between the proxy and a relay on a client's machine.

    While the link is `full`, its owner should put off sending until `on_drain` is called.
    """

    def __init__(self, decode: Decoder, hear: Callable[[Any], None]) -> None:
        super().__init__(decode)
        self._hear, self.on_messages = hear, self._hear_frame
        self.on_break: Callable[[str], None] = lambda _: None
        """Called with the reason when the connection breaks. If `closed`, the link cannot
        resume."""
        self._batch: list[bytes] = []
        self._silence, self._heard = Silence(), 0

    @property
    def connected(self) -> bool:
        return self._intact

    @property
    def full(self) -> bool:
        return self.congested or self.stream.retained > WINDOW

    def take_over(self, opening: Opening, position: int = 0) -> None:
        self._silence.hear()
        super().take_over(opening, position)

    def hang_up(self, reason: str) -> None:
        """Drop the current connection, and take no more bytes from it. The link can resume."""
        if self._intact:
            self._transport.set_protocol(asyncio.Protocol())
            self._transport.abort()
            self.connection_lost(LinkError(reason))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.on_break(str(self._error or exc or "the connection was closed"))

    def post(self, message: Message) -> None:
        if not self._batch:
            asyncio.get_running_loop().call_soon(self.flush)
        self._batch.append(encode(message))

    def post_data(self, stream: int, data: Buffer) -> None:
        """Send `data` on a numbered stream. The bytes may not be copied, so must never change."""
        if len(data) > INLINE_BYTES:
            self._batch.append(encode(Data(stream)))
            self.flush(data)
        elif data:
            self.post(Data(stream, bytes(data)))

    def flush(self, payload: Buffer = b"") -> None:
        if self._batch:
            batch, self._batch = self._batch, []
            self.send_encoded(batch, payload)

    def tick(self, elapsed: float, patience: float) -> None:
        if not self._intact:
            return
        heard, self._heard = self._heard != self.stream.received, self.stream.received
        if self._silence.tick(elapsed, heard) >= patience:
            return self.hang_up(f"nothing came for {patience:g} s")
        self.acknowledge()
        self.post(Beat())

    def _hear_note(self, note: Buffer) -> None:
        was_full = self.full
        super()._hear_note(note)
        if was_full and not self.full:
            self.on_drain()

    def _hear_frame(self, messages: list[Any], payload: Buffer) -> None:
        if payload:
            messages[-1].data = payload
        for message in messages:
            self._hear(message)
