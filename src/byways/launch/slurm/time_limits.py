"""Decides how long before Slurm's time limit a workload with `--resume` must begin to stop."""

import math
import os
import re
import signal

from byways.base.errors import BywaysError
from byways.launch.slurm import queue
from byways.launch.spec.workload import Workload

HEAD_SIGNAL = signal.SIGUSR1
EARLY_SECONDS = 60
"""Slurm may send a signal this much earlier than it was asked to."""
# The head's time to wait for unfinished work, on top of the command's and a worker's grace periods.
_HEAD_SECONDS = 30
_MAX_LEAD_SECONDS = 65_535
_TIME = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")


def head_lead(workload: Workload) -> int:
    """How many seconds before its time limit Slurm is to signal the head's job to stop.

    Slices' jobs with the same limit are signalled later, so their workers can still save.
    """
    graces = workload.termination_grace + math.ceil(workload.preemption_grace)
    return min(graces + _HEAD_SECONDS, _MAX_LEAD_SECONDS)


def seconds_of(time: str) -> float:
    """Converts a Slurm time such as `1-12:00:00` to seconds. Other text (UNLIMITED) is infinite."""
    if not (match := _TIME.fullmatch(time.strip())):
        return math.inf
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return int(match[1] or 0) * 86_400 + sum(map(int.__mul__, fields, units))


def seconds_left() -> float:
    """The time until this job's limit. It is infinite if there is none, or Slurm does not say."""
    try:
        job = f"--jobs={os.environ['SLURM_JOB_ID']}"
        return seconds_of(queue.slurm("squeue", "--noheader", "--states=all", job, "-o%L"))
    except BywaysError:
        return math.inf


def check_limit(workload: Workload) -> None:
    """Raises if `--time-limit` is so short that the head could be told to stop as it starts."""
    if workload.resume is None or workload.time_limit is None:
        return
    lead = head_lead(workload)
    minutes = math.ceil((lead + EARLY_SECONDS) / 60)
    # Slurm rounds a limit up to whole minutes, and takes 0 for no limit.
    if 0 < seconds_of(workload.time_limit) <= (minutes - 1) * 60:
        raise BywaysError(
            f"with --resume the head stops at least {lead} s before its time limit, so "
            f"--time-limit {workload.time_limit} leaves no time for work: give at least "
            f"{minutes} minutes"
        )
