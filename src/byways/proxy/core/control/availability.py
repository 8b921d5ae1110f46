"""Handles slices that get workers, lose them or are removed, and what that means for clients."""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol

from byways.base.errors import Code, Failure
from byways.base.topology import SliceShape, plural
from byways.protocol import instructions as ins
from byways.protocol.hardware import Hardware
from byways.protocol.membership import Lease
from byways.proxy.core.cluster.fleet import Fleet, ForwarderLink, State, Wire
from byways.proxy.core.cluster.memory_accounting import MemoryAccounting
from byways.proxy.core.cluster.outbox import Outbox
from byways.proxy.core.cluster.queries import Queries
from byways.proxy.core.control.policy import Policy
from byways.proxy.core.control.recovery_coordinator import RecoveryCoordinator
from byways.proxy.core.monitoring.time_accounting import TimeAccounting
from byways.proxy.core.recovery.outages import Outages
from byways.proxy.core.services.builds import Builds
from byways.proxy.core.session.session import Session

logger = logging.getLogger(__name__)

_REMEDY = "Go on without it, or wait until `byways status` shows it ready, and restore a checkpoint"


class Owner(Protocol):
    """The parts of the proxy that are affected when a slice is placed or lost."""

    policy: Policy
    fleet: Fleet
    outbox: Outbox
    sessions: dict[int, Session]
    outages: Outages | None
    recovery_coordinator: RecoveryCoordinator | None
    memory_accounting: MemoryAccounting
    time_accounting: TimeAccounting
    queries: Queries
    builds: Builds
    wake: Callable[[], None]

    def learn(self, hardware: Hardware) -> None: ...

    def update_shares(self) -> None: ...


