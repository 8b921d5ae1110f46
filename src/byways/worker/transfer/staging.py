"""Passing a shard between a device and the network, with only a few chunks in host memory."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator

from byways.base.shapes import Box, Shape
from byways.ifrt.sharding import box_shape
from byways.platforms import DeviceShard, Shard
from byways.worker.buffers import shards

CHUNK_BYTES = 4 << 20
_WINDOW_CHUNKS = 4


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def shifted(box: Box, outer: Box | None) -> Box:
    """Move `box`, which is relative to the corner of `outer`, into `outer`'s coordinates."""
    if outer is None:
        return box
    return tuple((a + origin, b + origin) for (a, b), (origin, _) in zip(box, outer, strict=True))


def chunks_of(shape: Shape, itemsize: int, limit: int = CHUNK_BYTES) -> Iterator[Box]:
    """Splits a row-major shard into consecutive, contiguous boxes of at most `limit` bytes."""
    if math.prod(shape) * itemsize <= limit:
        yield whole(shape)
        return
    axis = next(at for at in range(len(shape)) if math.prod(shape[at + 1 :]) * itemsize <= limit)
    rest, length = shape[axis + 1 :], shape[axis]
    step = limit // (math.prod(rest) * itemsize)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, length, step):
            yield (
                *((at, at + 1) for at in outer),
                (start, min(start + step, length)),
                *whole(rest),
            )


class Outflow:
    """A rectangular part of a shard that is read from its device chunk by chunk, as it is sent."""

    def __init__(self, shard: DeviceShard, box: Box | None, on_end: Callable[[], None]) -> None:
        shape = box_shape(box) if box else shard.shape
        self.nbytes = math.prod(shape) * shard.itemsize
        self.chunks = shard.stream(shifted(each, box) for each in chunks_of(shape, shard.itemsize))
        self._on_end = on_end

    def close(self) -> None:
        """Release the shard, whether or not it was sent."""
        self.chunks = iter(())
        self._on_end()


class Window:
    """Counts the chunks that wait for one device, and slows their link to the device's pace.

    A device may be busy for long, or run a program that needs later data on the same link. So after
    `patience` seconds the link goes on, and chunks pile up until the device catches up.
    """

    def __init__(self, patience: float) -> None:
        self._patience, self._changed = patience, threading.Condition()
        self._waiting, self._overflowing = 0, False

    def enter(self) -> None:
        with self._changed:
            if not self._overflowing:
                self._overflowing = not self._changed.wait_for(self._has_room, self._patience)
            self._waiting += 1

    def leave(self) -> None:
        with self._changed:
            self._waiting -= 1
            if self._has_room():
                self._overflowing = False
                self._changed.notify_all()

    def _has_room(self) -> bool:
        return self._waiting < _WINDOW_CHUNKS


class Inflow:
    """Regroups an incoming shard's bytes into chunks that can each be copied to a device.

    Each chunk goes to the `takers` once it is full, however the sender has divided the bytes.
    """

    def __init__(self, shape: Shape, itemsize: int) -> None:
        self.nbytes, self._itemsize = math.prod(shape) * itemsize, itemsize
        self.takers: list[Callable[[Shard, Box], None]] = []
        self.begun = False
        self._boxes = chunks_of(shape, itemsize)
        self._chunk: tuple[Box, Shard] | None = None
        self._filled = 0

    def room(self, size: int) -> Shard:
        """The host memory into which to receive the shard's next bytes, at most `size` of them."""
        if self._chunk is None:
            box = next(self._boxes)
            self._chunk = box, shards.allocate(math.prod(box_shape(box)) * self._itemsize)
        return self._chunk[1][self._filled : self._filled + size]

    def advance(self, size: int) -> None:
        assert self._chunk is not None
        (box, memory), self._filled = self._chunk, self._filled + size
        if self._filled == memory.size:
            self._chunk, self._filled = None, 0
            for take in self.takers:
                take(shards.shaped(memory, box_shape(box), self._itemsize), box)
