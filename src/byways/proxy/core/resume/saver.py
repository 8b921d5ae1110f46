"""Stores some of a client's snapshots, with the journal of its ops, for a later run to resume."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from byways.base.errors import Failure
from byways.protocol.resume import Manifest, StoredArray, Track
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.ops.log import Log
from byways.proxy.core.recovery.copier import distinct_shards
from byways.proxy.core.recovery.copies import ArraySnapshot
from byways.proxy.core.recovery.outages import Outages
from byways.proxy.core.recovery.pace import Pace
from byways.proxy.core.recovery.protector import Protector
from byways.proxy.core.resume.journal import Journal
from byways.proxy.core.resume.keys import Key, Keys
from byways.proxy.core.resume.progress import Progress
from byways.proxy.core.resume.record import Record
from byways.proxy.core.resume.writing import Writing

_PINNED_BYTES_PER_SECOND = 2 << 30
"""Roughly how fast a host copies arrays to host memory for a snapshot, while its program waits."""
_WRITTEN_BYTES_PER_SECOND = 1 << 30
"""Roughly how many bytes of a snapshot a host can store for each second that its program loses."""
Arrays = dict[bytes, StoredArray]


@dataclass(slots=True, eq=False)
class _Attempt:
    writing: Writing
    keys: dict[int, Key]
    track: Track
    """The manifest's entry for this snapshot, filled in as the attempt goes on. At first it has no
    journal, and lists only the arrays that an earlier run has stored already."""
    host_bytes: int
    failures: int
    has_journal: bool = False
    is_committing: bool = False


def _size_of(snapshot: ArraySnapshot) -> int:
    return sum(map(snapshot.array.shard_bytes, set(snapshot.pieces)))


def _size_outside(arrays: Arrays, others: Arrays) -> int:
    return sum(array.size for key, array in arrays.items() if key not in others)


class Saver:
    """Decides when to store one client's snapshot, and commits it to the manifest once written."""

    may_begin: Callable[[], bool]
    """Whether a snapshot may now replace the stored one. The resumer sets this."""

    def __init__(
        self,
        log: Log,
        keys: Keys,
        journal: Journal,
        protector: Protector,
        outages: Outages,
        record: Record,
        progress: Progress,
    ) -> None:
        self._log, self._keys, self._journal = log, keys, journal
        self._protector, self._snapshotter = protector, protector.snapshotter
        self._outages, self._record, self._progress = outages, record, progress
        self.pace = Pace(outages.policy.max_replay)
        self._attempt: _Attempt | None = None
        self.is_unsaved = False
        """Whether calls were computed since the last snapshot that is stored or being stored."""
        self.is_last = False
        """Whether the client has left, so that its next snapshot is the last."""
        self._is_urgent = self._has_tried = False
        self._whole: Arrays | None = None
        """The arrays of the last stored snapshot that seemed to hold the program's whole state.
        They stay stored beside any later snapshot that may lack that state."""
        self._suspected_at: float | None = None
        self._failed: set[int] = set()
        """The arrays that had failed on their workers at the last stored snapshot."""
        self.failures = self._failures_saved = 0
        """`failures` counts the times that the proxy has failed arrays or abandoned a fetch, as at
        an interrupt. `_failures_saved` is that count at the last stored snapshot."""

    @property
    def is_saving(self) -> bool:
        return self._attempt is not None

    @property
    def is_needed(self) -> bool:
        """Whether a client that left now would have something to store."""
        return self.is_unsaved or self._attempt is not None

    def count(self, device_list: DeviceList, seconds: float) -> None:
        """Count `seconds` of computed work on `device_list` towards the next stored snapshot."""
        self.is_unsaved, self._has_tried = True, False
        self.pace.count(1)
        self.pace.work(device_list, seconds)

    def _can_begin(self) -> bool:
        is_free = self._attempt is None and not self._protector.repairing
        return self.is_unsaved and is_free and self.may_begin()

    def _unwritten_bytes(self, handles: Iterable[int]) -> int:
        """The most bytes that any one host would have to write to store the arrays `handles`."""
        snapshots, sizes = self._snapshotter.by_handle, Counter[int]()
        unwritten = (h for h in handles if h not in snapshots or not snapshots[h].in_scratch)
        for array, count in Counter(map(self._keys.arrays.__getitem__, unwritten)).items():
            for at in distinct_shards(array):
                sizes[array.device_list.host_of[at]] += count * array.shard_bytes(at)
        return max(sizes.values(), default=0)

    def weigh(self) -> None:
        """Raise the estimated time to store the next snapshot, to match the bytes it would write.

        Costlier snapshots are taken less often, so this postpones one that is far larger than the
        last.
        """
        size = self._unwritten_bytes(self._log.needed_arrays() & self._keys.arrays.keys())
        self._set_cost(max(self.pace.cost, size / _WRITTEN_BYTES_PER_SECOND))

    def offer(self, stored: Arrays) -> bool:
        """Begin to store the snapshot that repair has just taken, if one is wanted.

        Returns whether storing began. `stored` has the earlier run's arrays that are results of
        this client's skipped calls.
        """
        is_wanted = self._is_urgent or self.pace.due or self._outages.needs_scratch
        if not (is_wanted and self._can_begin()):
            return False
        log, keys, progress = self._log, self._keys.of, self._progress
        handles = log.needed_arrays() & self._keys.arrays.keys()
        deferred = (keys[handle].value for handle in log.deferred)
        track = Track(
            calls=progress.calls,
            seconds=progress.seconds,
            arrays={key: stored[key] for key in deferred if key in stored},
            computed_until=self._keys.last_unmet_need[0],
            computed_for=self._keys.last_unmet_need[1],
        )
        host_bytes = self._unwritten_bytes(handles)
        writing = Writing(self._snapshotter, handles)
        self._attempt = _Attempt(
            writing,
            {h: keys[h] for h in handles},
            track,
            host_bytes,
            self.failures,
        )
        self._whole = dict(stored) if self._whole is None else self._whole
        self._snapshotter.write_seconds.clear()
        self._journal.mark()
        progress.claim_track()
        self.is_unsaved = False
        self.pace.restart(host_bytes, to_files=True)
        self.pace.postpone(len(handles))
        return True

    def advance(self) -> None:
        if self._attempt is not None:
            self._follow(self._attempt)
        elif self.pace.due and not self._snapshotter.copying(urgent_too=False):
            if not self._can_begin():
                self.pace.restart(0)
                return self.pace.count(self.is_unsaved)
            self.weigh()
            if self.pace.due:
                self._protector.snapshot()

    def save_now(self, patient: bool) -> bool:
        """Store a snapshot of all the work issued so far. Call this until it returns True.

        If not `patient`, a snapshot that still waits for unfinished work is given up.
        """
        self.advance()
        if not self._has_tried and self._can_begin():
            self._has_tried = self._is_urgent = True
            self._protector.snapshot()
            self._is_urgent = False
            self.advance()
        attempt = self._attempt
        return attempt is None or not (
            patient or attempt.is_committing or self._snapshotter.copying()
        )

    def _follow(self, attempt: _Attempt) -> None:
        if attempt.is_committing:
            return
        if not attempt.has_journal and (taken := self._journal.take()) is not None:
            attempt.track = replace(attempt.track, chunks=taken[0], tail=taken[1])
            attempt.has_journal = True
        if not (writing := attempt.writing).has_ended():
            return
        if writing.is_spoiled:
            if not attempt.has_journal:
                self._journal.unmark()
            if writing.problem is not None:
                self._record.report(writing.problem)
            return self._end(succeeded=False)
        if attempt.has_journal and all(key.value for key in attempt.keys.values()):
            self._commit(attempt)

    def _commit(self, attempt: _Attempt) -> None:
        arrays, failed = dict(attempt.track.arrays), set()
        for handle, snapshot in attempt.writing.members.items():
            if snapshot.failure is None:
                arrays[attempt.keys[handle].value] = StoredArray(snapshot.files, _size_of(snapshot))
            else:
                failed.add(handle)
        failures = self.failures if self.is_last else attempt.failures
        has_new_failure = failures > self._failures_saved or not failed <= self._failed
        if has_new_failure and self.is_last:  # The client's end has cut its last calls short.
            self._has_tried = True
            return self._end(succeeded=False)
        is_whole = self._is_whole(arrays, has_new_failure, attempt.track.seconds)
        arrays = arrays if is_whole else (self._whole or {}) | arrays
        track = replace(attempt.track, arrays=arrays)
        number, attempt.is_committing = self._progress.claim_track(), True

        def change(manifest: Manifest) -> Manifest:
            return replace(manifest, tracks=manifest.tracks | {number: track})

        def committed(failure: Failure | None) -> None:
            if failure is None:
                self._failed, self._failures_saved = failed, attempt.failures
                self._whole = arrays if is_whole else self._whole
            self._end(succeeded=failure is None)

        self._note_cost(attempt.host_bytes)
        self._protector.trim()  # So the last snapshot's files can go with the last manifest.
        self._record.commit(change, committed)

    def _is_whole(self, arrays: Arrays, has_new_failure: bool, seconds: float) -> bool:
        """Whether a snapshot seems to hold the program's whole state.

        If not, the last one that did stays stored beside it. A program that fails or ends may lose
        its state first, and still make a few calls.
        """
        last = self._whole or {}
        gained, lost = _size_outside(arrays, last), _size_outside(last, arrays)
        if not has_new_failure and 2 * gained >= lost:
            self._suspected_at = None
            return True
        if self._suspected_at is None or has_new_failure:
            self._suspected_at = seconds
        if seconds - self._suspected_at < self._outages.policy.max_replay:
            return False
        self._suspected_at = None
        return True

    def _note_cost(self, host_bytes: int) -> None:
        # Double the measured time, for the kernel's own threads and for removing the last snapshot.
        writing = 2 * max(self._snapshotter.write_seconds.values(), default=0.0)
        self._set_cost(writing + host_bytes / _PINNED_BYTES_PER_SECOND)

    def _set_cost(self, seconds: float) -> None:
        self.pace.set_cost(seconds)
        if self._outages.needs_scratch:
            self._protector.pace.set_cost(seconds)

    def _end(self, succeeded: bool) -> None:
        self._attempt = None
        if not succeeded:
            self.is_unsaved = True
            self.pace.count(1)

    def kept_arrays(self) -> Iterator[int]:
        if self._attempt is not None and not self._attempt.is_committing:
            yield from self._attempt.keys

    def names_in_use(self) -> Iterator[str]:
        yield from self._journal.chunks
        yield from (array.files for array in (self._whole or {}).values())
        if (attempt := self._attempt) is not None:
            yield from attempt.writing.names()
            yield from (array.files for array in attempt.track.arrays.values())
