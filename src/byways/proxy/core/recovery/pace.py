"""Decides when a client's next snapshot is due, and how far it may run ahead of the workers."""

from collections import defaultdict

from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.dispatch import throttle

MIN_SECONDS, MIN_SECONDS_FOR_FILES = 1.0, 4.0
BYTES_PER_SECOND = 20 << 20
"""Limits how often snapshots are taken, so that copying takes a few percent of a host's time.

After one that copies N bytes from a host, the next waits N / `BYTES_PER_SECOND` seconds.
"""
ARRAYS_PER_SECOND = 100
"""Limits how often snapshots of many arrays are taken, however small the arrays are.

A snapshot of N arrays waits until N / `ARRAYS_PER_SECOND` seconds have passed since the last.
"""
MAX_ENTRIES = 250_000
"""A snapshot is due once the ops since the last one, and their results, number this many."""
MAX_BYTES = 1 << 30
"""A snapshot is due after this many bytes of uploads and callbacks' results."""
OVERFLOW_ENTRIES, OVERFLOW_BYTES = 2 * MAX_ENTRIES, 4 * MAX_BYTES
"""The most ops plus results, and the most bytes of data, that the proxy keeps for replay.

If snapshots fall so far behind, those ops are dropped, and their arrays cannot be rebuilt.
"""
_TRIM_ENTRIES, _TRIM_BYTES = 16_000, 8 << 20
_PREFERRED_COST, _HIGHEST_COST = 0.01, 0.035
"""The share of the time that snapshots for `--resume` should take, and the most that they may.

Costs are only estimated, so the maximum leaves room below the 5% that the docs promise.
"""
_AHEAD_SECONDS = 2.0
_SHARE_OF_THE_LIMIT = 0.8  # The rest is for the time that a snapshot takes.


def weight_of(seconds: float | None, share: float) -> int:
    """How much a run counts towards the limit on a client's unfinished work.

    The run takes `seconds`, if known, on this `share` of the cluster's devices. Weighting by time
    keeps only a few seconds of work queued, so a snapshot never waits behind minutes of it.
    """
    whole = throttle.MARK if seconds is None else seconds / _AHEAD_SECONDS * throttle.LIMIT
    return int(whole * share)


class Pace:
    """Counts a client's work, and says when to take the next snapshot of its arrays.

    It also says when to trim the ops that are kept for replay, by dropping those no longer needed.
    """

    def __init__(self, max_replay: float) -> None:
        self._longest = max_replay * _SHARE_OF_THE_LIMIT
        self._work: dict[DeviceList, float] = defaultdict(float)
        self._entries = self._earlier = 0
        self.cost = 0.0
        """With `--resume`: roughly how many seconds a host spends on storing one snapshot."""
        self.restart(0)
        self.trimmed(0, 0)

    def trimmed(self, entries: int, size: int) -> None:
        """Schedule the next trim, now that one has dropped the ops that no replay needs.

        `entries` counts the remaining ops and their results, and `size` is the bytes of their data.
        """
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
        """Count `elapsed` seconds towards the next snapshot, if any op was issued since the last.

        Counting only programs' run times would miss transfers, and would never give an idle client
        the snapshot that frees its old copies.
        """
        if self._entries:
            self._age += elapsed
            self.due |= self._age >= self.interval
