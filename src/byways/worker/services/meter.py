"""Times a worker's programs and transfers, and accounts for what the worker waits for."""

import os
import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field
from time import perf_counter

from byways.protocol.readings import Condition, Histogram, Ran, Spent, Timed, Timings
from byways.worker.buffers.blocks import Block, OnError

SWITCH_VARIABLE = "BYWAYS_TIMINGS"


class Staged(Block):
    """The bytes of a shard that the proxy has asked for, kept while it reads them in pieces."""

    began: float = 0.0


@dataclass(slots=True, eq=False)
class Tally:
    """The durations of one program's runs that have not yet been reported to the proxy."""

    name: str
    timed_as: Timed
    session: int = 0
    """The number of the client session to report the runs under, or 0 for none.

    Only the first of a program's hosts sets it, so that the proxy counts each run once.
    """
    seconds: deque[float] = field(default_factory=deque)


class Meter:
    """Collects timings from any thread. They are sent with the answer to the proxy's next ping.

    The methods that are called for every run take no lock: between two collectives, a delay on this
    host delays every host.
    """

    def __init__(self) -> None:
        self.enabled = os.environ.get(SWITCH_VARIABLE) != "0"
        self._histograms: dict[Timed, Histogram] = defaultdict(Histogram)
        self._spent: dict[Spent, float] = defaultdict(float)
        self._lock = threading.Lock()
        self._tallies: set[Tally] = set()
        self._runners: set[object] = set()
        self._running = 0.0
        self._accounted = 0.0
        """The `perf_counter` moment up to which time has been counted as running or waiting.

        Any earlier time that was counted as neither is left for the proxy to estimate.
        """
        self.conditions: deque[Condition] = deque(maxlen=8)

    def has_run_since(self, moment: float) -> bool:
        return bool(self._runners) or self._accounted > moment

    def begin(self, runner: object, now: float) -> None:
        if not self._runners:
            self._accounted = now
        self._runners.add(runner)

    def end(self, runner: object, now: float) -> None:
        if runner in self._runners:
            self._running += now - self._accounted
            self._accounted = now
            self._runners.discard(runner)

    def count(self, tally: Tally, seconds: float) -> None:
        if self.enabled:
            tally.seconds.append(seconds)
            self._tallies.add(tally)

    def waited(self, what: Spent, began: float) -> None:
        """Count the time since `began` as spent waiting for `what`, unless a program is running.

        Time that has been counted already, as running or as another wait, is left out.
        """
        now = perf_counter()
        with self._lock:
            if not self._runners:
                self._spent[what] += now - max(began, self._accounted)
                self._accounted = now

    def record(self, what: Timed, began: float, size: int = 0) -> None:
        """Record a transfer that ends now. `began` is a `perf_counter` time."""
        if self.enabled:
            seconds = perf_counter() - began
            with self._lock:
                self._histograms[what].observe(seconds, size)
            self.waited(Spent.UPLOADS if what is Timed.HOST_TO_DEVICE else Spent.TRANSFERS, began)

    def record_upload(self, block: Block, began: float, on_error: OnError) -> None:
        def arrived(block: Block) -> None:
            if block.error is None:
                self.record(Timed.HOST_TO_DEVICE, began, sum(block.sizes))

        block.when_done(arrived, on_error)

    def take(self) -> Timings | None:
        if not self.enabled:
            return None
        with self._lock:
            histograms, self._histograms = self._histograms, defaultdict(Histogram)
            spent, self._spent = self._spent, defaultdict(float)
        running, self._running = self._running, 0.0
        if self._runners:
            since, self._accounted = self._accounted, perf_counter()
            running += self._accounted - since
        if running > 0:
            spent[Spent.RUNNING] = running
        programs = []
        for _ in range(len(self._tallies)):
            tally = self._tallies.pop()
            runs = Histogram.of([tally.seconds.popleft() for _ in range(len(tally.seconds))])
            histograms[tally.timed_as].add(runs)
            if tally.session:
                programs.append(Ran(tally.session, tally.name, sum(runs.counts), runs.seconds))
        conditions = [self.conditions.popleft() for _ in range(len(self.conditions))]
        if histograms or spent or conditions:
            return Timings(histograms, programs, spent, conditions)
        return None
