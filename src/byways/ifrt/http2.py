"""The server's side of HTTP/2 (RFC 9113), as far as gRPC clients use it.

A general library spends more on each frame than the proxy does on the request in it, and copies
bulk bytes several times. Here they go from the socket into the buffer that is handed on.
"""

import asyncio
import logging
import re
import struct
from collections import deque
from typing import cast

import hpack

logger = logging.getLogger(__name__)

Buffer = bytes | bytearray | memoryview

SMALL_WINDOW = 65_535
_BULK_WINDOW = 8 << 20
_CONNECTION_WINDOW = 1 << 30
_MAX_DATA_FRAME = 4 << 20
_MAX_OTHER_FRAME = 64 << 10
_MAX_STREAMS = 1 << 16
_HIGH_WATER = 4 << 20
_MAX_UNREAD = 256 << 20
_JOIN_BYTES = 32 << 10
_READ_BYTES = 64 << 10
_LATE_SECONDS = 0.005
_MAX_DECODED = 64
_ONLY_INDEXES = re.compile(rb"[\x81-\xfe]{1,32}")

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HEADER = struct.Struct(">IBI")  # The length and the type share the first word.
_WORD = struct.Struct(">I")
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = (
    0, 1, 3, 4, 6, 7, 8, 9,
)  # fmt: skip
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED, _PRIORITY = 4, 8, 32
_MAX_CONCURRENT, _INITIAL_WINDOW, _MAX_FRAME, _GRPC_BINARY_METADATA = 3, 4, 5, 0xFE03
_STREAM_BITS = 0x7FFFFFFF


class ProtocolError(Exception):
    """Costs the client its connection."""


def encode_headers(*headers: tuple[bytes, bytes]) -> bytes:
    """A block that leaves the compression table alone, so that it can be sent again and again."""
    fields = [hpack.NeverIndexedHeaderTuple(*header) for header in headers]
    return hpack.Encoder().encode(fields, huffman=False)


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


def _unpad(flags: int, payload: bytes) -> bytes:
    if not flags & _PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame is all padding")
    return payload[1 : len(payload) - payload[0]]


