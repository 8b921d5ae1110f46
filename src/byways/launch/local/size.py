"""The slices that a workload has now, which a resize changes. `size.json` stores them."""

import msgspec

from byways.base.topology import SliceShape

SIZE_FORMAT = 1


class Machine(msgspec.Struct, frozen=True):
    """A machine that is reached over SSH."""

    host: str
    devices: int
    """How many devices the machine has, or 0 if that is not known until the machine is checked."""
    head: str = ""
    """The address at which this machine reaches the head."""


class Size(msgspec.Struct, frozen=True):
    """A workload's current slices, as stored in `size.json`."""

    format: int
    slices: int
    """How many slices clients see. Any further physical slices are spares."""
    physical: dict[int, list[Machine]]
    """Each physical slice's machines, by slice number. Only the SSH engine lists any."""


def shape_of(machines: list[Machine]) -> SliceShape:
    return SliceShape.of([machine.devices for machine in machines])
