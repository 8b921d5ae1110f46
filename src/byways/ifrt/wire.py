"""The little of protobuf's wire format that the hot paths handle without the library."""

from google.protobuf.unknown_fields import UnknownFieldSet

from byways.ifrt import ifrt_pb2 as pb

_ONE_BYTE = [bytes([value]) for value in range(128)]


def varint(value: int) -> bytes:
    if value < 128:
        return _ONE_BYTE[value]
    encoded = bytearray()
    while value >= 128:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def opening(number: int, size: int) -> bytes:
    """What precedes the `size` bytes of a length-delimited field."""
    return varint(number << 3 | 2) + varint(size)


def chunk_data(message: bytes | memoryview) -> bytes | memoryview:
    """The data in a `HostBufferChunk`, without copying it."""
    for width in range(2, 7):
        if len(message) >= width and message[:width] == opening(1, len(message) - width):
            return memoryview(message)[width:]
    return pb.HostBufferChunk.FromString(bytes(message)).data


def first_unknown_field(request: pb.Request) -> int | None:
    fields = UnknownFieldSet(request)
    return fields[0].field_number if len(fields) else None
