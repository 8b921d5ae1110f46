"""Stopping programs that would never end, while every other array and client stays."""

import contextlib
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import byways
from support import (
    endless,
    error_of,
    freeze,
    heavy,
    per_device,
    sharded,
    slow,
    total,
    wait_until,
    wait_until_busy,
    wait_until_ready,
    worker_pid,
)

spin = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() > 0, jnp.abs, x))
SPIN = """
    spin = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() > 0, jax.numpy.abs, x))
    y = spin(jax.device_put(np.ones(8), jax.devices()[0]))
    print("spinning")
"""
LOSSES = """
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    old = jax.device_put(np.arange(1 << 20), rows)
    step = jax.jit(lambda w, x: w + x.sum(), donate_argnums=0)
    w, count = jax.device_put(np.zeros(8, np.int32), rows), 0
    while not os.path.exists(STOP):
        batch = jax.device_put(np.ones(1 << 14, np.int32), jax.devices()[count % 2])
        w, count = step(w, jax.device_put(batch, rows)), count + 1
        assert (np.asarray(w) == count << 14).all()
        if count == 3:
            print("training")
    assert np.array_equal(old, np.arange(1 << 20))
    print("lost nothing")
"""
needs_restart = pytest.mark.cpu_workers("only they take their arrays to a fresh process")


def restarts(cluster):
    return [event for event in cluster.status()["events"] if event["event"] == "renewed"]


def is_idle(pid):
    return psutil.Process(pid).cpu_percent(0.3) < 50


@needs_restart
@pytest.mark.parametrize("devices", [1, heavy(2)])
def test_an_endless_loop_on_one_host_ends_and_every_other_array_stays(start_cluster, devices):
    cluster = start_cluster(hosts=2, devices=devices, worker_timeout=2)
    rows, values = sharded(jax.devices(), "x"), np.arange(64.0).reshape(8, 8)
    w = jax.device_put(values, rows)
    kept = {"result": w * 2, "words": jnp.asarray(values, jnp.bfloat16), "none": jnp.zeros((0, 3))}
    kept |= {"key": jax.random.key_data(jax.random.key(1)), "alias": jax.device_put(w, rows)}
    expected = jax.device_get(jax.tree.map(jnp.copy, kept))
    x = jax.device_put(np.ones(8), sharded(jax.devices()[:devices], "x"))
    y = spin(x)
    behind, pid = y + 1, worker_pid(cluster, 0)
    wait_until_busy(pid)
    before = cluster.status()["workers"]

    byways.interrupt()
    for result in (y, behind):
        assert "CANCELLED" in error_of(result)
    assert (float((w + 1).sum()), float(x.sum())) == (values.sum() + 64, 8)

    wait_until(lambda: restarts(cluster), "a fresh process")
    assert is_idle(pid)
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(kept), expected)
    assert "CANCELLED" in error_of(y + 1)
    assert total(jax.devices())
    np.testing.assert_array_equal(jax.device_put(w, jax.devices()[-1]), values)
    status = cluster.status()
    assert [each["pid"] for each in status["workers"]] == [each["pid"] for each in before]
    assert status["slices"][0]["losses"] == 0


def test_a_loop_of_collectives_ends_with_no_new_process(start_cluster, processes):
    cluster = start_cluster(hosts=2)
    x = jax.device_put(np.ones(2, np.float32), sharded(jax.devices(), "x"))
    y = endless(jax.devices())(x)
    wait_until_busy(worker_pid(cluster, 0))
    assert "cancelled" in processes.byways("interrupt", "0", env=cluster.env).finish()
    assert "CANCELLED" in error_of(y)
    assert total(jax.devices()) and x.tolist() == [1, 1]
    wait_until(lambda: is_idle(worker_pid(cluster, 0)), "the loop to end")
    assert not restarts(cluster)


@needs_restart
def test_a_client_that_is_held_back_can_still_interrupt(start_cluster, processes):
    cluster = start_cluster(activate=False)
    script = (
        SPIN
        + """
    import byways
    double, x = jax.jit(lambda x: x * 2), jax.device_put(np.ones(8), jax.devices()[0])
    results = [double(x) for _ in range(1300)]
    input()
    byways.interrupt()
    for result in (y, results[0], results[-1]):
        try:
            result.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(str(error)[:9])
    print(double(x).sum())
    """
    )
    script = script.replace(
        "    y = spin", "    jax.jit(lambda x: x * 2)(np.ones(8))\n    y = spin"
    )
    client = processes.client(cluster.env | {"BYWAYS_PLUGIN": "1"}, script)
    wait_until(lambda: any(c["held_back"] for c in cluster.status()["clients"]), "a full queue")
    client.proceed()
    assert client.finish().endswith("CANCELLED\n" * 3 + "16.0\n")


def sockets_of(pid):
    names = set()
    for number in set(os.listdir(f"/proc/{pid}/fd")) - {"0", "1", "2"}:
        with contextlib.suppress(FileNotFoundError):
            names.add(os.readlink(f"/proc/{pid}/fd/{number}"))
    return {name for name in names if name.startswith(("socket:", "pipe:"))}


