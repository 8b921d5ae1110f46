"""An array on healthy slices survives whatever else happens, and a cancelled program stays so."""

import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.experimental.layout import Format, Layout

import byways
from striking import frozen, losses, strike, strike_together, wait_for_trouble, wait_until_safe
from support import (
    endless,
    error_of,
    freeze,
    sharded,
    slice_devices,
    wait_until,
    wait_until_busy,
    wait_until_ready,
    worker_pid,
)


@pytest.mark.slow
def test_two_losses_at_once(start_cluster):
    cluster = start_cluster(slices=3, max_replay=2)
    healthy, doomed, _ = jax.devices()
    small = jax.device_put(np.arange(4), doomed)
    large = jax.device_put(np.ones(1 << 19, np.int32), doomed)
    wait_until_safe(cluster)
    result = (jax.device_put(large, healthy) + 1).block_until_ready()
    strike_together(cluster, 1, 2)
    assert np.all(np.asarray(result) == 2)
    assert small.tolist() == [0, 1, 2, 3], "a small array has a third copy"
    assert "cannot be rebuilt: its only copy was on slice" in error_of(large + 1)


@pytest.mark.slow
@pytest.mark.cpu_workers("it limits the memory of a CPU worker")
def test_a_copy_that_ran_out_of_memory_is_made_later(cluster):
    one = jax.device_put(np.float32(1), jax.devices()[0])
    # On CPU, only an array that is not row-major takes memory to pin.
    by_columns = Format(Layout((1, 0)), one.sharding)
    make = jax.jit(lambda x: jnp.ones((4096, 8192)) + x, out_shardings=by_columns)
    corner = jax.jit(lambda x: x[1, 1])
    assert corner(make(one)) == 2
    wait_until_safe(cluster)
    large, worker = make(one).block_until_ready(), psutil.Process(worker_pid(cluster, 0))
    limits = worker.rlimit(psutil.RLIMIT_AS)
    worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + (40 << 20), limits[1]))
    try:
        assert "memory" in wait_for_trouble(cluster)
        strike(cluster, 1)
    finally:
        worker.rlimit(psutil.RLIMIT_AS, limits)
    assert corner(large) == 2
    wait_until(lambda: not cluster.status()["repair"]["trouble"], "the copy to be made")
    strike(cluster, 0)
    assert corner(large) == 2


def test_an_interrupt_during_a_repair_keeps_finished_work(cluster):
    step = jax.jit(lambda w: w + 1, donate_argnums=0)
    w = jax.device_put(np.zeros(4, np.int32), sharded(jax.devices(), "x"))
    for _ in range(10):
        w = step(w).block_until_ready()
    victim, neighbour = (worker_pid(cluster, 1, host) for host in (0, 1))
    with frozen(neighbour):  # So the slice cannot come back yet.
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: cluster.status()["repair"]["under_way"], "the repair to begin")
        unfinished = w + 1
        byways.interrupt()
    assert "CANCELLED" in error_of(unfinished)
    assert w.tolist() == [10] * 4


@pytest.mark.slow
def test_an_interrupted_loop_is_not_replayed(cluster):
    w = jax.device_put(np.ones(2, np.float32), sharded(slice_devices(0), "x"))
    loop, before = endless(slice_devices(0))(w), losses(cluster)
    wait_until_busy(victim := worker_pid(cluster, 0, host=1))
    freeze(victim)
    (killer := threading.Timer(1, os.kill, (victim, signal.SIGKILL))).start()
    byways.interrupt()
    killer.join()
    wait_until(lambda: losses(cluster) > before, "the loss")
    wait_until_ready(cluster)
    assert (w + 1).tolist() == [2, 2]
    assert "CANCELLED" in error_of(loop)
