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
    """Opens one of the proxy's two links to a forwarder."""

    lease: str
    members: list[Address]
    bulk: bool


class Follow(Message):
    """Opens the link on which a member gets instructions from its forwarder, and answers `Done`."""

    lease: str


# To a forwarder.


class Pass(Message):
    """Gives a forwarder instructions to pass on to the members of its fan-out group.

    The payload holds encoded lists of instructions. Each list goes to the members in its mask.
    """

    lists: list[tuple[int, int]]
    """For each list of instructions in the payload: the bit mask of the members that it is for, and
    its size in bytes."""


class Gather(Message):
    """Tells the forwarder which members will answer a query, before the query is sent."""

    session: int
    query: int
    mask: int


class Forget(Message):
    """Tells the forwarder to drop a session's queries, which may never be answered."""

    session: int


class Spread(Message):
    """A chunk that the forwarder sends on to several members, over the bulk links."""

    mask: int
    chunk: Chunk


# From a forwarder.


class Answered(Message):
    """A forwarder's one answer to a query, on behalf of all the members that were asked."""

    member: int | None
    """The index of the first member that was asked, if all have now answered. None if this message
    only passes on a failure, before the other members have answered."""
    done: Done


# Both ways.


class FallbackRoute(Message):
    """Bytes of a connection between a forwarder and a member that goes through the proxy."""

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
