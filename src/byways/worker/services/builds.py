"""Getting a program's executable from whichever worker compiled it first, through the proxy."""

import itertools
import logging
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from byways.protocol.builds import BuildAnswer, SeekBuild, ShareBuild
from byways.transport.blocking import Link

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Builds:
    """Shares compiled programs with other workers through the proxy, for one lease.

    Waits have no timeout: a thread that the proxy never answers ends only with the process.
    """

    def __init__(self) -> None:
        self._link: Future[Link] = Future()
        """The proxy's connection for large data, which may open after instructions have come."""
        self._tickets = itertools.count(1)
        self._waiting: dict[int, queue.SimpleQueue[bytes]] = {}

    def connect(self, link: Link) -> None:
        self._link.set_result(link)

    def hear(self, answer: BuildAnswer, executable: bytes) -> None:
        self._waiting.pop(answer.ticket).put(executable)

    def obtain(
        self,
        drain: Callable[[], None],
        key: str,
        name: str,
        load: Callable[[bytes], T],
        make: Callable[[], tuple[T, bytes]],
    ) -> T:
        """Return a program's executable: `load` another worker's, or else `make` it and share it.

        `drain` waits for the runs in flight, and is called before this worker offers to compile.
        Autotuning would wait for those runs, and they may need a host that waits for this very
        executable.
        """
        found = self._ask(SeekBuild(next(self._tickets), key, volunteer=False))
        if not found:
            drain()
            found = self._ask(SeekBuild(next(self._tickets), key, volunteer=True))
        if found:
            try:
                return load(found)
            except Exception as error:
                logger.warning("compiling %s again, since its build does not load: %s", name, error)
        executable = b""
        try:
            made, executable = make()
        finally:
            self._ask(ShareBuild(next(self._tickets), key, name), executable)
        return made

    def _ask(self, request: SeekBuild | ShareBuild, payload: bytes = b"") -> bytes:
        answers = self._waiting[request.ticket] = queue.SimpleQueue()
        self._link.result().send(request, payload=payload)
        return answers.get()
