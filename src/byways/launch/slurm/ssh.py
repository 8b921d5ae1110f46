"""Reaches a proxy that listens on its node's loopback, with one `ssh -W` for each connection."""

import shlex
import socket
from pathlib import PurePosixPath

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.launch.engine import require, run_tool
from byways.launch.local.folder import DEFAULT_STATE_DIR, Folder, State, decode
from byways.launch.login_shell import through_sh
from byways.launch.spec.workload import Workload
from byways.launch.stdio import StdioTunnel

_KEEPALIVE = ["-o", "ServerAliveInterval=15", "-o", "ServerAliveCountMax=4"]
_NOT_READY = "the workload is not ready: see `byways job list`"


class _Ssh(StdioTunnel):
    def __init__(self, settings: Workload) -> None:
        super().__init__()
        self._ssh = settings.ssh or ["ssh"]

    def _forward(self, proxy: Address, *flags: str) -> socket.socket:
        require(self._ssh[0], "install an SSH client, or name one with --ssh")
        forward = "-W", f"127.0.0.1:{proxy.port}", "--", proxy.host
        return self._spawn([*self._ssh, *flags, *_KEEPALIVE, *forward])


class SshTunnel(_Ssh):
    """A tunnel to a Slurm workload's proxy, from a machine that can read the workload's folder."""

    def __init__(self, settings: Workload, folder: Folder) -> None:
        super().__init__(settings)
        self._folder, self.token = folder, folder.read("token")

    def dial(self) -> socket.socket:
        if self._folder.read("READY") is None:
            raise BywaysError(_NOT_READY)
        proxy = self._folder.proxy()
        if proxy.host == socket.gethostname():
            return socket.create_connection(("127.0.0.1", proxy.port))
        return self._forward(proxy)


class ThroughLogin(_Ssh):
    """A tunnel through the login host, for a machine that has neither Slurm nor the shared disk."""

    def __init__(self, settings: Workload, name: str) -> None:
        super().__init__(settings)
        self._login = str(settings.login)
        self._path = PurePosixPath(settings.state_dir or DEFAULT_STATE_DIR, "slurm", name)
        self.token = self._ask("test ! -e token || cat token") or None

    def _ask(self, script: str) -> str:
        """Runs `script` on the login host. Returns the last line, which skips any greeting."""
        script = f"cd {shlex.quote(str(self._path))} && echo && {{ {script}; }}"
        command = [*self._ssh, "--", self._login, through_sh(script)]
        return run_tool(command).rpartition("\n")[2]

    def dial(self) -> socket.socket:
        text = self._ask("test ! -e READY || cat state.json")
        if not text:
            raise BywaysError(_NOT_READY)
        state = decode(text, State, f"{self._login}:{self._path}/state.json")
        return self._forward(Address(state.host, state.port), "-J", self._login)
