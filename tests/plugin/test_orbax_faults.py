"""A checkpoint manager never names a save that a lost slice has spoilt."""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

import byways
from byways.client.environment import pointed_at
from byways.client.internals.storage import requests
from support import ROOT, losses_in, sharded, wait_until, wait_until_ready, worker_pid

ocp = pytest.importorskip("orbax.checkpoint")
elastic = pytest.importorskip("pathwaysutils.elastic.manager")
from orbax.checkpoint import v1  # noqa: E402


@pytest.fixture(scope="module")
def cluster(no_process_is_left_behind):
    with byways.Cluster(slices=2, elastic_slices=2, activate=False) as cluster:
        variables = {"BYWAYS_PLUGIN": "1", "ENABLE_PATHWAYS_PERSISTENCE": "1"}
        with pointed_at(cluster.env | variables):
            yield cluster


@pytest.fixture(autouse=True)
def whole(cluster):
    wait_until_ready(cluster)


class Version0:
    def __init__(self, folder):
        self._manager = ocp.CheckpointManager(folder)
        self.latest, self.wait = self._manager.latest_step, self._manager.wait_until_finished

    def save(self, step, state):
        assert self._manager.save(step, args=ocp.args.StandardSave(state))

    def restore(self, step):
        return self._manager.restore(step, args=ocp.args.StandardRestore(state_at(0)))


class Version1:
    def __init__(self, folder):
        self._saver = v1.training.Checkpointer(folder)
        self.save, self.wait = self._saver.save_async, self._saver.wait

    def latest(self):
        return self._saver.latest and self._saver.latest.step

    def restore(self, step):
        return self._saver.load(step, state_at(0))


def state_at(step):
    return {"w": jax.device_put(np.full(8, step), sharded(jax.devices(), "x"))}


def wait_until_gone(cluster, pid):
    wait_until(lambda: pid not in [w["pid"] for w in cluster.status()["workers"]], "the loss")


def kill(cluster, index):
    os.kill(victim := worker_pid(cluster, index), signal.SIGKILL)
    wait_until_gone(cluster, victim)


@pytest.fixture
def stalled(monkeypatch):
    """The save in this block waits on the workers, until a little after the block has ended."""

    @contextlib.contextmanager
    def block():
        stock, pipes = requests.prepare_write, []

        def prepare(items, *arguments):
            monkeypatch.setattr(requests, "prepare_write", stock)
            start, pipe = stock(items, *arguments), Path(items[0].location, "w/zarr.json")

            def start_stalled():
                pipe.parent.mkdir()
                os.mkfifo(pipe)  # TensorStore reads it first, and waits for the other end.
                tokens = start()
                pipes.append(pipe)
                return tokens

            return start_stalled

        def release():
            end = os.open(pipes[0], os.O_RDWR)
            pipes[0].unlink()
            os.close(end)

        monkeypatch.setattr(requests, "prepare_write", prepare)
        yield lambda: wait_until(lambda: pipes, "the workers to be told")
        threading.Timer(0.5, release).start()

    return block


@pytest.mark.parametrize("moment", ["just before", "before, and replaced", "during"])
def test_elastic_retry_goes_on_from_the_last_whole_checkpoint(cluster, tmp_path, stalled, moment):
    saver, starts = Version0(tmp_path / "run"), []

    @elastic.Manager().elastic_retry(max_retries=2, poll_interval=0.05)
    def train():
        starts.append(done := saver.latest() or 0)
        state = saver.restore(done) if done else state_at(0)
        for step in range(done + 1, 4):
            state = jax.block_until_ready({"w": state["w"] + 1})
            saver.wait()
            if step != 2 or len(starts) > 1:
                saver.save(step, state)
            elif moment == "during":
                with stalled() as under_way:
                    saver.save(step, state)
                    under_way()
                    kill(cluster, 1)
            else:
                os.kill(victim := worker_pid(cluster, 1), signal.SIGKILL)
                if moment == "before, and replaced":
                    wait_until_gone(cluster, victim)
                    wait_until_ready(cluster)
                saver.save(step, state)
        saver.wait()

    train()
    assert starts == [0, 1]
    for step in (1, 2, 3):
        np.testing.assert_array_equal(saver.restore(step)["w"], step)


@pytest.mark.parametrize("kind", [Version0, Version1])
def test_only_a_save_that_may_succeed_is_named(cluster, tmp_path, stalled, kind):
    saver, state = kind(tmp_path / "run"), state_at(1)
    with stalled() as under_way:
        saver.save(1, state)
        jax.jit(lambda state: {"w": state["w"] + 1}, donate_argnums=0)(state)
        under_way()
        assert saver.latest() == 1, "it does not wait for a healthy save"
    np.testing.assert_array_equal(saver.restore(1)["w"], 1)

    with stalled() as under_way:
        saver.save(2, state_at(2))
        under_way()
        kill(cluster, 1)
    assert saver.latest() == 1
    with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
        saver.wait()
    wait_until_ready(cluster)
    saver.save(2, state_at(2))
    np.testing.assert_array_equal(saver.restore(saver.latest())["w"], 2)


@pytest.mark.slow
@pytest.mark.heavy
def test_the_elastic_example_outlives_every_slice(cluster, processes, plugin_env, tmp_path):
    example = [sys.executable, ROOT / "examples" / "elastic_training.py", "--checkpoint-every=4"]
    client = processes.start(*example, f"--checkpoints={tmp_path / 'run'}", env=plugin_env)
    client.wait_for("step    9")
    for victim in [worker_pid(cluster, index) for index in (0, 1)]:
        os.kill(victim, signal.SIGKILL)
    client.wait_for("restoring checkpoint")
    wait_until(lambda: len(losses_in(client.output.partition("restoring")[2])) > 5, "more steps")
    client.kill()
    assert list(tmp_path.glob("run/*/default/params.embed/.zarray")), "workers did not write it"
    losses = losses_in(client.output)
    steps = [step for step, _ in losses]
    assert steps.count(1) == 1
    demo = [sys.executable, ROOT / "examples" / "train_transformer.py", f"--steps={max(steps)}"]
    local = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    expected = dict(losses_in(processes.start(*demo, env=local).finish()))
    pairs = [(loss, expected[step]) for step, loss in losses if step in expected]
    assert len(pairs) > 5
    np.testing.assert_allclose(*zip(*pairs, strict=True), rtol=2e-3)
