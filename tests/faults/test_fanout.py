"""Real workers in fan-out groups: every promise still holds behind a forwarder."""

import contextlib
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import resets
from byways.base.address import Address
from namespaces import Network, inside, needs_namespaces
from roles import Roles
from support import (
    assert_lost,
    assert_ordinary,
    bytes_in_use,
    client_command,
    error_of,
    fail_if,
    per_device,
    send_fault,
    sharded,
    total,
    wait_until,
    wait_until_ready,
    worker_pid,
)

MIB = 1 << 20


@pytest.fixture(autouse=True)
def fanout_groups_of_three(monkeypatch):
    monkeypatch.setenv("BYWAYS_TEAM_SIZE", "3")


def ports_of(cluster):
    return {Address.parse(worker["address"], 0).port for worker in cluster.status()["workers"]}


def with_large_binary(size=MIB):
    table = np.random.default_rng(0).integers(100, size=size, dtype=np.int32)
    return jax.jit(lambda x: x + jnp.asarray(table)[x % size]), lambda x: x + table[x % size]


@pytest.mark.slow
@pytest.mark.skipif(not resets.possible(), reason="needs pidfd_getfd")
def test_values_and_errors_are_right_through_resets_and_a_death_is_named(start_cluster):
    cluster = start_cluster(1, 3, worker_timeout=600, elastic_slices=1)
    devices, value = jax.devices(), np.arange(6, dtype=np.int32)
    x = jax.device_put(value, sharded(devices, "x")).block_until_ready()
    forwarder, ports = worker_pid(cluster, 0), ports_of(cluster)
    wait_until(lambda: len(resets.connections(forwarder, ports)) == 6, "two links to each member")
    large, expected = with_large_binary()
    step = jax.jit(lambda x: (x * 3 + x.sum()) % 1000, donate_argnums=0)
    struck = 0
    for turn in range(12):  # An instruction that came twice, late or never would show.
        for _ in range(20):
            x, value = step(x), (value * 3 + value.sum()) % 1000
        x, value = large(x), expected(value)
        struck += resets.reset_all(forwarder if turn % 2 else cluster.pids["proxy"], ports)
        one = jax.device_put(x.addressable_data(turn % 3), devices[turn % 2]) + 1
        np.testing.assert_array_equal(one, value.reshape(3, 2)[turn % 3] + 1)
    np.testing.assert_array_equal(x, value)
    assert struck >= 12
    assert total(devices[1:])
    last_fails = per_device(lambda x: fail_if(jax.lax.axis_index("x") == 2, x), devices)
    assert_ordinary(message := error_of(last_fails(np.ones(3, np.float32))))
    assert "host 2" in message
    del one
    os.kill(victim := worker_pid(cluster, 0, 1), signal.SIGKILL)
    assert f"pid {victim}" in assert_lost(step(x), 0)
    wait_until_ready(cluster)
    assert total(devices)
    wait_until(lambda: not any(bytes_in_use(cluster)), "every array to be freed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "signum"),
    [
        (0, signal.SIGSTOP),
        pytest.param(2, signal.SIGSTOP, marks=pytest.mark.heavy),
        (0, signal.SIGKILL),
    ],
    ids=["frozen lead", "frozen member", "killed lead"],
)
def test_the_proxy_alone_names_the_host_that_is_gone(processes, host, signum):
    roles = Roles(processes)
    manager = roles.manager(
        "--worker-timeout=3" if signum == signal.SIGSTOP else "--worker-timeout=600"
    )
    workers = [roles.worker(0, "--hosts=3", f"--host={n}") for n in range(3)]
    proxy = roles.proxy("--hosts=3")
    script = """
        sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        table = np.random.default_rng(0).integers(100, size=4 << 20, dtype=np.int32)
        x = jax.device_put(np.arange(3), sharding).block_until_ready()
        large = jax.jit(lambda x: jax.numpy.asarray(table)[x]).lower(x).compile()
        input("placed")
        large(x).block_until_ready()  # More than the sockets to a frozen host can take.
    """
    client = processes.client(proxy.env, script)
    client.wait_for("placed")
    manager.kill()
    send_fault(workers[host].pid, signum)
    if signum == signal.SIGSTOP:
        usage = [worker["bytes_in_use"] for worker in proxy.status()["workers"]]
        assert [n for n, each in enumerate(usage) if each is None] == [host]
    client.proceed()
    output = client.finish(status=1)
    assert "DATA_LOSS" in output and f"pid {workers[host].pid})" in output


@needs_namespaces
@pytest.mark.slow
def test_a_member_that_its_forwarder_cannot_reach_is_not_lost(processes):
    script = """
        sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        x = jax.device_put(np.arange(2), sharding).block_until_ready()
        input("placed")
        table = np.random.default_rng(0).integers(100, size=4 << 20, dtype=np.int32)
        add = jax.jit(lambda x: x + jax.numpy.asarray(table)[x])
        expected = np.arange(2)
        for _ in range(300):
            x, expected = add(x), expected + table[expected]
        print("right", np.array_equal(x, expected))
    """
    with contextlib.ExitStack() as stack:
        network = Network(stack, hosts=2)
        stack.callback(processes.kill_all)
        roles = Roles(processes, network.head_ip, head := inside(network.head))
        roles.manager("--worker-timeout=6")
        forwarder, _ = (
            roles.worker(0, "--hosts=2", f"--host={n}", prefix=inside(host))
            for n, host in enumerate(network.hosts)
        )
        proxy = roles.proxy("--hosts=2")
        client = processes.start(*head, *client_command(script), env=proxy.env)
        client.wait_for("placed")
        network.separate_hosts()
        client.proceed()
        assert "right True" in client.finish()
        assert "its instructions go by the proxy" in forwarder.output
        assert "placed -> unplaced" not in proxy.process.output


def test_a_size_that_makes_no_sense_is_refused(processes):
    proxy = processes.byways("proxy", "--port=0", env={"BYWAYS_TEAM_SIZE": "many"})
    assert "BYWAYS_TEAM_SIZE is 'many'" in proxy.finish(status=1)
