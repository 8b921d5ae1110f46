"""Trying to connect until a policy gives up. `aio_retry.py` has the same loop for asyncio."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
Policy = Callable[[OSError, float], float]
"""A retry policy: a function of a failed attempt's error and its duration in seconds. It returns
the seconds to pause before the next attempt, or raises to give up."""

_FIRST_PAUSE = 0.002


class Backoff:
    """Exponential backoff between attempts, within a total time limit.

    No attempt counts for more than `attempt_seconds`, so a stall of this process does not use up
    the limit.
    """

    def __init__(self, seconds: float, attempt_seconds: float, longest_pause: float = 0.25) -> None:
        self.attempt_seconds = attempt_seconds
        self._left, self._pause, self._longest_pause = seconds, _FIRST_PAUSE, longest_pause

    @property
    def spent(self) -> bool:
        return self._left <= 0

    def pause_after(self, elapsed: float) -> float:
        """Count a failed attempt that took `elapsed` seconds. Returns the seconds to pause."""
        pause, self._pause = self._pause, min(2 * self._pause, self._longest_pause)
        self._left -= min(elapsed, self.attempt_seconds) + pause
        return pause


def retry(
    attempt: Callable[[], T], policy: Policy, sleep: Callable[[float], None] = time.sleep
) -> T:
    while True:
        started = time.monotonic()
        try:
            return attempt()
        except OSError as error:
            sleep(policy(error, time.monotonic() - started))
