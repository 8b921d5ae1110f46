"""The way to a workload's proxy, through `kubectl port-forward`."""

import base64
import contextlib
import re
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from byways.base.address import PROXY_PORT, Address
from byways.base.errors import BywaysError
from byways.base.logs import tell
from byways.launch.engine import Tunnel
from byways.launch.kubernetes import manifests as m
from byways.launch.kubernetes import status
from byways.launch.kubernetes.kubectl import Kubectl

_OPEN_SECONDS = 30.0


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.wait()


def _answers(connection: socket.socket) -> bool:
    """Whether a proxy answers on this connection, which is used up."""
    with connection, connection.makefile("rb") as reply:
        connection.settimeout(_OPEN_SECONDS)
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        return reply.read().startswith(b"HTTP/")


class PortForward(Tunnel):
    def __init__(self, kubectl: Kubectl, name: str) -> None:
        self._kubectl, self._name = kubectl, name
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._port, self._closed = 0, False
        secret = kubectl.get("secret", f"{name}-byways") or {}
        self.token = base64.b64decode(secret.get("data", {}).get("token", "")).decode() or None

    def dial(self) -> socket.socket:
        return socket.create_connection(self.address())

    def address(self) -> Address:
        with self._lock:
            if self._closed:
                raise BywaysError("the tunnel is closed")
            if not self._works():
                self._open()
            return Address("127.0.0.1", self._port)

    def _works(self) -> bool:
        """kubectl learns that its pod is gone only by failing a connection: let that be ours."""
        if self._child is None:
            return False
        with contextlib.suppress(OSError):
            if self._child.poll() is None and _answers(
                socket.create_connection(("127.0.0.1", self._port))
            ):
                return True
        tell("the port-forward has dropped: opening it again")
        _end(self._child)
        self._child = None
        return False

    def _open(self) -> None:
        selector = f"{m.WORKLOAD_LABEL}={self._name},{m.COMPONENT_LABEL}={m.HEAD}"
        pods = [pod for pod in self._kubectl.find("pods", selector) if status.is_ready(pod)]
        if not pods:
            raise BywaysError("the workload's head is not running: see `byways job list`")
        pod = f"pod/{pods[0]['metadata']['name']}"
        command = self._kubectl.command(
            "port-forward", "--address=127.0.0.1", pod, f":{PROXY_PORT}"
        )
        with tempfile.NamedTemporaryFile("ab") as output:
            # In a session of its own, since Ctrl-C is for the user's program.
            child = self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            deadline = time.monotonic() + _OPEN_SECONDS
            while True:
                ended = child.poll() is not None or time.monotonic() > deadline
                text = Path(output.name).read_text(errors="replace")
                if match := re.search(r"Forwarding from 127\.0\.0\.1:([0-9]+) ", text):
                    self._port = int(match[1])
                    return
                if ended:
                    _end(child)
                    self._child = None
                    raise BywaysError(f"kubectl port-forward failed: {text.strip() or 'no answer'}")
                time.sleep(0.05)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child is not None:
                _end(self._child)
