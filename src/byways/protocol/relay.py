"""Messages on the link between a relay and the proxy. `transport/admission.py` opens the link.

The link carries *streams*, each of which is one gRPC call, or one whole connection that is not
gRPC. The relay numbers its streams upwards from 1, and the proxy numbers the streams that it pushes
downwards from -1.
"""

import enum

import msgspec

from byways.base.errors import Failure
from byways.protocol.messages import Decoder, Message

DEFAULT_DETACH_TIMEOUT = 3600.0


class Purpose(enum.Enum):
    RELAY = 1
    HTTP = 2
    """The connection carries one HTTP request, and does not become a link."""


class Hello(msgspec.Struct, array_like=True):
    purpose: Purpose
    ticket: bytes = b""
    """The ticket that the proxy gave this relay in `Welcome`, to resume a link. Empty at first."""
    received: int = 0
    weight: float | None = None
    """The default weight of the relay's clients, which sets a client's share of busy devices."""


class Welcome(msgspec.Struct, array_like=True):
    refusal: Failure | None = None
    ticket: bytes = b""
    received: int = 0
    silence: float = 0.0
    """The seconds of silence after which either end takes the connection for broken."""
    detach_timeout: float = 0.0
    peer: str = ""
    """The relay's address as the proxy sees it. A tunnel makes it differ from the relay's own."""


class Beat(Message):
    pass


class Data(Message):
    """Bytes of a stream. If `data` is empty, the bytes are the frame's payload."""

    stream: int
    data: bytes = b""


class Hold(Message):
    """Asks the other end to pause a stream, or to resume it."""

    stream: int
    held: bool


# From the relay.


class Open(Message):
    stream: int
    connection: int
    """The client's port, which tells its connections apart."""
    headers: dict[bytes, bytes] | None
    """The gRPC call's headers, or None for a connection that is not gRPC."""


class End(Message):
    """The client has finished sending on a stream."""

    stream: int


class Cancel(Message):
    stream: int


class Closed(Message):
    connection: int


class Leave(Message):
    """The relay is leaving. The proxy answers by ending the link."""


# From the proxy.


class Finish(Message):
    stream: int
    trailers: bytes


class Push(Message):
    """Opens a stream on which the proxy sends fetched array data to the relay ahead of time.

    The relay can then answer the client's request for the buffer `handle` without a round trip.
    """

    stream: int
    connection: int
    session: int
    handle: int


class Choke(Message):
    """Asks the relay to stop reading from a client's connection, or to resume."""

    connection: int
    choked: bool


class Say(Message):
    """Text for the relay to show the user, since the stock client hides why a session ended."""

    text: str


decode_from_relay = Decoder(Beat | Data | Hold | Open | End | Cancel | Closed | Leave)
decode_to_relay = Decoder(Beat | Data | Hold | Finish | Push | Choke | Say)
