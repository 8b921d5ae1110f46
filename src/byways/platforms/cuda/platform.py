"""The platform for NVIDIA GPUs. A worker has one PJRT client, which spans all the proxy's hosts.

NCCL's cliques belong to the whole process, but `platforms/cuda/coordination.py` lets a worker abort
those of one device list and keep the rest.
"""

from byways.platforms.cuda import nvidia  # isort: skip  # This import sets jax up, so it is first.

import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import msgspec
from jax._src.lib import cuda_path
from jaxlib import _jax, version

from byways.platforms import Meeting
from byways.platforms.cuda import hlo
from byways.platforms.cuda.coordination import Coordinator
from byways.platforms.cuda.driver import Contexts
from byways.platforms.cuda.incarnations import incarnations_for
from byways.platforms.cuda.progress import LaunchThreads
from byways.platforms.cuda.runner import GpuRunner
from byways.platforms.cuda.unloading import Unloader
from byways.platforms.keyvalues import KeyValues
from byways.platforms.xla import running as xla
from byways.platforms.xla.accelerator import AcceleratorBuilder, AcceleratorPlatform, World
from byways.platforms.xla.kernels import prepare_kernels
from byways.protocol.programs import Source

# JAX's persistent cache sets each of these flags to a path of that name, on the client's machine.
_CLIENT_CACHES = ("xla_gpu_per_fusion_autotune_cache_dir", "xla_gpu_kernel_cache_file")
# From jaxlib 0.12.1, XLA wants a GPU to plan cuDNN's attention. A description needs no plan.
_WITHOUT_CUDNN = ("xla_gpu_experimental_disable_binary_libraries", True)
_OVERRIDES = [
    ("xla_gpu_shard_autotuning", False),
    # XLA would end the process when one local GPU begins a program 30 s after another.
    ("xla_gpu_executable_terminate_timeout_seconds", 2_000_000_000),
]
_NCCL_DEFAULTS = {
    # If NCCL connected at a collective's first use, a lost peer could fail only some local GPUs.
    "NCCL_RUNTIME_CONNECT": "0",
    # NCCL's monitoring service would listen on sockets that an aborted set-up shuts down.
    "NCCL_RAS_ENABLE": "0",
}
# Lines of XLA's description that say where a GPU is, and would make each one a kind of its own.
_LOCATION_LINES = re.compile(r"^ *(pci_bus_id|numa_node|cluster_uuid|clique_id):.*\n", re.MULTILINE)


def _options(source: Source, devices: Sequence[Any]) -> Any:
    prepare_kernels(source)
    options = xla.options_for(source, devices)
    # A client sends all its XLA flags, which would override this process's own.
    options.env_option_overrides = [*options.env_option_overrides, *_OVERRIDES]
    flags = options.executable_build_options.debug_options
    # XLA runs the ptxas in this folder, and the client has named a folder on its own machine.
    own_options = _jax.CompileOptions()  # Its flags point into it, and do not keep it alive.
    own_flags = own_options.executable_build_options.debug_options
    flags.xla_gpu_cuda_data_dir = cuda_path or own_flags.xla_gpu_cuda_data_dir
    for name in _CLIENT_CACHES:
        if PurePath(getattr(flags, name)).name == name:
            setattr(flags, name, "")
    return options


class CudaBuilder(AcceleratorBuilder):
    """Compiles programs on the head node, which has no GPU, to learn their shapes and layouts."""

    noun, target = "GPU", f"cuda {version.__version__}"

    def __init__(self) -> None:
        nvidia.load_plugin()
        xla.configure()

    def _absent_devices(self, source: Source) -> Sequence[Any]:
        return nvidia.absent_devices(source.config, source.replicas * source.partitions)

    def _compile(self, module: Any, source: Source, devices: Sequence[Any]) -> Any:
        options = _options(source, devices)
        if b"__cudnn$" in source.module and version.__version_info__ >= (0, 12, 1):
            options.env_option_overrides = [*options.env_option_overrides, _WITHOUT_CUDNN]
        executable = nvidia.compile_for_absent(module, devices, options)
        if b"python_gpu_callback" in source.module:
            hlo.refuse_partial_bytes(executable.hlo_modules()[0].to_string())
        return executable


class CudaPlatform(AcceleratorPlatform):
    """The `Platform` of a worker with NVIDIA GPUs. It holds the state that all programs share."""

    def __init__(self, devices: int) -> None:
        found = nvidia.probe(devices)
        super().__init__(
            msgspec.structs.replace(found, config=_LOCATION_LINES.sub("", found.config))
        )
        for name, value in _NCCL_DEFAULTS.items():
            os.environ.setdefault(name, value)
        self._unloader = Unloader()
        self._contexts: Contexts | None = None

    def runner(self, meeting: Meeting) -> GpuRunner:
        world = self._get_world()
        return GpuRunner(
            world, meeting, self.hardware, self._coordinator, self._launch_threads, self._unloader
        )

    def collect(self) -> None:
        self._unloader.unload_idle()
        super().collect()

    def fatal_error(self) -> str | None:
        if error := self._contexts and self._contexts.sticky_error():
            return f"a GPU failed with {error}, after which CUDA needs a new process"
        return None

    def _make_world(self, host: int, devices: Sequence[int], ip: str) -> World:
        world = CudaWorld(host, devices, ip)
        self._contexts, self._launch_threads = Contexts(devices[host]), LaunchThreads()
        self._coordinator = world.coordinator
        return world


class CudaWorld:
    """A GPU worker's one PJRT client, which sees the GPUs of every host of the cluster."""

    options = staticmethod(_options)

    def __init__(self, host: int, devices: Sequence[int], ip: str) -> None:
        # XLA compiles only for hosts with equal numbers of GPUs. So each real host is described
        # as `span` hosts like this one, which also gives a GPU the same id on every host.
        span = math.lcm(*devices) // devices[host]
        described, own = [devices[host]] * (len(devices) * span), host * span
        ids = nvidia.device_ids(described)
        self.coordinator = Coordinator(ids)
        try:
            # Never `connect()` this client: its heartbeats would abort us when a peer dies.
            self._store = _jax.get_distributed_runtime_client(
                self.coordinator.address, own, use_compression=False
            )
            self.client = nvidia.make_client(own, described, self._store, ip)
        except BaseException:
            self.coordinator.close()
            raise
        incarnations = incarnations_for(self.coordinator, self._store)
        self.select, self.launching = incarnations.select, incarnations.launching
        by_id = {device.id: device for device in self.client.devices()}
        self.devices: Sequence[Sequence[Any]] = [
            [by_id[number] for number in itertools.chain(*ids[at * span : (at + 1) * span])][:count]
            for at, count in enumerate(devices)
        ]

    def wiring(self, devices: Sequence[Any]) -> None:
        """None, since an executable runs on any GPUs of the kind that it was built for."""

    def admit(self, incarnation: int, keyvalues: KeyValues) -> None:
        self.coordinator.admit(incarnation, keyvalues)

    def dismiss(self, incarnation: int) -> None:
        self.coordinator.dismiss(incarnation)


open_platform, open_builder = CudaPlatform, CudaBuilder
