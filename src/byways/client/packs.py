"""Groups small arrays into packs, which are byte arrays that travel in one transfer.

A pack is two-dimensional: row N holds the Nth shard of each of its arrays ("leaves"), not counting
replicas. jaxlib then needs one RPC for each row, instead of one for each shard of each array.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Value = npt.NDArray[Any]

MAX_SHARD_BYTES = 256 << 10
"""The largest shard size at which an array is joined with others for one transfer.

Above it, copying the array into the shared buffer costs more than the RPC that it saves.
"""
MAX_BYTES = 64 << 20
MAX_LEAVES = 4096


@dataclass(frozen=True, slots=True, eq=False)
class Spread:
    """A list of devices, and which of them hold the same shard of an array.

    Arrays can travel in the same pack only if they have the same `Spread`.
    """

    devices: tuple[Any, ...]
    holders: tuple[int, ...]
    """For each shard, not counting replicas, the index in `devices` of its first holder."""
    rows: tuple[int, ...]
    """For each of `devices`, the number of the shard that it holds. Replicas share a number."""

    @property
    def upload_rpcs(self) -> int:
        """How many RPCs the stock client needs to upload an array that is spread in this way."""
        return len(self.devices) if len(self.holders) > 1 else 1


@dataclass(frozen=True, slots=True, eq=False)
class Leaf:
    """Describes an array's type and shards, for the plugin's uploads and fetches."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    weak_type: bool
    sharding: Any
    spread: Spread
    indices: tuple[tuple[slice, ...], ...]
    """For each shard, not counting replicas, the Python slices that cut it from the whole array."""
    shard_shape: tuple[int, ...]
    shard_bytes: int

    @property
    def small(self) -> bool:
        return self.shard_bytes <= MAX_SHARD_BYTES


def divide(sharding: Any, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """Find the distinct shards of an array with this sharding and shape.

    Returns, for each device, the number of the shard that it holds, and for each shard, the slices
    that select it from the array.
    """
    by_bounds: dict[object, tuple[int, Any]] = {}
    rows = tuple(
        by_bounds.setdefault(tuple((s.start, s.stop) for s in index), (len(by_bounds), index))[0]
        for index in sharding.devices_indices_map(shape).values()
    )
    return rows, tuple(index for _, index in by_bounds.values())


def group(leaves: Iterable[tuple[int, Leaf]]) -> Iterator[dict[int, Leaf]]:
    """Split arrays into groups, each of which can be joined into one byte array for a transfer.

    The caller numbers the arrays, and each group maps those numbers to the arrays' descriptions. A
    large array gets a group to itself.
    """
    filling: dict[Spread, tuple[dict[int, Leaf], int]] = {}
    for number, leaf in leaves:
        if not leaf.small:
            yield {number: leaf}
            continue
        members, size = filling.pop(leaf.spread, ({}, 0))
        members[number] = leaf
        size += leaf.shard_bytes * len(leaf.indices)
        if size >= MAX_BYTES or len(members) >= MAX_LEAVES:
            yield members
        else:
            filling[leaf.spread] = members, size
    yield from (members for members, _ in filling.values())


def _shards(rows: Value, leaves: Sequence[Leaf]) -> Iterator[Value]:
    """For each array in the pack `rows`, a view of its shards, stacked along a new first axis."""
    start = 0
    for leaf in leaves:
        part, start = rows[:, start : start + leaf.shard_bytes], start + leaf.shard_bytes
        yield part.view(leaf.dtype).reshape(len(rows), *leaf.shard_shape)


def pack(leaves: Sequence[Leaf], values: Sequence[Value]) -> Value:
    count = len(leaves[0].indices)
    rows = np.empty((count, sum(leaf.shard_bytes for leaf in leaves)), np.uint8)
    for leaf, value, shards in zip(leaves, values, _shards(rows, leaves), strict=True):
        for row, index in enumerate(leaf.indices):
            shards[row] = value[index]
    return rows


def unpack(leaves: Sequence[Leaf], rows: Value) -> Iterator[Value]:
    for leaf, shards in zip(leaves, _shards(rows, leaves), strict=True):
        value = np.empty(leaf.shape, leaf.dtype)
        for row, index in enumerate(leaf.indices):
            value[index] = shards[row]
        value.flags.writeable = False
        yield value
