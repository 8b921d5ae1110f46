"""Colocated Python goes on from where it was, or fails by name."""

import gc
import os
import threading
import time

import jax
import numpy as np
import psutil
import pytest
from jax.experimental.colocated_python import colocated_python, colocated_python_class

from striking import losses, strike, wait_for_trouble, wait_until_safe
from support import error_of, sharded, wait_until, worker_pid

pytestmark = pytest.mark.cpu_workers("sidecars have run only beside CPU workers")


@pytest.fixture(scope="module")
def repairing(start_shared):
    return start_shared(slices=2, max_replay=2)


def like():
    return jax.device_put(np.zeros(2, np.int32), sharded(jax.devices(), "x"))


def test_a_call_that_is_killed_is_made_again_only_where_it_was_lost(cluster, tmp_path):
    @colocated_python
    def batch(step):
        name = f"{step.addressable_data(0)[0]}-{jax.process_index()}"
        with open(tmp_path / name, "a") as calls:
            calls.write(".")
        while name == "2-1" and (tmp_path / name).read_text() == ".":
            time.sleep(0.01)
        return step * 2

    make, w = batch.specialize(out_specs_fn=lambda step: step), like()
    train = jax.jit(lambda w, x: w + x, donate_argnums=0)
    for step in range(5):
        w = train(w, make(like() + step))
        if step == 2:
            wait_until((tmp_path / "2-1").exists, "the call to begin")
            strike(cluster, 1)
        w.block_until_ready()
    assert w.tolist() == [20, 20]
    assert [(tmp_path / f"{step}-0").read_text() for step in range(5)] == ["."] * 5
    assert (tmp_path / "2-1").read_text() == ".."


@pytest.mark.slow
def test_objects_go_on_from_where_they_were(cluster):
    grain = pytest.importorskip("grain")

    def spread(value, like):
        return jax.make_array_from_callback(like.shape, like.sharding, lambda _: np.int32([value]))

    @colocated_python_class
    class Total:
        """It keeps an array that spans hosts."""

        value = 0

        def add(self, x):
            self.value = self.value + x + 1
            return self.value

    @colocated_python_class
    class Own:
        def __init__(self):
            self.count, self.lock = 0, threading.Lock()

        def get_state(self):
            return self.count

        def set_state(self, count):
            self.count = count

        def next(self, like):
            self.count += 1
            return spread(self.count, like)

    @colocated_python_class
    class Loader:
        """As MaxText's has, it has a dataset and an iterator, and no state of its own."""

        def __init__(self):
            self.dataloader = grain.MapDataset.range(1, 99).to_iter_dataset()
            self.iterator = iter(self.dataloader)

        def next(self, like):
            return spread(next(self.iterator), like)

    methods, seen = (Total().add, Own().next, Loader().next), []
    for step in range(1, 10):
        seen.append([method(like()).tolist() for method in methods])
        if step == 5:
            wait_until_safe(cluster)
        if step in (1, 7):  # First from the calls alone, and then from a saved state.
            strike(cluster, 1)
    assert seen == [[[step, step]] * 3 for step in range(1, 10)]
    assert not cluster.status()["repair"]["trouble"]


@pytest.mark.slow
def test_state_that_cannot_be_rebuilt_fails_by_name(cluster):
    @colocated_python_class
    class Counter:
        def __init__(self):
            self.numbers = (number for number in range(99))

        def next(self, like):
            return like + next(self.numbers)

    @colocated_python
    def count(like):
        os.calls_so_far = getattr(os, "calls_so_far", 0) + 1
        return like + os.calls_so_far

    counter, kept = Counter(), like() + 7
    assert [counter.next(like()).tolist() for _ in range(2)] == [[0, 0], [1, 1]]
    assert [count(like()).tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]
    assert "Counter cannot be taken: cannot pickle 'generator'" in wait_for_trouble(cluster)
    strike(cluster, 1)
    message = error_of(counter.next(like()))
    assert "DATA_LOSS" in message and "colocated object is lost" in message
    assert "get_state()" in message
    message = error_of(count(like()))
    assert "DATA_LOSS" in message and "function count cannot go on" in message
    assert kept.tolist() == [7, 7]
    assert Counter().next(like()).tolist() == [0, 0]


