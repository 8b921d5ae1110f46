"""The page, `byways status`, the log and the metrics say the same, and it is true."""

import contextlib
import os
import signal

import pytest

import byways
from byways.observe.render import format_bytes, render_activity, render_status
from scraping import scrape
from striking import frozen, strike, strike_together, throttled, wait_until_safe
from support import free_port, wait_until, wait_until_ready, worker_pid

pytestmark = pytest.mark.slow

MIB = 1 << 20
PLUGIN = {"BYWAYS_PLUGIN": "1"}
ROWS = """
    import byways
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x"))
"""
# Its tree is large enough for the plugin to pack it, on the way up and down.
TRAIN = """
    @jax.jit
    def train_step(weights, batch):
        return [w + batch.sum() for w in weights]

    weights = jax.device_put([np.zeros(8, np.float32)] * 40)
    for _ in range(100):
        weights = train_step(weights, jax.device_put(np.ones(2, np.float32)))
        last = jax.device_get(weights)
    print("trained", last[0][0])
"""
HOLD = f"""{ROWS}
    x = jax.device_put(np.ones(4 << 20, np.float32), rows)
    if "NAME" in os.environ:
        byways.publish(os.environ["NAME"], {{"own": x + 1, "shared": x}})
    x.block_until_ready()
    print("holding")
    input()
    try:
        print("sum", np.asarray(x).sum())
    except jax.errors.JaxRuntimeError as error:
        print("error", error)
"""
COLLECTIVES = f"""{ROWS}
    import threading
    step = jax.jit(lambda x: jax.numpy.tanh(x @ x.T @ x) / x.mean())
    x = jax.device_put(np.ones((256, 256), np.float32), rows)
    (asked := threading.Thread(target=input)).start()
    while asked.is_alive():
        step(x).block_until_ready()
"""


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def repairing(logs):
    with byways.Cluster(2, 2, 2, repair=True, activate=False, log_dir=logs) as cluster:
        yield cluster


@pytest.fixture
def cluster(browser, repairing):
    wait_until_ready(repairing)
    wait_until(lambda: not repairing.status()["clients"], "earlier clients to leave")
    browser.get(repairing.status()["page_url"])
    return repairing


def shown(cluster):
    status = cluster.status()
    return " ".join(f"{render_status(status)} {render_activity(status, None)}".split())


def events(cluster, kind, count, since=0):
    def found():
        matches = [each for each in cluster.status()["events"][since:] if each["event"] == kind]
        return len(matches) >= count and matches

    return wait_until(found, f"{count} events of the kind {kind}")


def hold(processes, cluster, **variables):
    (client := processes.client(cluster.env | PLUGIN | variables, HOLD)).wait_for("holding")
    wait_until(lambda: cluster.status()["clients"][-1]["arrays"] == 1, "it to hold just one")
    return client


@pytest.mark.heavy
def test_calls_are_the_users_own_and_stay_with_their_client(browser, cluster, processes):
    before = cluster.status()
    assert "trained 200.0" in processes.client(cluster.env | PLUGIN, TRAIN).finish()
    status = cluster.status()
    assert status["builtin_dispatches"] - before["builtin_dispatches"] >= 50
    calls = before["dispatches"] + 100
    assert status["dispatches"] == scrape(cluster)["byways_dispatches_total"] == calls
    assert f"{calls} in all" in shown(cluster)
    browser.wait_for("plots", f"Dispatch\n{calls}\n")
    seconds = 'byways_client_device_seconds_total{client="0"}'
    assert scrape(cluster)[seconds] > 0

    script = "jax.jit(jax.numpy.negative)(1).block_until_ready(); print('done'); input()"
    processes.client(cluster.env, script).wait_for("done")
    programs = {each["name"]: each for each in cluster.status()["programs"]}
    first, second = programs["jit_train_step"], programs["jit_negative"]
    assert (first["client"], first["left"], first["calls"]) == (0, True, 100)
    assert first["address"] != second["address"] == cluster.status()["clients"][0]["address"]
    assert (second["client"], second["left"], second["calls"]) == (0, False, 1)
    assert scrape(cluster)[seconds] == pytest.approx(second["seconds"])
    assert f"jit_train_step {first['address']} (left) 100" in shown(cluster)
    browser.wait_for("programs", "jit_negative\t0\t1\t")
    assert f"jit_train_step\t{first['address']} (left)\t100\t" in browser.text("programs")


