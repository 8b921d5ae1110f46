"""Tells from outside XLA whether a launch that has not returned is making progress.

XLA shows nothing of a launch until every local GPU's thread has finished it. What can be seen is
what those threads do, and whether the GPUs get through their queues.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

import jax
import numpy as np

_TASKS = Path("/proc/self/task")
_LAUNCH_THREAD = "py_xla_execute"
_IDLE_STACK_BYTES = 1024
"""How much deeper than when idle a sleeping XLA thread's stack must be to count as in a launch."""
_DESCRIPTOR_BYTES = 1 << 19
"""How far above a thread's stack pointer to look for its pthread struct, which tops its stack."""
_SAMPLE_SECONDS = 0.25
_BUSY_SHARE = 0.002
"""The fraction of one core's time above which threads count as busy.

Threads that only wake for timers use less, and those that launch kernels in a loop use more.
"""
_MAX_MARKERS = 32


def _read(thread: int, name: str) -> list[str]:
    """The words of one of a thread's files in /proc. There are none once the thread has ended."""
    with contextlib.suppress(OSError):
        return (_TASKS / str(thread) / name).read_text().split()
    return []


def threads_named(name: str) -> list[int]:
    """The ids of this process's threads with that name, which Linux cuts to 15 characters."""
    threads = (int(task.name) for task in _TASKS.iterdir())
    return [thread for thread in threads if _read(thread, "comm") == [name]]


def _stack_pointer(thread: int) -> int | None:
    """The stack pointer of a sleeping thread, or None if the thread is running or has ended."""
    words = _read(thread, "syscall")
    return int(words[-2], 16) if len(words) > 2 else None


def thread_joining(threads: Sequence[int]) -> int | None:
    """The id of a thread that is blocked in a join of one of the sleeping `threads`, or None.

    It is recognized by the address that it waits on, which is in the joined thread's pthread
    struct.
    """
    pointers = list(filter(None, map(_stack_pointer, threads)))
    for other in (int(task.name) for task in _TASKS.iterdir()):
        words = _read(other, "syscall")
        address = int(words[1], 16) if len(words) > 3 else 0
        if other not in threads and any(0 < address - at < _DESCRIPTOR_BYTES for at in pointers):
            return other
    return None


class LaunchThreads:
    """XLA's launch thread for each local GPU. Create this after the client, before any launch."""

    def __init__(self) -> None:
        self.ids = threads_named(_LAUNCH_THREAD)
        while any(_read(thread, "syscall") == ["running"] for thread in self.ids):
            time.sleep(0.001)
        self._idle_at = {thread: _stack_pointer(thread) or 0 for thread in self.ids}

    def count_launching(self) -> int:
        return sum(
            (_stack_pointer(thread) or 0) < idle_at - _IDLE_STACK_BYTES
            for thread, idle_at in self._idle_at.items()
        )


class CpuSampler:
    """Tells whether any of some threads is working, as opposed to sleeping."""

    def __init__(self, threads: Iterable[int]) -> None:
        self._threads = list(threads)
        self._sampled_at, self._seconds = monotonic(), self._cpu_seconds()
        self._busy = True

    def busy(self) -> bool:
        """Whether a thread runs now, or worked between the last two samples. True at first."""
        if (elapsed := monotonic() - self._sampled_at) >= _SAMPLE_SECONDS:
            before, self._seconds = self._seconds, self._cpu_seconds()
            self._sampled_at, self._busy = (
                monotonic(),
                self._seconds - before > _BUSY_SHARE * elapsed,
            )
        # On an overloaded machine, a thread that has work may get no CPU for a whole sample.
        return self._busy or any(_read(each, "syscall") == ["running"] for each in self._threads)

    def _cpu_seconds(self) -> float:
        return sum(int(ns) for each in self._threads for ns in _read(each, "schedstat")[:1]) / 1e9


class QueueMarkers:
    """Tracks the GPUs' progress with one-byte uploads, which end only after earlier kernels."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._markers: dict[Any, deque[Any]] = {device: deque() for device in devices}
        self._moved_at = dict.fromkeys(devices, monotonic())

    def blocked_seconds(self) -> float:
        """The seconds for which the slowest GPU has completed none of the one-byte test uploads.

        It is 0 if every GPU has completed one since the last call. Each call queues further
        uploads.
        """
        now = monotonic()
        for device, markers in self._markers.items():
            if not markers or markers[0].is_ready():
                self._moved_at[device] = now
            while markers and markers[0].is_ready():
                markers.popleft()
            if len(markers) < _MAX_MARKERS:
                with contextlib.suppress(jax.errors.JaxRuntimeError):  # The GPU is full.
                    markers.append(jax.device_put(np.zeros(1, np.uint8), device))
        return now - min(self._moved_at.values())
