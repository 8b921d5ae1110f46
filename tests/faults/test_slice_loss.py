"""Killing and freezing workers at the worst moments. One cluster lives through all of it."""

import concurrent.futures
import os
import signal

import jax
import numpy as np
import psutil
import pytest

import byways
from byways.cli import main
from support import (
    assert_lost,
    assert_ordinary,
    bytes_in_use,
    compilers,
    endless,
    error_of,
    fail_if,
    freeze,
    per_device,
    running,
    send_fault,
    sharded,
    slice_devices,
    total,
    wait_until,
    wait_until_busy,
    wait_until_ready,
    worker_pid,
)


def faults(*marks_of_freezing):
    stop = pytest.param(signal.SIGSTOP, marks=marks_of_freezing)
    return pytest.mark.parametrize("fault", [signal.SIGKILL, stop], ids=["kill", "freeze"])


@pytest.fixture(scope="module")
def cluster():
    with byways.Cluster(2, 2, 2, elastic_slices=1, worker_timeout=4) as cluster:
        yield cluster


@pytest.fixture
def victim(cluster):
    """A worker of slice 1. Afterwards it must be gone, and slice 0 none the worse."""
    wait_until_ready(cluster)
    pid, survivors = worker_pid(cluster, 1, 1), [worker_pid(cluster, 0, host) for host in (0, 1)]
    kept = jax.device_put(np.arange(4), sharded(slice_devices(0), "x")) * 2
    doomed = jax.device_put(np.arange(8), sharded(jax.devices(), "x")).block_until_ready()
    yield pid
    wait_until(lambda: not running([pid]), "the victim to be gone")
    assert total(slice_devices(0))
    wait_until(lambda: len(cluster.status()["workers"]) == 4, "the slice to return")
    assert [worker_pid(cluster, 0, host) for host in (0, 1)] == survivors
    assert kept.tolist() == [0, 2, 4, 6]
    assert_lost(doomed + 1, 1)
    doomed.delete()
    assert total(jax.devices())


@faults()
def test_during_a_collective(victim, fault):
    loop, sharding = endless(jax.devices()), sharded(jax.devices(), "x")
    assert loop(jax.device_put(np.zeros(8), sharding)).tolist() == [0] * 8
    stuck = loop(jax.device_put(np.ones(8), sharding))
    dependent = jax.device_put(stuck.addressable_shards[0].data, jax.devices()[2]) + 1
    wait_until_busy(victim)
    send_fault(victim, fault)
    assert total(slice_devices(0))
    assert_lost(stuck, 1)
    assert_lost(dependent, 1)
    wait_until(lambda: not running([victim]), "the victim to be gone")
    wait_until(lambda: returns_zeros(loop, sharding), "the same executable to run again")


def returns_zeros(loop, sharding):
    try:
        return loop(jax.device_put(np.zeros(8), sharding)).tolist() == [0] * 8
    except jax.errors.JaxRuntimeError as error:
        assert "DATA_LOSS" in str(error)
        return False


@faults(pytest.mark.slow)
def test_during_transfers_uploads_and_fetches(victim, fault):
    here, there = jax.devices()[0], jax.devices()[7]
    value = np.ones(32 << 20, np.uint8)
    ours, theirs = jax.block_until_ready([jax.device_put(value, d) for d in (here, there)])
    freeze(victim)  # So that each of these has begun, and none can end.
    moving = [
        jax.device_put(ours, there),
        jax.device_put(theirs, here),
        jax.device_put(value, there),
    ]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        fetch = pool.submit(np.asarray, theirs)
        assert int(ours.max()) == 1
        if fault == signal.SIGKILL:
            send_fault(victim, fault)
        assert "DATA_LOSS" in str(fetch.exception())
    for array in moving:
        assert_lost(array, 1)
    assert np.array_equal(ours, value)


@faults(pytest.mark.slow)
def test_during_a_compile(cluster, victim, fault):
    def slow_to_compile(x):
        for index in range(120):
            x = jax.lax.pmax(x, "x") + index * int(fault)
        return x

    (compiler,) = compilers(cluster)
    program = per_device(slow_to_compile, jax.devices()).lower(np.zeros(8, int))
    compiler.suspend()  # So that the whole loss falls within the compilation.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = pool.submit(program.compile)
        try:
            send_fault(victim, fault)
            wait_until(lambda: not running([victim]), "the victim to be gone")
            assert not compiling.done()
        finally:
            compiler.resume()
    wait_until(lambda: victim not in [w["pid"] for w in cluster.status()["workers"]], "the loss")
    wait_until_ready(cluster)
    assert compiling.result()(np.zeros(8, int)).tolist() == [sum(range(120)) * int(fault)] * 8


