"""Coordinates gangs. A gang is the hosts that run one client's programs on one list of devices.

The proxy tells the members when all are ready, keeps the key-value store through which they
connect, and handles a run that failed:

1. A member reports that launch *k* failed. The others are told to halt: each finishes the launches
   before *k*, and says which later ones it has *spent*, so that they cannot run again.
2. Once all have answered, all are known to live, so the error is real. Were one dead, the loss of
   its slice would have ended the gang instead, with `DATA_LOSS`.
3. They form the gang afresh, and go on after *k* and after all that any member has spent.

The workers' side is in `worker/execution/lane.py`.
"""

from collections import Counter
from collections.abc import Iterable

from byways.base.errors import Code
from byways.protocol import instructions as ins
from byways.protocol import reports
from byways.protocol.messages import encode
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.dispatch.throttle import Throttle
from byways.proxy.core.ops.arrays import Array

MAX_GANGS_PER_HOST = 12
"""The most lists of several devices on which one client stays ready to run programs, per host.

The hosts of each list form a gang, whose connections cost a dozen threads on each.
"""
MAX_RETIRING_PER_HOST = 4
"""How far a host may exceed `MAX_GANGS_PER_HOST` while old gangs finish their last runs.

A gang is the hosts that run programs on one list of devices. Past this, a new one has to wait.
"""
_LENIENCE = 2
IDLE_SECONDS = 30.0


class Gang:
    """Coordinates a gang: the hosts that run one client's programs on one list of devices.

    It tells them when all are ready, keeps the key-value store through which they connect, and has
    them all go on from the same run after an error.
    """

    def __init__(self, workers: Workers, device_list: DeviceList) -> None:
        self._session, self._workers, self.device_list = workers.session, workers, device_list
        self.number = next(workers.numbers)
        self.host_slots = workers.host_slots_of(device_list)
        self.open = True
        """Whether these hosts accept new runs under this `Gang`. False once it is ending."""
        self.over = False
        self.launches = self.unmarked = self.last_used = 0
        self.idle, self.launches_seen = 0.0, 0
        """The seconds for which no run was sent to these hosts, and `launches` at the last tick."""
        self.joined: dict[tuple[tuple[int, int], ...], bool] = {}
        """Maps each tested set of (sender, receiver) device ranks to whether NCCL has connected it.

        A device-to-device copy is made only after such a test has succeeded.
        """
        self._begin_epoch(0)
        ranks = {host: rank for rank, host in enumerate(device_list.hosts)}
        devices = [workers.fleet.topology.devices[device] for device in device_list.devices]
        members = [(ranks[device.host], device.local) for device in devices]
        numbers = [host_slot.number for host_slot in self.host_slots]
        form = ins.Form(self._session, self.number, numbers, members, list(device_list.hosts))
        workers.post(self.host_slots, form)

    def _begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._votes: list[reports.Vote] = []
        self._fault: reports.Halted | None = None
        self._spent: dict[HostSlot, int] = {}
        self._entries: dict[str, bytes] = {}
        self._readers: dict[str, list[HostSlot]] = {}
        self._parts: dict[str, dict[int, tuple[HostSlot, bytes]]] = {}

    def retire(self) -> None:
        self.open = False
        self._workers.post(self.host_slots, ins.Retire(self._session, self.number))

    def hear(self, host_slot: HostSlot, report: reports.GangReport) -> None:
        if report.epoch != self._epoch:
            return
        match report:
            case reports.Vote() if self._fault is None:
                self._count(report)
            case reports.Halted():
                self._halt(host_slot, report)
            case reports.Put() if report.count:
                self._collect(host_slot, report)
            case reports.Put():
                self._entries[report.key] = report.value
                self._tell(self._readers.pop(report.key, []), report.key)
            case reports.Get() if report.key in self._entries:
                self._tell([host_slot], report.key)
            case reports.Get():
                self._readers.setdefault(report.key, []).append(host_slot)

    def _tell(self, host_slots: list[HostSlot], key: str) -> None:
        entry = ins.Entry(self._session, self.number, self._epoch, key, self._entries[key])
        self._workers.post(host_slots, entry)

    def _collect(self, host_slot: HostSlot, put: reports.Put) -> None:
        parts = self._parts.setdefault(put.key, {})
        parts[put.index] = host_slot, put.value
        if len(parts) == put.count:
            del self._parts[put.key]
            host_slots, values = zip(*(parts[index] for index in range(put.count)), strict=True)
            entry = ins.Entry(self._session, self.number, self._epoch, put.key, encode(values))
            self._workers.post(dict.fromkeys(host_slots), entry)

    def _count(self, vote: reports.Vote) -> None:
        self._votes.append(vote)
        if len(self._votes) == len(self.host_slots):
            votes, self._votes = self._votes, []
            error = next((v.error for v in votes if v.error), None)
            endpoints = [v.endpoint for v in votes if v.endpoint]
            self._workers.post(
                self.host_slots, ins.Verdict(self._session, self.number, error, endpoints)
            )
            self.over = vote.retiring

    def _halt(self, host_slot: HostSlot, report: reports.Halted) -> None:
        self._spent[host_slot] = report.spent
        if report.error and (self._fault is None or report.launch < self._fault.launch):
            self._fault = report
            running = [host_slot for host_slot in self.host_slots if host_slot not in self._spent]
            self._workers.post(running, ins.Halt(self._session, self.number, report.launch))
        if self._fault and self._fault.error and len(self._spent) == len(self.host_slots):
            launch = max(self._fault.launch, *self._spent.values()) + 1
            resume = ins.Resume(self._session, self.number, launch, self._fault.error)
            self._workers.post(self.host_slots, resume)
            self._begin_epoch(self._epoch + 1)


