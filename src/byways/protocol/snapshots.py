"""Instructions that write a snapshot's shards to the scratch location, and read them back."""

import msgspec

from byways.protocol.instructions import Scoped

FOLDER = "cuts/v1"


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """A shard in host memory, and the name of its file."""

    handle: int
    position: int
    key: str


class WriteSnapshot(Scoped):
    query: int
    folder: str
    pieces: list[Piece]


class ReadSnapshot(Scoped):
    """Read a shard's file, and deliver its bytes as if they were a transfer from the proxy."""

    transfer: int
    folder: str
    key: str


class KeepMemory(Scoped):
    """Keep this much freed memory for the session's next snapshot, for at most `seconds`."""

    size: int
    seconds: float


Instruction = WriteSnapshot | ReadSnapshot | KeepMemory
