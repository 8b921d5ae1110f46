"""Instructions that have workers write and read files. Those with a token get one `Done`."""

import msgspec

from byways.errors import Failure
from byways.link.instructions import Box, Scoped, Shape


class Stored(msgspec.Struct, frozen=True, array_like=True):
    """An array in a checkpoint."""

    location: str
    name: str
    dtype: str
    shape: Shape
    timeout: float


class Writing(msgspec.Struct, frozen=True, array_like=True):
    stored: Stored
    chunk: Shape
    handle: int
    boxes: dict[int, Box]
    """For each position that this host writes, where that shard lies in the array."""


class Written(msgspec.Struct, frozen=True, array_like=True):
    stored: Stored
    chunk: Shape
    samples: list[Shape]
    """For each host that wrote some of it, the index of one of that host's chunks."""


class Reading(msgspec.Struct, frozen=True, array_like=True):
    stored: Stored
    handle: int
    boxes: list[Box]


class Save(Scoped):
    """Write chunks. Until `Commit`, they are no array."""

    token: int
    arrays: list[Writing]


class Commit(Scoped):
    """Every host has written its chunks: write the arrays' metadata."""

    token: int
    arrays: list[Written]


class Restore(Scoped):
    token: int
    arrays: list[Reading]


class Abandon(Scoped):
    """Another host has failed: stop the job that answers `job`."""

    job: int
    error: Failure


class StartTrace(Scoped):
    token: int
    trace: int
    folder: str
    name: str
    host_level: int
    seconds: float | None


class StopTrace(Scoped):
    """With a token of 0, throw the trace away."""

    token: int
    trace: int


Instruction = Save | Commit | Restore | Abandon | StartTrace | StopTrace
