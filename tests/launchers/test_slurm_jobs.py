"""Against a real Slurm: partitions `cpu` (cpu0) and `tpu` (tpu0-3)."""

import os
import signal
import sys
import zipfile
from pathlib import Path

import pytest

from launchers import resuming, scenarios
from launchers.sites import Bed, eventually, need, package_folders, short_folder
from support import BYWAYS, ROOT, SENDS_THE_TOKEN, client_command

pytestmark = [pytest.mark.engines, pytest.mark.slow]


class Slurm(Bed):
    def queue(self, name):
        lines = self.run("squeue", "-h", "-o%j %T").stdout.splitlines()
        return [line for line in lines if line.startswith(f"{name}-")]

    def leftovers(self, name):
        return self.queue(name) + super().leftovers(name)

    def path(self, name):
        return self.folder / "state of $it's/slurm" / name

    def head_of(self, name):
        return next(p for p in super().leftovers(name) if "byways.launch.slurm" in p.cmdline())

    def head_job(self, name):
        jobs = map(str.split, self.run("squeue", "-ho%j %i").stdout.splitlines())
        return next(job for title, job in jobs if title.startswith(f"{name}-head"))

    def announce_time_limit(self, name):
        """Sends the signal that Slurm sends ahead of the head's limit."""
        self.run("scancel", "--batch", "--signal=USR1", self.head_job(name))

    def host_pid(self, host):
        return (self.bed / "pid" / host).read_text().split()[0]


@pytest.fixture(scope="module")
def slurm(no_process_is_left_behind):
    need("slurmctld", "slurmd", "sbatch", "munged", "ip")
    with short_folder() as folder:
        defaults = {"on": "slurm", "partition": "tpu", "head_partition": "cpu"}
        defaults |= {"state_dir": str(folder / "state of $it's"), "ssh": f"ssh -F {folder}/ssh"}
        with Slurm("slurm-testbed.sh", folder, **defaults).running() as bed:
            yield bed


@pytest.fixture
def site(slurm):
    yield slurm
    slurm.cancel_all()


@pytest.fixture
def sshd(site, processes):
    """Real SSH servers on the login host and the head's node."""
    need("sshd", "ssh", "ssh-keygen")
    key, config = site.folder / "key", site.folder / "sshd"
    if not key.exists():  # The site outlasts a test.
        site.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    config.write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nUsePAM no\n"
    )
    (site.folder / "known").write_text("* " + key.with_suffix(".pub").read_text())
    (site.folder / "ssh").write_text(
        f"IdentityFile {key}\nUserKnownHostsFile {site.folder}/known\nBatchMode yes\n"
    )
    Path("/run/sshd").mkdir(exist_ok=True)
    for host in ("login", "cpu0"):
        enter = ["nsenter", "-t", site.host_pid(host), "-n", "-m"]
        processes.start(*enter, "/usr/sbin/sshd", "-De", "-f", config).wait_for("listening")


def test_the_demo_runs_as_a_batch_workload(site):
    scenarios.run_the_demo(site)
    logs = {path.stem for path in (site.path("demo") / "logs").iterdir()}
    assert logs >= {"rm", "proxy", "worker-0-0", "worker-0-1", "worker-1-0", "worker-1-1"}


def test_text_exit_code_and_restarts(site):
    scenarios.fail_with_awkward_text(site, restarts=1)


@pytest.mark.heavy
def test_a_restart_counts_though_the_requeue_kills_its_own_scontrol(site, tmp_path, monkeypatch):
    (slow := tmp_path / "scontrol").write_text(
        f"#!/bin/sh\nPATH=${{PATH#*{tmp_path}:}}\n"
        f'[ "$1" = requeue ] || exec scontrol "$@"\n'
        f'touch {tmp_path}/asked; scontrol "$@" && exec sleep 600\n'
    )
    slow.chmod(0o755)
    monkeypatch.setitem(site.env, "PATH", f"{tmp_path}:{site.env.get('PATH', os.environ['PATH'])}")
    scenarios.fail_with_awkward_text(site, restarts=1)
    assert (tmp_path / "asked").exists()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flag", "code"),
    [("--hosts=1", 1), ("--worker-args=--typo", None), ("--python=/usr/bin/false", None)],
)
def test_a_typo_is_not_requeued_by_a_cluster_that_requeues_status_1(site, flag, code):
    site.job("submit", "--name=typo", "--wait", flag, "--", "false", status=1)
    site.wait_until_released("typo")
    report = site.report("typo")
    assert (report["status"], report["exit_code"], report["restarts"]) == ("Failed", code, 0)
    jobs = site.run("scontrol", "show", "jobs", "--oneliner").stdout.splitlines()
    assert all("Restarts=0" in job for job in jobs if "JobName=typo-" in job)


