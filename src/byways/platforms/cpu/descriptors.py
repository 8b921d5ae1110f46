"""Reserves file descriptors for XLA, since Gloo and gRPC abort the process if they get none."""

import errno
import os
import resource
import threading
from collections.abc import Callable

_SPARE = 24
"""Descriptors kept free for links, files and sidecars, and for listing the open ones."""


class Descriptors:
    """Tracks the file descriptors that this process has set aside for connecting to other hosts."""

    def __init__(self, reclaim: Callable[[], None]) -> None:
        """`reclaim` is called when descriptors run short, to close those that garbage holds."""
        self._reclaim = reclaim
        self._promised: dict[int, int] = {}
        self._lock = threading.Lock()

    def reserve(self, holder: object, count: int) -> None:
        """Reserve `count` descriptors for `holder`, replacing its last reservation, or raise.

        The holder calls `release` once it has opened them, or knows that it will not.
        """
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        with self._lock:
            self.release(holder)
            if self._taken(limit) + count > limit:
                self._reclaim()
                if (taken := self._taken(limit)) + count > limit:
                    raise OSError(
                        errno.EMFILE,
                        f"Too many open files: collectives need {count} more descriptors, and "
                        f"{taken} of {limit} are taken",
                    )
            self._promised[id(holder)] = count

    def release(self, holder: object) -> None:
        self._promised.pop(id(holder), None)

    def _taken(self, limit: int) -> int:
        # Sum the reservations before listing, or descriptors opened in between would be missed.
        promised = sum(self._promised.copy().values())
        try:
            return min(limit, len(os.listdir("/proc/self/fd")) + promised + _SPARE)
        except OSError:  # No descriptor is left even for the listing.
            return limit
