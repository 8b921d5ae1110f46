"""Clients that run as another Unix user, for the tests of who may use a tunnel."""

import contextlib
import json
import os
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

OWNER, OTHER = 65533, 65534
WAYS = "stock", "status", "page", "plugin", "doctor", "connect"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")

# The other user may not be able to read Python's own files, so all is imported first.
_BECOME = """
import contextlib, encodings.idna, io, json, os, ssl, sys, urllib.request
import h11
import byways.cli.connect, byways.cli.status, byways.diagnosis
from byways.cli import main
def become(uid):
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
"""
_VISIT = """
uid, address, *ways = sys.argv[1:]
os.environ["BYWAYS_PLUGIN"] = "0"
import jax, numpy as np
from jax.extend.backend import ifrt_proxy
from byways.base.address import Address
from byways.client import connection

def compute(device):
    return f"sum {jax.device_put(np.arange(8), device).sum()}"

def stock():
    options = ifrt_proxy.ClientConnectionOptions()
    options.connection_timeout_in_seconds = 2
    return compute(ifrt_proxy.get_client(f"grpc://{address}", options).devices()[0])

def plugin():
    os.environ["BYWAYS_PLUGIN"] = "1"
    connection.install()
    return stock()

def page():
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://{address}/").read().decode()
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"

def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        main(list(arguments))
    return text.getvalue()

def status():
    return command("status", f"--target={address}")

def connect():
    os.environ.pop("BYWAYS_TOKEN", None)
    return command("connect", f"--target={address}", "--", "true")

def doctor():
    return str(byways.diagnosis.check_way(Address.parse(address, 0), None)[0])

jax.config.update("jax_platforms", "cpu")
compute(jax.devices()[0])
become(int(uid))
answers = {}
for way in ways:
    try:
        answers[way] = globals()[way]()
    except Exception as error:
        answers[way] = str(error)
print("answers", json.dumps(answers), flush=True)
"""


def script_as(script):
    """A command for a script in which `become(uid)` changes the user."""
    return [sys.executable, "-uc", _BECOME + textwrap.dedent(script)]


def visit(uid, address, ways=WAYS):
    """A command that tries these ways into `address`, and prints what `answers` reads."""
    return [*script_as(_VISIT), uid, address, *ways]


def answers(output):
    return json.loads(output.partition("answers ")[2].splitlines()[0])


def assert_refused(output, tunnel, owner):
    """Each way in has named the cause, and the tunnel's owner has been told."""
    found = answers(output)
    cause = f"this tunnel serves only the Unix user who opened it (uid {owner})"
    assert tuple(way for way in found if cause in found[way]) == WAYS, found
    assert found["page"].startswith("403")
    assert tunnel.output.count(f"refused a connection of another Unix user (uid {OTHER})") == 1


def listening_ports(pid):
    """Of a process and its descendants. psutil would look only in our own network namespace."""
    ports, family = set(), []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [top := psutil.Process(pid), *top.children(recursive=True)]
    for folder in (Path(f"/proc/{process.pid}") for process in family):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            files = set()
            for descriptor in (folder / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    files.add(os.readlink(descriptor))
            # Listing `net` fails with EINVAL once the process has exited.
            for table in filter(Path.exists, (folder / "net/tcp", folder / "net/tcp6")):
                for row in map(str.split, table.read_text().splitlines()):
                    if row[3] == "0A" and f"socket:[{row[9]}]" in files:
                        ports.add(int(row[1].rpartition(":")[2], 16))
    return ports
