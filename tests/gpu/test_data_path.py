"""Where a GPU's bytes go, as pretend GPUs count them beneath XLA: 2 hosts with 2 GPUs each."""

import datetime
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from numpy.testing import assert_array_equal

import byways
from gpu_counters import MIB, Hosts, about, large
from support import (
    bytes_in_use,
    error_of,
    per_device,
    sharded,
    slow,
    wait_until,
)

reshard = pytest.importorskip("pathwaysutils.reshard").reshard
from pathwaysutils.experimental.split_by_mesh_axis import split_by_mesh_axis  # noqa: E402
from pathwaysutils.persistence import helper  # noqa: E402

pytestmark = pytest.mark.pretend_gpus

X = np.arange(256 * 512, dtype=np.int32).reshape(256, 512)
add_one = jax.jit(lambda x: x + 1)
step = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.fixture(scope="module")
def shared_hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counters")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BYWAYS_PLUGIN", "1")
        patch.setenv("BYWAYS_DIRECT_COPIES", "0")
        patch.setenv("PRETEND_GPUS", "4")
        patch.setenv("PRETEND_GPU_MIB", "512")  # XLA takes three quarters of it.
        patch.setenv("PRETEND_GPU_COUNTERS", str(folder))
        patch.setenv("PRETEND_GPU_HOLD", str(folder / "hold"))
        # A link waits for a slow device for a part of this timeout. Then chunks gather in the host.
        with byways.Cluster(
            1, 2, 2, platform="cuda", worker_timeout=120, log_dir=folder
        ) as cluster:
            jax.block_until_ready([jax.device_put(X, device) for device in jax.devices()])
            yield Hosts(cluster, folder)


@pytest.fixture
def hosts(shared_hosts):
    shared_hosts.reset()
    yield shared_hosts
    for array in jax.live_arrays():
        array.delete()
    gc.collect()  # So that this test's programs are not unloaded in the middle of the next.
    wait_until(lambda: not any(bytes_in_use(shared_hosts.cluster)), "the workers to hold nothing")


