"""Reads shards of a tensor into their own memory, and converts their type on the way."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from byways.base.errors import refusal
from byways.base.shapes import Box, Shape, cut_by_grid, slices_of
from byways.ifrt.sharding import box_shape
from byways.safetensors.files import File
from byways.safetensors.header import Header


def plan_reads(
    file: File, header: Header, name: str, shards: dict[Box, np.ndarray]
) -> Iterator[Callable[[], None]]:
    """Returns functions that together read the shards of the tensor `name` from `file`.

    `shards` maps a region of the tensor (a start and stop for each axis) to the array to fill. The
    functions may run in any order, on any thread. Each reads one range of at most
    `file.read_bytes`.
    """
    tensor = header.tensors[name]
    dtype, start = tensor.dtype, header.data_start + tensor.data_offsets[0]
    assert dtype is not None
    strides, cell = _grid(tensor.shape, dtype.itemsize, file.read_bytes)

    def read(parts: list[tuple[Box, np.ndarray]]) -> None:
        bounds = tuple(
            (min(low for low, _ in axis), max(high for _, high in axis))
            for axis in zip(*(part for part, _ in parts), strict=True)
        )
        first = sum(low * stride for (low, _), stride in zip(bounds, strides, strict=True))
        last = sum((high - 1) * stride for (_, high), stride in zip(bounds, strides, strict=True))
        size, only = last + dtype.itemsize - first, parts[0][1]
        is_direct = len(parts) == 1 and (only.dtype, only.nbytes) == (dtype, size)
        memory = only.reshape(-1).view(np.uint8) if is_direct else np.empty(size, np.uint8)
        if not file.read_into(memory.data, start + first):
            raise refusal(f"{header.path} was truncated while it was being read. Load it again")
        if not is_direct:
            values = np.ndarray(box_shape(bounds), dtype, memory, strides=strides)
            for part, target in parts:
                _convert(values[slices_of(part, bounds)], target)

    cells = defaultdict(list)
    for box, shard in shards.items():
        for part in cut_by_grid(box, cell) if shard.size else ():
            index = tuple(low // size for (low, _), size in zip(part, cell, strict=True))
            cells[index].append((part, shard[slices_of(part, box)]))
    return (functools.partial(read, cells[index]) for index in sorted(cells))


def _grid(shape: Shape, itemsize: int, limit: int) -> tuple[Shape, Shape]:
    """Returns a tensor's strides in bytes, and the shape of the pieces in which to read it.

    A piece is the largest sub-array that is contiguous in the file and has at most `limit` bytes.
    """
    strides, cell, stride = [], [], itemsize
    for size in reversed(shape):
        strides.append(stride)
        cell.append(max(1, min(size, limit // max(stride, 1))))
        stride *= size
    return tuple(reversed(strides)), tuple(reversed(cell))


def _convert(source: np.ndarray, target: np.ndarray) -> None:
    if source.dtype == ml_dtypes.bfloat16 and target.dtype == np.float32:
        # Most published weights take this conversion, and a shift is twice as fast as NumPy's cast.
        np.left_shift(source.view(np.uint16), 16, out=target.view(np.uint32), dtype=np.uint32)
    else:
        np.copyto(target, source, casting="unsafe")
