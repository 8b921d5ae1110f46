"""A field of `ClusterSpec` is a setting everywhere: a flag, a keyword and a default."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json

import pytest
import yaml

import byways
from byways import cli
from byways.launch.spec.cluster import ClusterSpec
from byways.launch.spec.layers import setting_named
from byways.launch.spec.settings import Kind, settings_of

SETTINGS = settings_of(ClusterSpec)
FOR_USERS = {name: it for name, it in SETTINGS.items() if not it.internal}
SHAPE = {"hosts", "devices", "topology"}  # The roles get all three as one --topology.
SAMPLES = {
    Kind.LOCATION: "/a",
    Kind.NUMBER: 3,
    Kind.TIMEOUT: 7.5,
    Kind.TEXT: "a b",
    Kind.ITEMS: ["a b", "c"],
}
JOB = ["job", "submit", "--name=a", "--headless"]


def help_of(capsys, *command):
    with contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("command", ["run", "up", "job submit"])
def test_each_is_a_flag_with_its_help(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "1000")
    text = help_of(capsys, *command.split())
    assert not [it.flag for it in FOR_USERS.values() if it.flag not in text or it.about not in text]


def test_each_is_a_keyword_and_a_key_of_the_defaults():
    parameters = inspect.signature(byways.Cluster).parameters
    for name, it in FOR_USERS.items():
        assert parameters[name].default == it.default
        assert setting_named(it.flag.removeprefix("--")) == name


@pytest.mark.parametrize("name", sorted(SETTINGS.keys() - SHAPE))
def test_each_reaches_the_roles_that_it_names(name):
    it = SETTINGS[name]
    value = not it.default if it.kind is Kind.SWITCH else SAMPLES[it.kind]
    spec = dataclasses.replace(ClusterSpec(), **{name: value})
    for role in it.roles:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"byways.cli.{role.replace('-', '_')}").add_arguments(parser)
        place = ["--slice=0", "--host=0"] * (role == "worker")
        options = parser.parse_args([*spec.arguments(role, "head:1")[1:], *place])
        assert getattr(options, name) == value


def test_they_reach_the_pods(capsys):
    flags = ["--max-clients=3", "--worker-timeout=7.5", "--preload=kernels"]
    assert not cli.main(
        [*JOB, "--on=kubernetes", "--render=jobs", "--image=i", "--dry-run", *flags]
    )
    jobs = [each for each in yaml.safe_load_all(capsys.readouterr().out) if each["kind"] == "Job"]
    pods = [job["spec"]["template"]["spec"] for job in jobs]
    containers = [c for pod in pods for c in pod["containers"] + pod.get("initContainers", [])]
    assert {c["name"]: [word for word in c["command"] if word in flags] for c in containers} == {
        "pathways-proxy": ["--max-clients=3", "--preload=kernels"],
        "pathways-worker": ["--preload=kernels"],
        "pathways-rm": ["--worker-timeout=7.5"],
        "reaper": [],
    }


@pytest.mark.parametrize("command", ["up", "proxy", " ".join([*JOB, "--dry-run"])])
def test_a_limit_is_checked(processes, command):
    error = processes.byways(*command.split(), "--max-clients=0").finish(1)
    assert "--max-clients must be a whole number from 1 to" in error


@pytest.mark.slow
def test_a_default_and_a_file_are_stored_with_a_workload(processes, tmp_path):
    env, where = {"XDG_CONFIG_HOME": str(tmp_path)}, f"--state-dir={tmp_path}"
    (tmp_path / "a.toml").write_text("max_replay = 7.5")
    processes.byways("config", "set", "max-clients", "3", env=env).finish()
    processes.byways(*JOB, tmp_path / "a.toml", where, env=env).finish()
    processes.byways("job", "cancel", "a", where, env=env).finish()
    stored = json.loads((tmp_path / "local/a/workload.json").read_text())["workload"]
    assert (stored["max_clients"], stored["max_replay"]) == (3, 7.5)
