"""The CPU platform. Each list of devices that runs programs gets a disposable PJRT client."""

import byways.platforms.xla.environment  # noqa: F401  # isort: skip

import contextlib
import functools
import gc
import hashlib
import itertools
import os
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
from jaxlib import _jax, version, xla_client

from byways.base import process
from byways.base.address import Address
from byways.base.shapes import Shape
from byways.ifrt.dtypes import BY_NAME
from byways.platforms import Activity, Caller, DeviceArray, Launched, Loaded, Meeting, Shard
from byways.platforms.cpu import reduce_scatter
from byways.platforms.cpu.connecting import Connector, rounds
from byways.platforms.cpu.descriptors import Descriptors
from byways.platforms.cpu.gloo_store import GlooStore
from byways.platforms.cpu.groups import Group, groups_of
from byways.platforms.xla import running as xla
from byways.platforms.xla import sockets
from byways.platforms.xla.callbacks import CallingLoaded, can_serialize, compile_calling
from byways.platforms.xla.describe import describe
from byways.platforms.xla.kernels import prepare_kernels
from byways.platforms.xla.partitioning import refuse_client_pointers
from byways.platforms.xla.rendezvous import Rendezvous
from byways.protocol.hardware import Hardware
from byways.protocol.programs import Binary, Description, Signature, Slot, Source
from byways.transport.sockets import tune

_DEVICES_PER_RANK = 2048
_FORMING_DESCRIPTORS = 16
"""How many file descriptors to reserve for making a PJRT client that spans hosts.

They are for the rendezvous, Gloo's listener and event loop, and gRPC.
"""
_PATIENCE = "--xla_cpu_collective_timeout_seconds=2000000000"


