"""Plans a copy between GPU hosts as collective permutes, and writes the programs for those."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from byways.base.shapes import Box, Shape
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.dtypes import DType
from byways.ifrt.layout import tensor_type
from byways.ifrt.sharding import box_shape
from byways.protocol.messages import encode
from byways.protocol.programs import Binary, Signature, Slot, Source
from byways.proxy.core.ops.arrays import Part
from byways.proxy.core.ops.ops import Move

Pairs = tuple[tuple[int, int], ...]
PieceKey = tuple[int, int, int, Box | None]
"""Identifies a piece of an array that is sent to a host.

It holds that host, the array's handle, the shard's index, and the region of it (None for all).
"""


def piece_key(host: int, part: Part) -> PieceKey:
    return host, part.handle, part.shard, part.box


@dataclass(slots=True)
class Permute:
    """One collective permute, which moves equally shaped pieces of arrays between devices.

    A device sends at most one piece, and gets at most one.
    """

    shape: Shape
    sent: dict[int, Part] = field(default_factory=dict)
    """For each sending device, the part of an array that it sends."""
    received: dict[int, tuple[int, PieceKey]] = field(default_factory=dict)
    """For each receiving device, the device that sends to it, and the piece that it gets."""

    def pairs(self, devices: Sequence[int]) -> Pairs:
        ranks = {device: rank for rank, device in enumerate(devices)}
        return tuple((ranks[sender], ranks[to]) for to, (sender, _) in self.received.items())


def plan_permutes(op: Move, most: int) -> list[Permute] | None:
    """Plan the collective permutes that bring each host, once, the pieces of `op` that it lacks.

    Returns None if that takes more than `most` permutes.
    """
    permutes: list[Permute] = []
    planned: set[PieceKey] = set()
    places = op.array.device_list
    for receiver, host, parts in zip(places.devices, places.host_of, op.shards, strict=True):
        for part in parts:
            origin, piece = part.array.device_list, piece_key(host, part)
            if origin.host_of[part.shard] == host or piece in planned:
                continue
            planned.add(piece)
            sender = origin.devices[part.shard]
            shape = box_shape(part.box) if part.box else part.array.shard_shapes[part.shard]
            for permute in permutes:
                is_free = sender not in permute.sent and receiver not in permute.received
                if is_free and permute.shape == shape:
                    break
            else:
                if len(permutes) == most:
                    return None
                permutes.append(permute := Permute(shape))
            permute.sent[sender], permute.received[receiver] = part, (sender, piece)
    return permutes


def permute_program(
    dtype: DType, shape: Shape, devices: int, pairs: Pairs
) -> tuple[Signature, bytes]:
    """Returns the signature and the encoded `Binary` of a program that runs a collective permute.

    The binary holds only source, which the GPU workers compile themselves.
    """
    tensor, listed = tensor_type(dtype, shape), [list(pair) for pair in pairs]
    module = (
        f"module @transfer {{ func.func @main(%x: {tensor}) -> {tensor} {{ "
        f'%y = "stablehlo.collective_permute"(%x) {{source_target_pairs = dense<{listed}> : '
        f"tensor<{len(pairs)}x2xi64>}} : ({tensor}) -> {tensor} return %y : {tensor} }} }}"
    )
    options = pb.CompileOptions(
        executable_build_options={
            "num_replicas": devices,
            "num_partitions": 1,
            "device_ordinal": -1,
        }
    )
    source = Source(module.encode(), options.SerializeToString(), devices, 1)
    slots = (Slot(dtype.name, shape, None),)
    binary = Binary(source, b"", "", hashlib.sha256(encode(source)).hexdigest())
    return Signature("transfer", slots, slots, (), collective=True), encode(binary)
