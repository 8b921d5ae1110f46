"""Shards as plain memory: allocating, cutting and joining them, whatever their element type."""

import math
import zlib
from collections.abc import Iterable

import numpy as np

from byways.base.shapes import Box, Shape
from byways.platforms import Shard, raw_dtype
from byways.worker.buffers.pool import Pool

pool = Pool()
allocate = pool.allocate


def empty(shape: Shape, itemsize: int) -> Shard:
    return shaped(allocate(math.prod(shape) * itemsize), shape, itemsize)


def shaped(
    memory: Shard | bytes, shape: Shape, itemsize: int, strides: Shape | None = None
) -> Shard:
    """View bytes as an array. NumPy checks that there are enough of them."""
    return np.ndarray(shape, raw_dtype(itemsize), memory, strides=strides)


def cut(shard: Shard, box: Box | None) -> Shard:
    return shard[tuple(slice(*bounds) for bounds in box)] if box else shard


def copy(shard: Shard) -> Shard:
    result = empty(shard.shape, shard.itemsize)
    result[...] = shard
    return result


def dense(shard: Shard) -> Shard:
    return shard if shard.flags.c_contiguous else copy(shard)


def flat_bytes(shard: Shard, strides: Shape | None = None) -> Shard:
    """A shard's bytes: row-major, or spread out by `strides`."""
    if strides is None:
        return dense(shard).reshape(-1).view(np.uint8)
    last = sum(stride * (dim - 1) for stride, dim in zip(strides, shard.shape, strict=True))
    memory = np.zeros(last + shard.itemsize, np.uint8)
    shaped(memory, shard.shape, shard.itemsize, strides)[...] = shard
    return memory


def checksum(shards: Iterable[Shard]) -> int:
    value = 0
    for shard in shards:
        value = zlib.crc32(flat_bytes(shard).data, value) if shard.size else value
    return value


def reinterpret(
    shard: Shard, source_order: Shape | None, shape: Shape, itemsize: int, order: Shape | None
) -> Shard:
    """Read the bytes of `shard` as an array of another `shape` and `itemsize`, as a bitcast does.

    `source_order` and `order` list the axes of the shard and of the result from major to minor.
    None means row-major.
    """
    memory = flat_bytes(shard if source_order is None else shard.transpose(source_order))
    if order is None:
        return shaped(memory, shape, itemsize)
    physical = shaped(memory, tuple(shape[axis] for axis in order), itemsize)
    return physical.transpose(np.argsort(order).tolist())
