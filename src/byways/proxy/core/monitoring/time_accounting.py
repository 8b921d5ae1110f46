"""Collects the workers' reports of how they spend their time."""

from collections import defaultdict
from collections.abc import Callable, Collection

from byways.base.topology import Topology
from byways.protocol.readings import Histogram, Spent, Timed, Timings
from byways.proxy.core.cluster.fleet import Fleet, HostSlot, State
from byways.proxy.core.monitoring.slow_hosts import SlowHosts
from byways.proxy.core.monitoring.usage import ProgramLabel, Usage
from byways.proxy.core.session.session import Session


class TimeAccounting:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.histograms: list[dict[Timed, Histogram]] = []
        """Latency histograms by slice, summed over all the workers that the slice has had."""
        self.usage, self.slow_hosts = Usage(topology), SlowHosts()
        self.by_client: dict[int, float] = defaultdict(float)
        """The seconds that programs have run, by the client number that the status shows."""
        self.extend()

    def extend(self) -> None:
        for _ in self._topology.shapes[len(self.histograms) :]:
            self.histograms.append({what: Histogram() for what in Timed})

    def hear(
        self, host_slot: HostSlot, timings: Timings, name: Callable[[int, str], ProgramLabel | None]
    ) -> None:
        for what, histogram in timings.histograms.items():
            self.histograms[host_slot.slice][what].add(histogram)
        for ran in timings.programs:
            if program := name(ran.session, ran.name):
                self.usage.count(program, ran.calls, ran.seconds)
                self.by_client[program.client] += ran.seconds
        for spent, seconds in timings.spent.items():
            self.usage.spend(host_slot.slice, spent, seconds)
        if timings.conditions:
            self.slow_hosts.hear(host_slot, timings.conditions)

    def tick(self, elapsed: float, fleet: Fleet, sessions: Collection[Session]) -> None:
        """Add the time that workers cannot see: repair, absent slices and compilation."""
        repairing = any(each.repairer and each.repairer.repair for each in sessions)
        waits = [wait for each in sessions for wait in each.compiling.take_waits().items()]
        for index, slice_ in enumerate(fleet.slices[: fleet.wanted]):
            if repairing or slice_.state is not State.READY:
                what = Spent.REPAIR if repairing else Spent.ABSENT
                self.usage.spend(index, what, elapsed, whole_slice=True)
            elif seconds := sum(seconds for mask, seconds in waits if mask >> index & 1):
                self.usage.spend(index, Spent.COMPILATION, min(seconds, elapsed), whole_slice=True)
        self.usage.tick(elapsed)
        self.slow_hosts.tick()
