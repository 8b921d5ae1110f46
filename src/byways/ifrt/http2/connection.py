"""An HTTP/2 connection's streams: their states, their flow control, and writing their responses."""

import asyncio
from collections import deque
from typing import cast

from byways.ifrt.http2 import frames
from byways.ifrt.http2.frames import ProtocolError, Reason, Setting
from byways.ifrt.http2.headers import (
    DEFAULT_TABLE_BYTES,
    MAX_HEADER_BYTES,
    NO_TABLE,
    HeaderDecoder,
    Headers,
)
from byways.ifrt.http2.reader import MAX_FRAME_BYTES, FrameReader
from byways.protocol.messages import Buffer

SMALL_WINDOW = 65_535
_BULK_WINDOW = 8 << 20
_CONNECTION_WINDOW = 1 << 30
_MAX_STREAMS = 1 << 16
_FEW_STREAMS = 4
_HIGH_WATER = 4 << 20
_MAX_UNREAD = 256 << 20
_JOIN_BYTES = 32 << 10
_LATE_SECONDS = 0.01
_LINGER_SECONDS = 1.0


class Stream:
    """One HTTP/2 request and its response. A subclass reads the request and queues the response."""

    def __init__(self, connection: "Connection", number: int) -> None:
        self.connection, self.number = connection, number
        self.holding = False
        """While true, the client gets no more flow-control window for this stream."""
        self.unhurried = False
        """Whether the response may wait a few milliseconds, to share a write."""
        self.bulk = False
        """Whether `received` accepts a bytearray, so that long DATA frames need not be copied."""
        self.backlog = 0
        self.headers: bytes | None = None
        self.outgoing: deque[Buffer] = deque()
        self.trailers: bytes | None = None
        """The encoded trailers. Setting them ends the response, even if they are empty."""
        self.consumed = self.credit = 0
        self.half_closed = False

    def received(self, data: bytes, start: int, stop: int) -> None:
        """Called with more of the request's body, which is `data[start:stop]`."""

    def ended(self) -> None:
        """Called once the whole request has arrived."""

    def reset(self) -> None:
        """Called if the stream is closed before its whole response was sent."""

    def drained(self) -> None:
        """Called after part of the queued response has been written."""


