"""How far one client's run has come, against the earlier run whose snapshot it will replace.

A snapshot may stand for days of work. So it is not replaced while the client may still be on its
way there, nor by a run that fails as it starts.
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
"""How many programs of one command keep a track of their own."""
LEAST_SECONDS = 0.0005
"""A call counts as at least this much work, which is about what its dispatch takes."""


@dataclass(frozen=True, slots=True)
class Difference:
    call: int
    """The call's number among the client's calls, from 1."""
    program: str
    reason: str

    def __str__(self) -> str:
        return f"call {self.call:,} ({self.program}), {self.reason}"


@dataclass(slots=True)
class Totals:
    """What all clients have done since the proxy began."""

    finished: deque[int]
    """The tracks of the programs that a batch run's command has run before its present one."""
    skipped: int = 0
    computed: int = 0
    recomputed: int = 0
    """The skipped calls that had to be computed after all."""
    first_difference: Difference | None = None
    """That of the last client that had one."""
    clients: list["Progress"] = field(default_factory=list)


class Progress:
    def __init__(self, totals: Totals, runs: Runs, max_replay: float, record: Record) -> None:
        self._totals, self._runs = totals, runs
        self._max_replay, self._record = max_replay, record
        totals.clients.append(self)
        self.past = Past()
        self.calls = self._recomputed = 0
        self.seconds = 0.0
        """About how long all the calls take, whether they were skipped or not."""
        self.first_difference: Difference | None = None
        self.track: int | None = None
        """The track that the client's snapshots replace, from its first one on."""
        self._skipped: Counter[int] = Counter()
        """The number of skipped calls, by the track that had them."""
        self._drift = 0.0
        """The seconds of work that differed from the earlier run's, less those skipped since."""
        self._untimed: Counter[tuple[int, bool]] = Counter()
        """The calls of programs that had not been timed, by program and by whether they differ."""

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
        """Note the first call that the record lacks. `is_known` is about the call's program."""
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
        """The track with most of the skipped calls, unless another client has more right to it."""
        taken = {number for number in self._totals.finished if not self._has_followed(number)}
        for other in self._totals.clients:
            if other.track is not None:
                taken.add(other.track)
            elif other is not self:
                taken.update(n for n, c in other._skipped.most_common(1) if c > self._skipped[n])
        numbers = range(max(self._record.manifest.tracks, default=0) + len(taken) + 2)
        return max((n for n in numbers if n not in taken), key=self._skipped.__getitem__)

    def _has_followed(self, number: int) -> bool:
        """Whether the client has skipped most of a track's calls, and so is the same program."""
        return 2 * self._skipped[number] > self._record.manifest.tracks.get(number, Track()).calls

    def _rival(self) -> Track:
        return self._record.manifest.tracks.get(self._choose_track()) or Track()

    def may_replace(self, is_on_its_way: bool) -> bool:
        """`is_on_its_way` is whether the client holds results that are neither made nor stored."""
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
