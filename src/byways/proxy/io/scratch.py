"""The head's own use of the safe copies in the scratch location, on threads of its own."""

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
    """Read these shards in the background, and call `then` in the event loop with all of them."""
    reading = asyncio.get_running_loop().run_in_executor(None, _read, folder, keys)
    reading.add_done_callback(lambda _: then(reading.result()))


def _read(folder: str, keys: list[str]) -> bytes | Failure:
    try:
        store = open_store(folder, snapshots.TIMEOUT_SECONDS)
        return b"".join([snapshots.unwrap(store.read(key)) for key in keys])
    except Exception as error:
        return snapshots.unreadable("the head", f"{folder}/{keys[0]}", error)


def erase(folder: str, keys: list[str] | None) -> None:
    """Delete `keys` from `folder` in the background, or the whole folder if `keys` is None."""
    _thread.submit(_erase, folder, keys)


def _erase(folder: str, keys: list[str] | None) -> None:
    try:
        store = open_store(folder, _TIMEOUT_SECONDS)
        for key in store.keys() if keys is None else keys:
            store.delete(key)
    except Exception as error:
        logger.warning("cannot remove old safe copies from %s: %s", folder, error)
    if keys is None:
        with contextlib.suppress(OSError):  # A bucket has no folders.
            os.rmdir(folder)
