"""The head of a workload on plain machines. It keeps one `ssh` running for each worker."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from byways.base.address import Address
from byways.base.children import Process
from byways.base.errors import BywaysError
from byways.launch.head_roles import HeadRoles
from byways.launch.local.background import run_head
from byways.launch.local.head import Head, Service, abandon
from byways.launch.local.size import Machine, shape_of
from byways.launch.spec.settings import PROXY, WORKER
from byways.launch.ssh.machines import LOGINS_AT_ONCE, UNREACHABLE, python_command
from byways.protocol.hardware import CUDA
from byways.transport.secret import SECRET_VARIABLE

logger = logging.getLogger("byways.launch.ssh.head")

_RETRY_SECONDS = 2.0
_STOP_SECONDS = 3.0
_FALSE_STARTS = 3
_SHAPE_FLAGS = "--slices=", "--topology="


@dataclass(eq=False)
class _Worker:
    slice: int
    host: int
    machine: Machine
    shape: str
    ssh: Process | None = None
    due: float = 0.0
    trouble: str = ""
    logging_in: bool = False

    @property
    def name(self) -> str:
        return f"worker-{self.slice}-{self.host}"


class _Machines(Service):
    def __init__(self, head: Head) -> None:
        self._head, self._roles = head, HeadRoles(head)
        self._workers: list[_Worker] = []
        self._restarts: Counter[int] = Counter()
        self._restart_due: dict[int, float] = {}
        """By slice number, the monotonic time at which the slice's latest restart is to begin.

        Workers of the slice that die before then count as part of that same restart.
        """
        self._manager = 0

    def start(self) -> None:
        size, roles = self._head.folder.size(), self._roles
        over_ipv6 = any(
            ":" in machine.head for machines in size.physical.values() for machine in machines
        )
        self._manager = roles.start_manager("::" if over_ipv6 else "0.0.0.0")
        self._head.folder.write(
            "manager", str(manager := Address("::1" if over_ipv6 else "127.0.0.1", self._manager))
        )
        shapes = [shape_of(machines).spelling for machines in size.physical.values()][: size.slices]
        words = self._head.workload.cluster.arguments(PROXY, manager)
        words = [word for word in words if not word.startswith(_SHAPE_FLAGS)]
        self.host, self.port = roles.start_proxy([*words, f"--virtual-slices={','.join(shapes)}"])
        self.start_slices(size.physical)

    def start_slices(self, indices: Collection[int]) -> None:
        for index in indices:
            machines = self._head.folder.size().physical[index]
            shape = shape_of(machines).spelling
            self._workers += [
                _Worker(index, host, machine, shape) for host, machine in enumerate(machines)
            ]

    def end_slices(self, indices: Collection[int]) -> None:
        ending = [w.ssh for w in self._workers if w.slice in indices and w.ssh is not None]
        self._workers = [worker for worker in self._workers if worker.slice not in indices]
        deadline = time.monotonic() + _STOP_SECONDS
        for ssh in ending:
            _close_pipes(ssh)
        for ssh in ending:
            ssh.exits_within(max(deadline - time.monotonic(), 0))
            ssh.end()

    def stop(self) -> None:
        self._roles.save(meanwhile=self.keep_alive)
        self._roles.stop()
        self.end_slices({worker.slice for worker in self._workers})

    def keep_alive(self) -> None:
        for worker in self._workers:
            if worker.ssh is not None:
                assert worker.ssh.stdin is not None
                with contextlib.suppress(OSError):  # The `ssh` has just ended, or its pipe is full.
                    os.write(worker.ssh.stdin.fileno(), b"\n")

    def check(self, ready: bool) -> str:
        self._roles.check()
        self.keep_alive()
        self._start_due()
        for worker in self._workers:
            if worker.ssh is None:
                continue
            if worker.ssh.poll() is not None:
                self._ended(worker, ready)
            elif worker.trouble and "serving as" in self._head.folder.last_line(worker.name):
                worker.trouble = ""
        troubled = [worker for worker in self._workers if worker.trouble or not ready]
        last = {w.machine.host: w.trouble or self._head.folder.last_line(w.name) for w in troubled}
        # A healthy worker says "serving on" and then "serving as", and neither is a reason.
        return "; ".join(
            [f"{h}: {line}" for h, line in last.items() if line and "serving " not in line][:3]
        )

    def _start_due(self) -> None:
        """Starts the workers that have waited longest, with only a few logins under way at once."""
        room, now = LOGINS_AT_ONCE, time.monotonic()
        for worker in self._workers:
            if worker.ssh is not None:
                assert worker.ssh.stdout is not None
                if worker.ssh.stdout.read():
                    worker.logging_in = False
                room -= worker.logging_in
        due = [worker for worker in self._workers if worker.ssh is None and worker.due <= now]
        for worker in sorted(due, key=lambda worker: worker.due)[:room]:
            self._start(worker)

    def _start(self, worker: _Worker) -> None:
        workload, folder = self._head.workload, self._head.folder
        arguments = workload.cluster.arguments(WORKER, Address(worker.machine.head, self._manager))
        arguments += [
            f"--topology={worker.shape}",
            f"--slice={worker.slice}",
            f"--host={worker.host}",
        ]
        variables = workload.env | {SECRET_VARIABLE: folder.read("secret")}
        gpus = worker.machine.devices * (workload.platform == CUDA)
        command = python_command(workload, worker.machine.host, "-Pm", "byways.launch.ssh.keeper")
        log = folder.logs / f"{worker.name}.log"
        worker.ssh = Process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        worker.logging_in = True
        assert worker.ssh.stdin is not None and worker.ssh.stdout is not None
        os.set_blocking(worker.ssh.stdout.fileno(), False)
        with contextlib.suppress(OSError):
            worker.ssh.stdin.write(json.dumps([arguments, variables, gpus]).encode() + b"\n")
            worker.ssh.stdin.flush()
        os.set_blocking(worker.ssh.stdin.fileno(), False)

    def _ended(self, worker: _Worker, ready: bool) -> None:
        """Schedules the restart of a worker whose `ssh` has exited, or gives up on its slice.

        A host that cannot be reached does not count toward `--max-slice-restarts`. Before the
        cluster is `ready`, repeated failures raise.
        """
        assert worker.ssh is not None
        _close_pipes(worker.ssh)
        code, worker.ssh, worker.due = (
            worker.ssh.returncode,
            None,
            time.monotonic() + _RETRY_SECONDS,
        )
        last, limit = (
            self._head.folder.last_line(worker.name),
            self._head.workload.max_slice_restarts,
        )
        if code == UNREACHABLE:
            worker.trouble = last or "it cannot be reached"
            return
        # Workers that die before the first of them is started again are one restart of their slice.
        if time.monotonic() >= self._restart_due.get(worker.slice, 0.0):
            self._restarts[worker.slice] += 1
            self._restart_due[worker.slice] = worker.due
        worker.trouble = f"its worker ended with status {code}"
        if not ready and self._restarts[worker.slice] >= min(_FALSE_STARTS, limit + 1):
            raise BywaysError(f"the worker on {worker.machine.host} cannot start: {last}")
        if self._restarts[worker.slice] > limit:
            worker.trouble, worker.due = f"it has used --max-slice-restarts {limit}", float("inf")
            abandon(self._head.folder, worker.slice, worker.trouble)
        logger.warning("%s: %s", worker.machine.host, worker.trouble)


def _close_pipes(ssh: Process) -> None:
    assert ssh.stdin is not None and ssh.stdout is not None
    ssh.stdout.close()
    with contextlib.suppress(OSError):  # The `ssh` may have ended before it read its first line.
        ssh.stdin.close()


if __name__ == "__main__":
    sys.exit(run_head(sys.argv[1], _Machines))
