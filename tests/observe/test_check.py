"""`byways check`, against healthy clusters and planted faults."""

import contextlib
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from byways.cli import main
from byways.diagnosis.check.figures import Host, Measure, Quantity, common_causes, find_slow
from byways.diagnosis.check.trials import Trial, choose_pairs, plan_rounds
from namespaces import Network, inside, needs_namespaces
from roles import Roles
from support import BYWAYS, bytes_in_use, sharded, wait_until


def check(processes, env, *flags, status=0, prefix=()):
    """With None for `status`, it need only agree with the report."""
    process = processes.start(*prefix, *BYWAYS, "check", "--size=1MiB", *flags, env=env)
    output = process.finish(process.wait(180) if status is None else status)
    if "--json" not in flags:
        return output
    report = json.loads(output[output.index("{") :])
    assert process.returncode == any(each["level"] == "problem" for each in report["findings"])
    return report


def troubles(report):
    return [(f["name"], f["text"]) for f in report["findings"] if f["level"] != "ok"]


def without_slowness(found):
    """On a busy machine, a healthy host or link may really be slow."""
    return [(name, text) for name, text in found if not name.startswith("slow-")]


@pytest.mark.slow
def test_a_healthy_cluster_passes_and_another_client_loses_nothing(cluster, processes, tmp_path):
    kept = jax.device_put(np.arange(64.0), sharded(jax.devices(), "x")).block_until_ready()
    held = bytes_in_use(cluster)
    (folder := tmp_path / "shared folder").mkdir()
    report = check(processes, cluster.env, "--json", f"--checkpoint={folder}", status=None)

    assert not without_slowness(troubles(report))
    slow = [name for name, _ in troubles(report)]
    names = [finding["name"] for finding in report["findings"]]
    assert names[2:] == ["values", "transfers", "collectives", "checkpoint", *(slow or ["speed"])]
    assert len(report["hosts"]) == 4
    assert len(report["links"]) == 5 * 4  # The client and four hosts, both ways.
    assert all(link["bytes_per_second"] > 0 < link["latency_seconds"] for link in report["links"])
    assert [group["slices"] for group in report["collectives"]] == [[0], [1], [0, 1]]
    assert not list(folder.iterdir())
    wait_until(lambda: bytes_in_use(cluster) == held, "its arrays to go")
    assert (kept + 1).sum() == 2080


@pytest.mark.slow
@pytest.mark.heavy
def test_a_planted_host_is_named(processes, tmp_path):
    (switch := tmp_path / "fault").write_text("")
    path = os.pathsep.join([str(Path(__file__).with_name("planted")), *sys.path])
    planted = {"PLANTED": str(switch), "PYTHONPATH": path}
    roles = Roles(processes)
    roles.manager()
    roles.worker(0, "--devices=2")
    roles.worker(1, "--devices=2", env=planted)
    proxy = roles.proxy("--slices=2", "--devices=2")
    proxy.wait_for_states("ready", "ready")
    (bad,) = (w for w in proxy.status()["workers"] if w["physical_slice"] == 1)
    name = f"slice {bad['slice']} host 0 ({bad['hostname']})"

    def with_fault(fault, *flags):
        switch.write_text(fault)
        found = troubles(check(processes, proxy.env, "--json", *flags, status=1))
        assert switch.with_suffix(".fired").read_text() == fault
        return found

    device = bad["devices"][1]["id"]
    text = f"{name}: integer arithmetic gave wrong values on device {device}"
    assert without_slowness(with_fault("wrong")) == [("wrong-values", text)]
    found = with_fault("slow")
    assert {text.startswith(name) for kind, text in found if kind == "slow-host"} == {True}
    assert not without_slowness(found)
    assert ("unfinished", f"{name} did not finish in 5 s") in with_fault("stuck", "--timeout=5")

    switch.write_text("")
    output = check(processes, proxy.env, "--checkpoint=/dev/null/nowhere", status=1)
    assert "problem  failed: a checkpoint under /dev/null/nowhere" in output
    assert output.count("problem") - output.count("problem  slow-") == 1
    assert "BANDWIDTH" in output


@pytest.mark.slow
@needs_namespaces
@pytest.mark.heavy
def test_a_throttled_link_is_named(processes):
    with contextlib.ExitStack() as stack:
        network = Network(stack, hosts=2)
        stack.callback(processes.kill_all)
        head = inside(network.head)
        roles = Roles(processes, network.head_ip, head)
        roles.manager()
        for n, host in enumerate(network.hosts):
            roles.worker(0, "--hosts=2", f"--host={n}", prefix=inside(host))
        proxy = roles.proxy("--hosts=2")
        proxy.process.wait_for("unplaced -> placed")
        limit = "tc qdisc add dev port1 root tbf rate 10mbit burst 64kb latency 1s"
        subprocess.run([*head, *limit.split()], check=True)
        found = troubles(check(processes, proxy.env, "--json", status=1, prefix=head))

    links = " ".join(text for kind, text in found if kind == "slow-link")
    assert "from this client to slice 0 host 1" in links and "from slice 0 host 0" in links
    assert not without_slowness(found)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--size=2TiB", "at most 1GiB"),
        ("--timeout=nan", "1 second or more"),
        ("--checkpoint=ftp://x", "is not a location"),
    ],
)
def test_bad_flags_are_refused(capsys, flag, message):
    assert main(["check", flag]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(40))
def test_one_slow_host_is_the_only_one_accused(seed):
    rng = random.Random(seed)
    count, size = rng.randint(4, 40), rng.choice([4, 8, 100])
    count -= count % size * (count > size)
    hosts = [Host(f"{n}", f"{n}", n // size, n % size, (n,)) for n in range(count)]
    pairs = choose_pairs(hosts)
    rounds = plan_rounds(Trial("", pair, dict) for pair in pairs)
    assert sorted(len(members) * 2 for members in rounds) == sorted(
        len({host for trial in members for host in trial.hosts}) for members in rounds
    )
    assert sum(map(len, rounds)) == len(pairs) <= max(28, 2 * count)

    figures = {
        Measure(Quantity.BANDWIDTH, ends): rng.uniform(1, 3) * (50 if a.slice == b.slice else 1)
        for a, b in pairs
        for ends in ((a, b), (b, a))
    }
    assert not find_slow(figures)
    bad = rng.choice(hosts)
    figures = {m: value / (20 if bad in m.hosts else 1) for m, value in figures.items()}
    slow = find_slow(figures)
    assert set(slow) == {measure for measure in figures if bad in measure.hosts}
    assert common_causes(figures, slow) == [bad]
