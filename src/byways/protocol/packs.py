"""Instructions that upload or fetch small arrays without a transfer for each.

A *pack* is an array of bytes, each of whose shards holds one shard of many arrays, end to end.
"""

from byways.base.shapes import Shape
from byways.protocol.instructions import Scoped


class Fill(Scoped):
    """Make this host's shards of a small array from the bytes in this message."""

    handle: int
    itemsize: int
    shape: Shape
    shards: list[bytes | int]
    """Each shard's bytes, or the index in this list of an earlier shard with the same bytes."""


class Unpack(Scoped):
    """Splits the byte array `pack`, which holds many small arrays end to end, into those arrays.

    `results` has a handle for each new array, or 0 for one to skip.
    """

    pack: int
    results: list[int]
    itemsizes: list[int]
    shapes: list[Shape]


class Pack(Scoped):
    """Copies the small arrays `sources` into one byte array, `pack`, to be fetched together.

    Each of `positions` is an index among this host's shards of every source. The shards at that
    index are joined into one shard of `size` bytes.
    """

    pack: int
    sources: list[int]
    positions: list[int]
    size: int


Instruction = Fill | Unpack | Pack
