"""Turns Gloo's use of the key-value store into one exchange for each group.

Each member of a group stores its address, and then reads every member's twice. Every key names all
the members, and every value has a number for each. Passed on as they are, the bytes through the
proxy would grow with the cube of the group.
"""

import hashlib
import re
import zlib

import numpy as np

from byways.platforms.keyvalues import KeyValues, Reader

_MEMBER = re.compile(r"gloo/([0-9,]+)/([0-9]+)$")
_WORD = np.dtype("<u8")


def member_of(key: str) -> tuple[str, int, int] | None:
    """Parses the key under which a member of a Gloo group stores its address.

    Returns a short name for the group, the member's rank and the group's size, or None for any
    other key.
    """
    if (match := _MEMBER.search(key)) is None:
        return None
    group = hashlib.sha256(key[: match.end(1)].encode()).hexdigest()[:32]
    return group, int(match[2]), match[1].count(",") + 1


def pack(value: bytes) -> bytes:
    """Compress a Gloo address. It ends in consecutive numbers, whose differences compress well."""
    odd = len(value) % _WORD.itemsize
    steps = np.diff(np.frombuffer(value, _WORD, offset=odd), prepend=_WORD.type(0))
    return zlib.compress(value[:odd] + steps.astype(_WORD).tobytes())


def unpack(packed: bytes) -> bytes:
    data = zlib.decompress(packed)
    odd = len(data) % _WORD.itemsize
    return data[:odd] + np.frombuffer(data, _WORD, offset=odd).cumsum(dtype=_WORD).tobytes()


class GlooStore:
    """A key-value store that exchanges all the addresses of a Gloo group as one entry.

    Keys that are not Gloo addresses go to `keyvalues` unchanged.
    """

    def __init__(self, keyvalues: KeyValues) -> None:
        self._keyvalues = keyvalues

    def put(self, key: str, value: bytes) -> None:
        if (member := member_of(key)) is None:
            return self._keyvalues.put(key, value)
        group, rank, size = member
        self._keyvalues.put_part(group, pack(value), rank, size)

    def get(self, key: str, reader: Reader) -> None:
        if (member := member_of(key)) is None:
            return self._keyvalues.get(key, reader)
        group, rank, _ = member
        self._keyvalues.get_part(group, rank, lambda packed: reader(packed and unpack(packed)))
