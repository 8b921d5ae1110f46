"""What the local, SSH and Slurm engines share: commands that act on a workload's folder."""

import contextlib
import fcntl
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from byways.base.errors import BywaysError
from byways.base.logs import tell
from byways.launch import resuming, suspension
from byways.launch.engine import Engine, Logs, Status, now, stop_seconds
from byways.launch.local.folder import RESIZE, SUSPEND, Folder, Record, state_dir
from byways.launch.local.size import SIZE_FORMAT, Machine, Size
from byways.launch.spec.workload import Workload, is_name

_POLL_SECONDS = 0.5
_RESIZE_POLLS = 240


class _Files(Logs):
    def __init__(self, folder: Folder, wanted: Callable[[str], bool]) -> None:
        self._folder, self._wanted = folder, wanted

    def files(self, last: bool) -> dict[Path, str]:
        paths = sorted(self._folder.logs.glob("*.log"))
        return {path: path.stem for path in paths if self._wanted(path.stem)}


def serving_elsewhere(settings: Workload) -> list[str]:
    """The names of the engines, other than `settings.on`, that have a ready workload."""
    engines = {path.parent.parent.name for path in state_dir(settings).glob("*/*/READY")}
    return sorted(engines - {settings.on})


@contextlib.contextmanager
def _one_at_a_time(folder: Folder) -> Iterator[None]:
    """Locks the folder within a `with` block, so that other `job resume` commands wait.

    The kernel drops the lock if this process dies.
    """
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((folder.path / "lock").open("w")), fcntl.LOCK_EX)
        except OSError as error:
            raise BywaysError(
                f"cannot lock {folder.path}: {error.strerror}. Submit the workload again with the "
                "same --resume, which also goes on from where it was"
            ) from None
        yield


class FolderEngine(Engine):
    """The base of the local, SSH and Slurm engines, which keep a workload's state in a folder."""

    @property
    def root(self) -> Path:
        return state_dir(self.settings) / self.settings.on

    def folders(self, name: str | None) -> list[Folder]:
        paths = [self.root / name] if name else sorted(self.root.glob("*"))
        return [Folder(p) for p in paths if is_name(p.name) and (p / "workload.json").exists()]

    def folder(self, name: str) -> Folder:
        for folder in self.folders(name):
            return folder
        raise self.unknown(name)

    def unknown(self, name: str) -> BywaysError:
        for path in sorted(state_dir(self.settings).glob(f"*/{name}/workload.json")):
            here, there = self.settings.on, path.parent.parent.name
            return BywaysError(f"workload {name} is on {there}, not on {here}: add --on {there}")
        return super().unknown(name)

    def readable(self, name: str | None) -> list[Folder]:
        """The readable folders of all workloads, or of the one called `name`.

        A damaged folder raises an error if it was named, and otherwise only causes a warning.
        """
        folders = []
        for folder in self.folders(name):
            try:
                folder.record(), folder.state(), folder.size()
                folders.append(folder)
            except BywaysError as error:
                if name:
                    raise
                tell(f"warning: {error}")
        return folders

    def claim(self, record: Record) -> Folder:
        """Creates the workload's folder, and renames that of an ended workload of the same name."""
        name = record.workload.name
        folder = Folder(self.root / name)
        try:
            for report in self.reports(name):
                if not (report.ended and self.await_release(name, 15)):
                    raise BywaysError(
                        f"workload {name} exists and has not ended: end it with `byways job "
                        f"cancel {name}`, or choose another --name"
                    )
                stamp = report.created.replace(":", "")
                folder.path.rename(self.root / f"{name}.{stamp}.{folder.record().run}")
            folder.create(record)
        except OSError as error:
            raise BywaysError(f"cannot use {self.root}: {error}. Set --state-dir") from None
        return folder

    def logs(self, name: str, wanted: Callable[[str], bool], follow: bool) -> Logs:
        return _Files(self.folder(name), wanted)

    def suspend(self, name: str) -> None:
        folder = self.folder(name)
        workload = folder.record().workload
        if not (workload.repairs and workload.has_storage):
            cause = "only a workload with --scratch, and with repair, or one with --resume, can be"
            raise suspension.not_suspended(name, cause)
        self._require_running(name)
        folder.write(SUSPEND, now())
        while not folder.state().suspended:
            withdrawn = folder.read(SUSPEND) is None
            self._require_running(name)
            if withdrawn:
                raise suspension.not_suspended(name, folder.state().refusal)
            time.sleep(_POLL_SECONDS)

    def resume(self, name: str) -> str:
        folder = self.folder(name)
        if folder.record().workload.resume is not None:
            with _one_at_a_time(folder):
                if outcome := self._start_if_ended(name, folder):
                    return outcome
        elif (report := self.report(name)).ended:
            raise resuming.nothing_kept(report)
        self._require_running(name)
        folder.erase(SUSPEND)
        while folder.state().suspended:
            time.sleep(_POLL_SECONDS)
            self._require_running(name)
        return resuming.carries_on(name)

    def _start_if_ended(self, name: str, folder: Folder) -> str | None:
        """Start an ended workload again. Returns a message for the user, or None if it lives."""
        deadline = time.monotonic() + stop_seconds(folder.record().workload)
        while self._head_is_stopping(folder):
            if time.monotonic() > deadline:
                raise resuming.still_ending(name)
            time.sleep(_POLL_SECONDS)
        match self.report(name).status:
            case Status.SUCCEEDED:
                return resuming.succeeded(name)
            case Status.PENDING:
                return resuming.carries_on(name)
            case Status.FAILED | Status.CANCELLED:
                if not os.path.isdir(workdir := folder.record().workdir):
                    raise BywaysError(
                        f"{name} was submitted from {workdir}, which is gone: put it back, or "
                        "submit the workload again with the same --resume"
                    )
                with contextlib.chdir(workdir):  # Settings may hold relative paths.
                    return resuming.started_again(name, self._start_again(folder))
        return None

    @abstractmethod
    def _head_is_stopping(self, folder: Folder) -> bool:
        """Whether the workload's head process is shutting down, and has not exited yet."""

    @abstractmethod
    def _start_again(self, folder: Folder) -> str:
        """Starts a new head for an ended workload, and says where it runs, as `submit` does."""

    def resize(self, name: str, slices: int | None, hostfile: str | None = None) -> int:
        assert slices is not None
        return self._ask_to_resize(name, slices, [[]] * (slices - self.folder(name).size().slices))

    def _ask_to_resize(self, name: str, slices: int, added: list[list[Machine]]) -> int:
        folder = self.folder(name)
        self._require_running(name)
        folder.write(
            RESIZE, msgspec.json.encode(Size(SIZE_FORMAT, slices, dict(enumerate(added)))).decode()
        )
        try:
            for _ in range(_RESIZE_POLLS):
                if folder.read(RESIZE) is None:
                    break
                time.sleep(_POLL_SECONDS)
                self._require_running(name)
        finally:
            folder.erase(RESIZE)
        if folder.size().slices != slices:
            why = (
                folder.state().refusal
                or "its head did not answer, as one of an older release would not"
            )
            raise BywaysError(f"{name} keeps its size: {why}")
        return slices

    def _require_running(self, name: str) -> None:
        """Raises unless the workload's head process runs, and so can act on a suspend or resize."""
        report = self.report(name)
        if report.status is not Status.RUNNING and report.reason != suspension.REASON:
            reason = f" ({report.reason})" if report.reason else ""
            raise BywaysError(f"{name} is {report.status}{reason}, and not running")
