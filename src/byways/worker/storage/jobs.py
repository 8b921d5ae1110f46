"""Waiting for the many operations of one save or restore."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from byways.base.errors import Code, Failure, FailureError, refusal
from byways.base.stores import failure_of
from byways.protocol import storage

_WINDOW_BYTES = 128 << 20
_WINDOW_OPERATIONS = 128
_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 5.0


class FinalError(FailureError):
    """An error whose message is complete, and so gets no further context."""


class Job:
    """Lets each wait of a save or restore end early: at its timeout, or when it is abandoned."""

    def __init__(self) -> None:
        self.abandoned: Failure | None = None
        self._began: float | None = None

    def wait(self, future: Any, timeout: float) -> Any:
        self._began = self._began or time.monotonic()
        while self.abandoned is None:
            left = self._began + timeout - time.monotonic()
            if left <= 0:
                raise refusal(f"it took longer than its timeout of {timeout:g} s", Code.ABORTED)
            try:
                return future.result(min(left, _POLL_SECONDS))
            except TimeoutError:
                if future.done():
                    return future.result()
        raise FinalError(self.abandoned)


class _Window:
    """Limits the operations in flight: enough to keep a bucket busy, without doubling memory."""

    def __init__(self) -> None:
        self._pending: deque[tuple[int, Callable[[], None]]] = deque()
        self._bytes = 0

    def add(self, size: int, finish: Callable[[], None]) -> None:
        self._pending.append((size, finish))
        self._bytes += size
        while self._bytes > _WINDOW_BYTES or len(self._pending) > _WINDOW_OPERATIONS:
            self._finish_one()

    def drain(self) -> None:
        while self._pending:
            self._finish_one()

    def _finish_one(self) -> None:
        size, finish = self._pending.popleft()
        self._bytes -= size
        finish()


class Transfer:
    """Tracks the reads and writes of one save or restore, and limits how many are in flight.

    Their errors are raised with the name of the array that they concern.
    """

    def __init__(self, job: Job, verb: str, where: str) -> None:
        self.job, self._verb, self._where = job, verb, where
        self._window = _Window()
        self._futures: set[Any] = set()

    @contextlib.contextmanager
    def about(self, stored: storage.Stored) -> Iterator[None]:
        try:
            yield
        except FinalError:
            raise
        except Exception as error:
            context = f"{self._where} could not {self._verb} {stored.location}/{stored.name}"
            if isinstance(error, FailureError):
                raise FinalError(Failure(error.failure.code, f"{context}: {error}")) from None
            raise FinalError(failure_of(error, context)) from None

    def add(
        self,
        stored: storage.Stored,
        operations: Iterable[tuple[int, Any]],
        check: Callable[[Any], None] | None = None,
    ) -> None:
        def finish(future: Any) -> None:
            with self.about(stored):
                result = self.job.wait(future, stored.timeout)
                self._futures.discard(future)
                if check is not None:
                    check(result)

        for size, future in operations:
            future.force()
            self._futures.add(future)
            self._window.add(size, functools.partial(finish, future))

    def sibling(self) -> "Transfer":
        """A `Transfer` with its own limit on operations, for a later stage of the same job."""
        other = Transfer(self.job, self._verb, self._where)
        other._futures = self._futures
        return other

    def drain(self) -> None:
        self._window.drain()

    def stop(self) -> None:
        """End every operation after a failure, by waiting briefly for it and then cancelling it.

        No write should still be under way when the client hears of the failure and clears the
        folder.
        """
        settling = Job()
        for future in self._futures:
            with contextlib.suppress(Exception):
                settling.wait(future, _SETTLE_SECONDS)
            future.cancel()
