"""Handles local clients' connections to the relay.

The relay decodes a gRPC connection and forwards each call separately. It forwards any other
connection's bytes unchanged.
"""

import asyncio
from typing import cast

from byways.base.errors import Failure
from byways.client.relay.streams import Streams
from byways.ifrt import grpc
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.http2 import connection as http2
from byways.ifrt.http2.headers import Headers
from byways.ifrt.wire import PREFIX
from byways.protocol import relay
from byways.protocol.messages import Buffer

_EMPTY_MESSAGE = PREFIX.pack(0, 0)
_MAX_LOOKUP_BYTES = 1 << 10


class _Call(http2.Stream):
    """A gRPC call whose request and response the relay forwards unchanged."""

    def __init__(self, connection: "GrpcConnection", number: int, headers: Headers) -> None:
        super().__init__(connection, number)
        self.headers, self._streams, self._port = grpc.HEADERS, connection.streams, connection.port
        self._metadata = {
            name: value
            for name, value in headers.items()
            if name == b":path" or name.endswith(b"-bin")
        }
        self._upstream = 0

    def begin(self) -> None:
        self._upstream = self._streams.open(self, self._port, self._metadata)

    def received(self, data: bytes, start: int, stop: int) -> None:
        self._streams.send(self._upstream, memoryview(data)[start:stop])

    def ended(self) -> None:
        self._streams.link.post(relay.End(self._upstream))

    def reset(self) -> None:
        self._streams.cancel(self._upstream)

    def drained(self) -> None:
        self._streams.drained(self._upstream)

    def write(self, data: Buffer) -> None:
        self.outgoing.append(data)
        self.backlog += len(data)
        self.connection.wants_to_write(self)

    def finish(self, trailers: bytes) -> None:
        self.trailers = trailers
        self.connection.wants_to_write(self)

    def hold(self, held: bool) -> None:
        self.holding = held
        self.connection.wants_to_write(self)


class _Answered(_Call):
    """A gRPC call that the relay forwards, but answers at once without waiting for the proxy.

    That is safe because the reply is always empty, and the link to the proxy loses nothing.
    """

    def ended(self) -> None:
        super().ended()
        self._streams.forget(self._upstream)
        self.write(_EMPTY_MESSAGE)
        self.finish(grpc.trailers_for(None))


class _Store(_Answered):
    def begin(self) -> None:
        self.bulk = True
        self.connection.widen()
        super().begin()


class _Lookup(_Call):
    _request = b""

    def begin(self) -> None:
        pass

    def received(self, data: bytes, start: int, stop: int) -> None:
        self._request = (self._request + data[start:stop])[:_MAX_LOOKUP_BYTES]

    def ended(self) -> None:
        request = pb.HostBufferRequest.FromString(self._request[PREFIX.size :])
        self._upstream = self._streams.claim(self, request.session_id, request.handle) or 0
        if not self._upstream:
            super().begin()
            self._streams.send(self._upstream, self._request)
            super().ended()


_CALLS = {b"HostBufferStore": _Store, b"HostBufferDelete": _Answered, b"HostBufferLookup": _Lookup}


class GrpcConnection(http2.Connection):
    """A JAX client's gRPC connection, whose calls each become a stream to the proxy."""

    def __init__(self, streams: Streams, port: int) -> None:
        super().__init__()
        self.streams, self.port = streams, port

    def open_stream(self, number: int, headers: Headers) -> None:
        kind = _CALLS.get(headers[b":path"].rpartition(b"/")[2], _Call)
        self.adopt(call := kind(self, number, headers))
        call.begin()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.streams.leave(self.port)

    def fail(self, failure: Failure) -> None:
        for call in self._streams.values():
            if call.trailers is None:
                cast(_Call, call).finish(grpc.trailers_for(failure))
        self.go_away(failure.message)


class PlainConnection(asyncio.Protocol):
    """A connection other than gRPC, such as plain HTTP, whose bytes are forwarded unchanged."""

    def __init__(self, streams: Streams, port: int) -> None:
        self._streams, self._port = streams, port

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)
        self._upstream = self._streams.open(self, self._port, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._streams.cancel(self._upstream)
        self._streams.leave(self._port)

    def data_received(self, data: bytes) -> None:
        self._streams.send(self._upstream, data)

    def resume_writing(self) -> None:
        self._streams.drained(self._upstream)

    @property
    def backlog(self) -> int:
        return self._transport.get_write_buffer_size()

    def write(self, data: Buffer) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def finish(self, trailers: bytes) -> None:
        self._transport.close()

    def hold(self, held: bool) -> None:
        pass

    def fail(self, failure: Failure) -> None:
        self._transport.close()
