"""The messages on bulk links, which carry large data between the proxy and workers."""

from byways.protocol.builds import BuildAnswer, SeekBuild, ShareBuild
from byways.protocol.instructions import Scoped
from byways.protocol.messages import Decoder, Message
from byways.protocol.plugin import Call, Return


class Chunk(Scoped):
    """Part of a transfer. The payload is the transfer's bytes from `offset` on."""

    transfer: int
    offset: int
    total: int


class Share(Message):
    """The proxy's offer of shared memory, which a worker on the same host can open."""

    pid: int
    descriptor: int
    name: str


class SharedChunk(Message):
    """A chunk whose bytes are in the shared memory of `Share`, and not in a payload."""

    chunk: Chunk
    slot: int
    size: int


class Sync(Message):
    """Asks for an echo on a bulk link, so that the sender can drop all the bytes it sent before."""


class Read(Scoped):
    """Read part of a shard that `Fetch` staged. The answer is a `Chunk` of transfer `staged`."""

    staged: int
    offset: int
    size: int


Bulk = (
    Chunk | Share | SharedChunk | Sync | Read | Call | Return | SeekBuild | ShareBuild | BuildAnswer
)
decode_bulk = Decoder(Bulk)
