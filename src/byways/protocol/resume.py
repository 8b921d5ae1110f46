"""What `--resume` stores, as `docs/resume.md` describes it. Later releases must read this."""

import struct
from collections.abc import Iterator

import msgspec
import xxhash

from byways.protocol.plugin import Value

VERSION = 1
FOLDER = "byways-resume/v1"
MAX_VALUE_BYTES = 1 << 20
"""The most bytes that a journal keeps of one fetched shard, or of one call's callback arguments."""
LAST_SNAPSHOT_SECONDS = 600.0
"""The longest that a proxy takes for its last snapshot, after SIGTERM."""
_ENTRY = struct.Struct("<16sI")
"""The header of a journal entry: its key, and the length of the value that follows."""


class Callback(msgspec.Struct, frozen=True, array_like=True):
    """One call of a host callback that returned no value."""

    index: int
    arguments: list[Value | None]
    payload: bytes
    results: list[Value | None]


class Called(msgspec.Struct, frozen=True, array_like=True):
    """What the journal records about one call of a program.

    A fetch's entry holds the fetched bytes instead, and other entries have no value.
    """

    seconds: float
    skippable: bool = True
    callbacks: list[Callback] = []


class StoredArray(msgspec.Struct, frozen=True, array_like=True):
    files: str
    """The prefix of the names of the array's files."""
    size: int


class Track(msgspec.Struct, frozen=True):
    """One client's snapshot, and the journal of the ops before it."""

    chunks: list[str] = []
    """The names of the files that hold the journal's entries. The newest entries are in `tail`."""
    tail: bytes = b""
    calls: int = 0
    seconds: float = 0.0
    arrays: dict[bytes, StoredArray] = {}
    """The arrays of the snapshot, each under the key of the computation that made it."""
    computed_until: int = 0
    """The number of calls before the last op that cannot be skipped and that read arrays which this
    snapshot lacks. A resumed run has to compute those arrays again."""
    computed_for: str = ""
    """A description of the op at `computed_until`, such as "a save", for the status."""


class PublishedArray(msgspec.Struct, frozen=True):
    """One stored array of a published tree: its files, type, shape and sharding."""

    files: str
    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    devices: tuple[int, ...]
    memory_kind: str
    tiling: tuple[tuple[int, ...], tuple[tuple[int, ...], ...], bool] | None
    """The tiles along each axis, each device's tile, and whether equal tiles may differ."""
    shard_shapes: tuple[tuple[int, ...], ...] | None
    op_sharding: bytes


class PublishedTree(msgspec.Struct, frozen=True):
    publisher: str
    description: bytes
    arrays: list[PublishedArray]


class Manifest(msgspec.Struct, frozen=True):
    """The index of a stored run: each client's track, and the published trees."""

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
