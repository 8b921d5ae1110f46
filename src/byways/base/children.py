"""Starting child processes. A `Child` or a `Command` ends with its parent, however that ends.

The kernel watches the thread that starts such a child, and not that thread's process. So start it
from a thread that lasts as long as the child should.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from byways.base import process
from byways.base.process import END_SIGNAL, FORWARDED, shell_status

Output = Path | IO[Any] | int | None
"""A child's output: a file to append to, or what `subprocess` takes. None shares the parent's."""


def module_command(module: str, *arguments: str) -> list[str]:
    """The command that runs a Byways module, without importing from the working directory."""
    return [sys.executable, "-Pm", module, *arguments]


def fate_of(code: int) -> str:
    """How a process ended, in words that can follow the process's name in a sentence."""
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


class Process(subprocess.Popen[bytes]):
    """A subprocess that runs any program.

    The subprocess outlives a parent that is killed, unless it is a `Child` or a `Command`.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        *,
        inherited: Sequence[socket.socket | IO[Any]] = (),
        stdin: int | None = subprocess.DEVNULL,
        stdout: Output = None,
        stderr: Output = None,
        cwd: str | None = None,
        own_session: bool = False,
    ) -> None:
        """Start `command`. The `inherited` files keep their descriptor numbers in the child.

        With `own_session`, the child is in a session of its own, so Ctrl-C does not reach it.
        """
        with contextlib.ExitStack() as stack:
            out, err = (
                stack.enter_context(output.open("ab")) if isinstance(output, Path) else output
                for output in (stdout, stderr)
            )
            super().__init__(
                command,
                env=env,
                pass_fds=[file.fileno() for file in inherited],
                stdin=stdin,
                stdout=out,
                stderr=err,
                cwd=cwd,
                start_new_session=own_session,
            )

    @property
    def fate(self) -> str:
        return fate_of(self.returncode)

    def exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        return self.returncode is not None

    def end(self, patience: float = 0.0) -> None:
        """Kill the child and wait for its exit.

        With `patience`, first send SIGTERM, and give the child that many seconds to exit.
        """
        if patience:
            self.terminate()
            self.exits_within(patience)
        self._force()
        self.wait()

    def _force(self) -> None:
        self.kill()


class Child(Process):
    """A child process that runs a Byways module, which must call `process.end_with_parent`."""

    def __init__(
        self, module: str, arguments: Sequence[str], env: Mapping[str, str], **options: Any
    ) -> None:
        env = {**env, process.PARENT_VARIABLE: str(os.getpid())}
        super().__init__(module_command(module, *arguments), env, **options)


class Command(Child):
    """A user's command, run under `guard.py`, which also ends whatever the command has started."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], **options: Any) -> None:
        super().__init__("byways.base.guard", command, env, **options)

    @classmethod
    def in_foreground(cls, command: Sequence[str], env: Mapping[str, str]) -> "Command":
        """Run `command` with our standard streams, and forward signals to it. Main thread only."""
        child = cls(command, env, stdin=None)
        for signum in FORWARDED:
            signal.signal(signum, lambda number, _: child.send_signal(number))
        return child

    def status(self) -> int:
        """Waits for the program's exit status, as a shell would give it."""
        # A blocking wait would not run the handler of a signal that another thread has caught.
        while not self.exits_within(1.0):
            pass
        return shell_status(self.returncode)

    def _force(self) -> None:
        self.send_signal(END_SIGNAL)
