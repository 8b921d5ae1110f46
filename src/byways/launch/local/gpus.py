"""Divides this machine's GPUs among the workers of a local cluster."""

import itertools
import subprocess
from collections.abc import Mapping

from byways.base.errors import BywaysError
from byways.base.topology import plural
from byways.launch.spec.cluster import ClusterSpec
from byways.protocol.hardware import CUDA

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SECONDS = 60


def list_gpus(environment: Mapping[str, str]) -> list[str]:
    if _VISIBLE in environment:  # CUDA ignores the list from its first invalid entry on.
        names = [name.strip() for name in environment[_VISIBLE].split(",")]
        return list(itertools.takewhile(lambda name: name and name[0] != "-", names))
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=_SECONDS).split()
    except (OSError, subprocess.SubprocessError):
        return []


def share_gpus(
    spec: ClusterSpec, environment: Mapping[str, str]
) -> dict[tuple[int, int], dict[str, str]]:
    """Assigns GPUs to workers. Returns each worker's environment variables, by slice and host.

    Raises if there are too few GPUs. One that `CUDA_VISIBLE_DEVICES` lists twice is shared.
    """
    if spec.platform != CUDA:
        return {}
    gpus, counts = list_gpus(environment), spec.shape.counts * spec.physical_slices
    workers = itertools.product(range(spec.physical_slices), range(spec.shape.hosts))
    if len(gpus) < sum(counts):
        source = _VISIBLE if _VISIBLE in environment else "nvidia-smi"
        raise BywaysError(
            f"--platform cuda needs {plural(sum(counts), 'GPU')} for this cluster, and "
            f"{source} shows {len(gpus) or 'none'} here. Ask for fewer slices, hosts or devices, "
            "or use --platform cpu"
        )
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if len(set(gpus)) < len(gpus) else {}
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return {
        worker: {_VISIBLE: ",".join(gpus[start:stop]), **sharing}
        for worker, (start, stop) in zip(workers, bounds, strict=True)
    }