class Stream:
    """One exchange. A subclass takes in the request, and queues the response."""

    def __init__(self, connection: "Connection", number: int) -> None:
        self.connection, self.number = connection, number
        self.holding = False
        """While set, the client gets no further window for this stream."""
        self.unhurried = False
        """Whether the response may wait a few milliseconds, to share a write."""
        self.bulk = False
        """Whether `received` can take a bytearray."""
        self.backlog = 0
        self.headers: bytes | None = None
        self.outgoing: deque[Buffer] = deque()
        self.trailers: bytes | None = None
        self.consumed = self.credit = 0
        self.half_closed = False

    def received(self, data: bytes, start: int, stop: int) -> None:
        raise NotImplementedError

    def ended(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        raise NotImplementedError

    def drained(self) -> None:
        raise NotImplementedError


class Connection(asyncio.BufferedProtocol):
    def __init__(self) -> None:
        self.heard = True
        """Set whenever bytes arrive. Whoever watches for silence clears it."""
        self._streams: dict[int, Stream] = {}
        self._writers: dict[int, Stream] = {}
        self._out: list[Buffer] = []
        self._scheduled = self._scheduled_late = self._congested = self._greeted = False
        self._decoder = hpack.Decoder(max_header_list_size=_MAX_OTHER_FRAME)
        self._decoded: dict[bytes, dict[bytes, bytes]] = {}
        self._last_stream = 0
        self._unparsed = b""
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._rest: bytearray | None = None
        """Takes what is missing of a long DATA frame."""
        self._filled = 0
        self._wary = False
        """Whether to read only a frame's header next, since long frames come in runs."""
        self._in_data: tuple[int, int, int] | None = None
        """The stream, flags and missing bytes of a DATA frame that has partly arrived."""
        self._in_headers: tuple[int, int, bytes] | None = None
        self._window, self._consumed = SMALL_WINDOW, 0
        self._credit = self._initial_credit = SMALL_WINDOW
        self._max_frame = 16_384

    def open_stream(self, number: int, headers: dict[bytes, bytes]) -> None:
        """For the subclass, which calls `adopt` with a new stream."""
        raise NotImplementedError

    def adopt(self, stream: Stream) -> None:
        stream.credit = self._initial_credit
        self._streams[stream.number] = stream

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_HIGH_WATER)
        self._loop = asyncio.get_running_loop()
        settings = (_MAX_CONCURRENT, _MAX_STREAMS), (_MAX_FRAME, _MAX_DATA_FRAME)
        self._settings(*settings, (_GRPC_BINARY_METADATA, 1))
        self._out.append(_frame(_WINDOW_UPDATE, 0, 0, _WORD.pack(_CONNECTION_WINDOW)))
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        streams, self._streams, self._writers = self._streams, {}, {}
        for stream in streams.values():
            stream.reset()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._schedule()

    def ping(self) -> None:
        self._send(_PING, 0, 0, bytes(8))

    def widen(self) -> None:
        """This connection carries bulk bytes: let the client send far ahead."""
        if self._window != _BULK_WINDOW:
            self._window = _BULK_WINDOW
            self._settings((_INITIAL_WINDOW, _BULK_WINDOW))

    def advance(self, stream: Stream, size: int) -> None:
        """Let the client send this much more at once, without waiting for the window to turn."""
        size = min(size, _CONNECTION_WINDOW)
        stream.consumed -= size
        self._send(_WINDOW_UPDATE, 0, stream.number, _WORD.pack(size))

    def wants_to_write(self, stream: Stream) -> None:
        if stream.number in self._streams:
            self._writers[stream.number] = stream
            self._schedule_late() if stream.unhurried else self._schedule()

    def _settings(self, *pairs: tuple[int, int]) -> None:
        self._send(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*pair) for pair in pairs))

    def _send(self, kind: int, flags: int, stream: int, payload: bytes = b"") -> None:
        self._out.append(_frame(kind, flags, stream, payload))
        self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self.flush)

    def _schedule_late(self) -> None:
        """Every write wakes the client, so what nobody waits for shares a later one."""
        if not self._scheduled_late:
            self._scheduled_late = True
            self._loop.call_later(_LATE_SECONDS, self._flush_late)

    def _flush_late(self) -> None:
        self._scheduled_late = False
        self.flush()

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._rest is None and self._in_data is not None:
            number, _, missing = self._in_data
            stream = self._streams.get(number)
            if stream is not None and stream.bulk and _READ_BYTES < missing <= _MAX_DATA_FRAME:
                self._rest, self._filled = bytearray(missing), 0
        if self._rest is not None:
            return memoryview(self._rest)[self._filled :]
        return self._scratch[: _HEADER.size] if self._wary else self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self._wary = self._rest is not None
        if self._rest is None:
            return self.data_received(self._scratch[:nbytes].tobytes())
        self.heard = True
        self._filled += nbytes
        if self._filled == len(self._rest):
            rest, self._rest = self._rest, None
            self.data_received(cast(bytes, rest))

    def data_received(self, data: bytes) -> None:
        self.heard = True
        try:
            self._parse(self._unparsed + data if self._unparsed else data)
        except (ProtocolError, hpack.HPACKError, struct.error) as error:
            logger.info("closed a connection that broke the rules of HTTP/2: %s", error)
            self.transport.abort()

    def _parse(self, data: bytes) -> None:
        at, end = 0, len(data)
        if not self._greeted:
            if not _PREFACE.startswith(data[: len(_PREFACE)]):
                raise ProtocolError("it did not begin with the preface")
            if end < len(_PREFACE):
                self._unparsed = data
                return
            self._greeted, at = True, len(_PREFACE)
        elif self._in_data is not None:
            at = self._data(*self._in_data, data, 0)
        while end - at >= 9:
            word, flags, number = _HEADER.unpack_from(data, at)
            size, kind, number = word >> 8, word & 0xFF, number & _STREAM_BITS
            if self._in_headers is not None and kind != _CONTINUATION:
                raise ProtocolError("a header block was interrupted")
            if kind == _DATA and not flags & _PADDED:
                at = self._data(number, flags, size, data, at + 9)
            elif size > _MAX_OTHER_FRAME:
                raise ProtocolError(f"a frame of {size} bytes is too long")
            elif end - at < 9 + size:
                break
            else:
                self._control(kind, flags, number, data[at + 9 : at + 9 + size])
                at += 9 + size
        self._unparsed = data[at:] if at < end else b""

    def _data(self, number: int, flags: int, missing: int, data: bytes, at: int) -> int:
        size = min(missing, len(data) - at)
        self._in_data = (number, flags, missing - size) if size < missing else None
        stream = self._consume(number, size)
        if stream is not None and not stream.half_closed:
            if size:
                stream.received(data, at, at + size)
            if flags & _END_STREAM and size == missing:
                stream.half_closed = True
                stream.ended()
        return at + size

    def _consume(self, number: int, size: int) -> Stream | None:
        self._consumed += size
        if self._consumed > _CONNECTION_WINDOW // 2:
            self._send(_WINDOW_UPDATE, 0, 0, _WORD.pack(self._consumed))
            self._consumed = 0
        stream = self._streams.get(number)
        if stream is not None:
            stream.consumed += size
            if stream.consumed > self._window // 2:
                if stream.consumed > self._window:
                    raise ProtocolError("a stream sent more than its window allows")
                self.wants_to_write(stream)
        return stream

    def _control(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        if kind == _HEADERS:
            block = _unpad(flags, payload)[5 if flags & _PRIORITY else 0 :]
            self._header_block(number, flags, block)
        elif kind == _WINDOW_UPDATE:
            increment = _WORD.unpack(payload)[0] & _STREAM_BITS
            if number == 0:
                self._credit += increment
            elif number in self._streams:
                self._streams[number].credit += increment
            if self._writers:
                self._schedule()
        elif kind == _PING and not flags & _ACK:
            self._schedule_late()  # gRPC pings all the time, to measure bandwidth.
            self._out.append(_frame(_PING, _ACK, 0, payload))
        elif kind == _SETTINGS and not flags & _ACK:
            self._apply_settings(payload)
        elif kind == _RST_STREAM and number in self._streams:
            self._writers.pop(number, None)
            self._streams.pop(number).reset()
        elif kind == _CONTINUATION:
            if self._in_headers is None or self._in_headers[0] != number:
                raise ProtocolError("a continuation continues nothing")
            self._header_block(number, self._in_headers[1] | flags, self._in_headers[2] + payload)
        elif kind == _DATA:
            content = _unpad(flags, payload)
            self._consume(number, len(payload) - len(content))
            self._data(number, flags, len(content), content, 0)
        elif kind == _GOAWAY and not self._streams:
            self.transport.close()

    def _header_block(self, number: int, flags: int, block: bytes) -> None:
        if len(block) > _MAX_OTHER_FRAME:
            raise ProtocolError("a header block is too long")
        self._in_headers = None if flags & _END_HEADERS else (number, flags, block)
        if self._in_headers is None:
            headers = self._decode(block)
            if number > self._last_stream:
                if len(self._streams) >= _MAX_STREAMS:
                    raise ProtocolError("it opened too many streams")
                self._last_stream = number
                self.open_stream(number, headers)
            if flags & _END_STREAM:
                self._data(number, flags, 0, b"", 0)

    def _decode(self, block: bytes) -> dict[bytes, bytes]:
        """Blocks of bare indexes recur, and mean the same until another block changes the table."""
        if (headers := self._decoded.get(block)) is None:
            headers = dict(cast(list[tuple[bytes, bytes]], self._decoder.decode(block, raw=True)))
            if len(self._decoded) < _MAX_DECODED and _ONLY_INDEXES.fullmatch(block):
                self._decoded[block] = headers
            else:
                self._decoded.clear()
        return headers

    def _apply_settings(self, payload: bytes) -> None:
        for name, value in _SETTING.iter_unpack(payload):
            if name == _INITIAL_WINDOW:
                for stream in self._streams.values():
                    stream.credit += value - self._initial_credit
                self._initial_credit = value
            elif name == _MAX_FRAME:
                if not 16_384 <= value < 1 << 24:
                    raise ProtocolError(f"{value} is not a frame size")
                self._max_frame = value
        self._send(_SETTINGS, _ACK, 0)

    def _write(self, stream: Stream) -> None:
        """Queue what the windows allow."""
        out, number, outgoing = self._out, stream.number, stream.outgoing
        if stream.consumed > self._window // 2 and not (stream.holding or stream.half_closed):
            out.append(_frame(_WINDOW_UPDATE, 0, number, _WORD.pack(stream.consumed)))
            stream.consumed = 0
        if stream.headers is not None and (outgoing or stream.trailers):
            out.append(_frame(_HEADERS, _END_HEADERS, number, stream.headers))
            stream.headers = None
        while outgoing and not self._congested:
            room = min(stream.credit, self._credit, self._max_frame)
            if room <= 0:
                break
            part = outgoing.popleft()
            if len(part) > room:
                outgoing.appendleft(memoryview(part)[room:])
                part = memoryview(part)[:room]
            size = len(part)
            out += _HEADER.pack(size << 8 | _DATA, 0, number), part
            stream.backlog -= size
            stream.credit -= size
            self._credit -= size
        if not outgoing:
            del self._writers[number]
            if stream.trailers is not None:
                out.append(_frame(_HEADERS, _END_HEADERS | _END_STREAM, number, stream.trailers))
                if not stream.half_closed:
                    out.append(_frame(_RST_STREAM, 0, number, bytes(4)))
                del self._streams[number]

    def flush(self) -> None:
        self._scheduled = False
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
