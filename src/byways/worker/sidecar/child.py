"""The worker's end of one sidecar process, from its start to its death."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from byways.base.children import Command
from byways.base.errors import Code
from byways.base.threads import Threads
from byways.transport.secret import SECRET_VARIABLE, TOKEN_VARIABLE
from byways.worker.sidecar import messages

logger = logging.getLogger(__name__)

_WITHHELD = (SECRET_VARIABLE, TOKEN_VARIABLE, "JAX_BACKEND_TARGET")
# A scheduler that ends a host signals all of its processes. The client must hear of the lost
# slice, which it can recover from, and not of a crashed sidecar.
_OUTLIVE_SECONDS = 1.0


class CallFailure(NamedTuple):
    """Why a call in the sidecar failed."""

    code: Code
    reason: str


Answer = list[memoryview] | CallFailure


def environment(ours: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in ours.items() if name not in _WITHHELD}
    return kept | {"JAX_PLATFORMS": "cpu"}


class Child:
    """One sidecar process. Only `call` and `flush` may wait, and only for the sidecar to read."""

    def __init__(
        self, python: str, where: str, host: int, devices: list[int], first: int = 0
    ) -> None:
        self._python, self._where = python, where
        self._socket, theirs = messages.pair()
        self._unsent: deque[messages.Header] = deque(
            [{"host": host, "devices": devices, "first": first}]
        )
        self._defined: set[int] = set()
        self._sending, self._lock = threading.Lock(), threading.Lock()
        self._calls: dict[int, Future[Answer]] = {}
        self._ended = False
        self._death: CallFailure | None = None
        self.spent = False
        """True once the sidecar has died and a call has failed for that reason.

        Only then is the sidecar replaced, so that its objects are never lost without an error.
        """
        self.objects: dict[int, int] = {}
        """The uid of the colocated object of each function that has turned out to be a method."""
        self._threads = Threads(self._failed)
        self._threads.start("sidecar", lambda: self._died(self._supervise(theirs)))

    def call(
        self,
        query: int,
        stream: int,
        function: int,
        code: Any,
        buffers: Sequence[Any],
        notes: messages.Header,
    ) -> "Future[Answer]":
        answer: Future[Answer] = Future()
        with self._lock:
            if self._death is not None:
                self.spent = True
                answer.set_result(self._death)
                return answer
            self._calls[query] = answer
        try:
            self.flush()
            with self._sending:
                if function not in self._defined:
                    messages.send(self._socket, {"define": function}, [code])
                    self._defined.add(function)
            header = {"call": query, "function": function, "stream": stream} | notes
            messages.send(self._socket, header, buffers)
        except ConnectionError:
            pass  # The sidecar is dead, and `_supervise` will report how it died.
        except OSError as error:
            reason = f"its arguments do not fit in shared memory: {error}"
            self._answer(query, CallFailure(Code.RESOURCE_EXHAUSTED, reason))
        return answer

    def drop(self, function: int) -> None:
        """Make the sidecar forget a function, at the next `flush` or `call`."""
        if function in self._defined:
            self._defined.remove(function)
            self._unsent.append({"drop": function})

    def hold_objects(self) -> None:
        """Make the sidecar keep each object that it has now until `release`."""
        self._unsent.append({"hold": True})

    def release(self, uids: list[int]) -> None:
        """Make the sidecar let go of objects that it holds, at the next `flush` or `call`."""
        self._unsent.append({"release": uids})

    def flush(self) -> None:
        with self._sending:
            while self._unsent:
                messages.send(self._socket, self._unsent[0])
                self._unsent.popleft()

    def end(self) -> None:
        self._ended = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _failed(self, error: Exception) -> None:
        self._died(CallFailure(Code.ABORTED, f"the worker cannot run a sidecar: {error}"))

    def _died(self, death: CallFailure) -> None:
        if not self._ended:
            logger.warning("colocated Python on %s: %s", self._where, death.reason)
        self.end()
        with self._lock:
            self._death, calls, self._calls = death, self._calls, {}
            self.spent = bool(calls)
        for answer in calls.values():
            answer.set_result(death)

    def _supervise(self, theirs: socket.socket) -> CallFailure:
        """Start the sidecar, read its answers until it ends, and return why it ended.

        The kernel signals the sidecar's guard when this thread ends, so the thread must outlive it.
        """
        boot = [self._python, "-Pu", str(Path(__file__).with_name("boot.py")), str(theirs.fileno())]
        with theirs:
            process = Command(
                boot,
                environment(os.environ),
                inherited=[theirs],
                stdout=sys.stderr,  # The worker's log.
                own_session=True,
            )
        try:
            while (fatal := self._listen()) is None:
                pass
            if not (fatal or self._ended):
                process.exits_within(_OUTLIVE_SECONDS)
        finally:
            process.end()
        if fatal:
            reason = (
                f"the sidecar cannot run in {self._python}. It needs jax and cloudpickle: install "
                f"them there, or set --sidecar-python.\n{fatal}"
            )
            return CallFailure(Code.FAILED_PRECONDITION, reason)
        status = process.status()
        signum = status - 128
        if signum in (signal.SIGTERM, signal.SIGKILL) and not self._ended:
            time.sleep(_OUTLIVE_SECONDS)
        how = f"exited with status {status}"
        if signum in list(signal.Signals):
            how = f"was killed by {signal.Signals(signum).name}"
        return CallFailure(
            Code.ABORTED,
            f"the sidecar process {how}; the worker's log may say why. Check that it has memory "
            f"enough, and that {self._python} is the client's Python version. The next call "
            "starts a new one, but its colocated objects are lost",
        )

    def _listen(self) -> str | None:
        """Receive and handle one message from the sidecar.

        Returns None while the sidecar lives. Once it has ended, returns its fatal error, or an
        empty string if it reported none.
        """
        match messages.receive(self._socket):
            case {"answer": query, "error": error, "lost": lost, "objects": objects}, buffers:
                self.objects.update(objects)
                code = Code.DATA_LOSS if lost else Code.UNKNOWN
                self._answer(query, buffers if error is None else CallFailure(code, error))
                return None
            case {"fatal": reason}, _:
                return str(reason)
        return ""

    def _answer(self, query: int, outcome: Answer) -> None:
        with self._lock:
            answer = self._calls.pop(query, None)
        if answer is not None:
            answer.set_result(outcome)
