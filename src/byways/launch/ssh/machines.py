"""Runs commands on the machines of a hostfile, and checks that each can be a worker."""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from byways.base.errors import BywaysError
from byways.base.version import __version__
from byways.ifrt.versions import own_jaxlib
from byways.launch.engine import require
from byways.launch.local.folder import DEFAULT_STATE_DIR
from byways.launch.local.size import Machine
from byways.launch.login_shell import through_sh
from byways.launch.spec.workload import Workload
from byways.protocol.hardware import CUDA
from byways.transport.secret import LINK_VERSION

T = TypeVar("T")

ENVIRONMENT = f"{DEFAULT_STATE_DIR}/environment"
"""The virtual environment that `byways ssh setup` makes, relative to a machine's home folder."""
UNREACHABLE = 255
_OPTIONS = "BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=4"
LOGINS_AT_ONCE = 8
"""The most SSH logins under way at once.

By default sshd starts to drop logins when 10 are under way, and a jump host sees them all.
"""
_CHECK_SECONDS = 90.0
_SETUP = "run `byways ssh setup`, or name its Python with --python"
_PROBE = "import os, sys; print(); print(os.access(sys.argv[1], os.R_OK | os.W_OK | os.X_OK))"


def python_command(settings: Workload, host: str, *arguments: str, own: bool = True) -> list[str]:
    """The `ssh` command that runs Python with `arguments` on `host`.

    With `own`, that is the Python that has Byways, and otherwise the machine's `python3`.
    """
    python = (settings.python if own else None) or "python3"
    quoted = (
        f'"$HOME"/{shlex.quote(python[2:])}' if python.startswith("~/") else shlex.quote(python)
    )
    script = f"echo; p={quoted}; "  # The first output shows that the login is over.
    if own and not settings.python:
        script += (
            f'test -x "$HOME/{ENVIRONMENT}/bin/python" && p="$HOME/{ENVIRONMENT}/bin/python"; '
        )
    remote = through_sh(f'{script}exec "$p" {shlex.join(arguments)}')
    options = [f"-o{option}" for option in _OPTIONS]
    return [*(settings.ssh or ["ssh"]), "-T", *options, "--", host, remote]


def last_line_of(command: Sequence[str], seconds: float, stdin: bytes = b"") -> str:
    """Runs `command` and returns its last line, since a login shell may print a greeting first."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise BywaysError(f"it did not finish in {seconds:g} s") from None
    lines = (done.stderr if done.returncode else done.stdout).decode(errors="replace").splitlines()
    last = lines[-1].strip() if lines else f"status {done.returncode}"
    if done.returncode == UNREACHABLE:
        raise BywaysError(f"{last} (`ssh` to it must work with no prompt)")
    if done.returncode:
        raise BywaysError(last)
    return last


def on_each(
    settings: Workload, machines: Sequence[Machine], work: Callable[[Machine], T]
) -> list[T]:
    """Runs `work` for all machines in parallel. If any fail, raises one error that names them."""
    require((settings.ssh or ["ssh"])[0], "install an SSH client, or name one with --ssh")
    with ThreadPoolExecutor(LOGINS_AT_ONCE) as pool:
        futures = [pool.submit(work, machine) for machine in machines]
    errors = zip(machines, (future.exception() for future in futures), strict=True)
    if problems := [
        f"\n  {machine.host}: {e}" for machine, e in errors if isinstance(e, BywaysError)
    ]:
        raise BywaysError(
            f"{len(problems)} of {len(machines)} machines cannot be used:" + "".join(problems)
        )
    return [future.result() for future in futures]


def check_machines(settings: Workload, groups: list[list[Machine]]) -> list[list[Machine]]:
    """Checks that each machine can be a worker. Returns them with `devices` and `head` set."""

    def check(machine: Machine) -> Machine:
        command = python_command(
            settings, machine.host, "-Pm", "byways.launch.ssh.keeper", "describe"
        )
        try:
            found = json.loads(last_line_of(command, _CHECK_SECONDS))
        except (BywaysError, ValueError) as error:
            remedy = f": {_SETUP}" * ("no prompt" not in str(error))
            raise BywaysError(f"{error}{remedy}") from None
        theirs, ours = found["versions"], [__version__, LINK_VERSION, own_jaxlib()]
        if theirs != ours:
            text = "Byways {} (link {}) and jaxlib {}"
            raise BywaysError(f"it has {text.format(*theirs)}, not {text.format(*ours)}: {_SETUP}")
        on_gpus = settings.platform == CUDA
        if on_gpus and found["gpus"] < (machine.devices or 1):
            raise BywaysError(
                f"nvidia-smi shows {found['gpus']} GPUs there, not {machine.devices or 1}"
            )
        devices = machine.devices or (found["gpus"] if on_gpus else 1)
        return Machine(machine.host, devices, settings.head_address or found["head"])

    machines = [machine for group in groups for machine in group]
    checked = iter(on_each(settings, machines, check))
    if folder := settings.resume_folder:
        _check_shared(settings, machines, folder)
    return [[next(checked) for _ in group] for group in groups]


def _check_shared(settings: Workload, machines: Sequence[Machine], folder: str) -> None:
    """Raises unless every machine shares the `--resume` folder with this one, and can write it.

    The test is a private temporary folder, made in `folder` or its nearest existing parent.
    """
    nearest = next(path for path in (Path(folder), *Path(folder).parents) if os.path.exists(path))
    try:
        probe = tempfile.TemporaryDirectory(prefix=".byways-", dir=nearest)
    except OSError as error:
        raise BywaysError(f"--resume: cannot write in {nearest}: {error.strerror}") from None

    def check(machine: Machine) -> None:
        command = python_command(settings, machine.host, "-Ic", _PROBE, probe.name)
        if last_line_of(command, _CHECK_SECONDS) != "True":
            raise BywaysError(
                f"it does not share {folder} with this machine, as the same user: give --resume "
                "a folder that they all mount at the same path, or a bucket"
            )

    with probe:
        on_each(settings, machines, check)