def test_clients_reach_a_headless_workload_over_ssh(site, processes, sshd):
    scenarios.serve_clients(site, processes)
    assert (site.path("served") / "READY").exists()
    assert "export JAX_PLATFORMS=proxy" in (site.path("served") / "cluster.env").read_text()
    status = site.run(*BYWAYS, "connect", "served", "--login=login", "--", *BYWAYS, "status")
    assert "proxy on cpu0" in status.stdout
    scenarios.serve_only_the_owner(site, processes, "served", "--login=login")
    scenarios.cancel(site, "served")
    assert not (site.path("served") / "READY").exists()


def test_a_slice_returns_after_its_node_was_powered_off(site, processes):
    def waits():
        return "PENDING" in site.report("elastic")["reason"]

    def repair():
        eventually(waits, "Slurm to requeue the slice")
        site.control("up")

    scenarios.lose_a_slice_while_training(
        site, processes, 2, lambda: site.control("kill-node", "tpu3"), repair
    )


def test_a_plain_loop_outlives_a_preemption_and_a_suspension(site, processes):
    def preempt():
        """As `PreemptMode=REQUEUE` does."""
        jobs = map(str.split, site.run("squeue", "-ho%j %i").stdout.splitlines())
        site.run("scontrol", "requeue", next(job for name, job in jobs if "slice-1" in name))

    def holds_slices():
        return any("slice" in job for job in site.queue("kept"))

    scratch = site.folder / "scratch"
    scenarios.preempt_and_suspend(site, processes, scratch, preempt, holds_slices, "--hosts=2")


@pytest.mark.heavy
def test_a_cancelled_trainer_writes_its_last_checkpoint(site, tmp_path):
    scenarios.save_when_cancelled(site, tmp_path, "--hosts=2")


def test_a_run_outlives_its_time_limit(site):
    training = resuming.Training(site, "timed")
    with training.resumes():
        training.submit("--hosts=2", "--time-limit=2", "--termination-grace=5")
    report = training.finish("--hosts=2")
    assert (report["status"], report["restarts"]) == ("Succeeded", 0)
    assert "at its time limit: requeueing it" in site.job("logs", "timed", "-c", "head").stdout


@pytest.mark.heavy
def test_a_run_outlives_the_time_limit_of_its_slice(site):
    training = resuming.Training(site, "brief")
    flags = "--slice-sbatch=--time=1", "--preemption-grace=10", "--max-slice-restarts=0"
    training.submit("--hosts=2", *flags)
    eventually(lambda: "slice 0 met its time limit" in site.job("logs", "brief").stdout, "a limit")
    training.goes_on()
    assert training.finish("--hosts=2")["status"] == "Succeeded"
    assert not training.resumptions()


@pytest.mark.heavy
def test_a_run_outlives_what_slurm_does_to_its_head_and_uses_no_restart(site):
    training = resuming.Training(site, "tossed")
    training.submit("--hosts=2")
    training.is_saved()
    with training.resumes(in_order=False):
        site.run("scontrol", "requeue", site.head_job("tossed"))
    with training.resumes(in_order=False):
        site.control("kill-node", "cpu0")
        try:
            eventually(lambda: "PENDING" in site.report("tossed")["reason"], "a requeue")
        finally:
            site.control("up")
    with training.resumes(in_order=False):
        site.run("scancel", site.head_job("tossed"))
        assert "starts again" in site.job("resume", "tossed").stderr
    assert training.finish("--hosts=2")["status"] == "Succeeded"


@pytest.mark.heavy
def test_a_suspended_or_idle_workload_ends_at_its_time_limit(site):
    training = resuming.Training(site, "idle")
    training.submit("--hosts=2")
    site.job("suspend", "idle")
    with training.resumes():
        site.announce_time_limit("idle")
        assert "time limit while suspended" in training.has_ended()["reason"]
        site.job("resume", "idle")
    scenarios.cancel(site, "idle")
    site.job("submit", "--name=idle", "--headless", f"--resume={training.location}")
    for count in range(3):
        eventually(lambda n=count: site.job("logs", "idle").stdout.count("READY") > n, "a start")
        site.announce_time_limit("idle")
    assert "computed nothing new" in training.has_ended()["reason"]
    site.wait_until_released("idle")


@pytest.mark.heavy
def test_a_run_goes_on_however_its_head_ends(site, processes):
    def kill_head():
        os.kill(site.head_of("long").pid, signal.SIGKILL)

    resuming.end_in_every_way(resuming.Training(site, "long"), processes, kill_head, "--hosts=2")


