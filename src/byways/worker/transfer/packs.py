"""Makes small arrays from bytes in an instruction, and moves many of them in one transfer.

For that they are joined into one array of bytes, a *pack* (see `protocol/packs.py`).
"""

import functools
import math
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from byways.base.errors import Failure
from byways.platforms import Shard
from byways.protocol.packs import Fill, Pack, Unpack
from byways.protocol.readings import Timed
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block, root_of
from byways.worker.services.meter import Meter
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.reading import read_to_host


class Packs:
    """Follows one client's instructions about small arrays.

    `Fill` makes an array from bytes in the instruction. `Pack` joins many arrays into one array of
    bytes, so that they move in one transfer, and `Unpack` splits that up again.
    """

    def __init__(self, thread_pools: ThreadPools, meter: Meter, blocks: dict[int, Block]) -> None:
        self._thread_pools, self._meter, self._blocks = thread_pools, meter, blocks
        self.handlers: dict[type, Callable[[Any], None]] = {
            Fill: self._fill,
            Unpack: self._unpack,
            Pack: self._pack,
        }

    def _fill(self, instruction: Fill) -> None:
        began, handle, itemsize = perf_counter(), instruction.handle, instruction.itemsize
        made: list[Shard] = []
        roots = []
        for data in instruction.shards:
            roots.append((handle, data if isinstance(data, int) else len(made)))
            if isinstance(data, int):
                made.append(made[data])
            elif itemsize:
                made.append(shards.shaped(data, instruction.shape, itemsize))
            else:
                made.append(np.frombuffer(data, np.uint8))
        sizes = [made[0].nbytes * bool(itemsize)] * len(made)
        self._blocks[handle] = Block(sizes, done=True, shards=made, roots=roots)
        self._meter.record(Timed.HOST_TO_DEVICE, began, sum(sizes))

    def _unpack(self, instruction: Unpack) -> None:
        pack = self._blocks[instruction.pack]
        roots = [root_of(pack, instruction.pack, at) for at in range(len(pack.sizes))]
        # Replicas share memory, as uploaded replicas do.
        firsts = [roots.index(root) for root in roots]
        cuts, start = [], 0
        for handle, itemsize, shape in zip(
            instruction.results, instruction.itemsizes, instruction.shapes, strict=True
        ):
            size = math.prod(shape) * itemsize
            if handle:
                block = Block([size] * len(firsts), roots=[(handle, at) for at in firsts])
                self._blocks[handle] = block
                cuts.append((block, slice(start, start + size), shape, itemsize))
            start += size
        # A copy, or else one small array would keep the whole pack's memory.
        own = shards.copy if len(instruction.results) > 1 else shards.dense

        def cut(rows: dict[int, Shard]) -> None:
            for block, span, shape, itemsize in cuts:
                try:
                    made = {
                        at: shards.shaped(own(row[span]), shape, itemsize)
                        for at, row in rows.items()
                    }
                except MemoryError as error:
                    block.fail(self._thread_pools.copy_failure(error))
                else:
                    block.fill([made[at] for at in firsts])

        def arrived(taken: list[Shard] | Failure) -> None:
            if isinstance(taken, Failure):
                for block, *_ in cuts:
                    block.fail(taken)
            else:
                rows = {at: taken[at].reshape(-1) for at in firsts}
                self._thread_pools.soon(sum(pack.sizes), lambda: cut(rows))

        read_to_host(pack, None, arrived, self._thread_pools)

    def _pack(self, instruction: Pack) -> None:
        positions, sources = instruction.positions, [self._blocks[h] for h in instruction.sources]
        pack = self._blocks[instruction.pack] = Block([instruction.size] * len(positions))
        views: dict[Block, list[Shard] | Failure] = {}
        wanted, lock = dict.fromkeys(sources), threading.Lock()

        def join() -> None:
            taken = [views[source] for source in sources]
            if failure := next((each for each in taken if isinstance(each, Failure)), None):
                return pack.fail(failure)
            try:
                rows = [
                    np.concatenate(list(map(shards.flat_bytes, row)))
                    for row in zip(*taken, strict=True)
                ]
            except MemoryError as error:
                return pack.fail(self._thread_pools.copy_failure(error))
            pack.fill([row[None] for row in rows])

        def take(source: Block, outcome: list[Shard] | Failure) -> None:
            with lock:
                views[source] = outcome
                last = len(views) == len(wanted)
            if last:
                self._thread_pools.soon(sum(pack.sizes), join)

        for source in wanted:
            read_to_host(source, positions, functools.partial(take, source), self._thread_pools)
