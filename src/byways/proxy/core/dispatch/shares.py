"""Divides device time among clients by their weights.

A client's *standing* is the device time that it has had, divided by its weight. If a client is
ahead of another that wants the same devices, its next run is held in its log. Workers never reorder
runs, so all members of a gang still agree on their order.

On CPU, clients' programs run side by side, which is already fair. So there clients take turns only
if their weights differ. A run's time there also includes its waits for a core, which are not the
client's use. So a run is charged as the fastest recent run of its program, unless it is far slower.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from byways.base.errors import BywaysError, refusal
from byways.base.weights import parse_weight
from byways.proxy.core.cluster.device_lists import DeviceList

_TURN_SECONDS = 0.02
"""How much device time a client may get ahead of another, and how much it may have queued."""
_WATCH_SECONDS = 0.005
"""The device time that short runs may add up to before workers are asked to report their end."""
_HANDOVER_SECONDS = 0.005
"""About how long it takes to hear of one run's end, and to get the next to the workers."""
_CPU_HANDOVER_SECONDS = 0.001
"""On CPU, how long before one client's runs end the next client's run is sent to the workers.

It is less than `_HANDOVER_SECONDS`, since runs that overlap on CPU slow each other down, and so
cannot be timed.
"""
_THINK_SECONDS = 0.005
"""A client still counts as wanting the devices for this long after its last run has ended."""
_CREDIT_SECONDS = 0.25
"""The most device time that a client may catch up on after using less than its share.

It is also the longest that a client waits for another client's run to end.
"""
_CONTENTION_SECONDS = 0.01
"""On CPU, the seconds by which a run may exceed its estimate without being charged for them.

Other programs on the same cores may have caused that delay.
"""
_RECENT_RUNS = 128


def read_weight(given: object) -> float:
    try:
        return parse_weight(given, "the client's weight")
    except BywaysError as error:
        raise refusal(str(error)) from None


@dataclass(slots=True, eq=False)
class TimedRuns:
    """Consecutive runs on the same devices, of which workers report only the end of the last."""

    devices: int
    seconds: float
    """The estimated time of the runs, or 0 for a program that has never been timed."""
    issued: float


