"""The messages on bulk links, which carry large data between the proxy and workers."""

from byways.protocol.builds import BuildAnswer, SeekBuild, ShareBuild
from byways.protocol.instructions import Scoped
from byways.protocol.messages import Decoder, Message
from byways.protocol.plugin import Call, Return


class Chunk(Scoped):
    """One piece of the `total` bytes that are being sent under the id `transfer`.

    The payload holds the piece, which begins `offset` bytes into the whole.
    """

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
    """Asks the other end to send a `Sync` back, which acknowledges all that it has received.

    The sender can then free the bytes that it kept in case it had to send them again.
    """


class Read(Scoped):
    """Asks a worker for a byte range of a large shard, which `Fetch` has set aside as `staged`.

    The answer is a `Chunk` whose `transfer` is `staged`.
    """

    staged: int
    offset: int
    size: int


Bulk = (
    Chunk | Share | SharedChunk | Sync | Read | Call | Return | SeekBuild | ShareBuild | BuildAnswer
)
decode_bulk = Decoder(Bulk)
