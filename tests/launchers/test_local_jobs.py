import json
import os
import shutil
import signal

import pytest

from byways.base.address import Address
from byways.observe import remote
from launchers import resuming, scenarios
from launchers.sites import Site, eventually
from support import BYWAYS, ROOT


@pytest.fixture
def site(tmp_path, pytestconfig):
    state = str(tmp_path / "state of $it's")
    site = Site(tmp_path, state_dir=state, platform=pytestconfig.option.platform)
    yield site
    site.cancel_all()


@pytest.mark.slow
def test_text_exit_code_and_restarts(site, tmp_path):
    scenarios.fail_with_awkward_text(site, restarts=1)
    site.job("submit", "--name=text", "--", "sleep", "600")
    kept = list(tmp_path.glob("state*/local/text.*/logs/command.log"))
    assert len(kept) == 1 and "TEXT" not in kept[0].read_text() and kept[0].stat().st_size
    site.job("wait", "text", "--timeout=0", status=124)
    scenarios.cancel(site, "text")


@pytest.mark.slow
def test_a_cancelled_trainer_writes_its_last_checkpoint(site, tmp_path):
    scenarios.save_when_cancelled(site, tmp_path, "--hosts=2")


def test_a_cancelled_workload_has_ended_but_has_not_failed(cli, tmp_path):
    shutil.copytree(ROOT / "tests/launchers/released/local", tmp_path / "local")
    (tmp_path / "local/old/state.json").write_text('{"format": 1, "ready": true}')
    (tmp_path / "local/old/CANCELLED").write_text("2026-01-01T00:00:00Z")
    for status, listed in ("cancelled", True), ("finished", True), ("failed", False):
        table = cli("job", "list", f"--status={status}", "--state-dir", tmp_path)
        assert ("old   Cancelled" in table) == listed
    assert "old is Cancelled" in cli("job", "wait", "old", "--state-dir", tmp_path, status=1)


@pytest.mark.slow
def test_a_headless_workload_serves_clients_until_its_head_is_killed(site, processes, tmp_path):
    scenarios.serve_clients(site, processes)
    folder = next(tmp_path.glob("state*/local/served"))
    assert "JAX_BACKEND_TARGET=grpc://127.0.0.1:" in (folder / "cluster.env").read_text()
    head = next(p for p in site.leftovers("served") if p.pid == int((folder / "pid").read_text()))
    head.kill()
    eventually(lambda: not site.leftovers("served"), "the roles to end")
    assert site.report("served")["status"] == "Failed"


def _status(tmp_path, name):
    state = json.loads(next(tmp_path.glob(f"state*/local/{name}/state.json")).read_text())
    return remote.call(Address(state["host"], state["port"]), None, "/status")


@pytest.mark.slow
@pytest.mark.heavy
def test_a_plain_loop_outlives_a_preemption_and_a_suspension(site, processes, tmp_path):
    def preempt():
        os.kill(_status(tmp_path, "kept")["workers"][1]["pid"], signal.SIGTERM)

    def holds_slices():
        return any("/worker-" in os.readlink(f"/proc/{p.pid}/fd/2") for p in site.leftovers("kept"))

    flags = ["--max-slice-restarts=1"]
    scenarios.preempt_and_suspend(site, processes, tmp_path / "s", preempt, holds_slices, *flags)


def _signal_head(tmp_path, name, number):
    os.kill(int(next(tmp_path.glob(f"state*/local/{name}/pid")).read_text()), number)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_run_goes_on_however_its_head_ends(site, processes, tmp_path):
    def kill_head():
        _signal_head(tmp_path, "long", signal.SIGKILL)

    resuming.end_in_every_way(resuming.Training(site, "long"), processes, kill_head, "--hosts=2")


