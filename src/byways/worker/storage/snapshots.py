"""Writes a snapshot's shards to the scratch location, and reads them back."""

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
    ReadSnapshot,
    WriteSnapshot,
    unreadable,
    unwrap,
    wrap,
)
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block
from byways.worker.host import Host
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.inbox import Inbox

_THREADS = 4


class SnapshotStore:
    """Writes and reads snapshot files. Handlers run on the dispatch thread, and never wait."""

    def __init__(
        self, host: Host, thread_pools: ThreadPools, blocks: dict[int, Block], inbox: Inbox
    ) -> None:
        self._host, self._blocks, self._inbox = host, blocks, inbox
        self._pool = thread_pools.pool("snapshot", _THREADS)
        self.handlers: dict[type, Callable[[Any], None]] = {
            WriteSnapshot: self._write_files,
            KeepMemory: lambda m: shards.pool.keep(m.session, m.size, m.seconds),
            ReadSnapshot: lambda instruction: self._pool.submit(self._read, instruction),
        }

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
