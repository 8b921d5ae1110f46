"""What `--resume` stores, as `docs/resume.md` describes it. Later releases must read this."""

import struct
from collections.abc import Iterator

import msgspec
import xxhash

from byways.protocol.plugin import Value

VERSION = 1
FOLDER = "byways-resume/v1"
MAX_VALUE_BYTES = 1 << 20
"""The largest fetched shard that is kept, and the most that a call's callbacks may be given."""
LAST_SNAPSHOT_SECONDS = 600.0
"""The longest that a proxy takes for its last snapshot, after SIGTERM."""
_ENTRY = struct.Struct("<16sI")
"""An entry of a journal begins with its key and the length of its value."""


class Callback(msgspec.Struct, frozen=True, array_like=True):
    """One call of a host callback that returned no value."""

    index: int
    arguments: list[Value | None]
    payload: bytes
    results: list[Value | None]


class Called(msgspec.Struct, frozen=True, array_like=True):
    """The value of a call's entry. A fetch's value is its bytes, and other entries have none."""

    seconds: float
    skippable: bool = True
    callbacks: list[Callback] = []


class StoredArray(msgspec.Struct, frozen=True, array_like=True):
    files: str
    """What the names of the array's files begin with."""
    size: int


class Track(msgspec.Struct, frozen=True):
    """One client's snapshot, and the journal of the ops before it."""

    chunks: list[str] = []
    """The names of the files with the journal's entries, but for those in `tail`."""
    tail: bytes = b""
    calls: int = 0
    seconds: float = 0.0
    arrays: dict[bytes, StoredArray] = {}
    """The snapshot, by key."""
    computed_until: int = 0
    """Up to this call, an op that always runs has needed arrays that the snapshot lacks."""
    computed_for: str = ""
    """The last such op, in words."""


class PublishedArray(msgspec.Struct, frozen=True):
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
    version: int = VERSION
    tracks: dict[int, Track] = {}
    published: dict[str, PublishedTree] = {}
    written: float | None = None
    """When it was stored, in Unix time. Only the status reads this."""

    def names(self) -> set[str]:
        """What the names of all the files that it needs begin with."""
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