@needs_restart
@pytest.mark.slow
def test_a_fresh_process_inherits_nothing_of_gloo(start_cluster):
    cluster = start_cluster(hosts=2, worker_timeout=2)
    pid = worker_pid(cluster, 0)
    without_gloo = sockets_of(pid)
    rows, apart = sharded(jax.devices(), "x"), per_device(spin, jax.devices())
    for count in (2, 4):
        assert total(jax.devices())
        y = apart(jax.device_put(np.ones(8), rows))  # It keeps their gang from closing.
        for host in (0, 1):
            wait_until_busy(worker_pid(cluster, 0, host))
        before = sockets_of(pid)
        assert before - without_gloo
        byways.interrupt()
        assert "CANCELLED" in error_of(y)
        wait_until(lambda count=count: len(restarts(cluster)) == count, "fresh processes")
        kept = before & sockets_of(pid)
        assert kept <= without_gloo
        assert len(kept) == 2, "its own port, and the line by which it ends with its owner"


@needs_restart
@pytest.mark.parametrize("repair", [False, heavy(True)])
@pytest.mark.slow
def test_the_program_of_a_client_that_has_left_stops_and_others_lose_nothing(
    start_cluster, processes, tmp_path, repair
):
    cluster = start_cluster(slices=2, repair=repair, activate=False)
    stop = tmp_path / "stop"
    trainer = processes.client(cluster.env, f"    STOP = {str(stop)!r}" + LOSSES)
    trainer.wait_for("training")
    for count in (1, 2):
        leaver = processes.client(cluster.env, SPIN + "    input()")
        leaver.wait_for("spinning")
        wait_until(
            lambda: any(w["client"] == 1 and w["seconds"] > 0.5 for w in cluster.status()["work"]),
            "the loop to run",
        )
        leaver.kill()
        wait_until(lambda count=count: len(restarts(cluster)) == count, "a fresh process")
    stop.touch()
    assert "lost nothing" in trainer.finish()
    assert is_idle(worker_pid(cluster, 0))
    assert [slice_["losses"] for slice_ in cluster.status()["slices"]] == [0, 0]


@needs_restart
@pytest.mark.slow
def test_a_program_that_outlasts_its_lost_peer_is_stopped(start_cluster):
    cluster = start_cluster(slices=2, elastic_slices=1, worker_timeout=2)
    rows, kept = sharded(jax.devices(), "x"), jnp.arange(8.0) * 2
    # Each host spins by itself, so closing Gloo's sockets does not reach it.
    y = per_device(spin, jax.devices())(jax.device_put(np.ones(8), rows))
    wait_until_busy(pid := worker_pid(cluster, 0))
    os.kill(worker_pid(cluster, 1), signal.SIGKILL)
    assert "DATA_LOSS" in error_of(y)
    wait_until(lambda: restarts(cluster), "a fresh process")
    assert is_idle(pid)
    np.testing.assert_array_equal(kept + 1, np.arange(8.0) * 2 + 1)
    assert total(jax.devices())
    assert [slice_["losses"] for slice_ in cluster.status()["slices"]] == [0, 1]


@pytest.mark.parametrize("moment", ["after the next snapshot", slow("before the host has stopped")])
def test_a_replay_does_not_start_an_interrupted_program_again(start_cluster, moment):
    cluster = start_cluster(slices=2, hosts=2, repair=True)
    devices = jax.devices()[:2]
    x = jax.device_put(np.ones(2, np.float32), sharded(devices, "x"))
    y = endless(devices)(x)
    wait_until_busy(pid := worker_pid(cluster, 0))
    if moment == "before the host has stopped":
        freeze(pid)
    byways.interrupt()
    if moment == "after the next snapshot":
        assert "CANCELLED" in error_of(y)
        wait_until(lambda: not cluster.status()["repair"]["orders"], "a snapshot")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: cluster.status()["slices"][0]["losses"], "the loss")
    wait_until_ready(cluster)
    wait_until(lambda: cluster.status()["repair"]["repairs"], "the repair", 15)
    assert "CANCELLED" in error_of(y + 1)
    assert (x + 1).tolist() == [2, 2]


@needs_restart
@pytest.mark.slow
def test_a_worker_that_cannot_write_its_arrays_keeps_them(start_cluster, tmp_path):
    cluster = start_cluster()
    w, pid = jnp.arange(1 << 20), worker_pid(cluster, 0)
    psutil.Process(pid).rlimit(psutil.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    y = spin(jnp.ones(8))
    wait_until_busy(pid)
    byways.interrupt()
    log = tmp_path / "proxy.log"
    wait_until(lambda: "cannot write its arrays to TMPDIR" in log.read_text(), "it to say so")
    assert "CANCELLED" in error_of(y)
    np.testing.assert_array_equal(w + 1, np.arange(1 << 20) + 1)


def test_without_a_cluster_it_says_so():
    with pytest.raises(byways.BywaysError, match=r"call byways.connect\(\) first"):
        byways.interrupt()
