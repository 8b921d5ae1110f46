"""Splitting a connection's bytes into HTTP/2 frames. DATA is handed on as it arrives."""

import asyncio
import logging
from typing import cast

from byways.base.buffers import unfilled
from byways.ifrt.http2 import frames
from byways.ifrt.http2.frames import (
    CONTINUATION,
    DATA,
    END_STREAM,
    HEADER,
    LOW_31_BITS,
    PADDED,
    PREFACE,
    ProtocolError,
    Reason,
)
from byways.ifrt.http2.headers import MAX_HEADER_BYTES

logger = logging.getLogger(__name__)

MAX_FRAME_BYTES = 4 << 20
_READ_BYTES = 64 << 10


class FrameReader(asyncio.BufferedProtocol):
    """Parses a connection's bytes into HTTP/2 frames, which a subclass handles."""

    # CPython is slower with the attributes of an object whose dictionary has 30 or more.
    __slots__ = (
        "_filled", "_greeted", "_header_only", "_in_data", "_in_headers", "_rest", "_scratch",
        "_to_skip", "_unparsed", "choked", "heard",
    )  # fmt: skip

    def __init__(self) -> None:
        self.choked = False
        """True while reading is paused. The peer's silence is then no sign that it has died."""
        self.heard = True
        """Set whenever bytes arrive, and cleared by whoever watches for silence."""
        self._greeted = False
        self._unparsed = b""
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._rest: bytearray | None = None
        """The buffer that receives the rest of a long DATA frame."""
        self._filled = 0
        self._header_only = False
        """Whether the next read takes only a frame's header. A long DATA frame is usually followed
        by another, whose body can then go straight into a buffer of its own."""
        self._in_data: tuple[int, int, int] | None = None
        """The stream, flags and missing bytes of a DATA frame that has partly arrived."""
        self._to_skip = 0
        """Bytes still to skip: a DATA frame's padding, or a frame of an unknown type."""
        self._in_headers: tuple[int, int, bytes] | None = None
        """The stream, flags and bytes so far of a header block, which nothing may interrupt."""

    def go_away(self, why: str, reason: Reason = Reason.NO_ERROR) -> None:
        raise NotImplementedError

    def _is_bulk(self, number: int) -> bool:
        """Whether stream `number` accepts a bytearray, so that its long frames need no copy."""
        raise NotImplementedError

    def _deliver(self, number: int, data: bytes, at: int, size: int, last: int) -> None:
        """Take `size` bytes of a DATA frame. If `last`, they end their stream."""
        raise NotImplementedError

    def _padded(self, number: int, size: int) -> None:
        """Count a DATA frame's padding against the flow-control windows."""
        raise NotImplementedError

    def _control(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        """Take a whole frame of any known type other than DATA."""
        raise NotImplementedError

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._rest is None and self._in_data is not None:
            number, _, missing = self._in_data
            if missing > _READ_BYTES and self._is_bulk(number):
                self._rest, self._filled = unfilled(missing), 0
        if self._rest is not None:
            return memoryview(self._rest)[self._filled :]
        return self._scratch[: HEADER.size] if self._header_only else self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self._header_only = self._rest is not None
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
        except ProtocolError as error:
            logger.info("closed a connection that broke the rules of HTTP/2: %s", error)
            self.go_away(str(error), error.reason)

    def _parse(self, data: bytes) -> None:
        at, end = 0, len(data)
        if not self._greeted:
            if not PREFACE.startswith(data[: len(PREFACE)]):
                raise ProtocolError("it did not begin with the preface")
            if end < len(PREFACE):
                self._unparsed = data
                return
            self._greeted, at = True, len(PREFACE)
        elif self._in_data is not None:
            at = self._data(*self._in_data, data, 0)
        if self._to_skip:
            at = self._skip(at, end)
        while end - at >= 9:
            word, flags, number = HEADER.unpack_from(data, at)
            size, kind, number = word >> 8, word & 0xFF, number & LOW_31_BITS
            if self._in_headers is not None and kind != CONTINUATION:
                raise ProtocolError("a header block was interrupted")
            if kind == DATA and not flags & PADDED:
                at = self._data(number, flags, size, data, at + 9)
            elif kind == DATA:
                if not 0 < size <= MAX_FRAME_BYTES:
                    raise frames.wrong_size(kind, size)
                if end - at == 9:
                    break
                at = self._padded_data(number, flags, size, data, at + 9)
            elif kind > CONTINUATION and size <= MAX_FRAME_BYTES:
                self._to_skip = size
                at = self._skip(at + 9, end)
            elif size > MAX_HEADER_BYTES:
                raise frames.wrong_size(kind, size)
            elif end - at < 9 + size:
                break
            else:
                self._control(kind, flags, number, data[at + 9 : at + 9 + size])
                at += 9 + size
        self._unparsed = data[at:] if at < end else b""

    def _data(self, number: int, flags: int, missing: int, data: bytes, at: int) -> int:
        if missing <= (size := len(data) - at):
            self._in_data = None
            self._deliver(number, data, at, missing, flags & END_STREAM)
            return at + missing
        if missing > MAX_FRAME_BYTES:
            raise frames.wrong_size(DATA, missing)
        self._in_data = number, flags, missing - size
        self._deliver(number, data, at, size, False)
        return at + size

    def _padded_data(self, number: int, flags: int, size: int, data: bytes, at: int) -> int:
        self._to_skip = padding = data[at]
        if padding >= size:
            raise ProtocolError("a frame has more padding than bytes")
        self._padded(number, 1 + padding)
        return self._skip(self._data(number, flags, size - 1 - padding, data, at + 1), len(data))

    def _skip(self, at: int, end: int) -> int:
        size = min(self._to_skip, end - at)
        self._to_skip -= size
        return at + size
