"""Messages to and from the forwarder of a fan-out group.

In a large cluster, neighbouring hosts of a slice form a *fan-out group*. The proxy writes once to
the first host, the *forwarder*, which passes the instructions on and gathers the answers. The
forwarder is also a member, and dials itself. A *mask* has one bit set for each member addressed.
"""

from byways.base.address import Address
from byways.protocol.bulk import Chunk
from byways.protocol.instructions import Attach, Carry
from byways.protocol.messages import Decoder, Message
from byways.protocol.reports import Done
from byways.protocol.runtimes import StartRuntime

# The first message on a link.


class Forwarder(Message):
    """Opens a link to the worker that will forward the proxy's messages to the workers `members`.

    The proxy opens two such links: one for instructions, and one for `bulk` data.
    """

    lease: str
    members: list[Address]
    bulk: bool


class Follow(Message):
    """Opens the link on which one worker forwards the proxy's instructions to another.

    The receiving worker sends its `Done` answers back on the same link.
    """

    lease: str


# To a forwarder.


class Pass(Message):
    """Gives a forwarding worker instructions to pass on to the workers of its group.

    The payload holds encoded lists of instructions, and `lists` says which workers get each.
    """

    lists: list[tuple[int, int]]
    """For each list of instructions in the payload: the bit mask of the members that it is for, and
    its size in bytes."""


class Gather(Message):
    """Tells a forwarding worker whose answers to collect into one, before the instruction is sent.

    `query` is the id that the answers will bear, and `mask` has a bit for each worker that answers.
    """

    session: int
    query: int
    mask: int


class Forget(Message):
    """Tells a forwarding worker to stop waiting for a session's answers, which may never come."""

    session: int


class Spread(Message):
    """A piece of array data that the proxy sends once, for a forwarding worker to copy to others.

    `mask` has a bit set for each worker of the group that is to get it.
    """

    mask: int
    chunk: Chunk


# From a forwarder.


class Answered(Message):
    """The one answer that a forwarding worker sends for all the workers that got an instruction."""

    member: int | None
    """Once all the workers that were asked have answered: the first one's index in their group.
    None if this message only passes on a failure, before the others have answered."""
    done: Done


# Both ways.


class FallbackRoute(Message):
    """Bytes that the proxy carries between a forwarding worker and one that it cannot reach."""

    number: int
    """The connection's number. The forwarder numbers its connections upwards."""
    member: int
    data: bytes | None
    """The bytes to carry. None opens the connection, and empty bytes close it."""


ToForwarder = Pass | Gather | Forget | FallbackRoute
decode_opening = Decoder(StartRuntime | Attach | Carry | Forwarder | Follow)
decode_to_forwarder = Decoder(ToForwarder)
decode_spread = Decoder(Spread)
decode_from_forwarder = Decoder(Answered | FallbackRoute)
decode_to_member = Decoder(Pass)
decode_from_member = Decoder(Done)
