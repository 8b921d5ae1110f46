import os
import random
from collections import deque

import msgspec
import pytest

from byways.base.errors import LinkError
from byways.protocol.bulk import Chunk, Share, SharedChunk
from byways.transport.shared import SLOT_BYTES, SLOTS, SharedMemory

CHUNK = Chunk(1, 2, 0, 3)


@pytest.fixture
def offered():
    proxy, offer = SharedMemory.create()
    yield proxy, offer
    proxy.close()


@pytest.fixture
def ends(offered):
    worker = SharedMemory.find(offered[1])
    yield offered[0], worker
    worker.close()


@pytest.mark.parametrize("seed", range(3))
def test_chunks_arrive_whole_both_ways_however_late_they_are_read(ends, seed):
    rng, under_way, kinds = random.Random(seed), (deque(), deque()), set()
    noise = rng.randbytes(2 * SLOT_BYTES)
    for _ in range(600):
        queue = under_way[sender := rng.randrange(2)]
        if rng.random() < 0.55:
            start, size = rng.randrange(9999), rng.choice([1, 999, SLOT_BYTES, SLOT_BYTES + 1])
            data, cut = noise[start : start + size], rng.randrange(size)
            fits = size <= SLOT_BYTES and len(queue) < SLOTS
            message, payload = ends[sender].pack(CHUNK, [data[:cut], memoryview(data)[cut:]])
            kinds.add((size <= SLOT_BYTES, fits))
            if fits:
                assert (message.chunk, payload) == (CHUNK, b"")
                queue.append((message, data))
            else:
                assert (message, b"".join(payload)) == (CHUNK, data)
        elif queue:
            message, data = queue.popleft()
            with ends[1 - sender].unpack(message) as view:
                assert bytes(view) == data
    assert len(kinds) == 3


def test_nothing_is_put_where_the_worker_has_not_found_it(offered, tmp_path):
    proxy, offer = offered
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "file").open("wb") as file, (tmp_path / "pipe").open("r+b", 0) as pipe:
        before = len(os.listdir("/proc/self/fd"))
        for wrong in (
            msgspec.structs.replace(offer, name="byways-another"),
            msgspec.structs.replace(offer, pid=0),
            *(Share(offer.pid, other.fileno(), offer.name) for other in (file, pipe)),
        ):
            assert SharedMemory.find(wrong) is None
        assert len(os.listdir("/proc/self/fd")) == before
    assert (tmp_path / "file").stat().st_size == 0
    assert proxy.pack(CHUNK, b"abc") == (CHUNK, b"abc")


@pytest.mark.parametrize(("slot", "size"), [(-1, 1), (SLOTS, 1), (0, -1), (0, SLOT_BYTES + 1)])
def test_a_slot_that_the_sender_cannot_have_filled_is_refused(ends, slot, size):
    with pytest.raises(LinkError), ends[1].unpack(SharedChunk(CHUNK, slot, size)):
        pass
