"""Slice shapes, their spellings, and the numbering of virtual devices."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from byways.base.errors import BywaysError
from byways.base.tpus import TpuShape, parse_tpu

MAX_SLICES = 1024
MAX_HOSTS = 4096
MAX_DEVICES = 256
MAX_TOTAL_DEVICES = 65_536

_CPUS = re.compile(r"(?:tpu-?)?cpu[:-]([0-9]{1,6})x([0-9]{1,6})")
_UNEQUAL = re.compile(r"cpu:([0-9]{1,6}(?:\+[0-9]{1,6})+)")


def check_count(name: str, value: int, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise BywaysError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


class SliceShape(msgspec.Struct, frozen=True, array_like=True):
    """The number of hosts in a slice, and the number of devices on each host."""

    hosts: int
    devices: int
    """The number of devices on a host, or the largest number if the hosts differ."""
    each: tuple[int, ...] = ()
    """The number of devices on each host, if the hosts differ. Otherwise empty."""

    def __post_init__(self) -> None:
        check_count("hosts", self.hosts, 1, MAX_HOSTS)
        for devices in (self.devices, *self.each):
            check_count("devices", devices, 1, MAX_DEVICES)
        if self.each and len(self.each) != self.hosts:
            raise BywaysError("a slice must have a number of devices for each of its hosts")

    @classmethod
    def of(cls, counts: Sequence[int]) -> "SliceShape":
        return cls(len(counts), max(counts), tuple(counts) if len(set(counts)) > 1 else ())

    def __str__(self) -> str:
        if self.each:
            return f"{self.hosts} hosts with {'+'.join(map(str, self.each))} devices"
        return f"{plural(self.hosts, 'host')} x {plural(self.devices, 'device')}"

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of devices on each host."""
        return self.each or (self.devices,) * self.hosts

    @property
    def spelling(self) -> str:
        return "cpu:" + ("+".join(map(str, self.each)) or f"{self.hosts}x{self.devices}")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def named_tpu(topology: str | None) -> TpuShape | None:
    if topology is None or any(p.fullmatch(topology.strip().lower()) for p in (_CPUS, _UNEQUAL)):
        return None
    return parse_tpu(topology)


def parse_topology(text: str) -> SliceShape:
    """Read `cpu:HOSTSxDEVICES`, `cpu:4+2+1` for unequal hosts, or a TPU shape such as `v6e:2x4`."""
    if match := _UNEQUAL.fullmatch(text.strip().lower()):
        return SliceShape.of(list(map(int, match[1].split("+"))))
    if match := _CPUS.fullmatch(text.strip().lower()):
        return SliceShape(int(match[1]), int(match[2]))
    tpu = parse_tpu(text)
    return SliceShape(tpu.hosts, tpu.host_devices)


def choose_shape(hosts: int | None, devices: int | None, topology: str | None) -> SliceShape:
    """The slice shape that a user asked for, either as a topology or as hosts and devices."""
    if topology is None:
        return SliceShape(1 if hosts is None else hosts, 1 if devices is None else devices)
    if hosts is not None or devices is not None:
        raise BywaysError("give either a topology, or hosts and devices, not both")
    return parse_topology(topology)


def stand_in_notice(topology: str | None, platform: str = "cpu") -> str | None:
    """The notice for a user who named a TPU topology, and gets another platform's devices."""
    if topology is None or platform == "tpu" or named_tpu(topology) is None:
        return None
    shape, kind = parse_topology(topology), platform.upper()
    return f"{kind} devices stand in for {topology}: each slice is {shape}, and no TPU is used"


@dataclass(frozen=True, slots=True)
class VirtualDevice:
    """A device as clients see it, which stays the same when its worker is replaced."""

    id: int
    slice: int
    host_in_slice: int
    host: int
    """The host's number across all slices."""
    local: int


class Topology:
    """The devices that a proxy's clients see, numbered from 0 by slice and then by host."""

    def __init__(
        self,
        shapes: Sequence[SliceShape],
        accelerators: bool = False,
        tpus: Sequence[TpuShape | None] = (),
    ) -> None:
        """Number the devices of slices with these `shapes`.

        `tpus` has each slice's TPU shape, or None for a slice that the user did not give as a TPU.
        """
        check_count("slices", len(shapes), 1, MAX_SLICES)
        total = sum(sum(shape.counts) for shape in shapes)
        check_count("the number of devices in all slices", total, 1, MAX_TOTAL_DEVICES)
        self.shapes = tuple(shapes)
        self.tpus = tuple(tpus) or (None,) * len(shapes)
        self.devices: list[VirtualDevice] = []
        self.hosts_of_slice: list[range] = []
        self.devices_of_slice: list[list[VirtualDevice]] = []
        first = 0
        for index, shape in enumerate(shapes):
            self.hosts_of_slice.append(range(first, first + shape.hosts))
            for host, count in enumerate(shape.counts):
                for local in range(count):
                    device = VirtualDevice(len(self.devices), index, host, first + host, local)
                    self.devices.append(device)
            self.devices_of_slice.append(self.devices[-sum(shape.counts) :])
            first += shape.hosts
        self.devices_per_host = [count for shape in shapes for count in shape.counts]
        runs = itertools.groupby(self.devices_per_host)
        self.device_runs = [(len(list(run)), devices) for devices, run in runs]
        """`devices_per_host`, run-length encoded as (number of hosts, devices on each host)."""
        self.first_cpu = total if accelerators else 0
        """The id of the first CPU device, which is 0 in a CPU cluster. With accelerators, one CPU
        device for each accelerator is numbered after them, for colocated Python."""
        self.all_devices = self.devices + [
            replace(device, id=total + device.id) for device in self.devices[: self.first_cpu]
        ]

    def extend(self, shapes: Sequence[SliceShape]) -> None:
        """Append slices to a CPU topology. Every existing device and host keeps its number."""
        tpus = [self.tpus[-1] if shape == self.shapes[-1] else None for shape in shapes]
        vars(self).update(vars(Topology([*self.shapes, *shapes], False, [*self.tpus, *tpus])))

    def locate(self, device: VirtualDevice) -> tuple[tuple[int, int, int], int]:
        """The device's `coords` and `core_on_chip`."""
        if (tpu := self.tpus[device.slice]) is None:
            return (device.host_in_slice, device.local, 0), 0
        return tpu.locate(device.host_in_slice, device.local)
