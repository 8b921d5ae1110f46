"""What the proxy knows of an array: its shape, sharding and devices, but never its bytes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from byways.base.shapes import Box, Shape
from byways.ifrt import dtypes
from byways.ifrt.layout import AxisOrder
from byways.ifrt.sharding import DEFAULT_MEMORY, Sharding
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.cluster.memory_accounting import Charge


@dataclass(frozen=True, slots=True, eq=False)
class Array:
    """An array's type, shape, sharding and devices.

    Descriptions compare by identity, which is fast: all runs of a program share the same ones.
    """

    dtype: dtypes.DType
    shape: Shape
    sharding: Sharding
    device_list: DeviceList
    shard_shapes: tuple[Shape, ...]
    order: AxisOrder
    program: str | None = None
    """The name of the program that made the array."""

    def shard_bytes(self, index: int) -> int:
        return math.prod(self.shard_shapes[index]) * self.dtype.itemsize

    def charges(self) -> list[Charge]:
        if self.sharding.memory_kind != DEFAULT_MEMORY:
            return []
        return [
            Charge(device, -(-math.prod(shape) * self.dtype.bits // 8))
            for device, shape in zip(self.device_list.devices, self.shard_shapes, strict=True)
        ]


class Part(NamedTuple):
    """The region `box` of one shard of an existing array, to be copied to `into` of a new shard.

    None stands for the whole shard.
    """

    handle: int
    array: Array
    shard: int
    box: Box | None = None
    into: Box | None = None
