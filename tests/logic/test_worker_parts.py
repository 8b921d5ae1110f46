"""Blocks' waiters, the inbox, and the owner of a session's threads."""

import math
import queue
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from byways.base.errors import Code, Failure
from byways.protocol import bulk
from byways.protocol import instructions as ins
from byways.protocol.reports import Crashed
from byways.worker.buffers.blocks import Block
from byways.worker.buffers.shards import cut
from byways.worker.host import Host
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.inbox import Inbox
from byways.worker.transfer.reading import read
from byways.worker.transfer.staging import Window, chunks_of

ERROR = Failure.of(Code.UNAVAILABLE, "it failed")
PEER = 5


def explode(*_):
    raise ZeroDivisionError


def test_a_waiters_exception_reaches_its_owner_and_nobody_else():
    first, second, errors, woken = Block(()), Block(()), [], []
    first.when_done(lambda _: second.fill([]), pytest.fail)
    for block in (first, second):
        block.when_done(explode, errors.append)
        block.when_done(woken.append, pytest.fail)
    first.fill([])
    first.when_done(explode, errors.append)
    assert woken == [first, second]
    assert list(map(type, errors)) == [ZeroDivisionError] * 3


@pytest.mark.parametrize("how", ["thread", "pool", "copy"])
def test_the_proxy_hears_of_a_threads_exception_and_the_threads_end(how):
    reports, before = queue.SimpleQueue(), set(threading.enumerate())
    thread_pools = ThreadPools(Host(None, "host 0", 0, "", 1.0, reports.put), session=7)
    {
        "thread": lambda: thread_pools.start("faulty", explode),
        "pool": lambda: thread_pools.pool("faulty", 1).submit(explode),
        "copy": lambda: thread_pools.soon(1 << 30, explode),
    }[how]()
    report = reports.get(timeout=60)
    assert (type(report), report.session) == (Crashed, 7)
    assert "ZeroDivisionError" in report.error.message
    thread_pools.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


@pytest.mark.parametrize("copies", [False, True])
def test_a_view_that_takes_a_large_copy_is_left_to_another_thread(copies):
    thread_pools, taken = (
        ThreadPools(Host(None, "host 0", 0, "", 1.0, pytest.fail), 7),
        queue.SimpleQueue(),
    )
    port = SimpleNamespace(copies=copies, view=lambda *_: (threading.get_ident(), block.readers[:]))
    block = Block([512 << 20], done=True, port=port)
    read(block, None, taken.put, thread_pools)
    ((thread, readers),) = taken.get(timeout=60)
    assert (thread != threading.get_ident()) == copies
    assert readers and not block.readers  # Meanwhile a donation would be given a copy.
    thread_pools.close()


def test_a_link_waits_only_once_for_a_device_that_takes_nothing(monkeypatch):
    window, waits = Window(patience=0), []
    monkeypatch.setattr(window._changed, "wait_for", lambda room, _: room() or waits.append(None))
    for stall in (1, 2):
        for step in [window.enter] * 20 + [window.leave] * 20:
            step()
        assert len(waits) == stall


ENDINGS = {
    "its sender is lost": lambda inbox: inbox.fail_from({PEER}, ERROR),
    "its sender gives up": lambda inbox: inbox.settle(1, ERROR),
    "it arrives": lambda inbox: inbox.deliver(1, b"1234"),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("late", ["chunk", "error"])
def test_what_comes_after_a_transfer_has_ended_leaves_nothing(ending, late):
    inbox = Inbox("host 0")
    block = inbox.expect(1, PEER)
    ENDINGS[ending](inbox)
    assert block.done
    if late == "chunk":
        assert inbox.memory_for(bulk.Chunk(1, 1, 0, 1 << 20)) is None
    else:
        inbox.settle(1, ERROR)
    assert not inbox._arrivals


def test_a_chunk_after_an_error_that_came_before_the_instruction_leaves_nothing():
    inbox = Inbox("host 0")
    inbox.settle(1, ERROR)
    assert inbox.expect(1, ins.PROXY_HOST_SLOT).error == ERROR
    assert inbox.memory_for(bulk.Chunk(1, 1, 0, 1 << 20)) is None
    assert not inbox.transfers()


@pytest.mark.parametrize("seed", range(3))
def test_chunks_are_a_shards_bytes_in_order(seed):
    rng = random.Random(seed)
    for _ in range(200):
        shape, limit = [rng.randint(1, 7) for _ in range(rng.randrange(5))], rng.randint(4, 300)
        shard = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        pieces = [cut(shard, box) for box in chunks_of(tuple(shape), 4, limit)]
        assert all(0 < piece.nbytes <= limit for piece in pieces)
        assert b"".join(piece.tobytes() for piece in pieces) == shard.tobytes()
