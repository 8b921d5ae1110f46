"""Lists each client's running and queued work, and what it waits for, for the status."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from byways.protocol.instructions import PROXY_HOST_SLOT
from byways.protocol.readings import Activity, Step
from byways.proxy.admin.survey import Findings
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.session.session import Session

_MAX_NAME = 200
_MAX_LISTED = 3
_OTHER_STEPS = {
    Step.TURN: "earlier programs on {}",
    Step.LOADING: "the program to load on {}",
    Step.FORMING: "its hosts to connect",
    Step.VOTING: "its other hosts",
}


@dataclass(frozen=True)
class Work:
    """The work at the front of one queue on the workers, such as a running program."""

    client: int
    program: str | None
    """The program's name, or None if no worker has seen the run yet."""
    slices: list[int]
    waiting_for: str | None
    seconds: float | None
    queued: int
    """The length of the queue, including this work."""


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MAX_LISTED
    return ", ".join(distinct[:_MAX_LISTED]) + f" and {more} more" * (more > 0)


def list_work(proxy: Proxy, findings: Findings) -> list[Work]:
    queues: dict[int, dict[int, dict[HostSlot, Activity]]] = defaultdict(lambda: defaultdict(dict))
    for host_slot, usage in findings.usage.items():
        for activity in usage.survey.activities:
            queues[activity.session][activity.queue][host_slot] = activity
    return [
        work
        for session in proxy.slots
        for work in _of_client(proxy, findings, session, queues[session.number])
    ]


def _of_client(
    proxy: Proxy, findings: Findings, session: Session, queues: dict[int, dict[HostSlot, Activity]]
) -> Iterator[Work]:
    client, gangs = proxy.slots[session], session.scheduler.gangs.by_number
    for number in sorted(queues.keys() | gangs.keys()):
        hosts, gang = queues.get(number, {}), gangs.get(number)
        host_slots = gang.host_slots if gang else list(hosts)
        slices = sorted({host_slot.slice for host_slot in host_slots})
        absent = _listed(
            f"slice {host_slot.slice}" for host_slot in host_slots if host_slot.wire is None
        )
        silent = _listed(
            host_slot.name for host_slot in host_slots if host_slot not in findings.usage
        )
        reason = f"workers for {absent}" if absent else silent and f"an answer from {silent}"
        if hosts:
            host_slot = min(
                hosts, key=lambda host_slot: (hosts[host_slot].launch, hosts[host_slot].step)
            )
            first, depth = hosts[host_slot], max(activity.depth for activity in hosts.values())
            cause = reason or _cause(proxy, findings, session, host_slot, first)
            yield Work(client, first.name[:_MAX_NAME], slices, cause, first.seconds, depth)
        elif gang and absent and gang.launches:
            yield Work(client, None, slices, reason, None, gang.launches)


def _cause(
    proxy: Proxy, findings: Findings, session: Session, host_slot: HostSlot, activity: Activity
) -> str | None:
    if activity.step is Step.RUNNING:
        calling = session.callbacks.waiting_on(host_slot)
        return "a host callback in the client" if calling else None
    if activity.step is not Step.ARGUMENT:
        return _OTHER_STEPS[activity.step].format(host_slot.name)
    host_slots = proxy.fleet.by_number
    senders = _listed(
        "the client" if number == PROXY_HOST_SLOT else host_slots[number].name
        for number in findings.usage[host_slot].survey.senders.get(activity.session, ())
        if number == PROXY_HOST_SLOT or number in host_slots
    )
    source = f"data is due from {senders}" if senders else "earlier work makes it"
    return f"argument {activity.argument} on {host_slot.name}: {source}"
