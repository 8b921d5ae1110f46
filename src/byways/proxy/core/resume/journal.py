"""The journal of one client's run: the keys of its ops, and the small values that it fetched.

A snapshot is stored with exactly the entries of the ops before it. With fewer, the next run would
compute those ops, and all that they need. With more, it would defer ops past the snapshot.
"""

import itertools
from collections.abc import Callable

from byways.protocol import resume

CHUNK_BYTES = 1 << 20


class Journal:
    """Collects one client's journal entries, and hands them to storage in chunks."""

    def __init__(self, store_chunk: Callable[[bytes], str]) -> None:
        self._store_chunk = store_chunk
        self.chunks: list[str] = []
        self._tail = bytearray()
        self._tickets = itertools.count(1)
        self._open: dict[int, None] = {}
        self._mark: int | None = None
        """While a snapshot is being stored, the ticket number at which it was taken. Entries with
        lower tickets are stored with that snapshot, and the others wait in `_later`."""
        self._later = bytearray()

    def reserve(self) -> int:
        """Reserve an entry for an op whose key or value may come later.

        Returns a ticket, which the caller must pass to `add` or `cancel`.
        """
        self._open[ticket := next(self._tickets)] = None
        return ticket

    def cancel(self, ticket: int) -> None:
        del self._open[ticket]

    def add(self, key: bytes, value: bytes = b"", ticket: int | None = None) -> None:
        if ticket is not None:
            del self._open[ticket]
        if self._mark is not None and (ticket is None or ticket > self._mark):
            self._later += resume.entry(key, value)
        else:
            self._append(resume.entry(key, value))

    def _append(self, entries: bytes | bytearray) -> None:
        self._tail += entries
        if len(self._tail) >= CHUNK_BYTES:
            self.chunks.append(self._store_chunk(bytes(self._tail)))
            self._tail.clear()

    def mark(self) -> None:
        """Note that a snapshot is taken now, so that `take` returns only earlier ops' entries."""
        self._mark = next(self._tickets)

    def take(self) -> tuple[list[str], bytes] | None:
        """Return the journal up to the last `mark`: its chunks' names, and the entries after them.

        Returns None while an entry that was reserved before the mark is still missing.
        """
        assert self._mark is not None
        if next(iter(self._open), self._mark) < self._mark:
            return None
        taken = self.chunks[:], bytes(self._tail)
        self.unmark()
        return taken

    def unmark(self) -> None:
        later, self._later, self._mark = self._later, bytearray(), None
        self._append(later)
