"""One client's appetite for threads, descriptors or disk stays within bounds."""

import contextlib
import gc
import itertools
import os
import resource
import threading
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from byways.client.environment import client_defaults, pointed_at
from byways.proxy.core.dispatch import throttle
from byways.proxy.core.dispatch.gangs import MAX_GANGS_PER_HOST, MAX_RETIRING_PER_HOST
from roles import Roles
from support import assert_ordinary, heavy, per_device, total, wait_until


@contextlib.contextmanager
def most_threads(pid, fatal):
    """Yields a list whose one item is the most seen. Kills the process if they pass `fatal`."""
    process, most, done = psutil.Process(pid), [0], threading.Event()

    def watch():
        with contextlib.suppress(psutil.NoSuchProcess):
            while not done.wait(0.01):
                most[0] = max(most[0], process.num_threads())
                if most[0] > fatal:
                    process.kill()

    watchdog = threading.Thread(target=watch)
    watchdog.start()
    try:
        yield most
    finally:
        done.set()
        watchdog.join()


@pytest.mark.parametrize("arrays", [100, heavy(5000)])
def test_fetching_many_shards_takes_few_of_the_clients_threads(shared_cluster, processes, arrays):
    script = f"""
        over_all = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        step, tree = jax.jit(lambda x: x + 1), [jax.device_put(np.arange(64), over_all)]
        while len(tree) < {arrays}:
            tree.append(step(tree[-1]))
        expected = np.arange({arrays})[:, None] + np.arange(64)
        np.testing.assert_array_equal(jax.device_get(tree), expected)
    """
    client = processes.client(shared_cluster.env, script)
    with most_threads(client.pid, fatal=1500) as most:
        client.finish(timeout=280)
    assert 0 < most[0] < 300


def test_uploading_many_shards_takes_few_of_the_clients_threads(shared_cluster, processes):
    script = """
        over_all = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        values = np.arange(300)[:, None] + np.arange(64)
        tree = jax.block_until_ready(jax.device_put(list(values), over_all))
        np.testing.assert_array_equal(tree[-1], values[-1])
    """
    client = processes.client(client_defaults() | shared_cluster.env, script)
    with most_threads(client.pid, fatal=1500) as most:
        client.finish()
    assert 0 < most[0] < 300


@pytest.mark.slow
def test_cycling_through_device_lists_behind_a_slow_program_is_held_back(start_cluster, processes):
    cluster = start_cluster(hosts=2, devices=3, activate=False)
    script = f"""
        import itertools
        devices = jax.devices()
        lists = [(devices[0], *rest) for rest in itertools.permutations(devices[1:], 2)]
        def on(chosen):
            mesh = jax.sharding.Mesh(np.array(chosen), "x")
            add = jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
            return jax.jit(add), jax.NamedSharding(mesh, jax.P())
        programs = [on(chosen) for chosen in lists[:{MAX_GANGS_PER_HOST + 1}]]
        for add, sharding in programs:
            add(jax.device_put(np.float32(1), sharding)).block_until_ready()
        slow = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, lambda x: x * 2, x))(np.float32(1))
        print("cycling")
        for add, sharding in itertools.cycle(programs):
            add(jax.device_put(slow, sharding))
    """  # noqa: E501
    client = processes.client(cluster.env, script)
    worker = psutil.Process(cluster.pids["worker-0-0"])
    client.wait_for("cycling", timeout=200)
    with most_threads(worker.pid, fatal=1000) as most:
        wait_until(lambda: cluster.status()["clients"][0]["held_back"], "it to be held back")
    gangs = cluster.status()["workers"][0]["gangs"] - 1  # Less the slow program's.
    assert MAX_GANGS_PER_HOST < gangs <= MAX_GANGS_PER_HOST + MAX_RETIRING_PER_HOST
    assert most[0] < 300


@pytest.mark.slow
@pytest.mark.heavy
def test_a_flood_behind_a_callback_that_never_returns_ends_in_its_error(shared_cluster, processes):
    script = f"""
        import threading
        step, x = jax.jit(lambda x: x + 1), jax.device_put(np.int32(0))
        x = step(x)
        x = jax.jit(lambda x: jax.pure_callback(lambda _: threading.Event().wait(), x, x))(x)
        for _ in range({(throttle.LENIENCE + 8) * throttle.LIMIT}):
            x = step(x)
        try:
            x.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(error)
        print("then", int(step(np.int32(1))))
        os._exit(0)
    """
    output = processes.client(shared_cluster.env | {"BYWAYS_PLUGIN": "1"}, script).finish()
    assert "RESOURCE_EXHAUSTED" in output and "while its client was held back" in output
    assert "then 2" in output


def test_running_out_of_descriptors_fails_calls_only_until_results_are_dropped(start_cluster):
    cluster = start_cluster(hosts=2, devices=4)
    assert total(jax.devices())
    for name in ("worker-0-0", "worker-0-1"):
        psutil.Process(cluster.pids[name]).rlimit(resource.RLIMIT_NOFILE, (256, 256))
    lists, results = itertools.permutations(jax.devices()), []
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED") as caught:
        for devices in itertools.islice(lists, 1, 30):
            add = per_device(lambda x: jax.lax.psum(x, "x"), devices)
            results.append(add(np.ones(8)).block_until_ready())
    assert_ordinary(str(caught.value))
    assert "ulimit" in str(caught.value)
    assert [result.tolist() for result in results] == [[8] * 8] * len(results)
    del results, caught
    gc.collect()
    assert total(devices)
    assert total(next(lists))


def spooled(pid, folder):
    """The bytes in a process's open files under this folder, which have no names."""
    size = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            size += link.stat().st_size * os.readlink(link).startswith(str(folder))
    return size


@pytest.mark.parametrize("room", [None, 13 << 20], ids=["with room", "with a full disk"])
@pytest.mark.slow
def test_an_upload_to_an_unplaced_slice_costs_other_clients_nothing(
    processes, tmp_path, monkeypatch, room
):
    (folder := tmp_path / "spool").mkdir()
    roles = Roles(processes)
    roles.manager()
    roles.worker(0)
    monkeypatch.setenv("TMPDIR", str(folder))
    proxy = roles.proxy("--slices=2", "--no-repair")
    proxy.wait_for_states("ready", "waiting")
    if room is not None:
        psutil.Process(proxy.process.pid).rlimit(resource.RLIMIT_FSIZE, (room, room))
    script = """
        value = np.arange(30 << 20, dtype=np.int32)
        x = jax.device_put(value, jax.devices()[1])
        input("sent")
        print("equal:", np.array_equal(np.asarray(x), value))
    """
    stalled = processes.client(proxy.env, script)
    stalled.wait_for("sent")
    if room is None:
        wait_until(lambda: spooled(proxy.process.pid, folder) > 30 << 20, "the upload to spill")
    with pointed_at(proxy.env):
        value = np.arange(4 << 20, dtype=np.int32)
        for turn in range(12):
            assert int(jax.device_put(value + turn)[-1]) == value[-1] + turn
            assert spooled(proxy.process.pid, folder) <= 120 << 20
        assert jax.device_put(np.arange(3)).tolist() == [0, 1, 2]
    roles.worker(1)
    stalled.proceed()
    if room is None:
        assert "equal: True" in stalled.finish()
    else:
        assert "make room in its TMPDIR" in stalled.finish(1)
    wait_until(lambda: not spooled(proxy.process.pid, folder), "the disk's space to come back")
