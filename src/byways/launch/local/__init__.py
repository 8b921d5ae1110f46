"""Runs clusters and workloads on this machine.

The SSH and Slurm engines reuse its code for a workload's state folder and head process.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from byways.launch.local.cluster import Cluster as Cluster


def __getattr__(name: str) -> Any:
    # `Cluster` is imported lazily, so that users of a workload's folder do not load the supervisor.
    if name != "Cluster":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.cluster").Cluster
