"""A snapshot's files, and the instructions that write and read them.

A row-major shard is stored in parts, since S3 refuses a large one. Each is a file with a header.
"""

import struct
import zlib
from collections.abc import Callable, Iterator

import msgspec

from byways.base.errors import Failure
from byways.protocol.instructions import Scoped

FOLDER = "cuts/v2"
VERSION = 2
TIMEOUT_SECONDS = 600.0
PART_BYTES = 64 << 20
_MAGIC = b"BYWAYCUT"
_HEADER = struct.Struct("<8sIIQQ32x")
"""The header of a snapshot file: the magic, the version, the checksum and length of this part of
the shard, and the length of the whole shard. The padding keeps the data aligned."""
_MISSING, _DAMAGED = "it is missing", "it is damaged"


class DamageError(ValueError):
    """A file is missing, or does not hold what was written to it."""


def _checksum(name: str, part: memoryview, total: int) -> int:
    """The CRC-32 of a shard's part. It covers the file's name too, so a misplaced file fails."""
    return zlib.crc32(part, zlib.crc32(f"{name} {total}".encode()))


def header(name: str, part: memoryview, total: int) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, _checksum(name, part, total), len(part), total)


def unwrap(name: str, file: bytes | None) -> tuple[memoryview, int]:
    """Check the header of the file `name`. Returns its data, and the whole shard's length.

    Raises `DamageError` if the file is missing or damaged.
    """
    if file is None:
        raise DamageError(_MISSING)
    magic, version, checksum, size, total = _HEADER.unpack_from(file.ljust(_HEADER.size))
    part = memoryview(file)[_HEADER.size :]
    if (magic, version, size, checksum) != (
        _MAGIC,
        VERSION,
        len(part),
        _checksum(name, part, total),
    ):
        raise DamageError(_DAMAGED)
    return part, total


def split(key: str, shard: memoryview) -> Iterator[tuple[str, bytes, memoryview]]:
    """Yields the name, the header and the data of each of a shard's files."""
    for number, start in enumerate(range(0, len(shard) or 1, PART_BYTES)):
        name, part = f"{key}.{number}", shard[start : start + PART_BYTES]
        yield name, header(name, part, len(shard)), part


def join(
    key: str, read: Callable[[str], bytes | None], allocate: Callable[[int], memoryview]
) -> memoryview:
    """Read a shard from its files. `allocate` is called only if the shard has several parts."""
    part, total = unwrap(name := f"{key}.0", read(name))
    if len(part) == total:
        return part
    shard, step = allocate(total), len(part)
    for number, start in enumerate(range(0, total, step)):
        if number:
            part, _ = unwrap(name := f"{key}.{number}", read(name))
        shard[start : start + step] = part
    return shard


def name_of(file: str) -> str:
    """The prefix that `file` shares with all other files of the same array."""
    return file.partition(".")[0]


def unreadable(reader: str, path: str, error: Exception) -> Failure:
    return Failure.data_loss(
        f"an array cannot be rebuilt: {reader} could not read {path} ({error}). Every host must "
        "see the same --scratch or --resume. Restore a checkpoint"
    )


def is_damage(failure: Failure) -> bool:
    """Whether a read failed because of the file itself, so that another try would not help."""
    return any(f"({words})" in failure.message for words in (_MISSING, _DAMAGED))


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """A shard in host memory to write to a snapshot. `key` is the prefix of its files' names."""

    handle: int
    position: int
    key: str


class Pin(Scoped):
    """Keeps shards of the arrays `sources` in host memory, under `handles`, for a snapshot.

    The shards then outlive their array's donation or deletion. `positions` says which to keep, as
    indices among this host's shards of each array.
    """

    sources: list[int]
    handles: list[int]
    positions: list[int]
    donated: bool
    """Whether the next run is likely to donate the sources."""


class WriteSnapshot(Scoped):
    """Write shards to snapshot files in `folder`, and answer `Done`.

    The answer's `seconds` is the processor time that the writing took.
    """

    query: int
    folder: str
    pieces: list[Piece]
    durable: bool
    """Whether the files are for `--resume`, and so must outlive a power cut."""


class ReadSnapshot(Scoped):
    """Tells a worker to read a saved shard from its snapshot files in `folder`.

    The worker treats the bytes as if the proxy had sent them under the id `transfer`.
    """

    transfer: int
    folder: str
    key: str


class KeepMemory(Scoped):
    """Keep `size` bytes of freed memory for the session's next snapshot, for at most `seconds`."""

    size: int
    seconds: float


class Hash(Scoped):
    """Hash shards once their arrays are ready, and answer with the digests in `Hashed`."""

    query: int
    shards: list[tuple[int, list[int]]]
    """Pairs of an array's handle and the shards of it to hash. Each shard is given by its index
    among the shards that this host has of the array."""


Instruction = Pin | WriteSnapshot | ReadSnapshot | KeepMemory | Hash
