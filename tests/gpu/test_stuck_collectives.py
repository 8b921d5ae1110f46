"""Collectives that wait for a host which has frozen or cannot be reached."""

import contextlib
import signal
from pathlib import Path

import pytest

from namespaces import Network, inside, needs_namespaces
from roles import Roles
from support import ROOT, client_command, freeze, wait_until, wait_until_busy

pytestmark = [pytest.mark.slow, pytest.mark.pretend_gpus]

CLIENT = """
from support import endless, error_of, total
loop = endless(jax.devices())
loop(np.zeros(2)).block_until_ready()
stuck = loop(np.ones(2))
print("running", flush=True)
print("it failed:", error_of(stuck), flush=True)
input()
assert total(jax.devices()[:SLICES_LEFT])
"""


@pytest.fixture
def start(processes, monkeypatch, tmp_path):
    """Two slices in an endless collective."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))

    def start(ip="127.0.0.1", head=(), hosts=((), ()), timeout=3, slices_left=2):
        roles, workers = Roles(processes, ip, head), []
        roles.manager(f"--worker-timeout={timeout}")
        for n, host in enumerate(hosts):
            gpu = {"CUDA_VISIBLE_DEVICES": str(n), "PRETEND_GPU_HOLD": str(tmp_path / f"hold-{n}")}
            workers.append(roles.worker(n, "--platform=cuda", prefix=host, env=gpu))
        proxy = roles.proxy("--platform=cuda", "--slices=2", "--elastic-slices=2")
        client = processes.start(
            *head, *client_command(CLIENT.replace("SLICES_LEFT", str(slices_left))), env=proxy.env
        )
        client.wait_for("running")
        wait_until_busy(workers[1].pid)
        return workers, proxy.process, client

    return start


def test_a_gpu_that_ignores_an_abort_costs_its_worker_a_new_process(start, tmp_path):
    (survivor, peer), proxy, client = start()
    (hold := tmp_path / "hold-0").touch()
    freeze(peer.pid)
    client.wait_for("it failed: DATA_LOSS")
    assert "slice 1 " in client.output
    proxy.wait_for("still held its devices 9 s after it was aborted")
    survivor.wait_for("starting afresh")
    hold.unlink()
    peer.send_signal(signal.SIGCONT)
    wait_until(lambda: proxy.output.count("unplaced -> placed") == 4, "both slices to return")
    client.proceed()
    client.finish()


@pytest.mark.old_jaxlib
def test_a_launch_that_outlasts_its_abort_costs_its_worker_nothing(start, tmp_path):
    (survivor, peer), proxy, client = start(timeout=60, slices_left=1)
    folder = Path(f"/proc/{survivor.pid}")

    def of_each_thread(name):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread has just ended.
            return [path.read_text().strip() for path in folder.glob(f"task/*/{name}")]
        return of_each_thread(name)

    def has_communicators():
        return "pretend-nccl" in (folder / "maps").read_text() or "abort" in of_each_thread("comm")

    assert has_communicators()
    freeze(peer.pid)
    wait_until(lambda: "running" not in of_each_thread("syscall"), "the collective to block")
    (hold := tmp_path / "hold-0").touch()  # As a long kernel after the collective would.
    peer.kill()
    wait_until(lambda: not has_communicators(), "the abort to end")
    hold.unlink()
    client.wait_for("it failed: DATA_LOSS")
    client.proceed()
    client.finish()
    assert survivor.poll() is None and "Transition slice 0: placed" not in proxy.output


@needs_namespaces
def test_a_silent_network_between_workers_ends_in_an_error_that_names_them(start, processes):
    with contextlib.ExitStack() as stack:
        network = Network(stack, hosts=2)
        stack.callback(processes.kill_all)
        _, proxy, client = start(network.head_ip, inside(network.head), map(inside, network.hosts))
        network.separate_hosts()
        client.wait_for("could not be reached for 3 s of a collective")
        assert (
            "it failed: UNAVAILABLE" in client.output and "the worker at 10.77.0." in client.output
        )
        assert "placed -> unplaced" not in proxy.output
