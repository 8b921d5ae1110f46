"""Records traces with XLA's profiler, of which a process has only one."""

from jaxlib import _profiler


class Recording:
    """A session of XLA's profiler, which records from its construction until `stop`."""

    def __init__(self, host_level: int) -> None:
        options = _profiler.ProfileOptions()
        options.host_tracer_level = host_level
        options.python_tracer_level = 0  # The only Python here is Byways' own.
        options.enable_hlo_proto = True
        options.raise_error_on_start_failure = True
        self._session = _profiler.ProfilerSession(options)

    def stop(self) -> bytes:
        """Stop recording, and return an encoded XSpace, which is what XProf reads."""
        return bytes(self._session.stop())
