"""One real proxy and manager, the stock client, and SIMULATED workers.

    python scale.py HOSTS

That prints the figures for the first step. `run.py` also has two such clusters take turns.
"""

import contextlib
import ctypes
import http.client
import itertools
import json
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

from byways.base.address import Address
from byways.client.environment import client_variables
from harness import ENV, client, free_port, result_of, started
from turns import SAMPLES, TIMEOUT, give_way

HOSTS_PER_SLICE, CALLS = 8, 4096
TABLE_BYTES = 128 << 10  # A constant in the program, which gives its binary a size.
_MAX_DATA_BYTES, _START_SECONDS = 2 << 30, 120


def descriptors_for(hosts):
    """A simulated worker has a port, a link to the manager, and two to four from the proxy."""
    return 256 + hosts * 9 // 2


def fits(hosts):
    return descriptors_for(hosts) <= resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def cpu_seconds(pid):
    """Finer than the ticks that /proc counts."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def wait_for(proxy, route):
    began = time.monotonic()
    while time.monotonic() - began < _START_SECONDS:
        connection = http.client.HTTPConnection(*proxy, timeout=_START_SECONDS)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request("GET", route)
            if connection.getresponse().status == 200:
                return
        time.sleep(max(0.005, (time.monotonic() - began) / 50))  # Asking costs the proxy too.
    raise SystemExit(f"the proxy's {route} still failed after {_START_SECONDS} s")


@contextlib.contextmanager
def simulated(hosts, work, env=None):
    """A client that does `work` on a cluster of its own."""
    manager, proxy = (Address("127.0.0.1", free_port()) for _ in range(2))
    slices = hosts // HOSTS_PER_SLICE
    capped = "prlimit", f"--nofile={descriptors_for(hosts)}", sys.executable
    shared = {"BYWAYS_SECRET": os.urandom(16).hex(), "BYWAYS_SHARED_MEMORY": "0"}
    with contextlib.ExitStack() as stack:

        def role(*arguments):
            command = [*capped, "-m", "byways", *arguments, "--log-level=error"]
            child = stack.enter_context(subprocess.Popen(command, env=ENV | shared))
            stack.callback(child.kill)
            return child

        resources = role("resource-manager", "--listen=127.0.0.1", f"--port={manager.port}")
        head = role(
            *("proxy", f"--port={proxy.port}", f"--resource-manager={manager}"),
            *(f"--slices={slices}", f"--hosts={HOSTS_PER_SLICE}", f"--client-timeout={TIMEOUT}"),
            "--no-repair",  # Simulated workers hold nothing to copy.
        )
        wait_for(proxy, "/healthz")
        shape = slices, HOSTS_PER_SLICE
        workers = stack.enter_context(
            started("simulated_workers.py", manager, *shape, env=shared, python=capped)
        )
        # Not the compiler, whose threads' unused stacks would count: XLA has some for each device.
        for child in (resources, head, workers):
            resource.prlimit(child.pid, resource.RLIMIT_DATA, (_MAX_DATA_BYTES, _MAX_DATA_BYTES))
            stack.callback(child.kill)  # All at once, or the others would first mourn each worker.
        workers.stdout.readline()
        began = time.perf_counter()
        wait_for(proxy, "/readyz")
        start_up = time.perf_counter() - began
        variables = client_variables(proxy) | (env or {})
        yield stack.enter_context(client(variables, "scale.py", work, head.pid, start_up))


def measure(hosts, work="first_step"):
    with simulated(hosts, work) as child:
        return result_of(child)


class Client:
    def __init__(self, proxy):
        import jax
        import numpy as np

        from workloads import add_one, connect

        connect()
        self._proxy, hosts = proxy, jax.device_count()
        sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        table = np.random.default_rng(0).random(TABLE_BYTES // 4, np.float32)

        def first():
            x = jax.numpy.asarray(table)[jax.numpy.arange(hosts)]
            return x + jax.lax.with_sharding_constraint(x, sharding).sum()

        self._first = jax.jit(first, out_shardings=sharding).lower().compile()
        # Two programs take turns, since the proxy would join the runs of one into few launches.
        self._steps, self._x = itertools.cycle([jax.jit(add_one), jax.jit(lambda x: x - 1)]), None

    def _timed(self, calls, call):
        """The time and the proxy's CPU time for each."""
        cpu, began = cpu_seconds(self._proxy), time.perf_counter()
        for _ in range(calls):
            self._x = call()
        self._x.block_until_ready()
        return (time.perf_counter() - began) / calls, (cpu_seconds(self._proxy) - cpu) / calls

    def _sample(self):
        return self._timed(CALLS, lambda: next(self._steps)(self._x))

    def first_step(self):
        seconds, cpu = self._timed(1, self._first)
        return {"time": seconds, "cpu": cpu, "memory": peak_bytes(self._proxy)}

    def calls(self):
        self.first_step()
        self._sample()
        samples = []
        for _ in range(SAMPLES):
            give_way()
            samples.append(self._sample())
        return dict(zip(("time", "cpu"), zip(*samples, strict=True), strict=True))

    def live_arrays(self):
        """The proxy's CPU time for a call. Few come before and after, since the machine drifts."""
        self.first_step()
        self._sample()
        few = [self._sample()[1] for _ in range(3)]
        live = [next(self._steps)(self._x) for _ in range(100_000)]
        live[-1].block_until_ready()
        many = [self._sample()[1] for _ in range(6)]
        del live
        self._sample()
        return {"few": few + [self._sample()[1] for _ in range(3)], "many": many}


if __name__ == "__main__":
    match sys.argv[1:]:
        case [hosts]:
            print(json.dumps(measure(int(hosts))))
        case [work, proxy, start_up]:
            results = getattr(Client(int(proxy)), work)()
            print(json.dumps(results | {"start_up": float(start_up)}))
