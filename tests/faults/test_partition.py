"""Partitions between network namespaces."""

import contextlib
import sys
from pathlib import Path

import psutil
import pytest

from namespaces import Network, inside, needs_namespaces
from roles import Roles
from support import ROOT, client_command, wait_until, wait_until_busy

pytestmark = needs_namespaces


@pytest.fixture
def network(processes):
    with contextlib.ExitStack() as stack:
        yield Network(stack, hosts=2)
        processes.kill_all()


@pytest.mark.parametrize(
    ("kind", "moments"),
    [
        ("cut_off", "during_a_collective during_a_transfer during_a_compile while_a_gang_forms"),
        pytest.param(
            "separate_hosts",
            "during_a_collective during_a_transfer while_a_gang_forms",
            marks=pytest.mark.heavy,
        ),
    ],
)
@pytest.mark.slow
def test_partitions(network, processes, kind, moments):
    head = inside(network.head)
    roles = Roles(processes, network.head_ip, head)
    roles.manager("--worker-timeout=4")
    workers = [roles.worker(n, prefix=inside(host)) for n, host in enumerate(network.hosts)]
    proxy = roles.proxy("--slices=2", "--elastic-slices=1")
    script = [Path(__file__).with_name("partitioned_client.py"), kind, *moments.split()]
    env = proxy.env | {"PYTHONPATH": str(ROOT / "tests")}
    client = processes.start(*head, sys.executable, *script, env=env)
    (compiler,) = wait_until(psutil.Process(proxy.process.pid).children, "the compiler")

    def requests():
        assert client.poll() is None, client.output
        words = ("break", "stop the", "heal", "done")
        return [line for line in client.output.splitlines() if line.startswith(words)]

    served = 0
    while (request := wait_until(lambda n=served: requests()[n:], "the client", 90)[0]) != "done":
        if request == "break when busy":
            wait_until_busy(workers[1].pid)
        if request.startswith("break"):
            network.cut_off(1) if kind == "cut_off" else network.separate_hosts()
            compiler.resume()
        elif request == "heal":
            network.heal()
        else:
            compiler.suspend()
        served += 1
        client.proceed()
    client.proceed()
    client.finish()
    losses = proxy.process.output.count("placed -> unplaced")
    assert losses == (len(moments.split()) if kind == "cut_off" else 0)
    assert [worker.poll() for worker in workers] == [None, None]


@pytest.mark.slow
def test_a_head_that_is_cut_off_loses_nothing_and_one_that_is_gone_is_left(network, processes):
    head = inside(network.head)
    roles = Roles(processes, network.head_ip, head)
    manager = roles.manager("--worker-timeout=2")
    workers = [
        roles.worker(n, "--grace-period=2", prefix=inside(host))
        for n, host in enumerate(network.hosts)
    ]
    proxy = roles.proxy("--slices=2", "--no-repair")
    script = """
        arrays = jax.block_until_ready([jax.device_put(np.arange(2), d) + 1 for d in jax.devices()])
        print("made")
        input()
        print("values", [(array * 2).tolist() for array in arrays])
    """
    client = processes.start(*head, *client_command(script), env=proxy.env)
    client.wait_for("made")
    for host in 0, 1:
        network.cut_off(host)
    client.proceed()
    for worker in workers:  # Each has timed out on the manager, and is dialing it again.
        worker.wait_for("waiting for the resource manager")
    assert "values" not in client.output
    network.heal()
    assert "values [[2, 4], [2, 4]]" in client.finish()
    assert "placed -> unplaced" not in proxy.process.output

    proxy.process.kill()
    manager.kill()
    for worker in workers:
        assert "no resource manager answered" in worker.finish(status=1)
