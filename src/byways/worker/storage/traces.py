"""Recording this host's XProf trace, and writing it where the client said."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from byways.errors import Code, refusal
from byways.link import storage
from byways.link.instructions import Done
from byways.worker.formation import Host
from byways.worker.storage.stores import failure_of, open_store, probe

_PROBE_SECONDS = 20.0
_WRITE_SECONDS = 600.0
_thread = ThreadPoolExecutor(1, "trace")
"""Every client's starts and stops happen here, in order."""
_profiler = threading.Lock()


class _Trace:
    def __init__(self, order: storage.StartTrace) -> None:
        from byways.worker.platforms.tracing import Recording

        self.order, self._data = order, b""
        probe(open_store(order.folder, _PROBE_SECONDS))
        if not _profiler.acquire(blocking=False):
            raise refusal(
                "a trace is being taken already, and a host records one at a time. Stop that first",
                Code.ALREADY_EXISTS,
            )
        try:
            self._recording: Recording | None = Recording(order.host_level)
        except BaseException:
            _profiler.release()
            raise
        self._timer = threading.Timer(order.seconds or 0, _thread.submit, [self.stop])
        self._timer.daemon = True
        if order.seconds:
            self._timer.start()

    def stop(self) -> bytes:
        self._timer.cancel()
        recording, self._recording = self._recording, None
        if recording is not None:
            try:
                self._data = recording.stop()
            finally:
                del recording
                _profiler.release()
        return self._data


class Traces:
    """Handlers run on the dispatch thread, and never wait."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._traces: dict[int, _Trace] = {}
        self.handlers: dict[type, Callable[[Any], Any]] = {
            storage.StartTrace: lambda order: _thread.submit(self._answer, self._start, order),
            storage.StopTrace: lambda order: _thread.submit(self._answer, self._stop, order),
        }

    def close(self) -> None:
        _thread.submit(self._discard)

    def _answer(
        self, work: Callable[[Any], None], order: storage.StartTrace | storage.StopTrace
    ) -> None:
        failure = None
        try:
            work(order)
        except Exception as error:
            failure = failure_of(error, f"{self._host.name} could not record or store its trace")
        if order.token:
            self._host.report(Done(order.token, failure))

    def _start(self, order: storage.StartTrace) -> None:
        self._traces[order.trace] = _Trace(order)

    def _stop(self, order: storage.StopTrace) -> None:
        if trace := self._traces.pop(order.trace, None):
            data = trace.stop()
            if order.token:
                store = open_store(trace.order.folder, _WRITE_SECONDS)
                store.write(f"{trace.order.name}.xplane.pb", data)

    def _discard(self) -> None:
        while self._traces:
            self._traces.popitem()[1].stop()
