"""Names a process in a stored file, so that a later proxy can tell whether it has ended."""

import os
from pathlib import Path

import psutil


def machine() -> str:
    """Names the running kernel and the PID namespace, within which a pid means one process."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def start_of(pid: int) -> int | None:
    """When process `pid` began, in the kernel's clock ticks, or None if it has ended."""
    try:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return None
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    except (psutil.Error, OSError):
        return None
