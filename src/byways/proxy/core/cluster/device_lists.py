"""Ordered lists of devices, and the virtual hosts that they span."""

from byways.base.errors import refusal
from byways.base.topology import Topology

_MAX_DEVICE_LISTS = 4096


class DeviceList:
    """An ordered list of devices, grouped by host. A host keeps its shards in the list's order."""

    __slots__ = ("device_mask", "devices", "host_of", "hosts", "mask", "position_of")

    def __init__(self, devices: tuple[int, ...], topology: Topology) -> None:
        count = len(topology.all_devices)
        if not devices or len(set(devices)) < len(devices):
            raise refusal(f"the device list {list(devices)} is empty or repeats a device")
        if min(devices) < 0 or max(devices) >= count:
            raise refusal(f"the devices {list(devices)} are not all among this cluster's {count}")
        self.devices = devices
        self.hosts: dict[int, list[int]] = {}
        """For each host, the indices in `devices` of the devices on that host."""
        self.host_of: list[int] = []
        self.position_of: list[int] = []
        self.device_mask = sum(1 << number for number in devices)
        self.mask = 0
        """A bit mask in which bit `i` is set if slice `i` has any of the devices."""
        for index, number in enumerate(devices):
            device = topology.all_devices[number]
            indices = self.hosts.setdefault(device.host, [])
            self.host_of.append(device.host)
            self.position_of.append(len(indices))
            indices.append(index)
            self.mask |= 1 << device.slice


class DeviceLists:
    """A bounded cache, so that the same devices usually give the same `DeviceList` object."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._known: dict[tuple[int, ...], DeviceList] = {}

    def of(self, devices: tuple[int, ...]) -> DeviceList:
        if (device_list := self._known.get(devices)) is None:
            if len(self._known) >= _MAX_DEVICE_LISTS:
                self._known.clear()
            device_list = self._known[devices] = DeviceList(devices, self.topology)
        return device_list
