"""Handlers for requests that upload, fetch, wait for or delete arrays."""

import functools
from typing import NamedTuple

from byways.base.errors import Code, Failure, refusal
from byways.base.shapes import Shape
from byways.ifrt import dtypes
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.layout import read_layout, read_shape, read_strides
from byways.ifrt.replies import ReplyTo
from byways.ifrt.sharding import HOST_MEMORY, Sharding, read_sharding
from byways.protocol.instructions import INLINE_BYTES
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.data.mover import Mover
from byways.proxy.core.data.plugin_transfers import PluginTransfers
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Await, Fetch, HostBuffer, Upload
from byways.proxy.core.ops.reply_queue import DELETION_FUTURE, ReplyQueue
from byways.proxy.core.ops.table import DELETED, Table

_DELETED_REPLY = pb.DeleteArrayResponse(deletion_future_handle=DELETION_FUTURE).SerializeToString()


class _Described(NamedTuple):
    handle: int
    dtype: dtypes.DType
    shape: Shape
    strides: Shape
    shards: tuple[int, ...]


@functools.lru_cache(256)
def _fit(
    array: Array, buffers: tuple[tuple[dtypes.DType, Shape, Shape, tuple[int, ...]], ...]
) -> list[tuple[Shape, Shape | None, int | None, tuple[int, ...]]]:
    """Check host buffers against an array, and return each one's shape, strides, size and shards.

    The result is cached, since a training loop uploads the same shapes at every step.
    """
    if sorted(at for *_, shards in buffers for at in shards) != list(
        range(len(array.device_list.devices))
    ):
        raise refusal("the host buffers of an array do not fill each of its shards once")
    fitted = []
    for dtype, shape, strides, shards in buffers:
        shapes = {array.shard_shapes[at] for at in shards}
        if dtype is not array.dtype or not shapes <= {shape}:
            raise refusal(
                f"a {dtype.name}{list(shape)} host buffer does not fit "
                f"{array.dtype.name} shards of shape {', '.join(map(str, shapes))}"
            )
        steps, size = read_strides(dtype.itemsize, shape, strides)
        fitted.append((shape, steps, size if dtype.itemsize else None, shards))
    return fitted


