"""The proxy process: an event loop that connects the core to clients, manager and workers."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import cast

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.base.topology import Topology
from byways.ifrt.grpc import Connection
from byways.ifrt.versions import own_jaxlib
from byways.observe.http import HttpConnection
from byways.protocol import membership as mem
from byways.protocol.programs import Settings
from byways.protocol.relay import DEFAULT_DETACH_TIMEOUT
from byways.protocol.resume import LAST_SNAPSHOT_SECONDS
from byways.proxy.admin.routes import Admin
from byways.proxy.core.control.policy import Policy
from byways.proxy.core.control.resumption import Resumption
from byways.proxy.core.data.spill_buffer import SpillBuffer
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.resume.record import Setup
from byways.proxy.io.access import Access
from byways.proxy.io.compiler import CompilerProcess
from byways.proxy.io.disk import Files
from byways.proxy.io.gate import Gate
from byways.proxy.io.placement import Placement
from byways.proxy.io.plugin import PluginConnection
from byways.proxy.io.relays import Relays
from byways.proxy.io.run_storage import RunStorage, open_run
from byways.proxy.io.service import Service
from byways.proxy.io.wires import chosen_fanout
from byways.transport import admission
from byways.transport.sockets import tune

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_ACKNOWLEDGE_SECONDS = 0.005
_FIRST_BYTES_SECONDS = 30.0
_SNIFFED_BYTES = len("BYWAYS R")
# After a batch run has failed, its client gets this long to see and report the errors.
_FAILURE_GRACE_TICKS = 3


@dataclass(frozen=True)
class ProxyConfig:
    topology: Topology
    policy: Policy
    access: Access
    manager: Address
    secret: bytes
    client_timeout: float = mem.DEFAULT_CLIENT_TIMEOUT
    grace_period: float = mem.DEFAULT_GRACE_PERIOD
    startup_timeout: float = mem.DEFAULT_STARTUP_TIMEOUT
    compiler: Settings = field(default_factory=Settings)
    detach_timeout: float = DEFAULT_DETACH_TIMEOUT
    resume: str | None = None


class _ProtocolSniffer(asyncio.Protocol):
    """Picks a connection's protocol from its first bytes.

    gRPC, plain HTTP, relays and the plugin share one port, so that one tunnel serves them all.
    """

    def __init__(self, server: "_Server") -> None:
        self._server, self._data = server, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        tune(transport.get_extra_info("socket"))
        self._deadline = self._server.loop.call_later(_FIRST_BYTES_SECONDS, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()

    def data_received(self, data: bytes) -> None:
        self._data += data
        if len(self._data) < (_SNIFFED_BYTES if self._data.startswith(b"BYW") else 3):
            return
        self._deadline.cancel()
        # Make the protocol now, so that its imports overlap the wait at the gate.
        self._protocol = self._server.protocol_for(self._data)
        # The plugin skips the gate, since it would conclude that a silent server is not Byways.
        if self._server.gate.is_open() or isinstance(self._protocol, PluginConnection):
            return self._hand_over()
        self._transport.pause_reading()
        self._server.gate.hold(self._let_in, http=not self._data.startswith(b"PRI"))

    def _let_in(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._hand_over()

    def _hand_over(self) -> None:
        if self._protocol is None:
            return self._server.relays.admit(self._transport, self._data)
        self._transport.set_protocol(self._protocol)
        self._protocol.connection_made(self._transport)
        self._protocol.data_received(self._data)


class _Connection(Connection):
    def __init__(self, service: Service, after: Callable[[], None], timeout: float) -> None:
        super().__init__(service.serve)
        self._after, self._timeout = after, timeout

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        tune(transport.get_extra_info("socket"), self._timeout + 2 * _TICK_SECONDS)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._after()


class _Server:
    def __init__(self, config: ProxyConfig, run: RunStorage | None) -> None:
        self._config, self.loop = config, asyncio.get_running_loop()
        self._woken = self._acknowledging = False
        self._compiler = CompilerProcess(config.compiler)
        self._files, self._deferred_files, self._run = Files(), Files(), run
        self._proxy = Proxy(
            config.topology,
            config.policy,
            self._compiler,
            SpillBuffer(self._files),
            self._wake,
            datetime.now,
            chosen_fanout(config.topology),
            time.perf_counter,
            None if run is None else Setup(run, run.aside, self._deferred_files),
        )
        self._placement = Placement(self._proxy, config.manager, config.secret)
        self.gate = Gate(self._proxy.fleet, self._placement)
        self._service = Service(self._proxy, config.access, config.client_timeout)
        self._admin = Admin(self._proxy, self._placement, self._compiler)
        self.relays = Relays(
            self._proxy,
            config.access,
            self._service.serve,
            self._plain_protocol,
            self._acknowledge_soon,
            config.client_timeout,
            config.detach_timeout,
        )

    def protocol_for(self, first_bytes: bytes) -> asyncio.Protocol | Connection | None:
        """The protocol for a connection that begins with these bytes, or None for a relay's."""
        if first_bytes.startswith(b"PRI"):
            return _Connection(self._service, self._acknowledge_soon, self._config.client_timeout)
        if first_bytes.startswith(admission.MAGIC[:_SNIFFED_BYTES]):
            return None
        return self._plain_protocol(first_bytes, self._config.access)

    def _plain_protocol(self, first_bytes: bytes, access: Access) -> asyncio.Protocol:
        if first_bytes.startswith(b"BYW"):
            return PluginConnection(self._service.plugins, access)
        return HttpConnection(functools.partial(self._admin.serve, access))

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self.loop.call_soon(self._flush)

    def _flush(self) -> None:
        try:
            self._proxy.flush()
        finally:
            self._woken = False
        self._acknowledge_soon()

    def _acknowledge_soon(self) -> None:
        if not self._acknowledging:
            self._acknowledging = True
            self.loop.call_later(_ACKNOWLEDGE_SECONDS, self._acknowledge)

    def _acknowledge(self) -> None:
        self._acknowledging = False
        if self._proxy.acknowledge():
            self._acknowledge_soon()

    async def _keep_time(self) -> None:
        """Advance the timeouts of the proxy's components once a second, for as long as it runs.

        Raises once a batch run has lost too many slices to go on. Timeouts count these ticks
        instead of reading the clock, so that a stall of this process does not make its peers look
        dead.
        """
        grace_ticks = _FAILURE_GRACE_TICKS
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for part in (self._placement, self._service, self.relays, self._proxy):
                part.tick(_TICK_SECONDS)
            if self._proxy.availability.failure is not None:
                grace_ticks -= 1
                if grace_ticks < 0 or not self._proxy.slots:
                    raise BywaysError(self._proxy.availability.failure)

    async def _save_all(self, resumption: Resumption) -> None:
        """End every session, and wait until their arrays have been saved for `--resume`."""
        self._service.close()
        self.relays.close()
        for session in [*self._proxy.queued, *self._proxy.slots]:
            self._proxy.close(session)
        deadline = self.loop.time() + LAST_SNAPSHOT_SECONDS
        while not resumption.idle and self.loop.time() < deadline:
            resumption.record.tick(0.0)
            self._wake()
            await asyncio.sleep(_ACKNOWLEDGE_SECONDS)

    async def run(self, listener: socket.socket) -> int:
        config, address, stopped = self._config, Address.of(listener), asyncio.Event()
        self.loop.add_signal_handler(signal.SIGTERM, stopped.set)
        compiling = await self._compiler.start()
        server = await self.loop.create_server(
            lambda: _ProtocolSniffer(self), sock=listener, backlog=1024
        )
        logger.info("IFRT proxy server started with status OK on %s", address)
        own_jaxlib()  # Cache the jaxlib version now, so that the first client need not wait.
        gc.freeze()
        jobs = (
            stopped.wait(),
            self._keep_time(),
            self._placement.run(address, config.startup_timeout, config.grace_period),
        )
        tasks = [compiling, *(asyncio.create_task(job) for job in jobs)]
        if self._run is not None:
            tasks.append(asyncio.create_task(self._run.keep_lock()))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if stopped.is_set() and self._proxy.resumption is not None:
                server.close()
                await self._save_all(self._proxy.resumption)
        finally:
            self._service.close()
            self.relays.close()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._files.close()
            self._deferred_files.close()
        done.pop().result()
        if self._proxy.availability.failure is not None:
            raise BywaysError(self._proxy.availability.failure)
        return 0


async def serve(config: ProxyConfig, listener: socket.socket) -> int:
    if config.resume is None:
        return await _Server(config, None).run(listener)
    with contextlib.closing(open_run(config.resume)) as run:
        return await _Server(config, run).run(listener)