def test_nothing_within_a_host_goes_through_its_memory(hosts):
    first, second = pair = jax.devices()[:2]
    rows = add_one(jax.device_put(X, sharded(pair, "x"))).block_until_ready()
    hosts.reset()
    parts = [shard.data for shard in rows.addressable_shards]
    whole = jax.make_array_from_single_device_arrays(X.shape, rows.sharding, parts)
    alone = add_one(parts[1])
    halves = split_by_mesh_axis(rows, "x", [1])
    jax.block_until_ready([whole, alone, halves])
    assert hosts["within_devices"] == about(0, 0)
    moved = jax.device_put(alone, first).block_until_ready()
    assert hosts["within_devices"] == about(X.nbytes // 2, 0)
    places = sharded(pair, None, "x"), sharded(pair[::-1], "x"), sharded(pair), sharded([second])
    others = [add_one(reshard(whole, place)) for place in places]
    jax.block_until_ready(others)
    assert hosts["to_host"] == [0, 0] and hosts["to_device"] == about(0, 0)
    assert_array_equal([moved, *halves], [X[128:] + 2, X[:128] + 1, X[128:] + 1])
    assert_array_equal(others, [X + 2] * 4)
    assert hosts["to_host"][0] >= 4 * X.nbytes


@pytest.mark.parametrize("rows", [1, 256, 4096], ids=["a few bytes", "whole", "in chunks"])
def test_an_upload_goes_to_its_device_at_once_and_only_once(hosts, rows):
    value = np.arange(rows * 512, dtype=np.int32).reshape(rows, 512)
    array = jax.device_put(value, jax.devices()[3]).block_until_ready()
    assert hosts["to_device"] == about(0, value.nbytes)
    stepped = step(array)  # Before any fetch, after which jax 0.10 keeps an alias.
    assert_array_equal(stepped, value + 1)
    assert hosts["to_device"] == about(0, value.nbytes) and hosts["within_devices"] == about(0, 0)


def test_uploads_and_fetches_leave_no_copy_in_host_memory(hosts):
    value, before, kept = large(2), hosts.in_host(), []
    for n in range(64):
        kept.append(jax.device_put(value + n, jax.devices()[3]))
        assert np.asarray(kept[-1])[0, 0] == n
    assert hosts["to_host"] == hosts["to_device"] == [0, 64 * value.nbytes]
    assert max(hosts.in_host() - before) < 32 * value.nbytes


def test_a_tree_in_a_pack_reaches_its_devices(hosts):
    values = [X[:2, :8] + n for n in range(40)]
    arrays = jax.block_until_ready(jax.device_put(values, sharded(jax.devices())))
    assert hosts["to_device"] == [2 * 40 * 64] * 2
    assert_array_equal(jax.device_get(list(map(step, arrays))), np.add(values, 1))


def test_large_copies_pass_through_a_few_chunks_of_host_memory(hosts):
    """The bound is far above a few chunks, since compiling and XLA's own staging count too."""
    value, (here, _, there, _) = large(192), jax.devices()
    array, counts = value, []
    for device in (here, there):
        hosts.reset()
        before = hosts.in_host()
        array = jax.device_put(array, device).block_until_ready()
        counts.append([hosts["to_host"], hosts["to_device"]])
        assert hosts["peak_in_host"][0] and max(hosts["peak_in_host"] - before) < 128 * MIB
    upload, move = counts
    assert upload == [[0, 0], about(value.nbytes, 0)]
    assert move == [[value.nbytes, 0], about(0, value.nbytes)]
    assert np.array_equal(array, value)


def test_a_reshard_between_hosts_cuts_and_joins_on_the_devices(hosts):
    value, devices = large(24), jax.devices()
    rows = jax.device_put(value, sharded(devices[::2], "x")).block_until_ready()
    hosts.reset()
    columns = reshard(rows, sharded(devices[1::2], None, "x")).block_until_ready()
    moved = [value.nbytes // 4] * 2
    assert hosts["to_host"] == moved and hosts["to_device"] == about(*moved)
    assert_array_equal(columns, value)


def test_a_donation_spares_aliases_and_readers_and_copies_for_nobody_else(hosts):
    place = sharded(jax.devices()[:2], "x")
    state = step(step(jax.device_put(X, place))).block_until_ready()
    assert hosts["within_devices"] == about(0, 0)
    alias = jax.device_put(state, place, may_alias=False)
    state = step(state).block_until_ready()
    assert hosts["within_devices"] == about(X.nbytes, 0)
    assert_array_equal([step(alias), step(state)], [X + 3, X + 4])
    assert hosts["within_devices"] == about(X.nbytes, 0)


def test_a_layout_is_changed_on_the_device(hosts):
    one = sharded(jax.devices()[:1])
    columns = jax.jit(jnp.negative, out_shardings=Format(Layout((1, 0)), one))(X)
    moved = jax.device_put(columns, jax.devices()[1])
    alias = jax.device_put(moved, may_alias=False)
    parts = reshard(columns, sharded(jax.devices()[:2], "x"))
    results = jax.block_until_ready([step(moved), add_one(alias), add_one(parts)])
    assert hosts["to_host"] == [0, 0] and hosts["to_device"] == about(X.nbytes, 0)
    assert_array_equal(results, [1 - X] * 3)


@pytest.mark.parametrize("count", [1, slow(2), 4], ids="{} devices".format)
def test_the_next_run_is_launched_while_the_last_has_not_ended(hosts, count):
    devices = jax.devices()[:count]
    mean = per_device(lambda x: jax.lax.pmean(x, "x") + 1, devices, donate_argnums=0)
    state = mean(jax.device_put(np.zeros(count), sharded(devices, "x"))).block_until_ready()
    hosts.reset()
    state = mean(state).block_until_ready()
    two_runs = [2 * kernels for kernels in hosts["kernels"]]
    assert two_runs[0] and bool(two_runs[1]) == (count > 2)
    hosts.reset()
    with hosts.held():
        state = mean(state)
        wait_until(lambda: hosts["kernels"][0], "the first launch")
        for _ in range(99):  # Long enough for the proxy to join them.
            state = mean(state)
        wait_until(lambda: hosts["kernels"] == two_runs, "a second launch")
        assert not state.is_ready()
    assert_array_equal(state, [102] * count)
    assert hosts["within_devices"] == hosts["to_device"] == [0, 0]


def test_an_error_reaches_what_is_queued_behind_it_and_nothing_else(hosts):
    def refuse_ones(x):
        if x[0] == 1:
            raise ValueError("not with ones")
        return x

    check, device = jax.jit(lambda x: jax.pure_callback(refuse_ones, x, x)), jax.devices()[0]
    good, bad = (jax.device_put(np.full(4, n, np.float32), device) for n in (0, 1))
    assert_array_equal(step(check(good)), [1] * 4)
    with hosts.held():
        heir, bystander = step(check(bad)), step(good)
    assert "not with ones" in error_of(heir)
    assert_array_equal(bystander, [1] * 4)


def test_a_collective_does_not_overtake_a_copy_that_its_peer_waits_for(hosts):
    here, _, there, _ = jax.devices()
    value = large(8)[:, :1023]
    place = sharded([here, there], "x")
    total = jax.jit(lambda x: x.max(0), out_shardings=sharded([here, there]))
    shape = (2 * len(value), 1023)
    for _ in range(2):  # The second time, no vote holds the collective back.
        own = jax.device_put(value, here).block_until_ready()
        parts = [own, jax.device_put(add_one(own), there)]
        both = jax.make_array_from_single_device_arrays(shape, place, parts)
        assert_array_equal(total(both), value[-1] + 1)


def test_a_worker_answers_while_its_devices_do_nothing(hosts):
    here, beside, there, _ = jax.devices()
    ready = add_one(jax.device_put(X, here)).block_until_ready()
    hosts.reset()
    with hosts.held():
        ready.copy_to_host_async()
        copies = [jax.device_put(ready, beside), jax.device_put(ready, there)]
        copies += [reshard(ready, sharded(jax.devices(), None, "x")), jax.device_put(X + 1, here)]
        wait_until(
            lambda: hosts["to_host"][0] and hosts["within_devices"][0], "the copies to begin"
        )
        wait_until(lambda: bytes_in_use(hosts.cluster)[1] >= X.nbytes, "an answer from each")
        assert not any(copy.is_ready() for copy in copies)
    assert_array_equal([ready, *copies], [X + 1] * 5)


@pytest.mark.slow
def test_a_run_keeps_its_turn_until_it_has_ended_though_its_client_has_left(hosts, processes):
    script = """
    step = jax.jit(lambda x: x * 2)
    x = step(np.ones(2)).block_until_ready()
    input("compiled")
    running = step(x)
    time.sleep(300)
    """
    state, cluster = step(jax.device_put(X, jax.devices()[0])).block_until_ready(), hosts.cluster
    try:
        client = processes.client(cluster.env, script)
        client.wait_for("compiled")
        hosts.reset()
        hosts.hold.touch()
        client.proceed()
        wait_until(lambda: hosts["kernels"] == [1, 0], "its second run")
        processes.kill_all()
        wait_until(lambda: not cluster.status()["work"], "its work to be given up")
        state = step(state)
        work = wait_until(lambda: cluster.status()["work"], "our run to reach the worker")
        assert work[0]["waiting_for"] == "earlier programs on slice 0 host 0"
        assert hosts["kernels"] == [1, 0]
    finally:
        hosts.hold.unlink(missing_ok=True)
    assert_array_equal(state, X + 2)


@pytest.mark.slow
def test_a_full_device_fails_the_upload_and_a_donation_needs_no_room(hosts):
    """A GPU has room for 384 MiB, and so for one such array."""
    device = jax.devices()[0]
    state = step(jax.device_put(value := large(200), device)).block_until_ready()
    message = error_of(jax.device_put(value, device))
    assert "RESOURCE_EXHAUSTED" in message and "device 0 of slice 0 host 0" in message
    assert np.array_equal(step(state), value + 2)


@pytest.mark.slow
def test_a_checkpoint_leaves_and_reaches_the_devices_without_a_second_copy_there(hosts, tmp_path):
    place, minute = sharded(jax.devices(), "x"), datetime.timedelta(minutes=1)
    state = step(jax.device_put(X, place))
    saved = helper.write_arrays(str(tmp_path), ["state"], [state], minute)
    state = step(state).block_until_ready()
    saved.result()
    assert hosts["to_host"] == [X.nbytes // 2] * 2 and hosts["within_devices"] == about(0, 0)
    hosts.reset()
    wanted = ["state"], [X.dtype], [X.shape], [place], place.mesh.devices
    (restored,), _ = helper.read_arrays(str(tmp_path), *wanted, minute)
    restored.block_until_ready()
    assert hosts["to_device"] == [X.nbytes // 2] * 2
    assert_array_equal([restored, state], [X + 1, X + 2])