def _target() -> str:
    """Identifies the jaxlib version and processor features that a compiled program depends on."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    target = f"cpu {version.__version__} {hashlib.sha256(features.encode()).hexdigest()[:16]}"
    # The suffix keeps out cached programs that were compiled without our reduce-scatter pass.
    return f"{target} without reduce-scatter" if reduce_scatter.BROKEN else target


def _compile(client: Any, source: Source, devices: Sequence[Any]) -> Any:
    prepare_kernels(source)
    listed, options = _jax.DeviceList(tuple(devices)), xla.options_for(source, devices)
    with xla.reading(source):
        if source.compiled:
            return client.deserialize_executable(source.module, listed, options)
        return client.compile_and_load(source.module, listed, options)


class CpuPlatform:
    """The `Platform` of a CPU worker. On the head, it is also the `Builder` for CPUs."""

    hardware = Hardware()
    ordered = own_memory = spent = False
    disposable = True
    # With several devices on a host, XLA deadlocks if more than one run is in flight.
    in_flight = 1

    def __init__(self, devices: int) -> None:
        xla.configure()
        reduce_scatter.replace_if_broken()
        self.target = _target()
        # Unlike `get_tfrt_cpu_client`, which it wraps, this also registers JAX's custom calls.
        self._client = xla_client.make_cpu_client(asynchronous=False, num_devices=devices)
        self._lock, self._collecting = threading.Lock(), threading.Lock()
        self._untidy = False
        self.descriptors, self.connector = Descriptors(self._reclaim), Connector()

    def compile(self, source: Source) -> tuple[Binary, Description]:
        refuse_client_pointers(source)
        count = source.replicas * source.partitions
        # XLA takes any device past this limit for another process's, so compile for one device
        # repeated. Loading assigns the real devices anyway.
        distinct = count if count <= _DEVICES_PER_RANK else 1
        with self._lock:
            if self._client.device_count() < distinct:
                self._client = _jax.get_tfrt_cpu_client(num_devices=distinct)
            client = self._client
        executable = _compile(client, source, client.devices()[:distinct] * (count // distinct))
        description = describe(executable, reduce_scatter.restore_interface)
        if not can_serialize(description.signature):
            return Binary(source, b"", ""), description
        return Binary(source, executable.serialize(), self.target), description

    def enlist(self, host: int, devices: Sequence[int], ip: str) -> None:
        """Nothing to do: each list of devices gets a client that numbers its hosts by itself."""

    def draft(self, device: int, dtype: str, shape: Shape) -> NoReturn:
        raise TypeError("CPU devices have no memory of their own")

    def runner(self, meeting: Meeting) -> "CpuRunner":
        runner = CpuRunner(self, meeting.members, meeting.rank)
        if len(meeting.members) == 1:
            runner.adopt(self._client, [self._client.devices()[meeting.members[0][1]]])
        elif len(meeting.hosts) > 1:
            self.descriptors.reserve(runner, _FORMING_DESCRIPTORS)
            try:
                with self._lock:  # Gloo's listener is found by listing sockets before and after.
                    runner.listen(meeting.ip, Rendezvous(GlooStore(meeting.keyvalues)))
            except BaseException:
                runner.close()
                raise
        return runner

    def fatal_error(self) -> None:
        """Nothing makes a CPU device unusable."""

    def note_garbage(self) -> None:
        self._untidy = True

    def collect(self) -> None:
        _jax.collect_garbage()
        if self._untidy and not self._collecting.locked():
            self._reclaim()
            # The next gang's threads may get other malloc arenas, and so not reuse this memory.
            process.return_freed_memory()

    def _reclaim(self) -> None:
        with self._collecting:
            self._untidy = True
            while self._untidy:
                self._untidy = False
                _jax.collect_garbage()
                gc.collect()  # A client and its devices form a cycle.


class _Hold:
    """Tells the platform when a disposable PJRT client is no longer in use.

    Everything that lives on the client refers to this object. Once it is garbage-collected, the
    platform collects the client too.
    """

    def __init__(self, client: Any, platform: CpuPlatform) -> None:
        self.client = client
        weakref.finalize(self, platform.note_garbage).atexit = False


class CpuRunner:
    """Loads programs for one list of CPU devices, and can abort their runs.

    A list of several devices gets a PJRT client of its own.
    """

    # Collectives within a process meet by launch id, whichever client they belong to.
    _local_launches = itertools.count()

    def __init__(
        self, platform: CpuPlatform, members: Sequence[tuple[int, int]], rank: int
    ) -> None:
        self.endpoint: Address | None = None
        self.client: Any = None
        self.hold: _Hold | None = None
        self._platform, self._members, self._rank = platform, members, rank
        self._own = {at for at, member in enumerate(members) if member[0] == rank}
        self._connected: set[Group] = set()
        self._store = self._gloo = None
        self._rendezvous: Rendezvous | None = None
        self._fits: dict[tuple[int, ...] | None, object] = {}

    def listen(self, host: str, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        # Never `connect()` this client: its heartbeats would abort the process when a peer dies.
        self._store = _jax.get_distributed_runtime_client(
            rendezvous.address, self._rank, use_compression=False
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
        self.withdraw()
        self.hold = _Hold(client, self._platform)
        by_id = {device.id: device for device in client.devices()}
        self.adopt(client, [by_id[device] for device in ids])

    def adopt(self, client: Any, devices: list[Any]) -> None:
        self.client, self._devices = client, devices
        self.local = [d for d in devices if d.process_index == client.process_index()]
        self.sharding = xla.manual_sharding(devices)

    def load(self, binary: Binary, signature: Signature, caller: Caller) -> Loaded:
        load = functools.partial(self._load, binary, signature)
        return CallingLoaded(load, signature.callbacks, caller) if signature.callbacks else load([])

    def _load(
        self, binary: Binary, signature: Signature, callbacks: Sequence[Any]
    ) -> xla.XlaLoaded:
        if binary.target == self._platform.target:
            prepare_kernels(binary.source)
            executable = self.client.deserialize_executable(
                binary.executable,
                _jax.DeviceList(tuple(self._devices)),
                xla.options_for(binary.source, self._devices),
                callbacks,
            )
        elif callbacks:
            options = xla.options_for(binary.source, self._devices)
            with xla.reading(binary.source):
                executable = compile_calling(
                    self.client, binary.source.module, self._devices, options, callbacks
                )
        else:
            executable = _compile(self.client, binary.source, self._devices)
        ports = {slot: CpuPort(self, slot) for slot in {*signature.parameters, *signature.results}}
        parameters = [ports[slot] for slot in signature.parameters]
        results = [ports[slot] for slot in signature.results]
        if self._gloo is None:
            return xla.XlaLoaded(executable, parameters, results, self._local_launches)
        if not signature.collective:
            return xla.XlaLoaded(executable, parameters, results)
        text, source = executable.hlo_modules()[0].to_string(), binary.source
        reduce_scatter.refuse_if_broken(text)
        divisions = groups_of(text, source.replicas, source.partitions)
        return GlooLoaded(self, divisions, executable, parameters, results)

    def reserve(self, divisions: list[list[Group]]) -> None:
        """Reserve descriptors for Gloo: a socket from each device to each other in its group."""
        groups = [group for batch in rounds(divisions, self._connected) for group in batch]
        if count := sum(len(self._own.intersection(group)) * (len(group) - 1) for group in groups):
            self._platform.descriptors.reserve(self, count)

    def withdraw(self) -> None:
        self._platform.descriptors.release(self)

    def connect_groups(self, divisions: list[list[Group]]) -> None:
        """Connect the Gloo groups that are not connected yet.

        `divisions` has a list of groups for each way in which a collective divides the devices. All
        hosts connect the groups in the same order, so that none deadlocks.
        """
        try:
            for batch in rounds(divisions, self._connected):
                if own := [group for group in batch if self._own.intersection(group)]:
                    groups = [[self._devices[at] for at in group] for group in own]
                    self._platform.connector.connect(self.client, groups)
                self._connected.update(batch)
        finally:
            self.withdraw()

    def fit(self, order: tuple[int, ...] | None) -> object:
        return self._fits.setdefault(order, [self.hold])

    def watch(self, endpoints: Collection[Address], timeout: float) -> None:
        if self.endpoint is not None:
            for sock in sockets.connections(self.endpoint, endpoints):
                with contextlib.suppress(OSError):
                    tune(sock, timeout)

    def activity(self) -> Activity:
        return Activity.WAITING

    def abort(self, endpoints: Collection[Address]) -> None:
        if self.endpoint is not None:
            for sock in sockets.connections(self.endpoint, endpoints):
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._rendezvous is not None:
            self._rendezvous.close()
        self.withdraw()
        if len(self._members) > 1:
            self.client = self.hold = self._store = self._gloo = self.sharding = None
            self._devices, self.local, self._fits = [], [], {}
            self._platform.note_garbage()


class GlooLoaded(xla.XlaLoaded):
    """A loaded CPU program with collectives between hosts. Its first launch connects Gloo."""

    def __init__(self, runner: CpuRunner, divisions: list[list[Group]], *loaded: Any) -> None:
        super().__init__(*loaded)
        self._runner, self._unconnected = runner, divisions

    def reserve(self) -> None:
        self._runner.reserve(self._unconnected)

    def launch(self, arguments: list[DeviceArray], launch: int) -> Launched:
        if self._unconnected:
            self._runner.connect_groups(self._unconnected)
            self._unconnected = []
        return xla.XlaLoaded.launch(self, arguments, launch)


class CpuPort(xla.XlaPort):
    """A parameter or result of a program on CPUs, whose shards are NumPy arrays."""

    def __init__(self, runner: CpuRunner, slot: Slot) -> None:
        super().__init__(slot, runner.sharding, runner.local)
        self.fit = runner.fit(slot.order)
        self._owner = runner.hold
        self.copies = slot.order is not None or BY_NAME[slot.dtype].bits < 8

    def _place(self, shards: Sequence[Shard]) -> DeviceArray:
        values = [shard.view(self._dtype) for shard in shards]
        if self._order is not None:  # CPU programs read only a buffer's bytes.
            laid_out = (np.ascontiguousarray(value.transpose(self._order)) for value in values)
            values = [value.reshape(self._shape) for value in laid_out]
        return self._put(values)

    def _view(self, array: DeviceArray, position: int) -> Shard:
        """A NumPy view of a shard. While the view lives, a donation of the shard copies it."""
        shard = array._arrays[position]
        if self.copies:  # JAX would keep the copy, or its failure, for as long as the array lives.
            shard = _jax.ArrayImpl(shard.aval, shard.sharding, [shard], True, _skip_checks=True)
        view, copied = shard._single_device_array_to_np_array_did_copy()
        if self._owner is not None and not copied:
            weakref.finalize(view, id, self._owner).atexit = False  # The client must outlive views.
        return cast(Shard, view.view(self._raw))


def open_platform(devices: int) -> CpuPlatform:
    # By default a collective fails when a member is 30 minutes late. The compiler does not get this
    # flag, since its flags are part of the compilation cache's keys.
    os.environ["XLA_FLAGS"] = f"{_PATIENCE} {os.environ['XLA_FLAGS']}"
    process.wait_when_woken()
    return CpuPlatform(devices)


def open_builder() -> CpuPlatform:
    return CpuPlatform(devices=1)
