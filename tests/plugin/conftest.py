import gc
import importlib.metadata
import os
import sys
import textwrap
import tomllib

import pytest

import byways
from byways.client.environment import pointed_at
from support import ROOT


@pytest.fixture(scope="module")
def own_cluster(no_process_is_left_behind):
    """2 slices x 2 hosts x 2 devices. A callback that fails can leave XLA's threads waiting."""
    with byways.Cluster(slices=2, hosts=2, devices=2, repair=False, activate=False) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(own_cluster):
    """JAX in this process is a new client of it, with the plugin."""
    with pointed_at(own_cluster.env | {"BYWAYS_PLUGIN": "1"}):
        yield own_cluster
    gc.collect()


@pytest.fixture(scope="package")
def plugin_env(tmp_path_factory):
    """Variables under which a new process finds the entry point that pyproject.toml declares."""
    env = {"BYWAYS_PLUGIN": "1"}
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (value,) = declared["jax_plugins"].values()
    if not importlib.metadata.entry_points(group="jax_plugins", value=value):
        # Byways runs from its sources, without an install.
        info = tmp_path_factory.mktemp("site") / "byways_sources-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: byways_sources\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[jax_plugins]\nbyways = {value}\n")
        env["PYTHONPATH"] = os.pathsep.join([str(info.parent), os.environ.get("PYTHONPATH", "")])
    return env


@pytest.fixture
def start_client(processes, plugin_env):
    """Starts a script that has only the plugin to register the backend."""

    def start(env, script):
        command = "import os, sys, time, threading\nimport jax, numpy as np\n"
        return processes.start(
            sys.executable, "-u", "-c", command + textwrap.dedent(script), env=plugin_env | env
        )

    return start
