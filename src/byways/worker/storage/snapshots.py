"""Pins a snapshot's shards, writes them to the scratch location, and reads them back."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from byways.base.errors import Failure
from byways.base.stores import failure_of, open_store
from byways.platforms import Shard
from byways.protocol.instructions import Done
from byways.protocol.snapshots import (
    TIMEOUT_SECONDS,
    KeepMemory,
    Pin,
    ReadSnapshot,
    WriteSnapshot,
    unreadable,
    unwrap,
    wrap,
)
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block, Result, root_of
from byways.worker.host import Host
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.inbox import Inbox
from byways.worker.transfer.reading import host_copy, read_to_host

_THREADS = 4


class SnapshotStore:
    """Writes and reads snapshot files. Handlers run on the dispatch thread, and never wait."""

    def __init__(
        self, host: Host, thread_pools: ThreadPools, blocks: dict[int, Block], inbox: Inbox
    ) -> None:
        self._host, self._blocks, self._inbox = host, blocks, inbox
        self._thread_pools = thread_pools
        self._pool = thread_pools.pool("snapshot", _THREADS)
        self.handlers: dict[type, Callable[[Any], None]] = {
            Pin: self._pin,
            WriteSnapshot: self._write_files,
            KeepMemory: lambda m: shards.pool.keep(m.session, m.size, m.seconds),
            ReadSnapshot: lambda instruction: self._pool.submit(self._read, instruction),
        }

    def _pin(self, instruction: Pin) -> None:
        blocks, positions = self._blocks, instruction.positions
        # With a view, XLA would copy a result at its donation, into memory that is new.
        may_copy = instruction.donated and not self._host.platform.own_memory
        for source, handle in zip(instruction.sources, instruction.handles, strict=True):
            block = blocks[source]
            if may_copy and type(block) is Result and not block.done:
                pin = Block([block.sizes[at] for at in positions])
                read_to_host(
                    block, positions, functools.partial(self._copy, pin), self._thread_pools
                )
            else:
                pin = host_copy(block, positions, self._thread_pools)
                pin.roots = [root_of(block, source, at) for at in positions]
            blocks[handle] = pin

    def _copy(self, pin: Block, taken: list[Shard] | Failure) -> None:
        """Copy a result into reused memory, on its lane's thread and so before any later run."""
        try:
            pin.settle(taken if isinstance(taken, Failure) else list(map(shards.copy, taken)))
        except MemoryError as error:
            pin.fail(Failure.from_exception(error, f"copying an array on {self._host.name}"))

    def _write_files(self, instruction: WriteSnapshot) -> None:
        """The blocks need no wait, since the proxy names only copies that it knows to be ready."""
        blocks = [self._blocks[piece.handle] for piece in instruction.pieces]
        self._pool.submit(self._write, instruction, blocks)

    def _write(self, instruction: WriteSnapshot, blocks: list[Block]) -> None:
        failure = None
        try:
            store = open_store(instruction.folder, TIMEOUT_SECONDS)
            for piece, block in zip(instruction.pieces, blocks, strict=True):
                data = shards.flat_bytes(block.host_view(piece.position)).data
                store.write(piece.key, wrap(data))
        except Exception as error:
            failure = failure_of(
                error, f"{self._host.name} could not write to {instruction.folder}"
            )
        self._host.report(Done(instruction.query, failure))

    def _read(self, instruction: ReadSnapshot) -> None:
        folder, key = instruction.folder, instruction.key
        outcome: Shard | Failure
        try:
            outcome = np.frombuffer(unwrap(open_store(folder, TIMEOUT_SECONDS).read(key)), np.uint8)
        except Exception as error:
            outcome = unreadable(self._host.name, f"{folder}/{key}", error)
        self._inbox.settle(instruction.transfer, outcome)
