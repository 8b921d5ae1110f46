"""The proxy's end of one relay's link, whose streams it presents as ordinary gRPC calls."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from byways.base.address import Address
from byways.base.errors import Failure
from byways.ifrt import grpc
from byways.ifrt.http2.connection import Stream
from byways.ifrt.http2.frames import Reason
from byways.protocol import relay
from byways.protocol.messages import Buffer
from byways.proxy.core.session.session import Session
from byways.transport.relay_link import RelayLink

_PIECE_BYTES = 2 << 20
_HIGH_WATER = 4 << 20
_MAX_TOLD = 64
"""The most fetches that the proxy answers at a time for a client behind a relay. Each fetch costs
the client a thread, and each batch of this many costs a round trip."""


class _Transport(asyncio.Transport):
    """Stands in for the transport of one connection between a client and its relay."""

    def __init__(self, owner: "Relayed", port: int) -> None:
        super().__init__({"peername": (owner.peer.host, port), "sockname": owner.own})
        self._link, self._port = owner.link, port

    def is_closing(self) -> bool:
        return self._link.closed

    def pause_reading(self) -> None:
        self._link.post(relay.Choke(self._port, True))

    def resume_reading(self) -> None:
        self._link.post(relay.Choke(self._port, False))


class RelayedConnection(grpc.Connection):
    """A gRPC connection through a relay. The relay handles HTTP/2's flow control and pings."""

    def __init__(self, owner: "Relayed", port: int) -> None:
        super().__init__(owner.serve)
        self.owner, self.port, self.transport = owner, port, _Transport(owner, port)

    def wants_to_write(self, stream: Stream) -> None:
        self.owner.wants_to_write(stream)

    def widen(self) -> None:
        pass

    def advance(self, stream: Stream, size: int) -> None:
        pass

    def go_away(self, why: str, reason: Reason = Reason.NO_ERROR) -> None:
        pass


class _Call(grpc.Rpc):
    connection: RelayedConnection
    is_session = False

    def finish(self, failure: Failure | None = None) -> None:
        if self.is_session and failure is not None and not self.over:
            self.connection.owner.link.post(relay.Say(f"a session has ended: {failure.message}"))
        super().finish(failure)


class _Pipe(_Transport):
    """The transport of a relayed connection that is not gRPC: HTTP, or one of the plugin's."""

    def __init__(self, owner: "Relayed", port: int, stream: "_Piped") -> None:
        super().__init__(owner, port)
        self._owner, self._stream = owner, stream

    def set_protocol(self, protocol: Any) -> None:
        """Hand the stream's bytes to `protocol` from now on, without copying them first.

        That is safe because the new protocol is always a `Link`, which copies what it receives.
        """
        self._stream.protocol, self._stream.bulk = protocol, True

    def is_closing(self) -> bool:
        return self._stream.trailers is not None

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        pass

    def write(self, data: Any) -> None:
        self.writelines([data])

    def writelines(self, list_of_data: Iterable[Any]) -> None:
        if not self.is_closing():
            self._stream.queue(list(list_of_data))
            self._owner.wants_to_write(self._stream)

    def close(self) -> None:
        self._stream.reset()
        self._owner.wants_to_write(self._stream)

    abort = close


class _Piped(Stream):
    def __init__(self, connection: RelayedConnection, number: int) -> None:
        super().__init__(connection, number)
        self._owner, self._pipe = connection.owner, _Pipe(connection.owner, connection.port, self)
        self.protocol: asyncio.Protocol | None = None
        self._paused = False

    def received(self, data: bytes, start: int, stop: int) -> None:
        if self.trailers is None:
            if self.protocol is None:
                self.protocol = self._owner.protocol_for(data)
                self.protocol.connection_made(self._pipe)
            self.protocol.data_received(data)

    def queue(self, parts: list[Buffer]) -> None:
        self.outgoing.extend(parts)
        self.backlog += sum(map(len, parts))
        if self.protocol and self.backlog > _HIGH_WATER and not self._paused:
            self._paused = True
            self.protocol.pause_writing()

    def drained(self) -> None:
        if self.protocol and self._paused and not self.backlog:
            self._paused = False
            self.protocol.resume_writing()

    def reset(self) -> None:
        protocol, self.protocol, self.trailers = self.protocol, None, b""
        if protocol is not None:
            asyncio.get_running_loop().call_soon(protocol.connection_lost, None)


