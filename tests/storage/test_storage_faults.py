"""Saves, reshards and traces while a host stalls or dies."""

import datetime
import os
import shutil
import signal

import jax
import numpy as np
import pytest

import byways
from support import freeze, sharded, states, wait_until

helper = pytest.importorskip("pathwaysutils.persistence.helper")
from pathwaysutils.experimental import reshard  # noqa: E402
from pathwaysutils.plugin_executable import PluginExecutable  # noqa: E402

MINUTE = datetime.timedelta(minutes=1)


@pytest.fixture(scope="module")
def fragile():
    with byways.Cluster(slices=2, elastic_slices=2, worker_timeout=120) as cluster:
        yield cluster


@pytest.fixture
def cluster(fragile):
    wait_until(lambda: states(fragile) == ["ready"] * 2, "both slices")
    return fragile


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_earlier_checkpoints_whole(cluster, processes, tmp_path):
    script = f"""
        import pathwaysutils, orbax.checkpoint as ocp
        pathwaysutils.initialize()
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        state = dict(w=jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("x"))))
        folder, saver = {str(tmp_path)!r}, ocp.StandardCheckpointer()
        saver.save(folder + "/1", state)
        saver.wait_until_finished()
        print("saved")
        input()
        try:
            saver.save(folder + "/2", state)
            saver.wait_until_finished()
        except Exception as error:
            print("failed:", error)
        input()
        print("restored", ocp.StandardCheckpointer().restore(folder + "/1", state)["w"])
    """
    client = processes.client(cluster.env | {"ENABLE_PATHWAYS_PERSISTENCE": "1"}, script)
    client.wait_for("saved")
    victim = cluster.pids["worker-1-0"]
    freeze(victim)
    client.proceed()
    wait_until(lambda: list(tmp_path.glob("2*/w/[01]")), "the other host to write its shard")
    os.kill(victim, signal.SIGKILL)
    client.wait_for("failed: DATA_LOSS")
    assert not (tmp_path / "2").exists() and not list(tmp_path.glob("2*/w/.zarray"))
    wait_until(lambda: states(cluster) == ["ready"] * 2, "the slice to return")
    client.proceed()
    client.wait_for("restored [0. 1. 2. 3. 4. 5. 6. 7.]")


def pid_of(cluster, index):
    return next(w["pid"] for w in cluster.status()["workers"] if w["slice"] == index)


@pytest.mark.slow
def test_a_save_fails_if_one_host_cannot_see_what_another_wrote(cluster, tmp_path):
    """As happens when each host has a folder of that name on its own disk."""
    array = jax.device_put(np.ones(8, "f"), sharded(jax.devices(), "x")).block_until_ready()
    first = pid_of(cluster, 0)
    freeze(first)
    try:
        saving = helper.write_arrays(str(tmp_path), ["w"], [array], MINUTE)
        wait_until((tmp_path / "w/.receipt-1").exists, "the second host to write")
        shutil.rmtree(tmp_path / "w")
    finally:
        os.kill(first, signal.SIGCONT)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a folder that every host shares"):
        saving.result()
    assert not (tmp_path / "w/.zarray").exists()


def test_traces_plans_and_snapshots_outlive_a_slice(cluster, tmp_path):
    from orbax.checkpoint.experimental.v1.training.pathways import Snapshotter

    devices, value = jax.devices(), np.arange(8, dtype="f")
    trace = PluginExecutable(f'{{"profileRequest": {{"traceLocation": "{tmp_path}"}}}}')
    trace.call()[1].result()
    snapshots = Snapshotter()
    snapshots.save(3, {"w": jax.device_put(value, sharded(devices))})
    snapshots.join()
    source, target = sharded(devices, "x"), sharded(devices[1:])
    doomed = jax.device_put(value, source).block_until_ready()

    os.kill(victim := pid_of(cluster, 0), signal.SIGKILL)
    wait_until(lambda: victim not in [w["pid"] for w in cluster.status()["workers"]], "the loss")
    trace.call()[1].result()
    assert [path.name for path in tmp_path.rglob("*.pb")] == ["slice1-host0.xplane.pb"]
    with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
        reshard.reshard(doomed, target, cache_resharding_plans=True)
    restored = snapshots.load({"w": jax.ShapeDtypeStruct((8,), "float32", sharding=target)})
    np.testing.assert_array_equal(restored["w"], value)

    wait_until(lambda: states(cluster) == ["ready"] * 2, "the slice to return")
    moved = reshard.reshard(jax.device_put(value, source), target, cache_resharding_plans=True)
    np.testing.assert_array_equal(moved, value)
