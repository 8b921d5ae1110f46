"""The resource manager process: sockets and a clock around the registry."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
from typing import Any, cast

from byways.base.address import Address, is_loopback
from byways.base.errors import LinkError
from byways.manager.registry import Registry
from byways.protocol import membership as mem
from byways.transport.aio import Link
from byways.transport.aio_handshake import Opening
from byways.transport.aio_retry import retry
from byways.transport.dialing import DIAL_SECONDS
from byways.transport.handshake import HANDSHAKE_SECONDS
from byways.transport.retry import Backoff
from byways.transport.secret import prove

logger = logging.getLogger(__name__)


async def _knock(address: Address) -> None:
    """Check that `address` accepts a connection, and hang up. Raises `OSError` if it does not."""
    async with asyncio.timeout(DIAL_SECONDS):
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(asyncio.Protocol, *address)
    transport.close()


async def _until_refused(address: Address) -> None:
    """Dial `address` until it refuses. A dying process may close its listener last of all."""

    async def attempt() -> None:
        with contextlib.suppress(ConnectionRefusedError):
            await _knock(address)
            raise LinkError("it still listens")

    backoff = Backoff(math.inf, DIAL_SECONDS)
    await retry(attempt, lambda _, elapsed: backoff.pause_after(elapsed))


class _Peer(Link):
    identity = ""
    """Who is at the other end: a worker process's random id, or a proxy's name."""
    port: Address | None = None
    """The address at which the peer listens, if a refusal there would prove that it is gone."""


class _Manager:
    def __init__(
        self, registry: Registry, secret: bytes, timeout: float, tasks: asyncio.TaskGroup
    ) -> None:
        self._registry, self._secret, self._timeout, self._tasks = registry, secret, timeout, tasks
        self._death_checks: dict[_Peer, asyncio.Task[None]] = {}
        """For each peer whose connection broke, the task that looks for proof that it is gone."""
        self._port_checks: dict[_Peer, asyncio.Task[None]] = {}
        self._openings: set[asyncio.Task[None]] = set()
        self._stopped = False

    def accept(self) -> Opening:
        opening = Opening()
        if not self._stopped:
            self._openings.add(task := self._tasks.create_task(self._admit(opening)))
            task.add_done_callback(self._openings.discard)
        return opening

    async def _admit(self, opening: Opening) -> None:
        peer = _Peer(mem.decode_to_manager)
        peer.on_messages = lambda messages, _: self._receive(peer, messages)
        peer.on_close = lambda _: self._disconnect(peer)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await opening.follow(prove(self._secret, dialing=False))
            peer.take_over(opening)
        except Exception as error:
            if isinstance(error, OSError):
                logger.debug("could not admit a connection: %s", error)
            else:
                logger.exception("could not admit a connection")
            opening.close()

    def tick(self, elapsed: float) -> None:
        self._registry.tick(elapsed)
        self._act()

    def stop(self) -> None:
        self._stopped = True
        for task in (*self._openings, *self._death_checks.values(), *self._port_checks.values()):
            task.cancel()

    def _receive(self, peer: _Peer, messages: list[Any]) -> None:
        for message in messages if not self._stopped else ():
            if isinstance(message, mem.Claim | mem.Watch):  # These peers send no heartbeats.
                peer.give_up_after(self._timeout)
            address = message.address if isinstance(message, mem.Claim) else None
            if isinstance(message, mem.Join):
                # A reset that only the worker saw would otherwise leave this end open for ever.
                peer.give_up_after(max(self._timeout, mem.DEFAULT_GRACE_PERIOD))
                peer.identity, address = message.worker.incarnation, message.worker.address
            elif isinstance(message, mem.Claim):
                peer.identity = message.proxy
            if address is not None and peer not in self._port_checks:
                self._port_checks[peer] = self._tasks.create_task(self._try(peer, address))
            self._registry.receive(peer, message)
        self._act()

    async def _try(self, peer: _Peer, address: Address) -> None:
        """Check that the manager can connect to a peer's own port, and if so remember the port.

        Only for such a port does a later refusal prove that the peer has ended.
        """
        with contextlib.suppress(OSError):
            await _knock(address)
            self._locate(peer, address)
            self._act()

    def _locate(self, peer: _Peer, address: Address) -> None:
        if peer.local or not is_loopback(address.host):
            peer.port = address
            for other in self._death_checks:
                if other.port == address and other.identity != peer.identity:
                    self._registry.gone(other)

    def _disconnect(self, peer: _Peer) -> None:
        if trial := self._port_checks.pop(peer, None):
            trial.cancel()
        self._registry.disconnect(peer)
        if peer.port is not None and self._registry.awaits(peer) and not self._stopped:
            self._death_checks[peer] = self._tasks.create_task(self._check_death(peer, peer.port))
        self._act()

    async def _check_death(self, peer: _Peer, address: Address) -> None:
        await _until_refused(address)
        self._registry.gone(peer)
        self._act()

    def _act(self) -> None:
        registry = self._registry
        outbox, registry.outbox = registry.outbox, []
        for peer, message in outbox:
            link = cast(Link, peer)
            link.send(message)
            if isinstance(message, mem.Fence) and not link.closed:
                # Closing now would reset the connection, and a frozen worker would never read why.
                link.on_messages = lambda *_: None
                link.give_up_after(mem.DEFAULT_GRACE_PERIOD)
        for settled in [peer for peer in self._death_checks if not registry.awaits(peer)]:
            self._death_checks.pop(settled).cancel()


async def serve(
    listener: socket.socket, secret: bytes, expected_slices: int | None, worker_timeout: float
) -> int:
    loop, registry = asyncio.get_running_loop(), Registry(expected_slices, worker_timeout)
    stopped = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopped.set)
    address = Address.of(listener)
    async with asyncio.TaskGroup() as tasks:
        manager = _Manager(registry, secret, worker_timeout, tasks)
        await loop.create_server(manager.accept, sock=listener, backlog=1024)
        logger.info("Pathways Server serving on %s", address)
        while not stopped.is_set():
            await asyncio.sleep(mem.HEARTBEAT_SECONDS / 2)
            # Count ticks, not the clock, so that a stall of this process is not taken for deaths.
            manager.tick(mem.HEARTBEAT_SECONDS / 2)
        manager.stop()
    return 0
