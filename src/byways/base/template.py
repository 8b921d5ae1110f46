"""The template process, which imports modules once and then forks for `forking.py`.

The template starts no thread, since its forks would lack that thread.
"""

import contextlib
import ctypes
import fcntl
import gc
import json
import logging
import os
import runpy
import select
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from byways.base import process
from byways.base.children import module_command
from byways.base.forking import EXIT_CODE, PID, REPORT

logger = logging.getLogger(__name__)

_MAX_REQUEST = 1 << 18
_SIGNALS = (signal.SIGCHLD, process.END_SIGNAL)
_ARGUMENTS_IN_STAT = slice(45, 47)
"""The fields of /proc/self/stat, counted after the name, that give the command line's address."""


def serve(load: Callable[[], Callable[[], None]]) -> None:
    """Run the template. `load` imports, and returns a setup function for each fork to call."""
    process.become_role("template", "warning")
    environment = dict(os.environ)
    adapt = _load(load)
    if request := _fork_until_ended():
        module, arguments, variables = json.loads(request)
        command = module_command(module, *arguments)
        if adapt is None:
            os.execve(sys.executable, command, environment | variables)
        process.take_on(command, environment | variables)
        _show(command)
        adapt()
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__")


def _load(load: Callable[[], Callable[[], None]]) -> Callable[[], None] | None:
    """Do the template's imports by calling `load`, and return the setup function that it gives.

    Returns None if the imports failed or started a thread. Each fork must then `exec` a new
    interpreter.
    """
    gc.disable()  # Imports make little garbage, and collections take a fifth of their time.
    try:
        adapt = load()
    except Exception as error:
        logger.warning("processes will start slowly, since an import failed: %r", error)
        return None
    finally:
        gc.freeze()  # Otherwise each fork's collections would copy the memory that forks share.
        gc.enable()
    if len(os.listdir("/proc/self/task")) > 1:
        logger.warning("processes will start slowly, since a library has started a thread")
        return None
    return adapt


def _fork_until_ended() -> bytes | None:
    """Fork once for each request on standard input, until the template is told to end.

    Like `os.fork`, this returns in both processes: the encoded request in a fork, and None in the
    template.
    """
    lines: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as stack:
        requests = stack.enter_context(socket.socket(fileno=os.dup(0)))
        signals, sink = map(stack.enter_context, socket.socketpair())
        sink.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sink.fileno()))
        for signum in _SIGNALS:
            stack.callback(signal.signal, signum, signal.signal(signum, lambda *_: None))
        while True:
            if signals in select.select([signals, requests], [], [])[0]:
                if process.END_SIGNAL in signals.recv(1024):
                    break
                _reap(lines, os.WNOHANG)
                continue
            request, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST, 3)
            if not request:
                break
            line, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
            try:
                pid = os.fork()
            except OSError as error:
                logger.warning("cannot start a process: %s", error)
                line.close()
            else:
                if not pid:
                    for other in lines.values():
                        other.close()
                    _leave_template(line, *streams)
                    return request
                lines[pid] = line
            for descriptor in streams:
                os.close(descriptor)
    for pid in lines:
        os.kill(pid, signal.SIGKILL)
    _reap(lines, 0)
    return None


def _reap(lines: dict[int, socket.socket], flags: int) -> None:
    while lines and (reaped := os.waitpid(-1, flags))[0]:
        if line := lines.pop(reaped[0], None):
            with line, contextlib.suppress(OSError):
                line.send(REPORT.pack(EXIT_CODE, os.waitstatus_to_exitcode(reaped[1])))


def _leave_template(line: socket.socket, stdin: int, stderr: int) -> None:
    os.setsid()
    for source, target in ((stdin, 0), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    # The owner never writes, so this socket only becomes readable when the owner's end closes.
    fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(line, select.POLLIN)
    if poller.poll(0):
        os.kill(os.getpid(), signal.SIGKILL)
    line.send(REPORT.pack(PID, os.getpid()))
    os.set_inheritable(line.detach(), True)  # The socket must survive an `exec`.


def _show(command: list[str]) -> None:
    """Have `ps` show `command` for this process, unless a sandbox hides the command's address."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[_ARGUMENTS_IN_STAT] or (0, 0))
    if start < end:
        text = b"\0".join(map(os.fsencode, command))[: end - start - 1]
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)
