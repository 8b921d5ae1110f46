"""A gRPC server that drains and answers requests in batches.

The stock gRPC server hands each message to a thread, which costs five times the rest of a
dispatch.
"""

import base64
import logging
import string
import urllib.parse
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from byways.base.errors import Code, Failure, FailureError, abridge, refusal
from byways.ifrt.http2 import connection as http2
from byways.ifrt.http2.headers import Headers, encode_headers
from byways.ifrt.wire import PREFIX, opening
from byways.protocol.messages import Buffer

logger = logging.getLogger(__name__)

_MAX_STATUS_BYTES = 7000  # Clients may refuse trailers over 8 KiB.
_COPIED_BYTES = 16 << 10
_PLAIN = " " + string.punctuation.replace("%", "")
HEADERS = encode_headers((b":status", b"200"), (b"content-type", b"application/grpc"))
_OK_TRAILERS = encode_headers((b"grpc-status", b"0"))
_NOT_GRPC_HEADERS = encode_headers((b":status", b"415"), (b"content-type", b"text/plain"))
_NOT_GRPC = b"Over HTTP/2, Byways serves only gRPC. Ask for its other routes with HTTP/1.1.\n"


def _ignore(*_: Any) -> None:
    pass


def _quote(message: str) -> bytes:
    limit = _MAX_STATUS_BYTES
    while len(text := urllib.parse.quote(abridge(message, limit), _PLAIN)) > _MAX_STATUS_BYTES:
        limit = limit * 3 // 4
    return text.strip().encode()


def trailers_for(failure: Failure | None) -> bytes:
    if failure is None:
        return _OK_TRAILERS
    status = b"%d" % failure.code
    return encode_headers((b"grpc-status", status), (b"grpc-message", _quote(failure.message)))


