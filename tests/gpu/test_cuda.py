"""`--platform cuda` from end to end: on real GPUs or on pretend ones."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn.fused_attention_stablehlo import check_compute_capability
from jax.experimental import colocated_python
from jax.experimental.layout import Format, Layout

from support import (
    ROOT,
    assert_lost,
    bytes_in_use,
    endless,
    per_device,
    sharded,
    slice_devices,
    slow,
    total,
    wait_until,
    wait_until_ready,
    worker_pid,
)

pytestmark = pytest.mark.gpu

X = np.arange(48, dtype=np.float32).reshape(8, 6)


def losses(cluster, index):
    return cluster.status()["slices"][index]["losses"]


@pytest.mark.old_jaxlib
def test_one_gpu(start_gpus, monkeypatch):
    monkeypatch.setenv("BYWAYS_PLUGIN", "1")
    cluster = start_gpus(1, 1, 1)
    (gpu,) = jax.devices()
    assert gpu.platform == "gpu" and "NVIDIA" in gpu.device_kind
    assert float(gpu.compute_capability) >= 5 and jax.default_backend() == "gpu"
    assert check_compute_capability("5.0")  # What JAX asks before it allows cuDNN's newer kernels.

    step, x = jax.jit(lambda x: x * 2 + 1, donate_argnums=0), jnp.asarray(X)
    kept = np.asarray(once := step(x))
    np.testing.assert_array_equal([kept, step(once)], [2 * X + 1, 4 * X + 3])
    for dtype in (jnp.bfloat16, jnp.int4, jnp.bool, jnp.complex64):
        np.testing.assert_array_equal(
            jax.jit(jnp.flip)(small := (X % 4).astype(dtype)), np.flip(small)
        )
    assert jnp.zeros((0, 3)).sum() == 0

    one = jax.sharding.make_single_device_sharding(gpu)
    by_columns = Format(Layout((1, 0)), one)
    columns = jax.jit(jnp.negative, out_shardings=by_columns)(X)
    np.testing.assert_array_equal(
        jax.jit(jnp.abs)(jax.jit(lambda x: x, donate_argnums=0)(columns)), X
    )

    host = one.with_memory_kind("pinned_host")
    offload = jax.jit(lambda x: jax.device_put(x, one) + 1, out_shardings=host)
    result = offload(offload(jax.device_put(X, host)))
    assert result.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(result, X + 2)

    assert jax.devices("gpu") == [gpu]
    root = jax.jit(lambda x: jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct((), x.dtype), x))
    assert root(9.0) == 3  # This and the next are CUDA's own custom calls.
    np.testing.assert_allclose(jnp.linalg.inv(2 * np.eye(3)), np.eye(3) / 2)
    assert cluster.status()["platform"] == "cuda"


@pytest.mark.slow
def test_a_layout_survives_the_trip_through_host_memory(two_gpu_slices):
    here, there = map(jax.sharding.make_single_device_sharding, jax.devices())
    columns = jax.jit(jnp.negative, out_shardings=Format(Layout((1, 0)), here))(X)
    moved = jax.device_put(columns, there)
    assert moved.format.layout.major_to_minor == (1, 0)
    np.testing.assert_array_equal(jax.jit(jnp.negative, in_shardings=moved.format)(moved), X)


@pytest.mark.slow
def test_colocated_python_runs_on_cpu_devices_beside_the_gpus(two_gpu_slices):
    gpus = jax.devices()
    cpus = colocated_python.colocated_cpu_devices(gpus)
    assert [(d.device_kind, d.slice_index) for d in cpus] == [("cpu", 0), ("cpu", 1)]

    @colocated_python.colocated_python
    def double(x):
        return x * 2

    x = jax.device_put(X, sharded(gpus, "x")) + 1
    doubled = double(on_cpus := jax.device_put(x, sharded(cpus, "x")))
    np.testing.assert_array_equal(jax.device_put(doubled, x.sharding) - 2, 2 * X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="run no XLA programs"):
        jax.jit(jnp.negative)(on_cpus)


@pytest.mark.old_jaxlib
def test_a_slice_is_lost_and_returns(two_gpu_slices):
    cluster = two_gpu_slices
    earlier_losses = losses(cluster, 1)
    # Without the plugin, JAX's question about cuDNN's newer kernels must still not raise.
    assert check_compute_capability("5.0") == (os.environ["BYWAYS_PLUGIN"] == "1")
    negate = jax.jit(jnp.negative)
    safe = negate(jax.device_put(X, slice_devices(0)[0]))
    doomed = negate(jax.device_put(safe, slice_devices(1)[0]))
    np.testing.assert_array_equal(doomed, X)
    os.kill(worker_pid(cluster, 1), signal.SIGKILL)
    wait_until(lambda: losses(cluster, 1) > earlier_losses, "the loss")
    assert_lost(negate(doomed), 1)
    wait_until_ready(cluster)
    np.testing.assert_array_equal(negate(jax.device_put(safe, slice_devices(1)[0])), X)


@pytest.mark.parametrize("shape", [(1, 2, 1), slow((2, 1, 2))], ids=str)
@pytest.mark.old_jaxlib
def test_collectives_of_two_clients_on_overlapping_devices(start_gpus, gpu_count, processes, shape):
    if shape == (2, 1, 2) and gpu_count < 4:
        shape = 1, 1, 2
    script = """
    import random
    from support import per_device, sharded
    rng, devices = random.Random(os.environ["SEED"]), jax.devices()
    lists = [devices, devices[::-1], devices[1:3], devices[-1:]]
    steps = [per_device(lambda x: jax.lax.pmean(x, "x") + 1, each) for each in lists]
    values = [jax.device_put(np.zeros(len(each)), sharded(each, "x")) for each in lists]
    order = rng.sample(list(range(4)) * 100, 400)
    for n in order:
        values[n] = steps[n](values[n])
    assert all((np.asarray(value) == 100).all() for value in values)
    """
    cluster = start_gpus(*shape, activate=False)
    path = {"PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", "."), str(ROOT / "tests")])}
    for client in [processes.client(cluster.env | path | {"SEED": s}, script) for s in "ab"]:
        client.finish()
    wait_until(lambda: not any(bytes_in_use(cluster)), "their arrays to be freed")


@pytest.mark.slow
def test_a_later_program_waits_its_turn_on_the_same_device_only(start_gpus):
    cluster = start_gpus(1, 1, 2)
    first, second = jax.devices()
    stuck = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, jnp.sqrt, x))
    running = stuck(jax.device_put(1.0, first))
    assert jax.device_put(2.0, second) * 2 == 4
    behind = per_device(jnp.negative, [first, second])(np.ones(2))
    wanted = [None, "earlier programs on slice 0 host 0"]
    wait_until(lambda: [w["waiting_for"] for w in cluster.status()["work"]] == wanted, "its wait")
    assert not (running.is_ready() or behind.is_ready())


@pytest.mark.old_jaxlib
def test_a_collective_is_aborted_when_a_peer_dies(two_gpu_slices, gpu_count):
    if gpu_count < 2:
        pytest.skip("needs 2 GPUs")
    cluster = two_gpu_slices
    survivor = worker_pid(cluster, 0)
    safe = jax.device_put(X, slice_devices(0)[0]) + 1
    assert total(jax.devices())
    stuck = endless(jax.devices())(np.ones(2))
    wait_until(lambda: [w["waiting_for"] for w in cluster.status()["work"]] == [None], "its run")
    os.kill(worker_pid(cluster, 1), signal.SIGKILL)
    assert_lost(stuck, 1)
    np.testing.assert_array_equal(safe - 1, X)
    wait_until_ready(cluster)
    assert worker_pid(cluster, 0) == survivor
    assert total(jax.devices())


@pytest.mark.slow
def test_the_rest_of_a_lost_slice_restarts(start_gpus, tmp_path):
    cluster = start_gpus(1, 2, 1, elastic_slices=1)
    assert total(jax.devices())
    survivor = worker_pid(cluster, 0, 0)
    os.kill(worker_pid(cluster, 0, 1), signal.SIGKILL)
    wait_until(lambda: losses(cluster, 0), "the loss")
    wait_until_ready(cluster)
    assert total(jax.devices())
    assert "starting afresh" in (tmp_path / "worker-0-0.log").read_text()
    assert worker_pid(cluster, 0, 0) == survivor
