import json
import math
import os
import pty
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from byways.base.address import Address
from byways.protocol.readings import BOUNDS, Histogram
from byways.transport.owner import ask_kernel, search_tables
from roles import Roles
from scraping import get, scrape
from support import (
    BYWAYS,
    ROOT,
    endless,
    free_port,
    sharded,
    slice_devices,
    template_of,
    total,
    wait_until,
    wait_until_ready,
    worker_pid,
)

TOKEN, MONITOR = "a-token-of-some-length", "another-that-only-looks"
MIB = 1 << 20


def test_each_metric_counts_what_happened(start_cluster, tmp_path):
    def grown():
        before, last[0] = last[0], scrape(cluster)
        changes = {name: value - before.get(name, 0) for name, value in last[0].items()}
        timed = re.compile("_bucket|byways_slice_seconds_total")
        return {
            name: change for name, change in changes.items() if change and not timed.search(name)
        }

    cluster = start_cluster(
        hosts=2, devices=2, scratch=tmp_path / "scratch", device_memory="1GiB", repair=False
    )
    devices = jax.devices()
    last = [scrape(cluster)]
    assert last[0]['byways_device_memory_limit_bytes{device="3",host="1",slice="0"}'] == 1 << 30

    x = jax.device_put(np.ones(MIB, np.uint8), devices[1]).block_until_ready()
    change = grown()
    assert change.pop('host_to_device_transfer_latencies_sum{slice="0"}') > 0
    assert change == {
        'host_to_device_transfer_latencies_count{slice="0"}': 1,
        'byways_transfer_bytes_total{kind="host_to_device",slice="0"}': MIB,
        'byways_device_memory_bytes{device="1",host="0",slice="0"}': MIB,
        'byways_client_memory_bytes{client="0"}': MIB,
        'byways_memory_bytes{holder="clients"}': MIB,
    }

    assert last[0]['byways_slice_seconds_total{activity="uploads",slice="0"}'] > 0

    y = jax.device_put(x, devices[2]).block_until_ready()
    assert np.asarray(y).all()
    sent = 'dcn_transfer_latencies_count{kind="within_slice",slice="0"}'
    fetched = 'device_to_host_transfer_latencies_count{slice="0"}'
    wait_until(lambda: scrape(cluster)[sent] == scrape(cluster)[fetched] == 1, "both timings")
    assert grown()['byways_transfer_bytes_total{kind="device_to_host",slice="0"}'] == MIB

    spread = jax.device_put(np.ones(4), sharded(devices, "x"))
    options = {"xla_cpu_enable_fast_min_max": False, "xla_cpu_use_xnnpack": False}
    for _ in range(5):
        add_up = jax.jit(lambda x: x.sum(), compiler_options=options)
        jax.block_until_ready([add_up(spread) for _ in range(2)])
    change = grown()
    assert change["byways_dispatches_total"] == 10
    assert change['collective_end_to_end_latencies_count{slice="0"}'] == 20  # On each host.
    assert change["byways_compile_cache_misses_total"] == 1
    assert change['byways_compile_cache_hits_total{cache="memory"}'] == 4
    assert change['byways_compile_seconds_sum{origin="compiled"}'] > 0

    documented = (ROOT / "docs" / "monitoring.md").read_text()
    lines = get(cluster.status()["metrics_url"])[1].splitlines()
    assert [line for line in lines if "# TYPE" in line and line.split()[2] not in documented] == []


