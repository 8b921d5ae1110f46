"""The frames of a link: two lengths, a MessagePack list of messages, and a raw payload."""

import struct
from collections.abc import Sequence

from byways.base.errors import LinkError
from byways.protocol.messages import ARRAY32, Buffer

HEADER = struct.Struct("<II")
MAX_MESSAGE_BYTES = 256 << 20
_OPENING = struct.Struct("<IIc")


def frame(encoded: Sequence[bytes], payload_size: int = 0) -> bytes:
    """Build all of a frame but its payload, from messages that are encoded already.

    A message for many receivers is therefore encoded only once.
    """
    body = b"".join(encoded)
    opening = _OPENING.pack(len(body) + 5, payload_size, ARRAY32)
    return opening + len(encoded).to_bytes(4, "big") + body


def read_header(data: Buffer, offset: int = 0) -> tuple[int, int]:
    size, payload_size = HEADER.unpack_from(data, offset)
    if size > MAX_MESSAGE_BYTES:
        raise LinkError(f"a frame of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}")
    return size, payload_size
