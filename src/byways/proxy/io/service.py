"""The gRPC methods of the IFRT proxy protocol."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from byways.base.address import Address
from byways.base.errors import Code, Failure, FailureError, refusal
from byways.base.silence import Silence
from byways.ifrt import DISK_THRESHOLD_VARIABLE
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.grpc import Rpc
from byways.ifrt.http2.connection import Connection
from byways.ifrt.replies import Replies, ReplyTo
from byways.ifrt.versions import ClientJaxlib, negotiate
from byways.ifrt.wire import chunk_data
from byways.protocol.plugin import CHANNEL_KEY, JAXLIB_KEY, SHARE_KEY, TOKEN_KEY
from byways.proxy.core.dispatch.shares import read_weight
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.session.session import Session
from byways.proxy.io.access import Access
from byways.proxy.io.plugin import Plugins
from byways.proxy.io.relayed import RelayedConnection

logger = logging.getLogger(__name__)

SERVICE = "/xla.ifrt.proxy.GrpcIfrtService/"
MAX_REQUEST_BYTES = (2 << 30) - 1
MAX_CHUNK_BYTES = 16 << 20
_TINY_BYTES = 4096
_SESSION_METADATA = b"ifrt-proxy-grpc-ifrt-session-metadata-bin"
_STORE_METADATA = b"ifrt-proxy-grpc-host-buffer-store-metadata-bin"
_STOPPING = Failure.of(Code.UNAVAILABLE, "the proxy is stopping")


def _answer(call: Rpc, message: bytes = b"") -> None:
    call.send(message)
    call.finish()


def _turn_away(call: Rpc, failure: Failure, first_request: bytes) -> None:
    """Refuse a new session: answer its first request with `failure`, and then end the call.

    The call's status alone would not do, since the client cancels the call before reading that.
    """
    reply_to = ReplyTo(pb.Request.FromString(first_request).request_metadata.op_id, 0, 0)
    call.send(Replies().failure(reply_to, failure))
    call.finish(failure)


def _numbers(version: pb.Version) -> tuple[int, int]:
    return version.protocol_version, version.ifrt_serdes_version_number


@dataclass
class _Watched:
    """A connection that carries sessions. An intermediary may put many clients' sessions on one."""

    sessions: dict[Session, Rpc] = field(default_factory=dict)
    silence: Silence = field(default_factory=Silence)