@pytest.mark.slow
@pytest.mark.heavy
def test_a_preemption_that_also_ends_the_sidecar(cluster):
    @colocated_python_class
    class Counter:
        count = 0

        def next(self, like):
            self.count += 1
            return like + self.count

    counter, before = Counter(), losses(cluster)
    assert [counter.next(like()).tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]
    worker = psutil.Process(worker_pid(cluster, 1))
    for process in [*worker.children(recursive=True), worker]:
        process.terminate()
    assert counter.next(like()).tolist() == [4, 4]
    wait_until(lambda: losses(cluster) > before, "the slice to leave")
    assert counter.next(like()).tolist() == [5, 5]


@pytest.mark.slow
def test_a_loss_during_an_objects_second_call(cluster, tmp_path):
    """JAX drops the functions of a first call then, before the new one is known as a method."""

    @colocated_python_class
    class Counter:
        count = 0

        def next(self, like):
            self.count += 1
            if self.count == 2 and jax.process_index() == 1 and not (tmp_path / "began").exists():
                (tmp_path / "began").touch()
                time.sleep(600)
            return like + self.count

    counter = Counter()
    assert counter.next(like()).tolist() == [1, 1]
    second = counter.next(like())
    wait_until((tmp_path / "began").exists, "the second call")
    gc.collect()
    doomed = jax.device_put(np.ones(1 << 16), jax.devices()[0]).block_until_ready()
    wait_until(lambda: cluster.status()["repair"]["copy_bytes"] > doomed.nbytes, "a snapshot")
    strike(cluster, 1)
    assert (second.tolist(), counter.next(like()).tolist()) == ([2, 2], [3, 3])


@pytest.mark.slow
def test_an_iterator_that_a_method_has_replaced_goes_on_or_fails(cluster):
    grain = pytest.importorskip("grain")

    @colocated_python_class
    class Loader:
        def __init__(self, step):
            self.start, self.step = 0, step
            self.reset()

        def reset(self, like=None):
            self.iterator = iter(grain.MapDataset.range(self.start, 99).to_iter_dataset())
            self.start += self.step
            return like

        def next(self, like):
            return like + next(self.iterator)

    same, other = Loader(0), Loader(50)
    for loader in same, other:
        loader.reset(like())
    assert [each.next(like()).tolist() for each in (same, other)] == [[0, 0], [50, 50]]
    wait_until_safe(cluster)
    assert same.next(like()).tolist() == [1, 1]
    strike(cluster, 1)
    assert same.next(like()).tolist() == [2, 2]
    assert "does not make the iterator that it had" in error_of(other.next(like()))


@pytest.mark.slow
def test_an_iterator_that_the_first_calls_have_made_goes_on(cluster):
    grain = pytest.importorskip("grain")

    @colocated_python_class
    class Loader:
        """As in MaxText's, a method makes the iterator, and `get_state` is for the client."""

        step = 1

        def widen(self, like):
            self.step += 1
            return like

        def build(self, starts):
            start = starts.addressable_data(0).item()
            self.dataset = grain.MapDataset.range(start, 99, self.step).to_iter_dataset()
            self.iterator = iter(self.dataset)
            return starts

        def get_state(self, like):
            return like

        def set_state(self, like):
            return like

        def next(self, like):
            value = np.int32([next(self.iterator)])
            return jax.make_array_from_callback(like.shape, like.sharding, lambda _: value)

    starts = jax.device_put(np.int32([0, 50]), like().sharding)
    loader, late = Loader(), Loader()
    for _ in range(4):
        late.widen(like())
    late.build(starts)
    loader.widen(like()).block_until_ready()
    wait_until_safe(cluster)
    strike(cluster, 1)  # In the middle of the setup.
    loader.build(starts)
    for step in range(0, 12, 2):
        assert loader.next(like()).tolist() == [step, 50 + step]
        if step in (2, 6):
            wait_until_safe(cluster)
            strike(cluster, 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not make the iterator that it had"):
        late.next(like())  # A method's first call waits for its result.
