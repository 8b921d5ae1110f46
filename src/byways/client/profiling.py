"""Traces the workers along with the client, through the built-in program `profileRequest`."""

import time
from typing import Any

from byways.base.paths import absolute
from byways.client.builtin import load_builtin

_DEFAULT_HOST_LEVEL = 2


def is_local(location: object) -> bool:
    return bool(location) and "://" not in str(location)


class WorkerTrace:
    """A profiler trace of the workers. One call of `toggle` starts it, and the next ends it."""

    def __init__(self, backend: Any, location: Any, options: Any) -> None:
        self.session: str = options.session_id or time.strftime("%Y_%m_%d_%H_%M_%S")
        folder = absolute(location)
        xprof: dict[str, Any] = {"traceDirectory": folder, "traceSessionName": self.session}
        if options.host_tracer_level != _DEFAULT_HOST_LEVEL:
            xprof["hostTraceLevel"] = options.host_tracer_level
        request: dict[str, Any] = {
            "traceLocation": folder,
            "maxNumHosts": len({(d.slice_index, d.virtual_task_index) for d in backend.devices()}),
            "xprofTraceOptions": xprof,
        }
        if options.duration_ms:
            request["maxDurationSecs"] = options.duration_ms / 1000
        self._executable = load_builtin(backend, {"profileRequest": request})

    def toggle(self) -> None:
        results = self._executable.execute_sharded([], with_tokens=True)
        results.consume_token().block_until_ready()
