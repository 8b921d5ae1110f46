"""Runs programs on this host's GPUs.

XLA launches a program on each local GPU from a thread of its own, and those threads wait for one
another where nothing can abort them. So no GPU may be left to fail alone.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from byways.base.address import Address
from byways.base.errors import Code, refusal
from byways.platforms import Activity, Caller, DeviceArray, Launched, Loaded, Meeting
from byways.platforms.cuda import abort_pause, hlo
from byways.platforms.cuda.coordination import Coordinator
from byways.platforms.cuda.launches import CollectiveLaunch
from byways.platforms.cuda.memory_check import MemoryCheck, buffer_sizes
from byways.platforms.cuda.progress import LaunchThreads
from byways.platforms.cuda.unloading import Unloader
from byways.platforms.xla import running as xla
from byways.platforms.xla.accelerator import AcceleratorLoaded, AcceleratorRunner, World
from byways.platforms.xla.callbacks import CallingLoaded
from byways.protocol.hardware import Hardware
from byways.protocol.programs import Binary, Signature

_ABORTED = "its gang was aborted"


class GpuRunner(AcceleratorRunner):
    """Loads programs for one list of GPUs, and aborts their collectives after a failure."""

    def __init__(
        self,
        world: World,
        meeting: Meeting,
        hardware: Hardware,
        coordinator: Coordinator,
        threads: LaunchThreads,
        unloader: Unloader,
    ) -> None:
        super().__init__(world, meeting, hardware)
        self._coordinator, self._threads, self.unloader = coordinator, threads, unloader
        self.wait_for_latest: Callable[[], object] = tuple
        """A function that waits for the run that was launched last, and raises its error."""
        self._lock, self._aborting = threading.Lock(), threading.Event()
        self._launch: CollectiveLaunch | None = None
        self._callbacks = 0
        """How many host callbacks are waiting for the client."""
        self._dismissed = False

    def load(self, binary: Binary, signature: Signature, caller: Caller) -> Loaded:
        if not (signature.callbacks and signature.collective):
            return super().load(binary, signature, caller)
        zeros: dict[int, tuple[Any, ...]] = {}

        def load(callbacks: Sequence[Any]) -> Loaded:
            executable = self._build(binary, signature, callbacks)
            zeros.update(hlo.callback_results(executable.hlo_modules()[0].to_string()))
            return self._adopt(executable, signature)

        def in_place_of_failed(index: int) -> tuple[Any, ...]:
            """Zeros for a failed callback, so that this GPU goes on to meet the others.

            This waits for the abort first, so that no host accepts the run's results.
            """
            self._aborting.wait()
            return tuple(None if each is None else np.array(each) for each in zeros[index])

        call = functools.partial(self._call, caller)
        fallback = in_place_of_failed if len(self.local) > 1 else None
        return CallingLoaded(load, signature.callbacks, call, fallback)

    def _call(self, caller: Caller, *arguments: Any) -> tuple[Any, ...]:
        with self._lock:
            self._refuse_if_aborting()
            self._callbacks += 1
        try:
            return caller(*arguments)
        finally:
            with self._lock:
                self._callbacks -= 1

    def _loaded(self, executable: Any, signature: Signature) -> AcceleratorLoaded:
        return GpuLoaded(self, executable, signature)

    @contextlib.contextmanager
    def launching_collective(self, first: bool, interruptible: bool) -> Iterator[None]:
        sets_up = first and len(self._meeting.hosts) > 1
        launch = CollectiveLaunch(self.local, self._threads, sets_up, interruptible)
        with self._lock:
            self._refuse_if_aborting()
            self._launch = launch
        try:
            yield
        finally:
            self._launch, launch.returned = None, True

    def _refuse_if_aborting(self) -> None:
        if self._aborting.is_set():
            raise refusal(_ABORTED, Code.CANCELLED)

    def activity(self) -> Activity:
        if (launch := self._launch) is None:
            return Activity.WAITING
        if self._callbacks:
            launch.forget_samples()
            return Activity.WORKING
        activity = launch.activity()
        return Activity.WAITING if self._dismissed and activity is Activity.WORKING else activity

    def abort(self, endpoints: Collection[Address]) -> None:
        with self._lock:
            self._aborting.set()
            launch, callbacks = self._launch, self._callbacks
        if launch is not None:
            if callbacks or not launch.may_abort():
                return
            launch.interrupt_set_up()
            abort_pause.dismiss_during(launch, self._coordinator, self._incarnation)
        self.close()

    def close(self) -> None:
        self._dismissed = True
        super().close()

    def drain(self) -> None:
        """Wait for the runs in flight. This ignores their errors, which are reported elsewhere."""
        with contextlib.suppress(Exception):
            self.wait_for_latest()


class GpuLoaded(AcceleratorLoaded):
    """A program that is loaded on this host's GPUs. Each launch first checks that all have room."""

    _runner: GpuRunner

    def __init__(self, runner: GpuRunner, executable: Any, signature: Signature) -> None:
        super().__init__(runner, executable, signature)
        runner.unloader.keep(executable, runner.local, self)
        text = executable.hlo_modules()[0].to_string()
        self._collective, self._first = signature.collective, True
        self._interruptible = signature.collective and hlo.every_loop_has_a_collective(text)
        self._blocks = signature.collective and hlo.launch_waits_for_gpu(text)
        sizes = buffer_sizes(executable, signature, hlo.aliased_results(text))
        self._check_memory = MemoryCheck(sizes, runner.local)
        self._error: Exception | None = None
        """The error of one local GPU, while the launch waits for the other GPUs."""

    def reserve(self) -> None:
        self._check_memory()

    def _start(self, arrays: list[Any], launch: int) -> Launched:
        runner = self._runner
        # A launch that waited inside XLA for an earlier run would hold its communicators' lock
        # through an abort of that run, and XLA would then end the process.
        if self._blocks or runner.unloader.has_backlog:
            runner.drain()
        self._check_memory()
        run = runner.unloader.begin_run(runner.local)
        end_run = functools.partial(runner.unloader.end_run, runner.local, run)
        try:
            results, wait = self._start_on_gpus(arrays, launch)
        except BaseException:
            runner.drain()
            end_run()
            raise

        def wait_and_end() -> None:
            try:
                wait()
            finally:
                end_run()

        if len(runner.local) > 1 and (error := xla.first_error(results)):
            self._fail_now(error, wait_and_end)
        runner.wait_for_latest = wait_and_end
        return results, wait_and_end

    def _start_on_gpus(self, arrays: list[Any], launch: int) -> Launched:
        if not self._collective:
            return super()._start(arrays, launch)
        first, self._first = self._first, False
        with self._runner.launching_collective(first, self._interruptible):
            return super()._start(arrays, launch)

    def _fail_now(self, error: Exception, wait: Callable[[], None]) -> None:
        """Wait for a run that failed on one GPU, then raise, so that nothing is queued behind it.

        A GPU that is given a failed result skips the next program, and the others would wait for
        it.
        """
        self._runner.drain()
        self._error = error
        try:
            wait()
        finally:
            self._error = None
        raise error

    def fault(self, results: list[DeviceArray]) -> Exception | None:
        return self._error
