"""What `--resume` keeps in storage: files of arrays and journals, and a manifest that lists them.

All clients of a proxy share it. Writes and clean-ups run one at a time, in the background, so a
clean-up never removes a file that a manifest being written refers to.
"""

import functools
import itertools
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from byways.base.errors import Failure
from byways.protocol import resume
from byways.protocol.resume import Manifest, StoredArray, Track
from byways.proxy.core.data.spill_buffer import Disk
from byways.proxy.core.recovery.outages import SWEEP_AFTER_SECONDS

logger = logging.getLogger(__name__)

_MAX_UNWRITTEN_BYTES = 256 << 20

Find = Callable[[bytes], tuple[int, bytes] | None]
"""Looks up an op's hash in the journals that earlier runs stored.

Returns the number of the journal that has it and the value recorded there, or None.
"""
Change = Callable[[Manifest], Manifest]


class Storage(Protocol):
    """Reads and writes the `--resume` location. Its methods block, and raise on failure."""

    location: str
    arrays_folder: str
    manifest: Manifest
    """The index of stored snapshots, journals and published trees, as read at startup."""
    damaged: set[str]
    """The names of the journal chunks that could not be read, and so must be written again."""

    def index(self, tracks: dict[int, Track]) -> Find: ...

    def write(self, chunks: dict[str, bytes], manifest: Manifest | None) -> None: ...

    def sweep(self, is_needed: Callable[[str], bool]) -> None:
        """Remove the files of arrays and journals, except those whose names are needed."""


@dataclass(frozen=True)
class Setup:
    """The storage, background threads and local disk that the proxy is given for `--resume`."""

    storage: Storage
    aside: Callable[[Callable[[], Any], Callable[[Any], None]], None]
    """Runs a function on another thread, and passes on its result, or its error as a `Failure`."""
    disk: Disk
    """Temporary files on the proxy's machine, which keep skipped ops in case they must run."""


@dataclass(frozen=True)
class Past:
    """The snapshots and journals that earlier runs had stored when a client began."""

    tracks: dict[int, Track] = field(default_factory=dict)
    find: Find = lambda _: None

    @functools.cached_property
    def arrays(self) -> dict[bytes, StoredArray]:
        return {key: each for track in self.tracks.values() for key, each in track.arrays.items()}


