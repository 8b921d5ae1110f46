"""A block is this host's shards of one array: a value that may not be ready yet.

Blocks never change their value, so nothing needs to be locked. Only one queue of runs, the block's
`home`, passes it to programs. Any other reader takes views of the shards the moment that they are
ready, before that queue runs anything later. If a later run donates the block while it has views or
waiting readers, that run gets a copy.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from byways.base.errors import Failure
from byways.platforms import AnyShard, DeviceArray, Port, Shard

Waiter = Callable[["Block"], object]
OnError = Callable[[Exception], None]
Root = tuple[int, ...]
"""Identifies a shard's memory, so that memory which several arrays share is counted once.

It is the id of the array that first had the memory, and the shard's index among that array's shards
on this host. A session number comes first if that array is another client's.
"""


class _Firing(threading.local):
    queue: deque[tuple[Waiter, OnError, "Block"]] | None = None


_firing = _Firing()


class Block(msgspec.Struct, eq=False):
    """This host's shards of one array, or an error in their place, like a future.

    A block with no shards also serves as an event that waiters can be attached to.
    """

    sizes: Sequence[int]
    home: Any = None
    """The one `Lane` (queue of runs) that may pass `array` to a program, or None until one does."""
    done: bool = False
    error: Failure | None = None
    array: DeviceArray = None
    port: Port | None = None
    fit: object = None
    shards: Sequence[AnyShard] | None = None
    roots: Sequence[Root | None] | None = None
    waiters: list[tuple[Waiter, OnError]] = []
    readers: list[None] = []
    """Counts the readers that have yet to take their views of the shards.

    It is a list with one entry for each, since `append` and `pop` need no lock.
    """

    def view(self, position: int) -> AnyShard:
        if self.shards is not None:
            shard = self.shards[position]
            return shard if isinstance(shard, np.ndarray) else shard.share()
        assert self.port is not None
        return self.port.view(self.array, position)

    def views(self) -> list[AnyShard]:
        return [self.view(position) for position in range(len(self.sizes))]

    def host_view(self, position: int) -> Shard:
        """The shard with index `position` among this host's. It must be in host memory."""
        shard = self.view(position)
        assert isinstance(shard, np.ndarray)
        return shard

    def settle(self, outcome: Sequence[AnyShard] | Failure) -> None:
        self.fail(outcome) if isinstance(outcome, Failure) else self.fill(outcome)

    def fill(self, shards: Sequence[AnyShard]) -> None:
        self.shards, self.done = shards, True
        self.fire()

    def fail(self, error: Failure) -> None:
        self.error, self.done = error, True
        self.fire()

    def when_done(self, waiter: Waiter, on_error: OnError) -> None:
        """Call `waiter` once: now, or in the thread that completes the block.

        An exception from `waiter` goes to `on_error`, never to that thread or to another waiter.
        """
        if self.done:
            try:
                waiter(self)
            except Exception as error:
                on_error(error)
        else:
            self.waiters.append((waiter, on_error))
            if self.done:
                self.fire()

    def fire(self, at_once: bool = False) -> None:
        """Call the callbacks that wait for this block.

        If this thread is already inside another block's callback, they are called after that one
        returns, unless `at_once` is set.
        """
        if not self.waiters:
            return
        # Waiters complete further blocks. A queue keeps that from overflowing the stack.
        outer = _firing.queue
        queue = deque() if outer is None or at_once else outer
        while self.waiters:
            try:
                queue.append((*self.waiters.pop(0), self))
            except IndexError:  # Another thread took the last one.
                break
        if queue is outer:
            return
        _firing.queue = queue
        try:
            while queue:
                waiter, on_error, block = queue.popleft()
                try:
                    waiter(block)
                except Exception as error:
                    on_error(error)
        finally:
            _firing.queue = outer


class Result(Block):
    """This host's shards of a program's result.

    Runs that are queued behind that program in the same `Lane` need not wait for it to be ready,
    since a lane runs programs in order.
    """


def when_all_done(
    blocks: Sequence[Block], report: Callable[[Failure | None], None], on_error: OnError
) -> None:
    """Call `report` once: with the first error, or with None when all blocks are ready."""
    pending = [block for block in blocks if not block.done or block.error]
    if not pending:
        return report(None)
    if len(pending) == 1:
        return pending[0].when_done(lambda block: report(block.error), on_error)
    lock, remaining = threading.Lock(), len(pending)

    def count(block: Block) -> None:
        nonlocal remaining
        with lock:
            last = remaining == 1 or (remaining > 0 and block.error is not None)
            remaining = 0 if last else remaining - 1
        if last:
            report(block.error)

    for block in pending:
        block.when_done(count, on_error)


def when_all_settled(blocks: list[Block], then: Callable[[], None], on_error: OnError) -> None:
    """Call `then` once every block is ready or has failed. Empties the list."""

    def wait(_: object = None) -> None:
        while blocks:
            if not (block := blocks.pop()).done:
                return block.when_done(wait, on_error)
        then()

    wait()


def root_of(block: Block, handle: int, position: int) -> Root:
    return (block.roots and block.roots[position]) or (handle, position)


def shared_root(session: int, block: Block, handle: int, position: int) -> Root:
    """An id for the memory of shard `position` of array `handle` that is unique across sessions.

    It is the shard's `Root`, with the number of the session that owns the memory always in front.
    """
    return (session, *root_of(block, handle, position))[-3:]
