"""Uploads, fetches and pushes on the plugin's own connections, against NumPy."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from decoding import count_transfers, decode, pushes
from support import (
    bytes_in_use,
    fail_if,
    sharded,
    wait_until,
)

DTYPES = [np.float32, np.int8, np.bool_, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4]
SPECS = [(), ("a",), (None, "b"), ("a", "b"), (("a", "b"),), ("b", "a")]


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    return count_transfers(monkeypatch)


@pytest.mark.parametrize("seed", range(3))
def test_arrays_of_any_type_and_sharding_go_up_and_come_back(devices, seen, seed):
    random = np.random.default_rng(seed)
    for size in (8, 8, 8, 8, 8, 256, 256, 1024):
        spec, dtype = SPECS[random.integers(len(SPECS))], DTYPES[random.integers(len(DTYPES))]
        value = random.integers(-7, 7, (size, size, 3)[: random.integers(len(spec), 4)])
        value = np.asarray(value).astype(dtype)
        value = [value, np.array(value, order="F"), np.asarray(np.flip(value))][random.integers(3)]
        own = list(random.permutation(devices)) if random.integers(2) else devices
        sharding = sharded(own, *spec, shape=(2, -1), names=("a", "b"))
        array = jax.device_put(value, sharding)
        assert array.sharding == sharding and array.committed
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, value[shard.index], strict=True)
        np.testing.assert_array_equal(np.asarray(array), value, strict=True)
        assert not np.asarray(array).flags.writeable
    assert seen["send_small"] + seen["sending"] == 8 and seen["read"] >= 8


def test_an_upload_keeps_what_jax_says_of_it(devices, seen):
    loose, weak = jnp.asarray(np.arange(3.0)), jax.device_put(5, sharded(devices))
    assert not loose.committed and loose.dtype == np.float32 and weak.weak_type
    host = sharded(devices, "x").with_memory_kind("pinned_host")
    assert jax.device_put(np.arange(8), host).sharding == host
    values = itertools.count()
    replicas = jax.make_array_from_callback(
        (2,),
        sharded(devices[:4], "a", shape=(2, 2), names=("a", "b")),
        lambda _: np.int32([next(values)]),
    )
    assert [shard.data.item() for shard in replicas.addressable_shards] == [0, 1, 2, 3]
    assert seen["send_small"] >= 3


def test_a_tree_on_several_device_lists_is_fetched_at_once(devices, seen):
    values = [np.arange(1 << 18) + n for n in range(4)]
    places = devices[3], sharded(devices[:2], "x"), sharded(devices), sharded(devices[::-1], "x")
    arrays = list(map(jax.device_put, values, places))
    fetched = jax.device_get({"arrays": arrays, "again": arrays[0], "other": "text"})
    assert np.array_equal(fetched["arrays"], values) and np.array_equal(fetched["again"], values[0])
    assert seen["read"] == 1 and fetched["other"] == "text"


def test_a_fetch_that_the_stock_client_has_begun_is_not_repeated(devices, seen):
    arrays = [jax.device_put(np.arange(8) + n, sharded(devices, "x")) for n in range(3)]
    arrays[0].copy_to_host_async()
    jax.copy_to_host_async(arrays[1:])
    assert [np.asarray(array)[0] for array in arrays] == [0, 1, 2] and not seen["read"]


@pytest.mark.parametrize("count", [1, 4])
def test_a_decoding_loop_has_its_tokens_pushed(devices, seen, count):
    decode(devices[:count], 80)
    assert pushes(seen) >= 77


@pytest.mark.parametrize("period", [2, 3, 7])
def test_a_push_that_nobody_wants_is_not_taken_for_another(devices, seen, period):
    decode(devices[:4], 60, is_fetched=lambda number: number % period > 0)
    assert (pushes(seen) > 0) == (period > 2)


def test_results_may_be_fetched_late_in_any_order_and_from_any_thread(devices, seen):
    rows = sharded(devices[:4], "x")
    step = jax.jit(lambda a, b: (a + b, a * b, a - b), in_shardings=rows, out_shardings=rows)
    random, late = np.random.default_rng(0), []
    with ThreadPoolExecutor(1) as other:
        for _ in range(100):
            a, b = random.integers(100, size=(2, 8))
            for result, value in zip(step(a, b), (a + b, a * b, a - b), strict=True):
                choice = random.choice(4, p=[0.8, 0.05, 0.05, 0.1])
                if choice == 3:
                    late.append((result, value))
                elif choice == 2:
                    result.delete()
                else:
                    get = other.submit(np.asarray, result).result if choice else result.__array__
                    assert np.array_equal(get(), value)
    assert all(np.array_equal(*pair) for pair in late) and pushes(seen) > 50


def test_threads_decode_side_by_side(devices, seen):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode, [devices[:2], devices[:2], devices[2:6], devices[7:]], [60] * 4))
    assert pushes(seen) > 100


def test_scalars_of_every_kind_are_arguments_as_in_local_jax(devices, seen):
    local = jax.devices("cpu")[0]
    values = 3, True, -0.0, 1e-3, 2j, np.float64(0.1), np.int64(-7), np.uint8(200), np.arange(3.0)
    for value in values:
        function = jax.jit(lambda x, y: x * y)
        with jax.default_device(local):
            expected = np.asarray(function(np.float16(3), value))
        for _ in range(3):
            assert np.asarray(function(np.float16(3), value)).tobytes() == expected.tobytes()
    add = jax.jit(jnp.add)
    assert [add(1, number) for number in range(3)] == [1, 2, 3] and pushes(seen)
    with pytest.raises(OverflowError):
        add(1, 1 << 40)
    assert add(2, 5) == 7


def test_a_pushed_result_that_has_failed_raises_its_own_error(devices, seen):
    step = jax.jit(lambda x: fail_if(x[0] < 0, x) + 1)
    assert [np.asarray(step(np.int32([n])))[0] for n in range(4)] == [1, 2, 3, 4] and pushes(seen)
    for _ in range(2):
        with pytest.raises(jax.errors.JaxRuntimeError, match="failed on"):
            np.asarray(step(np.int32([-1])))
        assert [np.asarray(step(np.int32([n])))[0] for n in range(3)] == [1, 2, 3]


def test_a_pushed_result_that_was_donated_or_replaced_is_not_served(devices, seen):
    step, consume = jax.jit(lambda x: x + 1), jax.jit(lambda x: x * 2, donate_argnums=0)
    assert [int(step(n)) for n in range(3)] == [1, 2, 3] and pushes(seen)
    doubled = consume(result := step(3))
    with pytest.raises(RuntimeError, match="deleted"):
        int(result)
    assert [int(step(n)) for n in range(3)] == [1, 2, 3]
    (result := step(4))._replace_with(doubled)
    assert int(result) == 8


def test_the_transfer_guard_still_applies(devices, seen):
    step = jax.jit(lambda x: x + 1)
    assert [int(step(np.int32(n))) for n in range(3)] == [1, 2, 3]
    result = step(np.int32(3))
    with jax.transfer_guard("disallow"):
        for transfer in (lambda: int(result), lambda: step(np.int32(4))):
            with pytest.raises(Exception, match="Disallowed"):
                transfer()
    assert int(result) == 4


def test_a_loop_leaves_no_array_behind(cluster, devices):
    decode(devices[:4], 40)
    gc.collect()
    assert not jax.live_arrays()
    wait_until(lambda: not any(bytes_in_use(cluster)), "the workers to be empty")
