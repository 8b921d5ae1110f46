"""The proxy's end of the client plugin's channel. `protocol/plugin.py` describes the handshake."""

import asyncio
import contextlib
import logging
import secrets
import socket
from typing import Any, cast

from byways.base.address import Address
from byways.base.errors import Failure, FailureError
from byways.protocol import plugin
from byways.protocol.messages import Buffer
from byways.proxy.core import memory_stats as memory
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.session.session import Session
from byways.proxy.io.access import Access
from byways.proxy.io.transfer_connection import TransferConnection
from byways.transport.aio import Link
from byways.transport.sockets import tune

logger = logging.getLogger(__name__)

_OPENING_SECONDS = 30.0


class Plugins:
    """The open plugin channels, by the key that a client's IFRT session presents to claim one."""

    def __init__(self, proxy: Proxy, timeout: float) -> None:
        self.proxy, self.timeout = proxy, timeout
        self.by_key: dict[bytes, PluginConnection] = {}

    def pair(self, key: bytes, session: Session) -> None:
        if connection := self.by_key.get(key):
            connection.serve(session)


class PluginConnection(asyncio.Protocol):
    """One connection from the client plugin: a session's channel, or a transfer connection."""

    def __init__(self, plugins: Plugins, access: Access) -> None:
        self._plugins, self._access = plugins, access
        self._key = secrets.token_hex(16).encode()
        self._opening, self._greeted = b"", False
        self._link: Link | None = None
        self._session: Session | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        tune(transport.get_extra_info("socket"), self._plugins.timeout)
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(_OPENING_SECONDS, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._plugins.by_key.pop(self._key, None)
        if self._link is not None:
            self._link.connection_lost(exc)
        if self._session is not None:
            self._session.callbacks.close()

    def data_received(self, data: bytes) -> None:
        if self._link is None:
            return self._open(data)
        self._link.feed(data)

    def serve(self, session: Session) -> None:
        """Bind this plugin channel to `session`, unless it serves an admitted session already.

        A client that was refused tries again with a new session, and the same channel key.
        """
        if self._session is not None and self._session.admitted:
            return
        self._session, session.callbacks.link = session, self._link
        self._wait_for_ever()

    def _wait_for_ever(self) -> None:
        """Turn off the TCP timeout, since a busy client may not read for a long time.

        The session's pings detect a dead client.
        """
        with contextlib.suppress(OSError):
            if sock := self._transport.get_extra_info("socket"):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)

    def _open(self, data: bytes) -> None:
        self._opening += data
        if len(self._opening) > plugin.MAX_LINE_BYTES:
            return self._transport.abort()
        line, complete, rest = self._opening.partition(b"\n")
        if not complete:
            return
        if not self._greeted:
            self._opening, self._greeted = b"", True
            self._transport.write(plugin.GREETING)
            return (
                self._open(rest) if line + complete == plugin.GREETING else self._transport.close()
            )
        ends = (self._transport.get_extra_info(end) for end in ("peername", "sockname"))
        peer, own = (Address(*end[:2]) for end in ends)
        try:
            self._access.check(peer, own, line)
        except FailureError as error:
            logger.warning("refused client %s: %s", peer, error)
            self._transport.write(f"NO {error}\n".encode())
            return self._transport.close()
        self._deadline.cancel()
        self._link = Link(plugin.decode_from_plugin)
        self._link.connection_made(self._transport)
        self._link.peer, self._link.on_messages = f"the plugin of client {peer}", self._hear
        self._plugins.by_key[self._key] = self
        self._transport.write(b"OK %s\n" % self._key)

    def _hear(self, messages: list[Any], payload: Buffer) -> None:
        session = self._session
        if session is None and isinstance(messages[0], plugin.Join):
            return self._join(messages[0])
        if session is None or session.closed or not session.admitted:
            return self._transport.abort()
        for message in messages:
            if isinstance(message, plugin.Return):
                session.callbacks.answer(message, payload)
            elif isinstance(message, plugin.Interrupt):
                session.guard(session.interrupt_until, message.serial)
            elif isinstance(message, plugin.AskMemory):
                self._measure(session, message)

    def _join(self, join: plugin.Join) -> None:
        """Turn this connection into a transfer connection of another channel's session."""
        assert self._link is not None
        del self._plugins.by_key[self._key]
        channel = self._plugins.by_key.get(join.key)
        session = channel._session if channel else None
        if session is None or session.closed or not session.admitted:
            return self._transport.abort()
        self._wait_for_ever()
        TransferConnection(session, self._transport, self._link, join.uploads)

    def _measure(self, session: Session, request: plugin.AskMemory) -> None:
        def answer(stats: memory.Stats | Failure) -> None:
            assert self._link is not None
            if isinstance(stats, Failure):
                self._link.send(plugin.Memory(request.query, {}, stats))
            else:
                self._link.send(plugin.Memory(request.query, stats))

        memory.measure(self._plugins.proxy, session.number, request.device, answer)
