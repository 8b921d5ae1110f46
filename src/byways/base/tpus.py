"""The shapes of TPU slices: where each chip lies, and which host it is attached to."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from byways.base.errors import BywaysError

Grid = tuple[int, int, int]


class Family(NamedTuple):
    """The properties that all TPUs of one generation and machine type share."""

    kind: str
    """JAX's `device_kind` for this family."""
    product: str
    """The PRODUCT in Google's names of the form `PRODUCT-N`, where N counts cores."""
    node_label: str
    """The family's node label in GKE."""
    axes: int
    cores: int
    """The number of cores on a chip."""
    devices: int = 1
    """The number of JAX devices on a chip."""
    block: Grid = (2, 2, 1)
    """The grid of chips on one host."""


_V5E = Family("TPU v5 lite", "v5litepod", "tpu-v5-lite-podslice", axes=2, cores=1)
_V6E = Family("TPU v6 lite", "v6e", "tpu-v6e-slice", axes=2, cores=1)
_FAMILIES = {
    "v4": Family("TPU v4", "v4", "tpu-v4-podslice", axes=3, cores=2),
    "v5p": Family("TPU v5", "v5p", "tpu-v5p-slice", axes=3, cores=2),
    "v5e": _V5E,
    "v5e1t": _V5E._replace(block=(2, 4, 1)),
    "v6e": _V6E,
    "v6e1t": _V6E._replace(block=(2, 4, 1)),
    "7x": Family("TPU7x", "tpu7x", "tpu7x", axes=3, cores=2, devices=2),
}
_ALIASES = {
    "v5": "v5p",
    "v5litepod": "v5e",
    "v7x": "7x",
    "ct4p-hightpu-4t": "v4",
    "ct5p-hightpu-4t": "v5p",
    "ct5lp-hightpu-4t": "v5e",
    "ct5lp-hightpu-8t": "v5e1t",
    "ct6e-standard-4t": "v6e",
    "ct6e-hightpu-4t": "v6e",
    "ct6e-standard-8t": "v6e1t",
    "7x-standard-4t": "7x",
}
_SPELLING = re.compile(
    r"(?:tpu-?)?([a-z0-9-]+?)[:-]([0-9]{1,6}(?:x[0-9]{1,6}){0,2})(?:_untwisted|(_twisted))?"
)
_CUBE = (4, 4, 4)
"""The cube of chips from which larger slices with three axes are built."""
_POD_SIDE = 16
"""The side of a pod with two axes, in chips. An axis forms a ring only if it is this long."""


def _grid(*sizes: int) -> Grid:
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _position(index: int, grid: Grid) -> Grid:
    """The coordinates of `index` in `grid`. TPUs count along x first, and along z last."""
    return index % grid[0], index // grid[0] % grid[1], index // (grid[0] * grid[1])


@dataclass(frozen=True)
class TpuShape:
    """The shape of one TPU slice: its family, and its grid of chips."""

    name: str
    """The name of the TPU family, such as `v5p`."""
    grid: Grid
    """The number of chips along each axis."""
    twisted: bool = False

    def __str__(self) -> str:
        return f"{self.name}:{self.sides}{'_twisted' * self.twisted}"

    @property
    def family(self) -> Family:
        return _FAMILIES[self.name]

    @property
    def sides(self) -> str:
        flat = self.family.axes == 2 and self.grid[2] == 1
        return "x".join(map(str, self.grid[: 2 if flat else 3]))

    @cached_property
    def block(self) -> Grid:
        """The grid of chips on one host. It may be unusual in a shape that Google does not sell."""
        usual = self.family.block
        if all(side % size == 0 for side, size in zip(self.grid, usual, strict=True)):
            return usual
        left, sizes = min(math.prod(usual), math.prod(self.grid)), []
        for side in self.grid:
            sizes.append(math.gcd(side, left))
            left //= sizes[-1]
        return _grid(*sizes)

    @cached_property
    def host_grid(self) -> Grid:
        return _grid(*(side // size for side, size in zip(self.grid, self.block, strict=True)))

    @property
    def hosts(self) -> int:
        return math.prod(self.host_grid)

    @property
    def host_chips(self) -> int:
        return math.prod(self.block)

    @property
    def host_devices(self) -> int:
        return self.host_chips * self.family.devices

    @property
    def rings(self) -> list[bool]:
        """For each axis, whether its two ends are connected."""
        if self.family.axes == 2:
            return [side == _POD_SIDE for side in self.grid]
        return [all(side % size == 0 for side, size in zip(self.grid, _CUBE, strict=True))] * 3

    def locate(self, host: int, local: int) -> tuple[Grid, int]:
        """A device's `coords` and `core_on_chip`."""
        chip, core = divmod(local, self.family.devices)
        places = _position(host, self.host_grid), self.block, _position(chip, self.block)
        return _grid(*(at * size + within for at, size, within in zip(*places, strict=True))), core


def _usual_grid(chips: int, family: Family) -> Grid:
    """The most compact grid of this many chips, which is the one that Google hands out."""
    units = [_CUBE] * (family.axes == 3) + [family.block, (1, 1, 1)]
    x, y, z = next(unit for unit in units if chips % math.prod(unit) == 0)
    count = chips // (x * y * z)
    factors = [n for n in range(1, count + 1) if count % n == 0]
    depths = factors if family.axes == 3 and chips > x * y * z > 1 else [1]
    grids = [
        (x * a, y * (count // (a * c)), z * c)
        for a in factors
        for c in depths
        if count % (a * c) == 0
    ]
    return min(grids, key=lambda grid: (sum(grid), grid))


def parse_tpu(text: str) -> TpuShape:
    """Read a shape such as `v5p-8`, `v6e:2x4` or `tpuv5:2x2x1_untwisted`."""
    match = _SPELLING.fullmatch(text.strip().lower())
    if match is None or (name := _ALIASES.get(match[1], match[1])) not in _FAMILIES:
        raise BywaysError(
            f"unknown topology {text!r}: write cpu:HOSTSxDEVICES, or a TPU shape such as v5p-8 "
            f"or v6e:2x4 (families: {', '.join(_FAMILIES)})"
        )
    family, sizes = _FAMILIES[name], [int(size) for size in match[2].split("x")]
    per_host = math.prod(family.block)
    chips, odd = divmod(sizes[0], family.cores) if len(sizes) == 1 else (math.prod(sizes), 0)
    if odd or chips == 0 or (chips > per_host and chips % per_host):
        raise BywaysError(
            f"topology {text!r} is not a whole number of {name} hosts, which have {per_host} "
            f"chips each: try {name}-{per_host * family.cores} or a multiple"
        )
    grid = _usual_grid(chips, family) if len(sizes) == 1 else _grid(*sizes)
    return TpuShape(name, grid, twisted=bool(match[3]))
