"""Memory that the proxy shares with a worker on its host, so that chunks bypass the socket.

Each direction has a few slots, and each slot has a flag that its reader sets to mark it free.
Nobody waits for a slot: with none free, a chunk goes through the socket, which gives backpressure.
The flags start unset, so no slot is used until the worker has opened the memory.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Iterator

from byways.base.errors import LinkError
from byways.protocol.bulk import Chunk, Share, SharedChunk
from byways.protocol.messages import Payload, parts_of

SLOTS = 6
SLOT_BYTES = 1 << 20
_FLAG_BYTES = 4096
_SIZE = _FLAG_BYTES + 2 * SLOTS * SLOT_BYTES
_FREE = b"\1"


class SharedMemory:
    """One end of the shared memory, for one thread. The memory is freed once both ends are gone."""

    def __init__(self, descriptor: int, offering: bool) -> None:
        """Map the memory, and take ownership of `descriptor`. `offering` is true at the proxy."""
        try:
            os.ftruncate(descriptor, _SIZE)
            self._memory = mmap.mmap(descriptor, _SIZE)
        except OSError:
            os.close(descriptor)
            raise
        self._descriptor = descriptor
        first, second = range(SLOTS), range(SLOTS, 2 * SLOTS)
        self._outgoing, self._incoming = (first, second) if offering else (second, first)

    @classmethod
    def create(cls) -> tuple["SharedMemory", Share]:
        """Create the memory, and its offer to a worker. Raises `OSError` if the system refuses."""
        if not hasattr(os, "memfd_create"):
            raise OSError("this Python has no memfd_create")
        name = f"byways-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        return cls(descriptor, offering=True), Share(os.getpid(), descriptor, name)

    @classmethod
    def find(cls, offer: Share) -> "SharedMemory | None":
        """Open the memory that the proxy offers.

        Returns None if this worker cannot, as when the proxy is another user's or in another
        container.
        """
        path, name = f"/proc/{offer.pid}/fd/{offer.descriptor}", f"/memfd:{offer.name} (deleted)"
        try:
            pinned = os.open(path, os.O_PATH)  # `O_PATH` pins the file without opening it.
            try:
                if os.readlink(path := f"/proc/self/fd/{pinned}") != name:
                    return None
                shared = cls(os.open(path, os.O_RDWR), offering=False)
            finally:
                os.close(pinned)
        except OSError:
            return None
        shared._memory[: 2 * SLOTS] = _FREE * 2 * SLOTS
        return shared

    def pack(self, chunk: Chunk, payload: Payload) -> tuple[Chunk | SharedChunk, Payload]:
        """Move a chunk's payload to a free slot, if there is one. Returns what to send instead."""
        parts = parts_of(payload)
        size = sum(map(len, parts))
        slot = self._memory.find(_FREE, self._outgoing.start, self._outgoing.stop)
        if slot < 0 or size > SLOT_BYTES:
            return chunk, payload
        self._memory[slot], at = 0, _FLAG_BYTES + slot * SLOT_BYTES
        for part in parts:
            self._memory[at : at + len(part)] = part
            at += len(part)
        return SharedChunk(chunk, slot, size), b""

    @contextlib.contextmanager
    def unpack(self, message: SharedChunk) -> Iterator[memoryview]:
        """A view of a chunk's bytes in their slot, which is freed when the `with` block ends."""
        slot, size = message.slot, message.size
        if slot not in self._incoming or not 0 <= size <= SLOT_BYTES:
            raise LinkError(f"it cannot have put {size} bytes in slot {slot}")
        at = _FLAG_BYTES + slot * SLOT_BYTES
        yield memoryview(self._memory)[at : at + size]
        os.pwrite(self._descriptor, _FREE, slot)  # A plain store might overtake the reads.

    def close(self) -> None:
        """Close the descriptor. The mapping lasts as long as this object and its views."""
        os.close(self._descriptor)
