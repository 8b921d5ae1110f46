"""Keeps the links to the manager and the workers, and carries out what `core/leases.py` decides."""

import asyncio
import functools
import itertools
import logging
import secrets
from collections.abc import Sequence
from typing import Any

from byways.base.address import Address
from byways.base.errors import BywaysError, LinkError
from byways.base.topology import SliceShape
from byways.observe.history import History
from byways.protocol import bulk, fanout
from byways.protocol import instructions as ins
from byways.protocol import membership as mem
from byways.protocol.builds import SeekBuild, ShareBuild
from byways.protocol.hardware import CPU
from byways.protocol.messages import Buffer
from byways.protocol.plugin import Call
from byways.protocol.reports import Resign, Restarting, Runaway
from byways.protocol.runtimes import RuntimeStarted, StartRuntime
from byways.protocol.sessions import RESTART_SECONDS
from byways.proxy.core import leases
from byways.proxy.core.cluster.fleet import FanoutGroup, HostSlot
from byways.proxy.core.proxy import Proxy
from byways.proxy.io.wires import MAX_SHARING, ForwarderWire, WorkerWire
from byways.transport.aio import Link
from byways.transport.aio_retry import retry
from byways.transport.aio_stream import DialedLink
from byways.transport.dialing import DIAL_SECONDS, waiting_for_manager
from byways.transport.stream import EndedError

logger = logging.getLogger(__name__)

_RUNTIME_SECONDS = 600
_PAUSE_SECONDS = 0.05


async def _reopen(link: DialedLink) -> None:
    """Redial a restarting worker. Its port stays open meanwhile, so a refusal means it has died."""
    while True:
        try:
            return await link.open()
        except ConnectionRefusedError:
            raise
        except OSError:
            await asyncio.sleep(_PAUSE_SECONDS)


class _Attachment:
    """The proxy's links to the workers of one lease, and the tasks that keep them connected."""

    def __init__(self, lease: mem.Lease, secret: bytes, timeout: float) -> None:
        self.lease, self.unattached = lease, len(lease.workers)
        self.wires = [WorkerWire(worker, secret, timeout) for worker in lease.workers]
        self.forwarders: list[ForwarderWire] = []
        self.blocks: dict[int, int] = {}
        """On TPUs: for each worker's index in the lease, the index of its group of chips within the
        slice's grid, as its runtime reported it."""
        self.arranged = asyncio.Event()
        self.link_tasks: dict[WorkerWire, asyncio.Task[None]] = {}
        self.tasks: list[asyncio.Task[None]] = []

    def close(self) -> None:
        for forwarder in self.forwarders:
            forwarder.close()
        for wire in self.wires:
            wire.close()
        for task in (*self.link_tasks.values(), *self.tasks):
            task.cancel()


