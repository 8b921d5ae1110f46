"""The code that GPUs and TPUs share. A worker has one PJRT client, which runs every program.

The devices' memory and collectives belong to the whole process, so a list of devices cannot have
its own client, as on CPUs. A platform supplies the one client as a `World`, and the devices that
the head compiles for.
"""

import hashlib
import logging
import os
import threading
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.interpreters import mlir
from jaxlib import _jax, version

from byways.base.address import Address
from byways.base.errors import Code, refusal
from byways.base.shapes import Shape
from byways.platforms import Activity, Caller, DeviceArray, Launched, Loaded, Meeting
from byways.platforms.keyvalues import KeyValues
from byways.platforms.xla import memory
from byways.platforms.xla import running as xla
from byways.platforms.xla.callbacks import CallingLoaded, can_serialize, compile_calling
from byways.platforms.xla.describe import describe, signature_of
from byways.platforms.xla.partitioning import refuse_client_pointers
from byways.protocol.hardware import Hardware
from byways.protocol.messages import encode
from byways.protocol.programs import Binary, Description, Signature, Slot, Source

logger = logging.getLogger(__name__)


class World(Protocol):
    """A GPU or TPU worker's one PJRT client, on which all its programs run.

    An `incarnation` is an id for the collectives of one list of devices. It is new each time that
    those devices' hosts connect.
    """

    client: Any
    devices: Sequence[Sequence[Any]]
    """The client's devices, indexed by the proxy's host number and then by position on the host."""

    def options(self, source: Source, devices: Sequence[Any]) -> Any:
        """XLA's options for compiling `source` for `devices`."""

    def wiring(self, devices: Sequence[Any]) -> object:
        """What an executable depends on about these devices, beyond their kind and hosts."""

    def admit(self, incarnation: int, keyvalues: KeyValues) -> None: ...

    def select(self, incarnation: int, device: Any) -> None:
        """Make the next launch use the communicators that have the id `incarnation`.

        The worker's `LaunchOrder` must have admitted the caller to `device`, which is on this host.
        """

    def launching(self) -> AbstractContextManager[None]:
        """A context manager to hold around every launch on the client, of whatever program."""

    def dismiss(self, incarnation: int) -> None:
        """Abort the collectives that run under the id `incarnation`, as far as the runtime can."""


class AcceleratorBuilder:
    """Compiles a GPU or TPU program on the head node, only to learn its shapes and layouts.

    A worker compiles it again to run it.
    """

    noun: str
    target: str

    def compile(self, source: Source) -> tuple[Binary, Description]:
        if source.compiled:
            text = (
                f"{self.noun} workers take no serialized executables: pass the function to jax.jit"
            )
            raise refusal(text, Code.UNIMPLEMENTED)
        refuse_client_pointers(source)
        devices = self._absent_devices(source)
        with xla.reading(source), mlir.make_ir_context():
            module = _jax.mlir.deserialize_portable_artifact(source.module)
            return Binary(source, b"", ""), describe(self._compile(module, source, devices))

    def _absent_devices(self, source: Source) -> Sequence[Any]:
        raise NotImplementedError

    def _compile(self, module: Any, source: Source, devices: Sequence[Any]) -> Any:
        raise NotImplementedError


class AcceleratorPlatform:
    """The base of the GPU and TPU platforms. It makes the one PJRT client on first use."""

    ordered = own_memory = True
    spent = disposable = False
    in_flight = 2  # Each run in flight keeps its arguments alive.

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        xla.configure()
        self._lock = threading.Lock()
        self._world: World | None = None

    def enlist(self, host: int, devices: Sequence[int], ip: str) -> None:
        self._place = host, devices, ip

    def runner(self, meeting: Meeting) -> "AcceleratorRunner":
        return AcceleratorRunner(self._get_world(), meeting, self.hardware)

    def draft(self, device: int, dtype: str, shape: Shape) -> memory.DeviceDraft:
        own = self._get_world().devices[self._place[0]]
        return memory.DeviceDraft(own[device], device, dtype, shape)

    def _get_world(self) -> World:
        with self._lock:  # The client is made on first use, since that takes seconds.
            if self._world is None:
                self.spent = True
                self._world = self._make_world(*self._place)
                memory.launching = self._world.launching
            return self._world

    def collect(self) -> None:
        _jax.collect_garbage()

    def fatal_error(self) -> str | None:
        return None

    def _make_world(self, host: int, devices: Sequence[int], ip: str) -> World:
        raise NotImplementedError


