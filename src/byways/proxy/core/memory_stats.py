"""Measures how much device memory is in use, and how much each device has.

The proxy knows where arrays are, but only workers know which of them share a buffer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

from byways.base.errors import Code, Failure
from byways.ifrt.sharding import DEFAULT_MEMORY
from byways.protocol import instructions as ins
from byways.protocol import reports
from byways.protocol.readings import Holding
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.proxy import Proxy

Stats = dict[str, int]


def list_holdings(proxy: Proxy) -> dict[HostSlot, list[Holding]]:
    holdings: dict[HostSlot, list[Holding]] = defaultdict(list)
    for number, session in proxy.sessions.items():
        by_device_list: dict[DeviceList, list[int]] = defaultdict(list)
        for handle, array in session.table.arrays():
            if array.sharding.memory_kind == DEFAULT_MEMORY:
                by_device_list[array.device_list].append(handle)
        for device_list, handles in by_device_list.items():
            for host, indices in device_list.hosts.items():
                devices = [device_list.devices[index] for index in indices]
                holdings[proxy.fleet.host_slots[host]].append(Holding(number, devices, handles))
    return holdings


def list_copies(proxy: Proxy) -> dict[HostSlot, dict[int, list[int]]]:
    """The handles of the safe copies that `--repair` keeps, by host and session number."""
    copies: dict[HostSlot, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, session in proxy.sessions.items():
        for copy in session.repairer.protector.snapshotter.copies() if session.repairer else ():
            for host in copy.sizes:
                copies[proxy.fleet.host_slots[host]][number].append(copy.handle)
    return copies


def count_neighbours(proxy: Proxy) -> list[int]:
    """For each host, the number of the proxy's devices on the same machine, including its own."""
    counts, machines = proxy.fleet.topology.devices_per_host, proxy.fleet.machines()
    sums: Counter[str] = Counter()
    for host, machine in machines.items():
        sums[machine] += counts[host]
    return [sums[machines[host]] if host in machines else own for host, own in enumerate(counts)]


def capacity(
    proxy: Proxy, device: int, usage: reports.Usage | None, neighbours: list[int]
) -> int | None:
    """Returns the bytes that a device can hold, or None if that is unknown.

    A CPU device with no limit gets an equal share of the machine's memory, which `usage` reports.
    `neighbours` is the result of `count_neighbours`.
    """
    topology, limit = proxy.fleet.topology, proxy.memory_accounting.limits[device]
    where = topology.all_devices[device]
    lease = proxy.fleet.slices[where.slice].lease
    own = lease.workers[where.host_in_slice].hardware.memory_limit if lease else 0
    if own and device < len(topology.devices):  # Later ids are the hosts' CPU devices.
        return min(limit or own, own)
    if limit or usage is None:
        return limit
    return usage.survey.host_memory // neighbours[where.host]


def measure(
    proxy: Proxy, asker: int, device: int, answer: Callable[[Stats | Failure], None]
) -> None:
    """Give `answer` one device's memory statistics, over all clients.

    With a memory limit, the bytes in use are the proxy's own count, which enforces that limit.
    """
    fleet, memory_accounting = proxy.fleet, proxy.memory_accounting
    if not 0 <= device < len(fleet.topology.all_devices):
        return answer(Failure.of(Code.INVALID_ARGUMENT, f"this cluster has no device {device}"))
    device_list = proxy.device_lists.of((device,))
    if loss := fleet.loss_at(device_list):
        return answer(loss)
    host_slot = fleet.host_slots[device_list.host_of[0]]

    def answered(_: None, usage: reports.Usage | Failure) -> None:
        if isinstance(usage, Failure):
            return answer(usage)
        held = [memory for memory in usage.survey.memory if memory.device == device]
        stats = {
            "bytes_in_use": sum(memory.size for memory in held),
            "num_allocs": sum(memory.buffers for memory in held),
        }
        if memory_accounting.enabled:
            stats |= {"bytes_in_use": counted, "peak_bytes_in_use": peak}
        limit = capacity(proxy, device, usage, count_neighbours(proxy))
        answer(stats | {"bytes_limit": limit or 0})

    for session in list(proxy.sessions.values()):
        session.guard(session.catch_up)
    counted, peak = memory_accounting.used[device], memory_accounting.peaks[device]
    query = proxy.queries.ask([host_slot], asker, None, answered)
    proxy.outbox.post([host_slot], ins.Measure(query, list_holdings(proxy)[host_slot]))
