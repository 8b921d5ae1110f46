"""`--platform tpu` from end to end, with real workers on a stand-in for libtpu."""

import importlib.util
import json
import os
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from support import (
    assert_lost,
    sharded,
    slice_devices,
    states,
    total,
    wait_until,
    wait_until_ready,
    worker_pid,
)

X = np.arange(48, dtype=np.float32).reshape(8, 6)


@pytest.fixture
def network(tmp_path, monkeypatch):
    (folder := tmp_path / "network").mkdir()
    path = [str(Path(__file__).with_name("stand_in")), *filter(None, [os.getenv("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(path))
    monkeypatch.setenv("STAND_IN_TPUS", str(folder))
    monkeypatch.setenv("MEGASCALE_NUM_SLICES", "7")  # As GKE would, counting the spares.
    return folder


def variables(network, pid):
    return json.loads((network / f"{pid}.json").read_text())


@pytest.mark.skipif(importlib.util.find_spec("libtpu") is not None, reason="libtpu is installed")
@pytest.mark.parametrize("role", ["worker", "proxy"])
def test_a_role_without_libtpu_names_the_extra(processes, role):
    command = processes.byways(role, "--platform=tpu", "--topology=v6e-4", "--port=0")
    assert "pip install 'byways[tpu]'" in command.finish(1)


@pytest.mark.slow
def test_make_mesh_arranges_each_slice_as_it_would_alone(start_cluster, network, monkeypatch):
    monkeypatch.setenv("BYWAYS_PLUGIN", "1")
    start_cluster(slices=2, topology="v6e-8", platform="tpu")
    rings = [jax.make_mesh((8,), "x", devices=slice_devices(n)).device_ids.tolist() for n in (0, 1)]
    assert jax.make_mesh((2, 8), ("a", "b")).device_ids.tolist() == rings
    assert jax.make_mesh((16,), "x").device_ids.tolist() == rings[0] + rings[1] != list(range(16))


def test_a_slice_of_two_hosts(start_cluster, network, monkeypatch):
    monkeypatch.setenv("BYWAYS_PLUGIN", "1")
    cluster = start_cluster(topology="v6e-8", platform="tpu")
    devices = jax.devices()
    assert {(d.platform, d.device_kind, d.num_cores) for d in devices} == {
        ("tpu", "TPU v6 lite", 1)
    }
    assert devices[5].coords == [1, 2, 0] and cluster.status()["platform"] == "tpu"

    # The stand-in's cables are in reverse, so the worker with rank 1 has the first block.
    first, second = (variables(network, worker_pid(cluster, 0, host)) for host in (0, 1))
    assert (first["TPU_WORKER_ID"], second["TPU_WORKER_ID"]) == ("1", "0")
    assert first["TPU_PROCESS_ADDRESSES"] == second["TPU_PROCESS_ADDRESSES"]
    assert not any(name.startswith("MEGASCALE") for name in first)
    assert first.items() >= {
        ("TPU_ACCELERATOR_TYPE", "v6e-8"),
        ("TPU_TOPOLOGY", "2x4"),
        ("TPU_HOST_BOUNDS", "1,2,1"),
        ("TPU_CHIPS_PER_HOST_BOUNDS", "2,2,1"),
        ("TPU_TOPOLOGY_WRAP", "false,false,false"),
        ("TPU_WORKER_HOSTNAMES", "127.0.0.1,127.0.0.1"),
    }

    # One host runs a program by itself, before the other has had any.
    step, x = jax.jit(lambda x: x * 2 + 1, donate_argnums=0), jax.device_put(X, devices[6])
    uploaded, once = x.format.layout, step(x)
    assert uploaded == once.format.layout == Layout((0, 1), ((8, 128),))
    np.testing.assert_array_equal(step(once), 4 * X + 3)

    mesh = jax.make_mesh((8,), "x", (jax.sharding.AxisType.Auto,))
    assert [d.id for d in mesh.devices] != list(range(8))  # JAX has laid a ring over the chips.
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))
    np.testing.assert_array_equal(jax.jit(lambda x: x @ x.T + x.sum())(x), X @ X.T + X.sum())

    with pytest.raises(jax.errors.JaxRuntimeError, match="TPU workers run no host callbacks"):
        jax.jit(lambda x: jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct((), x.dtype), x))(9.0)

    for dtype in (jnp.bfloat16, jnp.uint8, jnp.float8_e4m3fn, jnp.bool, jnp.complex64):
        assert jax.device_put(np.ones(3, dtype)).format.layout.tiling == ((128,),)
    one = jax.sharding.make_single_device_sharding(devices[0])
    chosen = Format(Layout((1, 0), ((4, 128),)), one)
    columns = jax.jit(jnp.negative, out_shardings=chosen)(X)
    assert columns.format.layout == chosen.layout
    # XLA refuses a buffer that is not padded to the tiles which the program expects.
    there = Format(chosen.layout, jax.sharding.make_single_device_sharding(devices[7]))
    for argument in (columns, jax.device_put(columns, there.sharding)):
        np.testing.assert_array_equal(jax.jit(jnp.negative)(argument), X)
    np.testing.assert_array_equal(jax.jit(jnp.negative, in_shardings=there)(X), -X)


@pytest.mark.slow
def test_joined_slices_span_a_program_and_start_again_together(start_cluster, network):
    cluster = start_cluster(2, topology="v6e-1", platform="tpu")
    assert total(jax.devices())
    first, second = (variables(network, worker_pid(cluster, index)) for index in (0, 1))
    assert [each["MEGASCALE_SLICE_ID"] for each in (first, second)] == ["0", "1"]
    for each in (first, second):
        assert each["MEGASCALE_NUM_SLICES"] == "2"
        assert each["MEGASCALE_COORDINATOR_ADDRESS"] == f"127.0.0.1:{first['MEGASCALE_PORT']}"

    doomed, survivor = jax.device_put(X, slice_devices(0)[0]) + 1, worker_pid(cluster, 0)
    os.kill(worker_pid(cluster, 1), signal.SIGKILL)
    wait_until(lambda: cluster.status()["slices"][0]["losses"], "the loss")
    with pytest.raises(jax.errors.JaxRuntimeError, match="shares a TPU runtime with slice 1"):
        (doomed + 1).block_until_ready()
    wait_until_ready(cluster)
    assert total(jax.devices())
    assert worker_pid(cluster, 0) == survivor and variables(network, survivor) != first


@pytest.mark.slow
@pytest.mark.heavy
def test_elastic_slices_each_have_a_runtime_of_their_own(start_cluster, network):
    cluster = start_cluster(2, topology="v6e-1", platform="tpu", elastic_slices=1)
    assert "MEGASCALE_NUM_SLICES" not in variables(network, worker_pid(cluster, 1))
    negate = jax.jit(jnp.negative)
    safe = negate(jax.device_put(X, slice_devices(0)[0]))
    doomed = negate(jax.device_put(safe, slice_devices(1)[0]))
    np.testing.assert_array_equal(doomed, X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Leave out --elastic-slices"):
        jax.device_put(X, sharded(jax.devices(), "x")).sum().block_until_ready()

    (network / "fault").write_text("the chips are in use")
    os.kill(worker_pid(cluster, 1), signal.SIGKILL)
    wait_until(lambda: "the chips are in use" in str(cluster.status()["slices"][1]), "the cause")
    assert_lost(negate(doomed), 1)
    assert states(cluster) == ["ready", "lost"]
    (network / "fault").unlink()
    wait_until_ready(cluster)
    np.testing.assert_array_equal(negate(jax.device_put(safe, slice_devices(1)[0])), X)


@pytest.mark.slow
def test_the_rest_of_a_slice_starts_again_with_a_lost_host(start_cluster, network):
    cluster = start_cluster(topology="v6e-8", platform="tpu")
    before = variables(network, survivor := worker_pid(cluster, 0, 0))
    os.kill(worker_pid(cluster, 0, 1), signal.SIGKILL)
    wait_until(lambda: cluster.status()["slices"][0]["losses"], "the loss")
    wait_until_ready(cluster)
    assert total(jax.devices())
    assert worker_pid(cluster, 0, 0) == survivor and variables(network, survivor) != before
