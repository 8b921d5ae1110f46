"""Trees that travel in packs, and repeated scalars, against NumPy."""

import gc
import os
import signal

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from byways.client import packs
from support import (
    assert_lost,
    bytes_in_use,
    error_of,
    fail_if,
    per_device,
    sharded,
    slice_devices,
    wait_until,
    wait_until_ready,
    worker_pid,
)

DTYPES = [np.float32, np.int8, np.bool_, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4]
SPECS = [(), ("a",), (None, "b"), ("a", "b"), (("a", "b"),), ("b", "a")]


def dispatches(cluster):
    """Each pack counts as one."""
    return cluster.status()["builtin_dispatches"]


def random_leaf(random, devices):
    spec = SPECS[random.integers(len(SPECS))]
    shape = (8, 8, 3)[: random.integers(len(spec), 4)]
    value = random.integers(-7, 7, shape).astype(DTYPES[random.integers(len(DTYPES))])
    awkward = [value, np.asfortranarray(value), np.flip(value)][random.integers(3)]
    return np.asarray(awkward).reshape(shape), sharded(
        devices, *spec, shape=(2, -1), names=("a", "b")
    )


def assert_holds(array, value, sharding):
    assert (array.dtype, array.shape, array.sharding) == (value.dtype, value.shape, sharding)
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == value[shard.index].tobytes()


@pytest.mark.parametrize("seed", range(2))
def test_a_mixed_tree_goes_up_and_comes_down(cluster, devices, seed):
    random = np.random.default_rng(seed)
    chosen = [devices[at] for at in random.permutation(8)[: 4 * (seed + 1)]]
    values, shardings = zip(*(random_leaf(random, chosen) for _ in range(200)), strict=True)
    before = dispatches(cluster)
    arrays = jax.block_until_ready(jax.device_put(values, shardings))
    assert 0 < (uploads := dispatches(cluster) - before) <= len(SPECS)
    fetched = jax.device_get({"arrays": arrays, "other": ["text", 3]})
    assert dispatches(cluster) > before + uploads and fetched["other"] == ["text", 3]
    for array, got, value in zip(arrays, fetched["arrays"], values, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (value.dtype, value.shape, value.tobytes())
        assert not got.flags.writeable and np.asarray(array) is got
    for leaf in list(zip(arrays, values, shardings, strict=True))[:40]:
        assert_holds(*leaf)


def test_leaves_are_arrays_of_their_own(cluster, devices):
    sharding, values = sharded(devices, "x"), [np.full(1024, n, np.float32) for n in range(50)]
    gc.collect()
    wait_until(lambda: not any(bytes_in_use(cluster)), "earlier arrays to be freed")
    first, second, *rest = jax.device_put(values, sharding)
    values[1][:] = -1  # The client may read a lone upload later, but a pack has its own bytes.
    del rest
    assert (jax.jit(lambda x: x + 7, donate_argnums=0)(first) == 7).all() and first.is_deleted()
    assert (np.asarray(second) == 1).all() and second.committed
    wait_until(lambda: sum(bytes_in_use(cluster)) == 4096, "the others to be freed")


def test_large_and_odd_leaves_go_the_stock_way_beside_a_pack(cluster, devices):
    split, large = sharded(devices[:2], "x"), np.arange(2 * packs.MAX_SHARD_BYTES, dtype=np.int32)
    values = [large, np.zeros((0, 2)), np.float32(2), 3, *np.eye(40, dtype=np.float64)]
    pinned = split.with_memory_kind("pinned_host")
    targets = [split, devices[3], devices[4], None, pinned, *[split] * 39]
    arrays = jax.device_put(values, targets)
    assert [a.sharding for a in arrays[4:6]] == [pinned, split] and arrays[5].dtype == np.float32
    assert arrays[3].weak_type and not arrays[3].committed
    keys = jax.random.split(jax.random.key(0), 2)
    *fetched, got_keys = jax.device_get([*arrays, keys])
    assert all(map(np.array_equal, fetched, values)) and got_keys.shape == (2,)
    with pytest.raises(ValueError, match="partitioned 2 times"):
        jax.device_put([np.ones(3)] * 40, split)


def test_a_large_partial_replica_is_sent_once(cluster, devices):
    value = np.random.default_rng(0).random((1024, 4096), np.float32)
    sharding, before = (
        sharded(devices, None, "b", shape=(4, 2), names=("a", "b")),
        dispatches(cluster),
    )
    assert_holds(jax.device_put(value, sharding), value, sharding)
    assert dispatches(cluster) == before + 1


def test_a_failed_leaf_raises_its_own_error_and_spares_the_others(cluster, devices):
    arrays = jax.device_put(list(np.ones((40, 2), np.float32)), sharded(devices[:2], "x"))
    failed = per_device(lambda x: fail_if(x[0] > 0, x), devices[:2])(arrays[0])
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.device_get([*arrays, failed])
    assert str(caught.value) == error_of(failed)
    arrays[3].delete()
    with pytest.raises(RuntimeError, match="deleted"):
        jax.device_get(arrays)
    assert np.array_equal(jax.device_get(arrays[4:]), np.ones((36, 2)))


def test_a_fetch_sees_results_that_are_donated_right_after(devices):
    sharding = sharded(devices, "x")
    step = jax.jit(lambda xs: [x + 1 for x in xs], donate_argnums=0)
    state = jax.device_put([np.full(8, n) for n in range(20)], sharding)
    for count in range(1, 6):
        state = step(state)
        assert np.array_equal(np.array(jax.device_get(state))[:, 0], np.arange(20) + count)


def test_repeated_scalars_keep_their_bits_and_their_weak_types(devices):
    x = jax.device_put(np.ones(8, np.float16), sharded(devices, "x"))
    for scalar in (0.0, -0.0, 3, float("inf"), 2j):
        expected = np.asarray(jnp.asarray(x * scalar))
        results = jax.block_until_ready([x * scalar for _ in range(40)])
        assert np.asarray(results[-1]).tobytes() == expected.tobytes()
        assert results[-1].dtype == (np.complex64 if scalar == 2j else np.float16)
    made = [jax.device_put(5, sharded(devices)) for _ in range(40)]
    made[-1].delete()
    assert made[-2] == 5 and made[-2].weak_type


def test_packs_and_scalars_outlive_a_lost_slice(start_cluster, monkeypatch):
    monkeypatch.setenv("BYWAYS_PLUGIN", "1")
    cluster = start_cluster(2, 1, elastic_slices=1, device_memory="64KiB")
    sharding, values = sharded(jax.devices(), "x"), list(np.ones((40, 2), np.float32))

    def put_and_add():
        return [leaf + 1 for leaf in jax.device_put(values, sharding)]

    lost = jax.block_until_ready(put_and_add())
    os.kill(killed := worker_pid(cluster, 1), signal.SIGKILL)
    wait_until(lambda: killed not in [w["pid"] for w in cluster.status()["workers"]], "the loss")
    wait_until_ready(cluster)
    with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
        jax.device_get(lost)
    assert_lost(lost[-1] + 1, 1)
    assert np.array_equal(jax.device_get(put_and_add()), np.full((40, 2), 2))
    # Each leaf fits or not by itself, and their pack takes no room.
    leaves = jax.device_put(list(np.ones((40, 512), np.float32)), slice_devices(0)[0])
    assert leaves[30].block_until_ready().shape == (512,)
    assert "RESOURCE_EXHAUSTED" in error_of(leaves[32])
