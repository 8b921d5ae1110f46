"""The location of a run: its files and its lock, and damage to them."""

import contextlib
import functools
import shutil
import signal
import stat
import subprocess
import sys
import threading

import msgspec
import numpy as np
import psutil
import pytest

from byways.base.errors import BywaysError
from byways.base.stores import Folder
from byways.client.environment import pointed_at
from byways.protocol import resume, snapshots
from byways.proxy.io import run_lock
from byways.proxy.io.run_lock import RunLock
from byways.proxy.io.run_storage import RunStorage, open_run
from resuming import check, files_in, train, wait_until_saved
from support import ROOT, freeze, losses_in, running, wait_until


def test_a_shard_is_stored_in_parts_and_no_damage_goes_unseen(monkeypatch):
    def read(files):
        return bytes(snapshots.join("a.0", files.get, lambda size: memoryview(bytearray(size))))

    monkeypatch.setattr(snapshots, "PART_BYTES", 16)
    rng = np.random.default_rng(0)
    for size in 0, 1, 16, 17, 48, 50:
        shard = rng.bytes(size)
        parts = snapshots.split("a.0", memoryview(shard))
        files = {name: header + part for name, header, part in parts}
        assert len(files) == max(-(-size // 16), 1) and read(files) == shard
        for name, file in files.items():
            flips = [
                file[:at] + bytes([file[at] ^ 1]) + file[at + 1 :] for at in (0, 8, 12, 16, 24)
            ]
            others = [other for other in files.values() if other is not file]
            for damaged in None, b"", file[: -1 if size else 10], file + b"\0", *flips, *others:
                with pytest.raises(snapshots.DamageError):
                    read(files | {name: damaged})


def test_a_location_in_use_is_refused_and_a_dead_runs_lock_is_not(location, processes):
    script = (
        f"from byways.proxy.io.run_storage import *; open_run({str(location)!r}); input('held')"
    )
    holder = processes.start(sys.executable, "-c", script)
    holder.wait_for("held")
    with pytest.raises(BywaysError, match=f"{location} is in use by .* process {holder.pid} on "):
        open_run(str(location))
    holder.kill()
    holder.wait()
    open_run(str(location)).close()
    assert files_in(location, "locks") == []


def test_a_holder_on_another_machine_counts_for_as_long_as_it_renews(tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "_POLL_SECONDS", 0.01)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(run_lock.liveness, "machine", lambda: "another")
        theirs = RunLock(Folder(str(tmp_path)), "there")
    theirs.hold()
    done = threading.Event()

    def renew():
        while not done.wait(0.01):
            theirs.hold()

    (thread := threading.Thread(target=renew)).start()
    try:
        with pytest.raises(BywaysError, match="in use"):
            RunLock(Folder(str(tmp_path)), "there").hold()
    finally:
        done.set()
        thread.join()
    monkeypatch.setattr(run_lock, "_DEAD_SECONDS", 0.05)
    RunLock(Folder(str(tmp_path)), "there").hold()
    with pytest.raises(BywaysError, match="another run has taken it over"):
        theirs.hold()


def test_a_lock_that_comes_late_is_not_taken_if_another_run_has_been_there(location):
    late = RunStorage(str(location))
    late.read_manifest()
    other = open_run(str(location))
    other.write({}, resume.Manifest())
    other.close()
    for step in late.prepare, functools.partial(late.sweep, bool):
        with pytest.raises(BywaysError, match=r"another run has changed|could not be taken"):
            step()
    assert files_in(location, "locks") == []


def test_a_location_that_cannot_be_used_is_named(location):
    location.write_text("a file")
    with pytest.raises(BywaysError, match=f"cannot use --resume {location}: .*"):
        open_run(str(location))
    location.unlink()
    storage = open_run(str(location))
    storage.write({}, resume.Manifest(version=2))
    storage.close()
    with pytest.raises(BywaysError, match="has version 2, and this release reads 1"):
        open_run(str(location))
    assert files_in(location, "locks") == []


@pytest.mark.slow
def test_it_holds_one_private_snapshot_and_computes_again_after_any_damage(start, location):
    def damage(path, how):
        data = path.read_bytes()
        path.unlink() if how is None else path.write_bytes(how(data))

    root = location / resume.FOLDER
    (root / "arrays").mkdir(parents=True, mode=0o700)
    mine = [location / "notes.txt", root / "arrays/notes.txt", root / "manifest.bak"]
    for path in mine:
        path.write_text("mine")
    cluster = start(1, 2)
    assert check(cluster).counts == (0, 0, 12)
    hows = None, lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])
    for steps, how in enumerate(hows, 13):
        for path in set(files_in(location, "arrays")) - set(mine):
            damage(path, how)
        assert check(cluster, steps=steps).counts == (steps - 1, steps - 1, 1)
    cluster.stop()
    ours = {path for path in root.rglob("*") if path.is_file()} - set(mine)
    assert {stat.S_IMODE(path.stat().st_mode) for path in ours} == {0o600}
    assert stat.S_IMODE((root / "journals").stat().st_mode) == 0o700
    manifest = msgspec.msgpack.decode((root / "manifest").read_bytes()[64:], type=resume.Manifest)
    assert {snapshots.name_of(path.name) for path in ours} == {"manifest", *manifest.names()}
    assert len(manifest.tracks[0].arrays) < 12  # Each of the 15 steps has made 4.

    damage(root / "manifest", hows[1])
    cluster = start(1, 2)
    assert check(cluster, steps=15).counts == (0, 0, 15)
    assert [path.read_text() for path in mine] == ["mine"] * 3


