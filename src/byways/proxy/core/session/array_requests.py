"""Handlers for requests that make arrays out of other arrays.

The client chooses the results' handles itself, and does not wait for the reply.
"""

import math
from collections.abc import Iterable

from byways.base.errors import refusal
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.layout import read_shape
from byways.ifrt.replies import ReplyTo
from byways.ifrt.sharding import HOST_MEMORY, read_memory_kind, read_sharding
from byways.proxy.core.data.mover import Mover
from byways.proxy.core.ops.arrays import Array, Part
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Alias, Bitcast
from byways.proxy.core.ops.reply_queue import ReplyQueue
from byways.proxy.core.ops.table import DELETED, Table

_DONATE = 3


class ArrayRequests:
    """Handles one client's requests to assemble, take apart, copy, reshard or bitcast arrays."""

    def __init__(self, table: Table, log: Log, mover: Mover, reply_queue: ReplyQueue) -> None:
        self._table, self._log, self._mover, self._reply_queue = table, log, mover, reply_queue
        self.handlers = {
            "assemble_array_from_single_device_arrays": self.assemble,
            "disassemble_into_single_device_arrays": self.disassemble,
            "fully_replicated_shard": self.replicated_shard,
            "copy_arrays": self.copy,
            "remap_arrays": self.remap,
            "reshard_arrays": self.reshard,
            "bitcast_arrays": self.bitcast,
        }

    def _finish(self, reply_to: ReplyTo, sources: Iterable[int], semantics: int) -> None:
        # Workers never write to a shared buffer, so only donation differs from a plain copy.
        if semantics == _DONATE:
            self._table.drop(sources, DELETED)
        self._reply_queue.acknowledge(reply_to)

    def _take_shard(self, handle: int, source_handle: int, index: int) -> None:
        with self._table.making(handle):
            source = self._table.get(source_handle)
            if index >= len(source.device_list.devices):
                raise refusal(
                    f"an array of {len(source.device_list.devices)} shards has no shard {index}"
                )
            target = self._table.shard_of(source, index)
            self._mover.make(handle, target, [[Part(source_handle, source, index)]], Alias)

    def disassemble(self, reply_to: ReplyTo, request: pb.DisassembleRequest) -> None:
        for index, handle in enumerate(request.result_handles):
            self._take_shard(handle, request.array_handle, index)
        self._finish(reply_to, [request.array_handle], request.copy_semantics)

    def replicated_shard(self, reply_to: ReplyTo, request: pb.ReplicatedShardRequest) -> None:
        self._take_shard(request.result_handle, request.array_handle, 0)
        self._finish(reply_to, [request.array_handle], request.copy_semantics)

    def assemble(self, reply_to: ReplyTo, request: pb.AssembleRequest) -> None:
        sources = request.single_device_array_handles
        with self._table.making(request.result_handle):
            parts = [Part(handle, self._table.get(handle), 0) for handle in sources]
            if not parts or any(len(part.array.device_list.devices) != 1 for part in parts):
                raise refusal("an array is assembled from single-device arrays, one for each shard")
            first, shape = parts[0].array, read_shape(request.shape.dims)
            sharding = read_sharding(request.sharding)
            order = first.order if len(first.shape) == len(shape) else None
            target = self._table.describe(first.dtype, shape, sharding, order)
            self._mover.take_shards(request.result_handle, target, parts)
        self._finish(reply_to, sources, request.copy_semantics)

    def copy(self, reply_to: ReplyTo, request: pb.CopyArraysRequest) -> None:
        devices = tuple(request.device_ids)
        for source_handle, handle in zip(
            request.array_handles, request.result_handles, strict=True
        ):
            with self._table.making(handle):
                source = self._table.get(source_handle)
                kind = source.sharding.memory_kind
                if request.HasField("memory_kind"):
                    kind = read_memory_kind(request.memory_kind)
                sharding = source.sharding.moved(devices or source.device_list.devices, kind)
                # The client computes a copy's layout by the same rule, without asking the proxy.
                order = None if request.memory_kind == HOST_MEMORY else source.order
                target = self._table.describe(source.dtype, source.shape, sharding, order)
                if sharding.replicated and len(devices) > 1 and 0 not in source.shape:
                    # A reshard reads the nearest replica.
                    self._mover.reshard(handle, target, source_handle)
                else:
                    shards = range(len(sharding.devices))
                    self._mover.make(
                        handle, target, [[Part(source_handle, source, i)] for i in shards]
                    )
        self._finish(reply_to, request.array_handles, request.copy_semantics)

    def reshard(self, reply_to: ReplyTo, request: pb.RespecifyRequest) -> None:
        for source, spec, handle in zip(
            request.array_handles, request.array_specs, request.result_handles, strict=True
        ):
            with self._table.making(handle):
                self._mover.reshard(handle, self._table.read_spec(spec), source)
        self._finish(reply_to, request.array_handles, request.copy_semantics)

    def bitcast(self, reply_to: ReplyTo, request: pb.RespecifyRequest) -> None:
        for source_handle, spec, handle in zip(
            request.array_handles, request.array_specs, request.result_handles, strict=True
        ):
            with self._table.making(handle):
                source, target = self._table.get(source_handle), self._table.read_spec(spec)
                _check_bitcast(source, target)
                self._table.admit(handle, target, self._table.charges.get(source_handle))
                self._log.append(Bitcast(None, handle, target, source_handle, source))
        self._finish(reply_to, request.array_handles, request.copy_semantics)

    def remap(self, reply_to: ReplyTo, request: pb.RemapRequest) -> None:
        """Regroup shards into new arrays, on the same devices. Each result can fail by itself."""
        plan = request.plan
        for output, (spec, handle) in enumerate(
            zip(plan.output_specs, request.result_handles, strict=True)
        ):
            with self._table.making(handle):
                target = self._table.read_spec(spec)
                parts = self._mapped_parts(request, output, target) or self._parts_by_device(
                    request, output, target
                )
                if sorted(parts) != list(range(len(target.device_list.devices))):
                    raise refusal(f"the remap plan does not fill each shard of output {output}")
                first = parts[0].array
                order = first.order if len(first.shape) == len(target.shape) else None
                target = self._table.describe(target.dtype, target.shape, target.sharding, order)
                self._mover.take_shards(handle, target, [parts[at] for at in sorted(parts)])
        self._finish(reply_to, request.array_handles, request.copy_semantics)

    def _remap_source(self, request: pb.RemapRequest, index: int) -> tuple[int, Array]:
        if not 0 <= index < len(request.array_handles):
            raise refusal(f"the remap plan names input {index} of {len(request.array_handles)}")
        return request.array_handles[index], self._table.get(request.array_handles[index])

    def _mapped_parts(
        self, request: pb.RemapRequest, output: int, target: Array
    ) -> dict[int, Part]:
        parts = {}
        for m in request.plan.mappings:
            if m.out_array != output:
                continue
            handle, source = self._remap_source(request, m.in_array)
            origins = _intervals(
                m.from_start, m.from_end, m.from_step, len(source.device_list.devices)
            )
            shards = _intervals(m.to_start, m.to_end, m.to_step, len(target.device_list.devices))
            if len(origins) != len(shards):
                raise refusal("the remap plan maps intervals of different lengths")
            parts.update(
                {at: Part(handle, source, i) for i, at in zip(origins, shards, strict=True)}
            )
        return parts

    def _parts_by_device(
        self, request: pb.RemapRequest, output: int, target: Array
    ) -> dict[int, Part]:
        """Map each shard index of the remap's result number `output` to the input shard it takes.

        This reads the form of request that lists each input's devices, instead of its shard
        indices.
        """
        parts, shard_on = {}, {device: at for at, device in enumerate(target.device_list.devices)}
        for entry in request.plan.input_devices_for_output:
            for inputs in entry.input_devices if entry.out_array == output else ():
                handle, source = self._remap_source(request, inputs.in_array)
                wanted = set(inputs.device_list.device_ids) & shard_on.keys()
                for index, device in enumerate(source.device_list.devices):
                    if device in wanted:
                        parts[shard_on[device]] = Part(handle, source, index)
        return parts


def _check_bitcast(source: Array, target: Array) -> None:
    def sizes(array: Array) -> set[int]:
        return {math.prod(shape) * array.dtype.bits for shape in array.shard_shapes}

    widths = source.dtype.bits, target.dtype.bits
    if source.device_list.devices != target.device_list.devices:
        raise refusal("a bitcast cannot move an array to other devices")
    if 0 in widths or (min(widths) < 8 and widths[0] != widths[1]):
        raise refusal(f"cannot bitcast {source.dtype.name} to {target.dtype.name}")
    if len(set(target.shard_shapes)) != 1 or sizes(source) != sizes(target):
        raise refusal("a bitcast needs shards that all have the same size, before and after")


def _intervals(
    starts: Iterable[int], ends: Iterable[int], steps: Iterable[int], shards: int
) -> list[int]:
    indices: list[int] = []
    for start, end, step in zip(starts, ends, steps, strict=True):
        interval = range(start, end, max(step, 1))
        if step < 1 or (interval and not 0 <= interval[0] <= interval[-1] < shards):
            raise refusal(f"the remap plan names shards {start}:{end}:{step} of {shards}")
        indices += interval
    return indices
