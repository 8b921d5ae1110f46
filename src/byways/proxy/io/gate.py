"""Keeps a local cluster's first connections waiting until all of its workers have joined.

A launcher can then start its command while the cluster starts, and the command still finds a
complete cluster.
"""

import asyncio
import math
import os
from collections.abc import Callable

from byways.protocol.membership import WORKERS_VARIABLE
from byways.proxy.core.cluster.fleet import Fleet, State
from byways.proxy.io.placement import Placement

_LOOK_SECONDS = 0.005
_HTTP_SECONDS = 8.0
"""The most seconds that an HTTP connection is kept waiting for the workers to join. Byways commands
give up after 10 s, and should hear before then that the cluster is still starting."""


class Gate:
    """Holds new connections until the workers that the launcher is starting are all ready."""

    def __init__(self, fleet: Fleet, placement: Placement) -> None:
        self._fleet, self._placement = fleet, placement
        self._workers = int(os.environ.pop(WORKERS_VARIABLE, 0))
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Callable[[], None], float] = {}

    def hold(self, proceed: Callable[[], None], http: bool) -> None:
        if not self._waiting:
            self._loop.call_later(_LOOK_SECONDS, self._look)
        self._waiting[proceed] = self._loop.time() + (_HTTP_SECONDS if http else math.inf)

    def is_open(self) -> bool:
        fleet, joined = self._fleet, len(self._placement.census.workers)
        all_joined = 0 < self._workers <= joined
        if all_joined and fleet.count(State.READY) == fleet.wanted:
            self._workers = 0
        return not self._workers

    def _look(self) -> None:
        for proceed, deadline in list(self._waiting.items()):
            if self.is_open() or deadline <= self._loop.time():
                del self._waiting[proceed]
                self._loop.call_soon(proceed)
        if self._waiting:
            self._loop.call_later(_LOOK_SECONDS, self._look)
