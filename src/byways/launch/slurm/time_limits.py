"""When the jobs of a workload with `--resume` stop, ahead of their time limits."""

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
# Beyond its command's grace and a worker's, the head has to wait for unfinished work.
_HEAD_SECONDS = 30
_MAX_LEAD_SECONDS = 65_535
_TIME = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")


def head_lead(workload: Workload) -> int:
    """How long before its limit the head is signalled. Slices with that limit hear later."""
    graces = workload.termination_grace + math.ceil(workload.preemption_grace)
    return min(graces + _HEAD_SECONDS, _MAX_LEAD_SECONDS)


def seconds_of(time: str) -> float:
    """Reads a time as Slurm writes it. Anything else, such as UNLIMITED, is infinite."""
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
    """Raises if the head could get its signal as soon as it starts."""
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
