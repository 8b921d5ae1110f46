"""The Python environment that every node shares, and a check of the partitions."""

import fcntl
import hashlib
import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from byways.base.errors import BywaysError
from byways.base.files import write_atomically
from byways.base.version import __version__
from byways.launch.engine import own_source, run_tool
from byways.launch.local.folder import state_dir
from byways.launch.slurm import queue
from byways.launch.spec.workload import Workload

ENVIRONMENT_FORMAT = 1
_MARKER = "byways-environment.json"
_INSTALL_SECONDS = 3600.0
_NODE_WAIT_SECONDS = 30


def _environment(settings: Workload) -> Path:
    return state_dir(settings) / "environment"


def shared_python(settings: Workload) -> str | None:
    path = _environment(settings)
    return str(path / "bin" / "python") if (path / _MARKER).exists() else None


def build(
    settings: Workload,
    source: str | None,
    packages: Sequence[str],
    requirements: Sequence[Path],
    force: bool,
) -> Iterator[str]:
    """Builds the shared environment unless it is up to date. Yields messages for the user."""
    path = _environment(settings)
    python = str(path / "bin" / "python")
    wanted = [source or own_source(), *packages]
    wanted += [f"--requirement={file.absolute()}" for file in requirements]
    contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in requirements]
    recipe = {"format": ENVIRONMENT_FORMAT, "byways": __version__, "install": wanted + contents}
    path.mkdir(parents=True, exist_ok=True)
    with (path / ".building").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        marker = path / _MARKER
        if not force and marker.exists() and marker.read_text() == json.dumps(recipe):
            yield f"{path} is up to date"
            return
        yield f"installing {' '.join(wanted)} in {path}"
        fast = shutil.which("uv")
        if not marker.exists():
            run_tool([sys.executable, "-m", "venv", *["--without-pip"] * bool(fast), str(path)])
        if fast:
            install = [fast, "pip", "install", f"--python={python}", "--reinstall-package=byways"]
        else:
            run_tool([python, "-m", "ensurepip"])
            install = [python, "-m", "pip", "install"]
        run_tool([*install, *wanted], timeout=_INSTALL_SECONDS)
        write_atomically(marker, json.dumps(recipe))


def trouble(partition: queue.Partition) -> str | None:
    if partition.availability != "up":
        return f"partition {partition.name} is {partition.availability}"
    if partition.usable < len(partition.nodes):
        counts = Counter(partition.nodes.values())
        states = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
        return f"partition {partition.name} has nodes out of service ({states}; see `sinfo -R`)"
    return None


def chosen_partitions(settings: Workload) -> list[queue.Partition]:
    known = queue.partitions()
    chosen = queue.choose_partitions("--head-partition", settings.head_partition, known)
    chosen += queue.choose_partitions("--partition", settings.partition, known)
    return list({partition.name: partition for partition in chosen}.values())


def check(settings: Workload, partition: queue.Partition) -> str:
    """Checks that a node of `partition` can run the shared Python and see the state folder.

    Returns a summary for the user, or raises with the remedy.
    """
    problem = trouble(partition)
    if partition.availability != "up" or not partition.usable:
        raise BywaysError(f"{problem}: choose another, or ask the cluster's operator")
    summary = problem or f"partition {partition.name} is up, with {len(partition.nodes)} nodes"
    python, folder = settings.python or shared_python(settings), state_dir(settings)
    folder.mkdir(parents=True, exist_ok=True)
    script = (
        "import byways, jaxlib, os, socket, sys; os.stat(sys.argv[1]); print(socket.gethostname())"
    )
    try:
        node = queue.slurm(
            *("srun", f"--partition={partition.name}", "--nodes=1", "--time=2", "--chdir=/"),
            *[f"--account={settings.account}"] * bool(settings.account),
            f"--immediate={_NODE_WAIT_SECONDS}",
            *(str(python), "-Pc", script, str(folder)),
        )
    except BywaysError as error:
        if "Unable to allocate resources" in str(error):
            return f"{summary}; not tried, since Slurm gave no node ({error})"
        raise BywaysError(
            f"a node of partition {partition.name} cannot run {python} or see {folder}. Put "
            f"--state-dir, and the Python that runs this command, on a shared disk. {error}"
        ) from None
    return f"{summary}; {node.strip()} runs the environment"
