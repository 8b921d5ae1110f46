"""Helpers for tests with real processes."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from byways import BywaysError
from byways.observe import remote

ROOT = Path(__file__).parent.parent
BYWAYS = [sys.executable, "-m", "byways"]
TOKEN = "a-token-of-more-than-sixteen-characters"
# Below the ephemeral ports. They are even, since a Google-style head takes the next one too.
_PORTS = iter(range(12000, 20000, 2))
PRELUDE = """
import os, sys, time
import jax, numpy as np
if jax.__version_info__ < (0, 12):
    from pathwaysutils import proxy_backend
    proxy_backend.register_backend_factory()
"""
SENDS_THE_TOKEN = """
from jax.extend import backend
options = backend.ifrt_proxy.ClientConnectionOptions()
options.initialization_data = {"byways_token": os.environ["BYWAYS_TOKEN"].encode()}
target = os.environ["JAX_BACKEND_TARGET"]
connect = lambda: backend.ifrt_proxy.get_client(target, options)
backend.register_backend_factory("proxy", connect)
print("got", jax.numpy.add(1, 2))
"""


def wait_until(condition, what, timeout=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return value


def slow(value):
    """A parameter whose test runs only with --slow."""
    return pytest.param(value, marks=pytest.mark.slow)


def heavy(value):
    """A slow parameter that .ci/run leaves to --all, since another one runs the same scenario."""
    return pytest.param(value, marks=[pytest.mark.slow, pytest.mark.heavy])


def free_port():
    """One that stays free: the kernel never assigns it, and no other test process takes it."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0byways-test-port-{port}")
            for each in (port, port + 1):
                socket.create_server(("", each)).close()
            claim.detach()  # It lasts as long as this process.
            return port
    raise AssertionError("the tests have run out of ports")


def running(processes):
    """Those of these processes or pids that have not ended."""
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(process) if isinstance(process, int) else process
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def freeze(pid):
    """Stop a process. SIGSTOP alone returns while its threads may still answer a request."""
    os.kill(pid, signal.SIGSTOP)

    def is_stopped(thread):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return (thread / "stat").read_text().rpartition(")")[2].split()[0] in "TZX"
        return True

    wait_until(lambda: all(map(is_stopped, Path(f"/proc/{pid}/task").iterdir())), f"{pid} to stop")


def send_fault(pid, number):
    freeze(pid) if number == signal.SIGSTOP else os.kill(pid, number)


def client_command(script):
    """A stock JAX client that runs `script`."""
    return [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script)]


def sharded(devices, *spec, shape=None, names=None):
    """A NamedSharding over these devices: on one axis `x`, unless a shape and names are given."""
    mesh = jax.sharding.Mesh(np.array(devices).reshape(shape or -1), names or ("x",))
    return jax.NamedSharding(mesh, jax.P(*spec))


def states(cluster):
    return [slice_["state"] for slice_ in cluster.status()["slices"]]


def bytes_in_use(cluster):
    return [worker["bytes_in_use"] for worker in cluster.status()["workers"]]


def end_sessions(cluster, token=None):
    for client in cluster.status()["clients"]:
        with contextlib.suppress(BywaysError):  # The client has just left.
            remote.call(cluster.address, token, "/disconnect", {"client": client["address"]})


class Process(subprocess.Popen):
    def __init__(self, command, log, env=None, **options):
        self.log = log
        with log.open("wb") as output:
            super().__init__(
                [str(word) for word in command],
                env={**os.environ, **(env or {})},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                **options,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, text, timeout=90):
        def seen():
            ended = self.poll() is not None
            found = text in self.output
            assert found or not ended, f"it ended without printing {text!r}:\n{self.output}"
            return found

        wait_until(seen, f"{text!r} in {self.log}", timeout)

    def proceed(self):
        """Let a script go past its `input()`."""
        self.stdin.write(b"\n")
        self.stdin.flush()

    def finish(self, status=0, timeout=180):
        assert self.wait(timeout) == status, self.output
        return self.output


class Processes:
    def __init__(self, folder):
        self._folder, self._started = folder, []

    def start(self, *command, env=None, **options):
        log = self._folder / f"process-{len(self._started)}.log"
        self._started.append(Process(command, log, env, **options))
        return self._started[-1]

    def byways(self, *arguments, env=None, **options):
        return self.start(*BYWAYS, *arguments, env=env, **options)

    def client(self, env, script):
        return self.start(*client_command(script), env=env)

    def kill_all(self):
        for process in self._started:
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):
                process.stdin.close()


def fail_if(condition, x):
    """In a program: `x`, or a run-time error from XLA on the devices where `condition` holds."""

    def fail(x):
        target = "cusolver_getrf_ffi" if jax.default_backend() == "gpu" else "lapack_spotrf_ffi"
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.ffi.ffi_call(target, shape)(x)  # It wants other arguments or results.

    return jax.lax.cond(condition, fail, lambda x: x, x)


def per_device(function, devices, **options):
    """Compile `function` to run on each device's shard of a vector, with axis `x` between them."""
    mesh = sharded(devices).mesh
    specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x")}
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs), **options)


def error_of(value):
    """The text of the error that waiting for `value` raises."""
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.block_until_ready(value)
    return str(caught.value)


def assert_ordinary(message):
    """An elastic client would take any of these for a lost slice."""
    for word in ("DATA_LOSS", "INTERNAL", "NOT_FOUND", "DEADLINE_EXCEEDED"):
        assert word not in message


def losses_in(output):
    """From the examples' lines: the step and the loss."""
    return [(int(s), float(loss)) for s, loss in re.findall(r"step +(\d+) +loss (\S+)", output)]


def slice_devices(index):
    return [device for device in jax.devices() if device.slice_index == index]


def total(devices):
    """Runs a collective over these devices, and returns whether its result is right."""
    result = per_device(lambda x: jax.lax.psum(x, "x"), devices)(np.ones(len(devices)))
    return result.tolist() == [len(devices)] * len(devices)


def endless(devices, **options):
    """All-reduces for as long as its argument's sum is positive."""

    def loop(x):
        return jax.lax.while_loop(lambda x: jax.lax.psum(x, "x")[0] > 0, lambda x: x * 2, x)

    return per_device(loop, devices, **options)


def worker_pid(cluster, index, host=0):
    workers = cluster.status()["workers"]
    return next(w["pid"] for w in workers if (w["slice"], w["host"]) == (index, host))


def template_of(cluster):
    return psutil.Process(cluster.pids["worker-0-0"]).parent()


def compilers(cluster):
    forks = running(template_of(cluster).children())
    return [fork for fork in forks if fork.pid not in cluster.pids.values()]


def wait_until_busy(pid):
    """Until a process has done some real work."""
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    wait_until(lambda: sum(process.cpu_times()[:2]) > before + 0.15, f"process {pid} to work")


def wait_until_ready(cluster):
    wait_until(lambda: set(states(cluster)) == {"ready"}, "every slice to be ready")


def assert_lost(value, index):
    message = error_of(value)
    for words in ("DATA_LOSS", f"slice {index} ", "PlacementDataLoss"):
        assert words in message
    return message
