"""Decides how a saved array is split into chunk files, and which host writes each shard."""

import math
from collections import Counter
from collections.abc import Sequence

from byways.base.shapes import Box, Shape
from byways.ifrt.sharding import box_shape

CHUNK_BYTES = 16 << 20
_MAX_OVERSPLIT = 64


def chunk_shape(
    shape: Shape, boxes: Sequence[Box], itemsize: int, limit: int = CHUNK_BYTES
) -> Shape:
    """Choose an array's chunk shape. No chunk spans two shards, so hosts never share a file."""
    chunk = [max(1, *sizes) for sizes in zip(*map(box_shape, boxes), strict=True)]
    for axis, size in enumerate(chunk):
        pieces = -(-math.prod(chunk) * itemsize // limit)
        if pieces == 1:
            break
        if size == shape[axis]:  # This axis is not sharded, so the last chunk may be short.
            chunk[axis] = -(-size // pieces)
            continue
        # An axis with no suitable divisor stays whole, to avoid thousands of tiny files.
        pieces = min(pieces, size)
        counts = range(pieces, min(pieces * _MAX_OVERSPLIT, size) + 1)
        chunk[axis] //= next((count for count in counts if size % count == 0), 1)
    return tuple(chunk)


def choose_writers(
    boxes: Sequence[Box], hosts: Sequence[int], itemsize: int, load: Counter[int]
) -> list[int]:
    """Returns the indices of the shards to write, with one replica of each part of the array.

    Shard `i` covers the region `boxes[i]`, and is on `hosts[i]`. The replica whose host has the
    fewest bytes to write so far is chosen. `load` counts those bytes by host, and is updated.
    """
    replicas: dict[Box, list[int]] = {}
    for index, box in enumerate(boxes):
        replicas.setdefault(box, []).append(index)
    chosen = []
    for box, indices in replicas.items():
        if size := math.prod(box_shape(box)):
            chosen.append(min(indices, key=lambda index: load[hosts[index]]))
            load[hosts[chosen[-1]]] += size * itemsize
    return chosen
