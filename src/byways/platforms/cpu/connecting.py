"""Connects the Gloo groups of a program's collectives before the program runs.

Gloo connects a group at its first collective, and gives up on a member that is 30 s late. That may
be deep in a program. So right after all hosts have said that they are ready to run, a program of
nothing but one all-reduce runs in each group.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxlib import _jax

from byways.platforms.cpu.groups import Group

_MODULE = b"""
func.func @main() -> tensor<ui32> {
  %own = stablehlo.replica_id : tensor<ui32>
  %sum = "stablehlo.all_reduce"(%own) ({
  ^bb0(%left: tensor<ui32>, %right: tensor<ui32>):
    %both = stablehlo.add %left, %right : tensor<ui32>
    stablehlo.return %both : tensor<ui32>
  }) {replica_groups = dense<> : tensor<0x0xi64>} : (tensor<ui32>) -> tensor<ui32>
  return %sum : tensor<ui32>
}
"""


class Connector:
    """Connects Gloo groups by running one tiny all-reduce in each.

    The all-reduce is over all replicas, however many there are. So a process compiles it once, and
    then loads it with one partition for each group, whose replicas are the group's devices.
    """

    def __init__(self) -> None:
        self._compiled: bytes | None = None
        self._lock = threading.Lock()

    def connect(self, client: Any, groups: Sequence[Sequence[Any]]) -> None:
        """Connect `groups`, which are disjoint, of one size, and include devices of this host."""
        executable = self._load(client, np.array(groups).T)
        executable.execute_sharded([], True, 1).consume_token().block_until_ready()

    def _load(self, client: Any, grid: Any) -> Any:
        with self._lock:
            if self._compiled is None:
                own = (g for g in grid.T if any(d in client.local_devices() for d in g))
                executable = client.compile_and_load(_MODULE, *_place(next(own)[:, None]))
                self._compiled = executable.serialize()
        return client.deserialize_executable(self._compiled, *_place(grid))


def _place(grid: Any) -> tuple[Any, Any]:
    options: Any = _jax.CompileOptions()
    options.num_replicas, options.num_partitions = grid.shape
    ids = np.array([[device.id for device in row] for row in grid])
    options.device_assignment = _jax.DeviceAssignment.create(ids)
    return _jax.DeviceList(tuple(grid.flat)), options


def rounds(divisions: list[list[Group]], connected: set[Group]) -> Iterator[list[Group]]:
    """Yields the groups of devices that are not yet `connected`, in batches.

    The groups of a batch are disjoint and of one size, so one program can connect them all.
    """
    seen = set(connected)
    for groups in divisions:
        by_size = defaultdict(list)
        for group in groups:
            if len(group) > 1 and group not in seen:
                seen.add(group)
                by_size[len(group)].append(group)
        yield from by_size.values()
