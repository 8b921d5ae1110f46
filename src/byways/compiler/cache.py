"""Compiled programs under `--scratch`, for later starts and other clusters.

    compilation-cache/v1/programs/KEY         a SHA-256 of the rest, then a MessagePack `Entry`
                                              or `Build`
    compilation-cache/v1/uses/TIME-SIZE-KEY   empty: written before each store and after each hit

A bucket's listing has only names, so the names under `uses` carry what eviction needs.
"""

import hashlib
import logging
import re
import threading
import time
from typing import Literal, TypeVar

import msgspec

from byways.base.stores import failure_of, open_store, probe
from byways.protocol.messages import encode
from byways.protocol.programs import Description

logger = logging.getLogger(__name__)

FOLDER = "compilation-cache/v1"
_TIMEOUT = 20.0
_REST_SECONDS = 60.0
_DIGEST = 32
_TRIMS_PER_FILL = 16
_KEY = re.compile("[0-9a-f]{64}")
_USE = re.compile(f"([0-9]{{20}})-([0-9]{{1,18}})-({_KEY.pattern})")


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """A compiled program in the cache, with the description that clients ask for."""

    key: str
    description: Description
    executable: bytes


class Build(msgspec.Struct, frozen=True, array_like=True):
    """A cached executable that a worker compiled and tuned on its own devices.

    It is stored beside the `Entry` files, which the head compiles, but never under the same key.
    """

    version: Literal[1]
    key: str
    executable: bytes


Kept = TypeVar("Kept", Entry, Build)


class ProgramCache:
    """The compilation cache, in a folder or a bucket.

    Once the cache is open, a storage error only causes programs to be compiled again.
    """

    def __init__(self, location: str, limit: int) -> None:
        self._location, self._limit = f"{location}/{FOLDER}", limit
        self._programs = open_store(f"{self._location}/programs", _TIMEOUT)
        self._uses = open_store(f"{self._location}/uses", _TIMEOUT)
        self._lock = threading.Lock()
        self._size = self._since_trim = 0
        self._paused_until = 0.0

    def check(self) -> None:
        probe(self._programs)
        with self._lock:
            self._trim()

    def get(self, key: str, kind: type[Kept]) -> Kept | None:
        if time.monotonic() < self._paused_until:
            return None
        try:
            data = self._programs.read(key)
        except Exception as error:
            self._rest(error)
            return None
        if data is None:
            return None
        entry = _decode(data, kind)
        if entry is None or entry.key != key:
            logger.warning("ignoring the damaged entry %s/programs/%s", self._location, key)
            return None
        try:
            self._mark(key, len(data))
        except Exception as error:  # A full disk must not prevent cache hits.
            logger.debug("could not note the use of %s: %s", key, error)
        return entry

    def put(self, entry: Entry | Build) -> None:
        body = encode(entry)
        size = _DIGEST + len(body)
        if size > self._limit or time.monotonic() < self._paused_until:
            return
        try:
            self._mark(entry.key, size)
            self._programs.write(entry.key, hashlib.sha256(body).digest() + body)
            with self._lock:
                self._size += size
                self._since_trim += size
                # Other clusters may be writing too, so trim now and then even if all seems to fit.
                if self._size > self._limit or self._since_trim > self._limit // _TRIMS_PER_FILL:
                    self._trim()
        except Exception as error:
            self._rest(error)

    def _mark(self, key: str, size: int) -> None:
        self._uses.write(f"{time.time_ns():020}-{size}-{key}", b"")

    def _trim(self) -> None:
        """Delete the least recently used programs over the size limit, and outdated use records."""
        stored = self._programs.keys()  # Listed first, so that each one's use is listed below.
        kept: set[str] = set()
        total, full, stale = 0, False, []
        for name in sorted(self._uses.keys(), reverse=True):
            if use := _USE.fullmatch(name):
                size, key = int(use[2]), use[3]
                if key not in kept:
                    full = full or total + size > self._limit
                    if not full:
                        kept.add(key)
                        total += size
                        continue
                stale.append(name)
        for name in stored:
            if (program := _KEY.match(name)) and program[0] not in kept:
                self._programs.delete(name)
        for name in stale:
            self._uses.delete(name)
        self._size, self._since_trim = total, 0

    def _rest(self, error: Exception) -> None:
        self._paused_until = time.monotonic() + _REST_SECONDS
        problem = failure_of(error, f"cannot use {self._location}").message
        logger.warning("%s. Compiling without it for %g s", problem, _REST_SECONDS)


def _decode(data: bytes, kind: type[Kept]) -> Kept | None:
    body = memoryview(data)[_DIGEST:]
    if hashlib.sha256(body).digest() != data[:_DIGEST]:
        return None
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except msgspec.MsgspecError:
        return None
