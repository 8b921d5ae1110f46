"""Measuring whether this host gets the CPU time that it asks for, while it runs programs.

Run times cannot show a slow host: in a collective every host takes equally long, and one may have
more to compute by design. So this measures the time for which the process is stopped, the time that
it waits for a CPU, and the CPU's speed.
"""

import contextlib
import hashlib
import itertools
import os
import random
import resource
import sys
import threading
import time
from collections.abc import Callable

from byways.protocol.readings import Condition
from byways.worker.services.meter import Meter

_IDLE_SECONDS = 0.25
_SAMPLES, _SAMPLE_SECONDS = 25, 0.04
_LATE_SECONDS = 0.002
"""How late a sleeping thread may wake before the process counts as having been stopped."""
_WORK = bytes(1 << 16)


def sample_stops(
    began: float, sleep_until: Callable[[float], tuple[float, float]], chance: random.Random
) -> tuple[float, float]:
    """Estimates for how much of the next second or so the process is stopped.

    Returns the seconds sampled, and the seconds stopped. This thread sleeps until each of several
    moments, and a moment counts as stopped if the thread wakes too late for it. The moments are
    random, so that they cannot fall into step with regular stops. `sleep_until` returns when it
    woke, and how much of its delay has another cause than a stop.
    """
    now = stopped_until = began
    stops = 0
    for sample in itertools.count():
        due = began + (sample + chance.random()) * _SAMPLE_SECONDS
        if due > now:
            if sample >= _SAMPLES:
                break
            now, explained = sleep_until(due)
            stopped_until = now - explained - _LATE_SECONDS
        stops += due < stopped_until
    return sample * _SAMPLE_SECONDS, stops * _SAMPLE_SECONDS


def _queued_seconds(thread: int) -> float:
    """How long a thread has waited for a CPU. It is 0 if the kernel does not say."""
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
        return int(file.read(100).split()[1]) / 1e9
    return 0.0


def _queued_by_thread() -> dict[int, float]:
    return {thread: _queued_seconds(thread) for thread in map(int, os.listdir("/proc/self/task"))}


class _Sleeper:
    """Sleeps on the thread that created it, and times that thread's waits for a CPU or the GIL."""

    def __init__(self) -> None:
        self._thread = threading.get_native_id()
        self._waited = self._waited_so_far()

    def _waited_so_far(self) -> float:
        queued = _queued_seconds(self._thread)
        # A thread that waits for the GIL blocks anew after each switch interval.
        blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        return queued + blocks * sys.getswitchinterval()

    def sleep_until(self, moment: float) -> tuple[float, float]:
        time.sleep(max(moment - time.perf_counter(), 0))
        now, before = time.perf_counter(), self._waited
        self._waited = self._waited_so_far()
        # The sleep itself has blocked once too.
        return now, max(self._waited - before - sys.getswitchinterval(), 0)


def _pace() -> float:
    """Measure the CPU's speed, as the CPU seconds that a fixed piece of work takes."""
    began = time.thread_time()
    hashlib.blake2b(_WORK)
    return time.thread_time() - began


def watch_condition(meter: Meter, ended: threading.Event) -> None:
    last, chance = time.perf_counter(), random.Random()
    while not ended.wait(_IDLE_SECONDS):
        waits = None
        while meter.has_run_since(last) and not ended.is_set():
            earlier = _queued_by_thread() if waits is None else waits
            last, used = time.perf_counter(), time.process_time()
            seconds, stopped = sample_stops(last, _Sleeper().sleep_until, chance)
            used, waits = time.process_time() - used, _queued_by_thread()
            # Waits are compared thread by thread, since the process's sum falls when a thread ends.
            queued = sum(max(wait - earlier.get(thread, 0), 0) for thread, wait in waits.items())
            meter.conditions.append(
                Condition(seconds, used, stopped, queued, min(_pace(), _pace()))
            )
