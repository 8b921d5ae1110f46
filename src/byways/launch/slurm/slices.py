"""A slice's job: one worker on each node, and a requeue when any of them dies."""

import logging
import os

from byways.base.children import Process, module_command
from byways.base.errors import BywaysError
from byways.launch.local.folder import Folder
from byways.launch.local.head import abandon
from byways.launch.slurm import queue, time_limits
from byways.launch.slurm.commands import Commands
from byways.launch.spec.settings import WORKER

logger = logging.getLogger(__name__)

_FIRST_ASK_SECONDS, _MAX_ASK_SECONDS = 2.0, 30.0
_USAGE_ERROR = 2
# Workers that fail this often before the workload was ever ready will not get better.
_MAX_FALSE_STARTS = 3


def sweep(folder: Folder) -> int:
    commands = Commands(folder.record(), folder.path)
    logger.info("the head has ended: ending the slices")
    folder.withdraw()
    queue.cancel(commands.sweep_name, *commands.slice_names.values())
    return 0


def _head_has_ended(commands: Commands) -> bool:
    try:
        jobs = queue.jobs(commands.head_name)
    except BywaysError as error:
        logger.warning("%s", error)
        return False
    return all(job.ended or job.state in ("PENDING", "COMPLETING") for job in jobs)


def run_slice(folder: Folder, index: int) -> int:
    record = folder.record()
    workload, commands = record.workload, Commands(record, folder.path)
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    used_up = f"it has used --max-slice-restarts {workload.max_slice_restarts}"
    if _head_has_ended(commands):
        return sweep(folder)
    if restarts > workload.max_slice_restarts:  # Slurm itself requeues after a node's failure.
        abandon(folder, index, used_up)
        raise BywaysError(used_up)
    logger.info("start %d, on %s", restarts + 1, os.environ.get("SLURM_JOB_NODELIST"))
    workers = Process(
        [
            *("srun", "--kill-on-bad-exit=1", "--export=ALL", "--open-mode=append"),
            *[f"--cpus-per-task={workload.worker_cpus}"] * bool(workload.worker_cpus),
            f"--output={folder.logs}/worker-{index}-%t.log",
            *("sh", "-c", 'exec "$@" --host="$SLURM_PROCID"', "sh"),
            *module_command("byways"),
            *workload.cluster.arguments(WORKER, folder.read("manager") or ""),
            *(f"--slice={index}", f"--secret-file={folder.path}/secret"),
        ],
        os.environ | workload.env,
    )
    pause = _FIRST_ASK_SECONDS
    while workers.returncode is None:
        if not workers.exits_within(pause):
            pause = min(pause * 1.2, _MAX_ASK_SECONDS)
        # The head's node may have died, leaving no node for the sweep job.
        if _head_has_ended(commands):
            return sweep(folder)
    failure = f"a worker exited with status {workers.returncode}"
    false_start = restarts + 1 >= _MAX_FALSE_STARTS and not folder.state().ready
    if workers.returncode == _USAGE_ERROR or false_start:
        raise BywaysError(f"{failure}: {folder.last_line(f'worker-{index}-0')}")
    notice = workload.preemption_grace + time_limits.EARLY_SECONDS
    if workload.resume is not None and time_limits.seconds_left() <= notice:
        logger.info("this job is at its time limit: the head submits another")
        return 0
    if restarts == workload.max_slice_restarts:
        abandon(folder, index, used_up)
        raise BywaysError(f"{failure}, and {used_up}")
    if queue.is_running(commands.slice_name(index)):  # A requeue would undo a cancellation.
        logger.warning("%s: requeueing this slice", failure)
        queue.slurm("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
    return 1
