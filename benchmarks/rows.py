"""Samples of Byways and of a peer, in pairs, and the speed that they show."""

import random
import statistics
from dataclasses import dataclass, field

_RESAMPLINGS = 2000


@dataclass
class Samples:
    """Seconds for one piece of work, on Byways and on its peer."""

    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    rounds: list[list[float]] = field(default_factory=list)
    """For each start of the processes, the speed in each pair of samples."""

    def add(self, ours, theirs):
        """Samples that did not take turns one by one make a single pair."""
        self.ours += ours
        self.theirs += theirs
        if len(ours) != len(theirs):
            ours, theirs = [statistics.median(ours)], [statistics.median(theirs)]
        self.rounds.append([peer / own for own, peer in zip(ours, theirs, strict=True)])

    @property
    def ratio(self):
        return statistics.median(speed for speeds in self.rounds for speed in speeds)

    def interval(self):
        """Holds 95% of the medians of resampled rounds, each of resampled pairs. None for a few."""
        if sum(map(len, self.rounds)) < 3:
            return None
        draw = random.Random(0).choices
        medians = [
            statistics.median(
                speed
                for speeds in draw(self.rounds, k=len(self.rounds))
                for speed in draw(speeds, k=len(speeds))
            )
            for _ in range(_RESAMPLINGS)
        ]
        cuts = statistics.quantiles(medians, n=40)
        return cuts[0], cuts[-1]


@dataclass
class Row:
    work: str
    peer: str
    target: float | None = None
    """The least speed that Byways should have, as a multiple of the peer's."""
    by_settings: dict[str, Samples] = field(default_factory=dict)
    """For each way in which the peer was run."""

    def add(self, ours, theirs, settings=""):
        self.by_settings.setdefault(settings, Samples()).add(ours, theirs)

    @property
    def settings(self):
        """Those with which the peer does best against Byways."""
        return min(self.by_settings, key=lambda name: self.by_settings[name].ratio)

    @property
    def samples(self):
        return self.by_settings[self.settings]

    @property
    def ratio(self):
        return self.samples.ratio


def enter(rows, ours, peers):
    """Add one round's results to `rows`, which is by name. Plain numbers and texts must agree.

    `peers` has the peer's results for each of its settings.
    """
    for settings, theirs in peers.items():
        for name, row in rows.items():
            row.add(ours[name], theirs[name], settings)
        for name in ours.keys() & theirs.keys():
            own, peer = ours[name], theirs[name]
            if isinstance(own, list):
                continue
            if own != peer if isinstance(own, str) else abs(own - peer) > 1e-3 * abs(peer):
                raise SystemExit(f"{name} is {own} on Byways and {peer} on its peer")
