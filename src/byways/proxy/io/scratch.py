"""Reads and deletes the safe copies of arrays under `--scratch`, off the proxy's event loop."""

import asyncio
import contextlib
import functools
import hashlib
import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from byways.base.errors import Failure
from byways.base.stores import open_store
from byways.protocol import snapshots
from byways.proxy.io import liveness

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


def _user_and_machine() -> str:
    """A short hash of this user and machine, which marks the folders whose owner we can check on.

    The user is part of it, since /proc may hide the living processes of other users.
    """
    return hashlib.sha256(f"{os.getuid()} {liveness.machine()}".encode()).hexdigest()[:16]


def owner() -> str:
    """The start of the names of this proxy's folders. It says which process they belong to."""
    return f"{_user_and_machine()}-{os.getpid()}-{liveness.start_of(os.getpid())}-"


def erase(folder: str, names: set[str] | None) -> None:
    """Delete these arrays' files in the background, or the whole folder if `names` is None."""
    _thread.submit(_erase, folder, names)
    _thread.submit(_erase_orphans, folder.rpartition("/")[0])


@functools.cache
def _erase_orphans(parent: str) -> None:
    """Delete, once, what this user's killed proxies on this machine have left in `parent`."""
    for name in {key.partition("/")[0] for key in open_store(parent, _TIMEOUT_SECONDS).keys()}:  # noqa: SIM118
        found = re.fullmatch(rf"{_user_and_machine()}-([0-9]+)-([0-9]+)-[0-9a-f]{{16}}", name)
        if found and liveness.start_of(int(found[1])) != int(found[2]):
            _erase(f"{parent}/{name}", None)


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
