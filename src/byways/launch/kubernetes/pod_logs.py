"""A workload's logs, through `kubectl logs`."""

import math
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from byways.base.children import Process
from byways.base.errors import BywaysError
from byways.launch.engine import Logs
from byways.launch.kubernetes import status
from byways.launch.kubernetes.kubectl import Kubectl
from byways.launch.kubernetes.objects import (
    COMMAND_CONTAINER,
    MANAGER_CONTAINER,
    PROXY_CONTAINER,
    REAPER,
    WORKLOAD_LABEL,
    Object,
)

MAX_FOLLOWED = 64
_COMPONENTS = {
    MANAGER_CONTAINER: "rm",
    PROXY_CONTAINER: "proxy",
    COMMAND_CONTAINER: "command",
    REAPER: "head",
}
_DRAIN_SECONDS = 10.0
# A container that has just ended may be listed as running while `kubectl logs` gives its next run.
_STALE_SECONDS = 5.0
_STAMPED = re.compile(rb"([0-9]{4}-[0-9T:.Z+-]+) (.*)", re.DOTALL)


class _RunLog:
    """A local copy of the log of one run of a container. Each read resumes where the last ended."""

    def __init__(self, path: Path, component: str) -> None:
        self.path, self.component = path, component
        self.complete, self.ended_at = False, -math.inf
        self._stamp, self._lines_at_stamp = b"", 0
        """The latest timestamp among the copied lines, and how many of them have it."""
        self._child: Process | None = None
        self._thread: threading.Thread | None = None
        path.touch()

    @property
    def reading(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def read(self, command: list[str], follow: bool) -> None:
        since = [f"--since-time={self._stamp.decode()}"] * bool(self._stamp)
        self._child = Process(
            [*command, "--timestamps", *since, *["--follow"] * follow],
            stdout=subprocess.PIPE,
            # On a later read the pod may be gone, which is not worth reporting.
            stderr=subprocess.DEVNULL if self._child else None,
        )
        self._thread = threading.Thread(target=self._copy, args=(self._child,), daemon=True)
        self._thread.start()
        if not follow:
            self.wait()
            self.complete = self._child.returncode == 0

    def _copy(self, child: Process) -> None:
        copied = self._lines_at_stamp  # `--since-time` repeats every line of the same second.
        with child, self.path.open("ab", buffering=0) as file:
            for line in child.stdout or ():
                if not line.endswith(b"\n") and child.wait():
                    break  # The line is incomplete, and the next read has all of it.
                if not (match := _STAMPED.fullmatch(line)):
                    file.write(line)
                elif copied and match[1] <= self._stamp:
                    copied -= match[1] == self._stamp
                else:
                    if match[1] > self._stamp:
                        self._stamp, self._lines_at_stamp, copied = match[1], 0, 0
                    self._lines_at_stamp += match[1] == self._stamp
                    file.write(match[2])
        self.ended_at = time.monotonic()

    def wait(self, seconds: float | None = None) -> None:
        if self._thread:
            self._thread.join(seconds)

    def close(self) -> None:
        if self._child:
            self._child.kill()
        self.wait()


class PodLogs(Logs):
    """Copies the logs of a workload's containers into local temporary files."""

    def __init__(
        self, kubectl: Kubectl, name: str, wanted: Callable[[str], bool], follow: bool
    ) -> None:
        self._kubectl, self._name, self._wanted, self._follow = kubectl, name, wanted, follow
        self._folder = tempfile.TemporaryDirectory(prefix="byways-logs-")
        self._runs: dict[str, _RunLog] = {}

    def files(self, last: bool) -> dict[Path, str]:
        deadline = time.monotonic() + _DRAIN_SECONDS
        for run in self._runs.values() if last else ():
            run.wait(max(deadline - time.monotonic(), 0))
        for pod in status.pods_of(self._kubectl.find("pods", f"{WORKLOAD_LABEL}={self._name}")):
            for container in status.containers(pod):
                component = _COMPONENTS.get(container["name"]) or status.pod_title(pod)
                if self._wanted(component) and not status.is_unanswered(pod):
                    self._read(pod["metadata"]["name"], container, component, last)
        return {run.path: run.component for run in self._runs.values()}

    def _read(self, pod: str, container: Object, component: str, last: bool) -> None:
        previous = container.get("lastState", {}).get("terminated")
        runs = [(previous.get("containerID"), ["--previous"])] if previous else []
        if "waiting" not in container["state"]:
            runs.append((container.get("containerID"), []))
        live = self._follow and not last and "running" in container["state"]
        for identity, flags in runs:
            key = re.sub(r"\W", "", identity or "") or pod
            if key not in self._runs:
                self._runs[key] = _RunLog(Path(self._folder.name, key), component)
            run, follow = self._runs[key], live and not flags
            early = follow and time.monotonic() < run.ended_at + _STALE_SECONDS
            if run.reading or run.complete or early:
                continue
            if sum(each.reading for each in self._runs.values()) >= MAX_FOLLOWED:
                raise BywaysError(f"cannot follow over {MAX_FOLLOWED} logs: name a component")
            command = self._kubectl.command("logs", pod, f"--container={container['name']}", *flags)
            run.read(command, follow)

    def close(self) -> None:
        for run in self._runs.values():
            run.close()
        self._folder.cleanup()
