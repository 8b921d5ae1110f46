"""The plugin's transfers when bytes are late, connections break, or the program is disturbed."""

import gc
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from byways.base.address import Address
from byways.client.environment import client_variables, pointed_at
from byways.client.transfers import Receiver, Transfers
from decoding import count_transfers, decode, pushes, transfers
from striking import frozen, replayed, strike
from support import (
    assert_lost,
    error_of,
    free_port,
    sharded,
    slice_devices,
    wait_until,
    wait_until_ready,
    worker_pid,
)


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    return count_transfers(monkeypatch)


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


def test_a_large_fetch_that_is_given_up_stalls_no_other(devices, monkeypatch):
    value = np.arange(16 << 20, dtype=np.int32)
    first, second = (jax.device_put(value, devices[0]) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(Receiver, "read", lambda *_: (time.sleep(0.3), sys.exit()))
        with pytest.raises(SystemExit) as kept:
            np.asarray(first)
    assert np.array_equal(second, value) and kept.traceback


def test_a_forked_child_leaves_the_connections_alone(cluster, start_client):
    script = """
        from byways.client.internals import backends, programs, pushes
        programs.WORTH_LOADING, step = 0, jax.jit(lambda x: x + 1)
        values, result = [int(step(n)) for n in range(3)], step(3)
        transfers = backends.channels[result.device.client].transfers
        if not os.fork():
            is_served = pushes.latest.receive(result)
            pushes.latest.push = None
            os._exit(is_served or transfers.usable)
        print("the child:", os.wait()[1], "pushed:", pushes.latest.receive(result), result)
    """
    assert "the child: 0 pushed: True 4" in start_client(cluster.env, script).finish()


def test_a_callback_that_fetches_from_its_own_devices_still_has_a_limit(devices, monkeypatch):
    monkeypatch.setenv("BYWAYS_CALLBACK_WAIT_SECONDS", "0.2")
    captured, double = jax.device_put(np.float32(1), devices[7]), jax.jit(lambda x, y: x * y)
    assert [jax.device_get(double(captured, 2.0)) for _ in range(3)] == [2] * 3

    def callback(_):
        return jax.device_get(double(captured, 2.0))

    result = jax.jit(lambda x: jax.pure_callback(callback, x, x))(captured)
    assert "a host callback waited" in error_of(result)
    with pytest.raises(jax.errors.JaxRuntimeError):
        jax.effects_barrier()


def test_an_interrupt_cancels_a_run_that_waits_for_its_argument(
    start_cluster, processes, monkeypatch
):
    cluster, step, send, late = start_cluster(1, 1), jax.jit(jnp.add), Transfers.send_small, []
    assert [step(np.int32(n), 1) for n in range(3)] == [1, 2, 3]
    with monkeypatch.context() as patch:
        patch.setattr(Transfers, "send_small", lambda *arguments: late.append(arguments))
        result = step(np.int32(3), 1)
    processes.byways("interrupt", "0", env=cluster.env).finish()
    send(*late.pop())
    assert "CANCELLED" in error_of(result) and step(np.int32(4), 1) == 5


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
            transfers().small_sender()._link.interrupt()
            wait_until(lambda: not transfers().usable, "the plugin to notice")

    decode(jax.devices(), 30, cut)
    value = np.arange(1 << 20)
    assert np.array_equal(jax.device_put(value), value)


def test_an_upload_whose_connection_breaks_fails_by_name(start_cluster):
    cluster, value = start_cluster(1, 1), np.ones(4 << 20, np.int32)
    jax.device_put(value).block_until_ready()
    sender = transfers()._senders[False]
    with frozen(cluster.pids["proxy"]):
        array = jax.device_put(value)
        while len(sender._queue) < 3:  # The kernel's buffers may take whole uploads.
            array = jax.device_put(value)
        sender.close()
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


@pytest.mark.slow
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
