"""A program with no `try` gets the same values through any fault, bit for bit."""

import datetime
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from striking import replayed, strike, wait_until_safe
from support import freeze, heavy, per_device, sharded, slice_devices, wait_until, worker_pid


def train(faults, steps=30):
    """Donates its state, uploads a batch for each step, and reads an array from long ago."""
    everywhere = sharded(jax.devices(), "x")
    rng = np.random.default_rng(0)
    old = jax.device_put(rng.normal(size=(64, 256)).astype("f"), everywhere)
    state = {
        "split": jax.device_put(np.ones((64, 256), "f"), everywhere),
        "whole": jax.device_put(np.ones(256, "f"), sharded(jax.devices())),
        "key": jax.device_put(jax.random.key(0), sharded(jax.devices())),
    }

    def step(state, old, batch):
        key, noise = jax.random.split(state["key"])
        split = jnp.tanh(state["split"] + old * batch + jax.random.normal(noise, old.shape))
        whole = state["whole"] * 0.9 + split.mean(axis=0)
        return {"split": split, "whole": whole, "key": key}, whole.sum()

    step, seen = jax.jit(step, donate_argnums=0), []
    for number in range(steps):
        batch = jax.device_put(rng.normal(size=(64, 256)).astype("f"), everywhere)
        state, loss = step(state, old, batch)
        seen.append(loss if number % 3 else float(loss))
        faults.get(number, int)()
    return [float(loss) for loss in seen], np.asarray(state["split"]).tobytes()


@pytest.mark.parametrize("fault", [signal.SIGKILL, heavy(signal.SIGSTOP)])
def test_training_never_knows(cluster, fault):
    before = len(replayed(cluster))
    faults = {
        4: lambda: strike(cluster, 1, fault),
        10: lambda: wait_until_safe(cluster),
        20: lambda: strike(cluster, 0, fault, host=1),
    }
    assert train(faults) == train({})
    first, second = replayed(cluster)[before:]
    assert first > 0 and 0 < second <= 10, "the second replay began at the cut"


def test_a_preempted_worker_hands_over_and_nothing_is_replayed(cluster):
    assert train({14: lambda: strike(cluster, 0, signal.SIGTERM)}) == train({})
    assert replayed(cluster)[-1] == 0
    lost = [event for event in cluster.status()["events"] if event["event"] == "lost"]
    assert "preemption notice" in lost[-1]["detail"]


@pytest.mark.slow
def test_a_loss_during_a_snapshot_and_another_during_its_repair(start_cluster):
    cluster = start_cluster(slices=2, repair=True, max_replay=2, worker_timeout=120)

    def twice():
        survivor, frozen = worker_pid(cluster, 0), worker_pid(cluster, 1)
        freeze(frozen)
        wait_until(lambda: cluster.status()["repair"]["copying"], "a cut to begin")
        freeze(survivor)  # So the repair cannot end.
        strike(cluster, 1)
        assert cluster.status()["repair"]["under_way"]
        strike(cluster, 1)
        os.kill(survivor, signal.SIGCONT)

    assert train({6: lambda: wait_until_safe(cluster), 12: twice}) == train({})


@pytest.mark.slow
def test_a_pipeline_across_slices_and_a_second_client(cluster, processes):
    other = processes.client(
        cluster.env,
        """
        x = jax.device_put(np.arange(4), jax.devices()[2]) * 3
        print("made", x)
        input()
        print("still", x + 1)
        """,
    )
    first, second = (sharded(slice_devices(index), "x") for index in (0, 1))
    stage = jax.jit(lambda x: (x * 3 + x.sum()) % 1009, donate_argnums=0)
    x, expected = jax.device_put(np.arange(8), first), np.arange(8)
    other.wait_for("made")
    for number in range(20):
        x = stage(jax.device_put(x, second if number % 2 else first))
        expected = (expected * 3 + expected.sum()) % 1009
        if number == 9:
            strike(cluster, 1)
    np.testing.assert_array_equal(x, expected)
    other.proceed()
    assert "still [ 1  4  7 10]" in other.finish()


