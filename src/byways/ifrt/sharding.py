"""Which part of an array each device holds."""

import dataclasses
import functools
import itertools
import math
from dataclasses import dataclass

from byways.base.errors import Code, refusal
from byways.base.shapes import Box, Shape
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.layout import read_shape

DEFAULT_MEMORY = "device"
HOST_MEMORY = "unpinned_host"
MEMORY_KINDS = (DEFAULT_MEMORY, "pinned_host", HOST_MEMORY)

_REPLICATED, _MAXIMAL, _TILED, _MANUAL, _UNREDUCED = 0, 1, 3, 4, 6


@dataclass(frozen=True, slots=True)
class Tiling:
    """A grid of tiles over the array."""

    counts: Shape
    """The number of tiles along each dimension. Empty if every device holds the whole extent."""
    tiles: tuple[Shape, ...]
    """Each device's position in the grid of tiles."""
    partial: bool = False
    """Whether devices with the same tile may hold different values (manual or unreduced axes)."""


WHOLE = Tiling((), ())


@dataclass(frozen=True, slots=True)
class Sharding:
    """The devices that hold an array, and how the array is divided among them."""

    devices: tuple[int, ...]
    memory_kind: str = DEFAULT_MEMORY
    tiling: Tiling | None = WHOLE
    shapes: tuple[Shape, ...] | None = None
    """The shards' shapes, for a sharding that gives them and has no tiling."""

    @property
    def replicated(self) -> bool:
        tiling = self.tiling
        return tiling is not None and not tiling.partial and math.prod(tiling.counts) == 1

    def moved(self, devices: tuple[int, ...], memory_kind: str) -> "Sharding":
        if len(devices) != len(self.devices):
            raise refusal(f"cannot copy {len(self.devices)} shards to {len(devices)} devices")
        return dataclasses.replace(self, devices=devices, memory_kind=memory_kind)

    def shard_shapes(self, shape: Shape) -> tuple[Shape, ...]:
        if self.shapes is not None:
            return self.shapes
        if self.tiling is None:
            raise refusal("an opaque sharding does not tell the shapes of its shards")
        if not self.tiling.counts:
            return (shape,) * len(self.devices)
        return _shard_shapes(self.tiling, shape)

    def boxes(self, shape: Shape) -> tuple[Box, ...]:
        if self.tiling is None or self.tiling.partial:
            raise refusal("cannot reshard an array whose shards are not plain parts of it")
        if not self.tiling.counts:
            return (tuple((0, dim) for dim in shape),) * len(self.devices)
        return _boxes(self.tiling, shape)


