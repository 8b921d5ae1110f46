"""Each of the doctor's findings, caused for real."""

import contextlib
import http.server
import json
import os
import re
import shutil
import signal
import socket
import sys
import threading

import jax
import numpy as np
import pytest

import byways
from byways.base.address import Address
from byways.cli import main
from byways.client.environment import client_variables
from byways.ifrt import DISK_THRESHOLD_VARIABLE
from byways.proxy.admin.reach import peers_of
from namespaces import Network, inside, namespace, needs_namespaces
from roles import Proxy, Roles
from support import BYWAYS, ROOT, free_port, freeze, wait_until, worker_pid

PLAIN = "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"
TOKEN = "a-token-of-some-length"
TROUBLESHOOTING = (ROOT / "docs" / "troubleshooting.md").read_text()


class Findings(list):
    """Those that are not `ok`. Each has a fix, and its place in the docs."""

    def __init__(self, output, status):
        found = json.loads(output)["findings"]
        super().__init__(finding for finding in found if finding["level"] != "ok")
        self.passed = {finding["name"] for finding in found if finding["level"] == "ok"}
        assert all(each["fix"] and f"`{each['name']}`" in TROUBLESHOOTING for each in self)
        assert status == any(each["level"] == "problem" for each in self)

    def only(self, name, *words, level="problem"):
        assert [(each["name"], each["level"]) for each in self] == [(name, level)], self
        assert all(word in f"{self[0]['text']} {self[0]['fix']}" for word in words), self


@pytest.fixture
def doctor(capsys, monkeypatch):
    def run(address, *flags, **variables):
        with monkeypatch.context() as patch:
            for name, value in (client_variables(address) | variables).items():
                patch.delenv(name, False) if value is None else patch.setenv(name, value)
            status = main(["doctor", "--json", *map(str, flags)])
        return Findings(capsys.readouterr().out, status)

    return run


def local(port):
    return Address("127.0.0.1", port)


@pytest.fixture
def nowhere(doctor):
    """For findings about the client: leaves out that there is no cluster."""

    def run(*flags, **variables):
        address = local(free_port())
        findings = doctor(address, address, *flags, **variables)
        assert findings.pop()["name"] == "nothing-listening"
        return findings

    return run


def test_a_sound_cluster_passes_a_real_trial(shared_cluster, doctor):
    findings = doctor(shared_cluster.address)
    assert not findings
    assert findings.passed == {"variables", "proxy", "versions", "slices", "workers", "trial"}


def test_nothing_listening(doctor):
    doctor(local(free_port())).only("nothing-listening", "byways up")


@needs_namespaces
def test_a_name_or_a_network_that_leads_nowhere(processes):
    with namespace("alone") as alone:
        for host, name in (("proxy.invalid", "unknown-host"), ("10.77.0.9", "no-answer")):
            env = client_variables(Address(host, 29000))
            process = processes.start(*inside(alone), *BYWAYS, "doctor", "--json", env=env)
            Findings(process.finish(1), 1).only(name, host)


@pytest.mark.slow
def test_a_tunnel_whose_far_end_is_gone(doctor):
    with socket.create_server(("127.0.0.1", 0)) as tunnel:
        (thread := threading.Thread(target=lambda: tunnel.accept()[0].close())).start()
        doctor(Address.of(tunnel)).only("dead-tunnel", "port-forward")
        thread.join()
        doctor(Address.of(tunnel)).only("dead-tunnel", "timed out")  # Now nothing accepts.


def test_the_wrong_port(doctor, processes):
    roles = Roles(processes)
    roles.manager()
    doctor(roles.address).only("not-a-proxy", "resource manager", "29000")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        (thread := threading.Thread(target=server.handle_request)).start()
        doctor(Address.of(server.socket)).only("not-a-proxy", "not Byways")
        thread.join()


def test_variables_that_are_missing_or_wrong(nowhere):
    nowhere(JAX_PLATFORMS=None).only("variables", "export JAX_PLATFORMS=proxy")
    nowhere(JAX_PLATFORMS="cpu").only("variables", "'cpu'")
    nowhere(JAX_BACKEND_TARGET=None).only("variables", "export JAX_BACKEND_TARGET=grpc://127")
    nowhere(JAX_BACKEND_TARGET="127.0.0.1:1").only("variables", "not grpc://")
    nowhere(JAX_BACKEND_TARGET="grpc://127.0.0.1:1").only("variables", "another", level="warning")
    nowhere(**{DISK_THRESHOLD_VARIABLE: "16777216"}).only("variables", "folder", "unset IFRT_")


