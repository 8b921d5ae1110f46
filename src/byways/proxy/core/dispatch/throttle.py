"""Bounds the work that a client has queued on the workers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from byways.proxy.core.cluster.fleet import HostSlot, State
from byways.proxy.core.cluster.queries import Listener
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.services.callbacks import Callbacks

# Load is counted in units: 1 for a launch or a transfer, and 1 more for each MiB that it brings.
LIMIT = 1024
MARK = 128
LENIENCE = 64


class Throttle:
    """Counts the work that a client has queued on workers, so that it can be paused past `LIMIT`.

    A run or a transfer is one unit, plus one for each MiB that it brings. About every `MARK` units,
    workers are asked to report when they have got that far, which takes those units off the count.
    """

    def __init__(self, workers: Workers, callbacks: Callbacks, wake: Callable[[], None]) -> None:
        self._workers, self._callbacks, self._wake = workers, callbacks, wake
        self.units = 0
        self.new_array_weight = 0
        """Extra units of queued work to count for the next run, mainly one per MiB of new arrays.

        Those are the arrays uploaded or copied since the last run, which the next may keep alive.
        """

    @property
    def lenient(self) -> bool:
        """Whether the limits are raised, because pausing the client would not let its work drain.

        The work may wait for a slice without workers, or for a host callback. A paused client may
        be stuck holding the GIL, which the callback needs.
        """
        return bool(self._callbacks.pending or self._workers.fleet.count(State.WAITING))

    def exceeds(self, amount: int, limit: int, lenience: int = LENIENCE) -> bool:
        return amount > limit and (amount > lenience * limit or not self.lenient)

    def mark(
        self,
        host_slots: Iterable[HostSlot],
        weight: int,
        subject: Any = None,
        then: Listener | None = None,
        gathered: bool = True,
    ) -> int:
        """Count `weight` more units of queued work, until all of `host_slots` have answered.

        Returns the number to put in the instruction that they answer. Even after a failure all must
        answer, so that a host that fails quickly does not let the queue of a slower host grow.
        """
        # One array, however large, must not stop a client that waits for it on another thread.
        weight = min(weight, LIMIT // 2)
        self.units += weight
        return self._workers.ask(
            host_slots, subject, then, functools.partial(self._lighten, weight), gathered
        )

    def _lighten(self, weight: int) -> None:
        self.units -= weight
        self._wake()
