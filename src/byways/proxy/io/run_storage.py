"""The files of `--resume`, in a folder or a bucket. `docs/resume.md` describes them."""

import asyncio
import contextlib
import logging
import os
import re
import sqlite3
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from byways.base.errors import BywaysError, Code, Failure
from byways.base.locations import BUCKET
from byways.base.stores import Store, failure_of, open_store
from byways.protocol import resume, snapshots
from byways.protocol.messages import encode
from byways.protocol.resume import Manifest, Track
from byways.proxy.core.resume.record import Find
from byways.proxy.io.run_lock import RENEW_SECONDS, RunLock

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 120.0
_MANIFEST = "manifest"
_FOLDERS = "", "arrays", "journals", "locks"
_PARTIAL = r"\.[0-9a-f]{16}\.partial"
_OWN_FILE = re.compile(
    rf"([0-9a-f]{{16}}-\d+\.\d+\.\d+|[0-9a-f]{{32}})({_PARTIAL})?|{_MANIFEST}{_PARTIAL}"
)
"""Matches the files that Byways may delete: shards, journal chunks and unfinished writes."""


class _Versioned(msgspec.Struct):
    version: int


def _make_folders(location: str) -> None:
    """Create the folders of a `--resume` location, so that only their owner may use them.

    Each is made by itself, since `os.makedirs` gives its mode only to the last folder of a path.
    """
    path = location
    for name in ("", *resume.FOLDER.split("/")):
        os.makedirs(path := os.path.join(path, name), 0o700, exist_ok=True)
    for name in _FOLDERS:
        os.makedirs(os.path.join(path, name), 0o700, exist_ok=True)


def _write(store: Store, name: str, data: bytes) -> None:
    store.write(name, snapshots.header(name, memoryview(data), len(data)), data)


class RunStorage:
    """Reads and writes the manifest and the journals under `--resume`, and removes old files."""

    def __init__(self, location: str) -> None:
        self.location, root = location, f"{location}/{resume.FOLDER}"
        self.arrays_folder = f"{root}/arrays"
        self._root, self._arrays, self._journals, locks = (
            open_store(f"{root}/{name}".rstrip("/"), _TIMEOUT_SECONDS, durable=True, private=True)
            for name in _FOLDERS
        )
        self.lock = RunLock(locks, location)
        self.manifest = Manifest()
        self._found: bytes | None = None
        """The manifest file's bytes when this proxy read it: empty if absent, None until read."""
        self.damaged: set[str] = set()

    def prepare(self) -> None:
        """Make the run's folders, and take or renew its lock. Raises if another run holds that."""
        if self.lock.is_held:
            return self.lock.hold()
        if not BUCKET.fullmatch(self.location):
            _make_folders(self.location)
        # After a start on a full disk, another run may have come and gone meanwhile.
        self.lock.hold(unless=lambda: self._found not in (None, self._root.read(_MANIFEST) or b""))

    async def keep_lock(self) -> None:
        """Renew the lock on the run's location every few seconds, until cancelled.

        Failures are ignored here, since the next write of the manifest reports them.
        """
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with contextlib.suppress(Exception):
                await asyncio.to_thread(self.prepare)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # The next run sees that this process has ended.
            self.lock.release()

    def read_manifest(self) -> None:
        self._found = file = self._root.read(_MANIFEST) or b""
        if not file:
            return
        try:
            data, _ = snapshots.unwrap(_MANIFEST, file)
        except snapshots.DamageError:
            return logger.warning(
                "computing again, since the manifest in %s is damaged", self.location
            )
        if (version := msgspec.msgpack.decode(data, type=_Versioned).version) != resume.VERSION:
            raise BywaysError(
                f"the run in {self.location} has version {version}, and this release reads "
                f"{resume.VERSION}: upgrade Byways, or give --resume another location"
            )
        self.manifest = msgspec.msgpack.decode(data, type=Manifest)

    def index(self, tracks: dict[int, Track]) -> Find:
        """Index the operations that an earlier run recorded for each of its clients (`tracks`).

        Returns a function from an operation's hash to (its key in `tracks`, its recorded value), or
        to None. The index is a nameless SQLite file in `TMPDIR`, so a long run takes no more
        memory.
        """
        database = sqlite3.connect("", check_same_thread=False)
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("CREATE TABLE entries (key, track, value)")
        for number, track in sorted(tracks.items()):
            insert = f"INSERT INTO entries VALUES (?, {number:d}, ?)"
            for name in track.chunks:
                database.executemany(insert, resume.entries_in(self._read_chunk(name)))
            database.executemany(insert, resume.entries_in(track.tail))
        database.execute("CREATE INDEX by_key ON entries (key)")
        database.commit()
        query = "SELECT track, value FROM entries WHERE key = ? LIMIT 1"
        return lambda key: database.execute(query, (key,)).fetchone()

    def _read_chunk(self, name: str) -> bytes:
        try:
            return bytes(snapshots.unwrap(name, self._journals.read(name))[0])
        except snapshots.DamageError as error:
            text = "computing again, since the journal %s in %s cannot be read: %s"
            logger.warning(text, name, self.location, error)
            self.damaged.add(name)
            return b""

    def write(self, chunks: dict[str, bytes], manifest: Manifest | None) -> None:
        self.lock.require()
        for name, data in chunks.items():
            _write(self._journals, name, data)
            self.damaged.discard(name)
        if chunks:
            self._journals.sync()
        if manifest is not None:
            _write(self._root, _MANIFEST, encode(replace(manifest, written=time.time())))
            self._root.sync()

    def sweep(self, is_needed: Callable[[str], bool]) -> None:
        self.lock.require()
        for store in (self._arrays, self._journals, self._root):
            own = filter(_OWN_FILE.fullmatch, store.keys())
            store.delete_all(file for file in own if not is_needed(snapshots.name_of(file)))

    def failure_of(self, error: Exception) -> Failure:
        return failure_of(error, f"cannot use --resume {self.location}")

    def aside(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def attempt() -> object:
            try:
                return work()
            except Exception as error:
                return self.failure_of(error)

        future = asyncio.get_running_loop().run_in_executor(None, attempt)
        future.add_done_callback(lambda _: None if future.cancelled() else then(future.result()))


def open_run(location: str) -> RunStorage:
    """Lock the `--resume` location, and read its manifest.

    A full disk is no error here: the run starts, but is not saved until there is room.
    """
    try:
        storage = RunStorage(location)
        try:
            storage.prepare()
        except OSError as error:
            if storage.failure_of(error).code != Code.RESOURCE_EXHAUSTED:
                raise
        try:
            storage.read_manifest()
        except Exception:
            storage.close()
            raise
    except BywaysError:
        raise
    except Exception as error:
        raise BywaysError(failure_of(error, f"cannot use --resume {location}").message) from None
    return storage
