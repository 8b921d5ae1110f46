"""Shares, and where the time goes, with real workers."""

import contextlib
import json
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scraping import scrape
from striking import throttled
from support import (
    BYWAYS,
    client_command,
    error_of,
    freeze,
    per_device,
    sharded,
    wait_until,
    worker_pid,
)

# Its calls are long, so that it has a backlog even if its own process gets little of the processor.
FLOOD = """
    spin = lambda x: jax.lax.fori_loop(0, 400_000, lambda _, v: jax.numpy.sin(v), x)
    step, x = jax.jit(spin), jax.device_put(np.ones(16, np.float32))
    while True:
        earlier = x
        for _ in range(20):
            x = step(x)
        earlier.block_until_ready()
"""


def work(x, rounds=5000):
    return jax.lax.fori_loop(0, rounds, lambda _, v: jnp.sin(v), x)


@contextlib.contextmanager
def looping(step):
    def loop():
        while not done.is_set():
            jax.block_until_ready(step())

    done, thread = threading.Event(), threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def device_seconds(cluster):
    """From the counters, since the sums of `status` fall again as their window moves on."""
    metrics = scrape(cluster)
    names = (f'byways_client_device_seconds_total{{client="{n}"}}' for n in (0, 1))
    return np.array([metrics.get(name, 0.0) for name in names])


def ratio_of_device_time(cluster):
    before = device_seconds(cluster)
    wait_until(lambda: (device_seconds(cluster) - before).sum() > 3, "some seconds of work")
    first, second = device_seconds(cluster) - before
    return second / first


@pytest.mark.slow
def test_weights_come_from_the_plugin_the_relay_and_the_command(start_cluster, processes):
    cluster = start_cluster(activate=False)

    def weights():
        return [client["share"] for client in cluster.status()["clients"]]

    processes.client(cluster.env | {"BYWAYS_PLUGIN": "1", "BYWAYS_SHARE": "0.5"}, FLOOD)
    wait_until(lambda: weights() == [0.5], "the first client")
    relayed = *BYWAYS, "connect", f"--target={cluster.address}", "--", *client_command(FLOOD)
    processes.start(*relayed, env={"BYWAYS_SHARE": " 2 "})
    wait_until(lambda: weights() == [0.5, 2] and device_seconds(cluster).all(), "both to work")
    # How close they come to their weights is for the benchmark: it depends on the machine's load.
    wait_until(lambda: ratio_of_device_time(cluster) > 1.5, "the heavier to get more")
    processes.byways("share", "0", "6", env=cluster.env).finish()
    assert weights() == [6, 2]
    wait_until(lambda: ratio_of_device_time(cluster) < 1 / 1.5, "the other to get more")


@pytest.mark.parametrize("weight", ["0", "nan", "two", "1e9"])
def test_a_bad_weight_is_named(shared_cluster, processes, weight):
    commands = ("share", "0", weight), ("connect", f"--target={shared_cluster.address}")
    for command in commands:
        output = processes.byways(*command, env={"BYWAYS_SHARE": weight}).finish(1)
        assert f"is '{weight}': give a number from" in output


@pytest.mark.slow
def test_one_client_cannot_take_the_memory_of_another(start_cluster, processes):
    cluster = start_cluster(device_memory="8MiB", client_memory="4MiB")
    hoard = [jax.device_put(np.zeros(1 << 20, np.uint8)) for _ in range(8)]
    jax.block_until_ready(hoard[:4])
    message = error_of(hoard[4])
    assert "RESOURCE_EXHAUSTED" in message and "by this client" in message
    script = "print('sum', jax.device_put(np.ones(3 << 20, np.uint8)).max())"
    assert "sum 1" in processes.client(cluster.env, script).finish()
    del hoard
    assert jax.device_put(np.ones(3 << 20, np.uint8)).max() == 1


