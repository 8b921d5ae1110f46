"""The whole cluster's metrics. `docs/monitoring.md` says exactly what each one measures.

The head keeps the sums by virtual slice, so replacing a worker never resets them. Labels come from
the topology and from client numbers, which are reused, so the number of series stays bounded.
"""

from collections import Counter

from byways.base.version import __version__
from byways.observe.exposition import Exposition, Labels
from byways.observe.history import History
from byways.observe.http import Response
from byways.protocol.programs import Origin
from byways.protocol.readings import Histogram, Timed
from byways.proxy.admin import published
from byways.proxy.admin.survey import Findings
from byways.proxy.admin.work import list_work
from byways.proxy.core.cluster.fleet import State
from byways.proxy.core.proxy import Proxy
from byways.proxy.io.compiler import CompilerProcess
from byways.proxy.io.placement import Placement

_BETWEEN_WORKERS = Timed.BETWEEN_SLICES, Timed.WITHIN_SLICE
_TRANSFERS = *_BETWEEN_WORKERS, Timed.HOST_TO_DEVICE, Timed.DEVICE_TO_HOST
_BY_SLICE = {
    Timed.COLLECTIVE: (
        "collective_end_to_end_latencies",
        "Seconds that a host took to run a whole program that has collectives.",
    ),
    Timed.HOST_TO_DEVICE: (
        "host_to_device_transfer_latencies",
        "Seconds from a worker's first word of an upload until its shards were whole.",
    ),
    Timed.DEVICE_TO_HOST: (
        "device_to_host_transfer_latencies",
        "Seconds from a fetched shard being ready until its last byte left the worker.",
    ),
    Timed.PROGRAM: (
        "byways_program_seconds",
        "Seconds that a host took to run a program that has no collectives.",
    ),
}


def expose(
    proxy: Proxy, placement: Placement, compiler: CompilerProcess, findings: Findings
) -> Response:
    out = Exposition()
    out.numbers("byways_build_info", "The proxy's release.", [({"version": __version__}, 1)])
    _latencies(out, proxy)
    _work(out, proxy, findings)
    _time(out, proxy)
    _memory(out, proxy, findings)
    _compilation(out, compiler)
    _membership(out, proxy, placement, findings)
    return out.response()


def _latencies(out: Exposition, proxy: Proxy) -> None:
    def by_kind(*kinds: Timed) -> list[tuple[Labels, Histogram]]:
        return [
            ({"slice": index, "kind": what}, histograms[what])
            for index, histograms in enumerate(proxy.time_accounting.histograms)
            for what in kinds
        ]

    out.histograms(
        "dcn_transfer_latencies",
        "Seconds from a shard being ready to send until another worker confirmed that it had it.",
        by_kind(*_BETWEEN_WORKERS),
    )
    for what, (name, about) in _BY_SLICE.items():
        out.histograms(
            name,
            about,
            [({"slice": i}, h[what]) for i, h in enumerate(proxy.time_accounting.histograms)],
        )
    sizes = [(labels, histogram.size) for labels, histogram in by_kind(*_TRANSFERS)]
    out.numbers("byways_transfer_bytes_total", "Bytes of the transfers that were timed.", sizes)


def _work(out: Exposition, proxy: Proxy, findings: Findings) -> None:
    by_slice: Counter[int] = Counter()
    by_client: Counter[int] = Counter()
    for work in list_work(proxy, findings):
        by_slice.update(dict.fromkeys(work.slices, work.queued))
        by_client[work.client] += work.queued
    out.numbers("byways_dispatches_total", "Calls of the clients' own programs.", proxy.dispatches)
    out.numbers(
        "byways_queue_depth",
        "Calls that are running or waiting on a slice.",
        [({"slice": index}, by_slice[index]) for index in range(len(proxy.fleet.slices))],
    )
    out.numbers(
        "byways_client_queue_depth",
        "A client's calls that are running or waiting.",
        [({"client": slot}, by_client[slot]) for slot in proxy.slots.values()],
    )
    out.numbers(
        "byways_clients",
        "Clients that are served, or wait their turn.",
        [({"state": "connected"}, len(proxy.slots)), ({"state": "waiting"}, len(proxy.queued))],
    )


def _time(out: Exposition, proxy: Proxy) -> None:
    sheet = proxy.time_accounting
    out.numbers(
        "byways_slice_seconds_total",
        "Seconds that a slice ran programs, or waited for something other than its clients.",
        [({"slice": i, "activity": what}, s) for (i, what), s in sheet.usage.totals.items()],
    )
    out.numbers(
        "byways_client_device_seconds_total",
        "Seconds that the programs of the last client with this number have run.",
        [({"client": client.number}, seconds) for client, seconds in sheet.by_client.items()],
    )
    out.numbers(
        "byways_client_share",
        "A client's weight.",
        [({"client": slot}, session.account.weight) for session, slot in proxy.slots.items()],
    )
    out.numbers(
        "byways_slow_host",
        "How many times slower than the others a host is that holds them up.",
        [
            ({"slice": host_slot.slice, "host": host_slot.host_in_slice}, slowness.times)
            for host_slot, slowness in sheet.slow_hosts.slow.items()
        ],
    )


