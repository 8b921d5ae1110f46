"""Installs the same Byways, jax and requirements on every machine of a hostfile."""

import hashlib
import importlib.metadata
import io
import json
import tarfile
from collections.abc import Sequence
from pathlib import Path

from byways.launch.engine import own_source
from byways.launch.local.size import Machine
from byways.launch.spec.workload import Workload
from byways.launch.ssh.machines import ENVIRONMENT, last_line_of, on_each, python_command
from byways.protocol.hardware import CUDA

ENVIRONMENT_FORMAT = 1
_INSTALL_SECONDS = 3600.0
_PROJECT_FILES = "pyproject.toml", "README.md", "LICENSE", "src"
# This script runs on the machine's own Python, which may be too old to import Byways.
_SCRIPT = """
import json, os, pathlib, shutil, subprocess, sys, tempfile
if sys.version_info < (3, 11):
    sys.exit("its python3 is %d.%d, and Byways needs 3.11" % sys.version_info[:2])
path, recipe, force = pathlib.Path.home() / sys.argv[1], sys.argv[2], sys.argv[3] == "True"
marker, data = path / "byways-environment.json", sys.stdin.buffer.read()
if not force and marker.exists() and marker.read_text() == recipe:
    print("\\nup to date")
    sys.exit()
def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    if done.returncode:
        sys.exit(" ".join(done.stdout.decode(errors="replace").split())[-600:])
with tempfile.TemporaryDirectory() as folder:
    run("tar", "-xC", folder, input=data)
    if not (path / "bin/pip").exists():
        run(sys.executable, "-m", "venv", str(path))
    pip = str(path / "bin/python"), "-m", "pip"
    run(*pip, "uninstall", "--yes", "byways")
    run(*pip, "install", "--constraint=pins.txt", *json.loads(recipe)["install"], cwd=folder)
marker.write_text(recipe)
print("\\ninstalled in", path)
"""


def _files(source: str, requirements: Sequence[Path]) -> tuple[str, dict[str, bytes]]:
    """Returns pip's argument for installing Byways, and the files to copy to each machine."""
    pins = "".join(f"{name}=={importlib.metadata.version(name)}\n" for name in ("jax", "jaxlib"))
    files = {"pins.txt": pins.encode()}
    files |= {f"requirements-{n}.txt": path.read_bytes() for n, path in enumerate(requirements)}
    if (root := Path(source)).is_file():
        return f"./{root.name}", files | {root.name: root.read_bytes()}
    if not root.is_dir():
        return source, files
    for name in _PROJECT_FILES:
        for path in sorted([root / name, *(root / name).rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                files[f"source/{path.relative_to(root)}"] = path.read_bytes()
    return "./source", files


def set_up(
    settings: Workload,
    machines: Sequence[Machine],
    source: str | None,
    packages: Sequence[str],
    requirements: Sequence[Path],
    force: bool,
) -> list[str]:
    """Installs on each machine that is not up to date. Returns a line of outcome for each."""
    wanted, files = _files(source or own_source(), requirements)
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size, entry.mtime = len(data), 1 << 30
            tar.addfile(entry, io.BytesIO(data))
    install = [
        wanted + "[cuda]" * (settings.platform == CUDA and wanted.startswith("./")),
        *packages,
    ]
    install += [f"--requirement={name}" for name in files if name.startswith("requirements-")]
    digest = hashlib.sha256(data := archive.getvalue()).hexdigest()
    recipe = json.dumps({"format": ENVIRONMENT_FORMAT, "install": install, "files": digest})

    def install_on(machine: Machine) -> str:
        arguments = "-c", _SCRIPT, ENVIRONMENT, recipe, str(force)
        command = python_command(settings, machine.host, *arguments, own=False)
        return f"{machine.host}: {last_line_of(command, _INSTALL_SECONDS, data)}"

    return on_each(settings, machines, install_on)