class Placement:
    """Connects the proxy to the resource manager, and to the workers of each slice it leases."""

    def __init__(self, proxy: Proxy, manager: Address, secret: bytes) -> None:
        self._proxy, self._address, self._secret = proxy, manager, secret
        self._leases = leases.Leases(proxy, secrets.token_hex(4))
        self._attachments: dict[str, _Attachment] = {}
        self._sharing: list[WorkerWire] = []
        self._tasks = asyncio.TaskGroup()
        self.manager: Link | None = None
        self.history = History()
        proxy.time_accounting.slow_hosts.on_change = lambda host_slot, slowness: self.history.slow(
            host_slot.slice, host_slot.host_in_slice, slowness and slowness.cause
        )

    @property
    def census(self) -> mem.Census:
        return self._leases.census

    def attaching(self, index: int) -> bool:
        return self._leases.attaching(index)

    async def run(self, own: Address, startup_timeout: float, grace_period: float) -> None:
        """Stay connected to the manager, and raise once it has been away for too long.

        `own` is the address at which clients reach this proxy.
        """
        try:
            async with self._tasks:
                try:
                    await self._follow_manager(own, startup_timeout)
                    while True:
                        logger.warning(
                            "lost the resource manager; clients are unaffected for %g s",
                            grace_period,
                        )
                        await self._follow_manager(own, grace_period)
                finally:
                    self._leases.leave()
                    self._act()
                    if self.manager is not None:
                        self.manager.close(flush=True)
        except* BywaysError as errors:
            raise errors.exceptions[0] from None

    def resize(self, shapes: Sequence[SliceShape]) -> None:
        before = self._proxy.fleet.wanted
        self._leases.resize(shapes)
        self._act()
        for index in range(len(shapes), before):
            self.history.removed(index)

    def tick(self, elapsed: float) -> None:
        self._leases.tick(elapsed)
        self._act()
        for attachment in self._attachments.values():
            for wire in attachment.wires:
                wire.settle()

    async def _follow_manager(self, own: Address, patience: float) -> None:
        address, decode = self._address, mem.decode_from_manager
        link = await retry(
            lambda: Link.dial(address, self._secret, decode, DIAL_SECONDS),
            waiting_for_manager(address, patience, "--resource-manager"),
        )
        closed = asyncio.Event()
        link.on_messages, link.on_close = self._hear_manager, lambda _: closed.set()
        self.manager = link
        everywhere = own.host in ("0.0.0.0", "::")
        self._leases.connected(Address(link.own_host, own.port) if everywhere else own)
        self._act()
        await closed.wait()
        self.manager = None
        self._leases.disconnected()

    def _hear_manager(self, messages: list[Any], _: Buffer) -> None:
        for message in messages:
            self._leases.hear(message)
            if isinstance(message, mem.Welcome) and self.manager is not None:
                self.manager.give_up_after(message.worker_timeout)
        self._act()

    def _act(self) -> None:
        for action in self._leases.take_actions():
            match action:
                case leases.Tell(message) if self.manager is not None:
                    self.manager.send(message)
                case leases.Attach(lease, starts):
                    self._attach(lease, starts)
                case leases.Detach(lease) if lease.id in self._attachments:
                    self._attachments.pop(lease.id).close()
                case leases.Placed(lease):
                    self.history.placed(lease.virtual, lease.physical)
                case leases.Lost(lease, reason, silence):
                    self.history.lost(lease.virtual, reason, silence)
                case leases.Silent(lease, host, seconds, over):
                    self.history.silent(lease.virtual, host, seconds, over)
                case leases.Yielded(lease):
                    self.history.yielded(lease.virtual)
                case leases.Obstructed(lease, obstacle):
                    self.history.obstacles[lease.virtual] = obstacle

    def _attach(self, lease: mem.Lease, starts: Sequence[StartRuntime]) -> None:
        timeout = self._leases.timeout + leases.TIMEOUT_MARGIN
        attachment = self._attachments[lease.id] = _Attachment(lease, self._secret, timeout)
        for wire, start in itertools.zip_longest(attachment.wires, starts):
            attachment.link_tasks[wire] = self._tasks.create_task(
                self._keep(attachment, wire, start)
            )

    async def _keep(
        self,
        attachment: _Attachment,
        wire: WorkerWire,
        start: StartRuntime | None,
        restarted: HostSlot | None = None,
    ) -> None:
        """Open one worker's links, and keep them connected until one ends for good."""
        lease, answered = attachment.lease, asyncio.Event()
        try:
            async with asyncio.TaskGroup() as links:
                async with asyncio.timeout(RESTART_SECONDS if restarted else self._leases.timeout):
                    await (_reopen(wire.control) if restarted else wire.control.open())
                    links.create_task(wire.control.keep())
                if start is not None:
                    await self._start_runtime(attachment, wire, start)
                wire.control.on_messages = lambda *_: answered.set()
                async with asyncio.timeout(self._leases.timeout):
                    wire.control.send(self._greeting(lease, wire.worker.host))
                    await answered.wait()
                await wire.bulk.open()
                links.create_task(wire.bulk.keep())
                wire.bulk.send(ins.Carry(lease.id, ""))
                self._sharing = [other for other in self._sharing if other.shared is not None]
                if len(self._sharing) < MAX_SHARING:
                    wire.share()
                    self._sharing.append(wire)
                attachment.unattached -= 1
                if restarted is not None:
                    self._resume(lease, wire, restarted)
                elif not attachment.unattached:
                    self._place(attachment)
        except* OSError as errors:
            error = errors.exceptions[0]
            if isinstance(error, EndedError) and not answered.is_set():
                error = LinkError("it serves another proxy" + ", or libtpu ended it" * bool(start))
            self._leases.broke(lease.id, wire.worker.host, str(error) or "no answer")
            self._act()

    async def _start_runtime(
        self, attachment: _Attachment, wire: WorkerWire, start: StartRuntime
    ) -> None:
        """Start a worker's TPU runtime, and wait until all hosts of its slice have started theirs.

        The hosts are then renumbered, in the order of the blocks of chips that they have found.
        """
        answers, blocks = asyncio.Queue[RuntimeStarted](), attachment.blocks
        wire.control.on_messages = lambda reports, _: answers.put_nowait(reports[0])
        wire.control.send(start)
        try:
            started = await asyncio.wait_for(answers.get(), _RUNTIME_SECONDS)
        except TimeoutError:
            raise LinkError(f"its TPU runtime did not start in {_RUNTIME_SECONDS} s") from None
        if started.problem or started.block in blocks.values():
            raise LinkError(started.problem or "its chips are not cabled to the slice's others")
        blocks[start.rank] = started.block
        if len(blocks) == len(attachment.wires):
            found = [blocks[rank] for rank in range(len(blocks))]
            attachment.lease = self._leases.arrange(attachment.lease.id, found)
            attachment.wires.sort(key=lambda each: blocks[each.worker.host])
            for each, worker in zip(attachment.wires, attachment.lease.workers, strict=True):
                each.worker = worker
            attachment.arranged.set()
        await attachment.arranged.wait()

    async def _keep_forwarder(
        self, lease: mem.Lease, fanout_group: FanoutGroup, wire: ForwarderWire
    ) -> None:
        try:
            async with asyncio.TaskGroup() as links:
                wire.control.on_messages = functools.partial(
                    self._hear_forwarder, fanout_group, wire, links
                )
                wire.bulk.on_drain = self._proxy.wake
                for link in (wire.control, wire.bulk):
                    await link.open()
                    links.create_task(link.keep())
        except* OSError as errors:
            self._leases.broke(
                lease.id, wire.members[0].host, str(errors.exceptions[0]) or "no answer"
            )
            self._act()

    def _greeting(self, lease: mem.Lease, host: int) -> ins.Attach:
        topology, name = self._proxy.fleet.topology, f"slice {lease.virtual} host {host}"
        number = topology.hosts_of_slice[lease.virtual][host]
        grace = repair.grace if (repair := self._proxy.policy.repair) else 0.0
        return ins.Attach(lease.id, name, self._leases.timeout, number, topology.device_runs, grace)

    def _place(self, attachment: _Attachment) -> None:
        lease, fleet = attachment.lease, self._proxy.fleet
        for hosts in fleet.fanout_group_hosts(lease.virtual):
            members = lease.workers[hosts.start : hosts.stop]
            forwarder = ForwarderWire(
                members, self._secret, self._leases.timeout + leases.TIMEOUT_MARGIN
            )
            addresses = [member.address for member in members]
            forwarder.control.send(fanout.Forwarder(lease.id, addresses, bulk=False))
            forwarder.bulk.send(fanout.Forwarder(lease.id, addresses, bulk=True))
            attachment.forwarders.append(forwarder)
        self._leases.attached(lease.id, attachment.wires, attachment.forwarders)
        for fanout_group, forwarder in zip(
            fleet.fanout_groups_in(lease.virtual), attachment.forwarders, strict=True
        ):
            attachment.tasks.append(
                self._tasks.create_task(self._keep_forwarder(lease, fanout_group, forwarder))
            )
        for wire, host_slot in zip(
            attachment.wires, fleet.host_slots_in(lease.virtual), strict=True
        ):
            self._listen(lease, wire, host_slot)
        self._act()

    def _listen(self, lease: mem.Lease, wire: WorkerWire, host_slot: HostSlot) -> None:
        host = wire.worker.host
        wire.control.on_messages = functools.partial(self._hear_worker, lease.id, host, host_slot)
        wire.bulk.on_messages = functools.partial(self._hear_bulk, wire, host_slot)
        wire.bulk.on_drain = self._proxy.wake

    def _hear_worker(
        self, lease: str, host: int, host_slot: HostSlot, reports: list[Any], _: Buffer
    ) -> None:
        self._leases.heard(lease, host)
        for report in reports:
            if type(report) is Runaway:
                report = self._handle_runaway(host_slot, report)
            if type(report) is Resign:
                self._leases.broke(lease, host, report.reason)
                return self._act()
            if type(report) is Restarting:
                self._restart(self._attachments[lease], host, host_slot, report)
            elif report is not None:
                self._proxy.hear(host_slot, report)

    def _handle_runaway(self, host_slot: HostSlot, runaway: Runaway) -> Resign | None:
        """Decide how to stop a program that still runs after it was cancelled or lost a peer.

        Returns a `Resign` if the slice must be given up. Only a CPU worker that the proxy instructs
        directly can restart instead: an accelerator's arrays, and the links that forward
        instructions among workers, cannot be taken to a new process.
        """
        proxy, text = self._proxy, f"{runaway.program} still runs after it was cancelled"
        restartable = proxy.policy.platform == CPU and host_slot.fanout_group is None
        # A program that lost a peer blocks no client, so it is not worth a slice or a wait.
        if runaway.stranded:
            if restartable and not any(
                each.scheduler.has_state for each in proxy.sessions.values()
            ):
                proxy.restarts.begin(host_slot)
        elif restartable:
            proxy.restarts.begin(host_slot)
        elif proxy.policy.repair:
            return Resign(f"{text}, so it starts a new process")
        else:
            where = host_slot.name
            logger.warning("%s on %s. Without repair, only a kill can stop it", text, where)
        return None

    def _restart(
        self, attachment: _Attachment, host: int, host_slot: HostSlot, report: Restarting
    ) -> None:
        if not report.ready:
            return self._proxy.restarts.refused(host_slot, report)
        old, timeout = attachment.wires[host], self._leases.timeout + leases.TIMEOUT_MARGIN
        attachment.link_tasks[old].cancel()
        old.close()
        wire = attachment.wires[host] = WorkerWire(old.worker, self._secret, timeout)
        del attachment.link_tasks[old]
        attachment.link_tasks[wire] = self._tasks.create_task(
            self._keep(attachment, wire, None, host_slot)
        )

    def _resume(self, lease: mem.Lease, wire: WorkerWire, host_slot: HostSlot) -> None:
        self._listen(lease, wire, host_slot)
        self._leases.heard(lease.id, wire.worker.host)
        self._proxy.restarts.restarted(host_slot, wire)
        self.history.restarted(lease.virtual, wire.worker.host)

    def _hear_forwarder(
        self,
        fanout_group: FanoutGroup,
        wire: ForwarderWire,
        tasks: asyncio.TaskGroup,
        messages: list[Any],
        _: Buffer,
    ) -> None:
        for message in messages:
            if isinstance(message, fanout.Answered):
                self._proxy.hear_forwarder(fanout_group, message)
            elif message.data is None:
                wire.fallback_routes.dial(message, wire.members[message.member].address, tasks)
            else:
                wire.fallback_routes.hear(message)

    def _hear_bulk(
        self, wire: WorkerWire, host_slot: HostSlot, messages: list[Any], payload: Buffer
    ) -> None:
        for message in messages:
            if isinstance(message, bulk.Chunk):
                wire.note_arrival(message, len(payload), shared=False)
                self._proxy.hear_chunk(message, payload)
            elif isinstance(message, bulk.SharedChunk):
                wire.note_arrival(message.chunk, message.size, shared=True)
                self._proxy.hear_chunk(message.chunk, wire.take(message))
            elif isinstance(message, Call):
                self._proxy.hear_call(host_slot, message, payload)
            elif isinstance(message, SeekBuild):
                self._proxy.builds.seek(host_slot, message)
            elif isinstance(message, ShareBuild):
                self._proxy.builds.share(host_slot, message, bytes(payload))
