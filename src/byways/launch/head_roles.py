"""Runs the resource manager and the proxy of a workload whose workers are on other machines."""

import os
import socket
import time
from collections.abc import Callable, Sequence

from byways.base.address import Address
from byways.base.children import Child
from byways.base.errors import BywaysError
from byways.launch.local.head import Head
from byways.launch.spec.settings import MANAGER
from byways.protocol.resume import LAST_SNAPSHOT_SECONDS
from byways.transport.secret import TOKEN_VARIABLE
from byways.transport.sockets import LISTENER_VARIABLE, listen

_STOP_SECONDS = 3.0
_POLL_SECONDS = 1.0


class HeadRoles:
    """Runs the manager and the proxy on free ports, since several heads may share a machine."""

    def __init__(self, head: Head) -> None:
        self._head = head
        self._roles: dict[str, Child] = {}

    def start_manager(self, everywhere: str = "0.0.0.0") -> int:
        """Starts the resource manager, and returns its port."""
        with listen(Address(everywhere, 0)) as listener:
            self._spawn("rm", self._head.workload.cluster.arguments(MANAGER), listener)
            return Address.of(listener).port

    def start_proxy(self, arguments: Sequence[str]) -> Address:
        """Starts the proxy, and returns the address at which clients find it."""
        workload = self._head.workload
        bound = "0.0.0.0" if workload.expose else "127.0.0.1"
        with listen(Address(bound, 0)) as listener:
            flags = [f"--listen={bound}", *["--allow-anyone"] * workload.allow_anyone]
            self._spawn("proxy", [*arguments, *flags], listener)
            host = socket.gethostname() if workload.expose else bound
            return Address(host, Address.of(listener).port)

    def check(self) -> None:
        for name, role in self._roles.items():
            if role.poll() is not None:
                raise BywaysError(f"its {name} {role.fate}: {self._head.folder.last_line(name)}")

    def save(
        self, seconds: float = LAST_SNAPSHOT_SECONDS, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """With `--resume`, has the proxy store its last snapshot and exit, and waits for that.

        Call this while the workers still run. It waits up to `seconds`, and calls `meanwhile` about
        once a second.
        """
        if self._head.workload.resume is None or (proxy := self._roles.get("proxy")) is None:
            return
        deadline = time.monotonic() + seconds
        proxy.terminate()
        while not proxy.exits_within(_POLL_SECONDS) and time.monotonic() < deadline:
            meanwhile()

    def stop(self) -> None:
        """Ends the proxy and then the manager, so that the proxy reports no lost manager."""
        for role in reversed(self._roles.values()):
            role.end(_STOP_SECONDS)

    def _spawn(self, name: str, arguments: Sequence[str], listener: socket.socket) -> None:
        folder = self._head.folder
        environment = os.environ | {
            LISTENER_VARIABLE: str(listener.fileno()),
            TOKEN_VARIABLE: self._head.token or "",
        }
        log = folder.logs / f"{name}.log"
        arguments = [*arguments, f"--secret-file={folder.path}/secret"]
        self._roles[name] = Child(
            "byways", arguments, environment, inherited=[listener], stdout=log, stderr=log
        )
