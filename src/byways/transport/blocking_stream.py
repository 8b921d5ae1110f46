"""Resumable links, which outlive their connections, for use from threads.

The receiving thread owns the socket. Only that thread closes it, or replaces a broken one, which it
does inside the read that found the break. Meanwhile, whatever any thread sends is buffered.
"""

import contextlib
import functools
import io
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from byways.base.address import Address
from byways.base.errors import LinkError
from byways.base.silence import Silence
from byways.protocol.messages import Buffer, Decoder, Message, Payload, encode
from byways.transport import opening
from byways.transport.blocking import Link, open_link
from byways.transport.frames import HEADER, read_header
from byways.transport.handshake import HANDSHAKE_SECONDS
from byways.transport.retry import retry
from byways.transport.sockets import tune
from byways.transport.stream import END, NOTE, ResumableStream

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_CLOSED = "the link is closed"


class _Source(io.RawIOBase):
    def __init__(self, fill: Callable[[memoryview], int]) -> None:
        self.readinto = fill  # type: ignore[method-assign, assignment]

    def readable(self) -> bool:
        return True


class StreamLink(Link):
    """A resumable link, which raises `OSError` only once its stream has ended for good."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock, _Source(self._fill))
        self.stream = ResumableStream()
        self._changed = threading.Condition()
        """The condition that guards `socket` and `_ended`, and wakes a thread that waits on
        them."""
        self._intact = self._ended = False
        self._error: OSError | None = None

    def send(self, *messages: Message, payload: Payload = b"", acknowledge: bool = False) -> None:
        """Send a frame. The payload is kept until it is acknowledged, and must never change."""
        encoded = [encode(message) for message in messages]
        with self._sending:
            if self._ended:
                raise LinkError(_CLOSED)
            self._write(self.stream.send(encoded, payload, acknowledge))

    def acknowledge(self) -> None:
        with self._sending:
            self._write(self.stream.acknowledge())

    def receive(self, decode: Decoder) -> list[Any]:
        while True:
            size, self.payload_size = read_header(header := self.read(HEADER.size))
            if size:
                return decode(self.read(size))
            self.stream.hear(header + self.read(NOTE.size - HEADER.size))

    def interrupt(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
            super().interrupt()

    def close(self) -> None:
        self.interrupt()
        self._reader.close()
        self._close_socket()
        self.stream.discard()

    def _write(self, parts: Sequence[Buffer]) -> None:
        if self._intact:
            try:
                for part in parts:
                    self.socket.sendall(part)
            except OSError as error:
                self._intact, self._error = False, self._error or error.with_traceback(None)
                super().interrupt()  # So that the receiving thread notices.

    def _fill(self, buffer: memoryview, flags: int = 0) -> int:
        while True:
            try:
                if size := self.socket.recv_into(buffer, 0, flags):
                    self.stream.received += size
                    return size
            except OSError as error:
                self._error = self._error or error.with_traceback(None)
            self._close_socket()
            if self._ended:
                raise LinkError(_CLOSED)
            cause, self._error = self._error, None
            try:
                self._reconnect(cause)
            except OSError:
                self.interrupt()
                raise
            logger.info("resumed a link whose connection broke (%s)", cause or "it was closed")

    def _reconnect(self, cause: OSError | None) -> None:
        raise NotImplementedError

    def _close_socket(self) -> None:
        super().interrupt()  # A sender may be blocked while it holds `_sending`.
        with self._sending, self._changed:
            self._intact = False
            self.socket.close()

    def _resume(self, position: int, first: bytes = b"") -> None:
        with self._sending:
            rest = self.stream.resume(position)
            self._intact = True
            self._write([first, *rest] if first else rest)


class DialedLink(StreamLink):
    """The end of a resumable link that dials each connection."""

    def __init__(self, address: Address, secret: bytes, timeout: float) -> None:
        self._address, self._timeout, self._dialer = address, timeout, opening.Dialer(secret)
        sock, position = self._connect(0, timeout, time.sleep)
        super().__init__(sock)
        self._resume(position)

    def close(self) -> None:
        """Close the link and tell the other end, which would otherwise await a new connection."""
        with contextlib.suppress(OSError):
            self.socket.send(END, socket.MSG_DONTWAIT)
        super().close()

    def _reconnect(self, cause: OSError | None) -> None:
        seconds = opening.patience_after(cause, self._timeout)
        sock, position = self._connect(self.stream.received, seconds, self._pause)
        with self._changed:
            self.socket = sock
            if self._ended:
                raise LinkError(_CLOSED)
        self._resume(position)

    def _pause(self, seconds: float) -> None:
        with self._changed:
            if self._changed.wait_for(lambda: self._ended, seconds):
                raise LinkError(_CLOSED)

    def _connect(
        self, received: int, seconds: float, pause: Callable[[float], None]
    ) -> tuple[socket.socket, int]:
        backoff = self._dialer.backoff(seconds, self._timeout)

        def attempt() -> tuple[socket.socket, int]:
            sock = socket.create_connection(self._address, backoff.attempt_seconds)
            return sock, open_link(sock, self._dialer.say_hello(received), self._timeout)

        return retry(attempt, functools.partial(self._dialer.pause_after, backoff), pause)


class AcceptedLink(StreamLink):
    """The end of a resumable link that accepts each connection."""

    def __init__(self, sock: socket.socket, attempt: int, on_end: Callable[[], object]) -> None:
        super().__init__(sock)
        self.patience: float | None = HANDSHAKE_SECONDS
        """Seconds to wait for a new connection. With None, the link waits until `interrupt`."""
        self._attempt, self._on_end = attempt, on_end
        self._offered: tuple[socket.socket, int] | None = None
        self._timeout: float | None = None
        self._if_cut_off: float | None = None

    def give_up_after(self, timeout: float, if_cut_off: float | None = None) -> None:
        """Set how many seconds the link waits on a silent network, and then for a new connection.

        If the connection timed out rather than closed, the dialing end may well be alive, so the
        link waits `if_cut_off` seconds for it instead. Only the receiving thread may call this.
        """
        self._timeout = self.patience = timeout
        self._if_cut_off = if_cut_off
        tune(self.socket, timeout)

    def offer(self, sock: socket.socket, hello: opening.Hello) -> None:
        """Hand a new connection over to the receiving thread. Any thread may call this."""
        with self._changed:
            if self._ended or hello.attempt <= self._attempt:
                return sock.close()
            self._drop_offer()
            self._attempt, self._offered = hello.attempt, (sock, hello.received)
            self._changed.notify_all()
            Link.interrupt(self)  # This end may not know yet that the old connection broke.

    def interrupt(self) -> None:
        self._on_end()
        with self._changed:
            super().interrupt()
            self._drop_offer()

    def _drop_offer(self) -> None:
        if self._offered is not None:
            self._offered[0].close()
            self._offered = None

    def _reconnect(self, cause: OSError | None) -> None:
        seconds = None if self.patience is None else opening.patience_after(cause, self.patience)
        if self._if_cut_off and not (cause is None or isinstance(cause, ConnectionError)):
            seconds = self._if_cut_off
        silence = Silence()
        with self._changed:
            while self._offered is None:
                if self._ended:
                    raise LinkError(_CLOSED)
                if seconds is not None and silence.seconds >= seconds:
                    raise LinkError(f"its connection broke, and no other came for {seconds:g} s")
                self._changed.wait(seconds and _TICK_SECONDS)
                silence.tick(_TICK_SECONDS)
            (self.socket, position), self._offered = self._offered, None
        tune(self.socket, self._timeout)
        self._resume(position, opening.answer(self.stream.received))


class AcceptedLinks:
    """The resumable links that were opened at one port, and have not ended."""

    def __init__(self, secret: bytes) -> None:
        self._secret, self._lock = secret, threading.Lock()
        self._links: dict[bytes, AcceptedLink] = {}

    def accept(self, sock: socket.socket) -> AcceptedLink | None:
        """Take over a new socket. Returns a link for a new stream, and None for a resumed one."""
        sock.settimeout(HANDSHAKE_SECONDS)
        hello = open_link(sock, opening.hear_hello(self._secret))
        with self._lock:
            if link := self._links.get(hello.stream):
                link.offer(sock, hello)
                return None
            if hello.opened:
                with sock:
                    sock.sendall(opening.UNKNOWN)
                return None
            link = AcceptedLink(sock, hello.attempt, lambda: self._links.pop(hello.stream, None))
            self._links[hello.stream] = link
        link._resume(0, opening.answer(0))
        return link
