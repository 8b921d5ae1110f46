"""An array that the client has seen never changes, though its work would not repeat."""

import datetime
import shutil

import jax
import numpy as np
import pytest

from striking import frozen, strike, wait_until_safe
from support import error_of, heavy, sharded, wait_until, worker_pid


@pytest.fixture(scope="module")
def repairing(start_shared):
    return start_shared(slices=2, devices=4, worker_timeout=60)


def test_a_draw_from_xlas_own_state(cluster):
    zero = jax.device_put(np.float32(0), jax.devices()[-1])
    draw = jax.jit(lambda low: jax.lax.rng_uniform(low, low + 1, (8,)))
    draw(zero).block_until_ready()
    noise = draw(zero)
    before = (noise * 1).tolist()
    strike(cluster, 1)
    assert (noise * 1).tolist() == before


@pytest.mark.slow
@pytest.mark.parametrize("fate", [heavy("kept"), "replaced", heavy("deleted")])
def test_a_restore_whose_checkpoint_is(cluster, tmp_path, fate):
    helper = pytest.importorskip("pathwaysutils.persistence.helper")
    minute, first = datetime.timedelta(minutes=1), sharded(jax.devices()[:1])
    for name, value in ("latest", 1), ("newer", 2):
        saved = jax.device_put(np.full(4, value, "f"), first)
        helper.write_arrays(str(tmp_path / name), ["w"], [saved], minute).result()
    described = ["w"], [np.dtype("f")], [(4,)], [first], jax.devices()[:1]
    with frozen(worker_pid(cluster, 1)):  # It stands for the time that large copies take.
        (w,), reading = helper.read_arrays(str(tmp_path / "latest"), *described, minute)
        reading.result()
        assert (w * 2).tolist() == [2] * 4
        wait_until(lambda: cluster.status()["repair"]["copying"], "the copy to begin")
        if fate != "kept":
            shutil.rmtree(tmp_path / "latest")
        if fate == "replaced":
            (tmp_path / "newer").rename(tmp_path / "latest")
        strike(cluster, 0)
    if fate == "kept":
        assert (w * 2).tolist() == [2] * 4
    else:
        message = error_of(w * 2)
        assert "DATA_LOSS" in message and "cannot be rebuilt from its checkpoint" in message
        assert ("has changed since" in message) == (fate == "replaced")


@pytest.mark.slow
def test_each_device_gets_its_own_callback_result_again(repairing, processes):
    wait_until_safe(repairing)
    script = """
        import byways, itertools
        from jax.experimental import io_callback
        byways.connect()
        counter = itertools.count(1)
        draw = lambda: np.int32([next(counter)])
        mesh = jax.sharding.Mesh(np.array(jax.devices()[4:]), "x")
        def step(x):
            # The devices reach the callback in an order that differs from run to run.
            return x * 100 + io_callback(draw, jax.ShapeDtypeStruct((1,), np.int32))
        specs = dict(in_specs=jax.P("x"), out_specs=jax.P("x"))
        step = jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
        zero = jax.device_put(np.zeros(4, np.int32), jax.NamedSharding(mesh, jax.P("x")))
        arrays = [step(zero) for _ in range(40)]
        before = [(x + 0).tolist() for x in arrays]
        print("drawn")
        input()
        assert [(x + 0).tolist() for x in arrays] == before
        print("calls", next(counter) - 1)
    """
    client = processes.client(repairing.env | {"BYWAYS_PLUGIN": "1"}, script)
    client.wait_for("drawn")
    strike(repairing, 1)
    client.proceed()
    assert "calls 160" in client.finish()
