"""Keeps XLA from freeing aborted communicators while a launch still holds their lock.

XLA's watcher thread starts a thread to abort each communicator, joins them all, and frees the
communicators at once. Before jaxlib 0.12.2 that ends the process if a launch has not returned yet.
A launch seldom has: it fails at its next collective, which XLA queues behind the abort.

XLA has no hook between the abort and the freeing. So a signal pauses the watcher thread while it
waits in that join, and a second signal lets it go on when the launch has returned.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Iterator

from jaxlib import version

from byways.platforms.cuda import progress
from byways.platforms.cuda.coordination import Coordinator
from byways.platforms.cuda.launches import CollectiveLaunch

_FREES_LOCKED_COMMUNICATORS = version.__version_info__ < (0, 12, 2)
_ABORT_THREAD = "abort"
_POLL_SECONDS = 0.005
_IDLE_SECONDS = 1.0
"""How long a launch may be idle after an abort before XLA's paused watcher thread is resumed.

By then the launch is taken to be waiting for a mutex that the watcher holds.
"""
_LONGEST_PAUSE_SECONDS = 30.0

_libc = ctypes.CDLL(None)
_signalling = threading.Lock()


def dismiss_during(launch: CollectiveLaunch, coordinator: Coordinator, incarnation: int) -> None:
    """Begin to abort the NCCL communicators that XLA keeps under the id `incarnation`.

    `launch` may still hold some of them, so XLA is kept from freeing them until it returns.
    """
    dismissal = coordinator.dismiss(incarnation)
    if dismissal is not None and _FREES_LOCKED_COMMUNICATORS:
        arguments = launch, coordinator, dismissal
        with contextlib.suppress(RuntimeError):  # Out of threads. The launch may still be in time.
            threading.Thread(target=_delay_freeing, args=arguments, daemon=True).start()


def _delay_freeing(launch: CollectiveLaunch, coordinator: Coordinator, dismissal: int) -> None:
    while coordinator.seen < dismissal:
        # Until XLA has been sent this dismissal, any abort threads are those of an earlier one.
        aborting = progress.threads_named(_ABORT_THREAD) if coordinator.sent >= dismissal else []
        if aborting and (watcher := progress.thread_joining(aborting)):
            with _paused(watcher):
                return _await_return(launch)
        time.sleep(_POLL_SECONDS)


def _await_return(launch: CollectiveLaunch) -> None:
    cpu, markers = launch.new_samplers()
    began = active_at = time.monotonic()
    while not launch.returned and (now := time.monotonic()) - began < _LONGEST_PAUSE_SECONDS:
        if markers.blocked_seconds() or cpu.busy() or progress.threads_named(_ABORT_THREAD):
            active_at = now
        elif now - active_at > _IDLE_SECONDS:
            return
        time.sleep(10 * _POLL_SECONDS)


@contextlib.contextmanager
def _paused(thread: int) -> Iterator[None]:
    """Pause a native thread, by making it handle a signal with `sigpause`.

    The signal is blocked until `sigpause` waits for it, so the second one cannot come too early.
    """

    def send(handler: str) -> None:
        _libc.signal(int(signal.SIGRTMAX), _libc[handler])
        _libc.tgkill(os.getpid(), thread, int(signal.SIGRTMAX))

    with _signalling:
        send("__xpg_sigpause")
        try:
            yield
        finally:
            send("getpid")  # Any handler that returns ends the pause.
