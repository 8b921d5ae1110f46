"""What releases 0.1.0 and 0.2.0 stored. They wrote the files in `released/`: do not edit them."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import byways
from byways.base.topology import SliceShape
from byways.launch.local.folder import Folder
from byways.launch.spec.settings import ROLES

RELEASED = Path(__file__).with_name("released")
FLAGS = json.loads((RELEASED / "flags.json").read_text())
POSITIONAL = {"slices": 1, "hosts": None, "devices": None, "topology": None}
KEYWORDS = {
    "platform": "cpu",
    "port": 0,
    "listen": "127.0.0.1",
    "spare_slices": 0,
    "max_slice_restarts": 1000,
    "xla_flags": (),
    "allow_anyone": False,
    "batch": False,
    "activate": True,
    **dict.fromkeys(["elastic_slices", "min_slices", "max_clients", "device_memory", "token"]),
    **dict.fromkeys(["worker_timeout", "client_timeout", "sidecar_python", "scratch"]),
    **dict.fromkeys(["cache_size", "log_dir", "log_level", "log_format"]),
}


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_still_there(command):
    from byways.cli import _parser

    parser = _parser(command.split())
    for word in command.split():
        parser = parser._subparsers._group_actions[0].choices[word]
    assert set(FLAGS[command].split()) <= set(parser._option_string_actions)


def test_cluster_shows_and_takes_its_arguments(tmp_path, monkeypatch):
    parameters = inspect.signature(byways.Cluster).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == list(POSITIONAL)
    assert {p.name: p.default for p in parameters}.items() >= (POSITIONAL | KEYWORDS).items()
    assert byways.Cluster(*POSITIONAL.values(), **KEYWORDS).spec.shape == SliceShape(1, 1)
    monkeypatch.chdir(tmp_path)
    given = {"device_memory": "1KiB", "scratch": Path("s"), "xla_flags": "--xla_a=b c"}
    spec = byways.Cluster(2, 3, 4, platform="gpu", spare_slices=1, token="t" * 16, **given).spec
    assert (spec.slices, spec.physical_slices, spec.shape) == (2, 3, SliceShape(3, 4))
    assert (spec.device_memory, spec.scratch) == (1024, str(tmp_path / "s"))
    assert (spec.xla_flags, spec.platform) == (("--xla_a=b c",), "cuda")
    assert "t" * 16 not in repr(spec)


def test_cluster_is_where_it_was_and_is_imported_only_on_demand():
    script = """
import sys, byways.launch.local.folder
assert "byways.launch.local.supervisor" not in sys.modules
from byways.launch.local import Cluster
print(Cluster is byways.Cluster)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_saved_defaults_make_the_same_record(cli, tmp_path):
    (tmp_path / "config/byways").mkdir(parents=True)
    shutil.copy(RELEASED / "config.json", tmp_path / "config/byways")
    stored = json.loads((RELEASED / "local/old/workload.json").read_text())["workload"]
    flags = ["--name=old", "--slices=1", "--topology=cpu:1x2", "--max-slice-restarts=5"]
    flags += [f"--state-dir={stored['state_dir']}", f"--command={stored['command']}"]
    plan = cli("job", "submit", "--dry-run", *flags)
    assert json.JSONDecoder().raw_decode(plan, plan.index("\n{") + 1)[0]["workload"] == stored


def test_a_stored_workload_that_has_ended_says_why_it_cannot_be_resumed(cli):
    error = cli("job", "resume", "old", "--state-dir", RELEASED, status=1)
    assert "old is Failed" in error and "Submit it again, with --resume" in error


def test_a_stored_workload_is_listed_and_gives_its_roles_the_same_commands(cli):
    (report,) = json.loads(cli("job", "list", "--json", "--state-dir", RELEASED))
    assert (report["name"], report["status"], report["exit_code"]) == ("old", "Failed", 3)
    cluster = Folder(RELEASED / "local/old").record().workload.cluster
    assert [" ".join(cluster.arguments(role, "m:1")) for role in ROLES] == [
        "resource-manager --slices=1 --worker-timeout=20.0",
        "proxy --resource-manager=m:1 --slices=1 --topology=cpu:1x2 --elastic-slices=0 "
        "--min-slices=1 --scratch=/tmp/released/cache --batch --restarted --max-clients 2",
        "worker --resource-manager=m:1 --topology=cpu:1x2",
    ]


def test_a_workload_that_was_resized_and_cancelled_keeps_its_size(cli):
    (report,) = json.loads(cli("job", "list", "--json", "--state-dir", RELEASED / "0.2.0"))
    assert (report["name"], report["status"]) == ("sized", "Cancelled")
    folder = Folder(RELEASED / "0.2.0/local/sized")
    assert (folder.record().workload.slices, folder.workload().slices) == (1, 2)
