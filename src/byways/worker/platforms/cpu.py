"""CPU devices. Each gang gets a PJRT client of its own, which can be thrown away."""

import byways.worker.platforms.environment  # noqa: F401  # isort: skip

import contextlib
import functools
import hashlib
import importlib
import itertools
import math
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import ml_dtypes  # noqa: F401  # Teaches NumPy the names of the narrow types.
import numpy as np
from jaxlib import _jax, version, xla_client
from jaxlib.cpu import _lapack

from byways.errors import Code, refusal
from byways.ifrt.versions import unreadable
from byways.link.address import Address, tune
from byways.link.programs import Binary, Description, Signature, Slot, Source
from byways.worker.platforms import Caller, DeviceArray, Loaded, Port, Shard, sockets
from byways.worker.platforms.callbacks import CallingLoaded, can_serialize, compile_calling
from byways.worker.platforms.describe import describe
from byways.worker.shards import raw_dtype

_DEVICES_PER_RANK = 2048
_LAUNCH_IDS = 2**31 - 1
_UNREADABLE = ("failed to deserialize", "failed to parse", "unable to parse", "bytecode")
# These custom calls hold an address in the client's memory.
_CLIENT_POINTERS = {
    b"InspectSharding\0": "jax.debug.inspect_array_sharding",
    b"CustomSPMDPartitioning\0": "custom_partitioning",
}
_preparing = threading.Lock()


