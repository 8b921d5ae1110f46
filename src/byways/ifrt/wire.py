"""The few parts of protobuf's wire format that the hot paths handle without the library."""

import struct

from google.protobuf.unknown_fields import UnknownFieldSet

from byways.ifrt import ifrt_pb2 as pb

PREFIX = struct.Struct(">BI")
"""The prefix of each gRPC message: whether the message is compressed, and its size."""

_ONE_BYTE = [bytes([value]) for value in range(128)]


def varint(value: int) -> bytes:
    if value < 128:
        return _ONE_BYTE[value]
    if value < 1 << 14:
        return bytes((value & 127 | 128, value >> 7))
    encoded = bytearray()
    while value >= 128:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def opening(number: int, size: int) -> bytes:
    """The tag and length that precede the `size` bytes of length-delimited field `number`."""
    return varint(number << 3 | 2) + varint(size)


def chunk_data(piece: memoryview, offset: int, size: int) -> memoryview | None:
    """Strip the protobuf field header from one piece of a `HostBufferChunk` message.

    `piece` begins at `offset` in a message of `size` bytes. Returns None if the header shows that
    the message is no such chunk.
    """
    if offset > 6 or size == 0:
        return piece
    for width in range(2, min(size, 6) + 1):
        if len(head := opening(1, size - width)) == width:
            head = head[offset : offset + len(piece)]
            return piece[len(head) :] if piece[: len(head)] == head else None
    return None


def first_unknown_field(request: pb.Request) -> int | None:
    fields = UnknownFieldSet(request)
    return fields[0].field_number if len(fields) else None
