"""The local engine: a workload is a process in the background of this machine.

That process is this module, run with the workload's folder.
"""

import contextlib
import fcntl
import logging
import os
import shlex
import signal
import socket
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from byways.base import process
from byways.base.address import Address
from byways.base.children import Process, module_command
from byways.base.errors import BywaysError
from byways.launch.engine import Report, Status, Tunnel, now, stop_seconds
from byways.launch.local.folder import Folder, Record
from byways.launch.local.folder_engine import FolderEngine
from byways.launch.local.gpus import share_gpus
from byways.launch.local.head import Head, Service
from byways.launch.local.supervisor import Supervisor
from byways.transport.sockets import listen

logger = logging.getLogger("byways.launch.local.background")


def _alive(folder: Folder) -> bool:
    """Whether the workload's head process is running.

    This tests the head's lock on its pid file, since the pid itself may have been reused.
    """
    try:
        with (folder.path / "pid").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class _Direct(Tunnel):
    def __init__(self, folder: Folder) -> None:
        self._folder, self.token = folder, folder.read("token")

    def dial(self) -> socket.socket:
        if not _alive(self._folder):  # The proxy's port may be another program's by now.
            raise BywaysError("the workload has ended")
        return socket.create_connection(("127.0.0.1", self._folder.proxy().port))


class LocalEngine(FolderEngine):
    """Runs each workload as a background process on this machine, which is its head."""

    head_module = "byways.launch.local.background"

    def _command(self, folder: Path) -> list[str]:
        return module_command(self.head_module, str(folder))

    def render(self) -> str:
        path = self.root / self.settings.name
        record = Record.of(self.settings).text()
        return f"# {path / 'workload.json'}\n{record}\n{shlex.join(self._command(path))}\n"

    def submit(self) -> str:
        share_gpus(self.settings.cluster, os.environ | self.settings.env)  # Raises if too few.
        return self._start_head(self.claim(Record.of(self.settings)))

    def _head_is_stopping(self, folder: Folder) -> bool:
        return folder.is_closing() and _alive(folder)

    def _start_again(self, folder: Folder) -> str:
        self._check_again(folder)
        folder.forget_ending()
        return self._start_head(folder)

    def _check_again(self, folder: Folder) -> None:
        """Repeats the checks of `submit`, since the machines may have changed meanwhile."""
        workload = folder.workload()
        share_gpus(workload.cluster, os.environ | workload.env)

    def _start_head(self, folder: Folder) -> str:
        command, log = self._command(folder.path), folder.logs / "head.log"
        with (folder.path / "pid").open("w") as pid:
            fcntl.flock(pid, fcntl.LOCK_EX)
            head = Process(command, inherited=[pid], stdout=log, stderr=log, own_session=True)
            pid.write(str(head.pid))
        return f"process {head.pid}; logs in {folder.logs}"

    def reports(self, name: str | None = None) -> list[Report]:
        gone = "its head process was ended: see `byways job logs`"
        return [
            folder.report(Status.RUNNING if _alive(folder) else None, gone)
            for folder in self.readable(name)
        ]

    def cancel(self, name: str) -> None:
        folder = self.folder(name)
        if _alive(folder) and (pid := folder.read("pid")):
            folder.write("CANCELLED", now())
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGTERM)
                if not self.await_release(name, stop_seconds(folder.record().workload)):
                    os.kill(int(pid), signal.SIGKILL)
        folder.withdraw()

    def released(self, name: str) -> bool:
        return not _alive(self.folder(name))

    def tunnel(self, name: str) -> Tunnel:
        return _Direct(self.folder(name))


class _Processes(Service):
    def __init__(self, head: Head) -> None:
        listener, folder = listen(Address(self.host, 0)), head.folder
        self.port, self._folder = Address.of(listener).port, folder
        self.supervisor = Supervisor(
            head.workload.cluster,
            listener,
            None,
            "info",
            folder.logs,
            physical=folder.size().physical,
        )

    def start(self) -> None:
        pass

    def stop(self) -> None:
        self.supervisor.stop()

    def check(self, ready: bool) -> str:
        if ready and not self.supervisor.established:
            self.supervisor.establish()
        if self.supervisor.ended.is_set():
            failure = str(self.supervisor.failure)
            if self.supervisor.failed_child == "proxy":
                failure += f". {self._folder.last_line('proxy')}"
            raise BywaysError(failure)
        return ""

    def start_slices(self, indices: Collection[int]) -> None:
        self.supervisor.start_workers(indices)

    def end_slices(self, indices: Collection[int]) -> None:
        self.supervisor.end_workers(indices)


def run_head(path: str, make_service: Callable[[Head], Service]) -> int:
    process.configure_logging("head", "info")
    head = Head(Folder(Path(path)))
    os.environ.update(head.workload.env)
    restarts = 0
    while True:
        service = make_service(head)
        try:
            service.start()
            head.folder.update(host=service.host, port=service.port, ready=False, restarts=restarts)
            outcome = head.serve(service)
        finally:
            service.stop()
        if outcome is None or head.stopped.is_set():
            return 0
        if outcome.exit_code == 0 or restarts == head.workload.max_restarts:
            return head.finish(outcome)
        restarts += 1
        logger.warning("restart %d, because %s", restarts, outcome.reason)


if __name__ == "__main__":
    sys.exit(run_head(sys.argv[1], _Processes))
