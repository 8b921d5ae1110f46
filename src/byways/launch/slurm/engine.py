"""Submits, lists and cancels workloads on Slurm."""

import contextlib
import dataclasses
import os
import shlex
import sys
import time

from byways.base.errors import BywaysError
from byways.base.logs import tell
from byways.base.topology import plural
from byways.launch import resuming
from byways.launch.engine import Report, Status, Tunnel, now, stop_seconds
from byways.launch.local.folder import Folder, Record
from byways.launch.local.folder_engine import FolderEngine
from byways.launch.slurm import queue, setup, time_limits
from byways.launch.slurm.commands import Commands
from byways.launch.slurm.ssh import SshTunnel, ThroughLogin

_POLL_SECONDS = 1.0


def _commands(folder: Folder) -> Commands:
    return Commands(folder.record(), folder.path)


def _stop_in_order(folder: Folder) -> None:
    """Signals a running head job to stop, and waits, so that it can end its command first.

    A plain `scancel` would end all of the job's processes at once.
    """
    commands = _commands(folder)
    deadline = time.monotonic() + stop_seconds(folder.record().workload)
    for job in queue.jobs(commands.head_name):
        if job.state == "RUNNING":
            with contextlib.suppress(BywaysError):  # The head has just ended.
                queue.slurm("scancel", "--batch", "--signal=TERM", job.id)
                while queue.is_running(commands.head_name) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)


def _head_status(job: queue.Job | None) -> tuple[Status | None, str]:
    if job is None:
        return None, "its head's job has ended without a word: see `byways job logs`"
    reason = f"head job {job.id} {job.why}"
    if job.ended:
        return Status.CANCELLED if job.state == "CANCELLED" else None, reason
    if job.state in ("SUSPENDED", "STOPPED") or "held" in job.reason.lower():
        return Status.SUSPENDED, reason
    return Status.RUNNING if job.state in ("RUNNING", "COMPLETING") else Status.PENDING, reason


class SlurmEngine(FolderEngine):
    """Runs each workload as Slurm jobs: one for its head, which submits one for each slice."""

    def _record(self) -> Record:
        if set(str(self.root)) & set("%\\"):
            raise BywaysError(
                f"Slurm cannot log under {self.root}: set a --state-dir with no % or \\"
            )
        time_limits.check_limit(self.settings)
        python = self.settings.python or setup.shared_python(self.settings) or sys.executable
        python = os.path.abspath(python) if os.sep in python else python
        return Record.of(dataclasses.replace(self.settings, python=python))

    def render(self) -> str:
        record, path = self._record(), self.root / self.settings.name
        commands = Commands(record, path)
        later = [
            commands.sweep("HEAD_JOB_ID"),
            *map(commands.slice, range(record.workload.physical_slices)),
        ]
        return (
            f"# {path / 'workload.json'}\n{record.text()}\n{shlex.join(commands.head())}\n\n"
            "# The head submits these once it runs.\n"
            + "".join(f"{shlex.join(command)}\n" for command in later)
        )

    def _check(self, commands: Commands) -> None:
        workload, known = self.settings, queue.partitions()
        head = queue.choose_partitions("--head-partition", workload.head_partition, known)
        chosen = queue.choose_partitions("--partition", workload.partition, known)
        hosts = workload.shape.hosts
        nodes = len({node for partition in chosen for node in partition.nodes})
        needed = hosts * (1 if workload.worker_cpus else workload.minimum)
        if nodes < needed:
            raise BywaysError(
                f"partition {chosen[0].name} has {plural(nodes, 'node')}, and the workload needs "
                f"{needed} to begin. Choose another --partition, lower --hosts or --min-slices, "
                "or let slices share nodes with --worker-cpus"
            )
        for partition in {p.name: p for p in (*head, *chosen)}.values():
            if problem := setup.trouble(partition):
                tell(f"warning: {problem}, so the workload may wait")
        # Otherwise a slice that Slurm refuses would come to light only once the head runs.
        try:
            queue.slurm("sbatch", "--test-only", *commands.slice(0)[1:])
        except BywaysError as error:
            if not any(map(setup.trouble, chosen)):
                raise BywaysError(f"Slurm would refuse a slice's job: {error}") from None

    def submit(self) -> str:
        record = self._record()
        commands = Commands(record, self.root / self.settings.name)
        self._check(commands)
        folder = self.claim(record)
        try:
            head = queue.submit(commands.head())
        except BywaysError:
            folder.remove()
            raise
        return f"Slurm job {head}; logs in {folder.logs}"

    def _head_is_stopping(self, folder: Folder) -> bool:
        states = {job.state for job in queue.jobs(_commands(folder).head_name)}
        return "COMPLETING" in states or ("RUNNING" in states and folder.is_closing())

    def _start_again(self, folder: Folder) -> str:
        commands, name = _commands(folder), folder.path.name
        # The old head's sweep job would cancel the new head's slices, which have the same names.
        queue.cancel(*commands.names)
        if not self.await_release(name):
            raise resuming.still_ending(name)
        folder.forget_ending()
        return f"Slurm job {queue.submit(commands.head())}; logs in {folder.logs}"

    def reports(self, name: str | None = None) -> list[Report]:
        heads = {_commands(folder).head_name: folder for folder in self.readable(name)}
        jobs = queue.latest(queue.jobs(*heads if name else ())) if heads else {}
        return [folder.report(*_head_status(jobs.get(head))) for head, folder in heads.items()]

    def cancel(self, name: str) -> None:
        folder = self.folder(name)
        if not self.report(name).ended:
            folder.write("CANCELLED", now())  # The head must not requeue itself meanwhile.
        _stop_in_order(folder)
        queue.cancel(*_commands(folder).names)
        folder.withdraw()

    def released(self, name: str) -> bool:
        return all(job.ended for job in queue.jobs(*_commands(self.folder(name)).names))

    def tunnel(self, name: str) -> Tunnel:
        if self.settings.login:
            return ThroughLogin(self.settings, name)
        return SshTunnel(self.settings, self.folder(name))
