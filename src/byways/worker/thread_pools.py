"""The threads and thread pools that do one session's work."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from byways.base.errors import Failure
from byways.base.threads import Pool, Threads
from byways.protocol.reports import Crashed
from byways.worker.host import Host

logger = logging.getLogger(__name__)

_COPIERS = 4
_SMALL_BYTES = 256 << 10


class ThreadPools:
    """Owns one session's threads, and reports their unexpected exceptions to the proxy.

    Such an exception would leave some result unfinished for ever, so the proxy ends the session
    with that error. Other sessions go on.
    """

    def __init__(self, host: Host, session: int) -> None:
        self._host, self._session = host, session
        self.where = host.name
        self._threads = Threads(self.fail)
        self._pools: list[Pool] = []
        self._copiers = self.pool("copy", _COPIERS)
        self._by_device: dict[tuple[str, int], Pool] = {}

    @property
    def idle(self) -> bool:
        return all(pool.idle for pool in self._pools)

    def fail(self, error: Exception) -> None:
        """Report an unexpected error, which ends the session. Any thread may call this."""
        context = f"{self.where} met an error of its own, which its log has in full"
        logger.error("a client's work failed unexpectedly: %s", error, exc_info=error)
        self._host.report(Crashed(self._session, Failure.from_exception(error, context)))

    def copy_failure(self, error: Exception) -> Failure:
        """The `Failure` to give an array when copying it in host memory has raised `error`."""
        return Failure.from_exception(error, f"copying an array on {self.where}")

    def start(self, name: str, work: Callable[..., object], *arguments: Any) -> threading.Thread:
        """Start a thread. The caller must ensure that `work` returns once the session closes."""
        return self._threads.start(name, work, *arguments)

    def pool(self, name: str, size: int) -> Pool:
        self._pools.append(Pool(name, size, self.fail))
        return self._pools[-1]

    def soon(self, size: int, work: Callable[[], None]) -> None:
        """Run `work`, which handles `size` bytes: on this thread if they are few, else in a pool.

        So a large copy never holds up the thread that follows the proxy's instructions.
        """
        if size <= _SMALL_BYTES:
            work()
        else:
            self._copiers.submit(work)

    def reader(self, device: int) -> Pool:
        """The pool for work that waits for one accelerator, so a busy device delays no other."""
        return self._for_device("read", device, _COPIERS)

    def writer(self, device: int) -> Pool:
        """The one thread that queues copies on an accelerator, in the order that they are given."""
        return self._for_device("write", device, 1)

    def _for_device(self, name: str, device: int, size: int) -> Pool:
        key = name, device
        return self._by_device.get(key) or self._by_device.setdefault(key, self.pool(name, size))

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
