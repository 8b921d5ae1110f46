"""Builds an array's shards in accelerator memory, copying each piece there once it is available."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from byways.base.errors import Failure
from byways.base.shapes import Box
from byways.platforms import AnyShard, Draft, Platform, Shard
from byways.platforms.remedies import explain
from byways.protocol.instructions import Arriving, Assemble, Held
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block, Root, root_of
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.inbox import Inbox
from byways.worker.transfer.reading import read
from byways.worker.transfer.staging import Inflow, Window, shifted


class Placement:
    """Builds this host's shards of one array on accelerators, as an `Assemble` instruction says.

    A device does its work in order, so the result counts as done once all its copies are queued.
    """

    def __init__(
        self,
        instruction: Assemble,
        thread_pools: ThreadPools,
        platform: Platform,
        windows: Mapping[int, Window],
    ) -> None:
        assert instruction.residence is not None
        self._instruction, self._thread_pools, self._platform = instruction, thread_pools, platform
        self._dtype, self._devices = instruction.residence.dtype, instruction.residence.devices
        self._windows = [windows[device] for device in self._devices]
        self._unwritten = list(map(len, instruction.shards))
        self._drafts: dict[int, Draft] = {}
        self._made: dict[int, AnyShard] = {}
        self._roots: list[Root | None] = [None] * len(self._devices)
        self._lock = threading.Lock()
        sizes = [math.prod(shape) * instruction.itemsize for shape in instruction.shapes]
        self._result: Block | None = Block(sizes, roots=self._roots)
        """The future of the array's shards, or None once it has been filled or has failed."""

    def start(self, held: dict[int, Block], inbox: Inbox) -> Block:
        result = self._result
        assert result is not None
        arriving: dict[int, list[tuple[int, Arriving]]] = defaultdict(list)
        for shard, parts in enumerate(self._instruction.shards):
            if not parts:
                self._thread_pools.writer(self._devices[shard]).submit(self._leave_blank, shard)
            for part in parts:
                if isinstance(part, Arriving):
                    arriving[part.transfer].append((shard, part))
                    continue
                source = held[part.handle]
                root = root_of(source, part.handle, part.position)
                take = functools.partial(self._take_held, shard, part, root)
                read(source, [part.position], take, self._thread_pools)
        for transfer, uses in arriving.items():
            first = uses[0][1]
            inflow = Inflow(first.shape, self._instruction.itemsize)
            inflow.takers = [functools.partial(self._take_chunk, *use) for use in uses]
            arrival = inbox.expect(transfer, first.host_slot, None if first.strides else inflow)
            arrival.when_done(
                functools.partial(self._take_arrival, uses, inflow), self._thread_pools.fail
            )
        return result

    def _take_held(
        self, shard: int, part: Held, root: Root, taken: list[AnyShard] | Failure
    ) -> None:
        if isinstance(taken, Failure):
            return self._fail(taken)
        (piece,), device = taken, self._devices[shard]
        if isinstance(piece, np.ndarray):
            self._submit(shard, shards.cut(piece, part.box), None, part.into)
        elif piece.device == device and part.box is None and part.into is None:
            self._roots[shard] = root
            self._complete(shard, piece)
        else:
            self._submit(shard, piece, part.box, part.into)

    def _take_chunk(self, shard: int, part: Arriving, chunk: Shard, box: Box) -> None:
        """Queue a received `chunk` to be copied to the device of shard number `shard`.

        This runs on the thread that reads the connection, and makes it wait if the device is
        behind.
        """
        window = self._windows[shard]

        def write() -> None:
            self._write(shard, chunk, None, shifted(box, part.into))
            window.leave()

        window.enter()
        self._thread_pools.writer(self._devices[shard]).submit(write)

    def _take_arrival(
        self, uses: list[tuple[int, Arriving]], inflow: Inflow, arrival: Block
    ) -> None:
        if arrival.error is not None:
            return self._fail(arrival.error)
        for shard, part in uses:
            piece = None
            if not inflow.begun:
                memory, itemsize = arrival.host_view(0), self._instruction.itemsize
                piece = shards.shaped(memory, part.shape, itemsize, part.strides)
            self._submit(shard, piece, None, part.into)

    def _submit(self, shard: int, *piece: Any) -> None:
        self._thread_pools.writer(self._devices[shard]).submit(self._write_part, shard, *piece)

    # The next three methods run on the thread that writes to the shard's device.

    def _leave_blank(self, shard: int) -> None:
        shape, device = self._instruction.shapes[shard], self._devices[shard]
        try:
            blank = self._platform.draft(device, self._dtype, shape).finish()
        except Exception as error:
            return self._fail_on(shard, error)
        self._complete(shard, blank)

    def _write_part(
        self, shard: int, piece: AnyShard | None, box: Box | None, into: Box | None
    ) -> None:
        """Write one part of a shard. `piece` is None if it was already written chunk by chunk."""
        if piece is not None:
            self._write(shard, piece, box, into)
        self._unwritten[shard] -= 1
        if not self._unwritten[shard] and (draft := self._drafts.pop(shard, None)):
            self._complete(shard, draft.finish())

    def _write(self, shard: int, piece: AnyShard, box: Box | None, into: Box | None) -> None:
        if self._result is None:
            return
        try:
            if (draft := self._drafts.get(shard)) is None:
                shape, device = self._instruction.shapes[shard], self._devices[shard]
                draft = self._drafts[shard] = self._platform.draft(device, self._dtype, shape)
            draft.write(shards.dense(piece) if isinstance(piece, np.ndarray) else piece, box, into)
        except Exception as error:
            self._fail_on(shard, error)

    def _fail_on(self, shard: int, error: Exception) -> None:
        context = f"copying an array to device {self._devices[shard]} of {self._thread_pools.where}"
        self._fail(explain(error, context, running=False))

    def _complete(self, shard: int, made: AnyShard) -> None:
        with self._lock:
            if (result := self._result) is None:
                return
            self._made[shard] = made
            if len(self._made) < len(self._devices):
                return
            self._result = None
        result.fill([self._made.pop(shard) for shard in range(len(self._devices))])

    def _fail(self, error: Failure) -> None:
        with self._lock:
            result, self._result = self._result, None
        if result is not None:
            self._drafts.clear()
            self._made.clear()
            result.fail(error)
