"""Loads and uses JAX's CUDA plugin. Run as a module, it prints a description of the local GPUs."""

from byways.platforms.xla import environment  # isort: skip

import functools
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import msgspec
from jax._src import xla_bridge
from jaxlib import _jax, xla_client

from byways.base.errors import BywaysError, abridge
from byways.base.topology import plural
from byways.platforms.cuda.nvidia_versions import SKIP_VARIABLE, check_versions
from byways.protocol.hardware import CUDA, GPU_ATTRIBUTES, Hardware

logger = logging.getLogger(__name__)

_NEVER = 2_000_000_000
_FLAGS = (
    # Without these three flags, a collective cannot be aborted.
    "--xla_gpu_nccl_terminate_on_error=false",
    "--xla_gpu_nccl_blocking_communicators=false",
    "--xla_gpu_nccl_async_execution=true",
    # XLA uses the result of a split at once, but NCCL has none yet unless the communicator blocks.
    "--xla_gpu_enable_nccl_comm_splitting=false",
    # XLA would wait for every host of the cluster to tune a share of each program.
    "--xla_gpu_shard_autotuning=false",
    # XLA would abort the process when one GPU reaches its first collective 40 s after another.
    f"--xla_gpu_first_collective_call_terminate_timeout_seconds={_NEVER}",
)
_PROBE_SECONDS = 100
_INSTALL = (
    "--platform cuda needs JAX's CUDA plugin, on the head and on the workers: "
    "pip install 'byways[cuda]'"
)


@functools.cache
def load_plugin() -> None:
    os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, os.environ["XLA_FLAGS"]])
    # Every host would wait for host 0's fingerprint of the topology, but each has its own.
    os.environ["XLA_PJRT_GPU_VALIDATE_TOPOLOGY"] = "false"
    # JAX's version check needs a GPU, which the head lacks. A worker runs the check in `probe`.
    users_choice, os.environ[SKIP_VARIABLE] = os.environ.get(SKIP_VARIABLE, ""), "1"
    xla_bridge._discover_and_register_pjrt_plugins()  # type: ignore[no-untyped-call]
    os.environ[SKIP_VARIABLE] = users_choice
    if not xla_client.pjrt_plugin_loaded(CUDA):
        raise BywaysError(_INSTALL)
    if not xla_client.pjrt_plugin_initialized(CUDA):
        xla_client.initialize_pjrt_plugin(CUDA)


def probe(devices: int) -> Hardware:
    """Describe this worker's GPUs, or raise if it cannot use `devices` of them.

    A child process looks at the GPUs, since the worker can make only one PJRT client, and has to
    wait for a lease before it does.
    """
    environment.show_warnings()
    load_plugin()
    command = [sys.executable, "-Pm", __name__, str(devices)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
        for line in filter(None, done.stderr.splitlines()):
            logger.warning("while checking the GPUs: %s", line)
        if done.returncode == 0:
            found = msgspec.json.decode(done.stdout.splitlines()[-1], type=Hardware | str)
            if isinstance(found, Hardware):
                return found
            raise BywaysError(f"--platform cuda cannot start: {found}")
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    except subprocess.TimeoutExpired:
        cause = f"the driver did not answer in {_PROBE_SECONDS} s"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    raise BywaysError(
        f"--platform cuda needs {plural(devices, 'GPU')} for this worker: "
        f"{abridge(cause, 600).rstrip('.')}. Check `nvidia-smi`"
        + ("" if visible is None else f" and CUDA_VISIBLE_DEVICES, which is {visible!r}")
        + ", ask for fewer devices, or use --platform cpu"
    )


def device_ids(devices: Sequence[int]) -> list[range]:
    """XLA's global ids for each host's devices, given each host's number of devices."""
    ranges, first = [], 0
    for count in devices:
        ranges.append(range(first, first := first + count))
    return ranges


def _client_options(devices: int) -> dict[str, Any]:
    visible = {"visible_devices": list(range(devices))}
    return dict(xla_client.generate_pjrt_gpu_plugin_options()) | visible


def make_client(host: int, devices: Sequence[int], store: Any, ip: str) -> Any:
    """Make the worker's PJRT client, as virtual host `host`.

    `ip` is unused, since NCCL chooses its network interface by NCCL_SOCKET_IFNAME.
    """
    options = _client_options(devices[host]) | {
        "node_id": host,
        "num_nodes": len(devices),
        "partition_index": host,
        "abort_collectives_on_failure": True,
    }
    return xla_client.make_c_api_client(CUDA, options, store)


def absent_devices(config: str, count: int) -> list[Any]:
    """Compile-only devices of the kind that `config` describes. They need no GPU and no driver."""
    topology = xla_bridge.make_pjrt_topology(CUDA, target_config=config, topology=f"1x1x{count}")
    return list(topology._make_compile_only_devices())


def compile_for_absent(module: Any, devices: Sequence[Any], options: Any) -> Any:
    return devices[0].client.compile(module, _jax.DeviceList(tuple(devices)), options)


def _describe(devices: int) -> Hardware | str:
    """A description of the GPUs, or else of what is wrong with the driver or the libraries."""
    load_plugin()
    if not os.environ[SKIP_VARIABLE]:
        try:
            check_versions()
        except BywaysError as error:
            return str(error)
    # These are the worker's own options, since the allocator's limit depends on them.
    client = xla_client.make_c_api_client(CUDA, _client_options(devices), None)
    if len(found := client.local_devices()) < devices:
        raise BywaysError(f"it sees {plural(len(found), 'GPU')}")
    return Hardware(
        CUDA,
        found[0].device_kind,
        config=_jax.get_topology_for_devices(found).target_config,
        memory_limit=min(map(_memory_limit, found)),
        **{name: getattr(found[0], name) for name in GPU_ATTRIBUTES},
    )


def _memory_limit(gpu: Any) -> int:
    """The bytes that XLA may allocate on `gpu`.

    XLA's `platform` allocator reports no limit, so under it this is all of the GPU's memory.
    """
    return int((gpu.memory_stats() or {}).get("bytes_limit") or gpu.device_memory_bytes_limit)


if __name__ == "__main__":
    try:
        print(msgspec.json.encode(_describe(int(sys.argv[1]))).decode())
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