class Rpc(http2.Stream):
    """One RPC. Its handler sets the callbacks, and the limit on incoming messages."""

    def __init__(self, connection: "Connection", number: int, headers: Headers) -> None:
        super().__init__(connection, number)
        self.headers, self._metadata = HEADERS, headers
        self.method = headers[b":path"].decode(errors="replace")
        self.on_message: Callable[[bytes], None] = _ignore
        self.on_part: Callable[[memoryview, int, int], None] | None = None
        """If set, this is called instead of `on_message`, with each piece of a message as it
        arrives, the piece's offset, and the whole message's size."""
        self.on_end: Callable[[], None] = _ignore
        """Called when the client has sent its last message."""
        self.on_cancel: Callable[[], None] = _ignore
        """Called when the RPC ends other than by the handler's own call of `finish`."""
        self.on_drain: Callable[[], None] = _ignore
        self.max_message = 1 << 16
        self.over = False
        self._prefix = b""
        self._parts: list[bytes] = []
        self._size = self._missing = 0

    def metadata(self, key: bytes) -> bytes:
        """Decode the call's binary metadata under `key`.

        gRPC sends such a value either raw after a zero byte, or in base64.
        """
        try:
            value = self._metadata[key]
            return value[1:] if value[:1] == b"\0" else base64.b64decode(value + b"==")
        except (KeyError, ValueError):
            raise refusal(f"the call lacks a readable {key.decode()}") from None

    def send(self, *messages: bytes) -> None:
        if not self.over:
            self.outgoing.append(data := b"".join([PREFIX.pack(0, len(m)) + m for m in messages]))
            self.backlog += len(data)
            self.connection.wants_to_write(self)

    def send_framed(self, *parts: Buffer) -> None:
        """Send gRPC messages that the caller has already framed, each with its five-byte prefix."""
        if not self.over:
            self.outgoing.extend(parts)
            self.backlog += sum(map(len, parts))
            self.connection.wants_to_write(self)

    def send_chunk(self, data: Buffer) -> None:
        """Send a message whose only field is `data`, without copying a long one."""
        head = opening(1, len(data))
        head = PREFIX.pack(0, len(head) + len(data)) + head
        if len(data) <= _COPIED_BYTES:
            self.send_framed(head + data)
        else:
            self.send_framed(head, data)

    def finish(self, failure: Failure | None = None) -> None:
        if self.over:
            return
        self.trailers = trailers_for(failure)
        self._silence()
        self.connection.wants_to_write(self)

    def widen(self) -> None:
        self.bulk = True
        self.connection.widen()

    def release(self) -> None:
        self.holding = False
        self.connection.wants_to_write(self)

    def choke(self, choked: bool) -> None:
        """Stop reading from this RPC's whole connection, or start again."""
        self.connection.choked = choked
        if not (transport := self.connection.transport).is_closing():
            transport.pause_reading() if choked else transport.resume_reading()

    def refuse(self, error: Exception) -> None:
        """End this RPC with an error status made from `error`, and call its `on_cancel`.

        The HTTP/2 connection stays open, since other clients' RPCs may be using it.
        """
        context = "unreadable message"
        if not isinstance(error, FailureError | DecodeError):
            logger.error("failed on a call of %r", self.method, exc_info=error)
            context = "Byways failed on this call"
        on_cancel = self.on_cancel
        self.finish(Failure.from_exception(error, context))
        self._cancelled(on_cancel)

    def _cancelled(self, on_cancel: Callable[[], None]) -> None:
        try:
            on_cancel()
        except Exception:
            logger.exception("failed to clear up after a call of %r", self.method)

    def _silence(self) -> None:
        self.over, self.holding, self._parts, self.on_part = True, False, [], None
        self.on_message = self.on_end = self.on_cancel = self.on_drain = _ignore

    def reset(self) -> None:
        on_cancel = self.on_cancel
        self._silence()
        self._cancelled(on_cancel)

    def drained(self) -> None:
        try:
            self.on_drain()
        except Exception as error:
            self.refuse(error)

    def ended(self) -> None:
        try:
            if self._missing or self._prefix:
                raise refusal("the call ended in the middle of a message")
            self.on_end()
        except Exception as error:
            self.refuse(error)

    def received(self, data: bytes, start: int, stop: int) -> None:
        try:
            while start < stop and not self.over:
                if not self._missing:
                    if self._prefix or stop - start < 5:
                        taken = min(5 - len(self._prefix), stop - start)
                        self._prefix += data[start : start + taken]
                        if len(self._prefix) < 5:
                            return
                        (compressed, size), self._prefix = PREFIX.unpack(self._prefix), b""
                        start += taken
                    else:
                        compressed, size = PREFIX.unpack_from(data, start)
                        start += 5
                    if compressed or size > self.max_message:
                        raise self._unacceptable(compressed, size)
                    if size <= stop - start and self.on_part is None:
                        self.on_message(data[start : start + size])
                        start += size
                        continue
                    self._size = self._missing = size
                    if size > http2.SMALL_WINDOW and self.on_part is None and not self.holding:
                        self.connection.advance(self, size)
                start = self._take_part(data, start, min(stop, start + self._missing))
        except Exception as error:
            self.refuse(error)

    def _take_part(self, data: bytes, start: int, stop: int) -> int:
        offset = self._size - self._missing
        self._missing -= stop - start
        if self.on_part is not None:
            self.on_part(memoryview(data)[start:stop], offset, self._size)
        else:
            self._parts.append(data[start:stop])
            if not self._missing:
                message, self._parts = b"".join(self._parts), []
                self.on_message(message)
        return stop

    def _unacceptable(self, compressed: int, size: int) -> FailureError:
        if compressed:
            return refusal("Byways takes no compressed messages", Code.UNIMPLEMENTED)
        text = f"a message of {size} bytes is over the limit of {self.max_message}"
        return refusal(text, Code.RESOURCE_EXHAUSTED)


class _NotGrpc(http2.Stream):
    """Answers a request that is not gRPC with 415. A gRPC error's 200 would look like success."""

    def __init__(self, connection: "Connection", number: int, headers: Headers) -> None:
        super().__init__(connection, number)
        self._body = [] if headers[b":method"] == b"HEAD" else [_NOT_GRPC]

    def ended(self) -> None:
        self.headers, self.trailers = _NOT_GRPC_HEADERS, b""
        self.outgoing.extend(self._body)
        self.backlog = sum(map(len, self._body))
        self.connection.wants_to_write(self)


class Connection(http2.Connection):
    """A gRPC connection. It gives each `Rpc` to `serve`, which may raise `FailureError`."""

    def __init__(self, serve: Callable[[Rpc], None]) -> None:
        super().__init__()
        self._serve = serve

    def open_stream(self, number: int, headers: Headers) -> None:
        if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
            return self.adopt(_NotGrpc(self, number, headers))
        self.adopt(call := Rpc(self, number, headers))
        try:
            self._serve(call)
        except Exception as error:
            call.refuse(error)
