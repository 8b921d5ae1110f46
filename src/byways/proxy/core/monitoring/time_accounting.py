"""Collects the workers' reports of how they spend their time."""

from collections.abc import Collection, Container

from byways.base.topology import Topology
from byways.protocol.readings import Histogram, Spent, Timed, Timings
from byways.proxy.core.cluster.fleet import Fleet, HostSlot, State
from byways.proxy.core.monitoring.slow_hosts import SlowHosts
from byways.proxy.core.monitoring.usage import ClientLabel, ProgramLabel, Usage
from byways.proxy.core.session.session import Session

_MAX_DEPARTED = 64


class TimeAccounting:
    """The proxy's figures on where time goes: latencies, run times by client, and slow hosts."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.histograms: list[dict[Timed, Histogram]] = []
        """Latency histograms by slice, summed over all the workers that the slice has had."""
        self.usage, self.slow_hosts = Usage(topology), SlowHosts()
        self.labels: dict[int, ClientLabel] = {}
        """The labels of current and recent clients, by session.

        Reports may come after a session ends.
        """
        self._owners: dict[int, ClientLabel] = {}
        """Maps each of the status's reusable client numbers to the last client that had it."""
        self.by_client: dict[ClientLabel, float] = {}
        """The seconds that each client's programs have run.

        A departed client stays until a new one is given its number in the status.
        """
        self.extend()

    def extend(self) -> None:
        for _ in self._topology.shapes[len(self.histograms) :]:
            self.histograms.append({what: Histogram() for what in Timed})

    def admit(self, client: ClientLabel, sessions: Container[int]) -> None:
        if earlier := self._owners.get(client.number):
            self.by_client.pop(earlier, None)
        self.labels[client.session] = self._owners[client.number] = client
        for session in [each for each in self.labels if each not in sessions][:-_MAX_DEPARTED]:
            del self.labels[session]

    def compiled(self, session: int, name: str, seconds: float) -> None:
        if client := self.labels.get(session):
            self.usage.count(ProgramLabel(name, client), 0, 0.0, seconds)

    def hear(self, host_slot: HostSlot, timings: Timings) -> None:
        for what, histogram in timings.histograms.items():
            self.histograms[host_slot.slice][what].add(histogram)
        for ran in timings.programs:
            if client := self.labels.get(ran.session):
                self.usage.count(ProgramLabel(ran.name, client), ran.calls, ran.seconds)
                if self._owners[client.number] is client:
                    self.by_client[client] = self.by_client.get(client, 0.0) + ran.seconds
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
