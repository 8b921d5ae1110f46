"""One launch of a collective program, from the call into XLA until that call returns.

A launch lasts while XLA queues the program's kernels, which includes setting NCCL up, host
callbacks, and the whole of any loop whose condition is computed on the GPUs. Throughout it XLA
holds the lock of each communicator. An abort is made only when it will make the launch return, and
`abort_pause.py` keeps the communicators until it has.
"""

import contextlib
import math
import socket
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

from jaxlib import version

from byways.platforms import Activity
from byways.platforms.cuda.progress import CpuSampler, LaunchThreads, QueueMarkers
from byways.platforms.xla import sockets

_GRACE_SECONDS = 2.0
"""How long an abort waits for a launch that is still working to return by itself."""
_BLOCKED_SECONDS = 5.0
"""A GPU that finishes no kernel for this long is taken to be waiting in a collective."""
_DEADLOCK_SECONDS = 3.0
_GPUS_END_TOGETHER = version.__version_info__ >= (0, 12, 1)
"""Whether a GPU's thread leaves a launch before the others only if it has failed."""


class CollectiveLaunch:
    """Watches one launch of a collective program, to tell when it is stuck or safe to abort.

    The launching thread creates it. One other thread at a time may call its methods.
    """

    def __init__(
        self, devices: Sequence[Any], threads: LaunchThreads, sets_up: bool, interruptible: bool
    ) -> None:
        """`sets_up` says that the launch may set up communicators with other hosts.

        A program is `interruptible` if each of its loops has a collective, since only a collective
        notices an abort.
        """
        self._devices, self._threads, self._interruptible = devices, threads, interruptible
        self._own_thread = threading.get_native_id()
        self._older_listeners = sockets.listeners() if sets_up else None
        self._samplers: tuple[CpuSampler, QueueMarkers] | None = None
        self._stuck_since: float | None = None
        self._abort_at: float | None = None
        self.returned = False

    def new_samplers(self) -> tuple[CpuSampler, QueueMarkers]:
        """Samplers of the launch's threads and GPUs, for one thread's own use."""
        # XLA launches on a single GPU from the caller's thread.
        threads = self._threads.ids if len(self._devices) > 1 else [self._own_thread]
        return CpuSampler(threads), QueueMarkers(self._devices)

    def activity(self) -> Activity:
        cpu, markers = self._samplers = self._samplers or self.new_samplers()
        blocked = markers.blocked_seconds()
        # A thread that waits for its GPU may spin, so a blocked GPU overrides a busy CPU.
        working = cpu.busy() and blocked < _BLOCKED_SECONDS
        some_have_left = 0 < self._threads.count_launching() < len(self._devices)
        may_have_left_normally = blocked and not _GPUS_END_TOGETHER
        if working or not some_have_left or may_have_left_normally:
            self._stuck_since = None
            return Activity.WORKING if working else Activity.WAITING
        self._stuck_since = self._stuck_since or monotonic()
        lasting = monotonic() - self._stuck_since >= _DEADLOCK_SECONDS
        return Activity.DEADLOCKED if lasting else Activity.WAITING

    def forget_samples(self) -> None:
        """Discard the measurements of threads and GPUs so far, so that `activity` starts afresh.

        Those from before a host callback, for example, say nothing of what follows it.
        """
        self._samplers = self._stuck_since = None

    def may_abort(self) -> bool:
        """Whether the launch would return soon after an abort. The caller polls until it would."""
        if self._abort_at is None:
            self.forget_samples()
            self._abort_at = monotonic() + (_GRACE_SECONDS if self._interruptible else math.inf)
        return monotonic() >= self._abort_at or self.activity() is not Activity.WORKING

    def interrupt_set_up(self) -> None:
        """Make NCCL fail in any communicator that it is setting up, which XLA cannot abort.

        This shuts down the sockets on which NCCL listens for that communicator's peers.
        """
        if self._older_listeners is not None:
            with contextlib.suppress(OSError):  # Listing sockets fails if no descriptor is free.
                for sock in sockets.bound_to(sockets.listeners() - self._older_listeners):
                    with contextlib.suppress(OSError):
                        sock.shutdown(socket.SHUT_RDWR)
