"""Where the safe copies of an array are, and where more should go.

A *piece* is what one shard holds. Replicas hold the same piece, so they are copies of each other.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from byways.base.errors import Failure
from byways.base.topology import Topology
from byways.ifrt.sharding import Sharding
from byways.proxy.core.cluster.device_lists import DeviceLists
from byways.proxy.core.ops.arrays import Array, Part

HOST_MEMORY = "unpinned_host"
SMALL_BYTES = 1 << 20
"""A piece up to this size goes to three slices. With replicated weights, a program's batches and
its loader's state then outlive the loss of any two slices at once."""


@dataclass(slots=True, eq=False)
class Copy:
    """Pieces of an array, in the host memory of some devices."""

    handle: int
    array: Array
    pieces: Sequence[int]
    intact: int = 0
    """A bit for each slice on which the copy is known to be complete."""

    def sizes(self) -> Counter[int]:
        """The bytes that the copy takes on each host."""
        sizes: Counter[int] = Counter()
        for at, host in enumerate(self.array.device_list.host_of):
            sizes[host] += self.array.shard_bytes(at)
        return sizes


@dataclass(eq=False)
class ArraySnapshot:
    handle: int
    array: Array
    urgent: bool
    """Whether a replay of the array's op is unsafe, so that the array is copied at once."""
    copies: list[Copy] = field(default_factory=list)
    in_scratch: bool = False
    """Whether the snapshot is in the scratch location, instead of in `copies`."""
    files: int = 0
    """The number in the snapshot's file names. Each attempt has its own: old writers may go on."""
    failure: Failure | None = None
    """The array's own error."""
    safe: bool = False
    """Whether the array is as safe as it can be made, so that the log can drop its ops."""

    def key(self, piece: int) -> str:
        """The name of a piece's file in the scratch location."""
        return f"{self.files}.{piece}"

    @functools.cached_property
    def pieces(self) -> Sequence[int]:
        """For each shard, its piece: the index of the first shard with the same contents."""
        tiling, count = self.array.sharding.tiling, len(self.array.device_list.devices)
        if tiling is None or tiling.partial:
            return range(count)
        firsts: dict[tuple[int, ...], int] = {}
        return [firsts.setdefault(tile, at) for at, tile in enumerate(tiling.tiles or [()] * count)]


class Holders:
    """An index of where the intact copies of one array's pieces are."""

    def __init__(self, snapshot: ArraySnapshot, topology: Topology) -> None:
        self._snapshot, self._topology, self._pieces = snapshot, topology, snapshot.pieces
        self._parts: dict[int, list[Part]] = {piece: [] for piece in self._pieces}
        self._near: dict[tuple[int, str, int], Part] = {}
        self._slices = dict.fromkeys(self._pieces, 0)
        for copy in snapshot.copies:
            for at, piece in enumerate(copy.pieces):
                device = topology.all_devices[copy.array.device_list.devices[at]]
                if copy.intact >> device.slice & 1:
                    part = Part(copy.handle, copy.array, at)
                    self._parts[piece].append(part)
                    self._near[piece, "device", device.id] = part
                    self._near[piece, "host", device.host] = part
                    self._slices[piece] |= 1 << device.slice

    @property
    def whole(self) -> bool:
        return all(self._slices.values())

    def one_of_each(self) -> Iterator[tuple[int, Part]]:
        """Yields one copy of each piece. The choice varies by array, so no host writes them all."""
        turn = self._snapshot.handle
        return ((piece, parts[turn % len(parts)]) for piece, parts in self._parts.items())

    def nearest(self, piece: int, device: int) -> Part:
        host, parts = self._topology.all_devices[device].host, self._parts[piece]
        near = self._near.get((piece, "device", device)) or self._near.get((piece, "host", host))
        return near or parts[device % len(parts)]

    def shortfall(self, target_slices: Sequence[int]) -> list[dict[int, int]]:
        """Plan copies that put each piece on enough of these slices. Each maps device to piece."""
        topology, mask = self._topology, sum(1 << index for index in target_slices)
        copies: list[dict[int, int]] = []
        for piece, slices in self._slices.items():
            wanted = 3 if self._snapshot.array.shard_bytes(piece) <= SMALL_BYTES else 2
            lacking = min(wanted, len(target_slices)) - (slices & mask).bit_count()
            if lacking <= 0:
                continue
            own = topology.all_devices[self._snapshot.array.device_list.devices[piece]]
            rank = own.id - topology.devices_of_slice[own.slice][0].id
            others = sorted(
                target_slices, key=lambda index: (index - own.slice) % len(topology.shapes)
            )
            for index in [index for index in others if not slices >> index & 1][:lacking]:
                devices = topology.devices_of_slice[index]
                device = devices[rank % len(devices)].id
                if (copy := next((each for each in copies if device not in each), None)) is None:
                    copies.append(copy := {})
                copy[device] = piece
        return copies


def describe_copy(
    snapshot: ArraySnapshot, handle: int, pieces: dict[int, int], device_lists: DeviceLists
) -> Copy:
    """Describe a new copy in host memory. `pieces` maps each device to the piece that it holds."""
    array, devices = snapshot.array, tuple(pieces)
    shapes = tuple(array.shard_shapes[piece] for piece in pieces.values())
    sharding = Sharding(devices, HOST_MEMORY, None, shapes)
    described = Array(array.dtype, array.shape, sharding, device_lists.of(devices), shapes, None)
    return Copy(handle, described, list(pieces.values()))
