"""Temporary files in `TMPDIR`, for uploaded bytes that the proxy has no room for in memory.

One thread does the I/O, so the event loop never blocks.
"""

import asyncio
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from byways.protocol.messages import Buffer


class Files:
    """Temporary files with no names, which disappear however the process ends."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "spill")
        self._open: dict[int, IO[bytes]] = {}

    def append(
        self, file: int, parts: list[Buffer], done: Callable[[OSError | None], None]
    ) -> None:
        def write() -> None:
            if file not in self._open:
                self._open[file] = tempfile.TemporaryFile(prefix="byways-spill-", buffering=0)  # noqa: SIM115
            for part in (memoryview(part) for part in parts):
                while part:
                    part = part[self._open[file].write(part) :]

        self._do(write, done)

    def read(
        self, file: int, offset: int, size: int, done: Callable[[bytes | OSError], None]
    ) -> None:
        self._do(lambda: os.pread(self._open[file].fileno(), size, offset), done)

    def remove(self, file: int) -> None:
        self._do(lambda: file in self._open and self._open.pop(file).close(), lambda _: None)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _do(self, work: Callable[[], object], done: Callable[[Any], None]) -> None:
        def attempt() -> object:
            try:
                return work()
            except Exception as error:
                # A new error has no traceback, which would keep the buffers alive.
                return OSError(str(error) or type(error).__name__)

        future = asyncio.get_running_loop().run_in_executor(self._thread, attempt)
        future.add_done_callback(lambda _: None if future.cancelled() else done(future.result()))
