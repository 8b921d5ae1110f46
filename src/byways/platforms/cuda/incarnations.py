"""Tells XLA's GPU client which set of NCCL cliques the next launch is to use.

XLA keys a clique by ids of its hosts, called *incarnations*. Byways makes a new incarnation each
time that the hosts behind a list of devices connect (see `coordination.py`).

A launch takes its incarnations from the last answer to `GetAliveTasks`. Before jaxlib 0.12.1, each
GPU's launch then writes them to one map of the whole client, with no lock, while other launches
read that map. A launch with no incarnations leaves the map as it is. So on those releases, an empty
program sets the map while nothing else is being launched, and all other launches have none.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

import numpy as np
from jaxlib import _jax, version

from byways.platforms.cuda.coordination import Coordinator

SHARES_ONE_MAP = version.__version_info__ < (0, 12, 1)
_READING_SECONDS = 1.0
"""How long a launch is assumed to need to read XLA's shared map of incarnations.

The map is not changed during that time. The launch itself may last far longer.
"""
_EMPTY = b"""
func.func @main() -> tensor<ui32> {
  %zero = stablehlo.constant dense<0> : tensor<ui32>
  return %zero : tensor<ui32>
}
"""


class Incarnations:
    """Selects which NCCL cliques the next launch uses, on jaxlib 0.12.1 or later.

    XLA finds cliques by an id, the *incarnation*, which is new each time a program's hosts connect.
    """

    def __init__(self, coordinator: Coordinator, store: Any) -> None:
        self._coordinator, self._store = coordinator, store
        self._selected = 0

    def select(self, incarnation: int, device: Any) -> None:
        """Make later launches use the NCCL cliques that XLA keeps under the id `incarnation`.

        The worker's `LaunchOrder` must have admitted the caller, both to `device` and to
        collectives.
        """
        if self._selected != incarnation:
            self._selected, self._coordinator.launching = 0, incarnation
            self._tell(device)
            self._selected = incarnation

    def launching(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _tell(self, device: Any) -> None:
        """Make XLA ask the coordinator for the id of the NCCL cliques that it is to use next.

        XLA is made to ask for every host, since a launch warns of any host that has no such id.
        """
        self._store.get_live_nodes(self._coordinator.hosts)


class SharedIncarnations(Incarnations):
    """Selects which NCCL cliques launches use, on a jaxlib before 0.12.1.

    There all launches read the cliques' ids from one unlocked map. An empty program sets that map,
    once the launches in progress have had time to read it.
    """

    def __init__(
        self, coordinator: Coordinator, store: Any, empty_program: Callable[[Any], Any]
    ) -> None:
        super().__init__(coordinator, store)
        self._empty_program = empty_program
        self._launch_lock, self._changed = threading.Lock(), threading.Condition()
        self._launches: dict[int, float] = {}
        """When each launch in progress began, by the id of its thread."""

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        with self._launch_lock, self._changed:
            self._launches[threading.get_ident()] = monotonic()
        try:
            yield
        finally:
            with self._changed:
                del self._launches[threading.get_ident()]
                self._changed.notify()

    def _tell(self, device: Any) -> None:
        program = self._empty_program(device)
        with self._launch_lock:
            with self._changed:
                while (left := self._last_began() + _READING_SECONDS - monotonic()) > 0:
                    self._changed.wait(left)
            try:
                super()._tell(device)
                program.execute_sharded([])
            finally:
                self._store.get_live_nodes([])

    def _last_began(self) -> float:
        return max(self._launches.values(), default=-_READING_SECONDS)


def load_empty_program(device: Any) -> Any:
    options: Any = _jax.CompileOptions()
    options.device_assignment = _jax.DeviceAssignment.create(np.array([[device.id]]))
    return device.client.compile_and_load(_EMPTY, _jax.DeviceList((device,)), options)


def incarnations_for(coordinator: Coordinator, store: Any) -> Incarnations:
    if SHARES_ONE_MAP:
        return SharedIncarnations(coordinator, store, functools.cache(load_empty_program))
    return Incarnations(coordinator, store)
