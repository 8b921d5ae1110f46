"""Holds, writes, reads and hashes the shards of snapshots: array copies that outlive a slice."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash

from byways.base.errors import Failure
from byways.base.stores import Bucket, File, Store, failure_of, open_store
from byways.platforms import Shard
from byways.protocol.reports import Done, Hashed
from byways.protocol.snapshots import (
    TIMEOUT_SECONDS,
    Hash,
    KeepMemory,
    Piece,
    Pin,
    ReadSnapshot,
    WriteSnapshot,
    join,
    split,
    unreadable,
)
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block, Result, root_of
from byways.worker.host import Host
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.inbox import Inbox
from byways.worker.transfer.reading import host_copy, read_to_host

_THREADS = 4


class _Gathering:
    """Collects the outcomes of work on several threads, and calls `then` with all of them."""

    def __init__(self, count: int, then: Callable[[list[Any]], None]) -> None:
        self._count, self._then = count, then
        self._outcomes: list[object] = []
        self._lock = threading.Lock()

    def add(self, outcome: object) -> None:
        with self._lock:
            self._outcomes.append(outcome)
            is_last = len(self._outcomes) == self._count
        if is_last:
            self._then(self._outcomes)


def _first_failure(outcomes: list[Any]) -> Failure | None:
    return next((each for each in outcomes if isinstance(each, Failure)), None)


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
            Hash: self._hash,
            WriteSnapshot: self._write_files,
            KeepMemory: lambda m: shards.pool.keep(m.session, m.size, m.seconds),
            ReadSnapshot: lambda instruction: self._pool.submit(self._read, instruction),
        }

    def _pin(self, instruction: Pin) -> None:
        blocks, positions = self._blocks, instruction.positions
        # If the pin were a view, XLA would copy the result at its donation, into newly allocated
        # memory. Copying it here reuses pooled memory.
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
        """Fill `pin` with copies of a run's result shards, `taken`, in memory that the pool reuses.

        This runs on the thread that finishes the run, so no later run can have donated the shards.
        """
        try:
            pin.settle(taken if isinstance(taken, Failure) else list(map(shards.copy, taken)))
        except MemoryError as error:
            pin.fail(self._thread_pools.copy_failure(error))

    def _write_files(self, instruction: WriteSnapshot) -> None:
        """Queue the writing of a snapshot's shards to storage.

        This does not wait for the arrays, since the proxy names only those that it knows are ready.
        """
        blocks = [self._blocks[piece.handle] for piece in instruction.pieces]
        self._pool.submit(self._write, instruction, blocks)

    def _write(self, instruction: WriteSnapshot, blocks: list[Block]) -> None:
        context = f"{self._host.name} could not write to {instruction.folder}"

        def files(batch: list[tuple[Piece, Block]]) -> Iterator[File]:
            for piece, block in batch:
                yield from split(piece.key, shards.flat_bytes(block.host_view(piece.position)).data)

        def write(store: Store, batch: list[tuple[Piece, Block]]) -> None:
            began = time.thread_time()
            try:
                store.write_all(files(batch))
            except Exception as error:
                return written.add(failure_of(error, context))
            written.add(time.thread_time() - began)

        def finish(outcomes: list[Any]) -> None:
            try:
                if (failure := _first_failure(outcomes)) is None:
                    store.sync()
            except OSError as error:
                failure = failure_of(error, context)
            self._host.report(Done(instruction.query, failure, 0.0 if failure else sum(outcomes)))

        try:
            store = open_store(
                instruction.folder, TIMEOUT_SECONDS, instruction.durable, private=True
            )
        except Exception as error:
            return finish([failure_of(error, context)])
        pairs = list(zip(instruction.pieces, blocks, strict=True))
        # A bucket overlaps its writes by itself, within a limit on their memory.
        batches = [pairs] if isinstance(store, Bucket) else [[pair] for pair in pairs]
        written = _Gathering(len(batches), finish)
        for batch in batches:
            self._pool.submit(write, store, batch)

    def _read(self, instruction: ReadSnapshot) -> None:
        folder, key = instruction.folder, instruction.key
        outcome: Shard | Failure
        try:
            read = open_store(folder, TIMEOUT_SECONDS).read
            outcome = np.frombuffer(join(key, read, lambda n: shards.allocate(n).data), np.uint8)
        except Exception as error:
            outcome = unreadable(self._host.name, f"{folder}/{key}", error)
        self._inbox.settle(instruction.transfer, outcome)

    def _hash(self, instruction: Hash) -> None:
        def finish(outcomes: list[Any]) -> None:
            query, failure = instruction.query, _first_failure(outcomes)
            self._host.report(Done(query, failure) if failure else Hashed(query, dict(outcomes)))

        def digest(handle: int, taken: list[Shard]) -> None:
            try:
                each = [xxhash.xxh3_128_digest(shards.flat_bytes(shard).data) for shard in taken]
            except MemoryError as error:
                where = self._host.name
                return hashed.add(Failure.from_exception(error, f"hashing an array on {where}"))
            hashed.add((handle, b"".join(each)))

        def arrived(handle: int, taken: list[Shard] | Failure) -> None:
            if isinstance(taken, Failure):
                return hashed.add(taken)
            size = sum(shard.nbytes for shard in taken)
            self._thread_pools.soon(size, functools.partial(digest, handle, taken))

        hashed = _Gathering(len(instruction.shards), finish)
        for handle, positions in instruction.shards:
            then = functools.partial(arrived, handle)
            read_to_host(self._blocks[handle], positions, then, self._thread_pools)
