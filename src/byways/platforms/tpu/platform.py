"""The TPU platform. A worker's one PJRT client spans its slice, or all slices under MegaScale.

libtpu reads its host's position from variables, and asks Google's metadata server for any that are
missing unless it is told not to. A host cannot rejoin, so a slice always restarts as a whole.
"""

import byways.platforms.xla.environment  # noqa: F401  # isort: skip

import contextlib
import math
import os
import socket
import threading
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import cloud_tpu_init, hardware_utils, xla_bridge
from jaxlib import _jax, version

from byways.base.errors import BywaysError, Code, refusal
from byways.base.topology import plural
from byways.base.tpus import TpuShape, parse_tpu
from byways.platforms import Meeting
from byways.platforms.keyvalues import KeyValues
from byways.platforms.xla import running as xla
from byways.platforms.xla.accelerator import (
    AcceleratorBuilder,
    AcceleratorPlatform,
    AcceleratorRunner,
    World,
)
from byways.protocol.hardware import TPU, Hardware, tpu_hardware
from byways.protocol.programs import Binary, Description, Source
from byways.protocol.runtimes import StartRuntime

_INSTALL = (
    "--platform tpu needs libtpu, on the head and on the workers: pip install 'byways[tpu]'. "
    "Without --platform, CPU devices stand in for a TPU shape"
)
# GKE sets these variables by its own numbering of pods, which would contradict ours.
_GKE_VARIABLES = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")


def _find_library() -> str:
    os.environ["TPU_SKIP_MDS_QUERY"] = "true"
    if (path := cloud_tpu_init.get_tpu_library_path()) is None:
        raise BywaysError(_INSTALL)
    for name in _GKE_VARIABLES:
        os.environ.pop(name, None)
    return path


def _listed(values: Sequence[object]) -> str:
    return ",".join(map(str, values)).lower()


def _product(shape: TpuShape) -> str:
    return f"{shape.family.product}-{math.prod(shape.grid) * shape.family.cores}"


def _variables(start: StartRuntime, shape: TpuShape, ports: Sequence[int]) -> dict[str, str]:
    """The variables for libtpu: first those that GKE gives a pod, then those that JAX sets."""
    variables = {
        "TPU_ACCELERATOR_TYPE": _product(shape),
        "TPU_TOPOLOGY": shape.sides,
        "TPU_TOPOLOGY_WRAP": _listed(shape.rings),
        "TPU_TOPOLOGY_ALT": _listed([shape.twisted]),
        "TPU_HOST_BOUNDS": _listed(shape.host_grid),
        "TPU_CHIPS_PER_HOST_BOUNDS": _listed(shape.block),
        "TPU_WORKER_HOSTNAMES": _listed([address.host for address in start.hosts]),
        "TPU_WORKER_ID": str(start.rank),
        "TPU_PROCESS_BOUNDS": _listed(shape.host_grid),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _listed(shape.block),
        "TPU_PROCESS_ADDRESSES": _listed(start.hosts),
        "TPU_PROCESS_PORT": str(ports[0]),
        "CLOUD_TPU_TASK_ID": str(start.rank),
    }
    if start.slices > 1:
        variables |= {
            "MEGASCALE_COORDINATOR_ADDRESS": str(start.coordinator),
            "MEGASCALE_PORT": str(ports[1]),
            "MEGASCALE_NUM_SLICES": str(start.slices),
            "MEGASCALE_SLICE_ID": str(start.slice),
        }
    return variables


def _position_of(device: Any, slices: int) -> tuple[int, tuple[int, ...], int]:
    return device.slice_index if slices > 1 else 0, tuple(device.coords), device.core_on_chip


def _by_host(devices: Sequence[Any], shape: TpuShape, slices: int) -> list[list[Any]]:
    """Groups `devices` by host, in the proxy's order. Raises if they do not match `shape`.

    The proxy orders devices by their coordinates, which is not the order of libtpu's ids.
    """
    found = {_position_of(device, slices): device for device in devices}
    wanted = [
        [(index, *shape.locate(host, local)) for local in range(shape.host_devices)]
        for index in range(slices)
        for host in range(shape.hosts)
    ]
    if found.keys() != {place for places in wanted for place in places}:
        raise BywaysError(
            f"libtpu found {plural(len(found), 'device')} with coordinates up to {max(found)[1]}, "
            f"which is not {plural(slices, 'slice')} of {shape}. Give the real --topology"
        )
    return [[found[place] for place in places] for places in wanted]


