"""The connections between the client plugin and the proxy, and the messages on them.

The channel shares the proxy's port. It opens with two lines from each side, and frames follow:

    client: BYWAYS PLUGIN <version>
    proxy:  BYWAYS PLUGIN <version>
    client: <token, or nothing>
    proxy:  OK <key>, or NO <reason>

The client passes the key in its IFRT session's `initialization_data`, which pairs the two.

A *transfer connection* opens in the same way, and then joins that session with `Join`. It carries
only the bytes of uploads or fetches. What they belong to is said in the IFRT session, and so in
program order, by a run of a built-in program. The run's *tag* names the bytes: it is the run's
execution stream, the only number that Python can put into such a request.
"""

import re

import msgspec

from byways.base.errors import Failure
from byways.protocol.messages import Decoder, Message

VERSION = 1
MAGIC = b"BYWAYS PLUGIN "
GREETING = MAGIC + b"%d\n" % VERSION
MAX_LINE_BYTES = 8 << 10
MAX_CALLBACK_BYTES = 1 << 30
"""The limit on a callback's arguments, and on its results. The proxy holds both in memory."""
FIRST_UPLOAD = 1 << 62
"""The plugin numbers its uploads from here, above the handles of the client and of the proxy."""
CHUNK_BYTES = 1 << 20
CHANNEL_KEY = "byways_channel"
TOKEN_KEY = "byways_token"
SHARE_KEY = "byways_share"
JAXLIB_KEY = "byways_jaxlib"

_MARKED = re.compile(rb".*/callbacks-([0-9]+)", re.DOTALL)


def mark_fingerprint(fingerprint: bytes, program: int) -> bytes:
    """Append a program's number to its fingerprint, for the plugin to read.

    The fingerprint is the only value that the proxy chooses and Python can read off an executable.
    Marking it changes neither the program nor its cache key.
    """
    return b"%s/callbacks-%d" % (fingerprint, program)


def program_marked_in(fingerprint: bytes) -> int | None:
    match = _MARKED.fullmatch(fingerprint)
    return int(match[1]) if match else None


class Value(msgspec.Struct, frozen=True, array_like=True):
    """The description of one array in a payload."""

    dtype: str
    shape: tuple[int, ...]
    offset: int


DEVICE_TAG_SHAPE = (1,) * 11
"""The shape of the last argument by which a program tells a worker which device is calling back."""


class Call(Message):
    """A worker asks the client, through the proxy, to run a callback. None stands for a token."""

    session: int
    call: int
    program: int
    index: int
    arguments: list[Value | None]
    run: int = 0
    """The query number of the launch that makes the call."""
    device: int | None = None
    """The calling device's position in its program, if several call this callback for a result."""


class Return(Message):
    call: int
    results: list[Value | None]
    error: Failure | None = None


class Forget(Message):
    """A program is gone and its last run has ended, so nothing will call its callbacks."""

    program: int


class AskMemory(Message):
    query: int
    device: int


class Memory(Message):
    query: int
    stats: dict[str, int]
    error: Failure | None = None


class Interrupt(Message):
    """Cancel every program until the built-in program with this serial is loaded."""

    serial: int


class Join(Message):
    """Makes this a transfer connection of the session whose channel has `key`."""

    key: bytes
    uploads: bool
    """Whether the connection is for uploads. Otherwise it is for fetches."""


class Joined(Message):
    tag: int
    """The tag of the runs whose fetches are to come on this connection."""


class Push(msgspec.Struct, array_like=True, gc=False):
    """Asks for some of a run's results, as if they were fetched right after the run."""

    tag: int
    shards: list[tuple[int, tuple[int, ...]]]
    """Pairs of a result's index and the indices of its shards."""


class SmallUpload(Message):
    """All the distinct shards of an array, which together have at most `INLINE_BYTES`."""

    number: int
    rows: list[bytes]
    push: Push | None = None
    """For the run that takes this array as an argument."""


class UploadChunk(Message):
    """The payload is the next bytes of one shard. An array's shards have consecutive numbers."""

    number: int
    size: int


class FetchChunk(Message):
    """The payload is the next bytes of the `index`th shard that this connection has fetched.

    A fetch that fails closes the connection.
    """

    index: int
    size: int


decode_from_plugin = Decoder(Return | AskMemory | Interrupt | Join | SmallUpload | UploadChunk)
decode_transfers = Decoder(Joined | FetchChunk)
decode_to_plugin = Decoder(Call | Forget | Memory)
