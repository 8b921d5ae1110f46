"""Host callbacks: a running program waits here while its client runs the Python function.

Calls travel on the proxy's bulk link, so large arguments delay no instruction or heartbeat.
"""

import itertools
import queue
import threading

from byways.base.errors import Code, Failure, FailureError, refusal
from byways.protocol import values
from byways.protocol.plugin import DEVICE_TAG_SHAPE, Call, Return
from byways.protocol.values import HostArray
from byways.transport.blocking import Link

_Answers = queue.SimpleQueue[tuple[Return, bytes] | Failure]


class PendingCallbacks:
    """The host callbacks that wait for their client's answer, for one lease."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._link: Link | None = None
        self._numbers = itertools.count(1)
        self._waiting: dict[int, dict[int, _Answers]] = {}
        """The queue for each waiting call's answer, by open session and then by call number."""

    def connect(self, link: Link) -> None:
        with self._changed:
            self._link = link
            self._changed.notify_all()

    def open_session(self, session: int) -> None:
        with self._changed:
            self._waiting[session] = {}

    def close_session(self, session: int, error: Failure) -> None:
        with self._changed:
            for answers in self._waiting.pop(session, {}).values():
                answers.put(error)
            self._changed.notify_all()

    def hear(self, answer: Return, payload: bytes) -> None:
        with self._changed:
            for calls in self._waiting.values():
                if answer.call in calls:
                    calls[answer.call].put((answer, payload))

    def call(
        self, session: int, program: int, run: list[int], index: int, *arguments: HostArray | None
    ) -> tuple[HostArray | None, ...]:
        """Have the client run a callback. XLA's thread waits until the client answers or leaves.

        `run` is a one-item list with the proxy's id for the run that makes the call.
        """
        device, last = None, arguments[-1] if arguments else None
        if last is not None and last.shape == DEVICE_TAG_SHAPE and last.dtype == "uint32":
            device, arguments = int(last.item()), arguments[:-1]
        described, payload = values.pack(arguments, "arguments")
        number, answers = next(self._numbers), _Answers()
        with self._changed:
            # The first instructions may overtake the opening of the bulk link.
            self._changed.wait_for(lambda: self._link or session not in self._waiting)
            link, calls = self._link, self._waiting.get(session)
            if link is None or calls is None:
                raise refusal("the client has left", Code.CANCELLED)
            calls[number] = answers
        try:
            link.send(
                Call(session, number, program, index, described, run[0], device), payload=payload
            )
            del payload
            outcome = answers.get()
        finally:
            with self._changed:
                del calls[number]
        if isinstance(outcome, Failure):
            raise FailureError(outcome)
        answer, data = outcome
        if answer.error is not None:
            raise FailureError(answer.error)
        return tuple(values.unpack(answer.results, data))
