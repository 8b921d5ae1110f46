"""Takes periodic snapshots of one client's arrays, and drops the ops that they make needless.

After a slice is lost, its arrays are rebuilt from a snapshot by replaying the ops since then.
"""

from collections.abc import Iterable
from typing import Protocol

from byways.protocol import snapshots
from byways.proxy.core.cluster.fleet import State
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch.scheduler import Scheduler
from byways.proxy.core.ops import ops
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import DISCARDED, Op, Run
from byways.proxy.core.recovery.outages import Outages
from byways.proxy.core.recovery.pace import Pace
from byways.proxy.core.recovery.recordings import Recordings
from byways.proxy.core.recovery.sidecars import Sidecars
from byways.proxy.core.recovery.snapshotter import Snapshotter

_FIRST_RETRY_SECONDS = 1.0
_RECENT_OPS = _SHORT_HISTORY = 256
_REUSED_BYTES, _KEEP_SECONDS = 1 << 20, 10.0
_BEHIND = "snapshots fell so far behind the program that the head gave up its history"


class Follower(Protocol):
    """The hooks through which `--resume` learns of a client's snapshots, in order to store them."""

    @property
    def is_saving(self) -> bool:
        """True while `--resume` waits for a snapshot's files to be written."""

    def weigh_snapshot(self) -> None:
        """Called when a snapshot to storage is due, to postpone it if it would cost too much."""

    def note_snapshot(self) -> None:
        """Called when a snapshot has begun, once workers are told to keep every needed array."""

    def kept_arrays(self) -> Iterable[int]:
        """The arrays whose snapshots `--resume` needs, even if no replay does."""


