"""Limits the host memory that the safe copies of all clients take on each host."""

import math
from collections import Counter
from collections.abc import Mapping

from byways.proxy.core.cluster.fleet import Fleet

_CROWDED = 4
"""Copies must leave a host once they take this many times the memory that it has left."""


class Budget:
    """Copies may take half of the memory that everything else leaves, or else `limit` bytes."""

    def __init__(self, fleet: Fleet, limit: int | None) -> None:
        self._fleet, self._limit = fleet, math.inf if limit is None else limit
        self.used: Counter[int] = Counter()
        self._neighbours: dict[int, int] = {}
        """For each host, how many of the proxy's workers share its machine's memory."""

    def update(self) -> None:
        """Call this after a slice is placed or lost."""
        machines = self._fleet.machines()
        counts = Counter(machines.values())
        self._neighbours = {host: counts[machine] for host, machine in machines.items()}

    def _spare(self, host: int) -> float:
        spare = self._fleet.host_slots[host].spare
        return math.inf if spare is None else spare / self._neighbours.get(host, 1)

    def take(self, sizes: Mapping[int, int]) -> int | None:
        """Count a new copy's bytes on each host. If one has no room, returns that host instead."""
        used = self.used
        for host, size in sizes.items():
            if size and used[host] + size > min(self._limit, (self._spare(host) + used[host]) / 2):
                return host
        for host, size in sizes.items():
            used[host] += size
        return None

    def give_back(self, sizes: Mapping[int, int]) -> None:
        for host, size in sizes.items():
            self.used[host] -= size

    def crowded(self) -> set[int]:
        return {host for host, used in self.used.items() if used > _CROWDED * self._spare(host)}
