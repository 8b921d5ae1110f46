"""Writes uploads to a connection, in order, without making the program wait for the network."""

import bisect
import contextlib
import itertools
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import msgspec

from byways.base.errors import LinkError
from byways.base.threads import Threads
from byways.protocol.messages import Buffer
from byways.transport.blocking import Link

MAX_COPIED_BYTES = 256 << 20
"""The limit on upload bytes that are copied and queued for sending. Beyond it, uploads block."""
_PARTS_AT_ONCE = 16
_POLL_MS = 100
_CLOSED = "the connection is closed"


class _Message(msgspec.Struct, gc=False):
    parts: list[Buffer]
    ends: list[int]
    """The offset within the message at which each of `parts` ends."""
    sent: list[int] = []
    """Byte counts of the writes so far. Their sum is how much of the message has been sent."""
    copied: int = 0

    @property
    def left(self) -> int:
        return self.ends[-1] - sum(self.sent)

    def write_to(self, sock: socket.socket) -> None:
        """Write the rest of the message. Raises `BlockingIOError` once the socket is full."""
        while (sent := sum(self.sent)) < self.ends[-1]:
            at = bisect.bisect_right(self.ends, sent)
            parts = self.parts[at : at + _PARTS_AT_ONCE]
            if sent:
                self.sent[:] = [sent]
                parts[0] = memoryview(parts[0])[sent - self.ends[at] :]
            # No Python runs between the write and its record, so Ctrl-C cannot come between them.
            self.sent.extend(map(sock.sendmsg, [parts]))


class Sender:
    """Sends uploads in order on one connection to the proxy.

    The calling thread writes what the socket takes at once, and a background thread the rest.
    """

    def __init__(self, link: Link, threads: Threads, on_close: Callable[[], None]) -> None:
        self._link, self._socket, self._on_close = link, link.socket, on_close
        self._socket.setblocking(False)
        self._queue: deque[_Message] = deque()
        self._writing, self._queued = threading.Lock(), threading.Event()
        self.closed = False
        threads.start("byways-upload", self._write_in_background)
        threads.start("byways-upload-watch", self._watch)

    def send(self, data: bytes) -> None:
        """Send a small message. Raises `OSError` if the connection has closed."""
        try:
            self._queue.append(_Message([data], [len(data)]))
            self._write()
        finally:
            if self._queue:
                self._queued.set()

    @contextlib.contextmanager
    def sending(self, parts: list[Buffer], seconds: float | None) -> Iterator[None]:
        """Queue `parts` as one message now, and write them when the `with` block ends.

        The caller's thread writes for up to `seconds` (None means to the end), and leaves a copy of
        the rest to the background thread, so the caller may then change the parts. After an
        exception, the background thread writes the parts themselves.
        """
        if self.closed:
            raise LinkError(_CLOSED)
        message = _Message(parts, list(itertools.accumulate(map(len, parts))))
        try:
            self._queue.append(message)
            yield
            self._write_for(message, seconds)
        finally:
            if self._queue:
                self._queued.set()

    def close(self) -> None:
        self.closed = True
        self._on_close()
        self._link.interrupt()
        self._queued.set()

    def _write_for(self, message: _Message, seconds: float | None) -> None:
        began = time.monotonic()
        with contextlib.suppress(OSError):  # The proxy fails the array.
            self._write()
            while message.left:
                left = _POLL_MS if seconds is None else (began + seconds - time.monotonic()) * 1e3
                if left <= 0 and self._copy(message):
                    return
                self._wait_for_room(left if left > 0 else _POLL_MS)
                self._write()

    def _copy(self, message: _Message) -> bool:
        with self._writing:
            if sum(each.copied for each in self._queue.copy()) + message.left > MAX_COPIED_BYTES:
                return False
            at = bisect.bisect_right(message.ends, sum(message.sent))
            message.parts[:] = [b""] * at + list(map(bytes, message.parts[at:]))
            message.copied = message.left
        return True

    def _write(self) -> None:
        with self._writing:
            if self.closed:
                raise LinkError(_CLOSED)
            try:
                while self._queue:
                    self._queue[0].write_to(self._socket)
                    self._queue.popleft()
            except BlockingIOError:
                pass
            except OSError:
                self.close()
                raise

    def _wait_for_room(self, milliseconds: float) -> None:
        poll = select.poll()
        with self._writing:
            if self.closed:
                return
            poll.register(self._socket, select.POLLOUT)
        poll.poll(milliseconds)

    def _write_in_background(self) -> None:
        with contextlib.suppress(OSError):
            while self._queued.wait() and not self.closed:
                self._queued.clear()
                self._write()
                while self._queue:
                    self._wait_for_room(_POLL_MS)
                    self._write()

    def _watch(self) -> None:
        """Block until the connection closes, then close this sender and drop its queued uploads.

        Later uploads then fail at once, instead of being lost on a dead connection.
        """
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)  # The proxy sends nothing.
        poll.poll()
        self.close()
        with self._writing:
            self._queue.clear()
            self._link.close()