class Service:
    """Serves the gRPC calls of all clients, and ends the sessions of those that fall silent."""

    def __init__(self, proxy: Proxy, access: Access, client_timeout: float) -> None:
        self._proxy, self._access, self._client_timeout = proxy, access, client_timeout
        self.plugins = Plugins(proxy, client_timeout)
        self._watched: dict[Connection, _Watched] = {}
        self._offers: dict[tuple[int, int], ClientJaxlib] = {}
        """For each negotiated version, the jaxlib of the last client that asked for it. That client
        opens its session next, but may do so on another connection."""
        self._streaming = {"IfrtSession": self._session, "HostBufferStore": self._store}
        self._unary: dict[str, Callable[[Rpc, bytes], None]] = {
            "GetVersion": self._version,
            "HostBufferLookup": self._look_up,
            "HostBufferDelete": self._delete,
            "HostBufferReadFromDisk": self._read_from_disk,
        }

    def serve(self, call: Rpc) -> None:
        name = call.method.removeprefix(SERVICE)
        if name in self._unary:
            call.on_message = functools.partial(self._unary[name], call)
        elif name in self._streaming:
            self._streaming[name](call)
        else:
            raise refusal(f"Byways does not implement the method {call.method}", Code.UNIMPLEMENTED)

    def tick(self, elapsed: float) -> None:
        """Ping silent clients, which send no keepalive, and end the sessions that time out."""
        for connection, watched in list(self._watched.items()):
            watched.sessions = {s: call for s, call in watched.sessions.items() if not s.closed}
            seconds = watched.silence.tick(elapsed, connection.heard or connection.choked)
            connection.heard = False
            if not watched.sessions:
                del self._watched[connection]
            elif seconds > self._client_timeout:
                text = f"it did not answer for {self._client_timeout:g} s (see --client-timeout)"
                for session in watched.sessions:
                    self._proxy.close(session, Failure.of(Code.UNAVAILABLE, text))
                connection.go_away(text)
            elif seconds:
                connection.ping()

    def close(self) -> None:
        """Tell the clients, and any intermediary, that the proxy is stopping on purpose."""
        for connection, watched in self._watched.items():
            for call in watched.sessions.values():
                call.finish(_STOPPING)
            connection.go_away(_STOPPING.message)

    def _version(self, call: Rpc, message: bytes) -> None:
        request = pb.GetVersionRequest.FromString(message)
        try:
            version = negotiate(request.min_version, request.max_version)
        except FailureError as error:
            logger.warning("refused a client: %s", error)
            raise
        offer = ClientJaxlib.offering(request.min_version, request.max_version)
        self._offers[_numbers(version)] = offer
        _answer(call, pb.GetVersionResponse(version=version).SerializeToString())

    def _session(self, call: Rpc) -> None:
        metadata = pb.SessionMetadata.FromString(call.metadata(_SESSION_METADATA))
        negotiate(metadata.version, metadata.version)
        transport = call.connection.transport
        peer, own = (
            Address(*transport.get_extra_info(end)[:2]) for end in ("peername", "sockname")
        )
        token = metadata.initialization_data.attributes.get(TOKEN_KEY)
        relay = call.connection.owner if isinstance(call.connection, RelayedConnection) else None
        try:
            if relay is None:
                self._access.check(peer, own, token.string_value if token else None)
            stated = metadata.initialization_data.attributes[SHARE_KEY].string_value
            weight = read_weight(stated or (relay and relay.weight) or 1)
        except FailureError as error:
            logger.warning("refused client %s: %s", peer, error)
            call.on_message = functools.partial(_turn_away, call, error.failure)
            return
        session = self._proxy.open(call, str(peer))
        session.account.weight = weight
        stated = metadata.initialization_data.attributes[JAXLIB_KEY].string_value
        offer = self._offers.get(_numbers(metadata.version), ClientJaxlib())
        session.compiling.jaxlib = offer.stated(stated)
        self.plugins.pair(
            metadata.initialization_data.attributes[CHANNEL_KEY].string_value, session
        )
        call.max_message = MAX_REQUEST_BYTES
        call.on_message = session.receive
        call.on_end = call.on_cancel = lambda: self._proxy.close(session)
        if relay is None:
            self._watched.setdefault(call.connection, _Watched()).sessions[session] = call
        else:
            relay.adopt(session, call)

    def _find(self, session_id: int) -> Session:
        if session_id not in self._proxy.by_id:
            raise refusal("this session has ended, or never began", Code.FAILED_PRECONDITION)
        return self._proxy.by_id[session_id]

    def _store(self, call: Rpc) -> None:
        metadata = pb.StoreMetadata.FromString(call.metadata(_STORE_METADATA))
        uploads = self._find(metadata.session_id).uploads
        upload = uploads.open(metadata.handle, metadata.buffer_size, call)

        def end() -> None:
            uploads.end(upload)
            call.unhurried = metadata.buffer_size <= _TINY_BYTES and call.connection.quiet
            _answer(call)

        def take(piece: memoryview, offset: int, size: int) -> None:
            data = chunk_data(piece, offset, size)
            if data is None:
                uploads.fail(upload, "a host buffer brought an unreadable chunk")
            else:  # Copy a small piece, so that it does not keep its whole receive buffer alive.
                uploads.add(upload, data if 2 * len(data) > len(piece.obj) else bytes(data))  # type: ignore[arg-type]

        call.widen()
        call.max_message = MAX_CHUNK_BYTES
        call.on_part = take
        call.on_end, call.on_cancel = end, lambda: uploads.end(upload)

    def _read_from_disk(self, call: Rpc, message: bytes) -> None:
        """Refuse an upload by file. Clients use the same file names, so their data could mix."""
        metadata = pb.ReadFromDiskRequest.FromString(message).metadata
        uploads = self._find(metadata.session_id).uploads
        text = f"Byways takes no uploads through a shared folder: unset {DISK_THRESHOLD_VARIABLE}"
        uploads.fail(uploads.open(metadata.handle, metadata.buffer_size), text, Code.UNIMPLEMENTED)
        _answer(call)

    def _look_up(self, call: Rpc, message: bytes) -> None:
        request = pb.HostBufferRequest.FromString(message)
        self._find(request.session_id).downloads.look_up(request.handle, call)

    def _delete(self, call: Rpc, message: bytes) -> None:
        request = pb.HostBufferRequest.FromString(message)
        session = self._find(request.session_id)
        session.downloads.delete(request.handle)
        session.uploads.delete(request.handle)
        call.unhurried = True
        _answer(call)
