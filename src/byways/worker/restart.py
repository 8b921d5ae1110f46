"""Saving and restoring a worker's arrays across a restart, which stops a runaway program.

The state is kept in a nameless file in `TMPDIR`, which the same process reads after its `exec`.
"""

import os
import tempfile
from collections.abc import Mapping
from typing import IO

import msgspec
import numpy as np

from byways.base.errors import Failure
from byways.base.shapes import Shape
from byways.platforms import Shard
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block, Root
from byways.worker.services.meter import Staged

RESTART_FILE_VARIABLE = "BYWAYS_RESTART_FD"
_LENGTH_BYTES = 8


class Identity(msgspec.Struct):
    """The values by which the manager recognizes the restarted process as the same worker."""

    worker_id: str
    """The worker's random id from before the restart, sent as `WorkerInfo.incarnation`."""
    attempts: int
    lease: str


class _Entry(msgspec.Struct, array_like=True):
    session: int
    handle: int
    staged: bool
    sizes: list[int]
    roots: list[Root | None] | None
    error: Failure | None
    shards: list[int]


class _Contents(msgspec.Struct):
    identity: Identity
    shards: list[tuple[Shape, int]]
    """The shape and item size of each distinct shard, in the order of their bytes in the file."""
    entries: list[_Entry]


def pack(identity: Identity, sessions: Mapping[int, Mapping[int, Block]]) -> IO[bytes]:
    """Write this host's shards of every array, by session number and array id, to a new file.

    Every array must be ready or have failed. Memory that shards share is written once.
    """
    distinct: dict[object, tuple[int, Shard]] = {}

    def number_of(shard: Shard) -> int:
        key = shard.ctypes.data, shard.shape, shard.strides, shard.itemsize
        return distinct.setdefault(key, (len(distinct), shard))[0]

    entries = []
    for session, blocks in sessions.items():
        for handle, block in blocks.items():
            held = [] if block.error else map(block.host_view, range(len(block.sizes)))
            about = list(block.sizes), list(block.roots) if block.roots else None, block.error
            numbers = list(map(number_of, held))
            entries.append(_Entry(session, handle, type(block) is Staged, *about, numbers))
    described = [(shard.shape, shard.itemsize) for _, shard in distinct.values()]
    head = msgspec.msgpack.encode(_Contents(identity, described, entries))
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        file.write(len(head).to_bytes(_LENGTH_BYTES) + head)
        for _, shard in distinct.values():
            if shard.nbytes:
                file.write(shards.flat_bytes(shard).data)
        file.seek(0)
    except BaseException:
        file.raw.close()  # `file.close()` would try to flush, and fail too.
        raise
    return file


def unpack() -> tuple[Identity, dict[int, dict[int, Block]]] | None:
    """Read the identity and arrays that `pack` saved before a restart, or None if it saved none.

    The arrays are keyed by session number and then by array id.
    """
    if (descriptor := os.environ.pop(RESTART_FILE_VARIABLE, None)) is None:
        return None
    with open(int(descriptor), "rb") as file:
        head = file.read(int.from_bytes(file.read(_LENGTH_BYTES)))
        contents = msgspec.msgpack.decode(head, type=_Contents)
        held = [shards.empty(*described) for described in contents.shards]
        for shard in held:
            if shard.nbytes:
                file.readinto(shard.reshape(-1).view(np.uint8).data)
    sessions: dict[int, dict[int, Block]] = {}
    for entry in contents.entries:
        block = (Staged if entry.staged else Block)(entry.sizes, roots=entry.roots)
        block.settle(entry.error or [held[number] for number in entry.shards])
        sessions.setdefault(entry.session, {})[entry.handle] = block
    return contents.identity, sessions
