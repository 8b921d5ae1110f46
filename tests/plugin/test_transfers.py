"""Uploads, fetches and pushes on the plugin's own connections, against NumPy."""

import gc
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from byways.base.address import Address
from byways.client.environment import client_variables, pointed_at
from byways.client.internals import programs
from byways.client.internals.backends import channels
from byways.client.transfers import Receiver, Transfers
from striking import frozen, replayed, strike
from support import (
    assert_lost,
    bytes_in_use,
    fail_if,
    free_port,
    sharded,
    slice_devices,
    wait_until,
    wait_until_ready,
    worker_pid,
)

DTYPES = [np.float32, np.int8, np.bool_, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4]
SPECS = [(), ("a",), (None, "b"), ("a", "b"), (("a", "b"),), ("b", "a")]


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """Loads every program at its first use, and counts what takes the plugin's connections."""
    counts = dict.fromkeys(("send_small", "sending", "read", "receiver"), 0)

    def count(kind, name):
        stock = getattr(kind, name)

        def counted(*arguments):
            result = stock(*arguments)
            counts[name] += 1
            return result

        monkeypatch.setattr(kind, name, counted)

    monkeypatch.setenv("BYWAYS_PLUGIN", "1")
    monkeypatch.setattr(programs, "WORTH_LOADING", 0)
    for name in counts:
        count(Receiver if name == "read" else Transfers, name)
    return counts


def pushes(seen):
    return seen["read"] - seen["receiver"]


def transfers():
    return channels[jax.devices()[0].client].transfers


def decoder(devices):
    """A step from a state on the devices and a token on the host to the next of each."""
    rows, whole = sharded(devices, "x"), sharded(devices)
    step = jax.jit(
        lambda state, token: (state + token, (state.sum() + 3 * token + 1) % 101),
        in_shardings=(rows, whole),
        out_shardings=(rows, whole),
        donate_argnums=0,
    )
    return step, jax.device_put(np.zeros(len(devices), np.int32), rows)


def decode(devices, steps, before_step=lambda _: None, is_fetched=lambda _: True):
    (step, state), token, total = decoder(devices), 0, 0
    for number in range(steps):
        before_step(number)
        state, result = step(state, np.int32(token))
        token, total = (total * len(devices) + 3 * token + 1) % 101, total + token
        assert not is_fetched(number) or int(result) == token
    assert np.asarray(state).tolist() == [total] * len(devices)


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


def test_a_request_waits_for_bytes_that_come_after_it(devices, seen, monkeypatch):
    send = Transfers.send_small
    with ThreadPoolExecutor(1) as later:

        def send_late(*arguments):
            later.submit(lambda: (time.sleep(0.01), send(*arguments)))

        monkeypatch.setattr(Transfers, "send_small", send_late)
        decode(devices[:4], 10)
        assert jax.device_put(np.int32(7), devices[1]) + 1 == 8
    assert pushes(seen) > 5


def test_ctrl_c_at_any_moment_in_the_plugin_leaves_later_values_right(devices):
    rows = sharded(devices[:2], "x")
    step = jax.jit(lambda a, b: a * 2 + b, in_shardings=rows, out_shardings=rows)

    def work(number):
        small, large = np.int32([number, 1]), np.full(1 << 14, number, np.int32)
        assert np.asarray(step(small, small + 1)).tolist() == [3 * number + 1, 4]
        assert np.array_equal(jax.device_put(large, rows), large)

    def interrupt(frame, event, _):
        """Python handles a signal as a function begins, or after a call of a built-in one."""
        is_ours = "byways/client/" in frame.f_code.co_filename
        if is_ours and event in ("call", "c_return") and next(moments) == chosen:
            raise KeyboardInterrupt

    for chosen in itertools.count():
        work(-1)
        work(-2)
        moments = itertools.count()
        sys.setprofile(interrupt)
        try:
            work(chosen)
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
        if next(moments) <= chosen:
            break
    assert chosen > 150 and transfers().usable


def test_an_upload_to_a_stalled_cluster_returns_and_keeps_its_values(start_cluster, seen):
    cluster, buffer, arrays = start_cluster(1, 1), np.zeros(1 << 20, np.int32), []
    jax.device_put(buffer).block_until_ready()
    with frozen(cluster.pids["proxy"]):
        for number in range(12):
            buffer[:] = number
            arrays.append(jax.device_put(buffer))
    assert [np.unique(array).tolist() for array in arrays] == [[n] for n in range(12)]
    assert seen["sending"] == 13


def test_the_stock_client_takes_over_from_connections_that_break(start_cluster, seen):
    start_cluster(1, 2)

    def cut(number):
        if number == 10:
            for receiver in transfers()._idle:
                receiver._link.interrupt()
        if number == 20:
            assert pushes(seen) > 12
            transfers().small_sender().close()

    decode(jax.devices(), 30, cut)
    value = np.arange(1 << 20)
    assert np.array_equal(jax.device_put(value), value)


def test_an_upload_whose_connection_breaks_fails_by_name(start_cluster):
    cluster, value = start_cluster(1, 1), np.ones(4 << 20, np.int32)
    jax.device_put(value).block_until_ready()
    with frozen(cluster.pids["proxy"]):
        array = jax.device_put(value)
        transfers()._senders[False].close()
    with pytest.raises(jax.errors.JaxRuntimeError, match="an upload did not arrive"):
        array.block_until_ready()
    assert np.array_equal(jax.device_put(value), value)


def test_a_decoding_loop_outlives_a_lost_slice_under_repair(start_cluster, seen):
    cluster = start_cluster(2, 1)
    value = np.arange(1 << 20)
    large = jax.device_put(value, sharded(jax.devices(), "x"))
    decode(jax.devices(), 60, lambda number: number == 30 and strike(cluster, 1))
    assert len(replayed(cluster)) == 1 and pushes(seen) > 50
    assert np.array_equal(large, value)


def test_without_repair_a_lost_slice_fails_the_fetch_and_no_later_call(start_cluster, seen):
    cluster = start_cluster(2, 1, elastic_slices=1)
    step = jax.jit(lambda x: x + 1, out_shardings=sharded(slice_devices(1)))
    assert [int(step(np.int32(n))) for n in range(3)] == [1, 2, 3]
    with frozen(worker_pid(cluster, 1)):
        result = step(np.int32(3))
        threading.Timer(0.05, strike, (cluster, 1)).start()
        with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
            int(result)
    assert_lost(result, 1)
    wait_until_ready(cluster)
    assert [int(step(np.int32(n))) for n in range(40)] == list(range(1, 41))


def test_transfers_pass_through_a_relay(start_cluster, processes, seen):
    value = np.random.default_rng(0).integers(1 << 30, size=(3 << 10, 8 << 10), dtype=np.int32)
    target, port = start_cluster(1, 2, activate=False).address, free_port()
    processes.byways("connect", f"--target={target}", f"--port={port}").wait_for(str(port))
    with pointed_at(client_variables(Address("127.0.0.1", port))):
        assert np.array_equal(jax.device_put(value, sharded(jax.devices(), None, "x")), value)
        decode(jax.devices(), 20)
    assert seen["sending"] == 1 and pushes(seen) > 15


def test_a_client_that_has_decoded_can_leave(start_cluster):
    cluster = start_cluster(1, 1)
    decode(jax.devices(), 10, is_fetched=lambda number: number < 9)
    jax.extend.backend.clear_backends()
    wait_until(lambda: gc.collect() * 0 or not cluster.status()["clients"], "the client to leave")