class Connection(FrameReader):
    """The server's end of one HTTP/2 connection. A subclass serves requests in `open_stream`."""

    def __init__(self) -> None:
        super().__init__()
        self._streams: dict[int, Stream] = {}
        self._writers: dict[int, Stream] = {}
        self._out: list[Buffer] = []
        self._scheduled = self._congested = False
        self._late: asyncio.TimerHandle | None = None
        self._peer_going_away = False
        """Whether the peer has sent GOAWAY."""
        self._lingering: asyncio.TimerHandle | None = None
        self._decoder = HeaderDecoder()
        self._table_bytes, self._table_update = DEFAULT_TABLE_BYTES, b""
        """The size limit of the HPACK table for the headers that we send, and the bytes that must
        begin our next header block if the peer has lowered that limit."""
        self._last_stream = self._last_reset = 0
        """The highest stream numbers that the peer has opened, and that this end has reset. Frames
        may still arrive late for streams up to `_last_reset`, and are ignored."""
        self._window, self._consumed = SMALL_WINDOW, 0
        self._credit = self._initial_credit = SMALL_WINDOW
        self._max_frame = 16_384

    def open_stream(self, number: int, headers: Headers) -> None:
        """Called for a new request. The subclass makes a `Stream`, and passes it to `adopt`."""
        raise NotImplementedError

    @property
    def quiet(self) -> bool:
        """Whether so few streams are open that the client cannot be waiting to open more."""
        return len(self._streams) <= _FEW_STREAMS

    def adopt(self, stream: Stream) -> None:
        stream.credit = self._initial_credit
        self._streams[stream.number] = stream

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_HIGH_WATER)
        self._loop = asyncio.get_running_loop()
        self._settings(
            (Setting.MAX_CONCURRENT_STREAMS, _MAX_STREAMS),
            (Setting.MAX_FRAME_SIZE, MAX_FRAME_BYTES),
            (Setting.MAX_HEADER_LIST_SIZE, MAX_HEADER_BYTES),
            (Setting.GRPC_BINARY_METADATA, 1),
        )
        self._send(frames.WINDOW_UPDATE, 0, 0, frames.WORD.pack(_CONNECTION_WINDOW))
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._lingering is not None:
            self._lingering.cancel()
        streams, self._streams, self._writers = self._streams, {}, {}
        for stream in streams.values():
            stream.reset()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._schedule()

    def ping(self) -> None:
        self._send(frames.PING, 0, 0, bytes(8))

    def go_away(self, why: str, reason: Reason = Reason.NO_ERROR) -> None:
        """Flush what is ready, send GOAWAY, and close the connection."""
        self._peer_going_away = False
        self.flush()
        if not self.transport.is_closing():
            payload = (
                frames.WORD.pack(self._last_stream) + frames.WORD.pack(reason) + why.encode()[:1000]
            )
            self.transport.write(frames.frame(frames.GOAWAY, 0, 0, payload))
            self.transport.close()  # Closing waits for the peer to read, which may never happen.
            self._lingering = self._loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def widen(self) -> None:
        """Enlarge the window of every stream, for a connection that carries bulk bytes."""
        if self._window != _BULK_WINDOW:
            self._window = _BULK_WINDOW
            self._settings((Setting.INITIAL_WINDOW_SIZE, _BULK_WINDOW))

    def advance(self, stream: Stream, size: int) -> None:
        """Let the client send `size` more bytes on `stream` at once.

        Flow-control window is otherwise granted only as the client's bytes arrive.
        """
        size = min(size, _CONNECTION_WINDOW)
        stream.consumed -= size
        self._send(frames.WINDOW_UPDATE, 0, stream.number, frames.WORD.pack(size))

    def wants_to_write(self, stream: Stream) -> None:
        if stream.number in self._streams:
            self._writers[stream.number] = stream
            self._schedule_late() if stream.unhurried else self._schedule()

    def _settings(self, *pairs: tuple[int, int]) -> None:
        self._send(frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*pair) for pair in pairs))

    def _send(self, kind: int, flags: int, stream: int, payload: bytes = b"") -> None:
        self._out.append(frames.frame(kind, flags, stream, payload))
        self._schedule()

    def _reset(self, number: int, reason: Reason) -> None:
        self._last_reset = max(self._last_reset, number)
        self._send(frames.RST_STREAM, 0, number, frames.WORD.pack(reason))
        self._forget(number)

    def _forget(self, number: int) -> None:
        self._writers.pop(number, None)
        if (stream := self._streams.pop(number, None)) is not None:
            stream.reset()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self.flush)

    def _schedule_late(self) -> None:
        """Flush after a short delay. Every write wakes the client, so unhurried bytes share one."""
        if self._late is None:
            self._late = self._loop.call_later(_LATE_SECONDS, self.flush)

    def _is_bulk(self, number: int) -> bool:
        return number in self._streams and self._streams[number].bulk

    def _padded(self, number: int, size: int) -> None:
        self._consumed += size
        if number in self._streams:
            self._streams[number].consumed += size

    def _deliver(self, number: int, data: bytes, at: int, size: int, last: int) -> None:
        self._consumed += size
        if self._consumed > _CONNECTION_WINDOW // 2:
            self._send(frames.WINDOW_UPDATE, 0, 0, frames.WORD.pack(self._consumed))
            self._consumed = 0
        stream = self._streams.get(number)
        if stream is None or stream.half_closed:
            self._check_opened(number)
            if stream is not None or number > self._last_reset:
                self._reset(number, Reason.STREAM_CLOSED)
            return
        stream.consumed += size
        if stream.consumed > self._window // 2:
            if stream.consumed > self._window:
                raise ProtocolError("a stream overran its window", Reason.FLOW_CONTROL_ERROR)
            self.wants_to_write(stream)
        if size:
            stream.received(data, at, at + size)
        if last:
            stream.half_closed = True
            stream.ended()

    def _check_opened(self, number: int) -> None:
        if number > self._last_stream or number % 2 == 0:
            raise ProtocolError(f"stream {number} was never opened")

    def _control(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        if kind == frames.HEADERS:
            if flags & (frames.PADDED | frames.PRIORITIZED):
                payload = frames.header_fragment(flags, number, payload)
            self._header_block(number, flags, payload)
        elif kind == frames.WINDOW_UPDATE:
            self._window_update(number, payload)
        elif kind == frames.PING and not (flags & frames.ACK or number) and len(payload) == 8:
            self._schedule_late()  # gRPC pings all the time, to measure bandwidth.
            self._out.append(frames.frame(frames.PING, frames.ACK, 0, payload))
        else:
            frames.check_rare(kind, flags, number, payload)
            self._rare(kind, flags, number, payload)

    def _rare(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        if kind == frames.SETTINGS and not flags & frames.ACK:
            self._apply_settings(payload)
        elif kind == frames.RST_STREAM:
            self._forget(number)  # gRPC's own client may cancel a stream that it never opened.
        elif kind == frames.CONTINUATION:
            if self._in_headers is None or self._in_headers[0] != number:
                raise ProtocolError("a continuation continues nothing")
            flags = self._in_headers[1] | flags & frames.END_HEADERS
            self._header_block(number, flags, self._in_headers[2] + payload)
        elif kind == frames.GOAWAY:
            self._peer_going_away = True
            self._schedule()

    def _window_update(self, number: int, payload: bytes) -> None:
        if len(payload) != 4:
            raise frames.wrong_size(frames.WINDOW_UPDATE, len(payload))
        if not (increment := frames.WORD.unpack(payload)[0] & frames.LOW_31_BITS):
            raise ProtocolError("a window grew by nothing")
        if number == 0:
            stalled, self._credit = self._credit <= 0, self._credit + increment
            if self._credit > frames.MAX_WINDOW:
                raise ProtocolError("its window grew too large", Reason.FLOW_CONTROL_ERROR)
            if stalled and self._writers:
                self._schedule()
        elif (stream := self._streams.get(number)) is not None:
            stalled, stream.credit = stream.credit <= 0, stream.credit + increment
            if stream.credit > frames.MAX_WINDOW:
                self._reset(number, Reason.FLOW_CONTROL_ERROR)
            elif stalled and stream.outgoing:
                self._writers[number] = stream
                self._schedule()
        else:
            self._check_opened(number)

    def _header_block(self, number: int, flags: int, block: bytes) -> None:
        if len(block) > MAX_HEADER_BYTES:
            raise ProtocolError("a header block is too long", Reason.ENHANCE_YOUR_CALM)
        self._in_headers = None if flags & frames.END_HEADERS else (number, flags, block)
        if self._in_headers is not None:
            return
        headers = self._decoder.decode(block)
        if number > self._last_stream and number & 1:
            self._last_stream = number
            if headers is None:
                return self._reset(number, Reason.PROTOCOL_ERROR)
            if len(self._streams) >= _MAX_STREAMS:
                return self._reset(number, Reason.REFUSED_STREAM)
            self.open_stream(number, headers)
        elif (stream := self._streams.get(number)) is None:
            self._check_opened(number)
            if number > self._last_reset:
                raise ProtocolError(f"stream {number} is closed", Reason.STREAM_CLOSED)
        elif stream.half_closed:
            self._reset(number, Reason.STREAM_CLOSED)
        elif headers is not None or not flags & frames.END_STREAM:  # Only trailers may follow.
            self._reset(number, Reason.PROTOCOL_ERROR)
        if flags & frames.END_STREAM:
            self._deliver(number, b"", 0, 0, True)

    def _apply_settings(self, payload: bytes) -> None:
        for name, value in frames.read_settings(payload):
            if name == Setting.INITIAL_WINDOW_SIZE:
                for stream in self._streams.values():
                    stream.credit += value - self._initial_credit
                    if stream.outgoing:
                        self._writers[stream.number] = stream
                self._initial_credit = value
            elif name == Setting.MAX_FRAME_SIZE:
                self._max_frame = value
            elif name == Setting.HEADER_TABLE_SIZE and value < self._table_bytes:
                self._table_bytes, self._table_update = 0, NO_TABLE
        self._send(frames.SETTINGS, frames.ACK, 0)

    def _write(self, stream: Stream) -> None:
        """Queue as much of the stream's response as the flow-control windows allow."""
        out, number, outgoing = self._out, stream.number, stream.outgoing
        if stream.consumed > self._window // 2 and not (stream.holding or stream.half_closed):
            increment = frames.WORD.pack(stream.consumed)
            out.append(frames.frame(frames.WINDOW_UPDATE, 0, number, increment))
            stream.consumed = 0
        if stream.headers is not None and (outgoing or stream.trailers is not None):
            block = self._table_update + stream.headers
            out.append(frames.frame(frames.HEADERS, frames.END_HEADERS, number, block))
            stream.headers, self._table_update = None, b""
        while outgoing and not self._congested:
            room = stream.credit if stream.credit < self._credit else self._credit
            if room > self._max_frame:
                room = self._max_frame
            if room <= 0:
                break
            part = outgoing.popleft()
            if len(part) > room:
                outgoing.appendleft(memoryview(part)[room:])
                part = memoryview(part)[:room]
            size = len(part)
            out += frames.HEADER.pack(size << 8 | frames.DATA, 0, number), part
            stream.backlog -= size
            stream.credit -= size
            self._credit -= size
        if not outgoing:
            del self._writers[number]
            if stream.trailers is not None:
                kind, flags, block = frames.DATA, frames.END_STREAM, stream.trailers
                if block:
                    kind, flags = frames.HEADERS, frames.END_HEADERS | frames.END_STREAM
                    block, self._table_update = self._table_update + block, b""
                out.append(frames.frame(kind, flags, number, block))
                if not stream.half_closed:
                    self._last_reset = max(self._last_reset, number)
                    out.append(frames.frame(frames.RST_STREAM, 0, number, bytes(4)))
                del self._streams[number]
        elif stream.credit <= 0:  # Later flushes skip the stream until its window grows.
            del self._writers[number]

    def flush(self) -> None:
        self._scheduled = False
        if self._late is not None:
            self._late.cancel()
            self._late = None
        if self.transport.is_closing():
            return self._out.clear()
        drained, written = [], 0
        for stream in list(self._writers.values()):
            backlog = stream.backlog
            self._write(stream)
            if stream.backlog < backlog:
                written += backlog - stream.backlog
                drained.append(stream)
        out, self._out = self._out, []
        if written > _JOIN_BYTES:
            self.transport.writelines(out)
        elif out:
            self.transport.write(b"".join(out))
        if self._congested and self.transport.get_write_buffer_size() > _MAX_UNREAD:
            self.transport.abort()
        for stream in drained:
            stream.drained()
        if self._peer_going_away and not self._streams:
            self.go_away("")
