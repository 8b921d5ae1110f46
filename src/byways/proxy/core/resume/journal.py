"""Records a hash of each of a client's ops, and the small values that the client fetched.

From this *journal*, a later run learns what it can skip. A snapshot is stored with exactly the
entries of the ops before it. With fewer, the next run would compute those ops again. With more, it
would skip ops whose results the snapshot lacks.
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
        """While a snapshot is being stored, its place in the numbering of `reserve`. Entries
        reserved before it are stored with that snapshot, and the others wait in `_later`."""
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
        """Return the entries from before the last `mark`, to be stored with its snapshot.

        The result has the names of the full chunks, and the encoded entries that are in no chunk
        yet. It is None while an entry that was reserved before the mark is still missing.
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
