"""Holds uploaded bytes until a worker takes them: in memory up to a budget, then on disk.

The client that holds the most is the one that spills, so a full disk never fails a client whose
uploads flow. Each file has one client's bytes, and is removed with the last of them.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from byways.protocol.messages import Buffer

MEMORY_BUDGET = 96 << 20


class Disk(Protocol):
    """File operations that run in order, in the background. `done` is called at the end."""

    def append(
        self, file: int, parts: list[Buffer], done: Callable[[OSError | None], None]
    ) -> None: ...

    def read(
        self, file: int, offset: int, size: int, done: Callable[[bytes | OSError], None]
    ) -> None: ...

    def remove(self, file: int) -> None: ...


@dataclass(slots=True, eq=False)
class _File:
    number: int
    size: int = 0
    segments: int = 0


@dataclass(slots=True, eq=False)
class Segment:
    """Consecutive bytes of one upload, which are in memory, on disk, or both."""

    size: int
    data: Buffer | None
    """The segment's bytes, or None while they are only on disk and once they are discarded."""
    file: _File | None = None
    offset: int = 0
    error: OSError | None = None
    """The disk error that lost the bytes, if any."""
    wanted: bool = False
    """Whether an upload needs the bytes soon, so they are being read back or stay in memory."""
    gone: bool = False


@dataclass(slots=True, eq=False)
class ClientBuffer:
    """Tracks one client's uploaded bytes that the proxy holds, in memory or in a file."""

    changed: Callable[[], None]
    """Called when the disk has done something for this client, or has made room."""
    in_memory: int = 0
    wanted: int = 0
    damaged: bool = False
    """Whether a segment has had a disk error. `Uploads` resets this."""
    movable: dict[Segment, None] = field(default_factory=dict)
    file: _File | None = None


class SpillBuffer:
    """The uploaded bytes of all clients that the proxy still holds, in memory or on disk."""

    def __init__(self, disk: Disk, budget: int = MEMORY_BUDGET) -> None:
        self._disk, self._budget = disk, budget
        self.in_memory = self.on_disk = 0
        self._client_buffers: list[ClientBuffer] = []
        self._files = itertools.count()
        self._writing = False

    def client_buffer(self, changed: Callable[[], None]) -> ClientBuffer:
        self._client_buffers.append(client_buffer := ClientBuffer(changed))
        return client_buffer

    def close(self, client_buffer: ClientBuffer) -> None:
        self._client_buffers.remove(client_buffer)

    def crowded(self, client_buffer: ClientBuffer) -> bool:
        """Whether the proxy must stop reading this client's uploads until the disk catches up."""
        over_budget = self.in_memory > self._budget
        holds_much = 4 * client_buffer.in_memory > self._budget
        return self._writing and over_budget and holds_much

    def put(self, client_buffer: ClientBuffer, data: Buffer) -> Segment:
        segment = Segment(len(data), data)
        client_buffer.movable[segment] = None
        self._count(client_buffer, segment.size)
        if 6 * self.in_memory > 5 * self._budget:
            self._spill()
        return segment

    def load(self, client_buffer: ClientBuffer, segments: Sequence[Segment]) -> bool:
        """Whether all the segments are in memory. If not, read them back when there is room."""
        if all(segment.data is not None for segment in segments):
            return True
        # A load that has begun is always finished, since only taking its segments makes room.
        if 12 * client_buffer.wanted >= self._budget and not segments[0].wanted:
            return False
        for segment in segments:
            if not segment.wanted:
                segment.wanted = True
                client_buffer.wanted += segment.size
                client_buffer.movable.pop(segment, None)
                if segment.data is None and segment.file is not None:
                    self._read(client_buffer, segment, segment.file)
        return False

    def unload(self, client_buffer: ClientBuffer, segments: Iterable[Segment]) -> None:
        """Mark these segments as no longer needed soon. Any that are in memory stay there."""
        for segment in segments:
            if segment.wanted:
                segment.wanted = False
                client_buffer.wanted -= segment.size
                client_buffer.changed()

    def discard(self, client_buffer: ClientBuffer, segment: Segment) -> None:
        segment.gone = True
        client_buffer.movable.pop(segment, None)
        if segment.wanted:
            client_buffer.wanted -= segment.size
            client_buffer.changed()
        if segment.data is not None:
            segment.data = None
            self._count(client_buffer, -segment.size)
        if (file := segment.file) is not None:
            segment.file = None
            file.segments -= 1
            if not file.segments:
                self.on_disk -= file.size
                self._disk.remove(file.number)
                client_buffer.file = None if client_buffer.file is file else client_buffer.file

    def _count(self, client_buffer: ClientBuffer, size: int) -> None:
        self.in_memory += size
        client_buffer.in_memory += size

    def _spill(self) -> None:
        """Write some bytes of the client with the most in memory to disk.

        Its newest bytes go first, since they are needed last.
        """
        client_buffer = max(self._client_buffers, key=lambda client_buffer: client_buffer.in_memory)
        if self._writing or not client_buffer.movable:
            return
        if client_buffer.file is None or 3 * client_buffer.file.size >= 2 * self._budget:
            client_buffer.file = _File(next(self._files))
        file, start, batch = client_buffer.file, client_buffer.file.size, []
        while client_buffer.movable and 12 * (file.size - start) < self._budget:
            segment, _ = client_buffer.movable.popitem()
            segment.file, segment.offset = file, file.size
            file.size += segment.size
            batch.append(segment)
        file.segments += len(batch)
        self.on_disk += file.size - start
        self._writing = True
        parts = [segment.data for segment in batch if segment.data is not None]
        self._disk.append(
            file.number, parts, lambda error: self._written(client_buffer, batch, error)
        )

    def _written(
        self, client_buffer: ClientBuffer, batch: list[Segment], error: OSError | None
    ) -> None:
        self._writing = False
        if error is not None:
            # After a failed write, the file's length is unknown, so it takes no more.
            client_buffer.file, client_buffer.damaged = None, True
        for segment in batch:
            if not (segment.gone or segment.wanted):
                segment.data, segment.error = None, error
                self._count(client_buffer, -segment.size)
        for each in list(self._client_buffers):
            each.changed()
        if 6 * self.in_memory > 5 * self._budget:
            self._spill()

    def _read(self, client_buffer: ClientBuffer, segment: Segment, file: _File) -> None:
        def done(outcome: bytes | OSError) -> None:
            if segment.gone or segment.data is not None:
                return
            if isinstance(outcome, OSError):
                segment.error, client_buffer.damaged = outcome, True
            else:
                segment.data = outcome
                self._count(client_buffer, segment.size)
            client_buffer.changed()

        self._disk.read(file.number, segment.offset, segment.size, done)
