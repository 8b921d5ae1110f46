"""A gRPC server on `h2`, which drains and answers requests in batches.

The stock gRPC server hands each message to a thread, which costs five times the rest of a
dispatch.
"""

import asyncio
import base64
import logging
import struct
import urllib.parse
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import h2.config
import h2.connection
import h2.events
import h2.exceptions
from google.protobuf.message import DecodeError
from h2.settings import SettingCodes

from byways.errors import Code, Failure, FailureError, refusal

logger = logging.getLogger(__name__)

Buffer = bytes | bytearray | memoryview

PREFIX = struct.Struct(">BI")
_SMALL_WINDOW = 1 << 16
_BULK_WINDOW = 16 << 20
_CONNECTION_WINDOW = 1 << 30
_MAX_FRAME = 4 << 20
_MAX_STATUS_TEXT = 2000
_RESPONSE_HEADERS = [(b":status", b"200"), (b"content-type", b"application/grpc")]
_OK_TRAILERS = [(b"grpc-status", b"0")]


def _ignore(*_: Any) -> None:
    pass


class Call:
    """One RPC. Its handler sets the callbacks, and the limit on incoming messages."""

    def __init__(self, connection: "Connection", stream: int, headers: dict[bytes, bytes]) -> None:
        self.connection, self.stream, self._headers = connection, stream, headers
        self.method = headers.get(b":path", b"").decode(errors="replace")
        self.on_message: Callable[[bytes], None] = _ignore
        self.on_end: Callable[[], None] = _ignore
        """The client has sent all it will."""
        self.on_cancel: Callable[[], None] = _ignore
        """The call ended, and not through `finish`."""
        self.on_drain: Callable[[], None] = _ignore
        self.max_message = 1 << 16
        self.over = False
        self.holding = False
        """While set, the client gets no further window for this call."""
        self.backlog = 0
        self._window = _SMALL_WINDOW
        self._consumed = 0
        self._parts: list[bytes] = []
        self._buffered, self._needed = 0, PREFIX.size
        self._outgoing: deque[Buffer] = deque()
        self._started = False
        self._trailers: list[tuple[bytes, bytes]] | None = None

    def metadata(self, key: bytes) -> bytes:
        """A binary metadata value."""
        try:
            return base64.b64decode(self._headers[key] + b"==")
        except (KeyError, ValueError):
            raise refusal(f"the call lacks a readable {key.decode()}") from None

    def send(self, *messages: bytes) -> None:
        self.send_framed(b"".join([PREFIX.pack(0, len(m)) + m for m in messages]))

    def send_framed(self, *parts: Buffer) -> None:
        """Send bytes that already hold their messages' prefixes."""
        if not self.over:
            self._outgoing.extend(parts)
            self.backlog += sum(map(len, parts))
            self.connection.wants_to_write(self)

    def finish(self, failure: Failure | None = None) -> None:
        if self.over:
            return
        self._trailers = _OK_TRAILERS
        if failure is not None:
            text = urllib.parse.quote(failure.message[:_MAX_STATUS_TEXT], " ,:;()[]'/").strip()
            self._trailers = [
                (b"grpc-status", b"%d" % failure.code),
                (b"grpc-message", text.encode()),
            ]
        self._silence()
        self.connection.wants_to_write(self)

    def widen(self) -> None:
        """This connection carries bulk bytes: let the client send far ahead."""
        self._window = _BULK_WINDOW
        self.connection.widen()

    def release(self) -> None:
        self.holding = False
        self.connection.wants_to_write(self)

    def cancel(self, failure: Failure | None = None) -> None:
        on_cancel = self.on_cancel
        if failure is not None:
            self.finish(failure)
        self._silence()
        on_cancel()

    def _silence(self) -> None:
        self.over, self.holding = True, False
        self._parts = []
        self.on_message = self.on_end = self.on_cancel = self.on_drain = _ignore

    def _receive(self, data: bytes, flow: int) -> None:
        self._consumed += flow
        if self._consumed > self._window // 4:
            self.connection.wants_to_write(self)
        if self.over:
            return
        if self._parts:
            self._parts.append(data)
            self._buffered += len(data)
            if self._buffered < self._needed:
                return
            data, self._parts = b"".join(self._parts), []
        at, end = 0, len(data)
        while at < end and not self.over:
            needed = PREFIX.size
            if end - at >= needed:
                compressed, size = PREFIX.unpack_from(data, at)
                if compressed:
                    raise refusal("Byways takes no compressed messages", Code.UNIMPLEMENTED)
                if size > self.max_message:
                    text = f"a message of {size} bytes is over the limit of {self.max_message}"
                    raise refusal(text, Code.RESOURCE_EXHAUSTED)
                needed += size
            if end - at < needed:
                self._parts, self._buffered, self._needed = [data[at:]], end - at, needed
                return
            self.on_message(data[at + PREFIX.size : at + needed])
            at += needed

    def _end(self) -> None:
        if self._parts:
            raise refusal("the call ended in the middle of a message")
        self.on_end()

    def _write(self, http: h2.connection.H2Connection, congested: bool) -> bool:
        """Write what the windows allow. Returns whether nothing is left waiting."""
        if self._consumed > self._window // 4 and not (self.holding or self.over):
            http.increment_flow_control_window(self._consumed, self.stream)
            self._consumed = 0
        if not self._started and (self._outgoing or self._trailers):
            self._started = True
            http.send_headers(self.stream, _RESPONSE_HEADERS)
        while self._outgoing and not congested:
            room = min(http.local_flow_control_window(self.stream), http.max_outbound_frame_size)
            if room <= 0:
                break
            part = self._outgoing.popleft()
            if len(part) > room:
                self._outgoing.appendleft(memoryview(part)[room:])
                part = memoryview(part)[:room]
            http.send_data(self.stream, cast(bytes, part))
            self.backlog -= len(part)
        if self._trailers and not self._outgoing:
            http.send_headers(self.stream, self._trailers, end_stream=True)
            self._trailers = None
        return not self._outgoing


