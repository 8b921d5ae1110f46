"""Encoding an OCDBT index that points at existing files.

TensorStore only indexes values that it has written into data files of its own. But an entry may
point into any file, and TensorStore copies entries from one index to another without their values.
So we encode the smallest index that there is, one leaf, and have TensorStore merge that.
The format is at https://google.github.io/tensorstore/kvstore/ocdbt/index.html#storage-format.
"""

import functools
import os
import struct
from collections.abc import Iterable, Mapping, Sequence

from byways.ifrt.wire import varint

MANIFEST = "manifest.ocdbt"
MAX_ENTRIES = 100_000
# Orbax assumes these settings when it merges what the client wrote into the same index.
CONFIG = {
    "manifest_kind": "single",
    "max_inline_value_bytes": 1024,
    "max_decoded_node_bytes": 100_000_000,
}
_MANIFEST_MAGIC, _NODE_MAGIC = 0x0CDB3A2A, 0x0CDB20DE
_CASTAGNOLI = 0x82F63B78


def leaf(entries: Mapping[str, int | bytes]) -> bytes:
    """Encode an OCDBT leaf node.

    An entry of bytes is stored inline. An entry that is an integer points at the file whose path is
    the entry's key, and gives that file's size.
    """
    rows = sorted((key.encode(), value) for key, value in entries.items())
    files = [key for key, value in rows if isinstance(value, int)]
    return _framed(
        _NODE_MAGIC,
        b"\0",  # The node's height.
        _file_table(files),
        *_strings([key for key, _ in rows]),
        _numbers(value if isinstance(value, int) else len(value) for _, value in rows),
        bytes(isinstance(value, int) for _, value in rows),
        _numbers(range(len(files))),
        bytes(len(files)),  # Each value starts its file.
        *(value for _, value in rows if isinstance(value, bytes)),
    )


def manifest(entries: Mapping[str, int | bytes], path: str, size: int) -> bytes:
    """Encode the manifest of an index whose only node is these entries' leaf, in file `path`."""
    in_files = sum(value for value in entries.values() if isinstance(value, int))
    uuid, single, limit, arity, uncompressed = os.urandom(16), 0, 1 << 30, 4, 0
    versions, generation, height, file, offset = 1, 1, 0, 0, 0
    return _framed(
        _MANIFEST_MAGIC,
        uuid,
        _numbers([single, 1024, limit, arity, uncompressed]),
        _file_table([path.encode()]),
        _numbers([versions, generation, height, file, offset, size, len(entries), size, in_files]),
        struct.pack("<Q", 1),  # The version's commit time.
        b"\0",  # There are no older versions.
    )


def _file_table(paths: Sequence[bytes]) -> bytes:
    lengths, text = _strings(paths)
    return lengths + bytes(len(paths)) + text  # No file has a base path.


def _strings(strings: Sequence[bytes]) -> tuple[bytes, bytes]:
    """Encode the strings' count and lengths, and their text, with no prefix compression."""
    return _numbers([len(strings), *[0] * (len(strings) - 1), *map(len, strings)]), b"".join(
        strings
    )


def _numbers(numbers: Iterable[int]) -> bytes:
    return b"".join(map(varint, numbers))


def _framed(magic: int, *parts: bytes) -> bytes:
    body = b"".join([b"\0\0", *parts])  # Version 0, not compressed.
    data = struct.pack(">I", magic) + struct.pack("<Q", len(body) + 16) + body
    table, checksum = _crc_table(), 0xFFFFFFFF
    for byte in data:
        checksum = table[(checksum ^ byte) & 0xFF] ^ checksum >> 8
    return data + struct.pack("<I", checksum ^ 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [value >> 1 ^ _CASTAGNOLI * (value & 1) for value in table]
    return table
