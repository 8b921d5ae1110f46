"""Reaches a proxy that listens on its pod's loopback, with one `kubectl exec` a connection.

`kubectl port-forward` would open a port that serves every user of this machine.
"""

import base64
import contextlib
import socket
import tempfile
from typing import Any

from byways.base.address import PROXY_PORT, Address
from byways.base.errors import BywaysError
from byways.launch.kubernetes import status
from byways.launch.kubernetes.kubectl import Kubectl
from byways.launch.kubernetes.objects import COMPONENT_LABEL, HEAD, PROXY_CONTAINER, WORKLOAD_LABEL
from byways.launch.stdio import StdioTunnel
from byways.observe import remote

_OPEN_SECONDS = 30.0
_PROXY = Address("127.0.0.1", PROXY_PORT)
# This script runs in the proxy's container, whose Byways may differ, so it imports none of Byways.
# It writes a zero byte once it has connected, and then copies both ways until the proxy closes.
_COPIER = f"""
import os, socket, threading
proxy = socket.create_connection({tuple(_PROXY)})
proxy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
def copy(source, sink):
    while data := memoryview(os.read(source, 1 << 16)):
        while data:
            data = data[os.write(sink, data):]
def upload():
    try:
        copy(0, proxy.fileno())
    finally:
        proxy.shutdown(socket.SHUT_WR)
os.write(1, bytes(1))
threading.Thread(target=upload, daemon=True).start()
copy(proxy.fileno(), 1)
"""


def _await_copier(sock: socket.socket) -> bool:
    """Waits for the zero byte that the script in the pod sends once it has reached the proxy.

    Returns whether that byte came. Earlier output, as from a wrapper around Python, is skipped.
    """
    sock.settimeout(_OPEN_SECONDS)
    with contextlib.suppress(OSError):
        while byte := sock.recv(1):
            if byte == b"\0":
                return True
    return False


class ExecTunnel(StdioTunnel):
    """Connects to a workload's proxy by running a small copying script in the proxy's container."""

    def __init__(self, kubectl: Kubectl, name: str) -> None:
        super().__init__()
        self._kubectl, self._name = kubectl, name
        secret = kubectl.get("secret", f"{name}-byways") or {}
        self.token = base64.b64decode(secret.get("data", {}).get("token", "")).decode() or None

    def dial(self) -> socket.socket:
        command = self._command()
        with tempfile.TemporaryFile() as errors:
            # In its own session, kubectl does not get the Ctrl-C that is for the user's program.
            sock = self._spawn(command, stderr=errors, own_session=True)
            if _await_copier(sock):
                return sock
            sock.close()
            errors.seek(0)
            complaint = errors.read().decode(errors="replace").strip()[-3000:] or "no answer"
        if "pods/exec" in complaint:
            complaint += ". Ask for the namespace's edit role, or for get and create on pods/exec"
        raise BywaysError(f"kubectl exec did not reach the proxy of {self._name}: {complaint}")

    def ask(self, path: str, body: Any) -> dict[str, Any]:
        return remote.call(_PROXY, self.token, path, body, self.dial)

    def _command(self) -> list[str]:
        selector = f"{WORKLOAD_LABEL}={self._name},{COMPONENT_LABEL}={HEAD}"
        pods = [pod for pod in self._kubectl.find("pods", selector) if status.is_ready(pod)]
        if not pods:
            raise BywaysError("the workload's head is not running: see `byways job list`")
        name, spec = pods[0]["metadata"]["name"], pods[0]["spec"]
        containers = {c["name"]: c for c in [*spec["containers"], *spec.get("initContainers", [])]}
        python = containers[PROXY_CONTAINER]["command"][0]
        where = f"pod/{name}", f"--container={PROXY_CONTAINER}"
        return self._kubectl.command("exec", "--stdin", *where, "--", python, "-ISc", _COPIER)