def test_alts_left_on(nowhere):
    nowhere(**{PLAIN: None}).only("alts", f"export {PLAIN}=true")
    nowhere(**{PLAIN: "1"}).only("alts", "'1'")
    nowhere(**{PLAIN: None}, BYWAYS_PLUGIN="1").only("alts", "plugin", level="warning")


def test_orbaxs_deadlock_under_persistence_without_the_plugin(nowhere):
    pytest.importorskip("orbax")
    setting = "create_directories_asynchronously = False"
    nowhere(ENABLE_PATHWAYS_PERSISTENCE="1").only("orbax", setting, level="warning")
    assert setting in TROUBLESHOOTING
    assert not nowhere(ENABLE_PATHWAYS_PERSISTENCE="1", BYWAYS_PLUGIN="1")


LATE = [
    "import jax.numpy as jnp, os\nos.environ['JAX_PLATFORMS'] = 'proxy'",
    "from flax import nnx\ndef main():\n    os.environ.update(JAX_PLATFORMS='proxy')",
    "\ufeffimport jax\r\nenviron.setdefault('JAX_PLATFORMS', 'proxy')\r\n",
]
IN_TIME = [
    "import os\nos.environ['JAX_PLATFORMS'] = 'proxy'\nimport jax\nos.environ['JAX_PLATFORMS']",
    "def main():\n    import jax\nos.environ['JAX_PLATFORMS'] = 'proxy'",
    "",
]


def test_variables_that_a_script_sets_after_importing_jax(nowhere, tmp_path, capsys):
    script, notebook = tmp_path / "train.py", tmp_path / "train.ipynb"
    for text in LATE:
        script.write_text(text)
        nowhere("--script", script).only("import-order", "JAX_PLATFORMS", "line 1 has")
    for text in IN_TIME:
        script.write_text(text)
        assert not nowhere("--script", script)
    sources = (
        ["x = !pip list\n", "import jax"],
        "%%bash\nls |",
        "%env JAX_BACKEND_TARGET=grpc://a:1",
    )
    cells = [{"cell_type": "code", "source": source} for source in sources]
    notebook.write_text(json.dumps({"cells": cells}))
    nowhere("--script", notebook).only("import-order", "cell 3, line 1", "cell 1, line 2")
    notebook.write_text(json.dumps({"cells": [{"cell_type": "code", "source": "len?"}]}))
    nowhere("--script", notebook).only("import-order", "cell 1, is not", level="warning")
    for path, text in ((script, "def ("), (script, "(" * 9999), (notebook, "[]"), (notebook, "")):
        path.write_text(text)
        assert main(["doctor", f"--script={path}"]) == 1
        assert f"cannot read {path}" in capsys.readouterr().err


def test_variables_that_this_process_set_after_importing_jax(processes):
    script = f"""
import os, jax, byways
os.environ.update({client_variables(local(free_port()))})
print(jax.devices()[0], byways.doctor())
"""
    output = processes.start(sys.executable, "-c", script).finish()
    assert re.search("problem +import-order: JAX_PLATFORMS is 'proxy', but jax was", output)
    assert output.lower().endswith(("cpu:0 false\n", "cpu_0 false\n"))


