"""The snapshot store. Each file in the scratch location is a header and one row-major shard."""

import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from byways.base.errors import Failure
from byways.base.stores import failure_of, open_store
from byways.platforms import Shard
from byways.protocol.instructions import Done
from byways.protocol.snapshots import KeepMemory, ReadSnapshot, WriteSnapshot
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block
from byways.worker.host import Host
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.inbox import Inbox

VERSION = 1
_MAGIC = b"BYWAYCUT"
_HEADER = struct.Struct("<8sIIQ40x")
"""The magic, the version, and the shard's CRC-32 and length, padded to keep the shard aligned."""
_THREADS = 4
_TIMEOUT_SECONDS = 600.0


def _unwrap(data: bytes | None) -> Shard:
    if data is None:
        raise ValueError("it is missing")
    magic, version, checksum, size = _HEADER.unpack_from(data.ljust(_HEADER.size))
    if magic == _MAGIC and version != VERSION:
        raise ValueError(f"it has version {version}, and this worker reads {VERSION}")
    memory = np.frombuffer(data, np.uint8)[_HEADER.size :]
    if magic != _MAGIC or size != memory.size or checksum != zlib.crc32(memory.data):
        raise ValueError("it is damaged")
    return memory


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
            store = open_store(instruction.folder, _TIMEOUT_SECONDS)
            for piece, block in zip(instruction.pieces, blocks, strict=True):
                data = shards.flat_bytes(block.host_view(piece.position)).data
                header = _HEADER.pack(_MAGIC, VERSION, zlib.crc32(data), len(data))
                store.write(piece.key, header + data)
        except Exception as error:
            failure = failure_of(
                error, f"{self._host.name} could not write to {instruction.folder}"
            )
        self._host.report(Done(instruction.query, failure))

    def _read(self, instruction: ReadSnapshot) -> None:
        folder, key = instruction.folder, instruction.key
        outcome: Shard | Failure
        try:
            outcome = _unwrap(open_store(folder, _TIMEOUT_SECONDS).read(key))
        except Exception as error:
            outcome = Failure.data_loss(
                f"an array cannot be rebuilt: {self._host.name} could not read {folder}/{key} "
                f"({error}). Every host must see the same --scratch. Restore a checkpoint"
            )
        self._inbox.settle(instruction.transfer, outcome)