def test_work_that_runs_and_waits_is_named(start_cluster, processes):
    cluster = start_cluster(slices=2, hosts=2)
    step = endless(slice_devices(0))
    stuck = step(step(np.ones(2)))
    waiting = jax.jit(jnp.negative)(jax.device_put(stuck, sharded(slice_devices(1), "x")))

    def both():
        work = cluster.status()["work"]
        states = [(w["program"], w["slices"], w["queued"], w["waiting_for"]) for w in work]
        return states == [
            ("jit_loop", [0], 2, None),
            (
                "jit_negative",
                [1],
                1,
                "argument 0 on slice 1 host 0: data is due from slice 0 host 0",
            ),
        ]

    wait_until(both, "one program to run, and another to wait for it")
    assert scrape(cluster)['byways_queue_depth{slice="0"}'] == 2
    output = processes.byways("status", env=cluster.env).finish()
    assert "jit_loop" in output and "waiting for argument 0" in output and not waiting.is_ready()


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Debian's prometheus")
@pytest.mark.slow
def test_prometheus_scrapes_through_a_loss(start_cluster, processes, tmp_path, monkeypatch):
    monkeypatch.setenv("BYWAYS_MONITOR_TOKEN", MONITOR)
    cluster, port = start_cluster(slices=2, hosts=2, elastic_slices=1), free_port()
    url = urllib.parse.urlsplit(cluster.status()["metrics_url"])
    job = {"job_name": "byways", "scrape_interval": "500ms", "metrics_path": url.path}
    job |= {
        "static_configs": [{"targets": [url.netloc]}],
        "authorization": {"credentials": MONITOR},
    }
    (config := tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"]
    prometheus = processes.start("prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}")
    prometheus.wait_for("Server is ready")

    def query(expression):
        arguments = urllib.parse.urlencode({"query": expression})
        answer = json.loads(get(f"http://127.0.0.1:{port}/api/v1/query?{arguments}")[1])
        return [float(row["value"][1]) for row in answer["data"]["result"]]

    wait_until(lambda: query("up") == [1], "the first scrape")
    assert total(jax.devices())
    assert jax.device_put(jax.device_put(7, slice_devices(1)[0]), slice_devices(0)[0]) == 7
    for name in ("dcn", "host_to_device", "device_to_host", "collective_end_to_end"):
        name += "_latencies" if "collective" in name else "_transfer_latencies"
        median = f"histogram_quantile(0.5, sum by (le) ({name}_bucket))"
        wait_until(lambda median=median: 0 < query(median)[0] < 60, f"a median of {name}")

    os.kill(worker_pid(cluster, 1), signal.SIGKILL)
    wait_until(lambda: query("byways_slice_recovery_seconds_count") == [1], "the recovery")
    assert query("byways_slice_losses_total") == [0, 1]
    assert query('dcn_transfer_latencies_count{kind="between_slices",slice="1"}') == [1]
    assert query("max(resets(collective_end_to_end_latencies_count[5m]))") == [0]
    assert query("min_over_time(up[5m])") == [1]
    text = get(url.geturl())[1]
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_probes_follow_the_slices(processes):
    roles = Roles(processes)
    roles.manager()
    proxy = roles.proxy()

    def probes():
        return [get(f"http://{proxy.address}/{name}")[0] for name in ("healthz", "readyz")]

    assert probes() == [200, 503]
    worker = roles.worker(0)
    wait_until(lambda: probes() == [200, 200], "readiness")
    worker.kill()
    wait_until(lambda: probes() == [200, 503], "the loss")


@pytest.mark.slow
def test_probes_need_no_token_and_the_monitor_only_looks(start_cluster, monkeypatch):
    monkeypatch.setenv("BYWAYS_MONITOR_TOKEN", MONITOR)
    base = f"http://{start_cluster(token=TOKEN, activate=False).address}"
    assert [get(f"{base}/{path}")[0] for path in ("healthz", "readyz", "")] == [200] * 3
    for path in ("metrics", "status", "status/live", "reach", "scratch"):
        codes = [get(f"{base}/{path}", token)[0] for token in (None, TOKEN[::-1], MONITOR, TOKEN)]
        assert codes == [401, 401, 200, 200]
    assert get(f"{base}/chaos", MONITOR, b"{}")[0] == 403


@pytest.mark.slow
def test_watch_follows_a_loss_in_a_terminal_and_a_pipe(start_cluster, processes):
    cluster = start_cluster(elastic_slices=1, activate=False)
    piped = processes.byways("status", "--watch=0.1", env=cluster.env)
    ours, theirs = pty.openpty()
    env = os.environ | cluster.env | {"LINES": "40", "COLUMNS": "200"}
    with subprocess.Popen([*BYWAYS, "status", "--watch"], stdout=theirs, env=env) as shown:
        try:
            piped.wait_for("1/1 slices ready")
            (template := template_of(cluster)).suspend()  # A replacement could come unseen.
            os.kill(worker_pid(cluster, 0), signal.SIGKILL)
            piped.wait_for("0/1 slices ready")
            template.resume()
            wait_until_ready(cluster)
            screen = b""
            while b"after its loss" not in screen:
                screen += os.read(ours, 1 << 16)
        finally:
            shown.send_signal(signal.SIGINT)
            os.close(theirs)
    os.close(ours)
    assert screen.startswith(b"\x1b[H") and shown.returncode == 128 + signal.SIGINT
    cluster.stop()
    piped.wait_for("no cluster answers")
    assert "\x1b" not in piped.output and "after its loss" in piped.output


def test_samples_land_in_the_same_buckets_together_as_one_by_one():
    rng = random.Random(0)
    for _ in range(100):
        values = [rng.choice([10 ** rng.uniform(-6, 4), rng.choice(BOUNDS)]) for _ in range(40)]
        singly, together = Histogram(), Histogram.of(values)
        for value in values:
            singly.observe(value)
        assert (together.counts, together.seconds) == (singly.counts, pytest.approx(singly.seconds))


def test_a_quantile_is_in_the_bucket_of_the_true_one():
    rng = random.Random(0)
    for _ in range(300):
        values = sorted(10 ** rng.uniform(-6, 3) for _ in range(rng.randrange(1, 50)))
        histogram, other, fraction = Histogram(), Histogram(), rng.random()
        for value in values:
            rng.choice([histogram, other]).observe(value)
        histogram.add(other)
        true = values[math.ceil(fraction * len(values)) - 1]
        low = max(bound for bound in (0, *BOUNDS) if bound < true)
        assert low <= histogram.quantile(fraction) <= min(b for b in BOUNDS if b >= true)


@pytest.mark.parametrize("find", [ask_kernel, search_tables])
def test_both_ways_to_find_a_connections_user(find, processes):
    user = os.geteuid() or 65534
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = f"""
import os, socket, encodings.idna
os.setuid({user})
with socket.create_connection({listener.getsockname()}):
    input()
"""
        client = processes.start(sys.executable, "-c", script)
        accepted, peer = listener.accept()
        with accepted:
            assert find(Address(*peer), Address.of(accepted)) == user
            client.proceed()
            client.finish()
            assert find(Address(*peer), Address.of(accepted)) is None
