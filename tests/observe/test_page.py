"""The status page, in headless Chromium. `BYWAYS_SCREENSHOT=docs/status.png` keeps a picture."""

import contextlib
import json
import os
import re
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from byways.client.environment import client_variables
from striking import strike
from support import (
    TOKEN,
    assert_lost,
    endless,
    free_port,
    freeze,
    running,
    sharded,
    slice_devices,
    wait_until,
    wait_until_ready,
    worker_pid,
)

OVERFLOWING = """return [...document.querySelectorAll("body, section > div, td")]
    .filter((n) => n.scrollWidth > n.clientWidth + 1
        || n.getBoundingClientRect().right > innerWidth)
    .map((n) => n.id || n.tagName)"""


@contextlib.contextmanager
def training(devices):
    def train():
        x = jax.device_put(np.ones((2048, 1024), np.float32), sharded(devices, "x"))
        while not done.is_set():
            x = train_step(x)
            assert float(x[0, 0]) == 1

    @jax.jit
    def train_step(x):
        return x / x.mean()

    done, thread = threading.Event(), threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
def test_the_page_follows_a_loss_and_a_return(browser, start_cluster):
    cluster = start_cluster(3, 2, 2, elastic_slices=1, device_memory="32MiB")
    url = cluster.status()["page_url"]
    browser.get(url)
    browser.wait_for("health", "3 of 3 slices ready")
    browser.wait_for("clients", "No client")

    x = jax.device_put(np.ones(6 << 20, np.float32), sharded(slice_devices(1), "x"))
    copies = [jax.device_put(x, sharded(slice_devices(n), "x")) for n in (0, 2)]
    jax.device_put(x.addressable_shards[0].data, slice_devices(1)[3]).block_until_ready()
    browser.wait_for("slice-1", "12.0 MiB")
    browser.wait_for("clients", "72.0 MiB")

    with training(slice_devices(0)):
        os.kill(worker_pid(cluster, 2), signal.SIGKILL)
        browser.wait_for("events", "after its loss")
        assert_lost(copies[1], 2)
        stuck = endless(slice_devices(2))(np.ones(4))
        late = jax.jit(jnp.negative)(jax.device_put(stuck, sharded(slice_devices(2)[::-1], "x")))
        browser.wait_for("work", "waiting for argument 0")
        assert "jit_loop" in browser.text("work") and not late.is_ready()
        wait_until(lambda: "none yet" not in browser.text("plots"), "every kind of latency")
        wait_until(lambda: browser.count("#plots rect.bar") >= 7, "their bars")

        freeze(cluster.pids["rm"])  # So that the slice stays lost for a look.
        os.kill(worker_pid(cluster, 1, 1), signal.SIGKILL)
        browser.wait_for("slice-1", "Lost because host 1")
        assert browser.text("health") == "2 of 3 slices ready"
        assert browser.count("#timeline rect.lost") == 2
        if path := os.environ.get("BYWAYS_SCREENSHOT"):
            browser.find_element("tag name", "body").screenshot(path)
        os.kill(cluster.pids["rm"], signal.SIGCONT)
        browser.wait_for("health", "3 of 3 slices ready")

    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [e["params"]["request"] for e in events if e["method"] == "Network.requestWillBeSent"]
    asked = [request for request in asked if request["url"].startswith("http")]
    assert asked and all(r["url"].startswith(url) and r["method"] == "GET" for r in asked)
    cluster.stop()
    browser.wait_for("trouble", "does not answer")


@pytest.mark.slow
def test_a_token_is_asked_for_and_names_stay_text(browser, start_cluster, processes):
    token, markup = "a-token-of-some-length", "<img src=x onerror=alert(1)>"
    cluster = start_cluster(token=token, activate=False)
    script = f"""
    from jax.experimental import colocated_python
    def nap(x):
        time.sleep(600)
    nap.__name__ = nap.__qualname__ = {markup!r}
    x = jax.device_put(1)
    spec = jax.ShapeDtypeStruct((), x.dtype, sharding=x.sharding)
    call = colocated_python.colocated_python(nap).specialize(out_specs_fn=lambda _: spec)
    call(jax.device_put(x, jax.devices()[0])).block_until_ready()
    """
    processes.client(cluster.env | {"BYWAYS_PLUGIN": "1"}, script)
    browser.get(cluster.status()["page_url"])
    browser.wait_for("health", "needs a token")
    field = browser.find_element("id", "token")
    field.send_keys("wrong\n")
    browser.wait_for("trouble", "not this proxy's token")
    field.clear()
    field.send_keys(f"{token}\n")
    browser.wait_for("work", markup)
    assert browser.count("img") == 0 and token not in browser.current_url


