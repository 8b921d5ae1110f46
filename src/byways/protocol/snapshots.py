"""A snapshot's files in the scratch location, and the instructions that write and read them.

Each file is a header and one row-major shard.
"""

import struct
import zlib

import msgspec

from byways.base.errors import Failure
from byways.protocol.instructions import Scoped

FOLDER = "cuts/v1"
VERSION = 1
TIMEOUT_SECONDS = 600.0
_MAGIC = b"BYWAYCUT"
_HEADER = struct.Struct("<8sIIQ40x")
"""The magic, the version, and the shard's CRC-32 and length, padded to keep the shard aligned."""


def wrap(shard: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(shard), len(shard)) + shard


def unwrap(file: bytes | None) -> memoryview:
    if file is None:
        raise ValueError("it is missing")
    magic, version, checksum, size = _HEADER.unpack_from(file.ljust(_HEADER.size))
    if magic == _MAGIC and version != VERSION:
        raise ValueError(f"it has version {version}, and this release reads {VERSION}")
    shard = memoryview(file)[_HEADER.size :]
    if magic != _MAGIC or size != len(shard) or checksum != zlib.crc32(shard):
        raise ValueError("it is damaged")
    return shard


def unreadable(reader: str, path: str, error: Exception) -> Failure:
    return Failure.data_loss(
        f"an array cannot be rebuilt: {reader} could not read {path} ({error}). Every host must "
        "see the same --scratch. Restore a checkpoint"
    )


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """A shard in host memory, and the name of its file."""

    handle: int
    position: int
    key: str


class Pin(Scoped):
    """Keep the shards at `positions` of each source in host memory, under a second handle."""

    sources: list[int]
    handles: list[int]
    positions: list[int]
    donated: bool
    """Whether the next run is likely to donate the sources."""


class WriteSnapshot(Scoped):
    query: int
    folder: str
    pieces: list[Piece]


class ReadSnapshot(Scoped):
    """Read a shard's file, and deliver its bytes as if they were a transfer from the proxy."""

    transfer: int
    folder: str
    key: str


class KeepMemory(Scoped):
    """Keep this much freed memory for the session's next snapshot, for at most `seconds`."""

    size: int
    seconds: float


Instruction = Pin | WriteSnapshot | ReadSnapshot | KeepMemory
