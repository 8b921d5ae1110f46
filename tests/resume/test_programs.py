"""Programs that do more than a plain loop. Each gives what an unbroken run gives."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.colocated_python import colocated_python_class

import byways
from byways.client.internals import pushes
from resuming import MODULUS, check, run, train
from striking import strike
from support import error_of, fail_if, heavy, sharded, slice_devices

pytestmark = pytest.mark.slow


def test_with_the_plugin_callbacks_are_made_again_and_their_values_are_never_stale(start, capsys):
    def printing(steps):
        seen = []

        @jax.jit
        def step(x):
            jax.debug.print("x is {}", x[0])
            jax.debug.callback(lambda value: seen.append(int(value)), x.sum())
            return x * 3 % MODULUS

        x = jax.device_put(np.int32([1, 2]), sharded(jax.devices(), "x"))
        for _ in range(steps):
            x = step(x)
        jax.effects_barrier()
        return seen, x.tolist(), capsys.readouterr().out

    def expected(steps):
        powers = [3**n for n in range(steps)]
        lines = "".join(f"x is {power}\n" for power in powers)
        return [3 * power for power in powers], [3**steps, 2 * 3**steps], lines

    cluster = start(1, 2)
    for steps, counts in (5, (0, 0, 5)), (5, (5, 0, 0)), (7, (5, 0, 2)), (3, (3, 3, 0)):
        outcome = run(cluster, printing, steps, plugin=True)
        assert (outcome.result, outcome.counts) == (expected(steps), counts)

    def asking(answer):
        result = jax.ShapeDtypeStruct((), np.int32)
        x = jax.jit(lambda: io_callback(lambda: np.int32(answer), result))()
        for _ in range(10):
            x = jax.jit(jnp.add)(x, x)
        return int(x)

    for answer, counts in (1, (0, 0, 11)), (1, (10, 0, 1)), (2, (0, 0, 11)):
        outcome = run(cluster, asking, answer, plugin=True)
        assert (outcome.result, outcome.counts) == (answer << 10, counts)

    def decoding(steps):
        """Small arguments, pushed results, packs, and a fetch that comes in pieces."""
        leaves = {str(n): np.full(2, n, np.int32) for n in range(40)}
        leaves["table"] = np.arange(100_000, dtype=np.int32)
        tree, token = jax.device_put(leaves, sharded(jax.devices(), "x")), 1
        step = jax.jit(lambda t, n: (jax.tree.map(lambda x: x + n, t), t["3"][0] % 7))
        sums = []
        for _ in range(steps):
            tree, result = step(tree, np.int32(token))
            token = int(result)
            sums.append(sum(int(leaf.sum()) for leaf in jax.device_get(tree).values()))
        return sums

    first, longer = (run(cluster, decoding, steps, plugin=True) for steps in (12, 14))
    assert (first.counts, longer.counts) == ((0, 0, 12), (12, 0, 2))
    total, added, token, sums = 2 * sum(range(40)) + sum(range(100_000)), 0, 1, []
    for _ in range(14):
        added, token = added + token, (3 + added) % 7
        sums.append(total + added * 100_080)
    assert (first.result, longer.result) == (sums[:12], sums)


@pytest.mark.heavy
def test_callbacks_that_use_the_cluster_and_pushes_that_vary(start, monkeypatch):
    def nesting(steps, returns):
        here, there = (sharded([device]) for device in jax.devices())
        double = jax.jit(lambda x: x * 2, out_shardings=there)

        def ask(x):
            return np.int32(double(np.asarray(x)))

        @jax.jit
        def step(x):
            if returns:
                return io_callback(ask, jax.ShapeDtypeStruct((), np.int32), x) % MODULUS
            jax.debug.callback(lambda x: seen.append(int(ask(x))), x)
            return x * 2 % MODULUS

        x, seen = jax.device_put(np.int32(1), here), []
        for _ in range(steps):
            x = step(x)
        jax.effects_barrier()
        return int(x), len(seen)

    cluster = start(1, 2)
    for returns in False, True:
        for steps in 100, 102:
            expected = 2**steps % MODULUS, 0 if returns else steps
            assert run(cluster, nesting, steps, returns, plugin=True).result == expected

    def logging():
        """The call after each fetch asks for a push, which the program never reads."""
        step, x, losses = jax.jit(lambda x, n: (x + n, x * 2)), jnp.int32(0), []
        for index in range(500):
            x, loss = step(x, np.int32(index))
            if index % 10 == 9:
                losses.append(int(loss))
        return losses

    with monkeypatch.context() as patch:
        patch.setattr(pushes._Latest, "learn", lambda *_: None)
        first = run(cluster, logging, plugin=True)
    second = run(cluster, logging, plugin=True)
    assert second.result == first.result == [n * (n - 1) for n in range(9, 500, 10)]
    assert second.skipped >= 500 and (second.recomputed, second.computed) == (0, 0)


def test_a_loader_threads_and_a_pipeline_on_two_slices(start):
    def loading(steps, start=0):
        @colocated_python_class
        class Loader:
            def __init__(self):
                self.count = start

            def next(self, like):
                self.count += 1
                return like + self.count

        rows, loader = sharded(jax.devices(), "x"), Loader()
        like, x = (jax.device_put(np.int32([0, n]), rows) for n in (0, 1))
        step = jax.jit(lambda x, batch: (x * 3 + batch) % MODULUS, donate_argnums=0)
        for index in range(steps):
            x = step(x, loader.next(like))
            if index == 8:
                strike(cluster, 1)
        return x.tolist()

    def expected(steps, start=0):
        x = np.int32([0, 1])
        for index in range(steps):
            x = (x * 3 + start + index + 1) % MODULUS
        return x.tolist()

    cluster = start(2, 1)
    for arguments, counts in ((6,), (0, 0, 6)), ((10,), (6, 0, 4)), ((7,), (7, 7, 0)):
        outcome = run(cluster, loading, *arguments)
        assert (outcome.result, outcome.counts) == (expected(*arguments), counts)
    outcome = run(cluster, loading, 8, 100)
    assert (outcome.result, outcome.counts) == (expected(8, 100), (0, 0, 8))

    def threads(order):
        """The threads overlap in the first run, and later take turns in the other order."""
        turn = threading.Lock() if order else threading.Semaphore(2)

        def work(index):
            with turn:
                return train(steps=20, seed=index, on=slice_devices(index))

        with ThreadPoolExecutor(2) as pool:
            return sorted(pool.map(work, order or (0, 1)))

    both = sorted(train(steps=20, seed=index, on=np) for index in (0, 1))
    for order, counts in (None, (0, 0, 40)), ((1, 0), (40, 0, 0)):
        outcome = run(cluster, threads, order)
        assert (outcome.result, outcome.counts) == (both, counts)

    def pipeline(steps):
        stages = [sharded(slice_devices(index)) for index in (0, 1)]
        x, stage = np.arange(4, dtype=np.int32), jax.jit(lambda x: x * 5 % MODULUS)
        for index in range(steps):
            x = stage(jax.device_put(x, stages[index % 2]))
        return x.tolist()

    for steps, counts in (50, (0, 0, 50)), (53, (50, 0, 3)):
        outcome = run(cluster, pipeline, steps)
        assert outcome.result == [n * 5**steps % MODULUS for n in range(4)]
        assert outcome.counts == counts


def test_errors_random_draws_tight_loops_and_large_fetches(start):
    def failing():
        failed = jax.jit(fail_if)(True, np.float32([1, 2]))
        return error_of(failed + 1) and int(jnp.add(1, 2))

    cluster = start(1, 1)
    assert [run(cluster, failing).result for _ in range(2)] == [3, 3]

    def drawing():
        draw = jax.jit(lambda: jax.lax.rng_uniform(0.0, 1.0, (4,)))
        numbers = draw()
        return np.asarray(numbers), np.asarray(numbers + 1), int(jnp.add(1, 2) + 1)

    for _ in range(2):
        numbers, more, _ = run(cluster, drawing).result
        np.testing.assert_array_equal(more, numbers + np.float32(1))

    def counting(steps):
        x, step = np.int32(0), jax.jit(lambda x: x + 1)
        for _ in range(steps):
            x = step(x)
        return int(x)

    for steps, counts in (2000, (0, 0, 2000)), (2100, (2000, 0, 100)), (1001, (1001, 1001, 0)):
        outcome = run(cluster, counting, steps)
        assert (outcome.result, outcome.counts) == (steps, counts)

    def fetching():
        x, step, sums = np.zeros(1 << 19, np.int32), jax.jit(lambda x: x + 1), []
        for index in range(2200):
            x = step(x)
            if index in (9, 19):
                sums.append(int(np.asarray(x).sum()))
        x.block_until_ready()  # Calls that are unfinished when a client leaves are not saved.
        return sums

    first, second = run(cluster, fetching), run(cluster, fetching)
    assert first.result == second.result == [10 << 19, 20 << 19]
    assert first.status["computed_again"] == {"calls": 20, "for": "a fetch of 2,097,152 bytes"}
    assert second.counts == (2200, 20, 0)


@pytest.mark.parametrize("persistence", [heavy("1"), heavy("0")])
def test_a_program_that_restores_its_own_checkpoints(start, tmp_path, monkeypatch, persistence):
    ocp = pytest.importorskip("orbax.checkpoint")
    monkeypatch.setenv("ENABLE_PATHWAYS_PERSISTENCE", persistence)

    def save(value):
        with ocp.StandardCheckpointer() as saver:
            weights = jax.device_put(np.full(8, value, np.int32), sharded(jax.devices(), "x"))
            saver.save(tmp_path / "checkpoint", {"weights": weights}, force=True)

    def restore_and_train():
        like = jax.ShapeDtypeStruct((8,), np.int32, sharding=sharded(jax.devices(), "x"))
        with ocp.StandardCheckpointer() as saver:
            x = saver.restore(tmp_path / "checkpoint", {"weights": like})["weights"]
        for _ in range(10):
            x = jax.jit(jnp.add)(x, x)
        return x.tolist()

    cluster = start(1, 2)
    for value in 1, 2:
        run(cluster, save, value, plugin=True)
        for skipped in 0, 10:
            outcome = run(cluster, restore_and_train, plugin=True)
            assert (outcome.result, outcome.skipped) == ([value << 10] * 8, skipped)


def test_published_arrays_outlive_the_head(start):
    def publish():
        x = jax.jit(lambda x: x * 2)(jax.device_put(np.arange(8), sharded(jax.devices(), "x")))
        for name in "old", "weights":
            byways.publish(name, {"x": x, "step": jnp.int32(7)})
        byways.unpublish("old")
        byways.publish("last", x)

    def look_up():
        tree = byways.lookup("weights")
        return byways.published(), tree["x"].tolist(), tree["x"].sharding.spec, int(tree["step"])

    for _ in range(2):  # The second time, the arrays are those of skipped calls.
        cluster = start(1, 2)
        run(cluster, publish, plugin=True)
        os.kill(cluster.pids["proxy"], signal.SIGKILL)
    cluster = start(1, 2)
    expected = ["last", "weights"], list(range(0, 16, 2)), jax.P("x"), 7
    assert run(cluster, look_up, plugin=True).result == expected
    assert check(cluster).counts == (0, 0, 12)
