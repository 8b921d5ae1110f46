"""Recording this host's XProf trace, and writing it where the client said."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from byways.base.errors import Code, refusal
from byways.base.stores import failure_of, open_store, probe
from byways.protocol import storage
from byways.protocol.reports import Done
from byways.worker.host import Host
from byways.worker.thread_pools import ThreadPools

_PROBE_SECONDS = 20.0
_WRITE_SECONDS = 600.0
_HANDOVER_SECONDS = 1.0
"""How long a new trace waits for the trace of a client that has just left to stop."""
_profiler = threading.Lock()


class _Trace:
    def __init__(self, instruction: storage.StartTrace) -> None:
        from byways.platforms.xla.tracing import Recording

        self.instruction, self._data = instruction, b""
        probe(open_store(instruction.folder, _PROBE_SECONDS))
        if not _profiler.acquire(timeout=_HANDOVER_SECONDS):
            raise refusal(
                "a trace is being taken already, and a host records one at a time. Stop that first",
                Code.ALREADY_EXISTS,
            )
        try:
            self._recording: Recording | None = Recording(instruction.host_level)
        except BaseException:
            _profiler.release()
            raise
        self.stopped = threading.Event()

    def stop(self) -> bytes:
        self.stopped.set()
        recording, self._recording = self._recording, None
        if recording is not None:
            try:
                self._data = recording.stop()
            finally:
                del recording
                _profiler.release()
        return self._data


class Traces:
    """One session's profiler traces. Handlers run on the dispatch thread, and never wait."""

    def __init__(self, host: Host, thread_pools: ThreadPools) -> None:
        self._host, self._thread_pools = host, thread_pools
        self._pool = thread_pools.pool("trace", 1)
        """The one thread that starts and stops traces, in order."""
        self._traces: dict[int, _Trace] = {}
        self._used = False
        self.handlers: dict[type, Callable[[Any], Any]] = {
            storage.StartTrace: functools.partial(self._submit, self._start),
            storage.StopTrace: functools.partial(self._submit, self._stop),
        }

    def close(self) -> None:
        if self._used:
            self._pool.submit(self._discard)

    def _submit(self, work: Callable[[Any], None], instruction: Any) -> None:
        self._used = True
        self._pool.submit(self._answer, work, instruction)

    def _answer(
        self, work: Callable[[Any], None], instruction: storage.StartTrace | storage.StopTrace
    ) -> None:
        failure = None
        try:
            work(instruction)
        except Exception as error:
            failure = failure_of(error, f"{self._host.name} could not record or store its trace")
        if instruction.query:
            self._host.report(Done(instruction.query, failure))

    def _start(self, instruction: storage.StartTrace) -> None:
        trace = self._traces[instruction.trace] = _Trace(instruction)
        if instruction.seconds:
            self._thread_pools.start("trace-limit", self._limit, trace)

    def _limit(self, trace: _Trace) -> None:
        if not trace.stopped.wait(trace.instruction.seconds):
            self._pool.submit(trace.stop)

    def _stop(self, instruction: storage.StopTrace) -> None:
        if trace := self._traces.pop(instruction.trace, None):
            data = trace.stop()
            if instruction.query:
                store = open_store(trace.instruction.folder, _WRITE_SECONDS)
                store.write(f"{trace.instruction.name}.xplane.pb", data)

    def _discard(self) -> None:
        while self._traces:
            self._traces.popitem()[1].stop()
