"""Starting Byways and its peers, and collecting their results."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

import byways
import peer_settings
from byways.base import process
from byways.base.address import Address
from byways.client.environment import client_defaults
from turns import TIMEOUT, TURNS_VARIABLE, alternate

HERE = Path(__file__).parent
ENV = (
    os.environ
    | client_defaults()
    | {
        "JAX_PLATFORMS": "cpu",
        "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true",
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "BYWAYS_PLUGIN": "0",
        process.PARENT_VARIABLE: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(HERE.parent / "examples"), os.getenv("PYTHONPATH")])
        ),
    }
)
TURNS = {TURNS_VARIABLE: "1"}
PLUGIN = {"BYWAYS_PLUGIN": "1"}
_PROGRESS_SECONDS = 10


class Progress:
    """One line that is rewritten on a terminal, and otherwise a line every ten seconds."""

    def __init__(self):
        self._began = self._shown = time.monotonic()
        self._stage, self._turns = "", 0

    def begin(self, stage):
        self._stage, self._turns = stage, 0
        self._show()

    def turn(self):
        self._turns += 1
        if sys.stderr.isatty() or time.monotonic() - self._shown >= _PROGRESS_SECONDS:
            self._show()

    def _show(self):
        self._shown = time.monotonic()
        minutes, seconds = divmod(int(self._shown - self._began), 60)
        line = f"{minutes}:{seconds:02} {self._stage}" + f", turn {self._turns}" * bool(self._turns)
        print(line, end="\033[K\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


progress = Progress()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextlib.contextmanager
def started(script, *arguments, env=None, python=(sys.executable,), settings=None):
    """`settings` are for a peer, from `peer_settings`."""
    words, env = [HERE / script, *arguments], ENV | (env or {})
    if settings is not None:
        words = [peer_settings.__file__, settings, *words]
        env |= peer_settings.variables_for(settings)
    command = [*python, "-u", *map(str, words)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def kill_tree(pid):
    """Kill a process and all below it, at one instant. Returns how many there were."""
    everything = [root := psutil.Process(pid), *root.children(recursive=True)]
    for number in signal.SIGSTOP, signal.SIGKILL:
        for each in everything:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(number)
    return len(everything)


def result_of(child):
    """A script's last line is its result."""
    output, _ = child.communicate(timeout=TIMEOUT)
    if child.returncode:
        raise SystemExit(f"{' '.join(child.args)} failed with status {child.returncode}")
    return json.loads(output.splitlines()[-1])


def run_script(script, *arguments, **options):
    with started(script, *arguments, **options) as child:
        return result_of(child)


@contextlib.contextmanager
def client(env, script, *arguments):
    """Started as `byways run` starts its command, unless BYWAYS_BENCHMARK_PLAIN is set."""
    plain = os.environ.get("BYWAYS_BENCHMARK_PLAIN")
    with contextlib.ExitStack() as stack:
        with contextlib.nullcontext() if plain else process.relaxed_timers():
            child = stack.enter_context(started(script, *arguments, env=env))
        yield child


@contextlib.contextmanager
def relay(target, token):
    """Yields its address."""
    port, env = free_port(), ENV | {"BYWAYS_TOKEN": token}
    command = [sys.executable, "-m", "byways", "connect", f"--target={target}", f"--port={port}"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            yield Address("127.0.0.1", port)
        finally:
            child.terminate()


def cluster(*shape, **options):
    """Its clients may stand still while the other side has its turn."""
    return byways.Cluster(*shape, activate=False, client_timeout=TIMEOUT, **options)


@contextlib.contextmanager
def on_byways(slices, hosts, *workloads, env=None, **options):
    """A client that takes turns, on a cluster of its own."""
    with (
        cluster(slices, hosts, **options) as running,
        client(running.env | TURNS | (env or {}), "workloads.py", *workloads) as child,
    ):
        yield child


@contextlib.contextmanager
def controllers(processes, script, *arguments, env=None, settings=None):
    """One process for each host, as `jax.distributed` has it."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        worlds = [{"CONTROLLER": f"{port} {processes} {rank}"} for rank in range(processes)]
        children = [
            stack.enter_context(
                started(script, *arguments, env=world | (env or {}), settings=settings)
            )
            for world in worlds
        ]
        for child in children:  # Otherwise one may see another killed, and print an error.
            stack.callback(child.send_signal, signal.SIGSTOP)
        yield children


def in_turns(*sides):
    """The result of each side, which is the context of one process or of a list of them."""
    with contextlib.ExitStack() as stack:
        entered = map(stack.enter_context, sides)
        groups = [each if isinstance(each, list) else [each] for each in entered]
        alternate(groups, progress.turn)
        return [list(map(result_of, group))[0] for group in groups]  # noqa: RUF015


def against(peer, all_settings, *ours):
    """Our sides' results, and then a dict of the peer's. `peer` makes a side from its settings."""
    results = in_turns(*ours, *(peer(settings=settings) for settings in all_settings))
    return *results[: len(ours)], dict(zip(all_settings, results[len(ours) :], strict=True))
