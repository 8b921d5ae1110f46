"""Reads byte ranges of a file, which may be in a folder or in a bucket."""

import errno
import os
import stat
import weakref
from typing import Protocol

from byways.base.errors import refusal
from byways.base.locations import BUCKET
from byways.base.stores import kvstore_spec, tensorstore

BUCKET_SECONDS = 600.0


class File(Protocol):
    """A file whose byte ranges any number of threads may read at once.

    Opening or reading a missing file raises `FileNotFoundError`.
    """

    read_bytes: int
    """The best size in bytes for one read from this kind of storage."""
    readers: int
    """How many reads should be under way at once."""

    def read_into(self, target: memoryview, start: int) -> bool:
        """Fill `target` with the bytes at offset `start`. Returns False if the file ends first."""


class _InFolder:
    read_bytes = 2 << 20  # The bytes are still in the processor's cache when they are converted.
    readers = 8

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not block.
        # A read that was given up on may still be running, and must not meet a reused descriptor.
        weakref.finalize(self, os.close, self._descriptor)
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise refusal(f"{path} is not an ordinary file")

    def read_into(self, target: memoryview, start: int) -> bool:
        while target and (count := os.preadv(self._descriptor, [target], start)):
            target, start = target[count:], start + count
        return not target


class _InBucket:
    read_bytes = 16 << 20
    readers = 16

    def __init__(self, path: str) -> None:
        folder, _, self._key = path.rpartition("/")
        self._path, self._generation = path, None
        self._store = tensorstore().KvStore.open(kvstore_spec(folder)).result(BUCKET_SECONDS)

    def read_into(self, target: memoryview, start: int) -> bool:
        reading = self._store.read(self._key, byte_range=slice(start, start + len(target)))
        try:
            result = reading.result(BUCKET_SECONDS)
        except ValueError as error:
            if str(error).startswith("OUT_OF_RANGE"):
                return False
            raise
        if result.state != "value":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self._path)
        self._generation = self._generation or result.stamp.generation
        if result.stamp.generation != self._generation:
            raise refusal(f"{self._path} was replaced while it was being read. Load it again")
        target[:] = result.value
        return True


def open_file(path: str) -> File:
    return _InBucket(path) if BUCKET.fullmatch(path) else _InFolder(path)


def read(file: File, start: int, size: int) -> bytes | None:
    """Reads `size` bytes of `file` from offset `start`. Returns None if the file ends first."""
    data = bytearray(size)
    return bytes(data) if not size or file.read_into(memoryview(data), start) else None