@pytest.mark.slow
@pytest.mark.heavy
def test_a_stopping_head_is_started_again_with_its_size_and_working_directory(site, tmp_path):
    training = resuming.Training(site, "long")
    training.submit("--slices=2")
    with training.resumes():
        _signal_head(tmp_path, "long", signal.SIGTERM)
        assert "starts again" in site.run("env", "-C/", *BYWAYS, "job", "resume", "long").stderr
    site.job("resize", "long", "--slices=1")
    site.job("cancel", "long")
    site.job("resume", "long")
    eventually(lambda: len(training.resumptions()) == 2, "a run on one slice")
    seen = [(entry["cwd"], entry["devices"]) for entry in training.resumptions()]
    assert seen == [(str(ROOT), 2), (str(ROOT), 1)]


@pytest.mark.slow
def test_a_workload_that_cannot_be_saved_runs_on(site, processes, tmp_path):
    site.job("submit", "--name=plain", "--headless")
    assert "with --scratch, and with repair" in site.job("suspend", "plain", status=1).stderr
    (scratch := tmp_path / "scratch").mkdir()
    (scratch / "cuts").write_text("in the way")
    site.job("submit", "--name=a", "--repair", f"--scratch={scratch}", "--", *scenarios.COUNTING)
    follower = site.start(processes, "job", "logs", "a", "--main-only", "--follow")
    follower.wait_for("right at step 3")
    error = site.job("suspend", "a", status=1).stderr
    assert "keeps its slices" in error and f"could not write to {scratch}/cuts" in error
    follower.wait_for(f"right at step {follower.output.count('right') + 10}")
    assert site.report("a")["status"] == "Running"


def test_a_role_that_cannot_start_fails_the_workload(site):
    flags = ["--command=true", "--proxy-args=--no-such-flag", "--wait"]
    assert "proxy exited with status 2" in site.job("submit", "--name=a", *flags, status=1).stderr


def test_a_folder_from_another_release_hides_no_other(cli, tmp_path):
    for name, version in (("old", 1), ("new", 2)):
        (folder := tmp_path / "local" / name).mkdir(parents=True)
        record = {"format": version, "run": "r", "created": "c", "workdir": "/"}
        (folder / "workload.json").write_text(json.dumps(record | {"workload": {"name": name}}))
    listed = json.loads(cli("job", "list", "--json", "--state-dir", tmp_path))
    assert [report["name"] for report in listed] == ["old"]
    assert "not in format 1" in cli.stderr
    for action in ("logs", "cancel", "wait"):
        error = cli("job", action, "absent", "--state-dir", tmp_path, status=1)
        assert "there is no workload absent on local" in error
    assert "cannot name a workload" in cli("job", "cancel", "../local", status=1)


def test_a_workload_on_another_engine_is_pointed_out(cli, tmp_path):
    (folder := tmp_path / "ssh/far").mkdir(parents=True)
    (folder / "workload.json").touch()
    error = cli("job", "cancel", "far", "--state-dir", tmp_path, status=1)
    assert "far is on ssh, not on local: add --on ssh" in error
    cli("job", "list", "--state-dir", tmp_path)
    assert not cli.stderr
    (folder / "READY").touch()
    assert json.loads(cli("job", "list", "--json", "--state-dir", tmp_path)) == []
    assert "`byways job list --on ssh` shows more" in cli.stderr


@pytest.mark.parametrize("words", ["connect dev python -u a.py", "job submit --name=a python a.py"])
def test_a_command_with_no_dashes_before_it_is_told_so(cli, words):
    assert "Put -- before the command" in cli(*words.split(), status=2)


@pytest.mark.slow
def test_slices_are_added_and_removed_while_clients_hold_arrays(site, processes, pytestconfig):
    submit = ["submit", "--name=sized", "--headless", "--topology=cpu:1+2"]
    if pytestconfig.option.platform == "cpu":
        site.job(*submit)
    else:  # Accelerators cannot grow past the slices that they began with.
        site.job(*submit, "--slices=2")
        eventually(lambda: site.report("sized")["status"] == "Running", "it to start")
        site.job("resize", "sized", "--slices=1")
    scenarios.resize(site, processes, "sized", sizes=(3, 6))
    logs = {os.path.basename(os.readlink(f"/proc/{p.pid}/fd/2")) for p in site.leftovers("sized")}
    assert {log for log in logs if "worker" in log} == {"worker-0-0.log", "worker-0-1.log"}