@faults(pytest.mark.slow)
def test_while_a_gang_forms(cluster, victim, fault):
    devices = [jax.devices()[index] for index in (7, 0, 2, 4)]
    program = per_device(lambda x: jax.lax.psum(x, "x"), devices).lower(np.ones(4)).compile()
    survivor = psutil.Process(worker_pid(cluster, 0))

    def listeners():
        return {c.laddr for c in survivor.net_connections() if c.status == psutil.CONN_LISTEN}

    before = listeners()
    freeze(victim)
    result = program(np.ones(4))
    wait_until(lambda: listeners() - before, "the gang to begin forming")
    if fault == signal.SIGKILL:
        send_fault(victim, fault)
    assert_lost(result, 1)
    wait_until(lambda: listeners() <= before, "the gang's sockets to close")


def test_sigterm_is_a_preemption_notice(cluster, victim):
    x = jax.device_put(1, jax.devices()[4]).block_until_ready()
    os.kill(victim, signal.SIGTERM)
    wait_until(lambda: not running([victim]), "the victim to leave")
    wait_until(lambda: victim not in [w["pid"] for w in cluster.status()["workers"]], "the loss")
    assert "preemption notice" in assert_lost(x + 1, 1)


@pytest.mark.slow
def test_a_short_stall_is_not_a_death(cluster, capsys):
    wait_until_ready(cluster)
    x = jax.device_put(5, jax.devices()[7]).block_until_ready()
    assert main(["chaos", "freeze", "--slice=1", "--seconds=1"]) == 0
    assert capsys.readouterr().out.count("froze slice 1") == 2
    worker = psutil.Process(cluster.pids["worker-1-1"])
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, "the freeze")
    assert int(x + 1) == 6


@pytest.mark.slow
def test_every_slice_down(cluster):
    wait_until_ready(cluster)
    x = jax.device_put(np.arange(8), sharded(jax.devices(), "x")).block_until_ready()
    workers = [worker["pid"] for worker in cluster.status()["workers"]]
    for index in range(2):
        assert main(["chaos", "kill", f"--slice={index}"]) == 0
    wait_until(lambda: not running(workers), "every worker to die")
    assert "DATA_LOSS" in error_of(jax.jit(lambda x: x * 77 + 3)(x))
    wait_until(lambda: not {w["pid"] for w in cluster.status()["workers"]} & {*workers}, "the loss")
    wait_until_ready(cluster)
    assert total(jax.devices())
    assert bytes_in_use(cluster)[3] <= 16


@pytest.mark.parametrize("ids", [[0, 2, 4], [0, 1, 2, 3], [0, 1]], ids=str)
def test_one_member_fails_alone(cluster, ids):
    wait_until_ready(cluster)
    devices, count = [jax.devices()[index] for index in ids], len(ids)
    risky = per_device(lambda x: jax.lax.psum(fail_if(x[0] < 0, x), "x"), devices)
    bump = per_device(lambda x: jax.lax.pmax(x, "x") + 1, devices, donate_argnums=0)
    good, bad = np.ones(count), np.array([1] * (count - 1) + [-1.0])
    counter = bump(jax.device_put(np.zeros(count), sharded(devices, "x")))
    outcomes = []
    for value in (good, bad, good, bad, good):  # None of this waits.
        outcomes.append(risky(risky(value)))
        counter = bump(counter)
    for outcome in outcomes[1::2]:
        message = error_of(outcome)
        last = devices[-1]
        assert f"failed on slice {last.slice_index} host {last.virtual_task_index}" in message
        assert "Gloo" not in message
        assert_ordinary(message)
    assert [outcome.tolist() for outcome in outcomes[::2]] == [[count**2] * count] * 3
    assert counter.tolist() == [6] * count


def test_one_members_argument_has_failed(cluster):
    wait_until_ready(cluster)
    devices = jax.devices()[::2]
    alone = per_device(lambda x: fail_if(x[0] < 0, x), devices)
    together = per_device(lambda x: jax.lax.psum(x, "x"), devices)
    assert together(alone(np.ones(4))).tolist() == [4] * 4
    partly = alone(np.array([1.0, 1, -1, 1]))
    for outcome in [together(partly) for _ in range(20)]:
        assert "failed on slice 1 host 0" in error_of(outcome)
    assert together(np.ones(4)).tolist() == [4] * 4
