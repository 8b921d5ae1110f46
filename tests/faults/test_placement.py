"""Slices that come late, spares, limits, and heads that die."""

import concurrent.futures
import os
import re
import signal
import sys

import jax
import numpy as np
import psutil
import pytest

from byways.client.environment import pointed_at
from roles import Roles
from support import (
    assert_lost,
    assert_ordinary,
    client_command,
    error_of,
    freeze,
    running,
    states,
    total,
    wait_until,
    wait_until_ready,
    worker_pid,
)


@pytest.fixture
def roles(processes):
    return Roles(processes)


@pytest.mark.slow
def test_work_for_a_slice_that_was_never_placed_waits(roles):
    proxy = roles.proxy("--slices=2")
    with pointed_at(proxy.env), concurrent.futures.ThreadPoolExecutor() as pool:
        first, second = jax.devices()
        early = [jax.device_put(np.arange(1 << 16), device) + 1 for device in (first, second)]
        back = jax.device_put(early[1], first)
        across = pool.submit(total, [first, second])
        proxy.process.wait_for("work is waiting for slice 1 (1 host x 1 device)")
        roles.manager()
        roles.worker(0)
        assert np.asarray(early[0])[-1] == 1 << 16
        proxy.wait_for_states("ready", "waiting")
        assert not across.done()
        roles.worker(1)
        assert across.result()
        assert np.asarray(back)[-1] == 1 << 16


@pytest.mark.slow
@pytest.mark.heavy
def test_min_slices_lets_a_job_begin_short_handed(roles):
    roles.manager()
    proxy = roles.proxy("--slices=2", "--min-slices=1")
    with pointed_at(proxy.env):
        results = [jax.device_put(1, device) + 1 for device in jax.devices()]
        roles.worker(0)
        assert int(results[0]) == 2
        assert "no workers yet" in assert_lost(results[1], 1)
        roles.worker(1)
        proxy.wait_for_states("ready", "ready")
        assert total(jax.devices())


def test_a_fenced_worker_that_wakes_rejoins_empty(roles):
    roles.manager("--worker-timeout=2")
    worker, proxy = roles.worker(0), roles.proxy("--elastic-slices=1")
    with pointed_at(proxy.env):
        x = jax.device_put(np.zeros(1000, np.uint8)).block_until_ready()
        assert proxy.status()["workers"][0]["bytes_in_use"] == 1000
        freeze(worker.pid)
        assert "no heartbeat for 2 s" in assert_lost(x + 1, 0)
        worker.send_signal(signal.SIGCONT)
        worker.wait_for("fenced off")
        proxy.wait_for_states("ready")
        (status,) = proxy.status()["workers"]
        assert (status["pid"], status["bytes_in_use"]) == (worker.pid, 0)
        assert_lost(x + 1, 0)
        assert total(jax.devices())


@pytest.mark.slow
def test_a_restarted_manager_learns_the_cluster_and_clients_lose_nothing(roles):
    manager = roles.manager("--slices=2")
    workers = [roles.worker(index) for index in range(2)]
    proxy = roles.proxy("--slices=2", "--elastic-slices=1")
    with pointed_at(proxy.env):
        kept = jax.block_until_ready([jax.device_put(7, device) for device in jax.devices()])
        manager.kill()
        proxy.process.wait_for("lost the resource manager")
        assert total(jax.devices())
        latecomer = roles.proxy()
        roles.manager("--slices=2").wait_for("*** 2/2 Pathways Slices Now Ready ***")
        wait_until(lambda: proxy.status()["resource_manager"]["connected"], "the proxy to return")
        assert [int(x + 1) for x in kept] == [8, 8]
        latecomer.wait_for_states("waiting")
        latecomer.process.kill()
        workers[1].kill()
        assert_lost(kept[1] + 1, 1)
        roles.worker(1)
        proxy.wait_for_states("ready", "ready")
        assert total(jax.devices())


@pytest.mark.slow
def test_a_manager_that_stalls_gives_nobody_up(roles):
    manager = roles.manager("--worker-timeout=2")
    roles.worker(0)
    proxy = roles.proxy()
    with pointed_at(proxy.env):
        x = jax.device_put(1).block_until_ready()
        freeze(manager.pid)
        with pytest.raises(AssertionError, match="waited"):
            wait_until(lambda: states(proxy) != ["ready"], "a loss", timeout=3)
        manager.send_signal(signal.SIGCONT)
        roles.worker(1)
        manager.wait_for("2/2 Pathways Slices Now Ready")
        assert int(x + 1) == 2
        assert "is gone" not in manager.output


@pytest.mark.slow
def test_proxies_share_a_manager_and_queue_for_its_slices(roles, processes):
    roles.manager()
    workers = {roles.worker(index).pid for index in range(3)}
    first = roles.proxy("--virtual-slices=2")
    first.wait_for_states("ready", "ready")
    processes.client(first.env, "jax.devices(); print('connected'); input()").wait_for("connected")
    second = roles.proxy("--virtual-slices=cpu:1x1,cpu:1x1")
    wait_until(lambda: sorted(states(second)) == ["ready", "waiting"], "the one free slice")
    assert {w["pid"] for proxy in (first, second) for w in proxy.status()["workers"]} == workers
    with pointed_at(second.env), concurrent.futures.ThreadPoolExecutor() as pool:
        queued = pool.submit(total, jax.devices())
        second.process.wait_for("work is waiting for slice")
        first.process.terminate()
        assert queued.result()


