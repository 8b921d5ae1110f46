"""Fallback routes: connections between two workers that go through the proxy.

A worker that forwards instructions to others uses one for a worker that it cannot reach. The
forwarder and the proxy each copy between a socket and `FallbackRoute` messages, so to both workers
the connection looks like any other.
"""

import asyncio
import itertools
import socket
from collections.abc import Callable
from typing import cast

from byways.base.address import Address
from byways.protocol.fanout import FallbackRoute
from byways.transport.sockets import tune


class _End(asyncio.Protocol):
    def __init__(self, tell: Callable[[bytes], None]) -> None:
        self._tell = tell
        self._transport: asyncio.Transport | None = None
        self._early: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        tune(transport.get_extra_info("socket"))
        self._transport = cast(asyncio.Transport, transport)
        while self._early:
            self.write(self._early.pop(0))

    def data_received(self, data: bytes) -> None:
        self._tell(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tell(b"")

    def write(self, data: bytes) -> None:
        if self._transport is None:
            self._early.append(data)
        elif not data:
            self._transport.abort()
        elif not self._transport.is_closing():
            self._transport.write(data)


class FallbackRoutes:
    """The connections that go through the proxy, because a worker that forwards instructions cannot
    reach some of its group directly. That worker and the proxy each have one of these objects."""

    def __init__(self, send: Callable[[FallbackRoute], None]) -> None:
        self._send, self._numbers = send, itertools.count()
        self._ends: dict[int, _End] = {}

    async def open(self, member: int) -> socket.socket:
        """At the forwarding worker, open a connection through the proxy to the worker `member`.

        Returns a local socket to use as that connection.
        """
        near, far = socket.socketpair()
        self._send(opening := FallbackRoute(next(self._numbers), member, None))
        end = self._add(opening)
        try:
            await asyncio.get_running_loop().create_connection(lambda: end, sock=far)
        except BaseException:
            near.close()
            end.connection_lost(None)
            raise
        return near

    def dial(self, opening: FallbackRoute, address: Address, tasks: asyncio.TaskGroup) -> None:
        """At the proxy, dial the worker at `address` for a forwarding worker that cannot reach it.

        `opening` is that request. The proxy then carries the bytes between the two workers.
        """
        tasks.create_task(self._connect(self._add(opening), address))

    def hear(self, fallback_route: FallbackRoute) -> None:
        if end := self._ends.get(fallback_route.number):
            end.write(fallback_route.data or b"")

    def close(self) -> None:
        for end in list(self._ends.values()):
            end.write(b"")

    def _add(self, opening: FallbackRoute) -> _End:
        def tell(data: bytes) -> None:
            if opening.number in self._ends:
                if not data:
                    del self._ends[opening.number]
                self._send(FallbackRoute(opening.number, opening.member, data))

        end = self._ends[opening.number] = _End(tell)
        return end

    @staticmethod
    async def _connect(end: _End, address: Address) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: end, *address)
        except OSError:
            end.connection_lost(None)
