"""Checks whether the workers can reach one another."""

import asyncio
from typing import Any

from byways.base.errors import Failure
from byways.protocol import instructions as ins
from byways.protocol import reports
from byways.protocol.membership import WorkerInfo
from byways.proxy.admin.asking import ask
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.proxy import Proxy

_DIAL_SECONDS = 4.0
_PATIENCE_SECONDS = 7.0
_MAX_PEERS = 32


def describe_worker(info: WorkerInfo) -> dict[str, Any]:
    return {
        "host": info.host,
        "physical_slice": info.slice,
        "pid": info.pid,
        "hostname": info.hostname,
        "address": str(info.address),
        "jaxlib": info.jaxlib,
    }


def peers_of(position: int, count: int) -> list[int]:
    """The workers that the worker at `position` dials: all others, or an even sample of them.

    The sample begins with the next worker, so that every worker is dialed by at least one other.
    """
    tries = min(count - 1, _MAX_PEERS)
    return [(position + 1 + n * (count - 1) // tries) % count for n in range(tries)]


async def try_links(proxy: Proxy) -> dict[str, Any]:
    fleet = proxy.fleet
    placed = [
        (host_slot, lease.workers[host_slot.host_in_slice], lease.id)
        for host_slot in fleet.host_slots
        if (lease := fleet.slices[host_slot.slice].lease)
    ]
    names = {
        host_slot: {"slice": host_slot.slice, **describe_worker(info)}
        for host_slot, info, _ in placed
    }
    asked: dict[HostSlot, tuple[list[HostSlot], asyncio.Future[reports.Reached | Failure]]] = {}
    for position, host_slot in enumerate(names):
        peers = [placed[index] for index in peers_of(position, len(placed))]
        targets = [(info.address, lease) for _, info, lease in peers]
        answer = ask(proxy, host_slot, ins.Reach, targets, _DIAL_SECONDS)
        asked[host_slot] = [peer for peer, _, _ in peers], answer
    if asked:
        await asyncio.wait([answer for _, answer in asked.values()], timeout=_PATIENCE_SECONDS)
    tried, failed, silent = 0, [], []
    for host_slot, (others, answer) in asked.items():
        if answer.done() and isinstance(reached := answer.result(), reports.Reached):
            tried += len(others)
            failed += [
                {"from": names[host_slot], "to": names[other], "error": error}
                for other, error in zip(others, reached.errors, strict=True)
                if error is not None
            ]
        else:
            silent.append(names[host_slot])
    return {"tried": tried, "failed": failed, "silent": silent}
