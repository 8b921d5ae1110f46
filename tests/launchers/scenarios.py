"""What must hold on every engine. Each engine's tests call these."""

import json
import os
import re
import shlex
import sys

import pytest

import users
from launchers.sites import AWKWARD, eventually
from support import BYWAYS, ROOT, client_command, wait_until

SUM = client_command("""
    x = jax.device_put(np.arange(8.0), jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x")))
    print("sum", float(x.sum()), "on", jax.device_count(), "devices")
""")


def run_the_demo(site):
    demo = [sys.executable, ROOT / "examples/train_transformer.py", "--steps=10"]
    done = site.job("submit", "--name=demo", "--slices=2", "--hosts=2", "--wait", "--", *demo)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0]
    assert "'data': 2, 'model': 2" in done.stdout
    report = site.report("demo")
    assert (report["status"], report["exit_code"]) == ("Succeeded", 0)
    assert report["completed"] >= report["created"]
    site.wait_until_released("demo")
    logs = site.job("logs", "demo").stdout
    assert re.search(r"^\[rm\] .*2/2 Pathways Slices Now Ready", logs, re.M)
    assert re.search(r"^\[proxy\] .*IFRT proxy server started with status OK", logs, re.M)
    assert site.job("logs", "demo", "--main-only").stdout == done.stdout


def fail_with_awkward_text(site, restarts):
    """Text arrives unchanged, the exit code comes back, and each restart runs the command."""
    script = "import json, os, sys; print(json.dumps([sys.argv[1], os.environ['TEXT']]))"
    command = f"{shlex.join([sys.executable, '-c', script, AWKWARD])}\nexit $((3 + 4))"
    flags = [f"--env=TEXT={AWKWARD}", f"--max-restarts={restarts}", f"--command={command}"]
    done = site.job("submit", "--name=text", "--wait", *flags, status=7)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert lines == [[AWKWARD, AWKWARD]] * (restarts + 1)
    report = site.report("text")
    assert (report["status"], report["exit_code"], report["restarts"]) == ("Failed", 7, restarts)
    assert "text" in site.job("list", "--status=FAILED").stdout
    assert "text" not in site.job("list", "--status=running").stdout
    site.wait_until_released("text")


def serve_only_the_owner(site, processes, *target, drop=lambda connect: None):
    """For a headless workload of two devices. `target` is its name, and flags of `connect`."""
    connect = site.start(processes, "connect", *target)
    connect.wait_for("export IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS=true")
    variables = re.findall(r"^export (.*)", connect.output, re.M)
    address = re.search(r"grpc://(.*)", connect.output)[1]
    assert "sum 28.0" in site.run("env", *variables, *SUM).stdout
    # The link is up by now, and so is every program that carries it.
    assert users.listening_ports(connect.pid) == {int(address.rpartition(":")[2])}
    if os.geteuid() == 0:
        visit = users.visit(users.OTHER, address)
        users.assert_refused(site.run("env", *variables, *visit).stdout, connect, owner=0)
    drop(connect)
    assert "sum 28.0" in site.run("env", *variables, *SUM).stdout
    connect.terminate()
    connect.wait(30)


def serve_clients(site, processes, *flags, drop=lambda connect: None):
    """Leaves the workload `served` running."""
    site.job("submit", "--name=served", "--headless", "--devices=2", *flags)
    assert "exists" in site.job("submit", "--name=served", "--headless", status=1).stderr
    assert "sum 28.0 on 2 devices" in site.run(*BYWAYS, "connect", "served", "--", *SUM).stdout
    assert site.report("served")["status"] == "Running"
    site.run(*BYWAYS, "connect", "served", "--", "sh", "-c", "exit 9", status=9)
    serve_only_the_owner(site, processes, "served", drop=drop)
    worker = site.job("logs", "served", "--component=worker-0-0").stdout
    assert "Pathways Server serving on" in worker and not worker.startswith("[")


def cancel(site, name):
    site.job("cancel", name)
    site.wait_until_released(name)
    report = site.report(name)
    assert report is None or report["status"] == "Cancelled"


LAST_CHECKPOINT = client_command("""
    import pathlib, signal, sys

    folder, asked = pathlib.Path(sys.argv[1]), []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(time.monotonic()))
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    weights = jax.device_put(np.arange(8), rows)
    (folder / "training").write_text(str(weights.sum()))
    while not asked or time.monotonic() < asked[0] + 8:
        assert (weights + 1).sum() == 36
        time.sleep(0.2)
    (folder / "saved").write_text(f"{np.asarray(weights)} after {len(asked)} signal")
""")


