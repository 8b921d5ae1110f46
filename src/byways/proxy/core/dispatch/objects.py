"""Tracks a client's colocated Python objects, so that a lost one is never silently made anew.

JAX constructs an object on each host at its first method call there, and hides the object's id in
the pickled method. So the proxy learns of objects from the processes that run the methods.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from byways.protocol import reports
from byways.protocol.colocated import LoseObjects
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.ops.ops import Function

LOST_WITH_ITS_SLICE = "its slice was lost"


@dataclass(slots=True, eq=False)
class ColocatedObject:
    """An instance of a colocated Python class, which lives in helper processes beside workers."""

    uid: int
    devices: dict[int, int] = field(default_factory=dict)
    """For each host that has the object, one of its CPU devices."""
    lost: dict[int, str] = field(default_factory=dict)
    """The hosts from which the object is gone for good, each with the reason."""


class Objects:
    """One client's colocated objects, and the functions that are known to be their methods."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.repaired = False
        """Whether `--repair` rebuilds lost objects.

        If so, it may need dropped functions, so it calls `keep_only` itself instead of `drop` doing
        so.
        """
        self.live: set[int] = set()
        """The functions that the client has called, and not yet dropped."""
        self._functions: dict[int, Function] = {}
        self.by_function: dict[int, ColocatedObject] = {}
        self.by_uid: dict[int, ColocatedObject] = {}

    def define(self, function: Function) -> None:
        self.live.add(function.number)
        self._functions[function.number] = function

    def drop(self, function: int) -> None:
        self.live.discard(function)
        if not self.repaired:
            # JAX drops a first call's function before the sidecar may have reported its object.
            self.keep_only(list(self._functions)[-64:])

    def keep_only(self, functions: Container[int]) -> list[int]:
        """Forget the functions that the client has dropped, except for `functions`.

        Returns the uids of the objects that are forgotten too, since none of their methods is left.
        """
        for number in [n for n in self._functions if n not in self.live and n not in functions]:
            del self._functions[number]
            self.by_function.pop(number, None)
        before, self.by_uid = self.by_uid, {each.uid: each for each in self.by_function.values()}
        return sorted(before.keys() - self.by_uid.keys())

    def hear(self, report: reports.Constructed) -> None:
        if (function := self._functions.get(report.function)) is None:
            return
        found = self.by_uid.setdefault(report.uid, ColocatedObject(report.uid))
        self.by_function[function.number], device_list = found, function.device_list
        for (host, indices), slot in zip(device_list.hosts.items(), report.host_slots, strict=True):
            found.devices.setdefault(host, device_list.devices[indices[0]])
            if not self.repaired and slot not in self._workers.fleet.by_number:
                self.lose(found, [host], LOST_WITH_ITS_SLICE)

    def lose_slice(self, index: int) -> None:
        for each in self.by_uid.values():
            self.lose(each, self._workers.fleet.topology.hosts_of_slice[index], LOST_WITH_ITS_SLICE)

    def lose(self, lost: ColocatedObject, hosts: Iterable[int], reason: str) -> None:
        for host in hosts:
            if host in lost.devices and host not in lost.lost:
                lost.lost[host] = reason
                self.tell_losses(host, self._workers.host_slot(host))

    def tell_losses(self, host: int, host_slot: HostSlot) -> None:
        if lost := {uid: it.lost[host] for uid, it in self.by_uid.items() if host in it.lost}:
            self._workers.post([host_slot], LoseObjects(self._workers.session, lost))