class TpuBuilder(AcceleratorBuilder):
    """Compiles TPU programs on the head, for a described topology and without any chips."""

    noun, target = "TPU", f"tpu {version.__version__}"

    def __init__(self) -> None:
        library = os.stat(_find_library())
        self.target += f" {library.st_size}"  # libtpu is released apart from jaxlib.
        os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # Or libtpu locks this machine's TPUs.
        xla.configure()
        self._lock = threading.Lock()
        self._described: dict[tuple[TpuShape, int], list[Any]] = {}

    def compile(self, source: Source) -> tuple[Binary, Description]:
        if b"_xla_host_transfer_rendezvous" in source.module:  # Nothing would answer the callback.
            text = "TPU workers run no host callbacks: return the value, or use colocated Python"
            raise refusal(text, Code.UNIMPLEMENTED)
        return super().compile(source)

    def _absent_devices(self, source: Source) -> Sequence[Any]:
        shape, count = parse_tpu(source.config), source.replicas * source.partitions
        slices = math.ceil(count / (shape.hosts * shape.host_devices))
        with self._lock:
            if (shape, slices) not in self._described:
                self._described[shape, slices] = self._describe(shape, slices)
        return self._described[shape, slices][:count]

    @staticmethod
    def _describe(shape: TpuShape, slices: int) -> list[Any]:
        family = shape.family
        os.environ.update(TPU_ACCELERATOR_TYPE=_product(shape), TPU_WORKER_HOSTNAMES="localhost")
        topology = xla_bridge.make_pjrt_tpu_topology(  # type: ignore[no-untyped-call]
            f"{family.product.replace('litepod', 'e')}:{shape.sides}",
            chip_config_name="megacore" if family.cores > family.devices else "default",
            chips_per_host_bounds=shape.block,
            num_slices=slices,
            wrap=shape.rings,
        )
        hosts = _by_host(topology._make_compile_only_devices(), shape, slices)
        return [device for devices in hosts for device in devices]

    def _compile(self, module: Any, source: Source, devices: Sequence[Any]) -> Any:
        options = xla.options_for(source, devices)
        return devices[0].client.compile(module, _jax.DeviceList(tuple(devices)), options)


class TpuPlatform(AcceleratorPlatform):
    """The `Platform` of a TPU worker. All hosts of its slice start their runtime together."""

    def __init__(self) -> None:
        self._library = _find_library()
        if not hardware_utils.num_available_tpu_chips_and_device_id()[0]:  # type: ignore[no-untyped-call]
            raise BywaysError(
                "--platform tpu found no TPU chip on this machine. Start each worker on a TPU "
                "host, or leave out --platform, so that CPU devices stand in"
            )
        super().__init__(Hardware(TPU, "TPU"))
        self._held = [socket.socket(), socket.socket()]
        for sock in self._held:
            sock.bind(("", 0))
        self.runtime_ports = tuple(sock.getsockname()[1] for sock in self._held)

    def start_runtime(self, start: StartRuntime) -> int:
        self.spent, shape = True, parse_tpu(start.shape)
        self.hardware = tpu_hardware(shape)
        os.environ.update(_variables(start, shape, self.runtime_ports))
        for sock in self._held:
            sock.close()
        options = {"ml_framework_name": "JAX", "ml_framework_version": jax.__version__}
        client = xla_bridge.make_tpu_client(self._library, options)
        self._started = world = TpuWorld(client, shape, start)
        own = set(client.local_devices())
        for host, devices in world.devices.items():
            if set(devices) == own:
                return int(host) % shape.hosts
        raise BywaysError(
            f"this host's {plural(len(own), 'device')} are not one host's part of {shape}. Give "
            "the real --topology, and start one worker on each TPU host"
        )

    def runner(self, meeting: Meeting) -> AcceleratorRunner:
        if not self._started.devices.keys() >= set(meeting.hosts):
            raise refusal(
                "a program can span TPU slices only if they start and stop together. Leave out "
                "--elastic-slices, --min-slices and --spare-slices, or give each slice programs "
                "of its own and move arrays with jax.device_put",
                Code.FAILED_PRECONDITION,
            )
        return super().runner(meeting)

    def _make_world(self, host: int, devices: Sequence[int], ip: str) -> World:
        return self._started


class TpuWorld:
    """A TPU worker's one PJRT client, with its devices by virtual host. It implements `World`."""

    options = staticmethod(xla.options_for)

    def __init__(self, client: Any, shape: TpuShape, start: StartRuntime) -> None:
        self.client, self._slices = client, start.slices
        first = 0 if start.slices > 1 else start.slice * shape.hosts
        self.devices: Any = dict(enumerate(_by_host(client.devices(), shape, start.slices), first))

    def wiring(self, devices: Sequence[Any]) -> object:
        """The number of slices and each device's position, which an executable is compiled for.

        They are part of its cache key, since it routes data over specific links between chips.
        """
        return self._slices, [_position_of(device, self._slices) for device in devices]

    def admit(self, incarnation: int, keyvalues: KeyValues) -> None:
        """Nothing to do: the links between chips need no setting up."""

    def select(self, incarnation: int, device: Any) -> None:
        """Nothing to do: libtpu matches launches by their ids."""

    def launching(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def dismiss(self, incarnation: int) -> None:
        """Nothing to do: only the end of the process stops a TPU collective."""


def open_platform(devices: int) -> TpuPlatform:
    return TpuPlatform()


open_builder = TpuBuilder
