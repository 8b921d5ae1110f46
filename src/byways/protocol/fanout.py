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
    """Instructions to pass on. The payload is encoded lists, each for the members in its mask."""

    lists: list[tuple[int, int]]
    """The mask and the size in bytes of each list in the payload."""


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
    member: int | None
    """The first member that was asked, once all have answered. None for an early failure."""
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
