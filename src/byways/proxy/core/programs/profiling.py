"""The built-in profiling program. Its first run starts a trace, and its second run stops it."""

from datetime import datetime

from byways.base.errors import refusal
from byways.base.locations import read_location
from byways.ifrt import builtin_programs as requests
from byways.ifrt import dtypes, wire
from byways.ifrt.sharding import Sharding
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Constant, DropTrace, ToggleTrace, Trace, Waiter
from byways.proxy.core.ops.table import Table
from byways.proxy.core.programs.builtin import Builtin, output_of

_MAX_NAME = 200


class Profiling(Builtin):
    """One profiler trace, as a built-in program that starts or stops the trace when it is run."""

    name = "profile"

    def __init__(
        self, table: Table, log: Log, number: int, request: requests.Profile, now: datetime
    ) -> None:
        super().__init__(table, log, (0,))
        options = request.xprof_trace_options or requests.TraceOptions()
        name = options.trace_session_name or now.strftime("%Y_%m_%d_%H_%M_%S")
        if len(name) > _MAX_NAME or name in (".", "..") or {"/", "\0"} & set(name):
            raise refusal(f"{name!r} cannot name a profiling session: it must be a folder's name")
        self._trace = Trace(
            number,
            f"{read_location(request.trace_location)}/plugins/profile/{name}",
            request.max_num_hosts or None,
            options.host_trace_level,
            request.max_duration_secs or None,
        )
        self._result = table.describe(dtypes.STRING, (1,), Sharding((0,)))
        if request.xprof_trace_options is not None:
            self.outputs = [output_of(self._result, b"")]

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        self._arguments(arguments, [])
        self._log.append(ToggleTrace(waiter, self._trace))
        text = self._trace.folder.encode()
        for handle in results:
            # If device 0 is lost, only this result fails, and not the trace.
            with self._table.making(handle):
                self._table.admit(handle, self._result)
                data = wire.opening(1, len(text)) + text
                self._log.append(Constant(None, handle, self._result, data))

    def unload(self) -> None:
        self._log.append(DropTrace(None, self._trace.number))