def assert_memory_adds_up(browser, cluster, is_right):
    def find_agreement():
        status, metrics = cluster.status(), scrape(cluster)
        memory = status["memory"]
        parts = (format_bytes(size) for size in (sum(memory.values()), *memory.values()))
        text = "hold {}: {} for clients, {} more for published arrays, and {} more".format(*parts)
        agree = (
            all(metrics[f'byways_memory_bytes{{holder="{n}"}}'] == memory[n] for n in memory)
            and text in shown(cluster)
            and f"{format_bytes(memory['copies'])} on workers" in shown(cluster)
            and text in browser.text("memory")
            and f"\t{format_bytes(memory['copies'])}\t" in browser.text("repair")
        )
        return agree and is_right(*(size / MIB for size in memory.values())) and status

    wait_until_safe(cluster)
    status = wait_until(find_agreement, "the right figures everywhere")
    memory, workers = status["memory"], status["workers"]
    assert [client["bytes_in_use"] for client in status["clients"]] == [16 * MIB] * 2
    assert status["repair"]["copy_bytes"] >= memory["copies"]
    assert all(worker["bytes_in_use"] == sum(worker["memory"].values()) for worker in workers)
    assert sum(worker["bytes_in_use"] for worker in workers) == sum(memory.values())
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    devices = [device for worker in status["workers"] for device in worker["devices"]]
    assert [device["bytes_capacity"] for device in devices] == [machine // 8] * 8


def test_repairs_name_their_clients_and_fail_with_what_was_lost(browser, cluster, processes, logs):
    name = "<b>weights</b>"
    clients = hold(processes, cluster, NAME=name), hold(processes, cluster)
    who = [f"client {c['number']} ({c['address']})" for c in cluster.status()["clients"]]
    # Each of four arrays of 16 MiB has a copy on the other slice. One of them is an alias.
    assert_memory_adds_up(browser, cluster, lambda *sizes: sizes == (32, 16, 64))

    with frozen(cluster.pids["rm"]):  # So that the repair lasts for a look.
        os.kill(worker_pid(cluster, 1), signal.SIGKILL)
        browser.wait_for("published", "32.0 MiB, being repaired")
        assert "32.0 MiB, being repaired" in shown(cluster)
        assert scrape(cluster)['byways_published{state="repairing"}'] == 1
    repaired = events(cluster, "repaired", 3)
    named = {each["detail"].partition(" lost")[0]: each["client"] for each in repaired}
    assert named == {who[0]: 0, who[1]: 1, "the published arrays": None}
    for event in repaired:
        browser.wait_for("events", f"repaired\t{event['detail']}")
        assert f"repaired slice 1: {event['detail']}" in (logs / "proxy.log").read_text()
    # The arrays that came back share no memory with each other, and may share none with a copy.
    assert_memory_adds_up(browser, cluster, lambda *mib: mib[:2] == (32, 24) and 64 <= mib[2] <= 96)

    strike_together(cluster, 0, 1)
    failed = events(cluster, "failed", 3)
    assert {each["detail"].partition(": ")[0] for each in failed} == {
        f"{who[0]} lost 1 array (16.0 MiB)",
        f"{who[1]} lost 1 array (16.0 MiB)",
        f"the published {name!r} lost 2 arrays (32.0 MiB)",
    }
    wait_until_ready(cluster)
    for event in failed:
        assert "its only copy was on slice" in event["detail"]
        browser.wait_for("events", f"failed\t{event['detail']}")
        assert (
            f"repair slice {event['slice']}: {event['detail']}" in (logs / "proxy.log").read_text()
        )
    assert (browser.count("#events .failed"), browser.count("#events .repaired")) == (3, 3)
    assert (logs / "proxy.log").read_text().count("repaired slice") == 3
    for words in ("3 repairs failed, and lost 4 arrays (64.0 MiB)", "lost with its slice"):
        assert words in browser.text("cluster") and words in shown(cluster)
    assert browser.count("b") == 0
    assert [(tree["lost"], tree["state"]) for tree in cluster.status()["published"]] == [
        (True, "lost")
    ]
    expected = {
        "byways_repair_seconds_count": 3,
        "byways_repair_failures_total": 3,
        "byways_repair_lost_arrays_total": 4,
        "byways_repair_lost_bytes_total": 64 * MIB,
        'byways_published{state="lost"}': 1,
    }
    assert expected.items() <= scrape(cluster).items()
    if path := os.environ.get("BYWAYS_REPAIR_SCREENSHOT"):
        browser.find_element("tag name", "body").screenshot(path)
    for client in clients:
        client.proceed()
        assert "error DATA_LOSS" in client.finish()


def test_a_repair_fails_once_its_timeout_has_passed(browser, start_cluster, processes, tmp_path):
    cluster = start_cluster(2, repair=True, repair_timeout=2, max_slice_restarts=0, activate=False)
    browser.get(cluster.status()["page_url"])
    client = hold(processes, cluster, NAME="weights")
    strike(cluster, 1)
    failed = events(cluster, "failed", 2)
    assert {(each["client"], each["arrays"], each["bytes"]) for each in failed} == {
        (0, 1, 16 * MIB),
        (None, 2, 32 * MIB),
    }
    for event in failed:
        assert event["detail"].endswith("nothing replaced it within --repair-timeout (2 s)")
        browser.wait_for("events", f"failed\t{event['detail']}")
        assert (
            f"could not repair slice 1: {event['detail']}" in (tmp_path / "proxy.log").read_text()
        )
    assert "lost with its slice" in browser.text("published")
    assert browser.count("#events .repaired") == cluster.status()["repair"]["repairs"] == 0
    client.proceed()
    assert "error DATA_LOSS" in client.finish()


@pytest.mark.heavy
def test_a_host_is_named_while_it_is_stopped_now_and_then_and_only_then(
    browser, cluster, processes, logs
):
    def seconds_run():
        return scrape(cluster).get('byways_client_device_seconds_total{client="0"}', 0)

    def slow():
        return [(w["slice"], w["host"]) for w in cluster.status()["workers"] if w["slow"]]

    since, client = len(cluster.status()["events"]), processes.client(cluster.env, COLLECTIVES)
    wait_until(lambda: cluster.status()["clients"] and seconds_run() > 3, "undisturbed work")
    for index, host, share, cycle in ((0, 1, 0.3, 0.2), (1, 0, 0.5, 1)):
        with throttled(worker_pid(cluster, index, host), share, cycle):
            assert wait_until(slow, "a name") == [(index, host)]
            browser.wait_for("trouble", f"Slice {index} host {host} is slow")
            assert "it is stopped about" in browser.text(f"slice-{index}")
            assert f"Slice {index} host {host} (" in shown(cluster)
            assert scrape(cluster)[f'byways_slow_host{{host="{host}",slice="{index}"}}'] > 1
            assert f"slice {index} host {host} is slow" in (logs / "proxy.log").read_text()
        wait_until(lambda: not slow(), "it to recover")
    client.proceed()
    client.finish()
    ended = cluster.status()["time"]
    wait_until(lambda: cluster.status()["time"] > ended + 5, "the workers' last reports")
    assert [e["event"] for e in cluster.status()["events"][since:]] == ["slow", "recovered"] * 2


def test_copy_says_whether_it_has_copied(browser, cluster):
    def permit(setting):
        for name in ("clipboard-write", "clipboard-read"):
            options = {"permission": {"name": name}, "setting": setting}
            browser.execute_cdp_cmd("Browser.setPermission", options)

    # The button's answer lasts only for some seconds, so the page keeps each.
    browser.wait_for("connect", "export")
    browser.execute_script(
        """const button = document.getElementById("copy"); window.answers = [];
        new MutationObserver(() => answers.push(button.textContent))
            .observe(button, {childList: true})"""
    )

    def click(answer):
        browser.find_element("id", "copy").click()
        wait_until(lambda: answer in browser.execute_script("return answers"), repr(answer))

    with contextlib.ExitStack() as stack:
        stack.callback(browser.execute_cdp_cmd, "Browser.resetPermissions", {})
        permit("granted")
        click("Copied")
        copied = browser.execute_script("return navigator.clipboard.readText()")
        assert copied == browser.text("connect")
        permit("denied")
        click("Not allowed: copy the selection")
        assert browser.execute_script("return getSelection().toString()").strip() == copied


def test_a_detached_client_says_for_how_long(browser, start_cluster, processes):
    cluster, port = start_cluster(client_timeout=3, activate=False), free_port()
    relay = processes.byways("connect", f"--target={cluster.address}", f"--port={port}")
    relay.wait_for("export")
    target = {"JAX_BACKEND_TARGET": f"grpc://127.0.0.1:{port}"}
    processes.client(cluster.env | target, "jax.devices(); print('in'); input()").wait_for("in\n")
    browser.get(cluster.status()["page_url"])
    with frozen(relay.pid):
        browser.wait_for("clients", "detached for ")
        first = browser.text("clients")
        wait_until(lambda: browser.text("clients") != first, "the time to go on")
        seconds = int(browser.text("clients").split("detached for ")[1].split(" s\t")[0])
        assert 0 < seconds <= cluster.status()["clients"][0]["detached_seconds"]
        assert "detached for " in shown(cluster)
    browser.wait_for("clients", "\tconnected\t")


def test_resume_shows_what_was_skipped_and_the_age_of_the_snapshot(browser, processes, tmp_path):
    script = """
    step, x = jax.jit(lambda x: x + 1), jax.device_put(np.zeros(256, np.float32))
    for _ in range({}):
        x = step(x)
    print("got", np.asarray(x)[0])
    """

    def run(cluster, steps):
        assert f"got {steps}.0" in processes.client(cluster.env, script.format(steps)).finish()
        wait_until(lambda: cluster.status()["resume"]["saved_calls"] == steps, "a snapshot")
        return format_bytes(cluster.status()["resume"]["saved_bytes"])

    with byways.Cluster(resume=tmp_path / "run", activate=False) as cluster:
        browser.get(cluster.status()["page_url"])
        browser.wait_for("resume", "0\t0\t0\t0\tnone yet")
        assert "has no snapshot yet" in shown(cluster)
        began = cluster.status()["time"]
        size = run(cluster, 20)
        browser.wait_for("resume", f"0\t0\t20\t20\t{size}\t")
        saved = cluster.status()["time"]
    with byways.Cluster(resume=tmp_path / "run", activate=False) as cluster:
        earliest, status, latest = (cluster.status() for _ in range(3))
        age = status["resume"]["saved_seconds_ago"]
        assert earliest["time"] - saved <= age <= latest["time"] - began
        browser.get(status["page_url"])
        browser.wait_for("resume", f"0\t0\t0\t20\t{size}\t")
        assert " ago" in browser.text("resume") and "after 20 calls, from " in shown(cluster)
        size = run(cluster, 25)
        browser.wait_for("resume", f"20\t0\t5\t25\t{size}\t")
        assert "The first call that was not there is call 21 (jit__lambda)" in browser.text(
            "resume"
        )
        assert "skipped 20 calls, and made 5 others" in shown(cluster)
        if path := os.environ.get("BYWAYS_RESUME_SCREENSHOT"):
            browser.find_element("tag name", "body").screenshot(path)