class Availability:
    """Puts slices into use, and decides whether clients wait or fail when a slice is missing."""

    def __init__(self, owner: Owner) -> None:
        self._owner, self._policy = owner, owner.policy
        self._fleet, self._outbox, self._sessions = owner.fleet, owner.outbox, owner.sessions
        self._outages, self._recovery_coordinator = owner.outages, owner.recovery_coordinator
        self.min_slices = owner.policy.min_slices
        """Once this many slices have workers, ops that need the others fail instead of waiting.

        It starts as `Policy.min_slices`, and each resize adjusts it.
        """
        self.failure: str | None = None
        """Why a batch run cannot go on, or None while it can."""

    def reset_for_next_client(self) -> None:
        """Drop what the last client left queued, and restart the waits for lost slices.

        Call this only while no client is admitted. If more slices are missing than
        `--elastic-slices` allows, the next client's ops wait for them instead of failing, except in
        a batch run.
        """
        fleet = self._fleet
        if not self._sessions:
            fleet.clear_unplaced()
        for outage in self._outages.awaited.values() if self._outages else ():
            outage.seconds = 0.0
        if self._missing() > self._policy.elastic_slices and not self._policy.batch:
            for index in range(fleet.wanted):
                fleet.reopen(index)

    def _missing(self) -> int:
        return self._fleet.wanted - self._fleet.count(State.READY)

    def why_not_ready(self) -> str | None:
        """Why the proxy is not ready, or None if enough slices are ready and none is awaited."""
        if self.failure is not None:
            return "the run has failed"
        if self._fleet.count(State.WAITING) or self._missing() > self._policy.elastic_slices:
            return f"{self._fleet.count(State.READY)} of {self._fleet.wanted} slices are ready"
        return None

    def give_up_overdue(self, outages: Outages, elapsed: float) -> None:
        for index, outage in outages.overdue(elapsed).items():
            waited = f"--repair-timeout ({outages.policy.timeout:g} s)"
            self.give_up(index, f"{outage.reason}, and nothing replaced it within {waited}")

    def uses(self, index: int) -> bool:
        """Whether any client may still need this slice."""
        return any(session.uses(index) for session in self._sessions.values())

    def unplace(self, index: int) -> None:
        """Note that an unused slice's workers went to another proxy.

        The slice then counts as one that has never had workers.
        """
        logger.info("Transition slice %d: placed -> unplaced, for another proxy", index)
        self.fail_slice(index, Failure.of(Code.CANCELLED, f"slice {index} went to another proxy"))
        self._fleet.reopen(index)
        self._stop_waiting_if_enough()

    def resize(self, shapes: Sequence[SliceShape]) -> None:
        """Change the job's slices to one for each of `shapes`, by adding or removing at the end.

        An index that has existed before must keep its shape. The caller must already have given up
        the workers of the slices that are removed.
        """
        fleet, before = self._fleet, self._fleet.wanted
        if added := shapes[len(fleet.slices) :]:
            fleet.topology.extend(added)
            for part in (fleet, self._owner.memory_accounting, self._owner.time_accounting):
                part.extend()
        fleet.wanted = len(shapes)
        self.min_slices = max(self.min_slices + fleet.wanted - before, 1)
        for index in range(before, fleet.wanted):
            fleet.reopen(index)
        for index in range(fleet.wanted, before):
            self.fail_slice(index, self._loss(index, "it was removed by `byways job resize`"))

    def place(
        self, lease: Lease, wires: Sequence[Wire], forwarders: Sequence[ForwarderLink] = ()
    ) -> None:
        """Put the slice of `lease` into use, and send its workers what was queued for them.

        `wires` connect to each worker, and `forwarders` to those that pass instructions on.
        """
        fleet, senders = self._fleet, self._fleet.slices[lease.virtual].senders
        fleet.place(lease, wires, forwarders)
        for sender, receiver in senders:
            if not sender.lost:
                self._outbox.introduce(sender, receiver)
        self._outbox.resume(lease.virtual)
        if self._recovery_coordinator is not None:
            self._recovery_coordinator.place()
        self._owner.learn(lease.workers[0].hardware)
        logger.info(
            "Transition slice %d: unplaced -> placed (on physical slice %d)",
            lease.virtual,
            lease.physical,
        )
        for device in fleet.topology.devices_of_slice[lease.virtual]:
            limits = self._policy.device_memory, lease.workers[device.host_in_slice].device_memory
            limit = self._owner.memory_accounting.limits[device.id] = min(
                filter(None, limits), default=None
            )
            self._owner.memory_accounting.enabled |= limit is not None
        self._stop_waiting_if_enough()

    def _stop_waiting_if_enough(self) -> None:
        if self._fleet.count(State.READY) >= self.min_slices:
            for index, slice_ in enumerate(self._fleet.slices):
                if slice_.state is State.WAITING and slice_.outage is None:
                    reason = "it has no workers yet, and the job began without it"
                    self.fail_slice(index, self._loss(index, reason))

    def lose(self, index: int, reason: str) -> None:
        logger.warning("Transition slice %d: placed -> unplaced, lost because %s", index, reason)
        if self._recovery_coordinator is None:
            return self.give_up(index, reason)
        error = self._loss(index, f"it was lost because {reason}, with work that cannot be redone")
        preempted = self._fleet.slices[index].leaving is not None
        self._drop_workers(index, error)
        self._recovery_coordinator.lose(index, reason, preempted)
        # Reset the shares, since runs from before the loss will never report their times.
        self._owner.update_shares()
        self._fail_queries(error)

    def give_up(self, index: int, reason: str) -> None:
        """Treat a slice as lost for good, which fails its arrays and the ops that need it.

        A batch run fails too, if more slices are now missing than `--elastic-slices` allows.
        """
        started = self._recovery_coordinator is not None or not self._fleet.count(State.WAITING)
        self.fail_slice(
            index, self._loss(index, f"it was lost because {reason}. Its arrays are gone")
        )
        missing, allowed = self._missing(), self._policy.elastic_slices
        if missing <= allowed or not started:
            return
        text = (
            f"{plural(missing, 'slice')} of {self._fleet.wanted} missing, and "
            f"--elastic-slices is {allowed}"
        )
        remedy = (
            "To survive losses, use --repair, or raise it and make the program elastic"
            if self._outages is None
            else "To survive losses, give it --spare-slices, or more --max-slice-restarts"
        )
        if self._policy.batch:
            self.failure = self.failure or (
                f"the run cannot go on: slice {index} was lost because {reason}. That leaves "
                f"{text}. {remedy}"
            )
        else:
            logger.warning("%s: waiting for them to return", text)

    def _loss(self, index: int, reason: str) -> Failure:
        devices = [device.id for device in self._fleet.topology.devices_of_slice[index]]
        return Failure.data_loss(
            f"slice {index} (devices {devices[0]}-{devices[-1]}) is unplaced: {reason}. {_REMEDY}"
        )

    def fail_slice(self, index: int, error: Failure) -> None:
        """Mark a slice as lost, and fail its arrays and all ops that need it with `error`."""
        awaited = self._fleet.slices[index].outage is not None
        self._drop_workers(index, error)
        if self._outages is not None:
            self._outages.update()
        for session in list(self._sessions.values()):
            session.guard(session.lose, index, error, awaited)
        self._fail_queries(error)

    def _drop_workers(self, index: int, error: Failure) -> None:
        fleet = self._fleet
        host_slots, lease = (
            [host_slot.number for host_slot in fleet.host_slots_in(index)],
            fleet.slices[index].lease,
        )
        fleet.lose(index, error)
        self._outbox.post(fleet.in_use(), ins.Lost(host_slots, lease.id if lease else None, error))

    def _fail_queries(self, error: Failure) -> None:
        self._owner.queries.fail_lost(error)
        self._owner.builds.forget_lost()
        self._owner.wake()
