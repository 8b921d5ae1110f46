"""The plan of a copy between GPU hosts, for random shardings."""

import random

import pytest

from byways.base.topology import SliceShape, Topology
from byways.ifrt.dtypes import BY_NAME
from byways.ifrt.sharding import Sharding, Tiling, box_shape
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.data.permutes import piece_key, plan_permutes
from byways.proxy.core.data.planner import plan_copies
from byways.proxy.core.ops.arrays import Array, Part
from byways.proxy.core.ops.ops import Move

TOPOLOGY, SHAPE = Topology([SliceShape(2, 2)] * 2), (8, 12)


def random_array(draw):
    rows, columns, replicas = draw.choice([(1, 1, 1), (2, 1, 2), (1, 4, 1), (2, 2, 2), (1, 1, 4)])
    tiles = [(row, column) for row in range(rows) for column in range(columns)] * replicas
    devices = tuple(draw.sample(range(8), len(tiles)))
    sharding = Sharding(devices, tiling=Tiling((rows, columns), tuple(tiles)))
    places = DeviceList(devices, TOPOLOGY)
    return Array(BY_NAME["int32"], SHAPE, sharding, places, sharding.shard_shapes(SHAPE), None)


@pytest.mark.parametrize("seed", range(4))
def test_each_host_gets_each_piece_that_it_lacks_once_from_a_device_that_has_it(seed):
    draw = random.Random(seed)
    for _ in range(50):
        source, target = random_array(draw), random_array(draw)
        ends = [
            (a.sharding.boxes(SHAPE), tuple(TOPOLOGY.devices[d] for d in a.device_list.devices))
            for a in (source, target)
        ]
        copies = plan_copies(*ends[0], *ends[1])
        op = Move(None, 2, target, [[Part(1, source, *copy) for copy in each] for each in copies])
        lacking = {
            piece_key(host, part)
            for host, parts in zip(target.device_list.host_of, op.shards, strict=True)
            for part in parts
            if source.device_list.host_of[part.shard] != host
        }
        permutes, brought = plan_permutes(op, 100), []
        for permute in permutes:
            senders = [sender for sender, _ in permute.received.values()]
            assert sorted(senders) == sorted(permute.sent)
            for receiver, (sender, piece) in permute.received.items():
                part = permute.sent[sender]
                assert piece == piece_key(TOPOLOGY.devices[receiver].host, part)
                assert source.device_list.devices[part.shard] == sender
                whole = source.shard_shapes[part.shard]
                assert permute.shape == (box_shape(part.box) if part.box else whole)
                brought.append(piece)
        assert len(brought) == len(lacking) and set(brought) == lacking
        assert not permutes or plan_permutes(op, len(permutes) - 1) is None