@functools.lru_cache(1024)
def _boxes(tiling: Tiling, shape: Shape) -> tuple[Box, ...]:
    if len(tiling.counts) != len(shape):
        raise refusal(f"a sharding of rank {len(tiling.counts)} does not fit shape {shape}")
    steps = [-(-dim // count) for dim, count in zip(shape, tiling.counts, strict=True)]
    return tuple(
        tuple(
            (min(at * step, dim), min((at + 1) * step, dim))
            for at, step, dim in zip(tile, steps, shape, strict=True)
        )
        for tile in tiling.tiles
    )


@functools.lru_cache(1024)
def _shard_shapes(tiling: Tiling, shape: Shape) -> tuple[Shape, ...]:
    return tuple(map(box_shape, _boxes(tiling, shape)))


def box_shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def read_memory_kind(kind: str) -> str:
    if kind and kind not in MEMORY_KINDS:
        raise refusal(f"unknown memory kind {kind!r}; devices have {', '.join(MEMORY_KINDS)}")
    return kind or DEFAULT_MEMORY


def read_tiling(op: pb.OpSharding, devices: int) -> Tiling:
    if op.HasField("named_sharding"):
        raise refusal("Byways does not read XLA's named shardings", Code.UNIMPLEMENTED)
    if op.type in (_REPLICATED, _MAXIMAL):
        return WHOLE
    if op.type in (_MANUAL, _UNREDUCED):
        return Tiling((), (), partial=True)
    dims = tuple(op.tile_assignment_dimensions)
    rank = len(dims) - (1 if op.replicate_on_last_tile_dim else len(op.last_tile_dims))
    if op.type != _TILED or rank < 0 or min(dims, default=1) < 1 or math.prod(dims) != devices:
        raise refusal(f"a sharding with tiles {dims} does not fit {devices} devices")
    assignment = list(op.tile_assignment_devices) or _iota(op, devices)
    if sorted(assignment) != list(range(devices)):
        raise refusal("a sharding does not give each of its devices one tile")
    places = dict(zip(assignment, itertools.product(*map(range, dims)), strict=True))
    tiles = tuple(places[device][:rank] for device in range(devices))
    return Tiling(dims[:rank], tiles, any(kind != _REPLICATED for kind in op.last_tile_dims))


def _iota(op: pb.OpSharding, devices: int) -> list[int]:
    """Expand XLA's compact "iota" form of a tile assignment, or return [] if it is invalid.

    The result is `arange(devices).reshape(dims).transpose(permutation).ravel()`.
    """
    dims, permutation = list(op.iota_reshape_dims), list(op.iota_transpose_perm)
    fits = min(dims, default=1) > 0 and math.prod(dims) == devices
    if not fits or sorted(permutation) != list(range(len(dims))):
        return []
    strides = [math.prod(dims[axis + 1 :]) for axis in range(len(dims))]
    axes = (range(0, dims[axis] * strides[axis], strides[axis]) for axis in permutation)
    return [sum(offsets) for offsets in itertools.product(*axes)]


def read_sharding(sharding: pb.Sharding) -> Sharding:
    serialized = sharding.serialized_sharding
    return _read_sharding(serialized.type_name, serialized.data)


@functools.lru_cache(4096)
def _read_sharding(type_name: str, data: bytes) -> Sharding:
    match type_name.removeprefix("xla::ifrt::"):
        case "SingleDeviceSharding":
            single = pb.SingleDeviceSharding.FromString(data)
            return Sharding((single.device_id,), read_memory_kind(single.memory_kind))
        case "HloSharding":
            hlo = pb.HloSharding.FromString(data)
            devices = tuple(hlo.devices.device_ids)
            tiling = read_tiling(hlo.xla_op_sharding, len(devices))
            return Sharding(devices, read_memory_kind(hlo.memory_kind), tiling)
        case "ConcreteEvenSharding":
            even = pb.ConcreteEvenSharding.FromString(data)
            devices, kind = tuple(even.devices.device_ids), read_memory_kind(even.memory_kind)
            if even.is_fully_replicated or (len(devices) == 1 and even.shape == even.shard_shape):
                return Sharding(devices, kind)
            shapes = (read_shape(even.shard_shape.dims),) * len(devices)
            return Sharding(devices, kind, None, shapes)
        case "ConcreteSharding":
            concrete = pb.ConcreteSharding.FromString(data)
            devices = tuple(concrete.devices.device_ids)
            shapes = tuple(read_shape(shape.dims) for shape in concrete.shard_shapes)
            if len(shapes) != len(devices):
                raise refusal(f"a sharding has {len(shapes)} shapes for {len(devices)} devices")
            return Sharding(devices, read_memory_kind(concrete.memory_kind), None, shapes)
        case "OpaqueSharding":
            opaque = pb.OpaqueSharding.FromString(data)
            devices = tuple(opaque.devices.device_ids)
            return Sharding(devices, read_memory_kind(opaque.memory_kind), None)
    raise refusal(f"Byways does not know the sharding type {type_name}", Code.UNIMPLEMENTED)


def result_sharding(
    devices: tuple[int, ...], memory_kind: str, op: pb.OpSharding | None, shard: Shape
) -> tuple[Shape, pb.Sharding]:
    """The whole shape and the sharding of a program's result, from one device's part of it."""
    listed = pb.DeviceList(device_ids=devices)
    message: pb.SingleDeviceSharding | pb.HloSharding | pb.ConcreteEvenSharding
    shape = shard
    if len(devices) == 1:
        message = pb.SingleDeviceSharding(device_id=devices[0], memory_kind=memory_kind)
    elif op is not None:
        if counts := read_tiling(op, len(devices)).counts:
            shape = tuple(dim * count for dim, count in zip(shard, counts, strict=True))
        message = pb.HloSharding(devices=listed, xla_op_sharding=op, memory_kind=memory_kind)
    else:  # Replicas of a program that was not partitioned each have a result of their own.
        dims = pb.Shape(dims=shard)
        message = pb.ConcreteEvenSharding(
            devices=listed, shape=dims, shard_shape=dims, memory_kind=memory_kind
        )
    serialized = pb.Serialized(
        type_name=f"xla::ifrt::{type(message).__name__}", data=message.SerializeToString()
    )
    return shape, pb.Sharding(serialized_sharding=serialized)
