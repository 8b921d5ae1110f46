"""Reads this host's shards of an array once they are ready, without making the caller wait."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from byways.base.errors import Failure
from byways.base.shapes import Box
from byways.platforms import AnyShard, Shard
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block, when_all_done
from byways.worker.thread_pools import ThreadPools


def read(
    block: Block,
    positions: Sequence[int] | None,
    then: Callable[[list[AnyShard] | Failure], object],
    thread_pools: ThreadPools,
) -> None:
    """Once the array `block` is ready, call `then` with some of its shards, or with its error.

    `positions` are indices into this host's shards, and None means all. The shards stay valid even
    if the array is donated later.
    """

    def take() -> None:
        wanted = range(len(block.sizes)) if positions is None else positions
        try:
            outcome = block.error or [block.view(position) for position in wanted]
        except Exception as error:
            outcome = _failure(error, thread_pools)
        block.readers.pop()
        then(outcome)

    def done(_: Block) -> None:
        if block.shards is None and block.port is not None and block.port.copies:
            thread_pools.soon(sum(block.sizes), take)
        else:
            take()

    block.readers.append(None)
    block.when_done(done, thread_pools.fail)


def read_to_host(
    block: Block,
    positions: Sequence[int] | None,
    then: Callable[[list[Shard] | Failure], object],
    thread_pools: ThreadPools,
    box: Box | None = None,
) -> None:
    """Like `read`, but brings the shards, or a box of each, to host memory."""
    read(
        block, positions, lambda taken: bring_to_host(taken, then, thread_pools, box), thread_pools
    )


def bring_to_host(
    taken: list[Any] | Failure,
    then: Callable[[list[Shard] | Failure], object],
    thread_pools: ThreadPools,
    box: Box | None = None,
) -> None:
    if isinstance(taken, Failure):
        then(taken)
    elif not taken or isinstance(taken[0], np.ndarray):
        then([shards.cut(shard, box) for shard in taken] if box else taken)
    else:
        copies = [shard.to_host(box) for shard in taken]
        thread_pools.reader(taken[0].device).submit(lambda: then(_call_all(copies, thread_pools)))


def host_copy(source: Block, positions: Sequence[int] | None, thread_pools: ThreadPools) -> Block:
    """A future of host-memory versions of the shards of `source` with these indices (None for all).

    Shards that are already in host memory are not copied.
    """
    copy = Block(source.sizes if positions is None else [source.sizes[at] for at in positions])
    read_to_host(source, positions, copy.settle, thread_pools)
    return copy


def derive(
    source: Block,
    result: Block,
    convert: Callable[[Any], AnyShard] | None,
    thread_pools: ThreadPools,
) -> Block:
    """Once `source` is done, fill `result` with its shards, passed through `convert` if given.

    Returns `result` at once. If `source` fails, so does `result`.
    """

    def finish(taken: list[AnyShard]) -> None:
        assert convert is not None
        try:
            converted = [convert(shard) for shard in taken]
        except Exception as error:
            return result.fail(thread_pools.copy_failure(error))
        result.fill(converted)

    def take(taken: list[AnyShard] | Failure) -> None:
        if convert is None or isinstance(taken, Failure):
            result.settle(taken)
        elif not taken or isinstance(taken[0], np.ndarray):
            thread_pools.soon(sum(result.sizes), lambda: finish(taken))
        else:
            thread_pools.writer(taken[0].device).submit(finish, taken)

    read(source, None, take, thread_pools)
    return result


def when_all_ready(
    blocks: Sequence[Block], report: Callable[[Failure | None], None], thread_pools: ThreadPools
) -> None:
    """Like `when_all_done`, but also waits for the copies that are still queued on devices."""

    def wait(waits: list[Callable[[], None]]) -> None:
        outcome = _call_all(waits, thread_pools)
        report(outcome if isinstance(outcome, Failure) else None)

    def done(error: Failure | None) -> None:
        held = (shard for block in blocks for shard in block.shards or ())
        on_devices = [shard for shard in held if not isinstance(shard, np.ndarray)]
        if error is None and (waits := [w for shard in on_devices if (w := shard.pending())]):
            thread_pools.reader(on_devices[0].device).submit(wait, waits)
        else:
            report(error)

    when_all_done(blocks, done, thread_pools.fail)


def _call_all(
    copies: Sequence[Callable[[], Any]], thread_pools: ThreadPools
) -> list[Any] | Failure:
    try:
        return [copy() for copy in copies]
    except Exception as error:
        return _failure(error, thread_pools)


def _failure(error: Exception, thread_pools: ThreadPools) -> Failure:
    return Failure.from_exception(error, f"reading an array on {thread_pools.where}")
