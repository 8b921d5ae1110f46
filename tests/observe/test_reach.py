import contextlib
import json
import subprocess
import sys

from byways.observe import remote
from byways.proxy.reach import peers_of
from namespaces import Network, inside, needs_namespaces
from roles import Roles
from support import wait_until


def test_every_worker_tries_every_other(shared_cluster):
    reply = remote.call(shared_cluster.address, None, "/reach")
    assert reply == {"tried": 12, "failed": [], "silent": []}


@needs_namespaces
def test_workers_that_reach_only_the_head_are_named(processes):
    with contextlib.ExitStack() as stack:
        network = Network(stack, hosts=2)
        stack.callback(processes.kill_all)
        roles = Roles(processes, network.head_ip, inside(network.head))
        roles.manager()
        for n, host in enumerate(network.hosts):
            roles.worker(n, prefix=inside(host))
        proxy = roles.proxy("--slices=2")
        wait_until(lambda: proxy.process.output.count("unplaced -> placed") == 2, "both slices")
        network.separate_hosts()
        script = (
            "import json; from byways.observe.remote import call; "
            f"print(json.dumps(call({tuple(proxy.address)}, None, '/reach')))"
        )
        command = [*inside(network.head), sys.executable, "-c", script]
        reply = json.loads(subprocess.check_output(command))
    assert (reply["tried"], reply["silent"]) == (2, [])
    assert [(f["from"]["slice"], f["to"]["slice"]) for f in reply["failed"]] == [(0, 1), (1, 0)]


def test_in_a_large_cluster_every_worker_tries_some_and_is_tried():
    for count in (1, 2, 33, 34, 500):
        plans = [peers_of(position, count) for position in range(count)]
        assert all(len(set(plan) - {n}) == min(count - 1, 32) for n, plan in enumerate(plans))
        assert len({peer for plan in plans for peer in plan}) == (count if count > 1 else 0)
