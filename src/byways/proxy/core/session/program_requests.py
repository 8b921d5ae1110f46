"""Handlers for requests that compile, run, inspect or delete executables."""

import zlib
from collections import Counter

from byways.base.errors import Code, Failure, FailureError, refusal
from byways.ifrt import builtin_programs, dtypes
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.layout import default_layout, identity_program, read_shape, write_layout
from byways.ifrt.replies import ReplyTo
from byways.ifrt.sharding import HOST_MEMORY
from byways.protocol.programs import Source
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.data.plugin_transfers import PluginTransfers
from byways.proxy.core.ops.reply_queue import READY_FUTURE, ReplyQueue
from byways.proxy.core.ops.table import DELETED, Table
from byways.proxy.core.programs import colocated
from byways.proxy.core.programs.executable import Executable, XlaExecutable
from byways.proxy.core.programs.loading import Loader
from byways.proxy.core.programs.sessions import LookingUp
from byways.proxy.core.programs.transfers import Fetching, Uploading
from byways.proxy.core.services.compiling import CompiledProgram, Compiling
from byways.proxy.core.session.compile_options import ONE_DEVICE, default_assignment, read_options

_TRANSFERS = (Uploading, Fetching)


class ProgramRequests:
    """One client's executables by handle, and the handlers of its requests about them."""

    def __init__(
        self,
        table: Table,
        loader: Loader,
        reply_queue: ReplyQueue,
        compiling: Compiling,
        transfers: PluginTransfers,
    ) -> None:
        self._table, self._loader, self._reply_queue = table, loader, reply_queue
        self._compiling, self._transfers = compiling, transfers
        self._available = len(table.device_lists.topology.devices)
        self.dispatches = self.builtin_dispatches = 0
        """How often the client has run its own programs, and how often built-in programs.

        The plugin's uploads and fetches count as neither.
        """
        self.cancelled: Failure | None = None
        """Set during an interrupt. Every run of an XLA program then fails with this error."""
        self.handlers = {
            "compile": self.compile,
            "deserialize_loaded_executable": self.deserialize,
            "loaded_executable_execute": self.execute,
            "loaded_executable_metadata": self.metadata,
            "loaded_executable_cost_analysis": self.cost_analysis,
            "loaded_executable_human_readable_program_text": self.text,
            "loaded_executable_delete": self.delete,
            "loaded_executable_is_deleted": self.is_deleted,
            "loaded_executable_destruct": self.destruct,
            "get_default_device_assignment": self.default_assignment,
            "get_default_layout": self.default_layout,
            # A cancellation is only a hint, and XLA's CPU runtime cannot act on one.
            "cancel_execution": lambda reply_to, _: reply_queue.reply(reply_to),
        }
        self._executables: dict[int, Executable] = {}
        self._deleted: set[int] = set()
        self._has_run: set[int] = set()
        # Equal programs share one executable, since a client may compile the same program
        # endlessly, as pathwaysutils' health check does.
        self._shared: dict[tuple[bytes, DeviceList], XlaExecutable] = {}
        self._users: Counter[Executable] = Counter()

    def _get(self, handle: int) -> Executable:
        if handle not in self._executables:
            raise refusal(f"this client has no executable with handle {handle}")
        return self._executables[handle]

    def compile(self, reply_to: ReplyTo, request: pb.CompileRequest) -> None:
        kind = request.program.type_name
        if kind == colocated.PROGRAM_TYPE:
            return self._add(reply_to, self._loader.colocated(request.program.data))
        if kind == builtin_programs.TYPE_NAME:
            return self._add(reply_to, self._loader.builtin(request.program.data))
        if kind not in ("xla::ifrt::XlaProgram", "xla::ifrt::HloProgram"):
            raise refusal(f"Byways does not run programs of type {kind}", Code.UNIMPLEMENTED)
        if request.host_callbacks:
            raise refusal("Byways does not run send/recv host callbacks", Code.UNIMPLEMENTED)
        devices, source = read_options(request.compile_options, self._available)
        device_list = self._table.device_lists.of(devices)
        if max(devices) >= self._available:
            raise refusal(
                "the CPU devices beside GPUs or TPUs hold arrays and run colocated Python, but run "
                "no XLA programs: move the arguments to the devices of jax.devices()",
                Code.UNIMPLEMENTED,
            )

        source = Source(request.program.data, source.options, source.replicas, source.partitions)
        self._compiling.compile(reply_to, source, device_list, self._compiled)

    def _compiled(
        self, reply_to: ReplyTo, program: CompiledProgram, device_list: DeviceList
    ) -> None:
        self._add(reply_to, self._bind(program, device_list))

    def _bind(self, program: CompiledProgram, device_list: DeviceList) -> XlaExecutable:
        # Programs with host callbacks are not shared: each compilation has its own functions.
        if program.description.signature.callbacks:
            return self._loader.xla(program, device_list)
        key = program.fingerprint, device_list
        if key not in self._shared:
            self._shared[key] = self._loader.xla(program, device_list)
        return self._shared[key]

    def _release(self, executable: Executable) -> None:
        self._users[executable] -= 1
        if not self._users[executable]:
            del self._users[executable]
            self._shared.pop((executable.fingerprint, executable.device_list), None)
            executable.unload()

    def deserialize(self, reply_to: ReplyTo, request: pb.DeserializeRequest) -> None:
        offered = set(request.device_ids or range(self._available))
        self._compiling.receive(
            reply_to, request.serialized_executable_handle, offered, self._received
        )

    def _received(
        self, reply_to: ReplyTo, program: CompiledProgram, device_list: DeviceList
    ) -> None:
        self._add(reply_to, self._loader.xla(program, device_list), deserialized=True)

    def _add(self, reply_to: ReplyTo, executable: Executable, deserialized: bool = False) -> None:
        handle, devices = next(self._reply_queue.handles), executable.device_list.devices
        self._executables[handle] = executable
        self._users[executable] += 1
        response = pb.CompileResponse(
            loaded_executable_handle=handle,
            name=executable.name,
            num_devices=len(devices),
            device_ids=devices,
            addressable_device_ids=devices,
            fingerprint_value=executable.fingerprint,
            ready_future_handle=READY_FUTURE,
        )
        wrapped = pb.DeserializeResponse(compile_response=response) if deserialized else response
        self._reply_queue.reply(reply_to, wrapped)

    def execute(self, reply_to: ReplyTo, request: pb.ExecuteRequest) -> None:
        """Run an executable. Errors go to the result arrays, not to the reply.

        That holds even for a first run, since elastic clients catch errors only where they wait.
        """
        table, reply_queue = self._table, self._reply_queue
        executable = self._get(own_handle := request.loaded_executable_handle)
        arguments, results = request.args_handles[:], request.result_array_handle[:]
        options, status = request.execute_options, request.result_status_handle
        kept, fill_status = options.non_donatable_input_indices[:], options.fill_status
        push = self._transfers.make_reserved(arguments) if self._transfers.reserved else None
        if type(executable) is XlaExecutable:
            self.dispatches += 1
        elif type(executable) is colocated.ColocatedExecutable:
            self.dispatches += 1
            executable.stream = options.execution_stream_id
        elif isinstance(executable, _TRANSFERS):
            executable.begin(options.execution_stream_id)
        else:
            self.builtin_dispatches += 1
        # Until the client has seen one reply for this executable, the proxy chooses the handles.
        first = not (results or status) and bool(
            executable.outputs or fill_status or own_handle not in self._has_run
        )
        if first:
            self._has_run.add(own_handle)
            results = [next(reply_queue.handles) for _ in executable.outputs]
            status = next(reply_queue.handles) if fill_status else 0
        waiter = status if fill_status else None
        if fill_status:
            reply_queue.promise(status)
        try:
            if len(results) != len(executable.outputs):
                raise refusal(f"{executable.name} has {len(executable.outputs)} results")
            if self._deleted and own_handle in self._deleted:
                raise refusal(f"the executable {executable.name} has been deleted")
            if self.cancelled and type(executable) is XlaExecutable:
                raise FailureError(self.cancelled)
            if kept:
                kept = [index for index in kept if 0 <= index < len(arguments)]
            executable.run(arguments, results, kept, waiter)
        except FailureError as error:
            table.drop(executable.donated(arguments, kept), DELETED)
            if first and not all(output.HasField("dtype") for output in executable.outputs):
                raise  # The results' types come from the arguments, so the reply cannot list them.
            table.poison(results, error.failure)
            reply_queue.settle(waiter, error.failure)
        if push is not None:
            wanted = [(results[at], shards) for at, shards in push.shards]
            self._transfers.fetch(push.tag, wanted, is_push=True)
        if not first:
            return reply_queue.acknowledge(reply_to)
        response = pb.ExecuteResponse(status_handle=status, outputs=executable.outputs)
        for output, handle in zip(response.outputs, results, strict=True):
            output.array_handle = handle
        reply_queue.reply(reply_to, response)

    def metadata(self, reply_to: ReplyTo, request: pb.ExecutableHandle) -> None:
        self._reply_queue.reply(reply_to, self._get(request.loaded_executable_handle).metadata)

    def _program(self, request: pb.ExecutableHandle) -> CompiledProgram:
        executable = self._get(request.loaded_executable_handle)
        if not isinstance(executable, XlaExecutable):
            raise refusal(f"{executable.name} is not an XLA program", Code.UNIMPLEMENTED)
        return executable.program

    def cost_analysis(self, reply_to: ReplyTo, request: pb.ExecutableHandle) -> None:
        response = pb.CostAnalysisResponse(attributes={})
        for name, value in self._program(request).description.cost.items():
            response.attributes.attributes[name].float_value = value
        self._reply_queue.reply(reply_to, response)

    def text(self, reply_to: ReplyTo, request: pb.ExecutableHandle) -> None:
        text = zlib.decompress(self._program(request).description.text).decode()
        self._reply_queue.reply(reply_to, pb.ProgramTextResponse(human_readable_program_text=text))

    def delete(self, reply_to: ReplyTo, request: pb.ExecutableHandle) -> None:
        handle = request.loaded_executable_handle
        if handle not in self._deleted:
            self._release(self._get(handle))
            self._deleted.add(handle)
        self._reply_queue.reply(reply_to, pb.CheckFutureRequest(future_handle=READY_FUTURE))

    def is_deleted(self, reply_to: ReplyTo, request: pb.ExecutableHandle) -> None:
        handle = request.loaded_executable_handle
        deleted = handle in self._deleted or handle not in self._executables
        self._reply_queue.reply(reply_to, pb.IsExecutableDeletedResponse(is_deleted=deleted))

    def destruct(self, reply_to: ReplyTo, request: pb.ExecutableHandle) -> None:
        handle = request.loaded_executable_handle
        executable = self._executables.pop(handle, None)
        if executable is not None and handle not in self._deleted:
            self._release(executable)
        self._deleted.discard(handle)
        self._has_run.discard(handle)
        # Reply at once: a client that exits without this reply logs an error.
        self._reply_queue.reply(reply_to)

    def default_assignment(self, reply_to: ReplyTo, request: pb.DeviceAssignmentRequest) -> None:
        chosen = default_assignment(request.num_replicas, request.num_partitions, self._available)
        self._reply_queue.reply(reply_to, pb.DeviceAssignmentResponse(device_assignment=chosen))

    def default_layout(self, reply_to: ReplyTo, request: pb.DefaultLayoutRequest) -> None:
        dtype, shape = dtypes.from_kind(request.dtype.kind), read_shape(request.dims)

        def reply(reply_to: ReplyTo, layout: bytes) -> None:
            self._reply_queue.reply(
                reply_to, pb.DefaultLayoutResponse(serialized_pjrt_layout=layout)
            )

        def compiled(reply_to: ReplyTo, program: CompiledProgram, _: DeviceList) -> None:
            metadata = pb.MetadataResponse.FromString(program.description.metadata)
            reply(reply_to, write_layout(metadata.parameter_layouts_list.layouts[0]))

        on_device = request.device_id < self._available and request.memory_kind != HOST_MEMORY
        if not (self._compiling.tiled and on_device and dtype.bits):
            return reply(reply_to, default_layout(dtype, len(shape)))
        source = Source(identity_program(dtype, shape), ONE_DEVICE, 1, 1)
        self._compiling.compile(reply_to, source, self._table.device_lists.of((0,)), compiled)

    def close(self) -> None:
        for executable in self._users:
            if type(executable) is LookingUp:
                executable.unload()
        for table in (self._executables, self._shared, self._users):
            table.clear()
