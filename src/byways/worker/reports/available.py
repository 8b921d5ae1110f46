"""How much more host memory this process could take, within the limits of its container."""

import functools
from pathlib import Path

import psutil

_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""Where cgroups v2 and v1 give the memory limit, the use, and the cache that can be dropped.

The first two of each row are files, and the third is a field of `memory.stat`.
"""


@functools.cache
def _own_cgroups() -> list[Path]:
    """The folders of this process's memory cgroup, and of those above it."""
    folders = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):
            root, own = Path("/sys/fs/cgroup", controllers), Path(path.lstrip("/"))
            folders += [root / part for part in (own, *own.parents)]
    return folders


def room_in(folder: Path) -> int | None:
    """The bytes that a cgroup has left, or None if it has no limit."""
    for limit, use, cache in _FILES:
        try:
            room = int((folder / limit).read_text()) - int((folder / use).read_text())
            words = (folder / "memory.stat").read_text().split()
            return room + int(words[words.index(cache) + 1])
        except (OSError, ValueError):
            continue
    return None


def available_memory() -> int:
    rooms = (room for folder in _own_cgroups() if (room := room_in(folder)) is not None)
    return max(0, min([psutil.virtual_memory().available, *rooms]))
