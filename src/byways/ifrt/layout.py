"""Shapes, and how their elements lie in memory."""

import math
import re
from collections.abc import Sequence

from byways.base.errors import Code, refusal
from byways.base.shapes import Shape
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.dtypes import DType

MAX_RANK = 64
MAX_ELEMENTS = 1 << 56

AxisOrder = tuple[int, ...] | None
"""An array's dimensions from major to minor, or None for row-major."""
TileShapes = tuple[tuple[int, ...], ...]
"""The shapes of the tiles, outermost first, in which a TPU keeps an array."""

_LAYOUT_TEXT = re.compile(rb"\{([0-9]{1,2}(?:,[0-9]{1,2})*)?(?::.*)?\}")


def read_shape(dims: Sequence[int]) -> Shape:
    shape = tuple(dims)
    if len(shape) > MAX_RANK:
        raise refusal(f"an array has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise refusal(f"{shape} is not a possible shape")
    return shape


def order_of(minor_to_major: Sequence[int]) -> AxisOrder:
    order = tuple(minor_to_major)[::-1]
    natural = tuple(range(len(order)))
    if tuple(sorted(order)) != natural:
        raise refusal(f"the layout {list(minor_to_major)} does not name each dimension once")
    return None if order == natural else order


def parse_layout(text: bytes) -> AxisOrder:
    """Read a layout in XLA's spelling, such as `{0,1:E(4)}`."""
    match = _LAYOUT_TEXT.fullmatch(text)
    if match is None:
        raise refusal(f"unreadable layout {text[:80]!r}")
    return order_of([int(dim) for dim in match[1].split(b",")] if match[1] else [])


def read_layout(layout: pb.Layout) -> AxisOrder:
    kind, data = layout.serialized_layout.type_name, layout.serialized_layout.data
    if not kind:
        return None
    if kind == "xla::ifrt::PjRtLayout":
        return order_of(pb.PjRtLayout.FromString(data).xla_layout.minor_to_major)
    if kind == "xla::ifrt::CompactLayout":
        return order_of(pb.CompactLayout.FromString(data).major_to_minor[::-1])
    raise refusal(f"Byways does not know the layout type {kind}", Code.UNIMPLEMENTED)


def tile_shapes_of(layout: pb.XlaLayout) -> TileShapes:
    return tuple(tuple(tile.dimensions) for tile in layout.tiles)


def write_layout(layout: pb.XlaLayout) -> bytes:
    """Write a layout in XLA's spelling, such as `{1,0:T(8,128)(2,1)}`."""

    def listed(numbers: Sequence[int]) -> str:
        return ",".join(map(str, numbers))

    tiles = "".join(f"({listed(tile)})" for tile in tile_shapes_of(layout))
    bits = layout.element_size_in_bits
    details = f"T{tiles}" * bool(tiles) + f"E({bits})" * bool(bits)
    return f"{{{listed(layout.minor_to_major)}{':' * bool(details)}{details}}}".encode()


def default_layout(dtype: DType, rank: int) -> bytes:
    """The row-major layout that CPUs, GPUs and plain host memory use by default."""
    bits = dtype.bits if dtype.bits < 8 else 0
    return write_layout(pb.XlaLayout(minor_to_major=range(rank)[::-1], element_size_in_bits=bits))


def tensor_type(dtype: DType, shape: Shape) -> str:
    """MLIR's name for the type of such an array."""
    if match := re.fullmatch(r"(u?i|b?f)(?:nt|loat)([0-9]+)_?(.*)", dtype.name):
        element = match[1] + match[2] + match[3].upper()
    else:
        element = "i1" if dtype.name == "bool" else f"complex<f{dtype.bits // 2}>"
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def identity_program(dtype: DType, shape: Shape) -> bytes:
    """An identity function in MLIR. Compiling it shows a TPU's default layout for this shape."""
    tensor = tensor_type(dtype, shape)
    return f"func.func @main(%x: {tensor}) -> {tensor} {{ return %x : {tensor} }}".encode()


def read_strides(itemsize: int, shape: Shape, strides: Sequence[int]) -> tuple[Shape | None, int]:
    """A host buffer's strides (None if it is dense and row-major), and its size in bytes."""
    dense = itemsize * math.prod(shape)
    if not strides or not dense:
        return None, dense
    if len(strides) != len(shape):
        raise refusal(f"strides {list(strides)} do not fit shape {shape}")
    size, natural = itemsize, True
    for dim, stride in zip(shape[::-1], strides[::-1], strict=True):
        if dim > 1:
            if stride <= 0 or stride % itemsize:
                raise refusal(f"strides {list(strides)} must be positive multiples of {itemsize}")
            natural = natural and stride == size
            size += stride * (dim - 1)
    # The stride of a dimension of size 1 may be anything.
    steps = tuple(stride if dim > 1 else 0 for dim, stride in zip(shape, strides, strict=True))
    return None if natural else steps, size
