"""The head's job: it runs the resource manager and the proxy, and submits the slices."""

import contextlib
import functools
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.launch.head_roles import HeadRoles
from byways.launch.local.folder import Folder
from byways.launch.local.head import Head, Outcome, Service
from byways.launch.slurm import queue, time_limits
from byways.launch.slurm.commands import Commands
from byways.launch.spec.settings import PROXY
from byways.protocol.resume import LAST_SNAPSHOT_SECONDS

logger = logging.getLogger(__name__)

T = TypeVar("T")
_FIRST_ASK_SECONDS, _MAX_ASK_SECONDS = 1.0, 15.0
# The last snapshot is given up this long before the time limit, so that the head can still requeue.
_REQUEUE_SECONDS = 10.0
# Otherwise a hung or idle workload would requeue itself for ever.
_MAX_IDLE_LIMITS = 3


class _Jobs(Service):
    def __init__(self, head: Head, commands: Commands, restarts: int) -> None:
        self._head, self._commands, self._restarts = head, commands, restarts
        self._roles = HeadRoles(head)
        self._started = self._next_ask = time.monotonic()
        self._waiting = ""
        self._wanted: dict[int, str] = {}
        """Maps the number of each slice that should be running to the id of its Slurm job."""

    def start(self) -> None:
        folder, commands, restarts = self._head.folder, self._commands, self._restarts
        port = self._roles.start_manager()
        folder.write("manager", str(Address(socket.gethostname(), port)))
        arguments = self._head.workload.cluster.arguments(PROXY, Address("127.0.0.1", port))
        self.host, self.port = self._roles.start_proxy(arguments)
        host = socket.gethostname()
        folder.update(
            host=host, port=self.port, ready=False, reason="", restarts=restarts, suspended=False
        )
        if _requeues():
            queue.cancel(commands.sweep_name, *commands.slice_names.values())
        queue.submit(commands.sweep(os.environ["SLURM_JOB_ID"]))
        self.start_slices(commands.slice_names)

    def start_slices(self, indices: Collection[int]) -> None:
        for index in indices:
            submit = functools.partial(queue.submit, self._commands.slice(index))
            self._wanted[index] = self._retry(submit)
            logger.info("slice %d is job %s", index, self._wanted[index])

    def end_slices(self, indices: Collection[int]) -> None:
        """Cancels the slices' jobs, and waits until they have ended.

        Requeueing and holding a job instead would use up one of its restarts, and be slow to
        resume.
        """
        if not (names := list(map(self._commands.slice_name, indices))):
            return
        self._wanted = {index: job for index, job in self._wanted.items() if index not in indices}
        self._waiting = ""
        self._retry(lambda: queue.cancel(*names))
        while not all(job.ended for job in self._retry(lambda: queue.jobs(*names))):
            if self._head.stopped.wait(_FIRST_ASK_SECONDS):
                return

    def _retry(self, step: Callable[[], T]) -> T:
        """Returns `step()`, and retries it after errors if the workload has finished starting.

        A passing failure of Slurm must not end a running workload.
        """
        while True:
            try:
                return step()
            except BywaysError as error:
                if not self._head.folder.state().ready:
                    raise
                logger.warning("%s: trying again", error)
                if self._head.stopped.wait(_MAX_ASK_SECONDS):
                    raise

    def stop(self) -> None:
        if self._head.workload.resume is not None:
            left = time_limits.seconds_left() - _REQUEUE_SECONDS
            self._roles.save(min(left, LAST_SNAPSHOT_SECONDS))
        self._roles.stop()
        try:
            queue.cancel(*self._commands.slice_names.values())
            queue.cancel(self._commands.sweep_name)
        except BywaysError as error:
            logger.warning("leaving the slices to the sweep job: %s", error)

    def check(self, ready: bool) -> str:
        self._roles.check()
        waited = time.monotonic() - self._started
        if self._wanted and time.monotonic() >= self._next_ask:
            pause = min(_FIRST_ASK_SECONDS + waited / 30, _MAX_ASK_SECONDS)
            self._next_ask = time.monotonic() + pause
            self._ask_slurm(ready)
        if ready:
            return self._waiting
        workload = self._head.workload
        text = f"Waiting for at least {workload.minimum} of {workload.slices} slices"
        text += f": {self._waiting}" if self._waiting else ""
        if 0 < workload.wait_minutes < waited / 60:
            raise BywaysError(f"it gave up after --wait-minutes {workload.wait_minutes}. {text}")
        return text

    def _ask_slurm(self, ready: bool) -> None:
        workload, names = self._head.workload, self._commands.slice_names
        try:
            found = queue.jobs(*names.values())
        except BywaysError as error:  # A busy controller is no reason to end a run.
            return logger.warning("%s", error)
        if workload.resume is not None and self._renew_slices(found):
            return
        jobs = {job.name: job for job in found if not job.ended}
        groups: dict[str, list[str]] = {}
        for index, name in names.items():
            if name not in jobs or jobs[name].state != "RUNNING":
                groups.setdefault(jobs[name].why if name in jobs else "ended", []).append(
                    str(index)
                )
        self._waiting = "; ".join(f"slice {', '.join(ids)} {why}" for why, ids in groups.items())
        if len(jobs) < (workload.needed if ready else workload.minimum):
            first = groups["ended"][0]
            last = self._head.folder.last_line(f"slice-{first}")
            raise BywaysError(f"too few slices are left: {self._waiting}. Slice {first}: {last}")

    def _renew_slices(self, found: list[queue.Job]) -> bool:
        """Submits a job for each slice that met its time limit. Returns whether there was any."""
        # A slice's job succeeds only if its workers left on the limit's signal.
        over = {job.id for job in found if job.state in ("COMPLETED", "TIMEOUT")}
        if indices := [index for index, job in self._wanted.items() if job in over]:
            logger.info("slice %s met its time limit", ", ".join(map(str, indices)))
            self.start_slices(indices)
        return bool(indices)