class Account:
    """One client's use of device time, which decides whether its next run must wait its turn."""

    def __init__(self, shares: "Shares", backlogged: Callable[[], bool]) -> None:
        """`backlogged` returns whether the client has more runs waiting behind its next one."""
        self._shares, self._backlogged = shares, backlogged
        self.weight = 1.0
        self._standing = 0.0
        self._unreported: list[TimedRuns] = []
        self._progress = self._reported_at = 0.0
        """Two clock times: by when the oldest unfinished runs began, and when runs last ended."""
        self._wanted = 0
        """A bit mask, by device id, of the devices of the client's waiting run or else its last."""
        self.waiting = False
        self._unwatched: dict[int, float] = {}
        self._allowance = self._earned_at = 0.0
        """The seconds that the client may spend on short runs without waiting for its turn.

        The allowance grows as time passes, and `_earned_at` is when it last grew.
        """
        self._recent: dict[int, deque[float]] = {}

    def estimate(self, program: int, last: float | None) -> float | None:
        """Returns the seconds that a program's next run is expected to take, or None if unknown.

        That is `last`, the time of its last run, or on CPU the time of its fastest recent run.
        """
        return min(recent) if (recent := self._recent.get(program)) else last

    def note_run(self, program: int, seconds: float) -> None:
        if self._shares.side_by_side:
            self._recent.setdefault(program, deque(maxlen=_RECENT_RUNS)).append(seconds)

    def forget(self, program: int) -> None:
        self._recent.pop(program, None)

    def _overdue(self, now: float) -> float:
        return (
            max(now - self._progress - self._unreported[0].seconds, 0) if self._unreported else 0.0
        )

    def _standing_at(self, now: float) -> float:
        """The device time that the client has used by `now`, divided by its weight.

        It includes the time by which unfinished runs have exceeded their estimate.
        """
        return self._standing + self._overdue(now) / self.weight

    def _queued_on(self, devices: int) -> list[TimedRuns]:
        return [runs for runs in self._unreported if runs.devices & devices]

    def _wants(self, devices: int, now: float) -> bool:
        eager = self.waiting or now - self._reported_at < _THINK_SECONDS
        stuck = self._overdue(now) > _CREDIT_SECONDS
        return not stuck and bool((eager and self._wanted & devices) or self._queued_on(devices))

    def _occupies(self, devices: int, now: float) -> bool:
        """Whether the client's queued runs will keep these devices busy for a while yet.

        This turns False just before they end, so that the next client's run arrives in time.
        """
        running = now - self._progress
        left = sum(runs.seconds or math.inf for runs in self._queued_on(devices)) - running
        handover = _CPU_HANDOVER_SECONDS if self._shares.side_by_side else _HANDOVER_SECONDS
        return left > handover and running < _CREDIT_SECONDS

    def _can_afford(self, seconds: float, rivals: list["Account"], now: float) -> bool:
        """Whether a run of `seconds` fits in the allowance that the client earns as time passes.

        The allowance grows by the client's share of all weights. A run within it need not wait for
        the `rivals`, the other clients that want its devices, to catch up in device time.
        """
        share = self.weight / (self.weight + sum(rival.weight for rival in rivals))
        earned, self._earned_at = (now - self._earned_at) * share, now
        self._allowance = min(max(self._allowance, -_TURN_SECONDS) + earned, _WATCH_SECONDS)
        return 0 < seconds <= self._allowance

    def may_run(self, device_list: DeviceList, estimate: float | None) -> bool:
        now, devices, seconds = self._shares.clock(), device_list.device_mask, estimate or 0.0
        self._wanted, own = devices, self._queued_on(devices)
        rivals = [a for a in self._shares.accounts if a is not self and a._wants(devices, now)]
        queued = sum(runs.seconds for runs in own)
        turn_is_full = len(own) > 1 and queued >= _TURN_SECONDS
        self.waiting = bool(own) if estimate is None else turn_is_full
        if rivals:
            last = min(rival._standing_at(now) for rival in rivals)
            self._standing = max(self._standing, last - _CREDIT_SECONDS / self.weight)
            if self._can_afford(seconds, rivals, now) and not own:
                self._standing = min(self._standing, last + _TURN_SECONDS / self.weight)
            else:
                self.waiting |= (self._standing_at(now) - last) * self.weight > _TURN_SECONDS
            # Programs that overlap slow each other down. A small call alone hardly does.
            if not (own or self.waiting) and (seconds > _TURN_SECONDS or self._backlogged()):
                self.waiting = any(rival._occupies(devices, now) for rival in rivals)
        return not self.waiting

    def charge(
        self, device_list: DeviceList, estimate: float | None, watched: bool
    ) -> TimedRuns | None:
        """Add the `estimate`d seconds of a run that is starting to the client's used device time.

        Returns the runs to `settle` once workers report this run's end, or None if no report is
        needed. `watched` says that workers will report it anyway.
        """
        devices, seconds = device_list.device_mask, estimate or 0.0
        self._standing += seconds / self.weight
        self._allowance -= seconds
        seconds += self._unwatched.pop(devices, 0.0)
        if not watched and estimate and seconds < _WATCH_SECONDS and self._queued_on(devices):
            self._unwatched[devices] = seconds
            return None
        runs = TimedRuns(devices, seconds, self._shares.clock())
        if not self._unreported:
            self._progress = runs.issued
        self._unreported.append(runs)
        return runs

    def reset(self) -> None:
        """Reset the account, after a change of clients or weights, or after work was given up."""
        self._standing, self.waiting = 0.0, False
        self._unreported.clear()
        self._unwatched.clear()
        self._recent.clear()

    def settle(self, runs: TimedRuns, seconds: float | None) -> None:
        """Correct the client's used device time, now that `runs` are known to have taken `seconds`.

        If they failed, `seconds` is None, and the estimate stands.
        """
        if runs not in self._unreported:
            return
        self._unreported.remove(runs)
        self._progress = self._reported_at = self._shares.clock()
        if seconds is not None:  # The time may include runs from before turns began.
            seconds = min(seconds, self._reported_at - runs.issued + runs.seconds + _CREDIT_SECONDS)
            excess = seconds - runs.seconds
            if excess > 0 and runs.seconds and self._shares.side_by_side:
                excess = max(excess - _CONTENTION_SECONDS, 0.0)
            self._standing += excess / self.weight
            self._allowance -= excess


class Shares:
    """The accounts of all clients, among which device time is divided."""

    def __init__(self, clock: Callable[[], float], side_by_side: bool) -> None:
        """`side_by_side` is whether a device runs the programs of several clients at once."""
        self.clock, self.side_by_side = clock, side_by_side
        self.accounts: list[Account] = []

    @property
    def enforced(self) -> bool:
        weights = {account.weight for account in self.accounts}
        return len(weights if self.side_by_side else self.accounts) > 1
