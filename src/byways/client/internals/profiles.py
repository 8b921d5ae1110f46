"""Patches JAX's profiler to trace the workers whenever it traces the client."""

import logging
import sys
from typing import Any

import jax

from byways.base.errors import Code
from byways.base.paths import absolute
from byways.client import profiling
from byways.client.internals.backends import channels, private

logger = logging.getLogger(__name__)


def _default_byways() -> Any:
    backend = private("xla_bridge").get_backend()
    return backend if backend in channels else None


def patch_profiler() -> None:
    """Patch the session that JAX's profiler starts.

    Patching `jax.profiler.trace` would be too late, since that call may be what loads the plugin.
    """
    profiler = private("profiler")._profiler
    stock_session, stock_export = profiler.ProfilerSession, getattr(profiler, "export_to_xprof", 0)
    _ = stock_session.stop, stock_session.stop_and_get_profile_data, stock_session.stop_and_export
    last_session = ""

    def session(*args: Any) -> Any:
        nonlocal last_session
        last_session, caller = "", sys._getframe(1)
        if caller.f_globals.get("__name__") != "jax._src.profiler" or _pathwaysutils_traces():
            return stock_session(*args)
        names, backend = caller.f_locals, _default_byways()
        location = names.get("log_dir") or getattr(names.get("self"), "log_dir", None)
        if backend is None or not location:
            return stock_session(*args)
        (options,) = args
        try:
            workers = profiling.WorkerTrace(backend, location, options)
            workers.toggle()
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith(Code.UNIMPLEMENTED.name):
                raise
            logger.warning("byways: tracing only the client, because of: %s", error)
            return stock_session(options)
        chosen, options.session_id = options.session_id, workers.session
        try:
            tracer = stock_session(options)
        except BaseException:
            workers.toggle()
            raise
        finally:
            options.session_id = chosen
        last_session = workers.session
        return _Tracer(tracer, workers)

    def export(data: Any, log_dir: str, session_id: str = "") -> Any:
        nonlocal last_session
        session_id, last_session = session_id or last_session, ""
        return stock_export(data, log_dir, session_id=session_id)  # type: ignore[operator]

    profiler.ProfilerSession = session
    if stock_export:
        profiler.export_to_xprof = export
    _patch_pathwaysutils()


class _Tracer:
    """Wraps jaxlib's profiler session, and ends the workers' trace when that session stops."""

    def __init__(self, tracer: Any, workers: profiling.WorkerTrace) -> None:
        self._tracer, self._workers = tracer, workers

    def __getattr__(self, name: str) -> Any:
        if name.startswith("stop") and (workers := self.__dict__.pop("_workers", None)):
            try:
                workers.toggle()
            except jax.errors.JaxRuntimeError as error:
                # An exception here would leave JAX unable to start another trace.
                logger.warning("byways: some workers' traces are missing: %s", error)
        return getattr(self._tracer, name)


def _pathwaysutils_traces() -> bool:
    state = getattr(sys.modules.get("pathwaysutils.profiling"), "_profile_state", None)
    return getattr(state, "executable", None) is not None


def _patch_pathwaysutils() -> None:
    """Let pathwaysutils write profiles to a local folder. Its own functions insist on a bucket."""
    module: Any = sys.modules.get("pathwaysutils.profiling")
    stock_check = getattr(module, "_validate_path", None)
    stock_request = getattr(module, "_create_profile_request", None)
    if stock_check is None or stock_request is None:
        return

    def check(path: str) -> None:
        if not (profiling.is_local(path) and _default_byways()):
            stock_check(path)

    def request(log_dir: Any, *args: Any, **kwargs: Any) -> Any:
        return stock_request(absolute(log_dir), *args, **kwargs)

    module._validate_path, module._create_profile_request = check, request