def save_when_cancelled(site, folder, *flags):
    """The save uses the devices for 8 s. The trainer's shell dies of the signal at once."""
    command = f"--command={shlex.join([*map(str, LAST_CHECKPOINT), str(folder)])}; true"
    site.job("submit", "--name=saver", "--termination-grace=600", command, *flags)
    wait_until((folder / "training").exists, "training to begin", 150)
    cancel(site, "saver")
    assert (folder / "saved").read_text() == "[0 1 2 3 4 5 6 7] after 1 signal"


def lose_a_slice_while_training(site, processes, hosts, fault, repair=lambda: None):
    pytest.importorskip("pathwaysutils")
    training = [sys.executable, ROOT / "examples/elastic_training.py", "--steps=1000000"]
    flags = ["--slices=2", f"--hosts={hosts}", "--elastic-slices=1", "--worker-timeout=6"]
    site.job("submit", "--name=elastic", *flags, "--", *training)
    follower = site.start(processes, "job", "logs", "elastic", "--main-only", "--follow")

    def trains_on(*counts):
        assert follower.poll() is None, follower.output
        seen = "".join(re.findall(r"slices (\d)\n", follower.output))
        return re.search(".*".join(map(str, counts)), seen)

    eventually(lambda: trains_on(2), "training to begin", 150)
    fault()
    eventually(lambda: trains_on(2, 1), "training to go on without the slice", 90)
    assert site.report("elastic")["status"] == "Running"
    repair()
    eventually(lambda: trains_on(2, 1, 2), "the slice to return", 150)
    cancel(site, "elastic")
    follower.wait(60)


COUNTING = client_command("""
    spread = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    step = jax.jit(lambda x, batch: (x * 3 + batch) % 1009, donate_argnums=0)
    expected = np.arange(8)
    x = jax.device_put(expected, spread)
    for number in range(10**6):
        batch = np.arange(8) + number
        x, expected = step(x, batch), (expected * 3 + batch) % 1009
        np.testing.assert_array_equal(x, expected)
        print("right at step", number, flush=True)
        time.sleep(0.1)
""")


def preempt_and_suspend(site, processes, scratch, preempt, holds_slices, *flags):
    """A plain loop, which checks every value, outlives both."""
    flags = ["--slices=2", "--repair", f"--scratch={scratch}", *flags]
    site.job("submit", "--name=kept", *flags, "--", *COUNTING)
    follower = site.start(processes, "job", "logs", "kept", "--main-only", "--follow")

    def steps():
        assert follower.poll() is None, follower.output
        return follower.output.count("right at step")

    def goes_on():
        before = steps()
        wait_until(lambda: steps() > before + 20, "more steps", 150)

    goes_on()
    preempt()
    eventually(lambda: "slice 1: placed -> unplaced" in site.job("logs", "kept").stdout, "a loss")
    goes_on()
    logs = site.job("logs", "kept").stdout
    assert "has a preemption notice" in logs and "with 0 calls replayed" in logs, logs

    assert holds_slices()
    for _ in range(2):
        assert "holds no slice" in site.job("suspend", "kept").stderr
    assert not holds_slices()
    assert site.report("kept")["status"] == "Suspended"
    for _ in range(2):
        site.job("resume", "kept")
    goes_on()
    report = site.report("kept")
    assert (report["status"], report["restarts"]) == ("Running", 0)
    cancel(site, "kept")
    follower.wait(60)
    assert re.search("no workload|not running", site.job("resume", "kept", status=1).stderr)


def resize(site, processes, name, grow=("--slices=2",), sizes=(1, 2)):
    """For a headless workload of one slice. `sizes` are its devices before and after `grow`."""
    script = """
        kept = [jax.device_put(np.arange(4), device) for device in jax.devices()]
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        print("sees", int(jax.device_put(np.ones(len(kept)), rows).sum()))
        input()
        for x in kept[:1], kept[-1:]:
            try:
                print("has", (x[0] + 1).sum())
            except jax.errors.JaxRuntimeError as error:
                print(error)
    """

    def client(devices):
        started = site.start(processes, "connect", name, "--", *client_command(script))
        started.wait_for(f"sees {devices}", 120)
        return started

    early = client(sizes[0])
    site.job("resize", name, *grow)
    late = client(sizes[1])
    assert site.report(name)["slices"] == 2
    site.job("resize", name, "--slices=1")
    last = client(sizes[0])
    for each in (early, late, last):
        each.proceed()
    assert early.finish().count("has 10") == last.finish().count("has 10") == 2
    assert late.finish().count("has 10") == 1 and "removed by `byways job resize`" in late.output
    assert [site.report(name)[key] for key in ("status", "slices")] == ["Running", 1]