@pytest.mark.heavy
@pytest.mark.slow
def test_deleting_the_location_starts_afresh(start, location):
    for counts in (0, 0, 12), (12, 0, 0), (0, 0, 12):
        cluster = start(1, 1)
        assert check(cluster).counts == counts
        cluster.stop()
        if counts[0]:
            shutil.rmtree(location)


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "small").mkdir()
    if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]):
        pytest.skip("needs the right to mount a file system")
    yield folder
    subprocess.check_call(["umount", "--lazy", folder])


@pytest.mark.slow
def test_a_full_disk_leaves_the_job_running_and_the_last_snapshot_whole(small_disk, start):
    def fill():
        subprocess.call(
            ["dd", "if=/dev/zero", f"of={small_disk}/filler", "status=none"],
            stderr=subprocess.DEVNULL,
        )

    def each(index, _):
        if index == 15:
            seen.append(wait_until(lambda: cluster.status()["resume"]["trouble"], "a warning"))
        elif index == 16 and makes_room:
            (small_disk / "filler").unlink()
            wait_until_saved(cluster)
            seen.append(cluster.status()["resume"]["trouble"])

    def with_trouble():
        with pointed_at(cluster.env):
            assert train(steps=20, each=each) == train(steps=20, on=np)

    seen, makes_room = [], False
    cluster = start(1, 1, resume=small_disk / "run", max_replay=2)
    check(cluster)
    fill()
    with_trouble()
    assert "No space left" in seen[0] and cluster.status()["resume"]["skipped"] == 12
    cluster.stop()
    fill()
    makes_room = True
    cluster = start(1, 1, resume=small_disk / "run", max_replay=2)
    with_trouble()
    assert "room" in seen[1] and seen[2] is None
    assert cluster.status()["resume"]["skipped"] == 12


@pytest.mark.slow
def test_the_demo_goes_on_after_everything_is_killed(processes, location, tmp_path):
    def demo(steps, *flags):
        script = ROOT / "examples/train_transformer.py"
        command = (
            "run",
            "--hosts=2",
            f"--scratch={tmp_path}/scratch",
            *flags,
            "--",
            sys.executable,
            script,
            f"--steps={steps}",
        )
        return processes.byways(*command)

    flags = f"--resume={location}", "--max-replay=2"
    first = demo(100_000, *flags)
    wait_until((location / resume.FOLDER / "manifest").exists, "a snapshot")
    everything = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
    for process in everything:
        freeze(process.pid)
    refused = demo(1, *flags).finish(1)
    assert f"--resume {location} is in use by the run of process" in refused
    for process in everything:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not running(everything), "everything to end")
    assert len(everything) >= 6 and first.wait() == -signal.SIGKILL

    steps = max(step for step, _ in [(0, 0), *losses_in(first.output)]) + 20
    second, unbroken = demo(steps, *flags).finish(), demo(steps).finish()
    assert losses_in(second) == losses_in(unbroken) and losses_in(second)[-1][0] == steps
    assert "which comes after the snapshot" in second and "skipped 0 calls" not in second
