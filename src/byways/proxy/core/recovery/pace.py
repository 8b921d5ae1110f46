"""Decides when a client's next snapshot is due, and how far it may run ahead of the workers."""

from collections import defaultdict

from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.dispatch import throttle

MIN_SECONDS, MIN_SECONDS_FOR_FILES = 1.0, 4.0
BYTES_PER_SECOND = 20 << 20
"""The bytes that a host may copy for each second between snapshots: a few percent of its time."""
ARRAYS_PER_SECOND = 100
"""The arrays that a snapshot may copy for each second since the last, however small they are."""
MAX_ENTRIES = 250_000
"""A snapshot is due once the ops since the last one, and their results, number this many."""
MAX_BYTES = 1 << 30
"""A snapshot is due after this many bytes of uploads and callbacks' results."""
OVERFLOW_ENTRIES, OVERFLOW_BYTES = 2 * MAX_ENTRIES, 4 * MAX_BYTES
"""The limits on the history's ops and results, and on its bytes.

If snapshots fall so far behind, the history is dropped, and the arrays that depended on it cannot
be rebuilt.
"""
_TRIM_ENTRIES, _TRIM_BYTES = 16_000, 8 << 20
_PREFERRED_COST, _HIGHEST_COST = 0.01, 0.035
"""The share of the time that snapshots for `--resume` should take, and the most that they may.

Costs are only estimated, so the maximum leaves room below the 5% that the docs promise.
"""
_AHEAD_SECONDS = 2.0
_SHARE_OF_THE_LIMIT = 0.8  # The rest is for the time that a snapshot takes.


def weight_of(seconds: float | None, share: float) -> int:
    """The units of load to add for a run of `seconds` on this `share` of the cluster's devices.

    They make backpressure keep the client only a few seconds ahead of the workers. A snapshot
    follows the last issued op, so it would otherwise wait behind minutes of queued work.
    """
    whole = throttle.MARK if seconds is None else seconds / _AHEAD_SECONDS * throttle.LIMIT
    return int(whole * share)


class Pace:
    """Counts a client's work since its last snapshot, and says when a snapshot or a trim is due."""

    def __init__(self, max_replay: float) -> None:
        self._longest = max_replay * _SHARE_OF_THE_LIMIT
        self._work: dict[DeviceList, float] = defaultdict(float)
        self._entries = self._earlier = 0
        self.cost = 0.0
        """Under `--resume`: the seconds that the last snapshot in storage took from a host."""
        self.restart(0)
        self.trimmed(0, 0)

    def trimmed(self, entries: int, size: int) -> None:
        """Note what the history still holds after a trim."""
        # A trim drops the ops that only deleted arrays needed. Its time grows with the history, so
        # the next one is due once the history has about doubled.
        self._entries_left = min(max(entries, _TRIM_ENTRIES), OVERFLOW_ENTRIES // 8)
        self._bytes_left = min(max(size, _TRIM_BYTES), OVERFLOW_BYTES // 8)
        self.trim_due = False
        self.too_long = entries > OVERFLOW_ENTRIES * 7 // 8 or size > OVERFLOW_BYTES * 7 // 8

    def restart(self, copied: int, to_files: bool = False) -> None:
        """Start the interval until the next snapshot, since one has just begun.

        `copied` is the most bytes that it copies from any host. The more that is, the longer the
        interval.
        """
        shortest = MIN_SECONDS_FOR_FILES if to_files else MIN_SECONDS
        self.interval = min(max(shortest, copied / BYTES_PER_SECOND), self._longest)
        self._work.clear()
        self._earlier += self._entries
        self._age, self._entries, self._bytes = 0.0, 0, 0
        self.due = False
        if to_files:
            self.set_cost(self.cost)

    def set_cost(self, seconds: float) -> None:
        """Note how many seconds a stored snapshot costs, and lengthen the interval to match.

        The interval may then exceed `--max-replay`.
        """
        self.cost, preferred = seconds, min(seconds / _PREFERRED_COST, self._longest)
        if (interval := max(preferred, seconds / _HIGHEST_COST)) > self.interval:
            self.interval = interval
            self.due = self._entries > MAX_ENTRIES or self._bytes > MAX_BYTES

    @property
    def total(self) -> int:
        """The number of ops and results that have been counted since the client began."""
        return self._entries + self._earlier

    def postpone(self, arrays: int) -> bool:
        """Postpone the snapshot if it is too early to copy so many arrays.

        Returns whether it was postponed.
        """
        needed = min(arrays / ARRAYS_PER_SECOND, self._longest)
        if needed <= self.interval or self._entries > MAX_ENTRIES or self._bytes > MAX_BYTES:
            return False
        self.interval, self.due = needed, False
        return True

    def count(self, entries: int, size: int = 0) -> None:
        self._entries += entries
        self._entries_left -= entries
        if size:
            self._bytes += size
            self._bytes_left -= size
        if self._entries > MAX_ENTRIES or self._bytes > MAX_BYTES:
            self.due = True
        if self._entries_left < 0 or self._bytes_left < 0:
            self.trim_due = True

    def work(self, device_list: DeviceList, seconds: float) -> None:
        self._work[device_list] = total = self._work[device_list] + seconds
        self.due |= total >= self.interval

    def tick(self, elapsed: float) -> None:
        """Count elapsed time towards the next snapshot, if any op was issued since the last.

        Run times alone would miss transfers, and would never free an idle client's old copies.
        """
        if self._entries:
            self._age += elapsed
            self.due |= self._age >= self.interval
