"""Tracks the lost slices that await a replacement, and those that are about to be preempted."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from byways.base.errors import Failure
from byways.proxy.core.cluster.fleet import Fleet, HostSlot, Outage, State
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.ops import Adopt
from byways.proxy.core.recovery.budget import Budget

SWEEP_AFTER_SECONDS = (1.0, 30.0, 600.0)


@dataclass(frozen=True)
class RepairPolicy:
    """The settings of repair, and the functions that read and erase snapshots in storage."""

    timeout: float
    """How long to wait for a lost slice's replacement."""
    max_replay: float
    grace: float
    """How long a preempted worker may wait for its arrays to be copied elsewhere."""
    scratch: str | None = None
    """The directory or URL for snapshots' files, if any. With `--resume`, it is that location."""
    erase: Callable[[str, set[str] | None], None] = lambda *_: None
    """Removes the files with the given name prefixes from a scratch folder, in the background.

    Given None instead of prefixes, it removes the whole folder.
    """
    memory: int | None = None
    """The most bytes that safe copies may take on a host, or None for no fixed limit."""
    patient: bool = True
    """Whether clients wait for a lost slice even if no replacement is known to be coming."""
    restarts: bool = False
    """Whether a launcher starts lost slices again."""
    joined: bool = False
    """Whether all slices share one TPU runtime, and so are lost together."""
    read: Callable[[str, list[str], Callable[[bytes | Failure], None]], None] | None = None
    """Reads saved shards in the proxy itself, in the background, for when no worker is left.

    It takes a folder, the shards' file name prefixes, and a callback for their joined bytes.
    """
    owner: str = ""
    """The start of the names of this proxy's scratch folders."""


@dataclass(slots=True)
class Outcome:
    """How one session's repair has ended."""

    calls: int = 0
    """The number of program calls that the repair replayed."""
    failure: Failure | None = None
    """The first error that the loss gave the session. If there is one, the repair has failed."""
    lost: dict[int, Array] = field(default_factory=dict)
    """The session's arrays that the repair could not make again, by handle."""

    def fail(self, failure: Failure, lost: dict[int, Array]) -> None:
        self.failure = self.failure or failure
        self.lost |= lost


class Suspension(enum.StrEnum):
    """How far a job is in being suspended, which saves all its arrays in the scratch location."""

    NONE = "running"
    SAVING = "suspending"
    SAVED = "suspended"


class Outages:
    """The state of repair that all clients share: missing slices, preemptions and suspension."""

    def __init__(self, fleet: Fleet, policy: RepairPolicy) -> None:
        self._fleet, self.policy = fleet, policy
        self.on_repair: Callable[[int, int, Outcome], None] = lambda *_: None
        """Called when a session's repair ends, with the session's number, the index of the lost
        slice, and the outcome."""
        self.can_adopt: Callable[[Adopt], bool] = lambda _: True
        """Tells whether the arrays that an `Adopt` op takes from another session are readable."""
        self.budget = Budget(fleet, policy.memory)
        self.suspension = Suspension.NONE
        self.refusal: str | None = None
        """Why the last suspension failed."""
        self.paused = False
        """Whether clients' new work must wait, as the job is suspended or a slice is preempted."""
        self.target_slices: list[int] = []
        """The slices that can take safe copies."""
        self.placements = 0
        self._sweeps: list[tuple[float, str]] = []

    @property
    def awaited(self) -> dict[int, Outage]:
        return {n: each.outage for n, each in enumerate(self._fleet.slices) if each.outage}

    @property
    def leaving(self) -> list[list[HostSlot]]:
        return [each.leaving for each in self._fleet.slices if each.leaving is not None]

    @property
    def needs_scratch(self) -> bool:
        """Whether arrays must be copied to files in storage, because no other slice will do.

        That is so with fewer than two usable slices, or if all slices are lost together. After a
        preemption notice, one slice that stays is enough. With no storage configured, it is False.
        """
        if self.policy.scratch is None:
            return False
        if self.policy.joined:
            return True
        enough = 1 if self.leaving else 2
        return len(self.target_slices) < enough

    @property
    def suspended(self) -> bool:
        return self.suspension is not Suspension.NONE

    def update(self) -> None:
        """Work out again which slices can take safe copies, and whether new ops are paused.

        Call this after any change of a slice's state, or of the suspension.
        """
        slices = enumerate(self._fleet.slices)
        staying = [n for n, each in slices if each.state is State.READY and each.leaving is None]
        self.target_slices = [] if self.suspended else staying
        self.paused = self.suspended or bool(self.leaving)
        self.budget.update()

    def discard(self, folder: str) -> None:
        """Erase a departed client's folder, now and again later, since workers may still write."""
        self.policy.erase(folder, None)
        self._sweeps += [(seconds, folder) for seconds in SWEEP_AFTER_SECONDS]

    def sweep(self, elapsed: float) -> None:
        for folder in {folder for left, folder in self._sweeps if left <= elapsed}:
            self.policy.erase(folder, None)
        self._sweeps = [(left - elapsed, folder) for left, folder in self._sweeps if left > elapsed]

    def overdue(self, elapsed: float) -> dict[int, Outage]:
        """Add `elapsed` to each wait for a lost slice, and return the waits that have timed out.

        Call this only while there are clients.
        """
        for outage in self.awaited.values():
            outage.timed &= self.suspension is not Suspension.SAVED
            outage.seconds += elapsed * (outage.timed and not self.suspended)
        return {n: each for n, each in self.awaited.items() if each.seconds >= self.policy.timeout}
