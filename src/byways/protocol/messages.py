"""The base class, encoding and decoding of messages, which travel as typed MessagePack."""

from collections.abc import Sequence
from typing import Any

import msgspec

from byways.base.errors import LinkError

Buffer = bytes | bytearray | memoryview
Payload = Buffer | list[Buffer]
"""The raw bytes that follow a frame's messages. A list is sent as if it had been joined."""


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """The base of everything sent over a link."""


ARRAY32 = b"\xdd"
"""MessagePack's mark for a list whose length follows in four bytes."""
encode = msgspec.msgpack.Encoder().encode


def encode_list(encoded: Sequence[bytes]) -> bytes:
    """Join messages that are already encoded into the encoding of a list."""
    return b"".join((ARRAY32, len(encoded).to_bytes(4, "big"), *encoded))


def parts_of(payload: Payload) -> list[Buffer]:
    return payload if isinstance(payload, list) else [payload]


class Decoder:
    """Decodes, and checks the types of, the messages that one kind of link may carry."""

    def __init__(self, kinds: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(list[kinds]).decode

    def __call__(self, body: Buffer) -> list[Any]:
        try:
            return self._decode(body)
        except Exception as error:  # A message's own checks may raise anything.
            raise LinkError(f"unreadable message: {error}") from None
