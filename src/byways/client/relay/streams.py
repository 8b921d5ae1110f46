"""The streams on the relay's link to the proxy, and their flow control."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from byways.ifrt.http2.headers import Headers
from byways.protocol import relay
from byways.protocol.messages import Buffer
from byways.transport.relay_link import INLINE_BYTES, WINDOW, RelayLink


class Sink(Protocol):
    """The receiver, in the relay, of the bytes that the proxy sends on one stream."""

    @property
    def backlog(self) -> int: ...

    def write(self, data: Buffer) -> None: ...

    def finish(self, trailers: bytes) -> None: ...

    def hold(self, held: bool) -> None:
        """Pause (if `held`) or resume reading this stream from the client, as the proxy asks."""


class _Pushed:
    """Holds an array's bytes that the proxy has sent ahead, until the client asks for them."""

    def __init__(self, number: int, connection: int) -> None:
        self.number, self.connection, self.backlog = number, connection, 0
        self.parts: deque[Buffer] = deque()
        self.trailers: bytes | None = None

    def write(self, data: Buffer) -> None:
        self.parts.append(data)
        self.backlog += len(data)

    def finish(self, trailers: bytes) -> None:
        self.trailers = trailers

    def hold(self, held: bool) -> None:
        pass


class Streams:
    """Multiplexes clients' calls and connections as numbered streams on the link to the proxy."""

    def __init__(self, tell: Callable[[str], None], on_idle: Callable[[], None]) -> None:
        self._tell, self._on_idle = tell, on_idle
        self.link = RelayLink(relay.decode_to_relay, self._hear)
        self.link.on_drain = self._regulate
        self.connections: dict[int, asyncio.Transport] = {}
        """The clients' connections, by the client's port."""
        self._choked: set[int] = set()
        self._paused = True
        self._sinks: dict[int, Sink] = {}
        self._pushed: dict[tuple[int, int], _Pushed] = {}
        self._behind: dict[int, Sink] = {}
        """By stream number, the receivers of large messages that the client has yet to read."""
        self._held: set[int] = set()
        self._numbers = itertools.count(1)

    def join(self, port: int, transport: asyncio.Transport) -> None:
        self.connections[port] = transport
        self._set_reading(port)

    def leave(self, port: int) -> None:
        for key, pushed in list(self._pushed.items()):
            if pushed.connection == port:
                self.cancel(self._pushed.pop(key).number)
        self.connections.pop(port, None)
        self._choked.discard(port)
        self.link.post(relay.Closed(port))
        if not self.connections:
            self._on_idle()

    def open(self, sink: Sink, port: int, headers: Headers | None) -> int:
        self._sinks[number := next(self._numbers)] = sink
        self.link.post(relay.Open(number, port, headers))
        return number

    def claim(self, sink: Sink, session: int, handle: int) -> int | None:
        """Give `sink` an array's bytes, if the proxy sent them before the client asked for them.

        `session` and `handle` are the client's session id and its id for those bytes. Returns the
        number of the stream that carries them, or None if they were not sent ahead.
        """
        if (pushed := self._pushed.pop((session, handle), None)) is None:
            return None
        for part in pushed.parts:
            sink.write(part)
        if pushed.trailers is not None:
            sink.finish(pushed.trailers)
        for table in (self._sinks, self._behind):
            if pushed.number in table:
                table[pushed.number] = sink
        return pushed.number

    def send(self, number: int, data: Buffer) -> None:
        self.link.post_data(number, data)
        if self.link.full:
            self._regulate()

    def forget(self, number: int) -> None:
        self._sinks.pop(number, None)
        self._held.discard(number)

    def cancel(self, number: int) -> None:
        self._behind.pop(number, None)
        if number in self._sinks:
            self.forget(number)
            self.link.post(relay.Cancel(number))

    def drained(self, number: int) -> None:
        """Note that a client has read from stream `number`, and resume streams that caught up.

        The proxy is asked to pause a stream whose client falls behind. All paused streams resume
        once the total of unread bytes is under half the flow-control window.
        """
        if (sink := self._behind.get(number)) is None:
            return
        if not sink.backlog:
            del self._behind[number]
        roomy = self._held and self._backlog() < WINDOW // 2
        for each in [each for each in self._held if roomy or each not in self._behind]:
            self._held.remove(each)
            self.link.post(relay.Hold(each, False))

    def _backlog(self) -> int:
        return sum(sink.backlog for sink in self._behind.values())

    def _regulate(self) -> None:
        if self._paused != self.link.full:
            self._paused = self.link.full
            for port in self.connections:
                self._set_reading(port)

    def _set_reading(self, port: int) -> None:
        if (transport := self.connections.get(port)) and not transport.is_closing():
            stop = self._paused or port in self._choked
            transport.pause_reading() if stop else transport.resume_reading()

    def _hear(self, message: Any) -> None:
        match message:
            case relay.Data(number, data) if sink := self._sinks.get(number):
                sink.write(data)
                if len(data) > INLINE_BYTES and sink.backlog:
                    self._behind[number] = sink
                    if number not in self._held and self._backlog() > WINDOW:
                        self._held.add(number)
                        self.link.post(relay.Hold(number, True))
            case relay.Finish(number, trailers) if sink := self._sinks.get(number):
                self.forget(number)
                sink.finish(trailers)
            case relay.Hold(number, held) if sink := self._sinks.get(number):
                sink.hold(held)
            case relay.Push(number, port) if port not in self.connections:
                self.link.post(relay.Cancel(number))
            case relay.Push(number, port, session, handle):
                self._sinks[number] = self._pushed[session, handle] = _Pushed(number, port)
            case relay.Choke(port, choked) if port in self.connections:
                self._choked.add(port) if choked else self._choked.discard(port)
                self._set_reading(port)
            case relay.Say(text):
                self._tell(text)
