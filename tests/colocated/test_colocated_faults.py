"""Colocated Python when sidecars, workers and clients die, and in another interpreter."""

import os
import resource
import signal
import subprocess
import sys
import textwrap
import time
import venv
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from jax.errors import JaxRuntimeError
from jax.experimental.colocated_python import (
    colocated_cpu_devices,
    colocated_python,
    colocated_python_class,
)

import byways
from byways.client.environment import pointed_at
from support import PRELUDE, assert_ordinary, error_of, running, sharded, states, wait_until

pytest.importorskip("cloudpickle")

TOKEN = "a token that user code must not see"


@pytest.fixture(scope="module")
def fragile():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BYWAYS_TOKEN", TOKEN)  # As in the shell of one who runs several clusters.
        patch.setenv("SETTING_OF_THE_USER", "1")
        cluster = byways.Cluster(
            slices=2, elastic_slices=1, worker_timeout=5, device_memory="1MiB", activate=False
        )
        cluster.start()
    yield cluster
    cluster.stop()


@pytest.fixture
def devices(fragile):
    """Of a new client."""
    wait_until(lambda: states(fragile) == ["ready", "ready"], "both slices")
    with pointed_at(fragile.env):
        yield list(colocated_cpu_devices(jax.devices()))


def zeros(devices):
    return jax.device_put(np.zeros(len(devices), np.int32), sharded(devices, "x"))


def descendants(cluster, worker):
    return running(psutil.Process(cluster.pids[worker]).children(recursive=True))


def make_counter():
    @colocated_python_class
    class Counter:
        count = 0

        def tick(self, x):
            self.count += 1
            return x + self.count

    return Counter()


def test_a_crash_costs_that_call_only(fragile, devices):
    @colocated_python
    def fragile_double(x):
        if x.addressable_data(0).item() < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        return x * 2

    function = fragile_double.specialize(out_specs_fn=lambda x: x)
    counter, x, workers = make_counter(), zeros(devices), fragile.pids
    assert [counter.tick(x).tolist() for _ in range(2)] == [[1, 1], [2, 2]]
    earlier, crashed, queued = (
        function(jax.device_put(np.array(values, np.int32), x.sharding))
        for values in ([1, 1], [1, -1], [2, 2])
    )
    with pytest.raises(JaxRuntimeError, match=r"ABORTED.*slice 1 host 0.*killed by SIGSEGV"):
        np.asarray(crashed.addressable_data(0))
    assert (earlier.tolist(), queued.tolist()) == ([2, 2], [4, 4])
    assert_ordinary(message := error_of(counter.tick(x)))
    assert "slice 1 host 0: its colocated object is lost, since its sidecar process" in message
    assert make_counter().tick(x).tolist() == [1, 1]
    assert fragile.pids == workers and states(fragile) == ["ready", "ready"]


def test_a_death_between_calls_is_reported_once(devices):
    counter, x = make_counter(), zeros(devices[:1])
    assert [counter.tick(x).item() for _ in range(2)] == [1, 2]
    sidecar = psutil.Process(colocated_python(lambda x: x + os.getpid())(x).item())
    guard = sidecar.parent()
    sidecar.send_signal(signal.SIGUSR1)
    wait_until(lambda: not guard.is_running(), "the worker to notice")
    with pytest.raises(JaxRuntimeError, match=r"a colocated call failed.*killed by SIGUSR1"):
        counter.tick(x).item()
    assert "object is lost" in error_of(counter.tick(x))
    assert make_counter().tick(x).item() == 1