class AcceleratorRunner:
    """Loads programs for one list of GPUs or TPUs, on the worker's one PJRT client."""

    endpoint: Address | None = None

    def __init__(self, world: World, meeting: Meeting, hardware: Hardware) -> None:
        self._world, self._meeting, self._hardware = world, meeting, hardware
        self.devices = [world.devices[meeting.hosts[rank]][at] for rank, at in meeting.members]
        self.local = [d for d in self.devices if d.process_index == world.client.process_index()]
        self.indices = [at for rank, at in meeting.members if rank == meeting.rank]
        digest = hashlib.sha256(repr(meeting.name).encode()).digest()
        self._incarnation = int.from_bytes(digest[:7]) + 1
        self._fits: dict[object, object] = {}

    def connect(self) -> None:
        if len(self.devices) > 1:
            self._world.admit(self._incarnation, self._meeting.keyvalues)

    def load(self, binary: Binary, signature: Signature, caller: Caller) -> Loaded:
        def load(callbacks: Sequence[Any]) -> Loaded:
            return self._adopt(self._build(binary, signature, callbacks), signature)

        return CallingLoaded(load, signature.callbacks, caller) if signature.callbacks else load([])

    def _build(self, binary: Binary, signature: Signature, callbacks: Sequence[Any]) -> Any:
        client, source, listed = self._world.client, binary.source, tuple(self.devices)
        options = self._world.options(source, listed)

        def load(build: bytes) -> Any:
            return client.deserialize_executable(build, _jax.DeviceList(listed), options, callbacks)

        def make() -> tuple[Any, bytes]:
            with xla.reading(source):
                executable = compile_calling(client, source.module, listed, options, callbacks)
            logger.info("compiled and tuned %s", signature.name)
            try:
                return executable, executable.serialize() if can_serialize(signature) else b""
            except jax.errors.JaxRuntimeError as error:
                logger.warning("every worker has to compile %s: %s", signature.name, error)
                return executable, b""

        # XLA chooses a collective's kernel by which of its devices share a host.
        hosts = [rank for rank, _ in self._meeting.members] if signature.collective else []
        flags = sorted(set(os.environ["XLA_FLAGS"].split()))
        runtime = version.__version__, client.platform_version, flags, self._world.wiring(listed)
        key = hashlib.sha256(encode((binary.key, self._hardware, runtime, hosts))).hexdigest()
        return self._meeting.obtain(key, signature.name, load, make)

    def _adopt(self, executable: Any, signature: Signature) -> Loaded:
        """Wrap `executable`, or raise if its layouts or donations differ from `signature`.

        `signature` comes from the head node's compilation, which had no devices to autotune on.
        """
        own = signature_of(executable)
        if any(
            getattr(own, n) != getattr(signature, n) for n in ("parameters", "results", "donated")
        ):
            raise refusal(
                f"{signature.name} has other layouts or donations on a worker than on the head. "
                "Give them the same jax and XLA_FLAGS, and name layouts instead of Layout.AUTO",
                Code.FAILED_PRECONDITION,
            )
        return self._loaded(executable, own)

    def _loaded(self, executable: Any, signature: Signature) -> "AcceleratorLoaded":
        return AcceleratorLoaded(self, executable, signature)

    def fit(self, slot: Slot) -> object:
        return self._fits.setdefault((slot.order, slot.tiling, slot.on_host), object())

    def take_turn(self) -> AbstractContextManager[None]:
        if len(self.devices) > 1:
            self._world.select(self._incarnation, self.local[0])
        return self._world.launching()

    def withdraw(self) -> None:
        """Nothing to do: an accelerator sets nothing aside for a run."""

    def watch(self, endpoints: Collection[Address], timeout: float) -> None:
        """Nothing to do: the runtime manages the connections of its collectives."""

    def activity(self) -> Activity:
        return Activity.WAITING

    def abort(self, endpoints: Collection[Address]) -> None:
        self.close()

    def close(self) -> None:
        self._world.dismiss(self._incarnation)


