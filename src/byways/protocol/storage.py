"""Instructions for checkpoints and traces. Each instruction with a query gets one `Done`."""

import msgspec

from byways.base.errors import Failure
from byways.base.shapes import Box, Shape
from byways.protocol.instructions import Scoped


class Stored(msgspec.Struct, frozen=True, array_like=True):
    """An array in a checkpoint."""

    location: str
    name: str
    dtype: str
    shape: Shape
    timeout: float
    fingerprint: bytes = b""
    """If not empty, `location` is a safetensors file, whose header must have this fingerprint."""


class Writing(msgspec.Struct, frozen=True, array_like=True):
    """One host's part in saving an array to a checkpoint."""

    stored: Stored
    chunk: Shape
    handle: int
    boxes: dict[int, Box]
    """For each position that this host writes, where that shard lies in the array."""
    receipt: str
    """The file in the location where this host lists the sizes of the chunks that it wrote."""


class Written(msgspec.Struct, frozen=True, array_like=True):
    """An array whose chunks are all written, and that now needs its metadata."""

    stored: Stored
    chunk: Shape
    receipts: list[str]
    """The names of the files in which the hosts listed the chunks that they wrote, in this array's
    folder. Such a file may also list chunks of later arrays."""
    indexed: bool


class Reading(msgspec.Struct, frozen=True, array_like=True):
    """One host's part in restoring an array: the region that each of its shards holds."""

    stored: Stored
    handle: int
    boxes: list[Box]


class Save(Scoped):
    """Write this host's chunks of arrays. The arrays cannot be read until `Commit`."""

    query: int
    arrays: list[Writing]
    resumed: bool = False
    """Whether this save retries one that a lost slice ended, and so may find its own metadata."""


class Commit(Scoped):
    """Every host has written its chunks: write the arrays' metadata."""

    query: int
    arrays: list[Written]


class Restore(Scoped):
    """Read this host's shards of arrays from a checkpoint."""

    query: int
    arrays: list[Reading]
    op: int = 0
    """Under repair: the op's number, with which the worker reports `Checksums`."""
    expected: dict[int, int] | None = None
    """In a replay of a finished restore: the checksums that this host reported the first time."""


class Abandon(Scoped):
    """Another host has failed: stop the save or restore whose query is `job`."""

    job: int
    error: Failure


class StartTrace(Scoped):
    query: int
    trace: int
    folder: str
    name: str
    host_level: int
    seconds: float | None


class StopTrace(Scoped):
    """Stop a trace and write it. If `query` is 0, discard the trace instead."""

    query: int
    trace: int


Instruction = Save | Commit | Restore | Abandon | StartTrace | StopTrace
