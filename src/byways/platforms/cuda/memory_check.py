"""Checks before a launch that every local GPU can allocate what the program needs.

XLA allocates a program's buffers one by one, on each GPU's own thread. If an allocation fails, XLA
never frees the earlier ones. And if only one GPU runs out in a collective program, the others wait
for it for ever, in a rendezvous that nothing can abort.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from byways.ifrt.dtypes import BY_NAME
from byways.platforms.xla import memory
from byways.protocol.programs import Signature

_empty: Any = jax.lax.empty
_ALIGNMENT = 256
_MOST_BLOCKS = 16
"""Small buffers are checked together, in blocks of about 1/_MOST_BLOCKS of the total size."""
_MOST_FRAGMENTS = 1024
"""The most fragments that a GPU's free memory is assumed to be split into.

It serves to estimate the largest free block, which jaxlib 0.10 does not report.
"""


def buffer_sizes(executable: Any, signature: Signature, aliased: set[int]) -> list[int]:
    """The bytes of each buffer that a launch allocates on one GPU.

    `aliased` has the indices of the results that reuse the buffer of a donated argument.
    """
    sizes = [
        math.prod(slot.shape) * BY_NAME[slot.dtype].itemsize
        for index, slot in enumerate(signature.results)
        if index not in aliased and not slot.on_host
    ]
    sizes.append(executable.get_compiled_memory_stats().temp_size_in_bytes)
    return [size for size in sizes if size]


def _largest_free_block(device: Any) -> int:
    stats = device.memory_stats() or {}
    free = stats.get("pool_bytes", 0) - stats.get("bytes_in_use", 0)
    return int(stats.get("largest_free_block_bytes") or free // _MOST_FRAGMENTS)


def merge_small(sizes: Sequence[int]) -> list[int]:
    """Merges small buffer sizes into a few larger ones, so that a check needs few allocations.

    The sizes are aligned, and taken largest first, which is the order in which XLA allocates.
    """
    aligned = sorted((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), reverse=True)
    blocks, large_enough = aligned[:1], sum(aligned) // _MOST_BLOCKS
    for size in aligned[1:]:
        if blocks[-1] < large_enough:
            blocks[-1] += size
        else:
            blocks.append(size)
    return blocks


@functools.cache
def _allocator(device: Any) -> Any:
    """A function that allocates on `device`. It runs no kernel, and waits for none."""

    def allocate(size: int) -> Any:
        return _empty((size,), np.uint8)

    return jax.jit(allocate, static_argnums=0, out_shardings=memory.sharding_on(device))


class MemoryCheck:
    """A check, called before a launch, that each of `devices` has room for buffers of `sizes`."""

    def __init__(self, sizes: Sequence[int], devices: Sequence[Any]) -> None:
        self._blocks, self._devices = merge_small(sizes), devices
        self._total = sum(self._blocks)

    def __call__(self) -> None:
        """Raises XLA's own error if a GPU has no room."""
        for device in self._devices:
            if _largest_free_block(device) < self._total:
                self._allocate_and_free(device)

    def _allocate_and_free(self, device: Any) -> None:
        held = []
        try:
            for size in self._blocks:
                with memory.launching():
                    held.append(_allocator(device)(size))
                memory.raise_if_failed(held[-1])
        finally:
            held.clear()  # An error's traceback would keep the buffers alive.
