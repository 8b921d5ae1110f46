"""Finds the groups of devices in which a compiled program's collectives take place.

XLA keys a communicator by a group's devices in their order. It shows the groups only in a program's
text, and there in three notations.
"""

import itertools
import math
import re
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

Group = tuple[int, ...]
"""The devices of one collective, as positions in the program's device list."""

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast)"
    r"(?:-start)?\((.*)"
)
_LISTED = re.compile(r"replica_groups=\{((?:\{[0-9,]*\},?)*)\}")
_IOTA = r"\[([0-9,]+)\](?:T\(([0-9,]+)\))?"
_TILED = re.compile(r"replica_groups=\[([0-9]+),[0-9]+\]<=" + _IOTA)
_MESH = re.compile(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}")
_AXIS = re.compile(r"'(.*?)'=([0-9]+)")
_PART = re.compile(r"'(.*?)'(?::\(([0-9]+)\)([0-9]+))?")


def groups_of(hlo_text: str, replicas: int, partitions: int) -> list[list[Group]]:
    """Finds the groups of devices that a program's collectives use, in loops and branches too.

    Returns a list of groups for each distinct way in which a collective divides the devices.
    """
    grid = np.arange(replicas * partitions).reshape(replicas, partitions)
    kinds = dict.fromkeys(_kinds(hlo_text))
    return [list(_devices(mode, _read(notation), grid)) for mode, notation in kinds]


def _kinds(hlo_text: str) -> Iterator[tuple[str, str]]:
    """Yields each collective's mode, and its `replica_groups` as they are written in the HLO.

    The mode says what the numbers in the groups count, such as replicas, partitions or devices.
    """
    for opcode, rest in _COLLECTIVE.findall(hlo_text):
        attributes = rest.partition(", metadata={")[0]
        if "channel_id=" not in attributes:
            mode = "replicas"
        elif "use_global_device_ids=true" in attributes:
            mode = "devices"
        elif opcode in ("all-reduce", "all-gather", "reduce-scatter"):
            mode = "whole replicas"
        else:
            mode = "partitions"
        found = _LISTED.search(attributes) or _TILED.search(attributes) or _MESH.search(attributes)
        yield mode, found[0] if found else ""


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", text)]


def _iota(shape: str, order: str | None) -> npt.NDArray[np.intp]:
    dims = _numbers(shape)
    axes = _numbers(order) if order else range(len(dims))
    return np.arange(math.prod(dims)).reshape(dims).transpose(axes).ravel()


def _read(notation: str) -> list[list[int]]:
    """Parse `replica_groups`. An empty list, as for a permutation, means one group of all."""
    groups: npt.NDArray[np.intp]
    if match := _TILED.match(notation):
        groups = _iota(match[2], match[3]).reshape(int(match[1]), -1)
    elif match := _MESH.match(notation):
        groups = _along(*match.groups())
    else:
        return [_numbers(group) for group in re.findall(r"\{([0-9,]+)\}", notation)]
    return [list(map(int, group)) for group in groups]


def _along(mesh: str, order: str | None, named: str) -> npt.NDArray[np.intp]:
    """Expands XLA's mesh notation for `replica_groups` into one row of ids for each group.

    A group runs along the `named` axes of `mesh`. There `'x':(2)4` means a sub-axis of `x` that has
    size 4 and follows one of size 2.
    """
    sizes = {name: int(size) for name, size in _AXIS.findall(mesh)}
    parts = [
        (name, int(before or 1), int(before or 1) * int(size or sizes[name]))
        for name, before, size in _PART.findall(named)
    ]
    factors: list[tuple[str, int, int]] = []
    for name, size in sizes.items():
        cuts = sorted({1, size, *(cut for part in parts if part[0] == name for cut in part[1:])})
        factors += [(name, start, stop) for start, stop in itertools.pairwise(cuts)]
    if order is None:
        ids = np.arange(math.prod(sizes.values()))
    else:
        iota = re.fullmatch(_IOTA, order)
        ids = _iota(iota[1], iota[2]) if iota else np.array(_numbers(order))
    within = [factors.index(part) for part in parts if part[1] < part[2]]
    across = [at for at in range(len(factors)) if at not in within]
    shape = [stop // start for _, start, stop in factors]
    width = math.prod(shape[at] for at in within)
    return ids.reshape(shape).transpose(across + within).reshape(-1, width)


def _devices(mode: str, groups: list[list[int]], grid: npt.NDArray[np.intp]) -> Iterator[Group]:
    table = {"partitions": grid.T, "devices": grid.reshape(-1, 1)}.get(mode, grid)
    for group in groups or [list(range(len(table)))]:
        lines = [table[group].ravel()] if mode == "whole replicas" else table[group].T
        yield from (tuple(map(int, line)) for line in lines)
