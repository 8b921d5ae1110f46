"""The main loop of the sidecar, the process that runs a client's colocated Python on a host.

It keeps the functions, and runs the calls of each of JAX's execution streams on its own thread.
"""

import gc
import os
import platform
import select
import socket
import sys
import threading
import traceback
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from byways.platforms.sidecar import bundle, colocated, objects
from byways.platforms.sidecar.importer import Importer, StaleModuleError
from byways.worker.sidecar import messages

_IDLE_THREADS = 32
_TIDY_SECONDS = 1.0
_OUR_FILES = (__file__, colocated.__file__, objects.__file__)


class _UnreadableError(Exception):
    pass


class _Function:
    """A user's function, which is unpickled at its first call.

    The unpickled function is kept, since it holds the colocated objects that it uses.
    """

    _unpickling = threading.Lock()  # Imports on several threads at once can deadlock.

    def __init__(self, code: bytes) -> None:
        self._code = code
        self._loaded: colocated.Function | None = None

    def load(self, importer: Importer) -> colocated.Function:
        if self._loaded is None:
            with self._unpickling:
                try:
                    if self._loaded is None:
                        modules, pickled = bundle.unpack(self._code)
                        if modules is not None:
                            importer.add(modules)
                        self._loaded = colocated.Function(pickled)
                except StaleModuleError:
                    raise
                except Exception as error:
                    raise _UnreadableError(
                        f"{sys.executable} (Python {platform.python_version()}, jax "
                        f"{colocated.JAX_VERSION}) cannot unpickle it. The sidecar needs the "
                        "client's Python and jax versions, cloudpickle, and the packages that the "
                        "function uses: install them there, or set --sidecar-python.\n"
                        + _traceback(error)
                        + importer.advice(error)
                    ) from None
        importer.check()
        return self._loaded


class Guest:
    """The main loop inside a sidecar process, which follows the worker's messages on `sock`."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._functions: dict[int, _Function] = {}
        self._idle: OrderedDict[int, ThreadPoolExecutor] = OrderedDict()
        """The thread of each JAX execution stream that has no call running, by stream id.

        A stream's next call reuses the thread, so that the user's thread-locals survive.
        """
        self._lock = threading.Lock()
        self._untidy = False
        self._importer, self._objects = Importer(), objects.Objects()

    def serve(self) -> None:
        """Follow the worker's messages until it closes the socket."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while True:
            if poller.poll(_TIDY_SECONDS * 1000):
                if not self._follow(messages.receive(self._socket)):
                    return
            elif self._untidy:
                # Arrays form cycles, and an idle process would keep their shared memory for ever.
                self._untidy = False
                colocated.collect()

    def _follow(self, message: tuple[messages.Header, list[memoryview]] | None) -> bool:
        match message:
            case {"host": host, "devices": devices, "first": first}, _:
                colocated.become_host(host, devices, first)
                self._objects.install()
                sys.meta_path.insert(0, self._importer)
                gc.freeze()  # Keeps the collections after a drop short.
            case {"define": number}, [code]:
                self._functions[number] = _Function(bytes(code))
            case {"drop": number}, _:
                del self._functions[number]
                colocated.collect()  # Here, so that objects are finalized before any later call.
            case {"hold": True}, _:
                self._objects.hold_all()
            case {"release": uids}, _:
                self._objects.release(uids)
                colocated.collect()
            case {"function": number, "stream": stream} as header, buffers:
                with self._lock:
                    thread = self._idle.pop(stream, None) or ThreadPoolExecutor(1, "colocated")
                thread.submit(
                    self._call, header, thread, [self._functions[number], buffers]
                ).add_done_callback(_exit_if_unanswered)
        return message is not None

    def _call(self, header: messages.Header, thread: ThreadPoolExecutor, job: list[Any]) -> None:
        """Run a call and answer it. `job` is emptied, so that the arguments are freed first."""
        error, results, lost = None, [], False
        try:
            with self._objects.calling(header["function"], dict(header["lost"])):
                if "rebuild" in header:
                    self._objects.hold(header["rebuild"])
                if "save" in header:
                    results = [self._objects.save(header["save"])]
                elif "load" in header:
                    self._objects.load(header["load"], bytes(job[1][0]))
                else:
                    results = job[0].load(self._importer).call(job[1])
        except objects.LostError as problem:
            error, lost = str(problem), True
        except (
            _UnreadableError,
            StaleModuleError,
            colocated.ResultError,
            objects.UnsavableError,
        ) as problem:
            error = str(problem)
        except BaseException as problem:  # Even SystemExit ends only this call.
            error = "it raised an exception.\n" + _traceback(problem)
            error += self._importer.advice(problem)
        job.clear()
        with self._lock:
            self._idle[header["stream"]] = thread
            if len(self._idle) > _IDLE_THREADS:
                self._idle.popitem(last=False)[1].shutdown(wait=False)
        found = self._objects.found_by(header["function"])
        answer = {"answer": header["call"], "error": error, "lost": lost, "objects": found}
        try:
            messages.send(self._socket, answer, results)
        except (OSError, MemoryError) as problem:
            error = f"its results do not fit in shared memory: {problem}"
            messages.send(self._socket, answer | {"error": error})
        self._untidy = True


def _exit_if_unanswered(call: Future[None]) -> None:
    """Exit if a call could not be answered, so that the worker fails it and does not hang."""
    if error := call.exception():
        traceback.print_exception(error)
        os._exit(1)


def _traceback(error: BaseException) -> str:
    """Format an error's traceback, from the user's first frame on."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename in _OUR_FILES:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
