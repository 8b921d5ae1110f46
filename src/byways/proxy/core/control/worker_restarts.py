"""Restarts workers that run a program that cannot be stopped. See `protocol/sessions.py`.

1. The worker's gangs, the sets of hosts that run programs with it, finish their runs and end.
   No new gangs form there.
2. The worker's peers withhold their transfers, and the proxy buffers its messages for the worker.
3. The worker restarts with its arrays, or reports that it is still busy and is asked again.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from byways.protocol import reports, sessions
from byways.protocol.messages import Message, Payload, encode
from byways.proxy.core.cluster.fleet import Fleet, HostSlot, Wire
from byways.proxy.core.cluster.outbox import Outbox
from byways.proxy.core.session.session import Session

logger = logging.getLogger(__name__)

_HOLD_ALL_SECONDS = 2.0
"""For this long after a restart is requested, no client may start new runs on the worker.

After that, this holds only for the clients whose earlier runs have not ended, until they have.
"""
_TRY_SECONDS = 120.0
_REST_SECONDS = 120.0


@dataclass(slots=True)
class _BufferingWire:
    """Stands in for a restarting worker's wire, and buffers all that is sent to the worker."""

    wire: Wire
    instructions: list[bytes] = field(default_factory=list)
    loads: list[tuple[Message, Payload]] = field(default_factory=list)
    congested: bool = True

    def instruct(self, encoded: Sequence[bytes]) -> None:
        self.instructions += encoded

    def carry(self, message: Message, payload: Payload = b"") -> None:
        self.loads.append((message, payload))


@dataclass(slots=True)
class _Restart:
    rest: float = 0.0
    """The seconds until the restart is tried again."""
    age: float = 0.0
    slow: set[int] = field(default_factory=set)
    """The numbers of the sessions whose runs had not left the worker after `_HOLD_ALL_SECONDS`.

    They may start no new runs there, or else they might never all be idle at the same time.
    """
    buffered: _BufferingWire | None = None
    asked: bool = False
    """Whether the worker has been asked to restart since the last tick."""


class WorkerRestarts:
    """The pending restarts of workers. Each waits until all clients' runs have left its worker."""

    def __init__(
        self, fleet: Fleet, outbox: Outbox, sessions: dict[int, Session], wake: Callable[[], None]
    ) -> None:
        self._fleet, self._outbox, self._sessions, self._wake = fleet, outbox, sessions, wake
        self.pending: dict[HostSlot, _Restart] = {}

    def begin(self, host_slot: HostSlot) -> None:
        self.pending.setdefault(host_slot, _Restart())
        self._wake()

    def tick(self, elapsed: float) -> None:
        for host_slot, restart in self.pending.items():
            restart.asked = False
            if restart.rest > 0:
                restart.rest -= elapsed
            elif restart.buffered is None:
                restart.age += elapsed
                if restart.age > _TRY_SECONDS:
                    self._postpone(host_slot, "other work does not end")
            self._wake()

    def advance(self) -> None:
        """Move each pending restart forward. Call this after the outbox has been flushed."""
        for host_slot, restart in list(self.pending.items()):
            if host_slot.lost:
                del self.pending[host_slot]
                self._forbid_gangs(host_slot, ())
            elif restart.rest <= 0 and restart.buffered is None:
                self._drain_and_ask(host_slot, restart)

    def refused(self, host_slot: HostSlot, report: reports.Restarting) -> None:
        """Handle a worker's refusal to restart: send it what was buffered, and try again later."""
        buffered = self.pending[host_slot].buffered
        assert buffered is not None
        self._stop_buffering(host_slot, buffered.wire)
        if report.problem:
            self._postpone(host_slot, report.problem)

    def restarted(self, host_slot: HostSlot, wire: Wire) -> None:
        self._stop_buffering(host_slot, wire)
        del self.pending[host_slot]
        for peer in list(host_slot.peers):
            self._outbox.introduce(host_slot, peer)
        self._forbid_gangs(host_slot, ())

    def _drain_and_ask(self, host_slot: HostSlot, restart: _Restart) -> None:
        users = self._sessions.values()
        if user := next((each for each in users if each.scheduler.has_state), None):
            return self._postpone(
                host_slot, f"{user.name} has colocated Python or a trace there", 5.0
            )
        busy = {each.number for each in users if each.scheduler.gangs.any_on(host_slot)}
        if busy and restart.age > _HOLD_ALL_SECONDS:
            restart.slow = restart.slow or busy
        lasting = busy & restart.slow
        self._forbid_gangs(host_slot, restart.slow if lasting else self._sessions)
        reading = any(each.downloads.is_reading(host_slot) for each in users)
        if not (busy or reading or restart.asked or host_slot.wire is None):
            restart.asked = host_slot.away = True
            self._outbox.post(self._senders_to(host_slot), sessions.Withhold(host_slot.number))
            queue, host_slot.queue = host_slot.queue, []
            host_slot.wire.instruct([*queue, encode(sessions.RestartProcess())])
            host_slot.wire = restart.buffered = _BufferingWire(host_slot.wire)
            self._outbox.flush()

    def _forbid_gangs(
        self, host_slot: HostSlot, numbers: set[int] | dict[int, Session] | tuple[()]
    ) -> None:
        changed = [
            session.scheduler.gangs.forbid(host_slot, number in numbers)
            for number, session in self._sessions.items()
        ]
        if any(changed):
            self._outbox.flush()
            for session in list(self._sessions.values()):
                session.guard(session.resume)
            self._outbox.flush()

    def _postpone(self, host_slot: HostSlot, why: str, seconds: float = _REST_SECONDS) -> None:
        logger.warning("%s cannot start afresh for now: %s", host_slot.name, why)
        self.pending[host_slot] = _Restart(seconds)
        self._forbid_gangs(host_slot, ())

    def _senders_to(self, host_slot: HostSlot) -> list[HostSlot]:
        return [other for other in self._fleet.host_slots if host_slot in other.peers]

    def _stop_buffering(self, host_slot: HostSlot, wire: Wire) -> None:
        buffered, self.pending[host_slot].buffered = self.pending[host_slot].buffered, None
        assert buffered is not None
        host_slot.wire, host_slot.away = wire, False
        wire.instruct(buffered.instructions)
        for load in buffered.loads:
            wire.carry(*load)
        for sender in self._senders_to(host_slot):
            self._outbox.introduce(sender, host_slot)
        self._wake()
