"""Has the client run the host callbacks of skipped calls, with the arguments that were recorded.

So a resumed program prints, and appends to its lists, as an unbroken one would. The callbacks run
one at a time. Whatever depends on a skipped call waits for that call's callbacks, and nothing else
does, since a callback may itself use the cluster.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable

from byways.base.errors import Failure
from byways.protocol.messages import Buffer
from byways.protocol.plugin import Call, Return
from byways.protocol.resume import Callback
from byways.proxy.core.services.callbacks import Callbacks

MAX_QUEUED_BYTES = 64 << 20
_BYTES_FOR_A_CALLBACK = 1 << 10
Then = Callable[[Failure | None], None]


class SkippedCallbacks:
    """The numbered queue of host callbacks that one client still has to run for skipped calls."""

    def __init__(self, callbacks: Callbacks, wake: Callable[[], None]) -> None:
        self._callbacks, self._wake = callbacks, wake
        self._numbers = itertools.count(1)
        self._queue: deque[tuple[int, Call, bytes]] = deque()
        """The callbacks that have not returned, as (serial number, message, argument bytes). The
        client is running the first, and the others wait."""
        self._queued_bytes = 0
        self._waiters: list[tuple[int, Then]] = []
        self._awaited: dict[int, int] = {}
        """Maps the handle of a skipped op's result to the serial number of the last callback that
        must return before the client may read it."""
        self.failed: tuple[set[int], Failure] | None = None
        """After a callback has failed: the handles of the arrays that depend on it, and the error.
        `Resumer` fails those arrays, and clears this."""

    @property
    def is_behind(self) -> bool:
        return self._queued_bytes > MAX_QUEUED_BYTES

    @property
    def is_under_way(self) -> bool:
        """Whether the client is running any callback, of a skipped call or of an issued one."""
        return bool(self._callbacks.pending)

    def awaited_by(self, handles: Iterable[int]) -> int:
        """The number of the last unfinished callback that these arrays depend on, or 0 if none."""
        if not self._queue:
            return 0
        last = max((self._awaited.get(handle, 0) for handle in handles), default=0)
        return last if last >= self._queue[0][0] else 0

    def last(self) -> int:
        return self._queue[-1][0] if self._queue else 0

    def mark(self, handles: Iterable[int], number: int) -> None:
        if number:
            self._awaited.update(dict.fromkeys(handles, number))

    def forget(self, handles: Iterable[int]) -> None:
        for handle in handles if self._awaited else ():
            self._awaited.pop(handle, None)

    def add(self, program: int, recorded: list[Callback]) -> int:
        """Queue the recorded callbacks of one skipped run, and return the last one's number.

        The caller must then call `start`.
        """
        for each in recorded:
            message = Call(0, 0, program, each.index, each.arguments)
            self._queue.append((next(self._numbers), message, each.payload))
            self._queued_bytes += _BYTES_FOR_A_CALLBACK + len(each.payload)
        return self.last()

    def start(self, added: int) -> None:
        """Start the first queued callback, unless one is running already.

        `added` is how many callbacks `add` has just queued. A longer queue is running already.
        """
        if added and len(self._queue) == added:
            self._run_first()

    def after(self, number: int, then: Then) -> None:
        """Call `then` once callback `number` has returned, or at once if `number` is 0."""
        self._waiters.append((number, then)) if number else then(None)

    def _run_first(self) -> None:
        _, message, payload = self._queue[0]
        self._callbacks.ask(message, payload, self._returned)

    def _returned(self, answer: Return, _: Buffer) -> None:
        number, _message, payload = self._queue.popleft()
        self._queued_bytes -= _BYTES_FOR_A_CALLBACK + len(payload)
        if answer.error is not None:
            doomed = {handle for handle, awaited in self._awaited.items() if awaited >= number}
            self.failed = doomed.union(self.failed[0] if self.failed else ()), answer.error
            self._queue.clear()
            self._queued_bytes = 0
        waiters, self._waiters = self._waiters, []
        for awaited, then in waiters:
            if awaited <= number or answer.error:
                then(answer.error)
            else:
                self._waiters.append((awaited, then))
        if self._queue:
            self._run_first()
        self._wake()
