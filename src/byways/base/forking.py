"""Starting a module as a fork of a template: a process that has imported what that module needs.

A fork belongs to whoever asked for it, and survives the template. The owner holds one end of a
socket pair, the fork's *owner socket* (`line`). The kernel kills the fork when that end closes.
"""

import contextlib
import json
import os
import select
import socket
import struct
import subprocess
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from byways.base.children import Child, fate_of
from byways.base.process import END_SIGNAL

TEMPLATE_VARIABLE = "BYWAYS_TEMPLATE_FD"
REPORT = struct.Struct("ci")
"""The format of a message on a fork's owner socket: `PID` or `EXIT_CODE`, and then that number."""
PID, EXIT_CODE = b"p", b"x"
_ROOM_FOR_COMMAND = " " * 512
_ASK_SECONDS = 120.0
_END_SECONDS = 1.0


_owner_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_owner_sockets() -> None:
    """In a child that the user's program has forked, close the inherited owner sockets.

    The template's forks would otherwise stay alive for as long as that child does.
    """
    for line in list(_owner_sockets):
        line.close()


os.register_at_fork(after_in_child=_close_owner_sockets)


class Fork:
    """A handle on a process that the template process was asked to fork.

    The request may still be queued, so the process may not exist yet.
    """

    def __init__(self, line: socket.socket) -> None:
        self._line, self._reports = line, dict[bytes, int]()
        self._reading, self._waiting = threading.Lock(), threading.Lock()
        self._ended = False
        _owner_sockets.add(line)

    @property
    def pid(self) -> int | None:
        self._read()
        return self._reports.get(PID)

    @property
    def fate(self) -> str:
        if EXIT_CODE in self._reports:
            return fate_of(self._reports[EXIT_CODE])
        return "has ended" if PID in self._reports else "could not be started"

    def kill(self) -> None:
        with self._reading, contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def wait(self, timeout: float | None = None) -> None:
        """Wait up to `timeout` seconds for the fork to end, which closes its socket to the
        owner."""
        with self._waiting:
            if not self._ended:
                poller = select.poll()
                poller.register(self._line, select.POLLRDHUP)
                if poller.poll(None if timeout is None else timeout * 1000):
                    self._read()
                    with self._reading:
                        self._ended = True
                        self._line.close()

    def end(self) -> None:
        """Kill the fork. Waits only briefly, since the template may be busy or stopped."""
        self.kill()
        if self.pid is not None:
            self.wait(_END_SECONDS)
        with self._waiting, self._reading:
            self._ended = True
            self._line.close()

    def _read(self) -> None:
        with self._reading, contextlib.suppress(OSError):
            self._reports.update(
                REPORT.iter_unpack(self._line.recv(2 * REPORT.size, socket.MSG_DONTWAIT))
            )


class Template:
    """A connection to the template: a process that has done the slow imports, and forks on request.

    Requests queue on the socket while the template starts.
    """

    def __init__(self, requests: socket.socket) -> None:
        self.requests = requests
        requests.settimeout(_ASK_SECONDS)

    @classmethod
    def inherited(cls) -> "Template | None":
        """The way to a process that has imported jax and forks children on request.

        It is None unless this process's launcher has passed one on.
        """
        descriptor = os.environ.pop(TEMPLATE_VARIABLE, None)
        if descriptor is None:
            return None
        os.set_inheritable(int(descriptor), False)
        return cls(socket.socket(fileno=int(descriptor)))

    def fork(
        self,
        module: str,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        *,
        stdin: int | None = None,
        stderr: Path | None = None,
    ) -> Fork:
        """Fork `module`, with the template's environment plus `variables`.

        The fork appends its standard error to the file `stderr`, or else shares this process's.
        """
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            fork = Fork(ours)
            descriptors = [
                stack.enter_context(theirs).fileno(),
                stack.enter_context(open(os.devnull)).fileno() if stdin is None else stdin,
                2 if stderr is None else stack.enter_context(stderr.open("ab")).fileno(),
            ]
            # Unlike MessagePack, JSON keeps paths and variables that are not UTF-8.
            request = json.dumps([module, list(arguments), dict(variables)]).encode()
            socket.send_fds(self.requests, [request], descriptors)
            on_failure.pop_all()
        return fork


class OwnTemplate(Template):
    """A template that runs as a child of this process, and can be restarted on the same socket."""

    def __init__(self) -> None:
        ours, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        super().__init__(ours)

    def start(self, module: str, env: Mapping[str, str], stderr: Path | None) -> Child:
        """Start the template's process. `module` must call `template.serve`."""
        return _TemplateProcess(
            module,
            [_ROOM_FOR_COMMAND],
            env,
            stdin=self._theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            own_session=True,
        )

    def refuse_waiting(self) -> None:
        """Fail the forks that are queued for a template that has ended, and may never restart."""
        with contextlib.suppress(BlockingIOError):
            while self._theirs.recv(1, socket.MSG_DONTWAIT):
                pass

    def close(self) -> None:
        self.requests.close()
        self._theirs.close()


class _TemplateProcess(Child):
    def terminate(self) -> None:
        """Have the template end its forks and then exit, so that it leaves none to be reaped."""
        self.send_signal(END_SIGNAL)