def _memory(out: Exposition, proxy: Proxy, findings: Findings) -> None:
    used: list[tuple[Labels, int]] = []
    limits: list[tuple[Labels, int]] = []
    for device in proxy.fleet.topology.devices:
        labels = {"slice": device.slice, "host": device.host_in_slice, "device": device.id}
        if proxy.fleet.host_slots[device.host] in findings.usage:
            used.append((labels, findings.by_device[device.id]))
        if (limit := proxy.memory_accounting.limits[device.id]) is not None:
            limits.append((labels, limit))
    out.numbers("byways_device_memory_bytes", "Bytes of arrays on a device.", used)
    out.numbers("byways_device_memory_limit_bytes", "What a device may hold.", limits)
    out.numbers(
        "byways_client_memory_bytes",
        "Bytes of a client's arrays, over all workers.",
        [({"client": n}, findings.by_session[s.number]) for s, n in proxy.slots.items()],
    )
    out.numbers(
        "byways_memory_bytes",
        "Bytes on all workers, by what holds them.",
        [({"holder": name}, size) for name, size in findings.memory(findings.usage).items()],
    )
    states = Counter(map(published.state_of, proxy.published.trees.values()))
    out.numbers(
        "byways_published",
        "Published names.",
        [({"state": state}, states[state]) for state in published.STATES],
    )


def _repairs(out: Exposition, history: History) -> None:
    out.histograms(
        "byways_repair_seconds",
        "Seconds from a slice's loss until a client had caught up.",
        [({}, history.repairs)],
    )
    out.numbers("byways_repair_failures_total", "Repairs that failed.", history.failures)
    out.numbers("byways_repair_lost_arrays_total", "Arrays that those lost.", history.arrays_lost)
    out.numbers("byways_repair_lost_bytes_total", "Bytes that those lost.", history.bytes_lost)


def _compilation(out: Exposition, compiler: CompilerProcess) -> None:
    out.histograms(
        "byways_compile_seconds",
        "Seconds from a request for a program that was not in memory until the proxy had it.",
        [({"origin": origin.name.lower()}, compiler.times[origin]) for origin in Origin],
    )
    out.numbers(
        "byways_compile_cache_hits_total",
        "Requests for a program that a cache answered.",
        [({"cache": cache}, hits) for cache, hits in compiler.cache_hits().items()],
    )
    misses = compiler.counts[Origin.COMPILED]
    out.numbers("byways_compile_cache_misses_total", "Programs that were compiled.", misses)
    out.numbers("byways_compile_failures_total", "Programs that were refused.", compiler.failures)
    out.numbers("byways_compiling", "Programs that the compiler has now.", len(compiler.ages()))


def _membership(out: Exposition, proxy: Proxy, placement: Placement, findings: Findings) -> None:
    slices, history = list(enumerate(proxy.fleet.slices[: proxy.fleet.wanted])), placement.history
    out.numbers(
        "byways_slice_state",
        "1 for the state that a slice is in.",
        [({"slice": i, "state": state}, s.state is state) for i, s in slices for state in State],
    )
    out.numbers(
        "byways_slice_losses_total",
        "Times that a slice was lost.",
        [({"slice": index}, history.losses[index]) for index, _ in slices],
    )
    out.numbers(
        "byways_slice_placements_total",
        "Times that a slice got workers.",
        [({"slice": index}, history.placements[index]) for index, _ in slices],
    )
    out.histograms(
        "byways_slice_recovery_seconds",
        "Seconds from a slice's loss until it was placed again.",
        [({}, history.recoveries)],
    )
    if proxy.outages is not None:
        _repairs(out, history)
    silent = sum(
        host_slot.wire is not None and host_slot not in findings.usage
        for host_slot in proxy.fleet.host_slots
    )
    out.numbers("byways_silent_workers", "Workers that did not answer for this scrape.", silent)
    out.numbers(
        "byways_ready", "1 while /readyz succeeds.", proxy.availability.why_not_ready() is None
    )
    out.numbers(
        "byways_resource_manager_connected",
        "1 while the proxy has its resource manager.",
        placement.manager is not None,
    )
    out.numbers("byways_start_time_seconds", "When the proxy began, in Unix time.", history.started)