class Record:
    """Manages the `--resume` storage for all clients: it writes manifests and deletes unused files.

    It also serves as every client's `SnapshotFiles`, so the same files restore a lost slice.
    """

    durable = True

    def __init__(
        self, setup: Setup, names_in_use: Callable[[], Iterable[str]], wake: Callable[[], None]
    ) -> None:
        self._storage, self._aside = setup.storage, setup.aside
        self._names_in_use, self._wake = names_in_use, wake
        self.location, self.folder = setup.storage.location, setup.storage.arrays_folder
        self.manifest = setup.storage.manifest
        self.disk, self.disk_files = setup.disk, itertools.count()
        self.trouble: str | None = None
        """Why the last attempt to store something failed, or None if it succeeded."""
        self.age: float | None = None
        """The seconds since this proxy last wrote the manifest."""
        self._doubtful: set[str] = set()
        """The names of the files listed by the last manifest that failed to be written. They are
        not deleted, since that write may still have taken effect."""
        self._unwritten: dict[str, bytes] = {}
        self._changes: deque[tuple[Change, Callable[[Failure | None], None]]] = deque()
        self._past: Past | Failure | None = None
        self._prefix, self._count = f"{secrets.token_hex(8)}-", 0
        self._is_busy = self._wants_past = self._wants_write = False
        self._has_garbage = self._wants_sweep = True
        self._sweeps: list[float] = []

    @property
    def idle(self) -> bool:
        return not (self._is_busy or self._changes or self._has_garbage)

    # The files of snapshots.

    def new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"

    def erase(self, names: set[str]) -> None:
        self._has_garbage = True

    def close(self) -> None:
        """Note that a client has left, and delete unused files, both now and later.

        The later passes remove what workers were still writing for that client.
        """
        self._has_garbage = self._wants_sweep = True
        self._sweeps = list(SWEEP_AFTER_SECONDS)
        self._wake()

    # The journals and the manifest.

    def past(self) -> Past | Failure | None:
        """What earlier runs have stored, for a client that begins now.

        Returns None while their journals are being read, and a `Failure` if that reading failed.
        """
        if not self.manifest.tracks:
            return Past()
        past = self._past
        if isinstance(past, Failure):  # The next client tries again.
            self._past = None
        elif past is None or past.tracks is not self.manifest.tracks:
            self._wants_past, past = True, None
            self._wake()
        return past

    def store_chunk(self, chunk: bytes) -> str:
        name = resume.chunk_name(chunk)
        is_stored = any(name in track.chunks for track in self.manifest.tracks.values())
        # A missing chunk only makes a later run compute again.
        has_room = (
            not self.trouble or sum(map(len, self._unwritten.values())) < _MAX_UNWRITTEN_BYTES
        )
        if has_room and (name in self._storage.damaged or not is_stored):
            self._unwritten[name], self._wants_write = chunk, not self.trouble
            self._wake()
        return name

    def commit(self, change: Change, then: Callable[[Failure | None], None]) -> None:
        self._changes.append((change, then))
        self._wake()

    def report(self, trouble: str | None) -> None:
        if trouble and not self.trouble:
            logger.warning("the run is unprotected, since it cannot be saved: %s", trouble)
        elif self.trouble and not trouble:
            logger.info("the run is saved in %s again", self.location)
        self.trouble = trouble

    def tick(self, elapsed: float) -> None:
        self.age = None if self.age is None else self.age + elapsed
        self._has_garbage |= any(left <= elapsed for left in self._sweeps)
        self._sweeps = [left - elapsed for left in self._sweeps if left > elapsed]
        self._wants_sweep = self._has_garbage

    def advance(self) -> None:
        if self._is_busy:
            return
        if self._changes or self._wants_write:
            self._write()
        elif self._wants_past:
            tracks = self.manifest.tracks
            indexing = functools.partial(self._storage.index, tracks)
            self._start(indexing, functools.partial(self._indexed, tracks))
        elif self._wants_sweep:
            self._sweep()

    def _start(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def end(outcome: object) -> None:
            self._is_busy = False
            then(outcome)
            self._wake()

        self._is_busy = True
        self._aside(work, end)

    def _indexed(self, tracks: dict[int, Track], outcome: Find | Failure) -> None:
        self._wants_past = False
        self._past = outcome if isinstance(outcome, Failure) else Past(tracks, outcome)

    def _write(self) -> None:
        changes, self._changes, self._wants_write = self._changes, deque(), False
        chunks, manifest = dict(self._unwritten), self.manifest
        for change, _ in changes:
            manifest = change(manifest)

        def written(failure: Failure | None) -> None:
            if failure is None:
                for name in chunks:
                    self._unwritten.pop(name, None)
            if changes and failure is None:
                self.manifest, self._doubtful, self.age = manifest, set(), 0.0
                self._has_garbage = self._wants_sweep = True
            elif changes:
                self._doubtful = manifest.names()
            if changes or failure:
                self.report(None if failure is None else failure.message)
            for _, then in changes:
                then(failure)

        new = manifest if changes else None
        self._start(functools.partial(self._storage.write, chunks, new), written)

    def _sweep(self) -> None:
        self._has_garbage = self._wants_sweep = False
        needed = self.manifest.names().union(self._doubtful, self._names_in_use())
        self._unwritten = {name: data for name, data in self._unwritten.items() if name in needed}
        prefix, count = self._prefix, self._count

        def is_needed(name: str) -> bool:
            is_newer = name.startswith(prefix) and int(name.removeprefix(prefix)) > count
            return is_newer or name in needed

        def swept(failure: Failure | None) -> None:
            if failure is not None and not self.trouble:
                logger.warning("old files are left: %s", failure.message)

        self._start(functools.partial(self._storage.sweep, is_needed), swept)