class HostRequests:
    """Handles one client's requests to upload, fetch, wait for or delete arrays."""

    def __init__(
        self,
        table: Table,
        log: Log,
        mover: Mover,
        reply_queue: ReplyQueue,
        uploads: Uploads,
        transfers: PluginTransfers,
    ) -> None:
        self._table, self._log, self._mover = table, log, mover
        self._reply_queue, self._uploads, self._transfers = reply_queue, uploads, transfers
        self.handlers = {
            "make_array_from_host_buffer": self.make_array,
            "make_arrays_from_host_buffer_shards": self.make_sharded_arrays,
            "make_error_arrays": self.make_error_arrays,
            "copy_to_host_buffer": self.copy_to_host,
            "check_value_ready": self.check_ready,
            "delete_array": self.delete_arrays,
            "destruct_array": self.destruct_arrays,
            "is_array_deleted": self.is_deleted,
        }

    def make_array(self, reply_to: ReplyTo, request: pb.MakeArrayRequest) -> None:
        with self._table.making(request.array_handle):
            dtype, shape = dtypes.from_kind(request.dtype.kind), read_shape(request.shape.dims)
            sharding = read_sharding(request.sharding)
            array = self._table.describe(dtype, shape, sharding, read_layout(request.layout))
            shards, strides = range(len(sharding.devices)), tuple(request.byte_strides.strides)
            buffer = _Described(request.host_buffer_handle, dtype, shape, strides, tuple(shards))
            self._upload(request.array_handle, array, [buffer])
        if isinstance(self._table.entries[request.array_handle], Failure):
            self._uploads.name(request.host_buffer_handle, [])
        self._reply_queue.acknowledge(reply_to)

    def make_sharded_arrays(self, reply_to: ReplyTo, request: pb.MakeShardedArraysRequest) -> None:
        for handle, spec in zip(request.array_handles, request.specs, strict=True):
            with self._table.making(handle):
                buffers = [
                    _Described(
                        buffer.host_buffer_handle,
                        dtypes.from_kind(buffer.dtype.kind),
                        read_shape(buffer.shape.dims),
                        tuple(buffer.byte_strides.strides),
                        tuple(shards.indices),
                    )
                    for buffer, shards in zip(
                        spec.host_buffers, spec.addressable_shard_indices, strict=True
                    )
                ]
                self._upload(handle, self._table.read_spec(spec.array_spec), buffers)
            if isinstance(self._table.entries[handle], Failure):
                for buffer in spec.host_buffers:
                    self._uploads.name(buffer.host_buffer_handle, [])
        self._reply_queue.acknowledge(reply_to)

    def _upload(self, handle: int, array: Array, buffers: list[_Described]) -> None:
        fitted = _fit(array, tuple([buffer[1:] for buffer in buffers]))
        checked = [HostBuffer(each[0], *rest) for each, rest in zip(buffers, fitted, strict=True)]
        self._table.admit(handle, array)
        self._log.append(Upload(None, handle, array, checked))

    def make_error_arrays(self, reply_to: ReplyTo, request: pb.MakeErrorArraysRequest) -> None:
        code = request.error.code if 0 < request.error.code <= max(Code) else Code.UNKNOWN
        # The client wrote this message, so it is passed on unchanged.
        self._table.poison(request.array_handles, Failure(int(code), request.error.message))
        self._reply_queue.acknowledge(reply_to)

    def copy_to_host(self, reply_to: ReplyTo, request: pb.CopyToHostRequest) -> None:
        table, handles = self._table, self._reply_queue.handles
        handle, array = request.array_handle, table.get(request.array_handle)
        strides, size = read_strides(
            array.dtype.itemsize, array.shape, request.byte_strides.strides
        )
        gather = len(array.device_list.devices) > 1 and not array.sharding.replicated
        if gather:
            whole = Sharding(array.device_list.devices[:1], HOST_MEMORY)
            handle, target = next(handles), table.describe(array.dtype, array.shape, whole)
            self._mover.reshard(handle, target, request.array_handle)
        small = array.dtype.itemsize and size <= INLINE_BYTES
        buffer, staged = request.host_buffer_handle, 0 if small else next(handles)
        self._log.append(
            Fetch(reply_to, handle, array.device_list, strides, buffer, staged, array.program)
        )
        if gather:
            table.drop([handle], None)

    def check_ready(self, reply_to: ReplyTo, request: pb.CheckValueReadyRequest) -> None:
        by_device_list: dict[DeviceList, list[int]] = {}
        for handle in request.value_handles:
            by_device_list.setdefault(self._table.get(handle).device_list, []).append(handle)
        program = (
            self._table.get(request.value_handles[0]).program if len(by_device_list) == 1 else None
        )
        self._log.append(Await(reply_to, by_device_list, program))

    def delete_arrays(self, reply_to: ReplyTo, request: pb.DropArraysRequest) -> None:
        self._table.delete(request.array_handle, DELETED)
        self._reply_queue.acknowledge_batched(reply_to, _DELETED_REPLY)

    def destruct_arrays(self, reply_to: ReplyTo, request: pb.DropArraysRequest) -> None:
        handles = request.array_handle[:]
        if self._transfers.reserved:
            self._transfers.drop_reserved(handles)
        self._table.delete(handles, None)
        self._reply_queue.acknowledge_batched(reply_to)

    def is_deleted(self, reply_to: ReplyTo, request: pb.ArrayHandle) -> None:
        deleted = self._table.entries.get(request.array_handle, DELETED) is DELETED
        self._reply_queue.reply(reply_to, pb.IsArrayDeletedResponse(deleted=deleted))
