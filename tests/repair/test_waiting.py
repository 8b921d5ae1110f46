"""When repair is on, for how long clients wait, and what they can do meanwhile."""

import jax
import numpy as np
import pytest

from byways.launch.spec.cluster import ClusterSpec
from striking import strike, wait_until_safe
from support import assert_lost, states, wait_until


@pytest.mark.parametrize(
    ("settings", "repairs"),
    [
        ({}, False),
        ({"slices": 2}, True),
        ({"scratch": "/scratch"}, True),
        ({"slices": 2, "spare_slices": 1}, True),
        ({"slices": 2, "repair": False}, False),
        ({"slices": 2, "elastic_slices": 1}, False),
        ({"slices": 2, "min_slices": 1}, False),
        ({"slices": 2, "elastic_slices": 1, "repair": True}, True),
    ],
)
def test_the_default(settings, repairs):
    assert ClusterSpec(**settings).repairs == repairs


@pytest.mark.slow
def test_by_default_clients_wait_only_while_a_replacement_can_come(start_cluster):
    cluster = start_cluster(slices=2, spare_slices=1, max_slice_restarts=0)
    kept, x = (jax.device_put(np.arange(4), device) + 1 for device in jax.devices())
    strike(cluster, 1)
    assert (x * 2).tolist() == [2, 4, 6, 8], "the spare has taken over"
    wait_until(lambda: states(cluster) == ["ready", "ready"], "the spare")
    strike(cluster, 1)
    assert "Its arrays are gone" in assert_lost(x * 2, 1)
    assert kept.tolist() == [1, 2, 3, 4]
    wait_until(lambda: "no second slice" in (cluster.status()["repair"]["trouble"] or ""), "a word")


@pytest.mark.slow
@pytest.mark.parametrize("slices", [1, 2])
def test_arrays_are_read_from_their_safe_copies(start_cluster, processes, tmp_path, slices):
    settings = {"repair": True, "max_replay": 2, "max_slice_restarts": 0, "activate": False}
    cluster = start_cluster(
        slices, 1, 2, scratch=tmp_path / "s" if slices == 1 else None, **settings
    )
    script = """
        import byways
        byways.connect()
        split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        values = [np.arange(size, dtype=np.int32) + size for size in (*range(4, 84, 4), 1 << 20)]
        tree = jax.block_until_ready([jax.device_put(value, split) * 1 for value in values])
        print("made")
        input()
        np.testing.assert_equal(np.asarray(tree[0].block_until_ready()), values[0])
        np.testing.assert_equal(jax.device_get(tree), values)
    """
    clients = [processes.client(cluster.env | {"BYWAYS_PLUGIN": on}, script) for on in "01"]
    for client in clients:
        client.wait_for("made")
    wait_until_safe(cluster)
    strike(cluster, 0)
    for client in clients:
        assert cluster.status()["repair"]["waiting"]
        client.proceed()
        client.finish(timeout=60)