class Gangs:
    """One client's gangs, each being the hosts that run its programs on one list of devices.

    A gang of several devices costs threads, so their number is limited.
    """

    def __init__(self, workers: Workers, throttle: Throttle) -> None:
        self._workers, self._throttle = workers, throttle
        self._open: dict[tuple[int, ...], Gang] = {}
        self.by_number: dict[int, Gang] = {}
        self._awaited: DeviceList | None = None
        self._forbidden: set[HostSlot] = set()

    def gang_for(self, device_list: DeviceList) -> Gang | None:
        """Returns the `Gang` of hosts that runs programs on these devices, and forms it if need be.

        Returns None while one of the hosts is in too many gangs, or is waiting to restart.
        """
        if (gang := self._open.get(device_list.devices)) is None:
            if self._forbidden and not self._forbidden.isdisjoint(
                self._workers.host_slots_of(device_list)
            ):
                return None
            if len(device_list.devices) > 1 and not self._make_room(device_list):
                self._awaited = device_list
                return None
            gang = self._open[device_list.devices] = Gang(self._workers, device_list)
            self.by_number[gang.number], self._awaited = gang, None
        return gang

    def any_on(self, host_slot: HostSlot) -> bool:
        return any(host_slot in gang.host_slots for gang in self.by_number.values())

    def forbid(self, host_slot: HostSlot, forbidden: bool) -> bool:
        """Keep this client's new runs off a host that is to restart, or allow them again.

        Forbidding also ends each `Gang` with that host after its last run. Returns whether the
        setting changed.
        """
        if forbidden == (host_slot in self._forbidden):
            return False
        self._forbidden ^= {host_slot}
        for gang in [
            gang for gang in self._open.values() if forbidden and host_slot in gang.host_slots
        ]:
            self._retire(gang)
        return True

    def retire_on(self, host_slot: HostSlot) -> None:
        """Free a host's threads, by ending each multi-device `Gang` on it after its last run.

        Each forms again when a program next runs on its devices.
        """
        for gang in _multi_device(self._open.values()):
            if host_slot in gang.host_slots:
                self._retire(gang)

    def tick(self, elapsed: float, arrays: Iterable[tuple[int, Array]]) -> None:
        """End each multi-device `Gang` that has been idle for `IDLE_SECONDS`, to free its threads.

        One stays if any of the client's `arrays` is on its devices, since that keeps the threads
        anyway.
        """
        gangs = _multi_device(self._open.values())
        for gang in gangs:
            gang.idle = gang.idle + elapsed if gang.launches == gang.launches_seen else 0.0
            gang.launches_seen = gang.launches
        # A run is held because its hosts have too many gangs. The gangs that are retiring may never
        # end, so retire one more.
        if device_list := self._awaited:
            self._awaited = None
            for gang in [
                g for g in gangs if not device_list.hosts.keys().isdisjoint(g.device_list.hosts)
            ][:1]:
                self._retire(gang)
        if idle := [gang for gang in gangs if gang.open and gang.idle >= IDLE_SECONDS]:
            used = {array.device_list.devices for _, array in arrays}
            for gang in idle:
                gang.idle = 0.0
                if gang.device_list.devices not in used:
                    self._retire(gang)

    def _make_room(self, device_list: DeviceList) -> bool:
        gangs = _multi_device(self._open.values())
        counts = _count_by_host(gangs)
        for gang in gangs:
            if any(
                h in device_list.hosts and counts[h] >= MAX_GANGS_PER_HOST
                for h in gang.device_list.hosts
            ):
                counts.subtract(gang.device_list.hosts.keys())
                self._retire(gang)
        counts = _count_by_host(_multi_device(self.by_number.values()))
        most, limit = (
            max(counts[h] for h in device_list.hosts),
            MAX_GANGS_PER_HOST + MAX_RETIRING_PER_HOST,
        )
        return not self._throttle.exceeds(most + 1, limit, _LENIENCE)

    def _retire(self, gang: Gang) -> None:
        self._open.pop(gang.device_list.devices).retire()

    def hear(self, host_slot: HostSlot, report: reports.GangReport) -> None:
        if gang := self.by_number.get(report.gang):
            gang.hear(host_slot, report)
            if gang.over:
                del self.by_number[gang.number]

    def lose(self, slices: int) -> None:
        """Forget each `Gang` with a host on any of the slices in the bit mask `slices`.

        Workers end those gangs by themselves, after a loss or an interrupt.
        """
        for gang in list(self.by_number.values()):
            if gang.device_list.mask & slices:
                del self.by_number[gang.number]
                if gang.open:
                    gang.open = False
                    del self._open[gang.device_list.devices]


def ran_short(report: reports.GangReport) -> bool:
    """Whether a report says that its host ran out of file descriptors or threads.

    No error code tells that apart, so this looks for the message's advice about `ulimit`.
    """
    error = report.error if isinstance(report, reports.Vote | reports.Halted) else None
    return bool(error and error.code == Code.RESOURCE_EXHAUSTED and "ulimit" in error.message)


def _multi_device(gangs: Iterable[Gang]) -> list[Gang]:
    """Returns those of `gangs` that have more than one device, the least recently used first."""
    multi_device = (gang for gang in gangs if len(gang.device_list.devices) > 1)
    return sorted(multi_device, key=lambda gang: gang.last_used)


def _count_by_host(gangs: Iterable[Gang]) -> Counter[int]:
    return Counter(host for gang in gangs for host in gang.device_list.hosts)
