"""The interface of an engine, which runs workloads locally, over SSH, on Slurm or Kubernetes."""

import enum
import json
import shutil
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

from byways.base.errors import BywaysError
from byways.launch.spec.workload import Workload
from byways.protocol.resume import LAST_SNAPSHOT_SECONDS

_POLL_SECONDS = 0.5
_TOOL_SECONDS = 120.0
_STOP_SECONDS = 30.0


class Status(enum.StrEnum):
    """The state of a workload, as `byways job list` shows it."""

    PENDING = "Pending"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    SUSPENDED = "Suspended"
    CANCELLED = "Cancelled"


ENDED = frozenset({Status.SUCCEEDED, Status.FAILED, Status.CANCELLED})


@dataclass(frozen=True)
class Report:
    """What `byways job list` shows about one workload."""

    name: str
    status: Status
    headless: bool
    slices: int
    created: str
    completed: str | None = None
    exit_code: int | None = None
    restarts: int = 0
    reason: str = ""
    """Why the workload is waiting, or why it failed."""

    @property
    def ended(self) -> bool:
        return self.status in ENDED


class Logs(ABC):
    """A workload's logs, as files on this machine that may grow."""

    @abstractmethod
    def files(self, last: bool) -> dict[Path, str]:
        """Maps each log file to the component that writes it, such as "proxy" or "worker-0-1".

        `last` marks the caller's final call, after which the files must hold all output so far.
        """

    def close(self) -> None:  # noqa: B027
        pass


class Tunnel(ABC):
    """Opens connections to the proxy of a headless workload, which is one with no command."""

    token: str | None = None

    @abstractmethod
    def dial(self) -> socket.socket:
        """Opens a connection to the proxy, which may have moved since the last call."""

    def close(self) -> None:  # noqa: B027
        pass


class Engine(ABC):
    """Runs and manages workloads in one way: locally, over SSH, on Slurm or on Kubernetes."""

    def __init__(self, settings: Workload) -> None:
        self.settings = settings

    @abstractmethod
    def render(self) -> str:
        """The records, commands or manifests that `submit` would create, for `--dry-run`."""

    @abstractmethod
    def submit(self) -> str:
        """Starts the workload, and returns a few words that tell the user where it runs."""

    @abstractmethod
    def reports(self, name: str | None = None) -> list[Report]:
        """The reports of all workloads, or only of the one called `name`."""

    @abstractmethod
    def logs(self, name: str, wanted: Callable[[str], bool], follow: bool) -> Logs: ...

    @abstractmethod
    def cancel(self, name: str) -> None: ...

    @abstractmethod
    def suspend(self, name: str) -> None:
        """Saves the workload's arrays and releases its slices. Its head keeps running."""

    @abstractmethod
    def resume(self, name: str) -> str:
        """Resumes a suspended workload, or restarts an ended one that has `--resume`.

        This requests the slices, but does not wait for them. Returns a message for the user.
        """

    @abstractmethod
    def resize(self, name: str, slices: int | None, hostfile: str | None = None) -> int:
        """Grow or shrink a workload to `slices`, or to a new hostfile. Returns its slice count."""

    @abstractmethod
    def released(self, name: str) -> bool:
        """Whether the workload has given back all its machines, and has none queued."""

    @abstractmethod
    def tunnel(self, name: str) -> Tunnel: ...

    def report(self, name: str) -> Report:
        for report in self.reports(name):
            return report
        raise self.unknown(name)

    def unknown(self, name: str) -> BywaysError:
        on = self.settings.on
        return BywaysError(
            f"there is no workload {name} on {on}: see `byways job list --on {on}`, or name "
            "another engine with --on"
        )

    def await_release(self, name: str, seconds: float = 120.0) -> bool:
        return happens_within(lambda: self.released(name), seconds)


def happens_within(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def stop_seconds(workload: Workload) -> float:
    """The most seconds that a workload may take to stop its command, its proxy and its slices."""
    saving = 0.0 if workload.resume is None else LAST_SNAPSHOT_SECONDS
    return workload.termination_grace + saving + _STOP_SECONDS


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def own_source() -> str:
    """Where this Byways was installed from, so that the nodes get the same one."""
    import importlib.metadata  # It is slow to import.

    try:
        origin = importlib.metadata.distribution("byways").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        origin = None
    match json.loads(origin or "{}"):
        case {"url": str(url), "vcs_info": {"vcs": str(vcs), "commit_id": str(commit)}}:
            return f"{vcs}+{url}@{commit}"
        case {"url": str(url)}:
            return unquote(urlsplit(url).path) if url.startswith("file:") else url
    raise BywaysError("cannot tell where this Byways came from: name it with --source")


def require(program: str, remedy: str) -> None:
    if shutil.which(program) is None:
        raise BywaysError(f"{program} is not on PATH: {remedy}")


def run_tool(
    command: Sequence[str],
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    timeout: float = _TOOL_SECONDS,
) -> str:
    """Runs a tool such as `kubectl`. Returns its output, or raises with its error message."""
    try:
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=env,
            timeout=timeout,
        )
    except OSError as error:
        raise BywaysError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise BywaysError(f"{command[0]} did not finish in {timeout:g} s") from None
    if done.returncode != 0:
        complaint = (done.stderr.strip() or done.stdout.strip())[-3000:]
        raise BywaysError(f"{command[0]} failed: {complaint or f'status {done.returncode}'}")
    return done.stdout