class Protector:
    """Takes one client's snapshots when they are due, and drops what no replay needs any more."""

    def __init__(
        self,
        workers: Workers,
        log: Log,
        scheduler: Scheduler,
        uploads: Uploads,
        recordings: Recordings,
        snapshotter: Snapshotter,
        sidecars: Sidecars,
        outages: Outages,
    ) -> None:
        self._workers, self._log, self._uploads, self._outages = workers, log, uploads, outages
        self.recordings, self.snapshotter, self.sidecars = recordings, snapshotter, sidecars
        self._storage, self._storage.checksums = scheduler.storage, {}
        self.pace = Pace(outages.policy.max_replay)
        self.losses = 0
        """The number of slice losses and interrupted replays that this client has had."""
        self.follower: Follower | None = None
        self.repairing = self.replaying = False
        """Whether a repair is under way, and whether it has a plan with steps yet to be issued."""
        self.uncommitted: dict[int, list[int]] = {}
        """The results of each run that may give other values if repeated, by op number.

        No op may read them until they have safe copies, so that a replay cannot contradict what was
        read.
        """
        self._recorded = self._counted = 0
        self._retry_after = self._retry_in = _FIRST_RETRY_SECONDS
        self._may_lack_copies = False
        self._tried: set[int] = set()
        """The arrays that `hand_over` last tried to take a snapshot of."""

    @property
    def trouble(self) -> str | None:
        """Why some of the client's state would not survive a lost slice, or None if all would."""
        outages, trouble = self._outages, self.snapshotter.trouble or self.sidecars.trouble
        trouble = trouble or self._uploads.problem_with_kept()
        alone = len(outages.target_slices) < 2 and outages.policy.scratch is None
        if trouble is None and alone and self.snapshotter.by_handle and not outages.paused:
            return "there is no second slice, and no --scratch"
        return trouble

    def note(self, op: Op) -> None:
        """Count an issued op towards the next snapshot.

        If replaying the op would be unsafe, a snapshot of its results begins at once.
        """
        self.pace.count(1 + len(op.writes()))
        kind = type(op)
        if kind is Run or kind is ops.ColocatedCall or kind is ops.Adopt or kind is ops.Restore:
            made = {handle: array for handle, array in op.made() if handle != DISCARDED}
            self.snapshotter.pin(made, urgent=True)
            if kind is Run:
                self.uncommitted[op.number] = list(made)
            elif type(op) is ops.ColocatedCall:
                self.sidecars.note(op)
                self.pace.count(0, sum(array.shard_bytes(0) for array in made.values()))

    def is_uncommitted(self, handles: Iterable[int]) -> bool:
        settled = self.snapshotter.has_settled
        for number, results in list(self.uncommitted.items()):
            if all(map(settled, results)) and self._log.absent.isdisjoint(results):
                del self.uncommitted[number]
        reads = set(handles)
        return any(not reads.isdisjoint(results) for results in self.uncommitted.values())

    def tick(self, elapsed: float) -> None:
        pace, snapshotter = self.pace, self.snapshotter
        pace.tick(elapsed)
        pace.count(0, max(0, self.recordings.size - self._recorded))
        self._recorded = self.recordings.size
        if not self.repairing and (crowded := self._outages.budget.crowded()):
            snapshotter.make_room(crowded)
        self._retry(elapsed)
        pace.due |= self._uploads.problem_with_kept() is not None
        self.snapshot_if_due()
        # A trim also frees the copies of deleted arrays, but takes as long as the history is.
        history, busy, self._counted = self._log.history, pace.total != self._counted, pace.total
        if snapshotter.changed or (len(history) < _SHORT_HISTORY if busy else bool(history)):
            self.trim()

    def _retry(self, elapsed: float) -> None:
        """Retry the safe copies of arrays that have too few copies, with ever longer pauses."""
        snapshotter = self.snapshotter
        if not (self._may_lack_copies or snapshotter.trouble):
            self._retry_after = self._retry_in = _FIRST_RETRY_SECONDS
            return
        self._retry_in -= elapsed
        if self._retry_in <= 0 and not snapshotter.copying(urgent_too=False):
            self._retry_in = self._retry_after = min(
                2 * self._retry_after, self._outages.policy.max_replay
            )
            self._may_lack_copies = False
            snapshotter.add_missing_copies()
            self.pace.due |= bool(snapshotter.unprotected)

    def lose(self, index: int | None) -> None:
        self.losses += 1
        self.snapshotter.lose(index)
        self._may_lack_copies, self._tried = True, set()
        # Delay copies to scratch: a replacement slice will probably come before they are done.
        if self._outages.needs_scratch:
            self._retry_in = self._outages.policy.max_replay

    def snapshot_if_due(self) -> None:
        if self.pace.trim_due:
            self._bound_history()
        if self.pace.due:
            busy = self.snapshotter.copying(urgent_too=False)
            if self.follower is not None and self._outages.needs_scratch:
                busy |= self.follower.is_saving  # Or storage would hold three snapshots.
                if not busy:
                    self.follower.weigh_snapshot()
                    busy = not self.pace.due
            if not busy and (self.trouble or not self.pace.postpone(len(self._unpinned()))):
                self.snapshot()

    def snapshot(self) -> None:
        log, snapshotter, workers = self._log, self.snapshotter, self._workers
        handles = self._unpinned()
        known = {h: array for h, (array, _) in snapshotter.unprotected.items() if h in handles}
        arrays = known | log.describe(handles - known.keys())
        recent = (op for op in log.history[-_RECENT_OPS:] if type(op) is Run)
        donors = {h for op in recent if op.program.signature.donated for h in op.results}
        pinned = snapshotter.pin(arrays, donors=donors)
        if not self.repairing:
            self.sidecars.save_objects(workers.fleet.mask_of(State.READY))
        self.pace.restart(max(pinned.values(), default=0), self._outages.needs_scratch)
        for host, size in pinned.items():  # As much again may arrive from another slice.
            if size >= _REUSED_BYTES:
                keep = snapshots.KeepMemory(
                    workers.session, 2 * size, max(3 * self.pace.interval, _KEEP_SECONDS)
                )
                workers.post_later([workers.host_slot(host)], keep)
        snapshotter.changed = True  # Even with nothing new to copy, old copies may now be spare.
        if self.follower is not None:
            self.follower.note_snapshot()

    def _unpinned(self) -> set[int]:
        return self._log.needed_arrays() - self._log.absent - self.snapshotter.by_handle.keys()

    def hand_over(self, patient: bool) -> bool:
        """Copy all arrays off the slices that are about to stop, so that none has to be recomputed.

        Call this until it returns True. Unless `patient`, it does not wait for arrays that are
        still being computed, and those are computed again later.
        """
        snapshotter = self.snapshotter
        # Arrays that did not fit are tried again for as long as others make room for them.
        while snapshotter.idle and (unpinned := self._unpinned()) and unpinned != self._tried:
            self._tried = unpinned
            self.trim()
            self.snapshot()
        if snapshotter.idle and not self.repairing:
            self.sidecars.save_objects(~self._workers.fleet.lost_mask)
        return snapshotter.idle if patient else not snapshotter.copying()

    def trim(self) -> None:
        if self.replaying:
            return
        log, snapshotter = self._log, self.snapshotter
        snapshotter.changed = False
        keep, links = self.sidecars.to_keep()
        needed = log.needed_arrays()
        keep.update(n for n, results in self.uncommitted.items() if not needed.isdisjoint(results))
        used = log.trim(snapshotter.covered(), keep, links)
        numbers = {op.number for op in log.history}
        self.uncommitted = {
            number: [h for h in results if h in used or h in snapshotter.by_handle]
            for number, results in self.uncommitted.items()
            if number in numbers
        }
        followed = () if self.follower is None else self.follower.kept_arrays()
        snapshotter.release(used.union(followed, *self.uncommitted.values()))
        # A snapshot that was given up must be taken again, though the client may be idle.
        unpinned = self._unpinned() - snapshotter.unprotected.keys()
        self.pace.count(bool(unpinned) or self.sidecars.unsaved)
        queries = self._workers.open_queries()
        running = {each.subject.number for each in queries if type(each.subject) is Run}
        self.recordings.keep_only(numbers | running)
        self._storage.keep_only(numbers)
        self.sidecars.keep_only(numbers)
        uploads = (op for op in (*log.history, *log.held.values()) if type(op) is ops.Upload)
        self._uploads.keep_only({buffer.handle for op in uploads for buffer in op.buffers})
        entries = sum(1 + len(op.writes()) for op in log.history)
        self.pace.trimmed(
            entries, self._uploads.bytes_kept() + self.recordings.size + self.sidecars.bytes_kept()
        )

    def _bound_history(self) -> None:
        self.trim()
        if self.pace.too_long and not self.replaying:
            log = self._log
            unfinished = (h for op in log.pending.values() for h in op.reads())
            handles = (
                log.needed_arrays().union(unfinished) - log.absent
            ) - self.snapshotter.covered()
            self.snapshotter.give_up(log.describe(handles), _BEHIND)
            if not self.repairing:
                self.sidecars.give_up(_BEHIND)
            self.trim()

    def ops_kept(self) -> int:
        """The number of ops that are kept for replay only until a snapshot holds their results."""
        standing = self.sidecars.standing()
        return sum(op.number not in standing for op in self._log.history)