@pytest.mark.slow
def test_the_page_shows_a_repair_and_the_time_that_it_cost(browser, start_cluster):
    cluster = start_cluster(2, repair=True)
    x = jax.device_put(np.arange(4), sharded(jax.devices(), "x"))
    browser.get(cluster.status()["page_url"])
    browser.wait_for("repair", "Time lost")
    strike(cluster, 1)
    assert (x + 1).tolist() == [1, 2, 3, 4]
    browser.wait_for("events", " replayed")
    browser.wait_for("repair", f"1\t{cluster.status()['repair']['seconds_lost']:.1f} s")


@pytest.mark.slow
def test_a_newcomer_sees_how_to_connect_and_what_has_run(browser, start_cluster):
    cluster = start_cluster(hosts=2)
    browser.get(cluster.status()["page_url"])
    browser.wait_for("about", "2 cpu devices")
    exports = [
        f"export {name}={value}" for name, value in client_variables(cluster.address).items()
    ]
    assert browser.text("connect").splitlines() == exports

    x = jax.device_put(np.ones(4096, np.float32)).block_until_ready()
    browser.wait_for("slice-0", "device 0: 16.0 KiB of ")
    assert browser.width(".device .meter > div") < browser.width(".device .meter") / 100

    def step(x):
        return x + 1

    step.__name__ = name = "a_name_of_sixty_four_characters_" + "x" * 32
    step = jax.jit(step)
    for _ in range(43):
        x = step(x).block_until_ready()
    browser.wait_for("programs", f"jit_{name}\t0\t43\t")
    assert "one, of " in browser.text("plots").split("Compilation")[1].split("Host to")[0]

    try:
        for width in (1000, 390):
            metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
            assert browser.execute_script(OVERFLOWING) == []
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    browser.execute_script("getSelection().selectAllChildren(document.querySelector('.name'))")
    jnp.negative(x).block_until_ready()
    browser.wait_for("plots", "mean ")
    assert browser.execute_script("return getSelection().toString()") == f"jit_{name}"
    browser.execute_script("getSelection().removeAllRanges()")
    browser.wait_for("programs", "jit_negative")


@pytest.mark.slow
def test_a_frozen_host_is_a_warning_and_then_a_whole_outage(browser, start_cluster):
    cluster = start_cluster(2, elastic_slices=1, worker_timeout=9, max_slice_restarts=1)
    x, pid = jnp.ones(8, device=sharded(jax.devices(), "x")), worker_pid(cluster, 1)
    browser.get(cluster.status()["page_url"])
    browser.wait_for("clients", "32 B")
    freeze(pid)
    browser.wait_for("trouble", "Slice 1 host 0 does not answer")
    assert browser.count("#health.waiting") and "16 B (partial)" in browser.text("clients")
    wait_until(lambda: cluster.status()["events"][-1]["event"] == "silent", "an event")
    os.kill(pid, signal.SIGCONT)
    browser.wait_for("events", "s of silence")
    assert browser.count("#health.ready") and x.sum() == 8

    freeze(pid)
    browser.wait_for("events", "after its loss")
    assert float(re.search(r"(\S+) s after its loss", browser.text("events"))[1]) > 7
    os.kill(worker_pid(cluster, 1), signal.SIGKILL)
    browser.wait_for("slice-1", "will not return: it has used --max-slice-restarts 1")


@pytest.mark.slow
@pytest.mark.heavy
def test_a_long_history_through_a_tunnel_that_then_closes(browser, start_cluster, processes):
    cluster, port = start_cluster(8, elastic_slices=8, token=TOKEN, activate=False), free_port()
    while not (status := cluster.status())["events_dropped"]:
        for worker in status["workers"]:
            os.kill(worker["pid"], signal.SIGKILL)
        wait_until(lambda: not running(w["pid"] for w in status["workers"]), "them to end")
        wait_until(lambda: cluster.status()["events"] != status["events"], "the losses")
        wait_until_ready(cluster)
    flags = f"--target={cluster.address}", f"--port={port}"
    tunnel = processes.byways("connect", *flags, env={"BYWAYS_TOKEN": TOKEN})
    tunnel.wait_for("export")
    browser.get(f"http://127.0.0.1:{port}/")
    browser.wait_for("events", "older event")
    assert browser.count("#events tr") == 1 + 200
    assert f"grpc://127.0.0.1:{port}" in browser.text("connect")
    assert time.strftime("%Y-") in browser.text("events")
    assert "waiting for workers" in browser.text("timeline")
    tunnel.terminate()
    browser.wait_for("trouble", time.strftime("Last seen %Y-"))
