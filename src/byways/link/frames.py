"""A frame is two lengths, a MessagePack list of messages, and raw bytes that go with them."""

import struct
from collections.abc import Sequence
from typing import Any

import msgspec

from byways.link.secret import LinkError

HEADER = struct.Struct("<II")
MAX_MESSAGE_BYTES = 256 << 20
_OPENING = struct.Struct("<IIB")
_ARRAY32 = 0xDD

Buffer = bytes | bytearray | memoryview
Payload = Buffer | list[Buffer]
"""A list is sent as if it had been joined."""


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """The base of everything sent over a link."""


encode = msgspec.msgpack.Encoder().encode


def parts_of(payload: Payload) -> list[Buffer]:
    return payload if isinstance(payload, list) else [payload]


def frame(encoded: Sequence[bytes], payload_size: int = 0) -> bytes:
    """Frame messages that were each encoded once, for however many receivers."""
    body = b"".join(encoded)
    opening = _OPENING.pack(len(body) + 5, payload_size, _ARRAY32)
    return opening + len(encoded).to_bytes(4, "big") + body


def read_header(data: Buffer, offset: int = 0) -> tuple[int, int]:
    size, payload_size = HEADER.unpack_from(data, offset)
    if size > MAX_MESSAGE_BYTES:
        raise LinkError(f"a frame of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}")
    return size, payload_size


class Decoder:
    """Decodes, and checks the types of, the messages that one kind of link may carry."""

    def __init__(self, kinds: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(list[kinds]).decode

    def __call__(self, body: Buffer) -> list[Any]:
        try:
            return self._decode(body)
        except Exception as error:  # A message's own checks may raise anything.
            raise LinkError(f"unreadable message: {error}") from None