def test_programs_are_counted_once_with_their_client_and_times(start_cluster, processes):
    cluster = start_cluster(2, 2, repair=False)  # Safe copies would keep the idle slice busy.

    @jax.jit
    def counted(x):
        return work(x, 500)

    x = jax.device_put(np.ones(8, np.float32), sharded(jax.devices()[:2], "x"))
    began = time.monotonic()
    for _ in range(200):
        x = counted(x)
    x.block_until_ready()
    elapsed = time.monotonic() - began
    wait_until(lambda: cluster.status()["slices"][0]["time"]["compilation"], "a tick")
    status = cluster.status()
    (row,) = [each for each in status["programs"] if each["name"] == "jit_counted"]
    assert (row["client"], row["calls"]) == (0, 200)
    assert row["seconds"] > 0 < row["compile_seconds"] < elapsed - row["seconds"]
    busy, idle = status["slices"]
    assert busy["useful"] == busy["time"]["running"] > 0
    assert sum(busy["time"].values()) == pytest.approx(1, abs=0.001)
    assert idle["time"]["client"] + idle["time"]["absent"] == pytest.approx(1, abs=0.001)
    assert "jit_counted" in processes.byways("status", env=cluster.env).finish()


def test_waiting_for_uploads_transfers_and_repair_shows_as_such(start_cluster):
    cluster = start_cluster(2, repair=True)
    first, second = jax.devices()

    def share(index, kind):
        return cluster.status()["slices"][index]["time"][kind]

    x = jax.device_put(np.ones(64 << 20, np.uint8), first).block_until_ready()
    wait_until(lambda: share(0, "uploads"), "the upload to show")
    assert not share(1, "uploads")
    jax.device_put(x, second).block_until_ready()
    wait_until(lambda: share(1, "transfers"), "the transfer to show", 20)
    assert not share(0, "repair")
    freeze(cluster.pids["rm"])  # So that the repair lasts for a tick.
    os.kill(worker_pid(cluster, 0), signal.SIGKILL)
    wait_until(lambda: share(0, "repair") and share(1, "repair"), "both slices to wait")
    os.kill(cluster.pids["rm"], signal.SIGCONT)


def slow_hosts(cluster):
    return [(w["slice"], w["host"]) for w in cluster.status()["workers"] if w["slow"]]


@pytest.mark.slow
def test_a_throttled_host_is_named_though_all_take_equally_long(start_cluster, processes):
    cluster = start_cluster(hosts=3)
    step = per_device(lambda x: jax.lax.psum(work(x), "x"), jax.devices())
    with looping(lambda: step(np.ones(48, np.float32))):
        with throttled(worker_pid(cluster, 0, 1)):
            assert wait_until(lambda: slow_hosts(cluster), "a name") == [(0, 1)]
            assert "Slice 0 host 1" in processes.byways("status", env=cluster.env).finish()
            findings = processes.byways("doctor", "--json", env=cluster.env).finish(1)
            assert "slow-host" in json.dumps(findings) and "slice 0 host 1" in findings
            assert 'byways_slow_host{host="1",slice="0"}' in scrape(cluster)
        wait_until(lambda: not slow_hosts(cluster), "it to recover")
    events = [(e["event"], e["detail"][:6]) for e in cluster.status()["events"][1:]]
    assert events == [("slow", "host 1"), ("recovered", "host 1")]


@pytest.mark.slow
@pytest.mark.heavy
def test_uneven_stages_are_no_slow_hosts(start_cluster):
    cluster = start_cluster(slices=2, hosts=2)
    devices, light = jax.devices(), jax.jit(lambda x: work(x, 100))

    def stage(x):
        return jax.lax.psum(work(x, 100 + 50_000 * jax.lax.axis_index("x")), "x")

    heavy, later = per_device(stage, devices[:2]), sharded(devices[2:], "x")
    with looping(lambda: light(jax.device_put(heavy(np.ones(32, np.float32)), later))):
        wait_until(lambda: sum(p["seconds"] for p in cluster.status()["programs"]) > 8, "some work")
    assert {event["event"] for event in cluster.status()["events"]} == {"placed"}


def test_a_slice_without_restarts_is_said_not_to_return(start_cluster):
    cluster = start_cluster(2, elastic_slices=1, max_slice_restarts=0, activate=False)
    os.kill(worker_pid(cluster, 1), signal.SIGKILL)
    wait_until(lambda: cluster.status()["slices"][1]["shortage"] == "ended", "the news")
    text = cluster.status()["slices"][1]["waiting_for"]
    assert "will not return: it has used --max-slice-restarts 0" in text
