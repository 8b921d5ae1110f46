"""Asks every worker for its memory use and its current work."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from byways.protocol import instructions as ins
from byways.protocol import reports
from byways.proxy.admin.asking import ask
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.memory_stats import list_copies, list_holdings
from byways.proxy.core.proxy import Proxy

_PATIENCE_SECONDS = 2.0
# A survey takes about a microsecond for each array, during which nothing is dispatched.
_ARRAYS_PER_SECOND = 5000
_FEW_ARRAYS = 1000


@dataclass
class Findings:
    """The workers' answers to one survey, with their memory summed by device and by session."""

    usage: dict[HostSlot, reports.Usage] = field(default_factory=dict)
    """Each worker's answer. Workers that did not answer in time are left out."""
    by_device: Counter[int] = field(default_factory=Counter)
    by_session: Counter[int] = field(default_factory=Counter)
    published: int = 0
    """The number of the session that held the published arrays during the survey, or 0."""

    def memory(self, hosts: Iterable[HostSlot]) -> dict[str, int]:
        """The bytes in use on `hosts`, split into clients' own arrays, the arrays that they have
        published, and the safe copies kept in case a slice is lost."""
        each = [self.usage[host].survey.totals for host in hosts if host in self.usage]
        copies = sum(totals.copies for totals in each)
        published = sum(totals.by_session.get(self.published, 0) for totals in each)
        clients = sum(totals.size for totals in each) - copies - published
        return {"clients": clients, "published": published, "copies": copies}


class Surveyor:
    """Queries all workers for the status and the metrics, and keeps the last result."""

    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._last, self._taken, self._arrays = Findings(), 0.0, 0

    async def survey(self, allow_cached: bool) -> Findings:
        """Query all workers. If `allow_cached`, reuse a recent result if there are many arrays."""
        fleet, loop = self._proxy.fleet, asyncio.get_running_loop()
        arrays = sum(len(session.table.entries) for session in self._proxy.sessions.values())
        host_slots, fewest = (
            [host_slot for host_slot in fleet.host_slots if host_slot.wire],
            min(arrays, self._arrays),
        )
        recent = fewest > _FEW_ARRAYS and loop.time() - self._taken < fewest / _ARRAYS_PER_SECOND
        if allow_cached and recent and list(self._last.usage) == host_slots:
            return self._last
        proxy, holder = self._proxy, self._proxy.published.holder
        holdings, copies = list_holdings(proxy), list_copies(proxy)
        findings = Findings(published=holder.number if holder else 0)
        answers = {
            slot: ask(proxy, slot, ins.Measure, holdings[slot], copies[slot], findings.published)
            for slot in host_slots
        }
        if answers:
            await asyncio.wait(answers.values(), timeout=_PATIENCE_SECONDS)
        for host_slot, answer in answers.items():
            if (
                answer.done()
                and isinstance(usage := answer.result(), reports.Usage)
                and not host_slot.lost
            ):
                findings.usage[host_slot] = usage
                for held in usage.survey.memory:
                    findings.by_device[held.device] += held.size
                findings.by_session.update(usage.survey.totals.by_session)
        self._last, self._taken, self._arrays = findings, loop.time(), arrays
        return findings
