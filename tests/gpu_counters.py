"""The counters that pretend GPUs keep for each worker."""

import contextlib

import numpy as np
import psutil
import pytest

MIB = 1 << 20
# In the order of the mock's pretend.h. All but the kernels and the idle time are bytes.
COUNTERS = [
    "to_device",
    "to_host",
    "within_devices",
    "kernels",
    "peak_in_host",
    "idle_microseconds",
]


class Hosts:
    """`hosts[name]` is a counter of each host."""

    def __init__(self, cluster, folder):
        self.cluster, self.hold = cluster, folder / "hold"
        self.pids = [worker["pid"] for worker in cluster.status()["workers"]]
        self._counters = [np.memmap(folder / str(pid), np.int64, "r+") for pid in self.pids]

    def __getitem__(self, name):
        return [int(each[COUNTERS.index(name)]) for each in self._counters]

    def in_host(self):
        """Like `peak_in_host`, this is all of a worker's own memory, and none of its GPUs'."""
        memories = [psutil.Process(pid).memory_info() for pid in self.pids]
        return np.array([memory.rss - memory.shared for memory in memories])

    def reset(self):
        for each in self._counters:
            each[:] = 0

    @contextlib.contextmanager
    def held(self):
        self.hold.touch()
        try:
            yield
        finally:
            self.hold.unlink()


def about(*sizes):
    """Workers also copy a few bytes of their own, such as the offsets of chunks."""
    return pytest.approx(list(sizes), abs=2000)


def large(mebibytes):
    return np.arange(mebibytes * MIB // 4, dtype=np.int32).reshape(-1, 1024)
