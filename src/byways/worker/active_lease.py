"""All that a worker holds and does during a lease, which is one assignment of it to a proxy."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from byways.base.children import Process
from byways.base.errors import Code, Failure
from byways.base.threads import Threads
from byways.platforms import Platform
from byways.protocol import fanout, reports
from byways.protocol import instructions as ins
from byways.protocol.messages import Buffer, Message
from byways.protocol.sessions import RestartProcess, Withhold
from byways.protocol.to_worker import decode_to_worker
from byways.transport.blocking_stream import DialedLink, StreamLink
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block
from byways.worker.fanout.forwarder import lists_in
from byways.worker.fanout.links import ForwarderLinks, acknowledge_if_due
from byways.worker.host import Host
from byways.worker.receiver import Receiver
from byways.worker.reports.available import available_memory
from byways.worker.reports.survey import survey
from byways.worker.services.condition import watch_condition
from byways.worker.session import Session
from byways.worker.transfer.reach import try_peers
from byways.worker.transfer.sender import Sender

logger = logging.getLogger(__name__)

_CLOSED = Failure.of(Code.CANCELLED, "the client has left")
_RUNAWAY_SECONDS = 3.0
_STRANDED_TIMEOUTS = 3
_DEVICE_CHECK_SECONDS = 0.5
_THAW = (
    "import os, sys, time; time.sleep(float(sys.argv[2])); "
    "os.getppid() == int(sys.argv[1]) and os.kill(os.getppid(), int(sys.argv[3]))"
)


class ActiveLease:
    """A worker's state while it is leased to one proxy: its client sessions and its connections.

    `dispatch` is the loop that follows the proxy's instructions.
    """

    def __init__(
        self,
        link: StreamLink,
        attach: ins.Attach,
        platform: Platform,
        ip: str,
        secret: bytes,
        sidecar_python: str = sys.executable,
        port: int = 0,
        pack: Callable[[dict[int, dict[int, Block]]], None] = lambda _: None,
    ) -> None:
        """Prepare to serve the lease that `attach` describes, over the proxy's `link`.

        `pack` is called before the worker restarts, to save this host's shards of every array. It
        gets them by session number and then by array id.
        """
        self._pack, self.has_runaway = pack, False
        self.lease = attach.lease
        self._link, self._secret = link, secret
        name, number, timeout = attach.name, attach.host, attach.timeout
        self._host = Host(platform, name, number, ip, timeout, self._report, sidecar_python, port)
        self._sessions: dict[int, Session] = {}
        self._closed_sessions: set[int] = set()
        self._senders: dict[int, Sender] = {}
        self._bulk_links: dict[StreamLink, ins.Carry] = {}
        self._forwarder_links: list[StreamLink] = []
        self._to_forwarder: StreamLink | None = None
        self._forwarding: ForwarderLinks | None = None
        self._dispatching = threading.Lock()
        """Held while following instructions, which come both directly and via another worker."""
        self._lost_leases: set[str | None] = set()
        self._threads = Threads(self._fail)
        self._lock = threading.Lock()
        self.ended, self._dismissed = threading.Event(), threading.Event()
        self.grace = attach.grace
        self._has_peers = sum(hosts for hosts, _ in attach.devices) > 1
        self._handlers: dict[type, Callable[[Any], None]] = {
            ins.Ping: self._ping,
            ins.Peers: self._peers,
            ins.Lost: self._lost,
            ins.Measure: self._measure,
            ins.Reach: self._reach,
            ins.Sabotage: self._sabotage,
            ins.Dismiss: lambda _: self._dismissed.set(),
            Withhold: lambda instruction: self._sender_to(instruction.host_slot).withhold(),
            RestartProcess: self._restart,
            ins.CloseSession: lambda instruction: self._close_session(instruction.session),
        }

    def end(self) -> None:
        """Stop serving the lease. Any thread may call this."""
        self._link.interrupt()

    def hand_over(self) -> bool:
        """Report a preemption, and wait for the proxy to copy this worker's arrays elsewhere.

        Returns False if the grace period ends first.
        """
        self._host.leaving.set()
        self._report(reports.Notice())
        return self._dismissed.wait(self.grace)

    def _fail(self, error: Exception) -> None:
        """Stop serving the proxy after a thread fails, since its work would never finish."""
        logger.error("%s gives its lease up: a thread has failed", self._host.name, exc_info=error)
        self.end()

    def dispatch(self) -> None:
        """Follow the proxy's instructions until its link ends."""
        try:
            self._report(reports.Attached())
            if self._has_peers and self._host.meter.enabled:
                self._threads.start("condition", watch_condition, self._host.meter, self.ended)
            if self._host.platform.own_memory:
                self._threads.start("devices", self._watch_devices)
            while True:
                instructions = self._link.receive(decode_to_worker)
                with self._dispatching:
                    self._follow(instructions)
        finally:
            with self._lock:
                self.ended.set()
                self._dismissed.set()
                links = [*self._bulk_links, *self._forwarder_links]
            for link in (self._link, *links):
                link.interrupt()
            if self._forwarding is not None:
                self._forwarding.end()
            with self._dispatching:
                for peer in self._senders.values():
                    peer.close()
                for number in list(self._sessions):
                    self._close_session(number)

    def _follow(self, instructions: list[Any]) -> None:
        for instruction in instructions:
            if not isinstance(instruction, ins.Scoped):
                self._handlers[type(instruction)](instruction)
            elif session := self._sessions.get(instruction.session) or self._open(
                instruction.session
            ):
                try:
                    session.handlers[type(instruction)](instruction)
                except Exception as error:
                    context = f"{self._host.name} could not follow {type(instruction).__name__}"
                    logger.exception(context)
                    self._report(
                        reports.Crashed(instruction.session, Failure.from_exception(error, context))
                    )
                    self._close_session(instruction.session)

    def serve(
        self, link: StreamLink, opening: ins.Carry | fanout.Forwarder | fanout.Follow
    ) -> None:
        """Serve a further incoming connection on the caller's thread, until it ends.

        `opening` says what it carries: array data, instructions for this worker to forward, or
        instructions that another worker forwards to this one.
        """
        if isinstance(opening, ins.Carry):
            return self._serve_bulk(link, opening)
        with self._lock:
            if self.ended.is_set():
                return
            self._forwarder_links.append(link)
            if isinstance(opening, fanout.Forwarder) and self._forwarding is None:
                self._forwarding = ForwarderLinks(opening, self._secret, self._host.timeout)
                self._threads.start("forwarder", self._forwarding.run)
        if isinstance(opening, fanout.Forwarder):
            assert self._forwarding is not None
            return self._forwarding.serve(link, opening.bulk)
        self._to_forwarder = link
        while True:
            (passed,) = link.receive(fanout.decode_to_member)
            self._follow_forwarder(passed, link.read(link.payload_size))
            acknowledge_if_due(link)

    def _follow_forwarder(self, passed: fanout.Pass, payload: Buffer) -> None:
        with self._dispatching:
            for encoded in lists_in(passed, payload) if not self.ended.is_set() else ():
                self._follow(decode_to_worker(encoded))

    def _serve_bulk(self, link: StreamLink, carry: ins.Carry) -> None:
        sender = carry.sender
        with self._lock:
            if self.ended.is_set() or sender in self._lost_leases:
                return
            # A link that its sender gave up in a partition would hold a shard's memory for ever.
            replaced = [
                old for old, its in self._bulk_links.items() if carry.origin and its == carry
            ]
            self._bulk_links[link] = carry
        for old in replaced:
            old.interrupt()
        if not sender:
            self._host.callbacks.connect(link)
            self._host.builds.connect(link)
        try:
            Receiver(link, self._host, self._sessions, self._open).serve(from_proxy=not sender)
        finally:
            with self._lock:
                del self._bulk_links[link]

    def _watch_devices(self) -> None:
        """Poll for a fatal device error, after which XLA may never report that runs have ended."""
        while not (self.ended.wait(_DEVICE_CHECK_SECONDS) or self._resign_if_devices_failed()):
            pass

    def _resign_if_devices_failed(self) -> bool:
        if reason := self._host.platform.fatal_error():
            sessions = list(self._sessions.values())
            if names := sorted({name for each in sessions for name in each.running_programs()}):
                reason = f"while it ran {' and '.join(names)}, {reason}"
            self._report(reports.Resign(reason))
        return reason is not None

    def _report(self, *messages: Message) -> None:
        # Report a dead device as a lost slice, which can be repaired, and not as a program's error.
        failed = self._host.platform.own_memory and getattr(messages[0], "error", None)
        if failed and self._resign_if_devices_failed():
            return
        with contextlib.suppress(OSError):  # The dispatch thread notices, and ends the lease.
            if self._to_forwarder is not None and type(messages[0]) is reports.Done:
                self._to_forwarder.send(*messages)
            else:
                self._link.send(*messages)

    def _report_with_timings(self, message: Message) -> None:
        """Send `message` to the proxy, along with any timings that the meter has collected.

        Timings are never sent alone, so that they cause no extra wake-up of the proxy.
        """
        if timings := self._host.meter.take():
            self._report(timings, message)
        else:
            self._report(message)

    def _open(self, number: int) -> Session | None:
        """Get or create a session, or None if it has closed.

        A peer's bytes may come before the session's first instruction, or after its last.
        """
        with self._lock:
            if self.ended.is_set() or number in self._closed_sessions:
                return None
            if number not in self._sessions:
                self._sessions[number] = Session(
                    number, self._host, self._sender_to, self._sessions
                )
            return self._sessions[number]

    def _close_session(self, number: int) -> None:
        with self._lock:
            self._closed_sessions.add(number)
            session = self._sessions.pop(number, None)
        if session is not None:
            session.close(_CLOSED)
            for peer in self._senders.values():
                peer.forget(number)

    def _sender_to(self, host_slot: int) -> Sender:
        if host_slot not in self._senders:
            self._senders[host_slot] = Sender(
                host_slot,
                lambda address: DialedLink(address, self._secret, self._host.timeout),
                self.lease,
                self._report,
                self._host.name,
                self._host.meter,
                self._threads,
            )
        return self._senders[host_slot]

    def _ping(self, _: ins.Ping) -> None:
        # Only repair gives a grace period, and only repair needs to know the available memory.
        if self.grace:
            shards.pool.age(available := available_memory())
            self._report_with_timings(reports.Pong(available + shards.pool.idle_bytes))
        else:
            shards.pool.age()
            self._report_with_timings(reports.Pong())
        self._host.platform.collect()
        for session in list(self._sessions.values()):
            session.inspect()
        if abandoned := self._host.abandoned:
            abandoned[:] = [each for each in abandoned if not each[0].closed.done]
            for formation, since in abandoned:
                late = time.monotonic() - since > _RUNAWAY_SECONDS
                if late and formation.last_program and not self.has_runaway:
                    self.has_runaway = True
                    self._report(reports.Runaway(formation.last_program))
        for each in self._host.stranded.copy():
            formation, since = each
            if formation.closed.done:
                self._host.stranded.remove(each)
            elif time.monotonic() - since > _STRANDED_TIMEOUTS * self._host.timeout:
                self._host.stranded.remove(each)
                self._host.stranded.append((formation, time.monotonic()))
                if formation.last_program:
                    self._report(reports.Runaway(formation.last_program, stranded=True))

    def _restart(self, _: RestartProcess) -> None:
        sessions, senders = self._sessions.copy(), self._senders.values()
        # Check twice, since work may move from a part not yet checked to one already checked.
        if not all(
            all(session.at_rest for session in sessions.values()) and all(s.idle for s in senders)
            for _ in range(2)
        ):
            return self._report(reports.Restarting(False))
        try:
            self._pack({number: session.blocks for number, session in sessions.items()})
        except (OSError, MemoryError) as error:
            return self._report(
                reports.Restarting(False, f"it cannot write its arrays to TMPDIR ({error})")
            )
        self._report(reports.Restarting(True))

    def restore_blocks(self, sessions: dict[int, dict[int, Block]]) -> None:
        """Take over the arrays that were saved before a restart, by session number and array id."""
        for number, blocks in sessions.items():
            if session := self._open(number):
                session.blocks.update(blocks)

    def _peers(self, instruction: ins.Peers) -> None:
        for host_slot, address, lease in instruction.host_slots:
            self._sender_to(host_slot).locate(address, lease)

    def _lost(self, instruction: ins.Lost) -> None:
        host_slots = set(instruction.host_slots)
        for host_slot in host_slots & self._senders.keys():
            self._senders.pop(host_slot).close()
        with self._lock:
            self._lost_leases.add(instruction.lease)
            links = [
                link for link, its in self._bulk_links.items() if its.sender == instruction.lease
            ]
        for link in links:
            link.interrupt()
        for session in list(self._sessions.values()):
            session.lose(host_slots, instruction.error)

    def _measure(self, instruction: ins.Measure) -> None:
        by_number = self._sessions.copy()
        sessions, found = by_number.values(), survey(instruction, by_number)
        self._report_with_timings(
            reports.Usage(
                instruction.query,
                found.totals.size,
                sum(len(session.blocks) for session in sessions),
                sum(not lane.over for session in sessions for lane in session.lanes.values()),
                found,
            )
        )

    def _reach(self, instruction: ins.Reach) -> None:
        try:
            self._threads.start(
                "reach", try_peers, instruction, self.lease, self._secret, self._report
            )
        except RuntimeError as error:
            self._report(reports.Reached(instruction.query, [str(error)] * len(instruction.peers)))

    def _sabotage(self, instruction: ins.Sabotage) -> None:
        logger.warning("%s on request", "freezing" if instruction.freeze else "dying")
        thawer = None
        if instruction.freeze and instruction.thaw_after is not None:
            arguments = map(str, (os.getpid(), instruction.thaw_after, int(signal.SIGCONT)))
            thawer = Process([sys.executable, "-ISc", _THAW, *arguments])
        signal.raise_signal(signal.SIGSTOP if instruction.freeze else signal.SIGKILL)
        if thawer is not None:
            thawer.end()
