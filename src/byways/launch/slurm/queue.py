"""Submits, lists and cancels Slurm jobs, through Slurm's own commands."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from byways.base.errors import BywaysError
from byways.launch.engine import require, run_tool

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
_USABLE = re.compile(r"(idle|mixed|allocated|completing|planned|reserved)[~#%!+-]?")


class Job(NamedTuple):
    """A Slurm job, as `squeue` lists it."""

    id: str
    state: str
    reason: str
    name: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def why(self) -> str:
        return self.state if self.reason in ("None", "") else f"{self.state} ({self.reason})"


class Partition(NamedTuple):
    """A Slurm partition and its nodes, as `sinfo` lists them."""

    name: str
    default: bool
    availability: str
    nodes: dict[str, str]
    """Maps each node's name to its Slurm state, such as "idle"."""

    @property
    def usable(self) -> int:
        return sum(_USABLE.fullmatch(state) is not None for state in self.nodes.values())


def slurm(*command: str) -> str:
    require(command[0], "run this on a login host of the Slurm cluster")
    # An enclosing job's variables would affect the jobs submitted here, and SQUEUE_* hides jobs.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("SLURM_CONF", "SLURM_JWT"))
        or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_"))
    }
    return run_tool(command, env=environment)


def submit(command: Sequence[str]) -> str:
    return slurm(*command).split()[-1].partition(";")[0]


def jobs(*names: str) -> list[Job]:
    """This user's jobs, including recently ended ones. `names`, if given, selects among them."""
    only = [f"--name={','.join(names)}"] if names else []
    user = f"--user={os.getuid()}"
    lines = slurm("squeue", "--noheader", "--all", "--states=all", user, "-o%i|%T|%r|%j", *only)
    return [Job(*line.split("|", 3)) for line in lines.splitlines() if line.count("|") >= 3]


def latest(found: Iterable[Job]) -> dict[str, Job]:
    """The current job of each name. Slurm lists ended jobs for a while, beside their successors."""
    return {job.name: job for job in sorted(found, key=lambda j: (not j.ended, len(j.id), j.id))}


def is_running(name: str) -> bool:
    return any(job.state == "RUNNING" for job in jobs(name))


def cancel(*names: str) -> None:
    if ids := [job.id for job in jobs(*names) if not job.ended]:
        slurm("scancel", "--quiet", *ids)


def partitions() -> dict[str, Partition]:
    found: dict[str, Partition] = {}
    for line in slurm("sinfo", "--noheader", "--all", "--Node", "-o%P|%a|%N|%T").splitlines():
        marked, availability, node, state = line.split("|")
        name = marked.removesuffix("*")
        found.setdefault(name, Partition(name, marked != name, availability, {}))
        found[name].nodes[node] = state
    return found


def choose_partitions(flag: str, names: str | None, known: dict[str, Partition]) -> list[Partition]:
    choices = ", ".join(known) or "none"
    chosen = names.split(",") if names else [p.name for p in known.values() if p.default]
    if not chosen:
        raise BywaysError(f"the cluster has no default partition: give {flag} (it has {choices})")
    for name in chosen:
        if name not in known:
            raise BywaysError(f"{flag}: there is no partition {name} (the cluster has {choices})")
    return [known[name] for name in chosen]
