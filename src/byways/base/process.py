"""What every Byways process does for itself: logs, limits, and ending with its parent."""

import contextlib
import ctypes
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator, Mapping

PARENT_VARIABLE = "BYWAYS_PARENT_PID"
GRACE_VARIABLE = "BYWAYS_TERMINATION_GRACE"
"""The environment variable with the seconds that a command gets to exit after SIGTERM. When it is
set, the guard process (`guard.py`) kills the command after that time."""
LOG_LEVELS = ("debug", "info", "warning", "error")
FORWARDED = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
END_SIGNAL = getattr(signal, "SIGRTMIN", signal.SIGTERM)  # Clients need not be on Linux.
"""The signal that ends a guard (`guard.py`) or a template, with every process that it started."""
_PR_SET_PDEATHSIG = 1
_PR_SET_TIMERSLACK, _PR_GET_TIMERSLACK = 29, 30
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TIMER_SLACK_NS = 1_000_000
_FIRST_ENVIRONMENT = dict(os.environ)
_first_files: dict[int, tuple[int, int]] = {}


def configure_logging(role: str, level: str) -> None:
    import logging  # Imported late: a guard has no log, and commands wait for its imports.

    from byways.base import logs

    logger = logging.getLogger("byways")
    logger.handlers = [logs.handler_for(role)]
    logger.propagate = False
    logger.setLevel(level.upper())


def become_role(role: str, log_level: str) -> None:
    from byways.base import logs

    end_with_parent()
    _first_files.clear()
    _first_files.update(_open_files())
    configure_logging(role, log_level)
    logs.capture_other_logs(role)
    # Gloo opens a socket for each pair of devices, and the proxy two for each host.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _open_files() -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield (descriptor, (device, inode)) for each open file descriptor above 2.

    The device and inode show whether a descriptor's number has been reused for another file.
    """
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # The descriptor has been closed since the listing.
            if descriptor > 2:
                status = os.fstat(descriptor)
                yield descriptor, (status.st_dev, status.st_ino)


def end_with_parent(signum: int = signal.SIGKILL) -> None:
    """Have the kernel send `signum` when the parent in `BYWAYS_PARENT_PID` dies, however it dies.

    The kernel watches the parent's spawning thread, which must therefore outlive this process.
    """
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent is not None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signum), 0, 0, 0)
        if os.getppid() != int(parent):
            os.kill(os.getpid(), signum)


def shell_status(code: int) -> int:
    """Convert a `subprocess` return code, which is negative for a signal, to a shell's status."""
    return code if code >= 0 else 128 - code


def take_on(command: list[str], environment: Mapping[str, str]) -> None:
    """Make a fork behave as if it had been started with `command` and `environment`."""
    sys.orig_argv = command
    for variables in (os.environ, _FIRST_ENVIRONMENT):
        variables.clear()
        variables.update(environment)


def start_again(flag: str, inherited: Mapping[str, int] = {}) -> None:
    """Restart this process with `exec`, adding `flag` to its command, whatever its threads do.

    `inherited` maps a variable's name to a descriptor. The new process keeps the descriptor, and
    finds its number in the variable.
    """
    command = [word for word in sys.orig_argv if word != flag]
    stale = re.compile("BYWAYS_.*_FD").fullmatch
    environment = {name: value for name, value in _FIRST_ENVIRONMENT.items() if not stale(name)}
    # Gloo opens its sockets without close-on-exec. Descriptors from the launcher have to stay.
    for descriptor, file in _open_files():
        if _first_files.get(descriptor) != file:
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)
    for variable, descriptor in inherited.items():
        os.set_inheritable(descriptor, True)
        environment[variable] = str(descriptor)
    os.execve(sys.executable, [*command, flag], environment)


@contextlib.contextmanager
def relaxed_timers() -> Iterator[None]:
    """Threads and processes started in this block may oversleep by a millisecond.

    The stock client has a thread that sleeps for 50 µs in a loop. Its wake-ups take a sixth of a
    core, and interrupt the collectives of any worker on the same machine.
    """
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: -1)  # Clients need not be on Linux.
    before = prctl(_PR_GET_TIMERSLACK, 0, 0, 0, 0)
    prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(max(before, _TIMER_SLACK_NS)), 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(max(before, 0)), 0, 0, 0)


def wait_when_woken() -> None:
    """Keep this thread, and threads that it starts, from preempting others when they wake.

    Otherwise Gloo's thread often preempts the holder of a lock, and then spins on that lock.
    """
    with contextlib.suppress(OSError):  # Sandboxes may refuse.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_freed_memory() -> None:
    """Have malloc reuse large buffers, instead of returning them to the kernel to be zeroed."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def return_freed_memory() -> None:
    """Return malloc's free memory to the kernel. Otherwise even ended threads' arenas keep it."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(ctypes.c_size_t(0))


def adopt_orphans() -> None:
    """Keep every descendant in our process tree, also those whose parents have exited."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
