"""Logs have one line for each event, from every role, and the user's output has none of Gloo's."""

import json
import logging
import os
import random
import re
import sys

import pytest
import yaml

import byways
from byways.base import logs
from byways.cli import main
from roles import Roles
from support import client_command, free_port

SUM = """
x = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(jax.device_count()))
print("sum", int(x[0]))
"""
TEXT_LINE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [A-Z]+ byways [^:]+: .+")


@pytest.fixture(autouse=True)
def no_format_is_chosen(monkeypatch):
    monkeypatch.setenv(logs.FORMAT_VARIABLE, "")  # And what `main` sets is undone.


def parsed(text):
    found = [json.loads(line) for line in text.splitlines()]
    assert all({"format", "time", "level", "role", "pid", "message"} <= set(e) for e in found)
    return found


def test_any_message_is_one_line():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices('a é%"\\\n\r\t\x1b\x0b\x85\u2028\udc80', k=12)) + "."
        record = logging.LogRecord("byways", logging.INFO, "", 0, "%s", (text,), None)
        plain, structured = (f("r").format(record) for f in (logs.TextLines, logs.JsonLines))
        assert len(plain.splitlines()) == len(structured.splitlines()) == 1
        assert "\x1b" not in plain
        assert logs.message_of(structured) == text


@pytest.mark.parametrize("name", logs.FORMATS)
def test_warnings_libraries_and_crashes_are_events_too(processes, name):
    script = """
import logging, threading, warnings
from byways.base import process
process.become_role("proxy", "info")
warnings.warn("a warning")
logging.getLogger("asyncio").error("two\\nlines")
(thread := threading.Thread(target=lambda: 1 / 0)).start(), thread.join()
raise KeyError("the end")
"""
    env = {logs.FORMAT_VARIABLE: name}
    output = processes.start(sys.executable, "-c", script, env=env).finish(1)
    lines = output.splitlines()
    for line, words in zip(lines, ["a warning", "two\\nlines", "ZeroDiv", "the end"], strict=True):
        assert words in line
    assert "Traceback" in lines[-1]
    assert parsed(output) if name == "json" else all(map(TEXT_LINE.fullmatch, lines))


@pytest.mark.slow
def test_a_cluster_in_python_adds_nothing_to_the_output(processes, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    script = "import byways\nwith byways.Cluster(hosts=2):\n    import jax, numpy as np"
    script += SUM.replace("\n", "\n    ")
    assert processes.start(sys.executable, "-c", script).finish() == "sum 2\n"


@pytest.mark.slow
def test_gloo_is_heard_only_when_debugging(processes):
    """Slurm and Kubernetes keep both of a worker's streams, as this does."""
    roles = Roles(processes)
    roles.manager()
    quiet = roles.worker(0, "--hosts=2", "--host=0")
    loud = roles.worker(0, "--hosts=2", "--host=1", "--log-level=debug", "--log-format=json")
    proxy = roles.proxy("--hosts=2")
    assert "sum 2" in processes.client(proxy.env, SUM).finish()
    loud.wait_for("[Gloo]")
    assert {e["level"] for e in parsed(loud.output) if "[Gloo]" in e["message"]} == {"debug"}
    assert "Gloo" not in quiet.output
    assert all(map(TEXT_LINE.fullmatch, (quiet.output + proxy.process.output).splitlines()))


def test_the_flag_reaches_every_role_that_run_starts(processes):
    flags = ["--log-format=json", "--log-level=info", "--topology=v5p-8"]
    found = parsed(processes.byways("run", *flags, "true").finish())
    assert {"proxy", "resource-manager", "worker 0/0"} <= {event["role"] for event in found}


@pytest.mark.slow
def test_the_flag_reaches_every_role_of_a_workload(processes, tmp_path):
    where = ["--state-dir", tmp_path / "state"]
    flags = ["--name=w", "--log-format=json", "--wait", *where, "--", *client_command(SUM)]
    assert "sum 1" in processes.byways("job", "submit", *flags).finish()
    lines = processes.byways("job", "logs", "w", *where).finish().splitlines()
    lines.remove("[command] sum 1")
    roles = {event["role"] for event in parsed("\n".join(lines))}
    assert roles == {"head", "proxy", "resource-manager", "worker 0/0"}


def test_the_variable_reaches_every_pod(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv(logs.FORMAT_VARIABLE, " JSON")
    flags = "job submit --on kubernetes --name w --headless --image i --render jobs --dry-run"
    assert main(flags.split()) == 0
    jobs = [o for o in yaml.safe_load_all(capsys.readouterr().out) if o["kind"] == "Job"]
    pods = [job["spec"]["template"]["spec"] for job in jobs]
    containers = [c for pod in pods for c in pod["containers"] + pod.get("initContainers", [])]
    assert len(containers) == 4
    assert all({"name": logs.FORMAT_VARIABLE, "value": "json"} in c["env"] for c in containers)


def test_remarks_on_flags_and_last_words_are_json(processes):
    flags = ["--log-format", "json", "--no_such_flag=1", "--topology=cpu:1x1", "--port=0"]
    flags += [f"--resource_manager_address=127.0.0.1:{free_port()}", "--startup-timeout=0"]
    found = parsed(processes.byways("proxy_server", *flags).finish(1))
    assert (found[0]["level"], found[-1]["level"]) == ("warning", "error")
    assert "no resource manager answered" in found[-1]["message"]


def test_an_unknown_format_is_refused(capsys):
    with pytest.raises(byways.BywaysError, match="'xml' is not a log format"):
        byways.Cluster(log_format="xml")
    os.environ[logs.FORMAT_VARIABLE] = "xml"
    assert main(["job", "submit", "--name=w", "--headless", "--dry-run"]) == 1
    assert "text or json" in capsys.readouterr().err
