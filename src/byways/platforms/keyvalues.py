"""The worker's side of a key-value store in the proxy, through which a program's hosts connect."""

import threading
from collections.abc import Callable

import msgspec

Reader = Callable[[bytes | None], None]
"""A callback that gets a key's value, or None if the store was closed before the value came."""


class KeyValues:
    """Reads and writes the proxy's key-value store for one attempt of a program's hosts to connect.

    Any thread may use it.
    """

    def __init__(self, put: Callable[..., None], get: Callable[[str], None]) -> None:
        """`put` and `get` take the fields of a `Put` and a `Get`, and send them to the proxy."""
        self.put, self._get = put, get
        self._readers: dict[str, list[Reader]] = {}
        self._parts: dict[str, list[bytes]] = {}
        """By key: all parts of each value to which this host has added a part with `put_part`.

        A list is empty until the proxy sends the parts.
        """
        self._lock = threading.Lock()
        self._closed = False

    def get(self, key: str, reader: Reader) -> None:
        with self._lock:
            if not (closed := self._closed):
                self._readers.setdefault(key, []).append(reader)
        reader(None) if closed else self._get(key)

    def put_part(self, key: str, value: bytes, index: int, count: int) -> None:
        """Put one of the `count` parts of a value. The proxy sends all parts to whoever put one."""
        with self._lock:
            self._parts.setdefault(key, [])
        self.put(key, value, index, count)

    def get_part(self, key: str, index: int, reader: Reader) -> None:
        def read(whole: bytes | None) -> None:
            reader(None if whole is None else self._parts[key][index])

        with self._lock:
            if not (self._closed or self._parts.get(key)):
                return self._readers.setdefault(key, []).append(read)
        read(None if self._closed else b"")

    def answer(self, key: str, value: bytes) -> None:
        with self._lock:
            if key in self._parts:
                self._parts[key] = msgspec.msgpack.decode(value, type=list[bytes])
            readers = self._readers.pop(key, [])
        for reader in readers:
            reader(value)

    def close(self) -> None:
        with self._lock:
            self._closed, waiting, self._readers = True, self._readers, {}
        for reader in [reader for readers in waiting.values() for reader in readers]:
            reader(None)
