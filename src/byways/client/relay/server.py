"""The relay's server. It listens on a local port, and dials the proxy when a client first comes."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable, Iterator
from typing import cast

import uvloop

from byways.base.address import Address
from byways.base.errors import BywaysError, Code, Failure, FailureError, refusal
from byways.base.threads import Threads
from byways.client.relay.clients import GrpcConnection, PlainConnection
from byways.client.relay.refusal import refusing
from byways.client.relay.streams import Streams
from byways.client.relay.uplink import GoneError, Route, Uplink
from byways.ifrt.http2 import connection as http2
from byways.protocol import plugin
from byways.protocol.relay import Leave
from byways.transport.owner import owner
from byways.transport.sockets import tune, unpace

logger = logging.getLogger(__name__)

_FAREWELL_SECONDS = 2.0
_ADMISSION_SECONDS = 30.0
"""The relay closes a new connection after this long, unless it has admitted it by then."""


class _NewConnection(asyncio.Protocol):
    def __init__(self, relay: "Relay") -> None:
        self._relay, self._data = relay, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(_ADMISSION_SECONDS, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()

    def data_received(self, data: bytes) -> None:
        self._data += data
        # A plugin's greeting and another relay's begin alike.
        if len(self._data) < (len(plugin.MAGIC) if self._data.startswith(b"BYW") else 3):
            return
        ends = [self._transport.get_extra_info(end) for end in ("peername", "sockname")]
        if None in ends:
            return self._transport.abort()
        peer, own = (Address(*end[:2]) for end in ends)
        protocol: asyncio.Protocol | http2.Connection
        try:
            self._relay.check(peer, own)
        except FailureError as error:
            protocol = refusing(self._data, error)
        else:
            self._deadline.cancel()
            protocol = self._relay.admit(self._transport, peer.port, self._data)
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(self._data)


class Relay:
    """Accepts local clients, and carries all their connections over one link to the proxy."""

    def __init__(self, route: Route, tell: Callable[[str], None]) -> None:
        self._route, self._tell = route, tell
        self._streams: Streams | None = None
        self._uplink_task: asyncio.Task[None] | None = None
        self._idle = asyncio.Event()
        self._idle.set()
        self._last_report = ""

    async def serve(self, listener: socket.socket, stop: asyncio.Event, linger: bool) -> None:
        """Serve until `stop` is set. With `linger`, also until the remaining clients have left."""
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: _NewConnection(self), sock=listener, backlog=1024)
        await stop.wait()
        server.close()
        # While its link is down the relay reads from no client, so it would not see them leave.
        while linger and not self._idle.is_set() and self._streams and self._streams.link.connected:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), _FAREWELL_SECONDS)
        if (streams := self._streams) and self._uplink_task:
            self._tell = lambda _: None
            streams.link.post(Leave())  # Or else the proxy would keep the sessions.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._uplink_task, _FAREWELL_SECONDS)
            streams.link.hang_up("the relay has ended")

    def check(self, peer: Address, own: Address) -> None:
        """Raise unless the connection from `peer` to `own` belongs to this Unix user or to root.

        The proxy trusts all that a relay sends, so the relay must keep other users out.
        """
        if (user := owner(peer, own)) in (os.geteuid(), 0):
            return
        if user is not None:
            self._report_once(f"refused a connection of another Unix user (uid {user})")
        raise refusal(
            f"this tunnel serves only the Unix user who opened it (uid {os.geteuid()}). "
            "Connect as that user, or open your own with `byways connect`",
            Code.PERMISSION_DENIED,
        )

    def admit(
        self, transport: asyncio.Transport, port: int, first_bytes: bytes
    ) -> GrpcConnection | PlainConnection:
        if (streams := self._streams) is None:
            streams = self._streams = Streams(self._tell, self._idle.set)
            self._uplink_task = asyncio.create_task(self._keep(streams))
        tune(sock := transport.get_extra_info("socket"))
        unpace(sock)
        self._idle.clear()
        streams.join(port, transport)
        kind = GrpcConnection if first_bytes.startswith(b"PRI") else PlainConnection
        return kind(streams, port)

    async def _keep(self, streams: Streams) -> None:
        name = self._route.name

        def tell(text: str) -> None:
            self._last_report = ""
            self._tell(text)

        try:
            await Uplink(self._route, streams.link, tell).keep()
        except GoneError as error:
            lost = ", and its sessions' arrays with it" * bool(streams.connections)
            text = f"the proxy at {name} is gone{lost}: {error}"
        except (OSError, BywaysError, FailureError) as error:
            text = f"cannot reach the proxy at {name}: {str(error) or 'it did not answer'}"
        except Exception as error:
            logger.exception("the relay has failed")
            text = f"the relay to {name} has failed: {error!r}"
        self._streams = None
        self._report_once(text)
        for transport in list(streams.connections.values()):
            protocol = transport.get_protocol()
            if isinstance(protocol, GrpcConnection | PlainConnection):
                protocol.fail(Failure.of(Code.UNAVAILABLE, text))
        streams.link.close()

    def _report_once(self, text: str) -> None:
        if text != self._last_report:  # A JAX client retries for minutes, so do not repeat this.
            self._last_report = text
            self._tell(text)


@contextlib.contextmanager
def relaying(listener: socket.socket, route: Route, tell: Callable[[str], None]) -> Iterator[None]:
    """Run a relay on a thread within a `with` block, in a process that runs no JAX itself."""
    loop, stop = uvloop.new_event_loop(), asyncio.Event()
    threads = Threads(lambda error: logger.error("the relay has failed", exc_info=error))
    serving = Relay(route, tell).serve(listener, stop, linger=False)
    threads.start("byways-relay", loop.run_until_complete, serving)
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        threads.join()
        loop.close()
