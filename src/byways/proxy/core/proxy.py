"""The root of the proxy's core: it admits clients, and routes the workers' reports."""

import itertools
import logging
from collections.abc import Callable
from datetime import datetime

from byways.base.errors import Code, Failure, refusal
from byways.base.topology import Topology
from byways.ifrt.replies import ReplyTo
from byways.protocol import bulk, reports
from byways.protocol import instructions as ins
from byways.protocol.fanout import Answered
from byways.protocol.hardware import CPU, TPU, Hardware, tpu_hardware
from byways.protocol.messages import Buffer
from byways.protocol.plugin import Call
from byways.protocol.readings import Timings
from byways.proxy.core.cluster.device_lists import DeviceLists
from byways.proxy.core.cluster.fanout import FanoutOutbox
from byways.proxy.core.cluster.fleet import FanoutGroup, Fleet, HostSlot
from byways.proxy.core.cluster.identity import init_response
from byways.proxy.core.cluster.memory_accounting import MemoryAccounting
from byways.proxy.core.cluster.outbox import Outbox
from byways.proxy.core.cluster.queries import Queries
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.control.availability import Availability
from byways.proxy.core.control.policy import Policy
from byways.proxy.core.control.recovery_coordinator import RecoveryCoordinator
from byways.proxy.core.control.resumption import Resumption
from byways.proxy.core.control.worker_restarts import WorkerRestarts
from byways.proxy.core.data.spill_buffer import SpillBuffer
from byways.proxy.core.dispatch.gangs import ran_short
from byways.proxy.core.dispatch.shares import Shares
from byways.proxy.core.monitoring.time_accounting import TimeAccounting
from byways.proxy.core.monitoring.usage import ClientLabel
from byways.proxy.core.recovery.outages import Outages
from byways.proxy.core.resume.record import Setup
from byways.proxy.core.services.builds import Builds
from byways.proxy.core.services.compiling import Compiler
from byways.proxy.core.services.published import Holder, Published
from byways.proxy.core.session.client import Client, Nobody
from byways.proxy.core.session.session import Session

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0


