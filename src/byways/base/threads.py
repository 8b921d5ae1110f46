"""Threads with an owner, which is told of their exceptions and can wait for them to end."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class Threads:
    """A set of threads that one object owns. To end them, it unblocks them and calls `join`.

    The threads are daemons, because a thread that is inside XLA cannot be made to return.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        """A thread that fails calls `on_error` with its exception, just before it ends."""
        self._on_error = on_error
        self._running: set[threading.Thread] = set()

    def start(self, name: str, work: Callable[..., object], *arguments: Any) -> threading.Thread:
        """Run `work` in a new thread. Raises `RuntimeError` if the system cannot start one."""
        thread = threading.Thread(target=self._run, name=name, args=(work, arguments), daemon=True)
        self._running.add(thread)
        try:
            thread.start()
        except RuntimeError:
            self._running.discard(thread)
            raise
        return thread

    def join(self, timeout: float | None = None) -> bool:
        """Wait for every thread but the calling one. Returns whether all ended in time."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while others := self._running - {threading.current_thread()}:
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                return False
            if (thread := others.pop()).ident is not None:  # None while the thread is starting.
                thread.join(left)
        return True

    def _run(self, work: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self._on_error(error)
        finally:
            self._running.discard(threading.current_thread())


class Pool:
    """A pool of up to `size` threads, which start on demand and take work in order."""

    def __init__(self, name: str, size: int, on_error: Callable[[Exception], None]) -> None:
        self._executor, self._on_error = ThreadPoolExecutor(size, name), on_error
        self._closed = False
        self._unfinished: list[None] = []

    @property
    def idle(self) -> bool:
        return not self._unfinished

    def submit(self, work: Callable[..., object], *arguments: Any) -> None:
        """Queue `work`, unless the pool is closed."""
        self._unfinished.append(None)
        try:
            self._executor.submit(self._run, work, arguments)
        except RuntimeError as error:
            if not self._closed:  # The system cannot start another thread.
                self._on_error(error)

    def close(self) -> None:
        """Take no more work, without waiting. The threads end once the queued work is done."""
        self._closed = True
        self._executor.shutdown(wait=False)

    def _run(self, work: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self._on_error(error)
        finally:
            self._unfinished.pop()
