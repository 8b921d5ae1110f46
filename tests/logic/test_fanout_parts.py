"""What a forwarder tells the proxy, who is in which fan-out group, and Gloo's exchange."""

import random

import numpy as np
import pytest

from byways.base.errors import Code, Failure
from byways.base.topology import SliceShape, Topology
from byways.platforms.cpu import gloo_store
from byways.protocol.fanout import Answered, Forget, Gather
from byways.protocol.reports import Done
from byways.proxy.core.cluster.fanout import default_fanout
from byways.worker.fanout.forwarder import Forwarder

ERROR = Failure.of(Code.INVALID_ARGUMENT, "it failed")


def test_a_forwarder_tells_of_the_first_failure_at_once_and_of_the_end_after_the_last_answer():
    rng = random.Random(0)
    for _ in range(200):
        told, asked = [], rng.sample(range(8), rng.randint(2, 8))
        forwarder = Forwarder([None] * 8, [None] * 8, told.append)
        forwarder.hear(Gather(1, 7, sum(1 << member for member in asked)), b"")
        answers = [Done(7, rng.choice([None, None, ERROR])) for _ in asked]
        for count, (member, done) in enumerate(zip(asked[:-1], answers, strict=False), 1):
            forwarder.hear_member(member, [done])
            assert told == [Answered(None, done) for done in answers[:count] if done.error][:1]
        forwarder.hear_member(asked[-1], answers[-1:])
        assert told[-1] == Answered(min(asked), answers[-1])
        assert not forwarder.queries


def test_a_forwarder_forgets_the_queries_of_one_client():
    forwarder = Forwarder([None] * 2, [None] * 2, print)
    for message in (Gather(1, 7, 3), Gather(2, 8, 3), Forget(1)):
        forwarder.hear(message, b"")
    assert list(forwarder.queries) == [8]


@pytest.mark.parametrize(
    ("slices", "hosts", "fanout_groups"),
    [(1, 31, False), (64, 2, False), (1, 32, True), (8, 4, True)],
)
def test_only_large_clusters_have_fanout_groups(slices, hosts, fanout_groups):
    assert bool(default_fanout(Topology([SliceShape(hosts, 1)] * slices))) == fanout_groups


def test_any_value_of_gloos_survives_packing_and_its_numbers_take_little_room():
    rng = random.Random(0)
    for size in range(40):
        value = rng.randbytes(size)
        assert gloo_store.unpack(gloo_store.pack(value)) == value
    value = rng.randbytes(13) + np.arange(5, 4101, dtype="<u8").tobytes()
    assert len(gloo_store.pack(value)) < 200
