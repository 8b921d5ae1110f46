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
"""A snapshot is due after this many ops and results."""
MAX_BYTES = 1 << 30
"""A snapshot is due after this many bytes of uploads and callbacks' results."""
OVERFLOW_ENTRIES, OVERFLOW_BYTES = 2 * MAX_ENTRIES, 4 * MAX_BYTES
"""If snapshots fall so far behind, the history is given up, and its arrays are unprotected."""
_TRIM_ENTRIES, _TRIM_BYTES = 16_000, 8 << 20
_PREFERRED_COST, _HIGHEST_COST = 0.01, 0.035
"""The share of the time that snapshots for `--resume` should take, and the most that they may.
A cost is reckoned only roughly, so the second leaves room below the 5% that is promised."""
_AHEAD_SECONDS = 2.0
_SHARE_OF_THE_LIMIT = 0.8  # The rest is for the time that a snapshot takes.


def weight_of(seconds: float | None, share: float) -> int:
    """What a run adds to the client's load, if it takes this `share` of the cluster's devices.

    A snapshot is taken after the last issued op, so that must not be minutes ahead of the workers.
    """
    whole = throttle.MARK if seconds is None else seconds / _AHEAD_SECONDS * throttle.LIMIT
    return int(whole * share)


class Pace:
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
        # A trim drops what only deleted arrays needed. It is worth its time once as much is new.
        self._entries_left = min(max(entries, _TRIM_ENTRIES), OVERFLOW_ENTRIES // 8)
        self._bytes_left = min(max(size, _TRIM_BYTES), OVERFLOW_BYTES // 8)
        self.trim_due = False
        self.too_long = entries > OVERFLOW_ENTRIES * 7 // 8 or size > OVERFLOW_BYTES * 7 // 8

    def restart(self, copied: int, to_files: bool = False) -> None:
        """Start the next interval. The snapshot just begun copies at most `copied` bytes a host."""
        shortest = MIN_SECONDS_FOR_FILES if to_files else MIN_SECONDS
        self.interval = min(max(shortest, copied / BYTES_PER_SECOND), self._longest)
        self._work.clear()
        self._earlier += self._entries
        self._age, self._entries, self._bytes = 0.0, 0, 0
        self.due = False
        if to_files:
            self.set_cost(self.cost)

    def set_cost(self, seconds: float) -> None:
        """Lengthen this interval for the cost of its snapshot, past `--max-replay` if need be."""
        self.cost, preferred = seconds, min(seconds / _PREFERRED_COST, self._longest)
        if (interval := max(preferred, seconds / _HIGHEST_COST)) > self.interval:
            self.interval = interval
            self.due = self._entries > MAX_ENTRIES or self._bytes > MAX_BYTES

    @property
    def total(self) -> int:
        """All entries that have been counted."""
        return self._entries + self._earlier

    def postpone(self, arrays: int) -> bool:
        """Wait longer, if so many arrays would cost too much yet. Returns whether that is so."""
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
        """Count real time too: transfers take time, and an idle client's old copies should go."""
        if self._entries:
            self._age += elapsed
            self.due |= self._age >= self.interval
