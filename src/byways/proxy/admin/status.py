"""The cluster's status as JSON, for `byways status` and the status page."""

import dataclasses
import os
import socket
import time
from typing import Any

from byways.base.version import __version__
from byways.ifrt.versions import PROTOCOLS, own_jaxlib
from byways.protocol.programs import Origin
from byways.protocol.readings import Histogram, Timed
from byways.proxy.admin.published import describe_published
from byways.proxy.admin.reach import describe_worker
from byways.proxy.admin.repair import describe_repair
from byways.proxy.admin.resume import describe_resume
from byways.proxy.admin.shortage import explain_wait
from byways.proxy.admin.survey import Findings
from byways.proxy.admin.usage import describe_programs, describe_time
from byways.proxy.admin.work import list_work
from byways.proxy.core.memory_stats import capacity, count_neighbours
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.session.session import Session
from byways.proxy.io.compiler import CompilerProcess
from byways.proxy.io.placement import Placement

STATUS_FORMAT = 1


class Status:
    """Builds the status JSON from the proxy's state and the workers' latest answers."""

    def __init__(self, proxy: Proxy, placement: Placement, compiler: CompilerProcess) -> None:
        self._proxy, self._placement, self._compiler = proxy, placement, compiler

    def describe(self, findings: Findings, buckets: bool) -> dict[str, Any]:
        proxy, fleet, census = self._proxy, self._proxy.fleet, self._placement.census
        held = {slice_.lease.physical for slice_ in fleet.slices if slice_.lease}
        spare, history = set(census.free) - held, self._placement.history
        return {
            "format": STATUS_FORMAT,
            "version": __version__,
            "jaxlib": own_jaxlib(),
            "protocols": [PROTOCOLS[0], PROTOCOLS[-1]],
            "time": time.time(),
            "proxy": {
                "pid": os.getpid(),
                "hostname": socket.gethostname(),
                "started": history.started,
            },
            "resource_manager": {"connected": self._placement.manager is not None},
            "elastic_slices": proxy.policy.elastic_slices,
            "platform": proxy.policy.platform,
            "max_clients": proxy.policy.max_clients,
            "client_memory": proxy.policy.client_memory,
            "scratch": self._compiler.settings.scratch,
            "slices": [
                {
                    "index": index,
                    "state": slice_.state.value,
                    "hosts": shape.hosts,
                    "devices_per_host": shape.devices,
                    "devices": sum(shape.counts),
                    "reason": slice_.loss.message if slice_.loss else None,
                    "loss": history.causes.get(index),
                    "losses": history.losses[index],
                    **self._wait(index, held),
                    **describe_time(proxy.time_accounting.usage, index),
                }
                for index, (slice_, shape) in enumerate(
                    zip(fleet.slices[: fleet.wanted], fleet.topology.shapes, strict=False)
                )
            ],
            "workers": self._workers(findings),
            "spares": [describe_worker(info) for info in census.workers if info.slice in spare],
            "clients": [
                {
                    "address": session.name,
                    "state": _state(session),
                    "detached_seconds": session.detached,
                    "arrays": len(session.table.entries),
                    "requests": session.requests,
                    "jaxlib": list(session.compiling.jaxlib.names),
                    "number": proxy.slots.get(session),
                    "bytes_in_use": findings.by_session[session.number],
                    "held_back": session.held_back,
                    "share": session.account.weight,
                }
                for session in (*proxy.slots, *proxy.queued)
            ],
            "published": describe_published(proxy),
            "memory": findings.memory(findings.usage),
            "work": [dataclasses.asdict(work) for work in list_work(proxy, findings)],
            "window_seconds": proxy.time_accounting.usage.seconds,
            "programs": describe_programs(proxy),
            "repair": describe_repair(proxy, history),
            "resume": describe_resume(proxy),
            "dispatches": proxy.dispatches,
            "builtin_dispatches": proxy.builtin_dispatches,
            "compiler": {
                "under_way": self._compiler.ages(),
                "waiting": [
                    {"client": slot, "seconds": proxy.clock() - began}
                    for session, slot in proxy.slots.items()
                    for began, _ in session.compiling.under_way.values()
                ],
                "cache_hits": sum(self._compiler.cache_hits().values()),
            },
            "latencies": {
                name: _summary(histogram) | ({"buckets": histogram.counts} if buckets else {})
                for name, histogram in self._latencies().items()
            },
            "events": list(history.events),
            "events_dropped": history.dropped,
        }

    def _wait(self, index: int, held: set[int]) -> dict[str, str | None]:
        fleet, placement = self._proxy.fleet, self._placement
        if fleet.slices[index].lease is not None:
            return {"shortage": None, "waiting_for": None}
        shape, attaching = fleet.topology.shapes[index], placement.attaching(index)
        shortage, text = explain_wait(
            shape, self._proxy.policy.platform, placement.census, held, attaching
        )
        if placement.manager is None:
            shortage, text = "manager", "the resource manager"
        elif shortage == "placing" and index in placement.history.obstacles:
            obstacle = placement.history.obstacles[index]
            shortage, text = "unreachable", f"the proxy to reach {obstacle}"
        return {"shortage": shortage, "waiting_for": text}

    def _workers(self, findings: Findings) -> list[dict[str, Any]]:
        fleet, workers, neighbours = self._proxy.fleet, [], count_neighbours(self._proxy)
        devices: list[list[int]] = [[] for _ in fleet.host_slots]
        for device in fleet.topology.devices:
            devices[device.host].append(device.id)
        for host_slot, numbers in zip(fleet.host_slots, devices, strict=True):
            if (lease := fleet.slices[host_slot.slice].lease) is None:
                continue
            usage = findings.usage.get(host_slot)
            counts = {n: getattr(usage, n, None) for n in ("bytes_in_use", "arrays", "gangs")}
            memory = [
                {
                    "id": number,
                    "bytes_in_use": findings.by_device[number] if usage else None,
                    "bytes_limit": self._proxy.memory_accounting.limits[number],
                    "bytes_capacity": capacity(self._proxy, number, usage, neighbours),
                }
                for number in numbers
            ]
            info = describe_worker(lease.workers[host_slot.host_in_slice])
            slow = self._proxy.time_accounting.slow_hosts.slow.get(host_slot)
            info |= {"devices": memory, "slow": slow and slow._asdict()}
            info["memory"] = findings.memory([host_slot]) if usage else None
            workers.append({"slice": host_slot.slice, **info, **counts})
        return workers

    def _latencies(self) -> dict[str, Histogram]:
        totals = {what.value: Histogram() for what in Timed}
        for histograms in self._proxy.time_accounting.histograms:
            for what, histogram in histograms.items():
                totals[what].add(histogram)
        totals["compile"] = self._compiler.times[Origin.COMPILED]
        return totals | {"recovery": self._placement.history.recoveries}


def _state(session: Session) -> str:
    if session.detached is not None:
        return "detached"
    return "connected" if session.admitted else "waiting"


def _summary(histogram: Histogram) -> dict[str, Any]:
    return {
        "count": sum(histogram.counts),
        "seconds": histogram.seconds,
        "median": histogram.quantile(0.5),
        "p99": histogram.quantile(0.99),
    }
