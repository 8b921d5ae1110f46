"""`byways run`, `up`, `status`, the roles one by one, and `byways.Cluster`."""

import ctypes
import json
import os
import random
import re
import signal
import socket
import sys

import psutil
import pytest

from byways.base.address import Address
from byways.cli import main
from byways.observe import remote
from support import BYWAYS, client_command, free_port, running, wait_until

SUM = """
x = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(jax.device_count()))
print("sum", int(x[0]), "slices", len({d.slice_index for d in jax.devices()}))
"""


def test_run_passes_on_arguments_input_output_and_status_and_cleans_up(processes):
    script = """
        import subprocess
        print(sys.argv[1:], input(), jax.device_count(), subprocess.Popen(["sleep", "999"]).pid)
        jax.make_mesh((jax.device_count(),), ("x",))
        print("asking", subprocess.run([sys.executable, "-m", "byways", "status"]).returncode)
        input(); sys.exit(7)
    """
    run = processes.byways(
        "run", "--topology=v6e:2x4", "--", *client_command(script), "--hosts", "a $b"
    )
    run.stdin.write(b"hello")
    run.proceed()
    run.wait_for("asking 0")
    tree = psutil.Process(run.pid).children(recursive=True)
    run.proceed()
    output = run.finish(7)
    assert "['--hosts', 'a $b'] hello 8" in output
    assert "CPU devices stand in for v6e:2x4" in output
    assert "1/1 slices ready, 1 client" in output
    assert "Gloo" not in output
    assert len(tree) >= 8
    wait_until(lambda: not running(tree), "every process to end", 5)


@pytest.mark.parametrize("whole_group", [False, True])
def test_run_passes_on_each_signal_once(processes, whole_group):
    script = """
import signal
signals = {signal.SIGINT, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("listening", flush=True)
while True:
    print("got", signal.sigwait(signals).name, flush=True)
"""
    run = processes.byways("run", "--", sys.executable, "-c", script, start_new_session=True)
    run.wait_for("listening")
    (os.killpg if whole_group else os.kill)(run.pid, signal.SIGINT)
    run.wait_for("got SIGINT")
    run.send_signal(signal.SIGUSR2)
    run.wait_for("got SIGUSR2")
    run.terminate()
    assert run.finish(128 + signal.SIGTERM).count("got SIGINT") == 1


def test_run_passes_on_a_signal_that_another_of_its_threads_catches(processes):
    run = processes.byways("run", "--", "sh", "-c", "echo started; exec sleep 600")
    run.wait_for("started")
    launcher = psutil.Process(run.pid)
    other = wait_until(lambda: [t.id for t in launcher.threads() if t.id != run.pid], "a thread")
    ctypes.CDLL(None).tgkill(run.pid, other[0], signal.SIGTERM)
    run.finish(128 + signal.SIGTERM, timeout=60)


def test_run_names_a_command_that_does_not_exist(processes):
    assert "cannot run no-such-program" in processes.byways("run", "no-such-program").finish(127)


@pytest.mark.slow
def test_up_serves_client_after_client(processes):
    up = processes.byways("up", "--slices=2", "--port=0")
    up.wait_for("export IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS=true")
    variables = dict(re.findall(r"^export (\w+)=(\S+)$", up.output, re.MULTILINE))
    for _ in range(2):
        assert "sum 2 slices 2" in processes.client(variables, SUM).finish()
    status = json.loads(processes.byways("status", "--json", env=variables).finish())
    tree = psutil.Process(up.pid).children(recursive=True)
    assert [(s["index"], s["state"]) for s in status["slices"]] == [(0, "ready"), (1, "ready")]
    assert [(w["slice"], w["host"], w["bytes_in_use"]) for w in status["workers"]] == [
        (0, 0, 0),
        (1, 0, 0),
    ]
    assert {status["proxy"]["pid"], *(w["pid"] for w in status["workers"])} < {p.pid for p in tree}
    up.send_signal(signal.SIGINT)
    assert "WARNING" not in up.finish()
    assert not running(tree)


@pytest.mark.parametrize("seed", [1, 5])
@pytest.mark.slow
def test_roles_start_in_any_order(processes, seed):
    manager, port = free_port(), free_port()
    join = f"--resource-manager=127.0.0.1:{manager}"
    commands = {
        "manager": ["resource-manager", "--listen=127.0.0.1", f"--port={manager}", "--slices=2"],
        "proxy": ["proxy", join, f"--port={port}", "--virtual-slices=cpu:1x2,cpu:1x1"],
        "small": ["worker", join, "--port=0", "--slice=0"],
        "large": ["worker", join, "--port=0", "--slice=1", "--devices=2"],
    }
    roles = {}
    for name in random.Random(seed).sample(sorted(commands), 4):
        roles[name] = processes.byways(*commands[name])
        proxy_line = "IFRT proxy server started with status OK"
        roles[name].wait_for(
            proxy_line if name == "proxy" else "Pathways Server serving on 127.0.0.1:"
        )
    roles["manager"].wait_for("*** 2/2 Pathways Slices Now Ready ***")
    target = {"JAX_PLATFORMS": "proxy", "JAX_BACKEND_TARGET": f"grpc://127.0.0.1:{port}"}
    assert "sum 3 slices 2" in processes.client(target, SUM).finish()
    workers = remote.call(Address("127.0.0.1", port), None, "/status")["workers"]
    assert [w["pid"] for w in workers] == [roles["large"].pid, roles["small"].pid]
    assert roles["proxy"].output.count("unplaced -> placed") == 2


@pytest.mark.slow
def test_clusters_come_and_go_in_one_process(processes):
    script = """
import os, byways
for hosts in (2, 1):
    with byways.Cluster(hosts=hosts, devices=3):
        import jax
        print("got", jax.device_count(), jax.numpy.arange(4).sum(), jax.devices()[0].slice_index)
print("after", jax.devices()[0].client.runtime_type, "JAX_BACKEND_TARGET" in os.environ)
"""
    output = processes.start(sys.executable, "-c", script, env={"JAX_PLATFORMS": "cpu"}).finish()
    assert re.findall("^(?:got|after).*", output, re.M) == [
        "got 6 6 0",
        "got 3 6 0",
        "after pjrt_ifrt False",
    ]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("run", "name a command"),
        ("run --hosts 0 true", "hosts must be a whole number from 1"),
        ("run --topology v9-8 true", "unknown topology 'v9-8'"),
        ("run --topology v5p-8 --hosts 2 true", "not both"),
        ("run --slices 2 --min-slices 3 true", "--min-slices must be a whole number from 1 to 2"),
        ("run --slices 3 --min-slices 1 --elastic-slices 1 true", "raise one of the two"),
        ("run --device-memory lots true", "'lots' is not a size"),
        ("run --worker-timeout nan true", "--worker-timeout must be from"),
        ("up --port 99999", "cannot listen on"),
        ("up --listen 0.0.0.0", "can run code on every worker"),
        ("status --target a/b", "is not an address"),
    ],
)
def test_bad_flags_are_explained(arguments, complaint, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(arguments.split()) == 1
    assert complaint in capsys.readouterr().err


def test_a_port_in_use_and_a_missing_cluster_are_explained(processes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in processes.start(*BYWAYS, "up", f"--port={port}").finish(
            1
        )
    assert "no cluster answers" in processes.byways("status", f"--target=127.0.0.1:{port}").finish(
        1
    )
