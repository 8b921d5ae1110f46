"""Reads and deletes repair's safe copies in the scratch location, on the proxy's own threads."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from byways.base.errors import Failure
from byways.base.stores import open_store
from byways.protocol import snapshots

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30.0
_thread = ThreadPoolExecutor(1, "erase")  # The interpreter joins this thread before it exits.


def read(folder: str, keys: list[str], then: Callable[[bytes | Failure], None]) -> None:
    """Read the shards `keys` on a thread, and call `then` in the event loop with the outcome.

    The outcome is the shards' bytes joined together, or a `Failure`.
    """
    reading = asyncio.get_running_loop().run_in_executor(None, _read, folder, keys)
    reading.add_done_callback(lambda _: then(reading.result()))


def _allocate(size: int) -> memoryview:
    return memoryview(bytearray(size))


def _read(folder: str, keys: list[str]) -> bytes | Failure:
    try:
        store = open_store(folder, snapshots.TIMEOUT_SECONDS)
        return b"".join([snapshots.join(key, store.read, _allocate) for key in keys])
    except Exception as error:
        return snapshots.unreadable("the head", f"{folder}/{keys[0]}", error)


def erase(folder: str, names: set[str] | None) -> None:
    """Delete these arrays' files in the background, or the whole folder if `names` is None."""
    _thread.submit(_erase, folder, names)


def _erase(folder: str, names: set[str] | None) -> None:
    try:
        store = open_store(folder, _TIMEOUT_SECONDS)
        keys = store.keys()
        store.delete_all(key for key in keys if names is None or snapshots.name_of(key) in names)
    except Exception as error:
        logger.warning("cannot remove old safe copies from %s: %s", folder, error)
    if names is None:
        with contextlib.suppress(OSError):  # A bucket has no folders.
            os.rmdir(folder)