def python_with(folder, **releases):
    """An interpreter that takes these releases for the installed ones."""
    for name, release in releases.items():
        (info := folder / f"{name}-{release}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
    (python := folder / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={folder}:$PYTHONPATH exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    return python


def test_jax_versions_that_differ(shared_cluster, doctor, nowhere, tmp_path):
    python = python_with(tmp_path / "other", jaxlib="0.11.1")
    doctor(shared_cluster.address, "--python", python).only(
        "versions", "0.11.1", f"jax=={jax.__version__}", level="warning"
    )
    nowhere("--python", python_with(tmp_path / "old", jaxlib="0.9.2")).only("versions", "0.9.2")


@pytest.mark.slow
def test_a_worker_with_another_jax_and_a_proxy_with_another_protocol(doctor, processes, tmp_path):
    roles, port = Roles(processes), free_port()
    roles.manager()
    python_with(tmp_path, jaxlib="0.11.1")
    roles.worker(0, env={"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"})
    script = (
        "from byways.ifrt import versions; versions.PROTOCOLS = range(90, 92); "
        "from byways.cli import main; main()"
    )
    flags = ["proxy", f"--resource-manager={roles.address}", f"--port={port}"]
    proxy = Proxy(processes.start(sys.executable, "-c", script, *flags), port)
    proxy.wait_for_states("ready")
    worker, protocol = doctor(proxy.address)
    assert "slice 0 host 0" in worker["text"] and "0.11.1" in worker["text"]
    assert protocol["name"] == "protocol"
    assert "[90, 91]" in protocol["text"] and "client supports [16, " in protocol["text"]


@pytest.mark.slow
def test_a_token_a_scratch_location_and_a_silent_worker(
    start_cluster, doctor, tmp_path, monkeypatch
):
    scratch = tmp_path / "scratch"
    cluster = start_cluster(token=TOKEN, scratch=scratch, activate=False)
    doctor(cluster.address).only("token", "BYWAYS_TOKEN is not set")
    doctor(cluster.address, BYWAYS_TOKEN=TOKEN[::-1]).only("token", "refuses")
    monkeypatch.setenv("BYWAYS_TOKEN", TOKEN)
    assert {"scratch", "trial"} <= doctor(cluster.address).passed

    shutil.rmtree(scratch)
    scratch.touch()
    doctor(cluster.address).only("scratch", str(scratch), "Not a directory")
    scratch.unlink()

    freeze(pid := worker_pid(cluster, 0))
    doctor(cluster.address).only("silent-worker", "slice 0 host 0")
    os.kill(pid, signal.SIGCONT)


@pytest.mark.slow
def test_a_cluster_with_no_room(start_cluster, doctor):
    cluster = start_cluster(max_clients=1, device_memory="1MiB")
    held = jax.device_put(np.zeros(1 << 20, np.uint8)).block_until_ready()
    clients, memory = doctor(cluster.address)
    assert (clients["name"], memory["name"]) == ("cluster-full", "memory-full")
    assert "--max-clients 1" in clients["text"] and held.size


@pytest.mark.slow
@pytest.mark.heavy
def test_slices_that_are_not_ready(doctor, processes):
    def expect(proxy, *finding):
        wait_until(lambda: finding[1] in str(proxy.status()["slices"]), finding[1])
        doctor(proxy.address).only(*finding)

    roles = Roles(processes)
    manager, proxy = roles.manager(), roles.proxy("--hosts=2")
    expect(proxy, "slices-not-ready", "workers to join", "start its workers")
    roles.worker(0, "--hosts=2", "--host=0")
    expect(proxy, "slices-not-ready", "host 1 of physical slice 0")
    expect(roles.proxy(), "slices-not-ready", "slices of 2 hosts x 1 device", "the same --hosts")
    worker = roles.worker(0, "--hosts=2", "--host=1")
    proxy.wait_for_states("ready")
    expect(second := roles.proxy("--hosts=2"), "cluster-full", "other proxies hold 1 slice")
    second.process.kill()
    worker.kill()
    expect(proxy, "slices-not-ready", "host 1 of physical slice 0", "was lost because")
    manager.kill()
    proxy.process.wait_for("lost the resource manager")
    assert [each["name"] for each in doctor(proxy.address)] == ["slices-not-ready", "no-manager"]


@pytest.mark.slow
def test_a_worker_that_the_head_cannot_reach(doctor, processes):
    roles = Roles(processes)
    roles.manager()
    roles.worker(0, "--listen=127.0.0.1", "--advertise=127.0.0.2")
    proxy = roles.proxy()
    wait_until(lambda: proxy.status()["slices"][0]["shortage"] == "unreachable", "it to try")
    doctor(proxy.address).only("slices-not-ready", "the proxy to reach", "127.0.0.2", "--advertise")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_another_user(shared_cluster, processes):
    script = f"""
import os, encodings.idna, urllib.request  # The other user may not be able to read them.
from byways.diagnosis import check_way
from byways.base.address import Address
os.setuid(65534)
print(check_way({shared_cluster.address!r}, None)[0])
"""
    assert (
        "access: this proxy serves only" in processes.start(sys.executable, "-c", script).finish()
    )


@needs_namespaces
@pytest.mark.slow
def test_workers_that_reach_only_the_head(processes):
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
        process = processes.start(*inside(network.head), *BYWAYS, "doctor", "--json", env=proxy.env)
        output = process.finish(1)
    Findings(output, 1).only("workers-apart", "cannot reach slice 1 host 0", "at 10.77.0.1:")


def test_connect_fails_at_once_without_a_cluster():
    with pytest.raises(byways.BywaysError, match="no cluster answers"):
        byways.connect(f"127.0.0.1:{free_port()}")


def test_in_a_large_cluster_every_worker_tries_some_and_is_tried():
    for count in (1, 2, 33, 34, 500):
        plans = [peers_of(position, count) for position in range(count)]
        assert all(len(set(plan) - {n}) == min(count - 1, 32) for n, plan in enumerate(plans))
        assert len({peer for plan in plans for peer in plan}) == (count if count > 1 else 0)
