"""A stream of frames that outlives its connections. No sockets, threads or clocks.

Each end counts the bytes that it sends, and keeps them until the other end acknowledges them. A new
connection begins with each end's count of bytes received, and resumes from exactly there, so the
parser never learns of a break, even in the middle of a frame.

Two kinds of *note* travel between frames, and count as bytes of the stream: an acknowledgement, and
the stream's end. A note looks like a frame with no messages, which no real frame is.
"""

import struct
from collections import deque
from collections.abc import Sequence

from byways.base.errors import LinkError
from byways.protocol.messages import Buffer, Payload, parts_of
from byways.transport.frames import frame

NOTE = struct.Struct("<IIQ")
_ACKNOWLEDGEMENT, _END = 1, 2
END = NOTE.pack(0, _END, 0)
RIDE_ALONG_BYTES = 4 << 10
"""Once this many received bytes are unacknowledged, the next outgoing frame acknowledges them."""
OVERDUE_BYTES = 4 << 20
"""Once this many received bytes are unacknowledged, an acknowledgement is sent by itself."""


class EndedError(LinkError):
    """The other end has given the stream up, or never had it."""


class ResumableStream:
    """One end of a stream. One thread at a time may send, while another receives."""

    def __init__(self) -> None:
        self.received = 0
        """The number of bytes received. Whoever reads the connection adds to it."""
        self._acknowledged = 0
        self._kept: deque[Buffer] = deque()
        """The unacknowledged buffers, not copied, from position `_start` to `_sent`."""
        self._start = self._sent = 0

    @property
    def retained(self) -> int:
        return self._sent - self._start

    @property
    def owed(self) -> int:
        """The number of bytes that this end has received and not yet acknowledged."""
        return self.received - self._acknowledged

    def send(
        self, encoded: Sequence[bytes], payload: Payload = b"", acknowledge: bool = False
    ) -> Sequence[Buffer]:
        """Add a frame, and return the buffers to write. The payload is kept, so must not change."""
        parts = parts_of(payload) if len(payload) else ()
        size = sum(map(len, parts)) if parts else 0
        head = frame(encoded, size)
        if acknowledge or self.received - self._acknowledged >= RIDE_ALONG_BYTES:
            head = self._acknowledgement() + head
        written = (head, *parts)
        self._sent += len(head) + size
        self._kept += written
        return written

    def acknowledge(self) -> Sequence[Buffer]:
        """Acknowledge all bytes received, and return the buffers to write."""
        note = self._acknowledgement()
        self._sent += len(note)
        self._kept.append(note)
        return (note,)

    def _acknowledgement(self) -> bytes:
        self._acknowledged = received = self.received
        return NOTE.pack(0, _ACKNOWLEDGEMENT, received)

    def hear(self, note: Buffer) -> None:
        _, kind, position = NOTE.unpack(note)
        if kind == _END:
            raise EndedError("the other end has ended the link")
        if kind != _ACKNOWLEDGEMENT:
            raise LinkError(f"it sent a note of the unknown kind {kind}")
        self._release(position)

    def resume(self, position: int) -> list[Buffer]:
        """The buffers to resend on a new connection, whose peer has received `position` bytes."""
        if position < self._start:
            raise LinkError(f"it asks for byte {position} again, having acknowledged {self._start}")
        self._release(position)
        rest = list(self._kept)
        if rest:
            rest[0] = memoryview(rest[0])[position - self._start :]
        return rest

    def discard(self) -> None:
        self._kept.clear()
        self._start = self._sent

    def _release(self, position: int) -> None:
        if position > self._sent:
            raise LinkError(f"it has received {position} bytes, of {self._sent} that were sent")
        kept, start = self._kept, self._start
        while kept and start + len(kept[0]) <= position:
            start += len(kept.popleft())
        self._start = start