class Proxy:
    """The state that all of a proxy's clients share, and the entry point for every event."""

    def __init__(
        self,
        topology: Topology,
        policy: Policy,
        compiler: Compiler,
        spill_buffer: SpillBuffer,
        wake: Callable[[], None],
        now: Callable[[], datetime],
        fanout: int = 0,
        clock: Callable[[], float] = float,
        resume: Setup | None = None,
    ) -> None:
        """The proxy calls `wake` to have `flush` called at the end of this event loop pass."""
        self.policy, self.compiler, self.spill_buffer = policy, compiler, spill_buffer
        self.wake, self.now, self.clock = wake, now, clock
        self.shares = Shares(clock, side_by_side=policy.platform == CPU)
        self.time_accounting = TimeAccounting(topology)
        self.direct_moves = policy.direct_moves
        self.builds = Builds(compiler)
        self._numbers = itertools.count(1)
        """One counter for all the ids that the proxy assigns, such as of sessions and programs."""
        self.fleet, self.device_lists = (
            Fleet(topology, self._numbers, fanout),
            DeviceLists(topology),
        )
        self.outbox = (FanoutOutbox if fanout else Outbox)(self.fleet, wake)
        self.queries = Queries(self._numbers, self.outbox, self._listener_failed)
        self.hardware = Hardware() if policy.platform == CPU else None
        """The cluster's kind of device. On GPUs it is None until the first worker is seen."""
        self.tpu = topology.tpus[0] if policy.platform == TPU else None
        """The shape that all slices have if they are real TPUs, or else None."""
        if self.tpu is not None:
            self.hardware = tpu_hardware(self.tpu)
        self.memory_accounting = MemoryAccounting(
            topology, policy.device_memory, policy.client_memory
        )
        self.sessions: dict[int, Session] = {}
        """The admitted sessions by number, including one that owns the arrays clients publish."""
        self.published = Published(self._open_holder, self._close_holder)
        self.restarts = WorkerRestarts(self.fleet, self.outbox, self.sessions, wake)
        self.outages = Outages(self.fleet, policy.repair) if policy.repair else None
        self.recovery_coordinator: RecoveryCoordinator | None = None
        if self.outages is not None:
            self.recovery_coordinator = RecoveryCoordinator(
                self.outages, self.fleet, self.outbox, self.sessions
            )
        self.resumption = (
            Resumption(resume, self.sessions, self.published, policy.batch, wake)
            if resume
            else None
        )
        self.availability = Availability(self)
        self.by_id: dict[int, Session] = {}
        self.queued: dict[Session, ReplyTo] = {}
        self.slots: dict[Session, int] = {}
        """A small number for each admitted client. The number is reused after the client leaves."""
        self._taking_turns = False
        self._told: dict[str, float] = {}
        self._dispatches = self._builtin_dispatches = 0
        """How many programs, and how many built-in programs, were run by clients that have left."""
        if self.resumption is not None:
            self.resumption.publications.publish_stored()

    def open(self, client: Client, name: str) -> Session:
        return Session(
            self, Workers(self._numbers, self.fleet, self.outbox, self.queries), client, name
        )

    def _open_holder(self) -> Session:
        session = self.open(Nobody(), "(published arrays)")
        self.sessions[session.number] = session
        session.admit()
        return session

    def _close_holder(self, holder: Holder) -> None:
        self.close(self.sessions[holder.number])

    @property
    def dispatches(self) -> int:
        return self._dispatches + sum(s.programs.dispatches for s in self.sessions.values())

    @property
    def builtin_dispatches(self) -> int:
        counts = (each.programs.builtin_dispatches for each in self.sessions.values())
        return self._builtin_dispatches + sum(counts)

    def compiled(self, session: Session, name: str, seconds: float) -> None:
        self.time_accounting.compiled(session.number, name, seconds)

    def share(self, session: Session, weight: float) -> None:
        session.account.weight = weight
        self.update_shares()

    def update_shares(self) -> None:
        """Reset each client's account of device time, and decide whether clients take turns.

        Call this when clients or their weights change, and after a slice is lost.
        """
        before, self.shares.accounts = self._taking_turns, [each.account for each in self.slots]
        self._taking_turns = self.shares.enforced
        for session in list(self.slots) if before or self._taking_turns else ():
            session.guard(session.take_turns, self._taking_turns)
            self.wake()

    def learn(self, hardware: Hardware) -> None:
        if self.hardware is None and hardware.platform == self.policy.platform:
            self.hardware = hardware
            self._admit_waiting()

    def _listener_failed(self, client: int, error: Exception) -> None:
        if session := self.sessions.get(client):
            session.abort(error)
        else:
            logger.error("failed on a worker's answer", exc_info=error)

    def close(self, session: Session, failure: Failure | None = None, saves: bool = True) -> None:
        """End a session. Under `--resume` it first stores a last snapshot, if `saves` is True."""
        leaving = {} if self.resumption is None else self.resumption.leaving
        if session.closed or (saves and session in leaving):
            return
        if failure is not None:
            logger.warning("disconnected client %s: %s", session.name, failure.message)
        elif session in self.slots:
            logger.info("client %s left", session.name)
        session.send_replies()
        session.client.finish(failure)
        self.queued.pop(session, None)
        self.slots.pop(session, None)
        self.by_id.pop(session.id, None)
        if saves and session.resumer is not None and session.resumer.saver.is_needed:
            leaving[session] = 0.0
            session.guard(session.leave)
            self.wake()
        else:
            leaving.pop(session, None)
            self._end(session)

    def _end(self, session: Session) -> None:
        session.close()
        self.queries.forget(session.number)
        self._dispatches += session.programs.dispatches
        self._builtin_dispatches += session.programs.builtin_dispatches
        if session is self.published.holder:
            self.published.forget()
        if self.sessions.pop(session.number, None) and not self.slots:
            self.availability.reset_for_next_client()
        self.update_shares()
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self.queued and not self._obstacle():
            waiting = next(iter(self.queued))
            self._admit(waiting, self.queued.pop(waiting))

    def _obstacle(self) -> str | None:
        """Why a new client has to wait, or None if it can be admitted."""
        if self.hardware is None:
            return f"waiting for a first {self.policy.platform} worker, to learn its kind of device"
        if self.policy.max_clients is None or len(self.slots) < self.policy.max_clients:
            return None
        served = ", ".join(other.name for other in self.slots)
        return (
            f"waiting for another client to leave: the proxy has --max-clients "
            f"{self.policy.max_clients} and serves {served}"
        )

    def init(self, session: Session, reply_to: ReplyTo) -> None:
        if (reason := self._obstacle()) is None:
            return self._admit(session, reply_to)
        # A refusal is the only thing that the stock client prints. It tries again in a second,
        # and that attempt is kept waiting.
        host = session.name.rpartition(":")[0]
        if self._told.pop(host, None) is None:
            self._told[host] = _RETRY_SECONDS
            session.reply_queue.reply(reply_to, Failure.of(Code.UNAVAILABLE, reason))
            return session.send_replies()
        if session in self.queued:
            raise refusal("a session begins with one InitRequest", Code.FAILED_PRECONDITION)
        logger.warning("client %s is %s", session.name, reason)
        self.queued[session] = reply_to

    def _admit(self, session: Session, reply_to: ReplyTo) -> None:
        if not self.slots:
            self.availability.reset_for_next_client()
        logger.info("client %s connected", session.name)
        self.sessions[session.number] = self.by_id[session.id] = session
        taken = set(self.slots.values())
        self.slots[session] = next(slot for slot in itertools.count() if slot not in taken)
        label = ClientLabel(self.slots[session], session.name, session.number)
        self.time_accounting.admit(label, self.sessions)
        session.admit()
        self.update_shares()
        assert self.hardware is not None
        session.compiling.config = self.hardware.config
        session.compiling.tiled = self.tpu is not None
        has_plugin = session.callbacks.link is not None
        response = init_response(
            self.fleet.topology, session.id, self.hardware, has_plugin, self.fleet.wanted
        )
        session.reply_queue.greet(reply_to, response)

    def tick(self, elapsed: float) -> None:
        self._told = {host: left - elapsed for host, left in self._told.items() if left > elapsed}
        for session in list(self.sessions.values()):
            session.guard(session.tick, elapsed)
        self.restarts.tick(elapsed)
        self.time_accounting.tick(elapsed, self.fleet, self.sessions.values())
        if self.outages is None:
            return
        self.outages.sweep(elapsed)
        if self.resumption is not None:
            self.resumption.tick(elapsed)
        if self.recovery_coordinator is not None:
            self.recovery_coordinator.tick(elapsed)
        if self.slots:
            self.availability.give_up_overdue(self.outages, elapsed)
        self.wake()

    def flush(self) -> None:
        if (resumption := self.resumption) is not None:
            for session in resumption.saved():
                self._end(session)
        sessions = list(self.sessions.values())
        for session in sessions:
            session.guard(session.resume)
        if self.recovery_coordinator is not None and self.outages and self.outages.paused:
            self.recovery_coordinator.advance()
        if self.published.passing:
            self.published.advance()
        if resumption is not None:
            resumption.advance()
        self.outbox.flush()
        if self.restarts.pending:
            self.restarts.advance()
        for session in sessions:
            if session.reply_queue.awaited:
                session.send_replies()

    def acknowledge(self) -> bool:
        """Send the replies and instructions that nobody waits for, together, to save wake-ups.

        Returns whether this has to be called again.
        """
        for session in list(self.sessions.values()):
            session.guard(session.catch_up)
        more = self.outbox.catch_up()
        for session in self.sessions.values():
            session.send_replies(timely=True)
        more |= self._taking_turns and any(each.waiting for each in self.shares.accounts)
        return more or any(session.reply_queue.unawaited for session in self.sessions.values())

    def hear(self, host_slot: HostSlot, report: reports.Report) -> None:
        if host_slot.lost:
            return
        if isinstance(report, reports.Answer):
            self.queries.answer(host_slot, report)
        elif isinstance(report, reports.Notice) and self.recovery_coordinator is not None:
            self.recovery_coordinator.hear_notice(host_slot)
            self.wake()
        elif isinstance(report, reports.Pong):
            host_slot.spare = report.spare
        elif isinstance(report, Timings):
            self.time_accounting.hear(host_slot, report)
        elif isinstance(report, ins.Scoped) and (session := self.sessions.get(report.session)):
            if isinstance(report, reports.GangReport):
                session.guard(session.scheduler.gangs.hear, host_slot, report)
                for each in self.sessions.values() if ran_short(report) else ():
                    each.scheduler.gangs.retire_on(host_slot)
                self.wake()  # A run may have waited for a gang to retire.
            elif isinstance(report, reports.Constructed):
                session.guard(session.scheduler.calls.objects.hear, report)
            elif isinstance(report, reports.Checksums):
                session.scheduler.storage.hear_checksums(host_slot.host, report)
                if session.repairer is not None:
                    session.repairer.protector.sidecars.hear(host_slot.host, report)
            elif isinstance(report, reports.Crashed):
                self.close(session, report.error)
            elif receiver := self.fleet.by_number.get(report.host_slot):
                failed = ins.FailTransfer(report.session, report.transfer, report.error)
                self.outbox.post([receiver], failed)

    def hear_forwarder(self, fanout_group: FanoutGroup, answered: Answered) -> None:
        if not fanout_group.host_slots[0].lost:
            host_slot = (
                None if answered.member is None else fanout_group.host_slots[answered.member]
            )
            self.queries.answer(host_slot, answered.done)

    def hear_chunk(self, chunk: bulk.Chunk, data: Buffer) -> None:
        if session := self.sessions.get(chunk.session):
            session.guard(session.downloads.receive, chunk, data)

    def hear_call(self, host_slot: HostSlot, call: Call, data: Buffer) -> None:
        if session := self.sessions.get(call.session):
            hearer = (
                session.repairer.protector.recordings if session.repairer else session.callbacks
            )
            session.guard(hearer.call, host_slot, call, data)

    def wants_slices(self) -> bool:
        return bool(self.slots or self.queued or (self.resumption and self.resumption.leaving))
