"""The folder that holds a local, SSH or Slurm workload: its spec, its state and its logs."""

import contextlib
import os
import secrets
import shlex
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.base.files import write_atomically
from byways.base.logs import message_of
from byways.launch import suspension
from byways.launch.engine import Report, Status, now
from byways.launch.local.size import SIZE_FORMAT, Size
from byways.launch.spec.workload import Workload

FOLDER_FORMAT = 1
DEFAULT_STATE_DIR = ".local/state/byways"
SUSPEND = "SUSPEND"
"""The file whose presence asks the head to keep the workload suspended."""
RESIZE = "RESIZE"
"""The file that asks the workload's head process to change the number of slices.

It holds a `Size` in JSON, with the new total and the slices to add.
"""


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A workload as it was submitted, stored in `workload.json`. A record never changes."""

    format: int
    run: str
    """A random id that tells this submission from others of the same name."""
    created: str
    workdir: str
    workload: Workload

    @classmethod
    def of(cls, workload: Workload) -> Self:
        return cls(FOLDER_FORMAT, secrets.token_hex(3), now(), os.getcwd(), workload)

    def text(self) -> str:
        content = msgspec.to_builtins(self) | {"workload": self.workload.given()}
        return msgspec.json.format(msgspec.json.encode(content)).decode() + "\n"


class State(msgspec.Struct, frozen=True):
    """A workload's current state, stored in `state.json`. Only a live head changes it."""

    format: int = FOLDER_FORMAT
    host: str = ""
    port: int = 0
    ready: bool = False
    reason: str = ""
    restarts: int = 0
    completed: str | None = None
    exit_code: int | None = None
    suspended: bool = False
    refusal: str = ""
    """Why the head last failed to suspend or resize the workload."""
    idle_limits: int = 0
    """How many runs in a row reached Slurm's time limit without making any progress."""


_Stored = TypeVar("_Stored", Record, State, Size)
_FORMATS = {Record: FOLDER_FORMAT, State: FOLDER_FORMAT, Size: SIZE_FORMAT}


def decode(data: bytes | str, kind: type[_Stored], source: object) -> _Stored:
    expected = _FORMATS[kind]
    try:
        match msgspec.json.decode(data):
            case {"format": version} as content if version == expected:
                return msgspec.convert(content, kind, str_keys=True)
        problem = f"it is not in format {expected}, which this release reads"
    except msgspec.DecodeError as error:
        problem = str(error)
    raise BywaysError(f"cannot read {source}: {problem}")


def first_size(workload: Workload) -> Size:
    return Size(SIZE_FORMAT, workload.slices, {n: [] for n in range(workload.physical_slices)})


class Folder:
    """Reads and writes one workload's folder, which its head process and `byways job` share."""

    def __init__(self, path: Path) -> None:
        self.path, self.logs = path, path / "logs"

    def create(self, record: Record) -> None:
        """Creates the folder atomically. If two submissions race for a name, one of them fails."""
        draft = Folder(self.path.with_name(f".{self.path.name}.{record.run}"))
        draft.path.mkdir(mode=0o700, parents=True)
        draft.logs.mkdir()
        draft.write("workload.json", record.text())
        draft.write("secret", secrets.token_hex(32))
        if record.workload.needs_token:
            draft.write("token", secrets.token_hex(32))
        try:
            draft.path.rename(self.path)
        except OSError:
            draft.remove()
            raise BywaysError(f"{self.path} exists already: choose another --name") from None

    def remove(self) -> None:
        for path in [*self.logs.iterdir(), *self.path.iterdir(), self.path]:
            path.rmdir() if path.is_dir() else path.unlink()

    def write(self, name: str, text: str) -> None:
        write_atomically(self.path / name, text)

    def read(self, name: str) -> str | None:
        try:
            return (self.path / name).read_text("utf-8")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def record(self) -> Record:
        return decode(self.read("workload.json") or "", Record, self.path / "workload.json")

    def state(self) -> State:
        text = self.read("state.json")
        return State() if text is None else decode(text, State, self.path / "state.json")

    def size(self) -> Size:
        if (text := self.read("size.json")) is not None:
            return decode(text, Size, self.path / "size.json")
        return first_size(self.record().workload)

    def keep_size(self, size: Size) -> None:
        self.write("size.json", msgspec.json.encode(size).decode())

    def workload(self) -> Workload:
        """The workload as it was submitted, but with its current number of slices."""
        return self.record().workload.resized(self.size().slices)

    def update(self, **changes: Any) -> None:
        state = msgspec.structs.replace(self.state(), **changes)
        self.write("state.json", msgspec.json.encode(state).decode())

    def announce(self, variables: dict[str, str]) -> None:
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
        self.write("cluster.env", "".join(lines))
        self.write("READY", "")
        self.update(ready=True, reason="", suspended=False)

    def withdraw(self) -> None:
        self.erase("READY", "cluster.env", SUSPEND, RESIZE)

    def forget_ending(self) -> None:
        """Makes an ended workload's folder ready for a new head. Its size and its logs stay."""
        self.withdraw()
        self.erase("state.json", "CANCELLED")

    def erase(self, *names: str) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def is_closing(self) -> bool:
        """Whether the workload is cancelled, or its head has stopped serving or has finished."""
        state = self.state()
        withdrawn = state.ready and self.read("READY") is None
        return withdrawn or state.completed is not None or self.read("CANCELLED") is not None

    def proxy(self) -> Address:
        state = self.state()
        return Address(state.host, state.port)

    def last_line(self, component: str) -> str:
        with contextlib.suppress(OSError), (self.logs / f"{component}.log").open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            return message_of(log.read().decode(errors="replace").strip().rpartition("\n")[2])
        return ""

    def report(self, head: Status | None, reason: str) -> Report:
        """What `byways job list` shows for this workload, from its stored state and its head.

        `head` is the head process's status (None if gone), and `reason` explains it. Find them
        out before this call, so that a head which ends meanwhile has already stored its outcome.
        """
        record, state, cancelled = self.record(), self.state(), self.read("CANCELLED")
        completed = state.completed
        if completed is not None:
            status = Status.SUCCEEDED if state.exit_code == 0 else Status.FAILED
            reason = state.reason
        elif cancelled is not None:
            status, reason, completed = Status.CANCELLED, "", cancelled
        elif head is Status.RUNNING and state.ready and state.suspended:
            status, reason = Status.SUSPENDED, suspension.REASON
        elif head is Status.RUNNING:
            status = Status.RUNNING if state.ready else Status.PENDING
            reason = state.reason or ("" if state.ready else "starting")
        else:
            status = head or Status.FAILED
        workload = record.workload
        return Report(
            workload.name,
            status,
            workload.headless,
            self.size().slices,
            record.created,
            completed,
            state.exit_code,
            state.restarts,
            reason,
        )


def state_dir(settings: Workload) -> Path:
    return Path(settings.state_dir or Path.home() / DEFAULT_STATE_DIR)
