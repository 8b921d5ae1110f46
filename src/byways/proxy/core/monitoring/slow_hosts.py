"""Finds the slow hosts that others wait for, from what `worker/services/condition.py` measures.

Each second of a host is compared only with what the others report at the same time. So a load that
comes and goes on all of them, or a run that ends on some first, makes none of them look slow.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from byways.protocol.readings import Condition
from byways.proxy.core.cluster.fleet import HostSlot

_PERIODS, _MIN_PERIODS = 10, 5
"""How many of a host's latest reports are judged, and how many are needed for a verdict."""
_RECENT_TICKS, _STALE_TICKS = 2, 6
"""Two limits on the ticks for which a host has sent no report.

At the first, it stops counting towards the median host. At the second, its reports are forgotten.
"""
_GOOD_TICKS = 3
_MIN_SLOWDOWN = 2.5
"""A host is slow only if it is at least this many times worse than the median host."""
_MIN_STOPPED = 0.1
"""A host is slow if the share of time that it is stopped exceeds the median host's by this much."""
_MIN_SHARE = 0.4
"""A host's CPUs are blamed only if it waits for them, or uses them, this fraction of the time."""
_LEAST_USE = 0.01
_UNCONTENDED = 1.1
"""A host counts as having its CPUs to itself if waits slow it by less than this factor."""


class Slowness(NamedTuple):
    """A verdict on a slow host: how many times slower than the median host it is, and why."""

    times: float
    cause: str


class _Shares(NamedTuple):
    """A host's CPU measurements, with each time as a fraction of the period that they cover."""

    used: float
    stopped: float
    queued: float
    pace: float

    @classmethod
    def of(cls, condition: Condition) -> "_Shares":
        times = condition.used, condition.stopped, condition.queued
        used, stopped, queued = (each / condition.seconds for each in times)
        return cls(used, stopped, queued, condition.pace)

    @property
    def slowdown(self) -> float:
        return 1 + self.queued / max(self.used, _LEAST_USE)


class _Period(NamedTuple):
    seconds: float
    own: _Shares
    usual: _Shares
    """The median host's CPU measurements over the same period, to compare `own` with."""
    busy: Slowness | None
    """How slow the host's CPUs were in this period alone, and why, or None if they kept up."""


@dataclass(slots=True)
class _Host:
    heard: deque[Condition] = field(default_factory=lambda: deque(maxlen=3))
    silent_ticks: int = 0
    new: list[Condition] = field(default_factory=list)
    periods: deque[_Period] = field(default_factory=lambda: deque(maxlen=_PERIODS))

    def latest(self) -> _Shares:
        """Returns the host's latest CPU measurements, with `stopped` at least its recent mean.

        `stopped` is the fraction of time that the worker stood still. A pause of all hosts may fall
        into a different period on each, and must not single one out.
        """
        last = _Shares.of(self.heard[-1])
        stopped = sum(each.stopped for each in self.heard) / sum(c.seconds for c in self.heard)
        return last._replace(stopped=max(last.stopped, stopped))