@pytest.mark.cpu_workers("--device-memory does not count the CPU devices beside accelerators")
def test_results_count_against_device_memory(devices):
    x = zeros(devices[:1])
    spec = jax.ShapeDtypeStruct((1 << 20,), np.int32, sharding=x.sharding)
    function = colocated_python(lambda x: x).specialize(out_specs_fn=lambda _: spec)
    with pytest.raises(JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        function(x).block_until_ready()


@pytest.mark.slow
def test_a_slice_is_lost_during_a_call_and_replaced(fragile, devices, tmp_path):
    @colocated_python
    def stall(x):
        if not (tmp_path / "calm").exists():
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            (tmp_path / f"began-{jax.process_index()}").touch()
            time.sleep(600)  # Like one who waits for the lost host.
        return x + 7

    function, counter = stall.specialize(out_specs_fn=lambda x: x), make_counter()
    x = zeros(devices)
    assert [counter.tick(x).tolist() for _ in range(2)] == [[1, 1], [2, 2]]
    kept = counter.tick(zeros(devices[:1]))
    stalled, queued = function(x), counter.tick(x)
    wait_until(lambda: len(list(tmp_path.glob("began-*"))) == 2, "both hosts to begin")
    doomed = descendants(fragile, "worker-1-0")
    assert "sleep" in [process.name() for process in doomed]
    sharers = psutil.Process(fragile.pids["worker-1-0"]), *doomed
    paths = [mapping.path for process in sharers for mapping in process.memory_maps()]
    assert not any(path.startswith("/dev/shm/") for path in paths), "it would outlast a kill"

    os.kill(fragile.pids["worker-1-0"], signal.SIGKILL)
    for result in (stalled, queued):
        with pytest.raises(JaxRuntimeError, match="DATA_LOSS"):
            result.block_until_ready()
    with pytest.raises(JaxRuntimeError, match="DATA_LOSS"):
        function(x).block_until_ready()
    assert kept.tolist() == [3]
    wait_until(lambda: not running(doomed), "the dead worker's sidecar and its child to end")

    (tmp_path / "calm").touch()
    wait_until(lambda: states(fragile) == ["ready", "ready"], "the replacement")
    assert function(zeros(devices)).tolist() == [7, 7]
    assert counter.tick(zeros(devices[:1])).tolist() == [4], "the survivor keeps its object"
    message = error_of(counter.tick(zeros(devices)))
    assert "DATA_LOSS" in message and "object is lost, since its slice was lost" in message


@pytest.mark.slow
def test_each_client_has_its_own_sidecars_and_they_end_with_it(fragile, devices, processes):
    earlier = descendants(fragile, "worker-0-0")
    other = processes.client(
        fragile.env,
        """
        import ctypes
        from jax.experimental.colocated_python import colocated_cpu_devices, colocated_python

        x = jax.device_put(0, colocated_cpu_devices(jax.devices())[0])
        print("sidecar", colocated_python(lambda x: x + os.getpid())(x))
        hold_the_gil = colocated_python(lambda x: ctypes.PyDLL(None).sleep(600))
        hold_the_gil.specialize(out_specs_fn=lambda x: x)(x)
        print("computed", jax.device_put(x, jax.devices()[0]) + 1)
        input()
        """,
    )
    other.wait_for("computed 1")
    theirs = [process for process in descendants(fragile, "worker-0-0") if process not in earlier]
    assert any(f"sidecar {process.pid}\n" in other.output for process in theirs)

    pid, x = colocated_python(lambda x: x + os.getpid()), jax.device_put(0, devices[0])
    ours = int(pid(x))
    assert ours not in [process.pid for process in theirs]
    other.kill()
    wait_until(lambda: not running(theirs), "the other client's sidecar to end")
    assert int(pid(x)) == ours

    own, workers = psutil.Process(ours).environ(), psutil.Process(fragile.pids["worker-0-0"])
    secret = workers.environ()["BYWAYS_SECRET"]
    assert workers.environ()["BYWAYS_TOKEN"] == TOKEN and own["SETTING_OF_THE_USER"] == "1"
    assert not [name for name, value in own.items() if secret in value or TOKEN in value]
    assert not psutil.Process(ours).net_connections("inet"), "it inherits none of our links"


@pytest.mark.slow
def test_sidecar_python_needs_jax_but_not_byways(tmp_path, processes):
    """The interpreter starts out empty, and gets its packages while the cluster runs."""
    venv.create(tmp_path / "other env", symlinks=True)
    (site,) = (tmp_path / "other env").glob("lib/*/site-packages")
    python = tmp_path / "other env/bin/python"
    packages = Path(jax.__file__).parent.parent
    script = tmp_path / "client.py"
    script.write_text(
        PRELUDE
        + textwrap.dedent("""
        from jax.experimental.colocated_python import colocated_python

        @colocated_python
        def where(x):
            import importlib.util, beside_the_script
            print("runs in", sys.executable, "with", importlib.util.find_spec("msgspec"))
            return x + beside_the_script.VALUE

        try:
            where(jax.device_put(1))
        except jax.errors.JaxRuntimeError as error:
            print(error, "\\nwaiting", flush=True)
        input()
        print("got", where(jax.device_put(1)))
        """)
    )
    (tmp_path / "beside_the_script.py").write_text("VALUE = 41\n")
    run = processes.byways(
        "run", "--sidecar-python", python, "--", sys.executable, script, cwd=tmp_path
    )
    run.wait_for("waiting")
    assert "FAILED_PRECONDITION" in run.output and "It needs jax and cloudpickle" in run.output
    for name in ("jax", "jaxlib", "numpy", "ml_dtypes", "opt_einsum", "scipy", "cloudpickle"):
        for path in packages.glob(f"{name}*"):
            if not os.path.lexists(site / path.name):
                (site / path.name).symlink_to(path)
    run.proceed()
    output = run.finish()
    assert "got 42" in output and f"runs in {python} with None" in output


def test_a_missing_interpreter_fails_at_start_up(tmp_path, processes):
    with pytest.raises(byways.BywaysError, match="is not a program on this host"):
        byways.Cluster(sidecar_python=tmp_path)
    for command in ("worker", "up"):
        process = processes.byways(command, "--port=0", "--sidecar-python", tmp_path / "python")
        assert "is not a program on this host" in process.finish(1)
