"""The proxy's HTTP routes: the cluster's status, and rehearsing faults."""

import asyncio
import os
import socket
from typing import Any

from byways import __version__
from byways.errors import Code, Failure, refusal
from byways.link import instructions as ins
from byways.observe.http import Request
from byways.proxy.access import Access
from byways.proxy.core import Proxy
from byways.proxy.fleet import Seat, State
from byways.proxy.placement import Placement
from byways.proxy.reach import describe_worker, try_links

STATUS_FORMAT = 1
_MEASURE_SECONDS = 2.0
_NO_SESSION = 0


class Admin:
    def __init__(self, proxy: Proxy, placement: Placement, access: Access) -> None:
        self._proxy, self._placement, self._access = proxy, placement, access

    async def serve(self, request: Request) -> dict[str, Any]:
        self._access.check(request.peer, request.own, request.token)
        if self._access.token is None and not self._access.anyone:
            request.check_host_is_loopback()
        match request.method, request.path:
            case "GET", "/status":
                return await self._status()
            case "GET", "/reach":
                return await try_links(self._proxy.fleet)
            case "POST", "/chaos":
                return self._chaos(request.json())
        raise refusal(f"there is no route {request.method} {request.path}", Code.UNIMPLEMENTED)

    async def _status(self) -> dict[str, Any]:
        proxy, fleet, census = self._proxy, self._proxy.fleet, self._placement.census
        usage = await self._measure()
        workers = []
        for index, slice_ in enumerate(fleet.slices):
            infos = slice_.lease.workers if slice_.lease else ()
            for seat, info in zip(fleet.seats_in(index), infos, strict=False):
                used = usage.get(seat)
                counts = {n: getattr(used, n, None) for n in ("bytes_in_use", "arrays", "gangs")}
                workers.append({"slice": index, **describe_worker(info), **counts})
        held = {slice_.lease.physical for slice_ in fleet.slices if slice_.lease}
        spare = set(census.free) - held
        return {
            "format": STATUS_FORMAT,
            "version": __version__,
            "proxy": {"pid": os.getpid(), "hostname": socket.gethostname()},
            "resource_manager": {"connected": self._placement.manager is not None},
            "elastic_slices": proxy.policy.elastic_slices,
            "slices": [
                {
                    "index": index,
                    "state": slice_.state.value,
                    "hosts": shape.hosts,
                    "devices_per_host": shape.devices,
                    "reason": slice_.loss.message if slice_.loss else None,
                }
                for index, (slice_, shape) in enumerate(
                    zip(fleet.slices, fleet.topology.shapes, strict=True)
                )
            ],
            "workers": workers,
            "spares": [describe_worker(info) for info in census.workers if info.slice in spare],
            "clients": [
                {
                    "address": session.name,
                    "state": "connected" if session.admitted else "waiting",
                    "arrays": len(session.scope.table.entries),
                    "requests": session.requests,
                }
                for session in (*proxy.sessions.values(), *proxy.queued)
            ],
        }

    async def _measure(self) -> dict[Seat, ins.Usage]:
        """Leaves out workers that do not answer in time."""
        fleet, loop = self._proxy.fleet, asyncio.get_running_loop()
        answers: dict[Seat, asyncio.Future[ins.Usage | Failure]] = {}
        for seat in fleet.seats:
            if seat.wire is not None:
                answers[seat] = loop.create_future()
                token = fleet.ask([seat], _NO_SESSION, answers[seat].set_result)
                fleet.post([seat], ins.Measure(token))
        if answers:
            await asyncio.wait(answers.values(), timeout=_MEASURE_SECONDS)
        results = {seat: answer.result() for seat, answer in answers.items() if answer.done()}
        return {seat: usage for seat, usage in results.items() if isinstance(usage, ins.Usage)}

    def _chaos(self, order: Any) -> dict[str, Any]:
        fleet = self._proxy.fleet
        match order:
            case {
                "action": "kill" | "freeze" as action,
                "slice": int(index),
                "host": int() | None as host,
                "seconds": int() | float() | None as seconds,
            }:
                pass
            case _:
                raise refusal("chaos takes an action (kill or freeze), slice, host and seconds")
        if not 0 <= index < len(fleet.slices):
            raise refusal(f"there is no slice {index}: choose from 0 to {len(fleet.slices) - 1}")
        seats, lease = fleet.seats_in(index), fleet.slices[index].lease
        if lease is None or fleet.slices[index].state is not State.READY:
            raise refusal(f"slice {index} has no workers now", Code.FAILED_PRECONDITION)
        if host is not None and not 0 <= host < len(seats):
            raise refusal(f"slice {index} has no host {host}: choose from 0 to {len(seats) - 1}")
        victims = seats if host is None else [seats[host]]
        fleet.post(victims, ins.Sabotage(action == "freeze", seconds))
        return {"workers": [describe_worker(lease.workers[seat.host_in_slice]) for seat in victims]}