def _usual(hosts: Sequence[_Shares]) -> _Shares:
    middle = sorted(hosts, key=lambda each: each.queued)[(len(hosts) - 1) // 2]
    return middle._replace(
        stopped=median_low(each.stopped for each in hosts),
        pace=median_low(each.pace for each in hosts),
    )


def _judge_processors(own: _Shares, usual: _Shares) -> Slowness | None:
    times = own.slowdown / usual.slowdown
    # Where all hosts wait for processors, the one with more to compute waits most.
    comparable = own.used <= 2 * usual.used or usual.slowdown < _UNCONTENDED
    waits = own.queued >= max(_MIN_SHARE, _MIN_SLOWDOWN * usual.queued)
    if comparable and waits and times >= _MIN_SLOWDOWN:
        return Slowness(times, f"it is kept off its processors {1 - 1 / times:.0%} of the time")
    times = own.pace / max(usual.pace, 1e-9)
    if own.used >= max(_MIN_SHARE, usual.used) and usual.pace and times >= _MIN_SLOWDOWN:
        return Slowness(times, f"its processors are {times:.1f} times slower than the others'")
    return None


def _stopped(periods: Sequence[_Period]) -> tuple[float, float]:
    """Returns the fractions of `periods` for which this worker, and the median one, stood still."""
    seconds = sum(each.seconds for each in periods)
    own = sum(each.seconds * each.own.stopped for each in periods)
    return own / seconds, sum(each.seconds * each.usual.stopped for each in periods) / seconds


def _stands_out(periods: Sequence[_Period]) -> bool:
    own, usual = _stopped(periods)
    return own >= max(usual + _MIN_STOPPED, _MIN_SLOWDOWN * usual)


def _judge_stops(periods: Sequence[_Period], is_slow: bool) -> Slowness | None:
    if not _stands_out(periods[-_MIN_PERIODS:]):
        return None
    # A single stop, however long, lies within one period. It can keep a slow host marked as slow,
    # but is not enough to mark a host in the first place.
    by_stops = sorted(periods, key=lambda each: each.seconds * each.own.stopped)
    if not (is_slow or _stands_out(by_stops[:-1])):
        return None
    first = next(at for at, each in enumerate(periods) if each.own.stopped)
    own, usual = _stopped(periods[min(first, len(periods) - _MIN_PERIODS) :])
    return Slowness((1 - usual) / max(1 - own, 0.01), f"it is stopped about {own:.0%} of the time")


def _judge(periods: Sequence[_Period], is_slow: bool) -> Slowness | None:
    if len(periods) < _MIN_PERIODS:
        return None
    if slowness := _judge_stops(periods, is_slow):
        return slowness
    busy = sorted(each.busy for each in periods[-_MIN_PERIODS:] if each.busy)
    return busy[len(busy) // 2] if len(busy) >= _MIN_PERIODS - is_slow else None


class SlowHosts:
    """Compares the hosts' reports on each tick, and keeps the set of hosts that are slow."""

    def __init__(self) -> None:
        self.on_change: Callable[[HostSlot, Slowness | None], None] = lambda *_: None
        self._hosts: dict[HostSlot, _Host] = {}
        self._good_ticks: dict[HostSlot, int] = {}
        self.slow: dict[HostSlot, Slowness] = {}

    def hear(self, host_slot: HostSlot, conditions: list[Condition]) -> None:
        if (host := self._hosts.get(host_slot)) is None:
            host = self._hosts[host_slot] = _Host()
        host.silent_ticks = 0
        host.heard += conditions
        host.new += conditions

    def tick(self) -> None:
        hosts = self._hosts = {
            host_slot: host
            for host_slot, host in self._hosts.items()
            if not host_slot.lost and host.silent_ticks < _STALE_TICKS
        }
        recent = [host.latest() for host in hosts.values() if host.silent_ticks < _RECENT_TICKS]
        usual, found = _usual(recent) if len(recent) > 1 else None, {}
        for host_slot, host in hosts.items():
            if usual is not None:
                for condition in host.new:
                    own = _Shares.of(condition)
                    busy = _judge_processors(own, usual)
                    host.periods.append(_Period(condition.seconds, own, usual, busy))
            elif host.new and host.periods:  # The host works alone now, so it delays no other.
                host.periods.popleft()
            host.new.clear()
            host.silent_ticks += 1
            if slowness := _judge(list(host.periods), host_slot in self.slow):
                found[host_slot] = slowness
        for host_slot in [*found, *(self.slow.keys() - found.keys())]:
            self._note(host_slot, found.get(host_slot))

    def _note(self, host_slot: HostSlot, slowness: Slowness | None) -> None:
        """Mark a host as slow, or count a tick in which it was not, if `slowness` is None.

        The mark is removed only after `_GOOD_TICKS` such ticks in a row, so that it does not flap.
        """
        if slowness is not None:
            if host_slot not in self.slow:
                self.on_change(host_slot, slowness)
            self.slow[host_slot], self._good_ticks[host_slot] = slowness, 0
            return
        self._good_ticks[host_slot] += 1
        if host_slot.lost or self._good_ticks[host_slot] >= _GOOD_TICKS:
            del self.slow[host_slot], self._good_ticks[host_slot]
            if not host_slot.lost:
                self.on_change(host_slot, None)
