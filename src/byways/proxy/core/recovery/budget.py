"""Limits the host memory that the safe copies of all clients take on each host."""

import math
from collections import Counter
from collections.abc import Mapping

from byways.proxy.core.cluster.fleet import Fleet

_CROWDED = 4
"""Safe copies leave a host once they use over this many times the memory still free there."""


class Budget:
    """Counts the memory that safe copies take on each host, and refuses those that do not fit.

    Copies may take half of the memory that nothing else uses, and at most `limit` bytes.
    """

    def __init__(self, fleet: Fleet, limit: int | None) -> None:
        self._fleet, self._limit = fleet, math.inf if limit is None else limit
        self.used: Counter[int] = Counter()
        self._neighbours: dict[int, int] = {}
        """For each host, how many of the proxy's workers share its machine's memory."""

    def update(self) -> None:
        """Count again how many workers share each machine, after a slice is placed or lost."""
        machines = self._fleet.machines()
        counts = Counter(machines.values())
        self._neighbours = {host: counts[machine] for host, machine in machines.items()}

    def _spare(self, host: int) -> float:
        spare = self._fleet.host_slots[host].spare
        return math.inf if spare is None else spare / self._neighbours.get(host, 1)

    def take(self, sizes: Mapping[int, int]) -> int | None:
        """Reserve a new copy's bytes on each host, and return None.

        If a host has no room, nothing is reserved, and that host is returned.
        """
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
