"""The `sbatch` commands of a workload. No text of the user's passes through a shell."""

import math
import shlex
from pathlib import Path

from byways.base.sizes import parse_size
from byways.launch.local.folder import Folder, Record, first_size
from byways.launch.slurm.time_limits import HEAD_SIGNAL, head_lead
from byways.protocol.hardware import CUDA

# xpk's levels. Slurm lets users only lower their priority, so the highest is the usual one.
_NICE = {"very-high": 0, "high": 100, "medium": 200, "low": 300, "very-low": 400}
ENDED_STATUS = 3
"""The exit status of every Byways job on Slurm that does not succeed.

Some clusters, such as those from Google's guide, requeue a job without end if it exits with 1, 2 or
a signal's status. Byways' jobs ask for a requeue when they want one.
"""


class Commands:
    """Builds the names and `sbatch` command lines of one workload's Slurm jobs."""

    def __init__(self, record: Record, folder: Path) -> None:
        self._workload, self._folder, self._run = record.workload, folder, record.run
        self.head_name, self.sweep_name = self._name("head"), self._name("sweep")

    @property
    def slice_names(self) -> dict[int, str]:
        """Maps the number of each current slice, spares included, to the name of its Slurm job."""
        folder = Folder(self._folder)
        size = folder.size() if folder.read("size.json") else first_size(self._workload)
        return {index: self.slice_name(index) for index in size.physical}

    @property
    def names(self) -> list[str]:
        return [self.head_name, self.sweep_name, *self.slice_names.values()]

    def slice_name(self, index: int) -> str:
        return self._name(f"slice-{index}")

    def head(self) -> list[str]:
        workload = self._workload
        resumes = workload.resume is not None
        flags = [
            "--nodes=1",
            "--requeue" if workload.max_restarts or resumes else "--no-requeue",
            *[f"--signal=B:{HEAD_SIGNAL.name.removeprefix('SIG')}@{head_lead(workload)}"] * resumes,
            *_given(partition=workload.head_partition, time=workload.time_limit),
            *workload.head_sbatch,
        ]
        return self._sbatch(self.head_name, "head", flags, "head")

    def slice(self, index: int) -> list[str]:
        workload = self._workload
        memory = (
            workload.worker_memory and f"{math.ceil(parse_size(workload.worker_memory) / 2**20)}M"
        )

        def unless_given(*beginnings: str) -> bool:
            return not any(flag.startswith(beginnings) for flag in workload.slice_sbatch)

        whole = not workload.worker_cpus and unless_given("--mem=", "--mem-per")
        gpus = ":".join(filter(None, ("gpu", workload.gpu_type, str(workload.shape.devices))))
        flags = [
            f"--nodes={workload.shape.hosts}",
            "--ntasks-per-node=1",
            "--requeue",
            *[f"--signal=TERM@{math.ceil(workload.preemption_grace)}"] * workload.repairs,
            f"--cpus-per-task={workload.worker_cpus}" if workload.worker_cpus else "--exclusive",
            *_given(mem=memory or "0" * whole),
            *[f"--gres={gpus}"] * (workload.platform == CUDA and unless_given("--gres", "--gpus")),
            *_given(partition=workload.partition, time=workload.time_limit),
            *workload.slice_sbatch,
        ]
        return self._sbatch(self.slice_name(index), f"slice-{index}", flags, "slice", str(index))

    def sweep(self, head_id: str) -> list[str]:
        """The `sbatch` command of a cleanup job, which cancels the slices if the head's job dies.

        A head that exits cleanly cancels this job.
        """
        flags = [
            "--nodes=1",
            *_given(partition=self._workload.head_partition),
            *self._workload.head_sbatch,
            "--time=5",
            f"--dependency=afterany:{head_id}",
        ]
        return self._sbatch(self.sweep_name, "head", flags, "sweep")

    def _name(self, part: str) -> str:
        return f"{self._workload.name}-{part}.{self._run}"

    def _sbatch(self, name: str, log: str, flags: list[str], part: str, *rest: str) -> list[str]:
        workload = self._workload
        level = workload.priority
        priority = _given(nice=str(_NICE[level])) if level in _NICE else _given(qos=level)
        program = [str(workload.python), "-Pm", "byways.launch.slurm", part, str(self._folder)]
        trial = shlex.join([program[0], "-Pc", "import byways.launch.slurm"])
        return [
            *("sbatch", "--parsable", "--export=ALL", "--open-mode=append"),
            *_given(account=workload.account),
            *priority,
            *flags,
            f"--job-name={name}",
            f"--chdir={self._folder}",
            f"--output={self._folder}/logs/{log}.log",
            f"--wrap={trial} || exit {ENDED_STATUS}; exec {shlex.join([*program, *rest])}",
        ]


def _given(**values: str | None) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value]
