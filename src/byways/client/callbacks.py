"""Runs host callbacks in the client, for the workers whose programs wait for them.

Nothing here orders the callbacks: a program goes on only when its callback has returned, and JAX's
tokens order the programs. Callbacks from different devices may wait for one another, so a new
thread starts whenever none is idle.
"""

import contextlib
import functools
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from byways.base.errors import Code, Failure, FailureError, refusal
from byways.base.threads import Threads
from byways.protocol import values
from byways.protocol.plugin import Call, Return
from byways.transport.blocking import Link

Callback = Callable[..., Sequence[Any]]


class Callbacks:
    """Keeps each program's host callbacks, and runs them on threads when the proxy asks."""

    def __init__(self, link: Link, threads: Threads) -> None:
        self._link, self._start_thread = link, threads.start
        self._programs: dict[int, Sequence[Callback]] = {}
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._idle = 0

    def register(self, program: int, callbacks: Sequence[Callback]) -> None:
        self._programs[program] = callbacks
        with self._lock:
            if not self._threads:  # Python may refuse a new thread once the program is exiting.
                self._add_thread()

    def forget(self, program: int) -> None:
        self._programs.pop(program, None)

    def start(self, call: Call, payload: bytes) -> None:
        with self._lock:
            if self._idle <= 0:
                with contextlib.suppress(RuntimeError):
                    self._add_thread()
            self._idle -= 1
        callbacks = self._programs.get(call.program, ())
        self._jobs.put(functools.partial(self._answer, callbacks, call, payload))

    def close(self) -> None:
        self._programs.clear()
        with self._lock:
            for _ in range(self._threads):
                self._jobs.put(None)

    def _add_thread(self) -> None:
        # Not a ThreadPoolExecutor, which stops before JAX's exit handler waits for callbacks.
        self._start_thread("byways-callback", self._serve)
        self._threads += 1
        self._idle += 1

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job

    def _answer(self, callbacks: Sequence[Callback], call: Call, payload: bytes) -> None:
        try:
            if call.index >= len(callbacks):
                raise refusal(
                    "this process does not have the program's host callbacks. Compile a program "
                    "with callbacks in the process that runs it"
                )
            results = callbacks[call.index](*values.unpack(call.arguments, payload))
            arrays = [None if result is None else np.asarray(result) for result in results]
            described, data = values.pack(arrays, "results")
            answer = Return(call.call, described)
        except BaseException as error:  # Even SystemExit: a program waits for this answer.
            answer, data = Return(call.call, [], _failure(error)), bytearray()
        with self._lock:
            # Count this thread as idle before it answers, since the next call may arrive at once.
            self._idle += 1
        with contextlib.suppress(OSError):  # The proxy is gone, and the program with it.
            self._link.send(answer, payload=data)


def _failure(error: BaseException) -> Failure:
    if isinstance(error, FailureError):
        return error.failure
    text = "".join(traceback.format_exception(error)).encode(errors="replace").decode()
    return Failure.of(Code.UNKNOWN, f"a host callback raised an exception:\n{text.rstrip()}")
