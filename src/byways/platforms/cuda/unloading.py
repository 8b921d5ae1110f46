"""Keeps executables that are no longer needed until their GPUs are idle.

Unloading an executable waits for all that its GPUs are running, and jaxlib holds the GIL meanwhile.
That would stop the worker's heartbeats, and the abort of the very collective that it waits for.
"""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

BACKLOG = 16
"""Once this many executables wait to be unloaded, a launch first lets its GPUs become idle."""


class Unloader:
    """Holds unused executables, and unloads each only when all of its GPUs are idle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest_run: dict[Any, object] = {}
        """For each busy GPU, what `begin_run` returned for its latest launch."""
        self._unused: deque[tuple[Any, Sequence[Any]]] = deque()

    def keep(self, executable: Any, devices: Sequence[Any], user: object) -> None:
        """Keep `executable` until `user` has been garbage-collected and `devices` are idle."""
        weakref.finalize(user, self._unused.append, (executable, devices)).atexit = False

    @property
    def has_backlog(self) -> bool:
        return len(self._unused) >= BACKLOG

    def begin_run(self, devices: Sequence[Any]) -> object:
        run = object()
        with self._lock:
            self._latest_run.update(dict.fromkeys(devices, run))
        return run

    def end_run(self, devices: Sequence[Any], run: object) -> None:
        """Record that `run` has ended. A GPU runs programs in order, so earlier runs have too."""
        with self._lock:
            for device in devices:
                if self._latest_run.get(device) is run:
                    del self._latest_run[device]
        self.unload_idle()

    def unload_idle(self) -> None:
        with self._lock:
            for _ in range(len(self._unused)):
                if self._latest_run.keys().isdisjoint(self._unused[0][1]):
                    self._unused.popleft()
                else:
                    self._unused.rotate(-1)