def _requeues() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _requeue(head: Head, outcome: Outcome, **changes: object) -> int:
    """Stores `changes` in the workload's state, and asks Slurm to requeue the head's job.

    If Slurm refuses, the workload ends with `outcome`. Returns the status to exit with.
    """
    head.folder.update(ready=False, **changes)
    try:
        queue.slurm("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
        return 1
    except BywaysError as error:
        logger.warning("%s", error)
    with contextlib.suppress(BywaysError):
        # A requeue signals all of this job's processes, and so may have killed that `scontrol`.
        if not queue.is_running(Commands(head.record, head.folder.path).head_name):
            return 1
    return head.finish(outcome)


def _meet_time_limit(head: Head, computed: bool) -> int:
    state, remedy = head.folder.state(), "`byways job resume` starts it again"
    if state.suspended:  # A requeue would take the slices that the user gave back.
        return head.finish(Outcome(None, f"it met its time limit while suspended: {remedy}"))
    idle = 0 if computed else state.idle_limits + 1
    if idle >= _MAX_IDLE_LIMITS:
        reason = f"it computed nothing new within its time limit, {idle} times in a row: {remedy}"
        return head.finish(Outcome(None, reason))
    logger.info("this job is at its time limit: requeueing it")
    refused = Outcome(None, f"it met its time limit, and Slurm did not requeue it: {remedy}")
    return _requeue(head, refused, reason="requeued at its time limit", idle_limits=idle)


def run_head(folder: Folder) -> int:
    head = Head(folder)
    workload, commands = head.workload, Commands(head.record, folder.path)
    out_of_time, computed = threading.Event(), False

    def hear_time_limit(*_: object) -> None:
        out_of_time.set()
        head.stopped.set()

    if folder.state().completed or folder.read("CANCELLED"):
        queue.cancel(*commands.names)  # Slurm has requeued an ended job, and might do so again.
        return 1
    restarts = _requeues()
    if workload.resume is not None:
        signal.signal(time_limits.HEAD_SIGNAL, hear_time_limit)
        # Only the workload's own failures count, and not a time limit, a preemption or a lost node.
        restarts = folder.state().restarts
    if restarts > workload.max_restarts:
        queue.cancel(commands.sweep_name, *commands.slice_names.values())
        limit = f"--max-restarts {workload.max_restarts}"
        return head.finish(Outcome(None, f"Slurm restarted its head more often than {limit}"))
    # So that `python` in the command is the one that the roles use.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    os.environ.update(workload.env)
    service = _Jobs(head, commands, restarts)
    try:
        service.start()
        outcome = head.serve(service)
        computed = out_of_time.is_set() and head.has_computed(service)
    except BywaysError as error:
        outcome = Outcome(None, str(error))
    finally:
        service.stop()
    ended_by_itself = out_of_time.is_set() or not head.stopped.is_set()
    if outcome is not None and outcome.exit_code == 0 and ended_by_itself:
        return head.finish(outcome)
    # Slurm signals all of a job's processes, so its own stop can look like a failure at first.
    ending = folder.read("CANCELLED") is not None
    with contextlib.suppress(BywaysError):
        ending = ending or not queue.is_running(commands.head_name)
    if out_of_time.is_set() and not ending and (outcome is None or outcome.exit_code is None):
        return _meet_time_limit(head, computed)
    if outcome is None or ending:
        logger.info("Slurm is ending this job")
        return 1
    if restarts < workload.max_restarts:
        logger.warning("restart %d, because %s", restarts + 1, outcome.reason)
        reason = f"restarting, because {outcome.reason}"
        return _requeue(head, outcome, reason=reason, restarts=restarts + 1)
    return head.finish(outcome)