def _target() -> str:
    """Names what a compiled program depends on, beyond its source and options."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"cpu {version.__version__} {hashlib.sha256(features.encode()).hexdigest()[:16]}"


def _options(source: Source, devices: Sequence[Any]) -> Any:
    options = _jax.CompileOptions.ParseFromString(source.options)
    ids = np.array([device.id for device in devices]).reshape(source.replicas, source.partitions)
    options.device_assignment = _jax.DeviceAssignment.create(ids)
    return options


def _prepare_kernels(source: Source) -> None:
    """JAX does this while lowering, which here happens in the client. It is slow, so on demand."""
    with _preparing:
        if b"lapack_" in source.module:
            _lapack.initialize()
        if b"cpu_csr_" in source.module:
            importlib.import_module("jax.experimental.sparse")


def _compile(client: Any, source: Source, devices: Sequence[Any]) -> Any:
    _prepare_kernels(source)
    try:
        listed = _jax.DeviceList(tuple(devices))
        if source.compiled:
            return client.deserialize_executable(source.module, listed, _options(source, devices))
        return client.compile_and_load(source.module, listed, _options(source, devices))
    except jax.errors.JaxRuntimeError as error:
        if not any(words in str(error).lower() for words in _UNREADABLE):
            raise
        raise unreadable(source.module, error) from None


class CpuPlatform:
    def __init__(self, devices: int) -> None:
        jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]
        _jax.set_tracebacks_enabled(False)
        self.target = _target()
        # Unlike the function that it wraps, this also registers JAX's custom calls.
        self._client = xla_client.make_cpu_client(asynchronous=False, num_devices=devices)
        self._lock = threading.Lock()

    def compile(self, source: Source) -> tuple[Binary, Description]:
        for call, feature in _CLIENT_POINTERS.items():
            if call in source.module:
                text = (
                    f"{feature} has the compiler call Python in the client, which it cannot reach"
                )
                raise refusal(text, Code.UNIMPLEMENTED)
        count = source.replicas * source.partitions
        with self._lock:
            if self._client.device_count() < count:
                self._client = _jax.get_tfrt_cpu_client(num_devices=count)
            client = self._client
        executable = _compile(client, source, client.devices()[:count])
        description = describe(executable)
        if not can_serialize(description.signature):
            return Binary(source, b"", ""), description
        return Binary(source, executable.serialize(), self.target), description

    def runner(
        self, members: Sequence[tuple[int, int]], rank: int, host: str, rendezvous: str | None
    ) -> "CpuRunner":
        runner = CpuRunner(self.target, members, rank)
        if len(members) == 1:
            runner.adopt(self._client, [self._client.devices()[members[0][1]]])
        elif rendezvous is not None:
            with self._lock:  # Gloo's listener is found by comparing before and after.
                runner.listen(host, rendezvous)
        return runner

    def collect(self) -> None:
        _jax.collect_garbage()


class CpuRunner:
    # Collectives within a process meet by launch id, whichever client they belong to.
    _local_launches = itertools.count()

    def __init__(self, target: str, members: Sequence[tuple[int, int]], rank: int) -> None:
        self.endpoint: Address | None = None
        self.client: Any = None
        self.disposable = len(members) > 1
        self._target, self._members, self._rank = target, members, rank
        self._store = self._gloo = None
        self._fits: dict[tuple[int, ...] | None, object] = {}

    def listen(self, host: str, rendezvous: str) -> None:
        # Never `connect()` this: its heartbeats would abort us when a peer dies.
        self._store = _jax.get_distributed_runtime_client(
            rendezvous, self._rank, use_compression=False
        )
        before = sockets.listeners()
        self._gloo = _jax.make_gloo_tcp_collectives(self._store, hostname=host)
        (self.endpoint,) = sockets.listeners() - before

    def connect(self) -> None:
        if self.client is not None:
            return
        counts: Counter[int] = Counter()
        ids = []
        for rank, _ in self._members:
            ids.append(rank * _DEVICES_PER_RANK + counts[rank])
            counts[rank] += 1
        client = _jax.get_tfrt_cpu_client(
            asynchronous=False,
            distributed_client=self._store,
            node_id=self._rank,
            num_nodes=len(counts),
            collectives=self._gloo,
            num_devices=counts[self._rank],
        )
        by_id = {device.id: device for device in client.devices()}
        self.adopt(client, [by_id[device] for device in ids])

    def adopt(self, client: Any, devices: list[Any]) -> None:
        self.client, self._devices = client, devices
        self.local = [d for d in devices if d.process_index == client.process_index()]
        # Every array passes for one with a manual sharding: unrelated shards of the same shape.
        listed = _jax.DeviceList(tuple(devices))
        self.sharding = _jax.GSPMDSharding(listed, xla_client.HloSharding.manual())

    def load(self, binary: Binary, signature: Signature, caller: Caller) -> Loaded:
        load = functools.partial(self._load, binary, signature)
        return CallingLoaded(load, signature.callbacks, caller) if signature.callbacks else load([])

    def _load(self, binary: Binary, signature: Signature, callbacks: Sequence[Any]) -> "CpuLoaded":
        if binary.target == self._target:
            _prepare_kernels(binary.source)
            executable = self.client.deserialize_executable(
                binary.executable,
                _jax.DeviceList(tuple(self._devices)),
                _options(binary.source, self._devices),
                callbacks,
            )
        elif callbacks:
            options = _options(binary.source, self._devices)
            executable = compile_calling(
                self.client, binary.source.module, self._devices, options, callbacks
            )
        else:
            executable = _compile(self.client, binary.source, self._devices)
        ports = {slot: CpuPort(self, slot) for slot in {*signature.parameters, *signature.results}}
        return CpuLoaded(
            executable,
            [ports[slot] for slot in signature.parameters],
            [ports[slot] for slot in signature.results],
            self._local_launches if self._gloo is None else None,
        )

    def fit(self, order: tuple[int, ...] | None) -> object:
        return self._fits.setdefault(order, object())

    def watch(self, endpoints: Collection[Address], timeout: float) -> None:
        if self.endpoint is not None:
            for sock in sockets.connections(self.endpoint, endpoints):
                with contextlib.suppress(OSError):
                    tune(sock, timeout)

    def abort(self, endpoints: Collection[Address]) -> None:
        if self.endpoint is not None:
            for sock in sockets.connections(self.endpoint, endpoints):
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)


class CpuPort:
    def __init__(self, runner: CpuRunner, slot: Slot) -> None:
        self.fit = runner.fit(slot.order)
        self._sharding, self._local = runner.sharding, runner.local
        self._owner = runner.client if runner.disposable else None
        token = slot.dtype == "token"
        self._shape, self._order = (0,) if token else slot.shape, slot.order
        self._dtype = np.dtype("bool" if token else slot.dtype)
        self._raw = raw_dtype(self._dtype.itemsize)
        self._empty = math.prod(self._shape) == 0
        self._aval = jax.core.ShapedArray(self._shape, self._dtype)
        try:
            self.handler = _jax.array_result_handler(self._aval, self._sharding, True, True)
        except TypeError:  # Newer releases skip the checks without being asked.
            self.handler = _jax.array_result_handler(self._aval, self._sharding, True)

    def place(self, shards: Sequence[Shard]) -> DeviceArray:
        if self._empty:
            values = [np.empty(self._shape, self._dtype)] * len(self._local)
        else:
            values = [self._laid_out(shard.view(self._dtype)) for shard in shards]
        return _jax.batched_device_put(
            self._aval, self._sharding, values, self._local, enable_x64=True
        )

    def _laid_out(self, shard: Shard) -> Shard:
        """JAX uploads only row-major buffers, and CPU programs read only a buffer's bytes."""
        if self._order is None:
            return shard
        return np.ascontiguousarray(shard.transpose(self._order)).reshape(self._shape)

    def view(self, array: DeviceArray, position: int) -> Shard:
        if self._empty:
            return np.empty(self._shape, self._raw)
        # While a view lives, XLA copies the buffer instead of donating it.
        view, copied = array._arrays[position]._single_device_array_to_np_array_did_copy()
        if self._owner is not None and not copied:
            weakref.finalize(view, id, self._owner).atexit = False  # It must outlive its buffers.
        return cast(Shard, view.view(self._raw))


class CpuLoaded:
    def __init__(
        self,
        executable: Any,
        parameters: list[CpuPort],
        results: list[CpuPort],
        launches: "itertools.count[int] | None",
    ) -> None:
        self.parameters: Sequence[Port] = parameters
        self.results: Sequence[Port] = results
        self._execute = executable.execute_sharded
        self._handlers = [port.handler for port in results]
        self._launches = launches
        self._pending: list[DeviceArray] = []

    def run(self, arguments: list[DeviceArray], launch: int) -> list[DeviceArray]:
        if self._launches is not None:
            launch = next(self._launches)
        execution = self._execute(arguments, True, launch % _LAUNCH_IDS + 1)
        finished = execution.consume_token()
        results: list[DeviceArray] = execution.consume_with_handlers(self._handlers)
        self._pending = results
        try:
            finished.block_until_ready()
        finally:
            self._pending = []
        return results

    def fault(self) -> Exception | None:
        for array in self._pending[:1]:
            try:
                for shard in array._arrays or ():
                    if shard.is_ready():
                        shard.block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                return cast(Exception, error)
        return None