def test_when_the_proxy_dies_clients_get_an_error_and_workers_are_freed(roles):
    roles.manager()
    worker, proxy = roles.worker(0), roles.proxy()
    with pointed_at(proxy.env):
        x = (jax.device_put(np.zeros(1000, np.uint8)) + 1).block_until_ready()
        compiler = psutil.Process(proxy.process.pid).children()
        proxy.process.kill()
        worker.wait_for("every array is dropped")
        message = error_of(x + 1)
        assert "UNAVAILABLE" in message
        assert_ordinary(message)
    wait_until(lambda: not running(compiler), "the compiler to end", 15)
    successor = roles.proxy()
    successor.wait_for_states("ready")
    assert [(w["pid"], w["bytes_in_use"]) for w in successor.status()["workers"]] == [
        (worker.pid, 0)
    ]


@pytest.mark.slow
def test_roles_exit_after_the_grace_period_without_their_manager(roles):
    manager = roles.manager()
    worker, proxy = roles.worker(0, "--grace-period=1"), roles.proxy("--grace-period=1")
    proxy.wait_for_states("ready")
    manager.kill()
    for process in (proxy.process, worker):
        assert "no resource manager answered" in process.finish(1)


@pytest.mark.slow
@pytest.mark.heavy
def test_two_workers_that_claim_one_place_are_told(roles):
    manager, first = roles.manager("--worker-timeout=3"), roles.worker(0, "--hosts=2")
    manager.wait_for("slice 0 host 0 joined")
    assert "same --hosts and --devices" in roles.worker(0, "--hosts=3", "--host=1").finish(1)
    assert "Give each worker its own --slice and --host" in roles.worker(0, "--hosts=2").finish(1)
    assert first.poll() is None


def test_a_spare_takes_the_old_device_ids_and_restarts_run_out(start_cluster):
    cluster = start_cluster(1, spare_slices=1, max_slice_restarts=0)
    (spare,), add = cluster.status()["spares"], jax.jit(lambda x: x + 1)
    x = add(1).block_until_ready()
    os.kill(worker_pid(cluster, 0), signal.SIGKILL)
    assert_lost(add(x), 0)
    wait_until_ready(cluster)
    assert worker_pid(cluster, 0) == spare["pid"]
    assert int(add(5)) == 6
    assert sum(name.startswith("worker") for name in cluster.pids) == 1


@pytest.mark.slow
def test_past_the_limit_the_next_client_of_a_headless_cluster_waits(roles):
    roles.manager()
    worker, proxy = roles.worker(0), roles.proxy()
    proxy.wait_for_states("ready")
    worker.kill()
    proxy.process.wait_for("waiting for them to return")
    with pointed_at(proxy.env):
        x = jax.device_put(1) + 1
        proxy.process.wait_for("work is waiting for slice 0")
        roles.worker(0)
        assert int(x) == 2


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--no-repair", "--max-slice-restarts=0"])
def test_past_the_limit_a_batch_run_ends(processes, flag):
    script = """
        import subprocess
        jax.devices()
        subprocess.run([sys.executable, "-m", "byways", "chaos", "kill", "--slice=1"])
        input()
    """
    output = processes.byways("run", "--slices=2", flag, "--", *client_command(script)).finish(1)
    assert re.search(r"the run cannot go on: slice 1 was lost .* --elastic-slices is 0", output)


@pytest.mark.slow
def test_the_local_launcher_restarts_the_manager(start_cluster):
    cluster = start_cluster()
    x, manager = jax.device_put(1).block_until_ready(), cluster.pids["rm"]
    os.kill(manager, signal.SIGKILL)
    wait_until(lambda: cluster.pids.get("rm", manager) != manager, "a new manager")
    assert int(x + 1) == 2
    os.kill(cluster.pids["worker-0-0"], signal.SIGKILL)
    assert_lost(x + 1, 0)
    wait_until_ready(cluster)


@pytest.mark.slow
def test_a_worker_that_freezes_while_the_manager_restarts_is_replaced(start_cluster):
    cluster = start_cluster(worker_timeout=3)
    x, pids = jax.device_put(1).block_until_ready(), cluster.pids
    freeze(pids["worker-0-0"])
    os.kill(pids["rm"], signal.SIGKILL)
    assert "did not answer the proxy" in assert_lost(x + 1, 0)
    wait_until(lambda: not running([pids["worker-0-0"]]), "the frozen worker to be ended")
    wait_until_ready(cluster)
    assert total(jax.devices())


@pytest.mark.parametrize("target", ["launcher", "proxy"])
@pytest.mark.slow
def test_nothing_is_left_when_the_head_or_the_launcher_is_killed(processes, target):
    nested = f"setsid sleep 999 & {sys.executable} -m byways status --json; sleep 999"
    run = processes.byways("run", "--hosts=2", "--", "sh", "-c", nested)
    run.wait_for('"clients"')
    proxy, frozen, _ = map(int, re.findall(r'"pid": (\d+)', run.output))
    tree = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    freeze(frozen)
    os.kill(run.pid if target == "launcher" else proxy, signal.SIGKILL)
    wait_until(lambda: not running(tree), "every process to end", 15)
    assert run.wait() != 0
