"""What an operator can do with a workload whose clients wait."""

import json
import os
import signal

import psutil
import pytest

from support import client_command, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def job(processes, tmp_path):
    """Runs `byways` for the workloads of a folder of this test's own."""
    where = f"--state-dir={tmp_path / 'state'}"

    def run(*words):
        return processes.byways("job", *words, where).finish(timeout=60)

    def connect(script):
        command = client_command(script)
        return processes.byways("connect", "nap", where, "--", *command, env={"BYWAYS_PLUGIN": "1"})

    def status():
        text = (tmp_path / "state/local/nap/cluster.env").read_text()
        target = text.split("grpc://")[1].split()[0].strip("'\"")
        return json.loads(processes.byways("status", "--json", f"--target={target}").finish())

    run.connect, run.status = connect, status
    yield run
    run("cancel", "nap")


def test_a_job_is_suspended_while_a_sleeping_client_owes_a_callback(job, tmp_path):
    job("submit", "--name=nap", f"--scratch={tmp_path / 'scratch'}", "--headless", "--wait")
    laptop = job.connect("""
        def slow(x):
            print("called")
            input()
            return x + 1
        print("result", int(jax.jit(lambda x: jax.pure_callback(slow, x, x))(np.int32(1))))
    """)
    laptop.wait_for("called")
    asleep = [psutil.Process(laptop.pid), *psutil.Process(laptop.pid).children(recursive=True)]
    try:
        for process in asleep:
            process.suspend()
        assert "is suspended" in job("suspend", "nap")
        job("resume", "nap")
    finally:
        for process in asleep:
            process.resume()
    laptop.proceed()
    assert "result 2" in laptop.finish()


def test_the_list_names_an_awaited_slice_and_an_added_one_stands_in(job):
    flags = "--slices=2", "--repair", "--max-slice-restarts=0", "--headless", "--wait"
    job("submit", "--name=nap", *flags)
    client = job.connect("""
        x = (jax.device_put(np.arange(3), jax.devices()[1]) + 1).block_until_ready()
        print("made")
        input()
        print("twice", x * 2)
    """)
    client.wait_for("made")
    os.kill(job.status()["workers"][1]["pid"], signal.SIGKILL)
    client.proceed()
    wait_until(lambda: "wait for a replacement of slice 1" in job("list"), "the list to say so")
    job("resize", "nap", "--slices=3")
    assert "twice [2 4 6]" in client.finish()