@pytest.mark.slow
def test_a_fetch_outlives_its_worker(cluster):
    size = 4 << 20
    x = jax.jit(lambda: jnp.arange(size), out_shardings=sharded(slice_devices(1)[:1]))()
    x.block_until_ready()
    before = len(replayed(cluster))
    freeze(victim := worker_pid(cluster, 1))
    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(np.asarray, x)
        wait_until(fetching.running, "the fetch to begin")
        os.kill(victim, signal.SIGKILL)
        np.testing.assert_array_equal(fetching.result(), np.arange(size))
    wait_until(lambda: len(replayed(cluster)) > before, "the repair to be told")


@pytest.mark.slow
def test_an_interrupted_save_is_done_again_and_a_finished_one_is_not(cluster, tmp_path):
    helper = pytest.importorskip("pathwaysutils.persistence.helper")
    minute, devices = datetime.timedelta(minutes=1), jax.devices()
    value, sharding = np.arange(8, dtype="f"), sharded(devices, "x")
    double = per_device(lambda x: x * 2, devices, donate_argnums=0)
    x = double(jax.device_put(value, sharding))
    helper.write_arrays(str(tmp_path), ["early"], [x], minute).result()
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "early").iterdir()}

    freeze(victim := worker_pid(cluster, 1))
    saving = helper.write_arrays(str(tmp_path), ["late"], [x], minute)
    x = double(x)
    wait_until((tmp_path / "late/0").exists, "the other hosts to write")
    assert not saving.done()
    os.kill(victim, signal.SIGKILL)
    saving.result()

    assert written == {path: path.stat().st_mtime_ns for path in (tmp_path / "early").iterdir()}
    described = ["late"], [value.dtype], [value.shape], [sharding], devices
    (restored,), reading = helper.read_arrays(str(tmp_path), *described, minute)
    reading.result()
    wait_until_safe(cluster)
    strike(cluster, 0)
    np.testing.assert_array_equal(restored + x, value * 6)


def test_no_callback_runs_twice(repairing, processes):
    wait_until_safe(repairing)
    script = """
        import byways, itertools
        from jax.experimental import io_callback
        byways.connect()
        counter, calls = itertools.count(1), []
        def draw(x):
            calls.append(int(x))
            if len(calls) == 6:
                print("inside")
                input()
            return np.int32(next(counter) * 7)
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
        x = jax.device_put(np.zeros(4, np.int32), jax.NamedSharding(mesh, jax.P("x")))
        step = jax.jit(lambda x: x + io_callback(draw, np.int32(0), x.sum()), donate_argnums=0)
        for _ in range(10):
            x = step(x)
        print("values", x.tolist(), calls)
    """
    client = processes.client(repairing.env | {"BYWAYS_PLUGIN": "1"}, script)
    client.wait_for("inside")
    strike(repairing, 0)
    client.proceed()
    sums = [28 * n * (n + 1) // 2 for n in range(10)]
    assert f"values {[385] * 4} {sums}" in client.finish()


@pytest.mark.slow
def test_what_colocated_python_returned_is_kept(cluster, tmp_path):
    pytest.importorskip("cloudpickle")
    from jax.experimental.colocated_python import colocated_cpu_devices, colocated_python

    @colocated_python
    def load(x):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
        return x + 5

    loaded = load(jax.device_put(np.arange(4), sharded(colocated_cpu_devices(jax.devices()), "x")))
    x = jax.device_put(loaded, sharded(jax.devices(), "x")) * 2
    wait_until_safe(cluster)
    calls = (tmp_path / "calls").read_text()
    strike(cluster, 1)
    np.testing.assert_array_equal(x, (np.arange(4) + 5) * 2)
    np.testing.assert_array_equal(loaded, np.arange(4) + 5)
    assert (tmp_path / "calls").read_text() == calls
