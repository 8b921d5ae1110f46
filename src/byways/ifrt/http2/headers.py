"""HTTP/2's header blocks: their HPACK compression, and the check that a block is a request."""

import functools
import re
from typing import cast

import hpack

from byways.ifrt.http2.frames import ProtocolError, Reason

Headers = dict[bytes, bytes]

MAX_HEADER_BYTES = 64 << 10
DEFAULT_TABLE_BYTES = 4096
NO_TABLE = b"\x20"
"""The prefix of a header block that shrinks the sender's compression table to size 0."""

_MAX_DECODED = 64
_ONLY_INDEXES = re.compile(rb"[\x81-\xfe]{1,32}")
_ONE_LITERAL = re.compile(rb"[\x81-\xfe]{1,32}\x00([\x01-\x7e])")
"""Matches the start of an HPACK block: fields given as table indexes, then one that is spelled out
and not added to the table. The group is the length of that field's name."""
_NAME = re.compile(rb"[!-9;-@\[-~]+")
_REQUIRED = {b":method", b":scheme", b":path"}
_ONLY_IN_HTTP_1 = {
    b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade",
}  # fmt: skip


def encode_headers(*headers: tuple[bytes, bytes]) -> bytes:
    """Encode a header block that does not use the dynamic table, and so can be sent repeatedly."""
    fields = [hpack.NeverIndexedHeaderTuple(*header) for header in headers]
    return hpack.Encoder().encode(fields, huffman=False)


@functools.lru_cache(_MAX_DECODED)
def _is_request(names: tuple[bytes, ...]) -> bool:
    count = len(_REQUIRED) + (b":authority" in names)
    return set(names[:count]) - {b":authority"} == _REQUIRED and all(
        _NAME.fullmatch(name) and name not in _ONLY_IN_HTTP_1 for name in names[count:]
    )


def _split_last_value(block: bytes) -> tuple[bytes, bytes, bytes]:
    """Split an HPACK block into (all bytes before the last value, the last name, the last value).

    All three are empty unless the last field is a spelled-out `-bin` header, and every other field
    is a table index.
    """
    if match := _ONE_LITERAL.match(block):
        at = match.end() + match[1][0]
        name, size = block[match.end() : at], len(block) - at - 1
        if name.endswith(b"-bin") and 0 <= size == block[at] < 0x7F:
            return block[:at], name, block[at + 1 :]
    return b"", b"", b""


class HeaderDecoder:
    """Decodes one connection's header blocks, each of which may change what later blocks mean."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(max_header_list_size=MAX_HEADER_BYTES)
        self._decoded: dict[bytes, Headers] = {}
        self._starts: dict[bytes, Headers] = {}

    def decode(self, block: bytes) -> Headers | None:
        """Decode an HPACK header block. Returns None unless it is a well-formed request.

        Clients repeat blocks, so results are cached until the HPACK table may have changed. The
        cache also serves blocks that differ only in the value of a last, binary field, as uploads'
        do.
        """
        if (headers := self._decoded.get(block)) is not None:
            return headers
        start, name, value = _split_last_value(block)
        if (headers := self._starts.get(start)) is not None:
            return headers | {name: value}
        try:
            fields = cast(list[tuple[bytes, bytes]], self._decoder.decode(block, raw=True))
        except hpack.HPACKError as error:
            text = f"a header block is unreadable: {error}"
            raise ProtocolError(text, Reason.COMPRESSION_ERROR) from None
        headers = dict(fields)
        names = tuple(headers if len(headers) == len(fields) else (name for name, _ in fields))
        if not (
            _is_request(names)
            and headers[b":path"]
            and headers.get(b"te", b"trailers") == b"trailers"
        ):
            self._forget()
            return None
        if len(self._decoded) < _MAX_DECODED and _ONLY_INDEXES.fullmatch(block):
            self._decoded[block] = headers
        elif len(self._starts) < _MAX_DECODED and start:
            self._starts[start] = headers
        else:
            self._forget()
        return headers

    def _forget(self) -> None:
        self._decoded.clear()
        self._starts.clear()
