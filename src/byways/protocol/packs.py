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
    """Each shard's bytes, or the position of an earlier shard that has the same bytes."""


class Unpack(Scoped):
    """Copy the shards of new arrays out of a pack. A result whose handle is 0 is skipped."""

    pack: int
    results: list[int]
    itemsizes: list[int]
    shapes: list[Shape]


class Pack(Scoped):
    """Copy many small arrays into one pack, so that they can be fetched together.

    For each of `positions`, the sources' shards are joined into one shard of `size` bytes.
    """

    pack: int
    sources: list[int]
    positions: list[int]
    size: int


Instruction = Fill | Unpack | Pack
