"""Instructions that have workers save and restore checkpoints, and record profiler traces.

A worker answers each instruction that has a `query` id with one `Done`.
"""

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
    """The shards that this host writes. Each key is an index among the host's shards of the array,
    and its value is the region of the whole array that the shard covers."""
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
    """Whether this save repeats one that a slice's loss cut short. The checkpoint may then hold the
    arrays' metadata already."""


class Commit(Scoped):
    """Every host has written its chunks: write the arrays' metadata."""

    query: int
    arrays: list[Written]


class Restore(Scoped):
    """Read this host's shards of arrays from a checkpoint."""

    query: int
    arrays: list[Reading]
    op: int = 0
    """The proxy's number for this restore, which the worker quotes when it reports `Checksums`. It
    is set only if repair, the recovery from lost slices, is on."""
    expected: dict[int, int] | None = None
    """If a slice's loss has the proxy repeat a finished restore: the checksums that this host
    reported the first time, by array handle."""


class Abandon(Scoped):
    """Tells a worker to stop a save or restore, because it has failed on another host.

    `job` is the `query` id of that `Save` or `Restore`.
    """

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
