"""One slice alone, whose safe copies are files."""

import os
import shutil
import signal
import stat
import struct
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest

import byways
from byways.client.environment import pointed_at
from byways.observe import remote
from striking import replayed, strike, wait_until_safe
from support import client_command, error_of, sharded, wait_until


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    settings = {"repair": True, "max_replay": 2, "scratch": tmp_path_factory.mktemp("scratch")}
    with byways.Cluster(devices=2, activate=False, **settings) as cluster:
        yield cluster


@pytest.fixture
def cluster(alone):
    wait_until_safe(alone)
    with pointed_at(alone.env):
        yield alone


def files(cluster):
    return set(Path(cluster.spec.scratch).glob("cuts/v2/*/*[0-9]"))


def ask(cluster, path):
    remote.call(cluster.address, None, path, {})
    wait_until(lambda: cluster.status()["repair"]["state"] != "suspending", "the saving to end")
    return cluster.status()["repair"]


def test_a_kill_a_preemption_and_a_suspension(cluster):
    step = jax.jit(lambda x: x * 3 % 1009, donate_argnums=0)
    x = step(jax.device_put(np.arange(8), sharded(jax.devices(), "x")))
    wait_until_safe(cluster)
    x = step(x)
    strike(cluster, 0)
    x = step(x).block_until_ready()
    strike(cluster, 0, signal.SIGTERM)
    x = step(x).block_until_ready()
    assert ask(cluster, "/suspend")["state"] == "suspended"
    x = step(x)
    strike(cluster, 0)
    assert not x.is_ready()
    assert ask(cluster, "/resume")["state"] == "running"
    np.testing.assert_array_equal(x, np.arange(8) * 3**5 % 1009)
    assert len(replayed(cluster)) == 3

    x.delete()
    wait_until(lambda: not files(cluster), "the files to go")


def test_the_format_and_a_damaged_file(cluster):
    before = files(cluster)
    whole, hurt = (jax.device_put(np.full(4, n, np.uint8), jax.devices()[0]) for n in (1, 2))
    wait_until(lambda: len(files(cluster) - before) == 2, "two files")
    wait_until_safe(cluster)
    data = bytes([2] * 4)
    (path,) = (each for each in files(cluster) - before if each.read_bytes().endswith(data))
    checksum = zlib.crc32(f"{path.name} 4".encode() + data)
    stored = b"BYWAYCUT" + struct.pack("<IIQQ", 2, checksum, 4, 4) + bytes(32) + data
    assert path.read_bytes() == stored
    path.write_bytes(stored[:-1] + b"\3")
    strike(cluster, 0)
    assert f"could not read {path.with_suffix('')} (it is damaged)" in error_of(hurt + 1)
    assert whole.tolist() == [1] * 4


@pytest.mark.slow
def test_a_suspension_that_cannot_be_written_leaves_the_job_running(cluster):
    cuts = Path(cluster.spec.scratch) / "cuts"
    shutil.rmtree(cuts, ignore_errors=True)
    cuts.write_text("in the way")
    x = jax.device_put(np.arange(4), jax.devices()[0]).block_until_ready()
    repair = ask(cluster, "/suspend")
    assert repair["state"] == "running" and f"could not write to {cuts}" in repair["refusal"]
    assert (x + 1).tolist() == [1, 2, 3, 4]
    cuts.unlink()
    assert ask(cluster, "/suspend")["state"] == "suspended"
    strike(cluster, 0)
    ask(cluster, "/resume")
    assert (x + 2).tolist() == [2, 3, 4, 5]


@pytest.mark.slow
def test_the_files_are_private_and_a_later_proxy_removes_those_of_a_killed_one(cluster, processes):
    def save(on):
        """Returns a client that holds an array, and the files of its snapshot."""
        before, owner = files(cluster), f"-{on.pids['proxy']}-"

        def new_files():
            return {file for file in files(cluster) - before if owner in file.parent.name}

        script = "x = jax.device_put(np.arange(8)) + 1; print('made'); input(); print(x.sum())"
        client = processes.start(*client_command(script), env=on.env)
        client.wait_for("made")
        return client, wait_until(new_files, "a snapshot")

    settings = {"max_replay": 2, "scratch": cluster.spec.scratch, "activate": False}
    living, _ = save(cluster)
    with byways.Cluster(**settings) as killed:
        _, orphans = save(killed)
        os.kill(killed.pids["proxy"], signal.SIGKILL)
    folders = {file.parent for file in orphans}
    left = [file for folder in folders for file in folder.iterdir()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in left} == {0o600}

    with byways.Cluster(**settings) as later:
        client, _ = save(later)
        client.proceed()
        client.finish()
        wait_until(lambda: not any(map(Path.exists, folders)), "the killed proxy's files to go")
    strike(cluster, 0)
    living.proceed()
    living.finish()
    assert "36" in living.output
