"""Memory for shards. Freed memory is reused, since the kernel would have to zero new pages."""

import contextlib
import math
import weakref
from dataclasses import dataclass, field

import numpy as np

from byways.platforms import Shard

_ALIGNMENT = 64  # XLA takes buffers aligned like this without a copy.
_SMALLEST = 256 << 10
MAX_IDLE_BYTES = 512 << 20


@dataclass(slots=True)
class _Generation:
    by_size: dict[int, list[Shard]] = field(default_factory=dict)
    size: int = 0


class Pool:
    """A cache of freed memory. It has no lock: the garbage collector may add to it at any point."""

    def __init__(self) -> None:
        self._young, self._old = _Generation(), _Generation()
        self._kept: dict[int, tuple[int, float]] = {}
        """By session number: how many freed bytes to keep cached, and for how many seconds.

        The session's next snapshot of its arrays reuses that memory.
        """
        self._reserve = 0

    @property
    def idle_bytes(self) -> int:
        return self._young.size + self._old.size

    def keep(self, session: int, size: int, seconds: float) -> None:
        self._kept[session] = size, seconds
        self._reserve = sum(size for size, _ in self._kept.values())

    def allocate(self, size: int) -> Shard:
        if size < _SMALLEST:
            return _aligned(size)
        memory = self._reuse(size)
        # Going through a memoryview makes every view keep `lent` alive, and not only `memory`.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, self._take_back, memory).atexit = False
        return lent

    def age(self, available: float = math.inf) -> None:
        """Release the cached memory that has gone unused since the last call, a second ago.

        The bytes that sessions have reserved with `keep` stay cached, unless they are more than the
        memory that is `available` to the host.
        """
        self._kept = {n: (size, left - 1) for n, (size, left) in self._kept.items() if left > 1}
        self._reserve = sum(size for size, _ in self._kept.values())
        room = self._reserve - self._young.size if self._reserve <= available else 0
        self._young, self._old, stale = _Generation(), self._young, self._old
        for size, memories in stale.by_size.copy().items():
            while memories and (room := room - size) >= 0:
                with contextlib.suppress(IndexError):  # Another thread took the last one.
                    self._take_back(memories.pop())

    def _reuse(self, size: int) -> Shard:
        for generation in (self._young, self._old):
            try:
                memory = generation.by_size[size].pop()
            except LookupError:
                continue
            generation.size -= size
            return memory
        return _aligned(size)

    def _take_back(self, memory: Shard) -> None:
        young = self._young
        if young.size + self._old.size + memory.size <= max(MAX_IDLE_BYTES, self._reserve):
            young.size += memory.size
            young.by_size.setdefault(memory.size, []).append(memory)


def _aligned(size: int) -> Shard:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]
