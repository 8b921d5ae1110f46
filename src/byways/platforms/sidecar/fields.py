"""A minimal protobuf codec for the sidecar, whose interpreter may lack the protobuf library."""

from collections.abc import Iterator, Sequence

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """The varint at offset `at`, and the offset at which it ends."""
    value = shift = 0
    while data[at] > 127:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(content)) + content


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yields each field's number, and the offsets of its start, its content and its end."""
    end = 0
    while (start := end) < len(message):
        tag, at = read_varint(message, start)
        if tag & 7 == _VARINT:
            _, end = read_varint(message, at)
        elif tag & 7 == _DELIMITED:
            size, at = read_varint(message, at)
            end = at + size
        else:
            end = at + _FIXED_SIZES.get(tag & 7, len(message))
        if end > len(message):
            raise ValueError("a protobuf message is damaged")
        yield tag >> 3, start, at, end


def replace(message: memoryview, path: Sequence[int], content: bytes) -> bytes:
    """`message` with new content in the nested field that the field numbers in `path` lead to."""
    if not path:
        return content
    for number, start, at, end in _fields(message):
        if number == path[0]:
            field = _field(number, replace(message[at:end], path[1:], content))
            return b"".join([message[:start], field, message[end:]])
    raise ValueError(f"a protobuf message has no field {path[0]}")


def pack_strings(strings: Sequence[str | bytes]) -> bytes:
    """Encode `strings` as IFRT's `StringArrayContents`, which is how workers hold such a shard."""
    return b"".join([_field(1, s.encode() if isinstance(s, str) else s) for s in strings])


def unpack_bytes(message: memoryview) -> list[bytes]:
    return [bytes(message[at:end]) for _, _, at, end in _fields(message)]


def unpack_strings(message: memoryview) -> list[str]:
    return [str(message[at:end], "utf-8") for _, _, at, end in _fields(message)]
