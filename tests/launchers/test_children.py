"""The one way to start a child, with real processes."""

import os
import signal
import socket
import sys
import threading

import psutil
import pytest

from byways.base.children import Child, Command
from byways.base.process import GRACE_VARIABLE
from support import wait_until


def _family(ours):
    """A shell with a child in a session of its own. Returns the guard, and that child."""
    with (pair := socket.socketpair())[0] as reader, pair[1] as writer:
        script = f"setsid sleep 600 & echo $! >&{writer.fileno()}; wait"
        ours.append(Command(["bash", "-c", script], os.environ, inherited=[writer]))
        writer.close()
        ours.append(psutil.Process(int(reader.recv(100))))
    return ours


def test_ending_a_command_ends_what_it_started():
    guard, grandchild = _family([])
    assert not guard.exits_within(0)
    guard.end()
    assert guard.status() == 128 + signal.SIGTERM
    assert not grandchild.is_running()


def test_a_command_ends_with_the_thread_that_started_it():
    thread = threading.Thread(target=_family, args=(family := [],))
    thread.start()
    thread.join()
    guard, grandchild = family
    assert guard.status() == 128 + signal.SIGTERM
    assert not grandchild.is_running()


@pytest.mark.parametrize(
    ("handler", "grace", "logged"),
    [("sleep 0.3; echo saved; exit", "600", "up\nsaved\n"), ("", "0.2", "up\n")],
)
def test_every_process_of_a_command_has_the_grace_and_no_more(tmp_path, handler, grace, logged):
    inner = f"trap '{handler}' TERM; echo up${GRACE_VARIABLE}; while :; do sleep 0.1; done"
    command, log = ["sh", "-c", 'sh -c "$0"; true', inner], tmp_path / "log"
    guard = Command(command, os.environ | {GRACE_VARIABLE: grace}, stdout=log)
    wait_until(log.read_text, "the command to start")
    family = psutil.Process(guard.pid).children(recursive=True)
    guard.terminate()
    assert guard.status() == 128 + signal.SIGTERM
    assert log.read_text() == logged and not any(each.is_running() for each in family)


TRAINER = """
import signal, subprocess, time

asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
loader = subprocess.Popen(["sleep", "600"])
print("up", flush=True)
while not asked:
    time.sleep(0.01)
time.sleep(0.5)
print(len(asked), "signal; the loader", loader.poll() or "lives", flush=True)
"""


@pytest.mark.parametrize(
    "script",
    [
        'exec "$@"',
        '"$@" 2>&1 | tee /dev/null',
        'trap true TERM; "$@"; true',
        'exec "$1" -c "import subprocess, sys; subprocess.run(sys.argv[1:])" "$@"',
    ],
)
def test_a_trainer_keeps_its_helpers_and_its_output_while_it_saves(tmp_path, script):
    command, log = ["sh", "-c", script, "sh", sys.executable, "-c", TRAINER], tmp_path / "log"
    guard = Command(command, os.environ | {GRACE_VARIABLE: "600"}, stdout=log)
    wait_until(log.read_text, "the command to start")
    family = psutil.Process(guard.pid).children(recursive=True)
    guard.terminate()
    assert guard.status() == 128 + signal.SIGTERM
    assert log.read_text() == "up\n1 signal; the loader lives\n"
    assert not any(each.is_running() for each in family)


@pytest.mark.parametrize(
    ("command", "status", "logged"),
    [
        (["sh", "-c", 'echo "$A$BYWAYS_PARENT_PID"; pwd >&2; exit 7'], 7, "$(a) b\n/\n"),
        (["sh", "-c", "kill -9 $$"], 137, ""),
        (["no-such"], 127, "byways: cannot run no-such: No such file or directory\n"),
    ],
)
def test_status_and_output(tmp_path, command, status, logged):
    (log := tmp_path / "log").write_text("earlier\n")
    child = Command(command, os.environ | {"A": "$(a) b"}, stdout=log, stderr=log, cwd="/")
    assert child.status() == status
    assert log.read_text() == "earlier\n" + logged


@pytest.mark.parametrize(
    ("handler", "patience", "fate"),
    [
        ("lambda *_: sys.exit(3)", 60, "exited with status 3"),
        ("lambda *_: sys.exit(3)", 0, "was killed by signal 9"),
        ("signal.SIG_IGN", 0.1, "was killed by signal 9"),
    ],
)
def test_a_child_is_asked_to_end_only_with_patience(tmp_path, handler, patience, fate):
    (tmp_path / "role.py").write_text(
        "import signal, sys, time\nfrom byways.base import process\nprocess.end_with_parent()\n"
        f"signal.signal(signal.SIGTERM, {handler})\nprint('up', flush=True)\ntime.sleep(600)"
    )
    child = Child("role", [], os.environ | {"PYTHONPATH": str(tmp_path)}, stdout=tmp_path / "log")
    wait_until((tmp_path / "log").read_text, "the child to start")
    child.end(patience)
    assert child.fate == fate
