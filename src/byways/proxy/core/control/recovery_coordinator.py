"""Has all clients recover from a lost slice, or save their arrays before slices go away.

This applies under `--repair`. Slices go away when they are preempted or the job is suspended.
"""

import logging
from collections.abc import Callable

from byways.base.errors import Code, refusal
from byways.protocol import instructions as ins
from byways.proxy.core.cluster.fleet import Fleet, HostSlot, Outage
from byways.proxy.core.cluster.outbox import Outbox
from byways.proxy.core.ops.ops import Adopt
from byways.proxy.core.recovery.outages import Outages, Suspension
from byways.proxy.core.session.session import Session

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 15.0
"""How long to let running work finish before a preemption or a suspension of the job.

Work that is still unfinished then is run again later.
"""


class RecoveryCoordinator:
    """Has every session repair a lost slice, or save its arrays before slices go away."""

    def __init__(
        self, outages: Outages, fleet: Fleet, outbox: Outbox, sessions: dict[int, Session]
    ) -> None:
        self._outages, self._fleet, self._outbox = outages, fleet, outbox
        self._sessions, self._paused_for = sessions, 0.0
        outages.can_adopt = self._can_adopt

    def _can_adopt(self, op: Adopt) -> bool:
        giver = self._sessions.get(op.owner)
        if giver is None or giver.repairer is None:
            return True
        if giver.resumer is not None and not giver.resumer.has_made(op.sources):
            return False
        unsettled = giver.repairer.protector.is_uncommitted(op.sources)
        return not unsettled and giver.log.absent.isdisjoint(op.sources)

    def tick(self, elapsed: float) -> None:
        self._paused_for = self._paused_for + elapsed if self._outages.paused else 0.0

    def lose(self, index: int, reason: str, preempted: bool) -> None:
        """Have every session begin to repair a lost slice.

        Call this after `Fleet.lose`, and before the lost workers' queries are failed.
        """
        outages = self._outages
        by_fault, timed = (
            not (preempted or outages.suspended),
            outages.suspension is not Suspension.SAVED,
        )
        self._fleet.reopen(index)
        self._fleet.slices[index].outage = Outage(reason, timed=timed)
        outages.update()
        self._for_each(lambda session: session.repair(index, by_fault))
        # Do not write missing copies to the scratch location yet: a replacement slice will probably
        # come before they are done.
        if outages.paused or not outages.needs_scratch:
            self._add_missing_copies()

    def place(self) -> None:
        self._outages.placements += 1
        self._update_and_copy()
        for session in self._sessions.values():
            if session.repairer is not None:
                session.repairer.reconsider()

    def hear_notice(self, host_slot: HostSlot) -> None:
        slice_ = self._fleet.slices[host_slot.slice]
        first, slice_.leaving = not slice_.leaving, [*(slice_.leaving or ()), host_slot]
        if first:
            logger.info(
                "slice %d has a preemption notice, and hands its arrays over", host_slot.slice
            )
            self._update_and_copy()

    def suspend(self) -> None:
        outages = self._outages
        if outages.policy.scratch is None:
            text = "a suspended job is saved in --scratch or --resume, and this cluster has neither"
            raise refusal(text, Code.FAILED_PRECONDITION)
        for session in self._sessions.values():
            if session.scheduler.has_state:
                raise refusal(
                    f"client {session.name} has colocated Python or a trace on the workers, which "
                    "cannot be saved. End those first",
                    Code.FAILED_PRECONDITION,
                )
        if not outages.suspended:
            outages.suspension, outages.refusal = Suspension.SAVING, None
            self._update_and_copy()

    def resume(self) -> None:
        self._outages.suspension = Suspension.NONE
        self._outages.update()

    def advance(self) -> None:
        """Have every session save its arrays, for a preemption or a suspension.

        Call this repeatedly while ops are paused. Once all arrays are saved, it lets the preempted
        workers exit, and completes the suspension.
        """
        outages, troubles = self._outages, list[str]()
        busy, patient = [], self._paused_for < PATIENCE_SECONDS

        def hand_over(session: Session) -> None:
            assert session.repairer is not None
            protector = session.repairer.protector
            # A detached client's work may wait for its uploads or callbacks for an hour.
            waits, resumer = patient and session.detached is None, session.resumer
            is_saved = resumer is None or resumer.saver.save_now(waits)
            if not (protector.hand_over(waits) and is_saved):
                busy.append(session)
            elif trouble := protector.snapshotter.trouble:
                troubles.append(f"arrays of client {session.name} are not saved: {trouble}")

        self._for_each(hand_over)
        if busy:
            return
        for host_slots in outages.leaving:
            self._outbox.post_directly(host_slots, ins.Dismiss())
            host_slots.clear()
        if outages.suspension is Suspension.SAVING and troubles:
            outages.refusal = troubles[0]
            self.resume()
        elif outages.suspension is Suspension.SAVING:
            logger.info("suspended: every array is in the scratch location")
            outages.suspension = Suspension.SAVED

    def _update_and_copy(self) -> None:
        self._outages.update()
        self._add_missing_copies()

    def _add_missing_copies(self) -> None:
        for session in list(self._sessions.values()):
            if session.repairer is not None:
                session.guard(session.repairer.protector.snapshotter.add_missing_copies)

    def _for_each(self, step: Callable[[Session], object]) -> None:
        for session in list(self._sessions.values()):
            session.guard(step, session)
