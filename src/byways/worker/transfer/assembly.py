"""Joins pieces into an array's shards in host memory, for uploads, aliases, copies and reshards."""

import functools
import math
import threading
from collections.abc import Callable

from byways.base.errors import Failure
from byways.platforms import Shard
from byways.protocol.instructions import Arriving, Assemble, Held
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block, Root, root_of
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.reading import read_to_host


class Assembly:
    """Builds this host's shards of one array in host memory, as an `Assemble` instruction says.

    Each shard is joined from pieces, which are parts of local arrays or arrive over the network.
    """

    def __init__(self, instruction: Assemble, thread_pools: ThreadPools) -> None:
        self._instruction, self._thread_pools = instruction, thread_pools
        self._pieces: list[list[Shard | None]] = [
            [None] * len(parts) for parts in instruction.shards
        ]
        self._missing = sum(map(len, instruction.shards))
        self._lock = threading.Lock()
        self.result = Block(
            [math.prod(shape) * instruction.itemsize for shape in instruction.shapes]
        )

    def start(self, held: dict[int, Block], expect: Callable[[int, int], Block]) -> Block:
        arriving: dict[int, Block] = {}
        roots: list[Root | None] = [None] * len(self._pieces)
        self.result.roots = roots
        if not self._missing:
            self._join()
        for shard, parts in enumerate(self._instruction.shards):
            for index, part in enumerate(parts):
                if type(part) is Held:
                    source = held[part.handle]
                    if part.box is None and part.into is None:
                        roots[shard] = root_of(source, part.handle, part.position)
                    take = functools.partial(self._take, shard, index)
                    read_to_host(source, [part.position], take, self._thread_pools, part.box)
                else:
                    assert isinstance(part, Arriving)
                    if part.transfer not in arriving:
                        arriving[part.transfer] = expect(part.transfer, part.host_slot)
                    source = arriving[part.transfer]
                    if part.into is None:
                        roots[shard] = (-part.transfer, 0)
                    arrived = functools.partial(self._take_arrival, shard, index, part)
                    source.when_done(arrived, self._thread_pools.fail)
        return self.result

    def _take_arrival(self, shard: int, index: int, part: Arriving, source: Block) -> None:
        if source.error is not None:
            return self._take(shard, index, source.error)
        piece, itemsize = source.host_view(0), self._instruction.itemsize
        try:
            piece = shards.shaped(piece, part.shape, itemsize, part.strides) if itemsize else piece
        except Exception as error:
            return self._take(shard, index, self._thread_pools.copy_failure(error))
        self._take(shard, index, [piece])

    def _take(self, shard: int, index: int, taken: list[Shard] | Failure) -> None:
        error = taken if isinstance(taken, Failure) else None
        if not isinstance(taken, Failure):
            self._pieces[shard][index] = taken[0]
        with self._lock:
            if self._missing <= 0:
                return
            self._missing = missing = 0 if error else self._missing - 1
        if error is not None:
            self.result.fail(error)
        elif not missing:
            self._thread_pools.soon(self._bytes_to_copy(), self._join)

    def _bytes_to_copy(self) -> int:
        return sum(
            size
            for size, parts in zip(self.result.sizes, self._instruction.shards, strict=True)
            if not self._is_whole(parts)
        )

    @staticmethod
    def _is_whole(parts: list[Held | Arriving]) -> bool:
        """Whether a shard is exactly its one piece, and so can share that piece's memory."""
        if len(parts) != 1 or parts[0].into is not None:
            return False
        return (parts[0].box if isinstance(parts[0], Held) else parts[0].strides) is None

    def _join(self) -> None:
        instruction, joined = self._instruction, []
        try:
            for shape, parts, pieces in zip(
                instruction.shapes, instruction.shards, self._pieces, strict=True
            ):
                if self._is_whole(parts):
                    assert pieces[0] is not None
                    joined.append(pieces[0])
                    continue
                joined.append(shards.empty(shape, instruction.itemsize))
                for part, piece in zip(parts, pieces, strict=True):
                    shards.cut(joined[-1], part.into)[...] = piece
        except Exception as error:
            return self.result.fail(self._thread_pools.copy_failure(error))
        self._pieces = []
        self.result.fill(joined)