class AcceleratorPort(xla.XlaPort):
    """A parameter or result of a program on an accelerator. Its arrays are `memory.Resident`."""

    def __init__(self, runner: AcceleratorRunner, slot: Slot) -> None:
        kind = memory.PINNED if slot.on_host else memory.DEVICE
        super().__init__(slot, xla.manual_sharding(runner.devices, kind), runner.local)
        self.fit, self._indices = runner.fit(slot), runner.indices
        self._axes, self._tiling = slot.order or tuple(range(len(self._shape))), slot.tiling
        self._shardings = [memory.sharding_on(device, kind) for device in runner.local]

    def join(self, arrays: list[Any]) -> Any:
        return _jax.ArrayImpl(self._aval, self._sharding, arrays, True, True)

    def _split(self, array: Any) -> list[memory.Share]:
        """Splits `array` into a `Share` of each local shard.

        Each gets a single-device sharding, since `jit` would refuse the array's manual one.
        """
        return [
            memory.Share.of(_jax.ArrayImpl(self._aval, place, [shard], True, True), index)
            for shard, place, index in zip(
                array._arrays, self._shardings, self._indices, strict=True
            )
        ]

    def _put(self, values: Sequence[Any]) -> memory.Resident:
        return memory.Resident(super()._put(values))

    def _place(self, shards: Sequence[Any]) -> memory.Resident:
        if isinstance(shards[0], np.ndarray):
            arrays = jax.device_put([shard.view(self._dtype) for shard in shards], self._shardings)
            return memory.Resident(self.join(list(map(self._lay_out, arrays, self._shardings))))
        for share, place in zip(shards, self._shardings, strict=True):
            if (array := self._lay_out(share.buffer.array, place)) is not share.buffer.array:
                share.replace(array)
            memory.raise_if_failed(array)  # Or else only that device would skip the program.
        return memory.Resident(self.join([share.buffer.array for share in shards]), shards)

    def _lay_out(self, array: Any, place: Any) -> Any:
        if array.sharding.memory_kind != place.memory_kind:
            array = memory.copy_to(array, place)
        own = array.format.layout
        if (own.major_to_minor, own.tiling or ()) == (self._axes, self._tiling):
            return array
        layout = Layout(self._axes, self._tiling, own.sub_byte_element_size_in_bits)
        with memory.launching():
            return jax.device_put(array, Format(layout, place))

    def _view(self, array: memory.Resident, position: int) -> memory.Share:
        return array.share(position, self._split)


class AcceleratorLoaded(xla.XlaLoaded):
    """A program that is loaded on GPUs or TPUs. It copies shared buffers before donating them."""

    def __init__(self, runner: AcceleratorRunner, executable: Any, signature: Signature) -> None:
        ports = {
            slot: AcceleratorPort(runner, slot)
            for slot in {*signature.parameters, *signature.results}
        }
        parameters = [ports[slot] for slot in signature.parameters]
        super().__init__(executable, parameters, [ports[slot] for slot in signature.results])
        self._runner = runner
        self._donated = [(index, parameters[index].join) for index in signature.donated]

    def launch(self, arguments: list[DeviceArray], launch: int) -> Launched:
        arrays = [argument.array for argument in arguments]
        for index, join in self._donated:
            arrays[index] = arguments[index].for_donation(join)
        results, wait = self._start(arrays, launch)
        return list(map(memory.Resident, results)), wait

    def _start(self, arrays: list[Any], launch: int) -> Launched:
        with self._runner.take_turn():
            return super().launch(arrays, launch)

    def fault(self, results: list[DeviceArray]) -> Exception | None:
        """The error of a local device on which the run has already failed, or None.

        The error is read from the first of `results` that no later run has taken by donation.
        """
        for array in (result.array for result in results):
            error = None if array.is_deleted() else super().fault([array])
            if not array.is_deleted():
                return error
        return None
