"""Where the safe copies of an array are, and where more should go.

A *piece* is what one shard holds. Replicas hold the same piece, so they are copies of each other.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from byways.base.errors import Failure
from byways.base.topology import Topology
from byways.proxy.core.ops.arrays import Array, Part

_MAX_REMEMBERED = 1024
SMALL_BYTES = 1 << 20
"""A shard of up to this many bytes is copied so that it is on three slices instead of two.

A training job's small arrays, such as its batches and its data loader's state, then survive the
loss of any two slices at once.
"""
Placing = tuple[tuple[int, int], ...]
"""Where a safe copy goes: pairs of a device, and the index of the shard that it is to hold."""


@dataclass(slots=True, eq=False)
class Copy:
    """One safe copy of some or all of an array's shards, in the host memory beside some devices."""

    handle: int
    array: Array
    pieces: Sequence[int]
    sizes: Mapping[int, int]
    """The bytes that the copy takes on each host."""
    intact: int = 0
    """A bit for each slice on which the copy is known to be complete."""


@functools.lru_cache(_MAX_REMEMBERED)
def pieces_of(array: Array) -> Sequence[int]:
    """For each of an array's shards, the index of the first shard that has the same contents."""
    tiling, count = array.sharding.tiling, len(array.device_list.devices)
    if tiling is None or tiling.partial:
        return range(count)
    firsts: dict[tuple[int, ...], int] = {}
    return [firsts.setdefault(tile, at) for at, tile in enumerate(tiling.tiles or [()] * count)]


@dataclass(slots=True, eq=False)
class ArraySnapshot:
    """The snapshot of one array: its copies in the workers' memory, or its files in storage."""

    handle: int
    array: Array
    urgent: bool
    """Whether the array is copied at once, instead of at the next periodic snapshot.

    One reason is that running its op again might give another value.
    """
    copies: list[Copy] = field(default_factory=list)
    in_scratch: bool = False
    """Whether the snapshot has been written to files in storage. If so, `copies` is empty."""
    files: str = ""
    """The prefix of the snapshot's file names.

    Each attempt to write them has a new prefix, since the workers of an earlier attempt may still
    be writing.
    """
    for_storage: bool = False
    """Whether the snapshot must be written to files, even if another slice could hold it."""
    failure: Failure | None = None
    """The error that the array itself has instead of a value, if any. It then has no copies."""
    safe: bool = False
    """Whether copying has ended, so that the ops which made the array need no longer be kept."""

    def key(self, piece: int) -> str:
        """The prefix of the names of the files that hold one of the array's distinct shards."""
        return f"{self.files}.{piece}"

    @property
    def pieces(self) -> Sequence[int]:
        return pieces_of(self.array)


class Route(NamedTuple):
    """How to make one more copy of an array."""

    placing: Placing
    sources: list[tuple[int, int]]
    """Where to read each shard of the new copy: an index into the snapshot's existing `copies`, and
    the index of a shard within that copy."""


class Holders:
    """An index of the devices and slices that have an intact copy of each of an array's shards."""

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
        """Yields each distinct shard's index, with one of its copies to write to storage.

        The choice varies from array to array, so that no single host writes them all.
        """
        turn = self._snapshot.handle
        return ((piece, parts[turn % len(parts)]) for piece, parts in self._parts.items())

    def nearest(self, piece: int, device: int) -> Part:
        host, parts = self._topology.all_devices[device].host, self._parts[piece]
        near = self._near.get((piece, "device", device)) or self._near.get((piece, "host", host))
        return near or parts[device % len(parts)]

    def shortfall(self, target_slices: Sequence[int]) -> list[Route]:
        """Plan the further copies that put each distinct shard on enough of these slices."""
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
        order = {copy.handle: n for n, copy in enumerate(self._snapshot.copies)}
        routes = []
        for copy in copies:
            parts = (self.nearest(piece, device) for device, piece in copy.items())
            routes.append(Route(tuple(copy.items()), [(order[p.handle], p.shard) for p in parts]))
        return routes
