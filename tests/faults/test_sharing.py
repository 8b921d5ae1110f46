"""Several clients on the same devices."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from byways.proxy.core.dispatch import throttle
from support import assert_ordinary, bytes_in_use, error_of, freeze, sharded, total, wait_until

SUMS = """
    offset = int(os.environ["OFFSET"])
    orders = [jax.devices(), jax.devices()[::-1], jax.devices()[offset::2]]
    step = [jax.pmap(lambda x: jax.lax.pmax(x, "i") + 1, "i", devices=order) for order in orders]
    xs = [f(np.full(len(order), offset)) for f, order in zip(step, orders)]
    print("ready"); input()
    for _ in range(199):
        xs = [f(x) for f, x in zip(step, xs)]
    print("got", {int(v) for x in xs for v in np.asarray(x)})
"""
HOLD = """
    x = jax.device_put(np.zeros(1000, np.uint8), jax.devices()[0]).block_until_ready()
    print("holding"); input()
    print("still", int(x.sum()))
"""


def test_clients_run_collectives_on_the_same_devices_at_once(shared_cluster, processes):
    clients = [processes.client(shared_cluster.env | {"OFFSET": str(n)}, SUMS) for n in range(2)]
    for client in clients:
        client.wait_for("ready")
    for client in clients:
        client.proceed()
    for offset, client in enumerate(clients):
        assert f"got {{{offset + 200}}}" in client.finish()


@pytest.mark.cpu_workers("a GPU runs the programs of all clients in one order")
@pytest.mark.slow
def test_a_client_that_floods_is_held_back_starves_nobody_and_is_cleaned_up(cluster, processes):
    script = """
        loop = lambda x: jax.lax.while_loop(lambda x: jax.lax.psum(x, "i") > 0, lambda x: x * 2, x)
        f = jax.pmap(loop, "i")
        x = f(np.ones(8))
        while True:
            x = f(x)
    """
    assert total(jax.devices())
    others = {client["address"] for client in cluster.status()["clients"]}
    flood = processes.client(cluster.env, script)

    def requests():
        return sum(c["requests"] for c in cluster.status()["clients"] if c["address"] not in others)

    wait_until(lambda: requests() > throttle.LIMIT, "the flood")
    assert total(jax.devices())
    assert total(jax.devices()[:1])
    assert requests() < 4 * throttle.LIMIT
    flood.kill()
    gc.collect()
    wait_until(lambda: bytes_in_use(cluster) == [0] * 4, "its arrays to be freed")
    worker = psutil.Process(cluster.pids["worker-1-1"])
    wait_until(lambda: worker.cpu_percent(0.3) < 5, "its endless program to be stopped")


@pytest.mark.slow
def test_a_client_that_vanishes_without_closing_its_socket_frees_all(start_cluster, processes):
    cluster = start_cluster(client_timeout=2, activate=False)
    idle, vanishing = (processes.client(cluster.env, HOLD) for _ in range(2))
    for client in (idle, vanishing):
        client.wait_for("holding")
    assert bytes_in_use(cluster) == [2000]
    freeze(vanishing.pid)
    wait_until(lambda: bytes_in_use(cluster) == [1000], "its array to be freed")
    idle.proceed()
    assert "still 0" in idle.finish()


@pytest.mark.slow
def test_max_clients_makes_the_second_wait_and_says_why(start_cluster, processes):
    cluster = start_cluster(max_clients=1, activate=False)
    first = processes.client(cluster.env, HOLD)
    first.wait_for("holding")
    second = processes.client(cluster.env | {"TF_CPP_MIN_LOG_LEVEL": "1"}, HOLD)
    second.wait_for("waiting for another client to leave: the proxy has --max-clients 1")
    wait_until(
        lambda: [c["state"] for c in cluster.status()["clients"]] == ["connected", "waiting"],
        "a queue",
    )
    assert "holding" not in second.output
    first.kill()
    second.wait_for("holding")


@pytest.mark.cpu_workers("cuBLAS's workspace alone is more than this limit")
def test_device_memory_fails_the_call_that_is_too_much(start_cluster):
    cluster = start_cluster(1, 2, device_memory="4MiB")
    attend = jax.jit(lambda q: jax.nn.softmax(q @ q.T) @ q)  # XLA would fuse it, and report 0.
    assert "RESOURCE_EXHAUSTED" in error_of(attend(np.ones((12_000, 8), np.float32)))
    np.testing.assert_allclose(attend(np.ones((100, 8), np.float32)), 1, rtol=1e-5)
    first, second = jax.devices()
    mebibytes = lambda count: np.ones(count << 20, np.uint8)  # noqa: E731
    held = jax.device_put(mebibytes(3), first)
    other = jax.device_put(mebibytes(2), second)
    for too_much in (
        jax.device_put(mebibytes(2), first),
        held + jnp.uint8(1),
        jax.device_put(other, first),
    ):
        message = error_of(too_much)
        assert "RESOURCE_EXHAUSTED" in message
        assert "device 0 (slice 0 host 0)" in message
        assert_ordinary(message)
    parked = jax.device_put(mebibytes(8), sharded([first]).with_memory_kind("pinned_host"))
    parked.block_until_ready()
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    held = bump(bump(held))
    assert np.asarray(held)[0] == 3
    del held
    assert jax.device_put(mebibytes(4), first).block_until_ready().nbytes == 4 << 20
    assert {slice_["state"] for slice_ in cluster.status()["slices"]} == {"ready"}