class Relayed:
    """One relay as the proxy sees it: its link, its streams, and its clients' sessions."""

    def __init__(
        self,
        peer: Address,
        own: Address,
        serve: Callable[[grpc.Rpc], None],
        protocol_for: Callable[[bytes], asyncio.Protocol],
        after: Callable[[], None],
    ) -> None:
        """Set up the proxy's end of the link with the relay at `peer`.

        `serve` handles each gRPC call, and `protocol_for` picks the protocol of any other
        connection. `after` is called each time that data from the client has been handled.
        """
        self.peer, self.own, self.serve, self.protocol_for = peer, own, serve, protocol_for
        self._after = after
        self.link = RelayLink(relay.decode_from_relay, self._hear)
        self.link.on_drain = self._schedule
        self.weight: float | None = None
        self.sessions: list[Session] = []
        self._connections: dict[int, RelayedConnection] = {}
        self._streams: dict[int, Stream] = {}
        self._writers: dict[int, Stream] = {}
        self._held: set[int] = set()
        """The streams that the relay has asked the proxy to pause."""
        self._holding: set[int] = set()
        """The streams that the proxy has asked the relay to pause."""
        self._pushes, self._scheduled = itertools.count(-1, -1), False

    def adopt(self, session: Session, call: grpc.Rpc) -> None:
        """Register a session whose client is behind this relay.

        The data that the session fetches is then sent to the relay before the client asks for it,
        which saves a round trip.
        """
        assert isinstance(call, _Call)
        connection, call.is_session = call.connection, True

        def push(handle: int) -> None:
            lookup = _Call(connection, next(self._pushes), {b":path": b"a pushed lookup"})
            self._streams[lookup.number] = lookup
            self.link.post(relay.Push(lookup.number, connection.port, session.id, handle))
            session.downloads.look_up(handle, lookup)

        session.downloads.on_told, session.downloads.max_told = push, _MAX_TOLD
        self.sessions = [session, *(other for other in self.sessions if not other.closed)]

    def wants_to_write(self, stream: Stream) -> None:
        if stream.number in self._streams:
            self._writers[stream.number] = stream
            self._schedule()

    def close(self) -> None:
        self._flush()
        self.link.close()
        for number in list(self._streams):
            self._forget(number)

    def _hear(self, message: Any) -> None:
        kind = type(message)
        if kind is relay.Open:
            self._open(message)
        elif kind is relay.Closed:
            self._connections.pop(message.connection, None)
        elif kind is relay.Leave:
            self.link.close()
        elif kind is relay.Beat or (stream := self._streams.get(message.stream)) is None:
            pass
        elif kind is relay.Data:
            data = message.data if stream.bulk else bytes(message.data)
            stream.received(data, 0, len(data))
            self._tell_hold(stream)
            self._after()
        elif kind is relay.End:
            stream.ended()
        elif kind is relay.Cancel:
            self._forget(stream.number)
        elif message.held:
            self._held.add(stream.number)
        else:
            self._held.discard(stream.number)
            self.wants_to_write(stream)

    def _open(self, message: relay.Open) -> None:
        number, port = message.stream, message.connection
        if (connection := self._connections.get(port)) is None:
            connection = self._connections[port] = RelayedConnection(self, port)
        if message.headers is None:
            self._streams[number] = _Piped(connection, number)
            return
        call = self._streams[number] = _Call(connection, number, message.headers)
        try:
            self.serve(call)
        except Exception as error:
            call.refuse(error)

    def _forget(self, number: int) -> None:
        self._writers.pop(number, None)
        self._held.discard(number)
        self._holding.discard(number)
        if (stream := self._streams.pop(number, None)) is not None:
            stream.reset()

    def _tell_hold(self, stream: Stream) -> None:
        if stream.holding != (stream.number in self._holding):
            self._holding ^= {stream.number}
            self.link.post(relay.Hold(stream.number, stream.holding))

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._scheduled, link, drained = False, self.link, []
        for number, stream in list(self._writers.items()):
            self._tell_hold(stream)
            outgoing, backlog = stream.outgoing, stream.backlog
            while outgoing and not link.full and number not in self._held:
                part: Buffer = outgoing.popleft()
                if len(part) > _PIECE_BYTES:
                    outgoing.appendleft(memoryview(part)[_PIECE_BYTES:])
                    part = memoryview(part)[:_PIECE_BYTES]
                stream.backlog -= len(part)
                link.post_data(number, part)
            if stream.backlog < backlog:
                drained.append(stream)
            if not outgoing and stream.trailers is not None:
                link.post(relay.Finish(number, stream.trailers))
                self._forget(number)
            elif not outgoing or number in self._held:
                del self._writers[number]
        link.flush()
        for stream in drained:
            stream.drained()