class Connection(asyncio.Protocol):
    """Gives each new `Call` to `serve`, which may refuse it by raising `FailureError`."""

    def __init__(self, serve: Callable[[Call], None]) -> None:
        self._serve = serve
        config = h2.config.H2Configuration(
            client_side=False,
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
            validate_inbound_headers=False,
            normalize_inbound_headers=False,
        )
        self._http = h2.connection.H2Connection(config)
        self._http.local_settings.max_concurrent_streams = 1 << 16
        self._http.local_settings.acknowledge()
        self._calls: dict[int, Call] = {}
        self._writers: dict[int, Call] = {}
        self._consumed = 0
        self._scheduled = self._congested = self._wide = False
        self.heard = True
        """Set whenever bytes arrive. Whoever watches for silence clears it."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(4 << 20)
        self._loop = asyncio.get_running_loop()
        self._http.initiate_connection()
        self._http.update_settings({SettingCodes.MAX_FRAME_SIZE: _MAX_FRAME})
        self._http.max_inbound_frame_size = _MAX_FRAME  # A client may use it before its ACK.
        self._http.increment_flow_control_window(_CONNECTION_WINDOW)
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        calls, self._calls, self._writers = self._calls, {}, {}
        for call in calls.values():
            call.cancel()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._schedule()

    def ping(self) -> None:
        if not self.transport.is_closing():
            self._http.ping(b"byways..")
            self._schedule()

    def widen(self) -> None:
        if not self._wide:
            self._wide = True
            self._http.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: _BULK_WINDOW})

    def wants_to_write(self, call: Call) -> None:
        if call.stream in self._calls:
            self._writers[call.stream] = call
            self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self.flush)

    def data_received(self, data: bytes) -> None:
        self.heard = True
        try:
            events = self._http.receive_data(data)
        except h2.exceptions.H2Error as error:
            logger.info("closed a connection that broke the rules of HTTP/2: %s", error)
            self.transport.abort()
            return
        if any(type(event) is h2.events.ConnectionTerminated for event in events):
            self.transport.close()
            return
        for event in events:
            call = self._calls.get(getattr(event, "stream_id", 0))
            try:
                if type(event) is h2.events.DataReceived:
                    self._consumed += event.flow_controlled_length
                    if call is not None:
                        call._receive(event.data, event.flow_controlled_length)
                elif type(event) is h2.events.RequestReceived:
                    call = Call(self, event.stream_id, dict(event.headers))
                    self._calls[event.stream_id] = call
                    self._serve(call)
                elif call is not None and type(event) is h2.events.StreamEnded:
                    call._end()
                elif call is not None and type(event) is h2.events.StreamReset:
                    self._forget(call)
                    call.cancel()
            except (FailureError, DecodeError) as error:
                assert call is not None
                call.cancel(Failure.from_exception(error, "unreadable message"))
        self._schedule()

    def _forget(self, call: Call) -> None:
        self._calls.pop(call.stream, None)
        self._writers.pop(call.stream, None)

    def flush(self) -> None:
        self._scheduled = False
        if self.transport.is_closing():
            return
        if self._consumed > _CONNECTION_WINDOW // 2:
            self._http.increment_flow_control_window(self._consumed)
            self._consumed = 0
        drained = []
        for call in list(self._writers.values()):
            backlog = call.backlog
            try:
                if call._write(self._http, self._congested):
                    del self._writers[call.stream]
                    if call.over:
                        self._forget(call)
            except h2.exceptions.StreamClosedError:
                self._forget(call)
                call.cancel()
            if call.backlog < backlog:
                drained.append(call)
        if data := self._http.data_to_send():
            self.transport.write(data)
        for call in drained:
            call.on_drain()
