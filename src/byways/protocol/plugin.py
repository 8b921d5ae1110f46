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
"""The id of the client plugin's first upload. It is so high that these ids never collide with the
handles that the stock client and the proxy choose."""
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
    """The type and shape of a host callback's argument or result, and the `offset` of its bytes in
    the message's payload."""

    dtype: str
    shape: tuple[int, ...]
    offset: int


DEVICE_TAG_SHAPE = (1,) * 11
"""The shape that marks a host callback's extra last argument, which holds the calling device's
position in the program."""


class Call(Message):
    """A worker's request, sent through the proxy, that the client run a host callback.

    An argument of None stands for an XLA token.
    """

    session: int
    call: int
    program: int
    index: int
    arguments: list[Value | None]
    run: int = 0
    """Which run of the program makes the call, given as the `query` id of its `Launch` message."""
    device: int | None = None
    """The calling device's index among the program's devices. It is set only if several devices
    call this callback and need its result."""


class Return(Message):
    """The client's answer to a `Call`: the host callback's results, or its error."""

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
    """Interrupts the client's runs, including those whose requests are still on their way.

    The proxy cancels arriving runs until it gets the built-in interrupt program with this `serial`.
    """

    serial: int


class Join(Message):
    """Makes a new connection carry the bytes of a client's uploads or fetches.

    `key` identifies the client: the proxy gave it out on the plugin's first connection.
    """

    key: bytes
    uploads: bool
    """Whether the connection is for uploads. Otherwise it is for fetches."""


class Joined(Message):
    tag: int
    """The id that the proxy gives this connection. The client puts it in a fetch's request, to have
    the fetched bytes sent here."""


class Push(msgspec.Struct, array_like=True, gc=False):
    """Asks the proxy to send some of a run's results as soon as they are ready, without a fetch."""

    tag: int
    shards: list[tuple[int, tuple[int, ...]]]
    """Pairs of an index among the run's results, and the indices of its shards to send."""


class SmallUpload(Message):
    """Uploads a small array in one message: its distinct shards, of `INLINE_BYTES` at most in
    all."""

    number: int
    rows: list[bytes]
    push: Push | None = None
    """Which results the proxy is to send as soon as they are ready, without waiting for a fetch.
    They are results of the run that takes this array as an argument."""


class UploadChunk(Message):
    """Part of an upload. The payload is the next bytes of the shard `number`.

    An array's shards have consecutive numbers.
    """

    number: int
    size: int


class FetchChunk(Message):
    """Part of a fetch. The payload is the next bytes of this connection's `index`th fetched shard.

    A fetch that fails closes the connection.
    """

    index: int
    size: int


decode_from_plugin = Decoder(Return | AskMemory | Interrupt | Join | SmallUpload | UploadChunk)
decode_transfers = Decoder(Joined | FetchChunk)
decode_to_plugin = Decoder(Call | Forget | Memory)
