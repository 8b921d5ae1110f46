"""Large copies between hosts go through NCCL: 2 slices, each a host with 2 pretend GPUs."""

import contextlib
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import byways
from gpu_counters import Hosts, about, large
from striking import replayed, strike
from support import bytes_in_use, error_of, fail_if, sharded, wait_until

reshard = pytest.importorskip("pathwaysutils.reshard").reshard
pytestmark = pytest.mark.pretend_gpus


@contextlib.contextmanager
def started(folder, variables=(), **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRETEND_GPUS", "4")
        patch.setenv("PRETEND_GPU_COUNTERS", str(folder))
        patch.setenv("PRETEND_GPU_HOLD", str(folder / "hold"))
        for name in variables:
            patch.setenv(name, "1")
        with byways.Cluster(2, 1, 2, platform="cuda", log_dir=folder, **options) as cluster:
            jax.block_until_ready([jax.device_put(1, device) for device in jax.devices()])
            yield Hosts(cluster, folder)


@pytest.fixture(scope="module")
def shared_hosts(tmp_path_factory):
    """Without repair, since safe copies are in host memory."""
    with started(tmp_path_factory.mktemp("counters"), repair=False) as hosts:
        yield hosts


@pytest.fixture
def hosts(shared_hosts):
    yield shared_hosts
    gc.collect()
    wait_until(lambda: not any(bytes_in_use(shared_hosts.cluster)), "the workers to hold nothing")


def array_count(hosts):
    return hosts.cluster.status()["workers"][1]["arrays"]


def moved(hosts, move, value, source):
    array = jax.device_put(value, source).block_until_ready()
    hosts.reset()
    result = move(array).block_until_ready()
    counts = hosts["to_host"] + hosts["to_device"]
    for shard in result.addressable_shards:
        assert_array_equal(shard.data, value[shard.index], strict=True)
    return counts


@pytest.mark.parametrize("dtype", [np.int32, jnp.bfloat16, np.bool_])
def test_no_byte_of_a_large_copy_touches_a_host(hosts, dtype):
    value, (here, _, _, there) = (large(16) % 251).astype(dtype), jax.devices()
    assert moved(hosts, lambda x: jax.device_put(x, there), value, here) == about(0, 0, 0, 0)


@pytest.mark.parametrize("spec", [("x",), (None, "x"), ()])
def test_weights_go_from_one_slice_to_another_in_any_sharding(hosts, spec):
    devices, value = jax.devices(), large(16)
    source, target = sharded(devices[:2], "x"), sharded(devices[:1:-1], *spec)
    assert moved(hosts, lambda x: reshard(x, target), value, source) == about(0, 0, 0, 0)


def test_two_hosts_exchange_pieces_in_both_directions(hosts):
    source, target = sharded(jax.devices()[::2], "x"), sharded(jax.devices()[1::2], None, "x")
    assert moved(hosts, lambda x: reshard(x, target), large(24), source) == about(0, 0, 0, 0)


def test_a_small_copy_is_staged(hosts):
    value, (here, _, there, _) = large(1), jax.devices()
    counts = moved(hosts, lambda x: jax.device_put(x, there), value, here)
    assert counts == about(value.nbytes, 0, 0, value.nbytes)


def test_a_pipeline_keeps_its_order_while_its_stages_donate(hosts):
    here, _, there, _ = jax.devices()
    stage, value = jax.jit(lambda x: x + 1, donate_argnums=0), large(4)
    x, results = jax.device_put(value, here), []
    for _ in range(6):
        results.append(stage(jax.device_put(x, there)))
        x = stage(x)
    assert [int(np.asarray(each)[3, 5]) for each in results] == [
        value[3, 5] + n for n in range(1, 7)
    ]


def test_the_copy_of_a_failed_array_has_its_error_and_the_next_copy_works(hosts):
    value, (here, _, there, _) = large(4), jax.devices()
    failed = jax.jit(lambda x: fail_if(x[0, 0] == 0, x))(jax.device_put(value, here))
    assert "jit__lambda" in error_of(jax.device_put(failed, there))
    assert moved(hosts, lambda x: jax.device_put(x, there), value, here) == about(0, 0, 0, 0)


class TestOnClustersOfTheirOwn:
    def test_hosts_that_nccl_cannot_join_take_the_staged_route(self, tmp_path):
        with started(tmp_path, ["PRETEND_NCCL_REFUSES"], repair=False) as hosts:
            value, (here, _, there, _) = large(8), jax.devices()
            for _ in range(2):
                counts = moved(hosts, lambda x: jax.device_put(x, there), value, here)
                assert counts == about(value.nbytes, 0, 0, value.nbytes)
        assert (tmp_path / "proxy.log").read_text().count("NCCL could not join them") == 1

    @pytest.mark.parametrize("lost", [0, 1], ids=["sender", "receiver"])
    def test_a_loss_in_the_middle_of_a_copy_is_repaired(self, tmp_path, lost):
        with started(tmp_path) as hosts:
            value, (here, _, there, _) = large(8), jax.devices()
            array = jax.device_put(value, here)
            earlier = jax.device_put(array, there).block_until_ready()
            before = array_count(hosts)
            with hosts.held():
                copy = jax.device_put(array, there)
                wait_until(lambda: array_count(hosts) > before, "the copy to reach the workers")
                assert not copy.is_ready()
                strike(hosts.cluster, lost)
            assert np.array_equal(copy, value) and np.array_equal(earlier, value)
            assert wait_until(lambda: replayed(hosts.cluster), "the repair to end")
