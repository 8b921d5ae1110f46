"""Compares one client's run with the earlier run, to decide when its snapshot may be replaced.

A stored snapshot may stand for days of work. So it is not replaced while the client may still skip
ahead to it, nor by a run that fails as it starts.
"""

import logging
from collections import Counter, deque
from dataclasses import dataclass, field

from byways.protocol.resume import Track
from byways.proxy.core.dispatch.runs import Runs
from byways.proxy.core.ops.ops import BoundProgram
from byways.proxy.core.resume.record import Past, Record

logger = logging.getLogger(__name__)

MAX_PROGRAMS = 8
"""The most clients that a batch run's command can start one after another, with each keeping its
own stored snapshot and journal."""
LEAST_SECONDS = 0.0005
"""The fewest seconds of work that a call counts as, which is about what its dispatch takes."""


@dataclass(frozen=True, slots=True)
class Difference:
    """The first call of a run that the earlier run did not make, and why it differs."""

    call: int
    """The call's number among the client's calls, from 1."""
    program: str
    reason: str

    def __str__(self) -> str:
        return f"call {self.call:,} ({self.program}), {self.reason}"


@dataclass(slots=True)
class Totals:
    """Counts of skipped and computed calls, over all clients since the proxy began."""

    finished: deque[int]
    """In a batch run: the numbers of the tracks (stored snapshots with their journals) of clients
    that have left. A later client overwrites one only if it turns out to be the same program."""
    skipped: int = 0
    computed: int = 0
    recomputed: int = 0
    """The skipped calls that had to be computed after all."""
    first_difference: Difference | None = None
    """The first call that the earlier run lacked, from the last client that made such a call."""
    clients: list["Progress"] = field(default_factory=list)


class Progress:
    """Counts one client's skipped and computed calls, and picks the stored snapshot it replaces."""

    def __init__(self, totals: Totals, runs: Runs, max_replay: float, record: Record) -> None:
        self._totals, self._runs = totals, runs
        self._max_replay, self._record = max_replay, record
        totals.clients.append(self)
        self.past = Past()
        self.calls = self._recomputed = 0
        self.seconds = 0.0
        """An estimate of the seconds of work in all the client's calls, including skipped ones."""
        self.first_difference: Difference | None = None
        self.track: int | None = None
        """The number under which this client's snapshot and journal are stored, replacing any that
        were there. None until it begins to store its first snapshot."""
        self._skipped: Counter[int] = Counter()
        """Maps each stored journal's number to how many calls were skipped because it had them."""
        self._drift = 0.0
        """How far this run has diverged: the seconds of work that the earlier run did not do, less
        those skipped since. At `max_replay`, it counts as a new run, and may replace the
        snapshot."""
        self._untimed: Counter[tuple[int, bool]] = Counter()
        """Counts the computed calls whose duration is not known yet, by the program's number and by
        whether the calls differ from the earlier run's."""

    def skip(self, track: int, seconds: float) -> None:
        self.calls += 1
        self.seconds += seconds
        self._skipped[track] += 1
        self._totals.skipped += 1
        self._drift = max(self._drift - seconds, 0.0)

    def seconds_of(self, program: BoundProgram) -> float:
        return max(self._runs.seconds.get(program.number, 0.0), LEAST_SECONDS)

    def compute(self, program: BoundProgram, calls: int, differs: bool) -> None:
        self.calls += calls
        self._totals.computed += calls
        self._add_work(calls * self.seconds_of(program), differs)
        if program.number not in self._runs.seconds:
            self._untimed[program.number, differs] += calls

    def recompute(self) -> None:
        """Count a skipped call that is computed after all. Later calls may still be skipped."""
        self._recomputed += 1
        self._totals.recomputed += 1

    def _add_work(self, seconds: float, differs: bool) -> None:
        self.seconds += seconds
        self._drift += seconds * differs

    def count_timed(self, unloaded: int = 0) -> None:
        for program, differs in list(self._untimed):
            if program in self._runs.seconds or program == unloaded:
                calls = self._untimed.pop((program, differs))
                self._add_work(calls * self._runs.seconds.get(program, 0.0), differs)

    def note_difference(self, program: BoundProgram, is_known: bool) -> None:
        """Record and log that the next call, of `program`, is the first that the earlier run lacks.

        `is_known` says whether the earlier run called the same program, with other arguments.
        """
        is_past_it = self.calls >= self._rival().calls
        reason = "whose arguments differ" if is_known else "whose program is new or has changed"
        reason = "which comes after the snapshot" if is_past_it else reason
        first = Difference(self.calls + 1, program.signature.name, reason)
        self.first_difference = self._totals.first_difference = first
        logger.info(
            "skipped %s calls of the run in %s. The first that is not there is %s",
            f"{self._skipped.total():,}",
            self._record.location,
            first,
        )

    def _choose_track(self) -> int:
        """Choose the number under which this client would store its snapshot and journal.

        That is the number of the stored journal from which it skipped the most calls, among those
        that are not another client's.
        """
        taken = {number for number in self._totals.finished if not self._has_followed(number)}
        for other in self._totals.clients:
            if other.track is not None:
                taken.add(other.track)
            elif other is not self:
                taken.update(n for n, c in other._skipped.most_common(1) if c > self._skipped[n])
        numbers = range(max(self._record.manifest.tracks, default=0) + len(taken) + 2)
        return max((n for n in numbers if n not in taken), key=self._skipped.__getitem__)

    def _has_followed(self, number: int) -> bool:
        """Whether this client skipped most of the calls in the stored journal `number`.

        If so, it is taken to be the program that wrote that journal.
        """
        return 2 * self._skipped[number] > self._record.manifest.tracks.get(number, Track()).calls

    def _rival(self) -> Track:
        return self._record.manifest.tracks.get(self._choose_track()) or Track()

    def may_replace(self, is_on_its_way: bool) -> bool:
        """Whether this client's next snapshot may replace the stored one.

        It may if the client has replaced that snapshot before, has done `max_replay` seconds of
        different work, or has come as far as the earlier run. The last does not count while
        `is_on_its_way`, which means that the client holds results that are neither made nor stored.
        """
        if self.track is not None or self._drift >= self._max_replay:
            return True
        rival = self._rival()
        as_far = self.calls >= rival.calls and self.seconds >= rival.seconds - self._max_replay
        return as_far and not is_on_its_way

    def claim_track(self) -> int:
        if self.track is None:
            self.track = self._choose_track()
        return self.track

    def close(self) -> None:
        self._totals.clients.remove(self)
        for number in (
            filter(self._has_followed, self._skipped) if self.track is None else [self.track]
        ):
            if number not in self._totals.finished:
                self._totals.finished.append(number)
        if skipped := self._skipped.total():
            again = f", of which {self._recomputed:,} were computed after all"
            logger.info(
                "a client has left. It skipped %s calls%s, and made %s others",
                f"{skipped:,}",
                again if self._recomputed else "",
                f"{self.calls - skipped:,}",
            )