def test_a_slice_is_requeued_until_its_restarts_are_used(site, sshd):
    flags = ["--headless", "--expose", "--max-slice-restarts=1", "--wait"]
    site.job("submit", "--name=frail", *flags)

    def byways(*arguments, tweak="true"):
        """From the login host, with no tunnel."""
        script = f'. "$0" && {tweak} && "$@" || true'
        return site.run("sh", "-c", script, site.path("frail") / "cluster.env", *BYWAYS, *arguments)

    assert "needs a token" in byways("status", tweak="unset BYWAYS_TOKEN").stderr
    connected = site.run(*BYWAYS, "connect", "frail", "--", *client_command(SENDS_THE_TOKEN))
    assert connected.stdout == "got 3\n"
    for _ in range(2):
        eventually(lambda: "killed" in byways("chaos", "kill", "--slice=0").stdout, "a slice")
    assert "--max-slice-restarts 1" in eventually(
        lambda: (report := site.report("frail"))["status"] == "Failed" and report["reason"],
        "the workload to fail",
    )
    assert "start 2" in site.job("logs", "frail", "-c", "slice-0").stdout


def test_waiting_slices_show_why_and_end_with_a_head_that_is_killed(site):
    site.job(
        "submit", "--name=stuck", "--headless", "--slices=2", "--slice-sbatch=--begin=now+1day"
    )
    reason = eventually(lambda: "BeginTime" in (r := site.report("stuck")["reason"]) and r, "why")
    assert "Waiting for at least 2 of 2 slices" in reason
    assert site.report("stuck")["status"] == "Pending"
    os.kill(site.head_of("stuck").pid, signal.SIGKILL)
    eventually(lambda: not site.leftovers("stuck"), "the slices to end")
    assert site.report("stuck")["status"] == "Failed"


def test_running_slices_end_when_the_heads_node_is_powered_off(site):
    site.job("submit", "--name=orphan", "--headless", "--wait")
    site.control("kill-node", "cpu0")
    try:
        eventually(
            lambda: not any("slice" in job for job in site.queue("orphan")), "the slice's end"
        )
        assert "NODE_FAIL" in site.report("orphan")["reason"]
    finally:
        site.control("up")


def test_work_begins_with_the_minimum_of_slices(site):
    """Four nodes hold only one slice of three."""
    flags = ["--slices=2", "--min-slices=1", "--hosts=3", "--head-sbatch=--hold"]
    site.job("submit", "--name=some", "--headless", *flags)
    assert "JobHeldUser" in site.job("list", "--status=suspended").stdout
    site.run("scontrol", "release", site.run("squeue", "-ho%i").stdout.strip())
    site.job("wait", "some")
    eventually(lambda: site.report("some")["reason"] == "slice 1 PENDING (Resources)", "why")
    scenarios.cancel(site, "some")


def test_what_slurm_would_refuse_is_named_at_once(site):
    for flag, expected in {
        "--partition=gpu": "there is no partition gpu (the cluster has cpu, tpu)",
        "--hosts=5": "partition tpu has 4 nodes, and the workload needs 5",
        "--worker-memory=1TiB": "Slurm would refuse a slice's job",
        "--head-sbatch=--no-such-flag": "sbatch failed",
    }.items():
        assert expected in site.job("submit", "--name=no", "--headless", flag, status=1).stderr
    assert not site.path("no").exists()


def test_setup_builds_the_environment_once_and_tries_each_partition(site, tmp_path):
    # So that the test needs no package index, this wheel only points at what is installed here.
    installed = package_folders()
    wheel, info = tmp_path / "here-1-py3-none-any.whl", "here-1.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("here.pth", "".join(f"{path}\n" for path in [ROOT / "src", *installed]))
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: here\nVersion: 1\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    state = f"--state-dir={tmp_path}"
    setup = [*BYWAYS, "slurm", "setup", state, f"--source={wheel}"]
    first = site.run(*setup).stdout
    assert "installing" in first and "cpu0 runs the environment" in first
    assert "partition tpu is up, with 4 nodes; tpu" in first
    assert "is up to date" in site.run(*setup).stdout
    plan = site.job("submit", "--name=a", "--headless", "--dry-run", state).stdout
    assert f"{tmp_path}/environment/bin/python" in plan and sys.executable not in plan
    error = site.run(*setup, "--python=/no/python", status=1).stderr
    assert "a node of partition cpu cannot run /no/python" in error


@pytest.mark.heavy
def test_slices_are_added_and_removed(site, processes, sshd):
    site.job("submit", "--name=sized", "--headless")
    scenarios.resize(site, processes, "sized")
    assert sum("slice" in job for job in site.queue("sized")) == 1
