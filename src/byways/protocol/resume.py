"""What `--resume` stores, as `docs/resume.md` describes it. Later releases must read this."""

import struct
from collections.abc import Iterator

import msgspec
import xxhash

from byways.protocol.plugin import Value

VERSION = 1
FOLDER = "byways-resume/v1"
MAX_VALUE_BYTES = 1 << 20
"""The most bytes that `--resume` records of one fetched shard, or of the arguments that one call of
a program passes to host callbacks."""
LAST_SNAPSHOT_SECONDS = 600.0
"""The most seconds that a proxy spends saving its clients' arrays for `--resume` after SIGTERM."""
_ENTRY = struct.Struct("<16sI")
"""The header of an entry in the stored record of a client's work: the hash that identifies the
operation, and the length of the value that follows."""


class Callback(msgspec.Struct, frozen=True, array_like=True):
    """One call of a host callback that returned no value."""

    index: int
    arguments: list[Value | None]
    payload: bytes
    results: list[Value | None]


class Called(msgspec.Struct, frozen=True, array_like=True):
    """What is stored about one call of a program, so that a resumed run can skip the call.

    It is the value of the call's journal entry. A fetch's entry holds the fetched bytes instead,
    and other entries have no value.
    """

    seconds: float
    skippable: bool = True
    callbacks: list[Callback] = []


class StoredArray(msgspec.Struct, frozen=True, array_like=True):
    files: str
    """The prefix of the names of the array's files."""
    size: int


class Track(msgspec.Struct, frozen=True):
    """What `--resume` stores for one client: its arrays at one moment (the snapshot), and a record
    of the operations that it had done by then (the journal)."""

    chunks: list[str] = []
    """The names of the files that hold the journal's entries. The newest entries are in `tail`."""
    tail: bytes = b""
    calls: int = 0
    seconds: float = 0.0
    arrays: dict[bytes, StoredArray] = {}
    """The client's saved arrays, each keyed by a hash of the computation that made it."""
    computed_until: int = 0
    """How many program calls the client had made before the last operation that a resumed run
    cannot skip, and whose input arrays were not saved. A resumed run must compute those again."""
    computed_for: str = ""
    """For the status: the operation, such as "a save", whose inputs must be computed again."""


class PublishedArray(msgspec.Struct, frozen=True):
    """One stored array of a published tree: its files, type, shape and sharding."""

    files: str
    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    devices: tuple[int, ...]
    memory_kind: str
    tiling: tuple[tuple[int, ...], tuple[tuple[int, ...], ...], bool] | None
    """How the array is split into tiles: their number along each axis, each device's position in
    that grid, and whether devices with the same tile may hold different values."""
    shard_shapes: tuple[tuple[int, ...], ...] | None
    op_sharding: bytes


class PublishedTree(msgspec.Struct, frozen=True):
    publisher: str
    description: bytes
    arrays: list[PublishedArray]


class Manifest(msgspec.Struct, frozen=True):
    """The index of what `--resume` has stored: each client's saved arrays and finished operations,
    and the pytrees that clients have published for one another."""

    version: int = VERSION
    tracks: dict[int, Track] = {}
    published: dict[str, PublishedTree] = {}
    written: float | None = None
    """When the manifest was stored, in Unix time. Only the status reads this."""

    def names(self) -> set[str]:
        """The name prefixes of all the array and journal files that this manifest refers to."""
        names = {array.files for tree in self.published.values() for array in tree.arrays}
        for track in self.tracks.values():
            names.update(track.chunks, (array.files for array in track.arrays.values()))
        return names


def entry(key: bytes, value: bytes) -> bytes:
    return _ENTRY.pack(key, len(value)) + value


def entries_in(chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at < len(chunk):
        key, size = _ENTRY.unpack_from(chunk, at)
        at += _ENTRY.size + size
        yield key, chunk[at - size : at]


def chunk_name(chunk: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(chunk)
