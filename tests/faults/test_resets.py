"""Connections between our roles are reset, and nothing is lost. Deaths are still noticed."""

import contextlib
import os
import random
import signal
import threading

import jax
import numpy as np
import psutil
import pytest

import resets
from byways.base.address import Address
from byways.base.topology import SliceShape
from byways.client.environment import pointed_at
from byways.protocol import bulk, reports
from byways.protocol import instructions as ins
from byways.protocol import membership as mem
from byways.transport.blocking_stream import DialedLink
from byways.transport.dialing import dial_manager
from byways.transport.secret import load_secret
from roles import Roles
from support import (
    assert_lost,
    bytes_in_use,
    free_port,
    freeze,
    heavy,
    send_fault,
    sharded,
    slice_devices,
    states,
    total,
    wait_until,
    wait_until_ready,
    worker_pid,
)

pytestmark = pytest.mark.skipif(not resets.possible(), reason="needs pidfd_getfd")
MIB = 1 << 20
NEVER = "--worker-timeout=600"
"""Whatever is noticed under this timeout was noticed by proof."""


@contextlib.contextmanager
def storm(links, pause=0.03):
    """Resets one connection after another. Yields the count for each kind of link."""
    rng, counts, over = random.Random(0), dict.fromkeys(links, 0), threading.Event()

    def strike():
        while not over.wait(rng.uniform(0, pause)):
            kind = rng.choice(list(links)) if rng.random() < 0.5 else min(links, key=counts.get)
            pids, ports = links[kind]
            if found := resets.connections(pid := rng.choice(pids), ports):
                counts[kind] += resets.reset(pid, rng.choice(found), ports)

    thread = threading.Thread(target=strike)
    thread.start()
    try:
        yield counts
    finally:
        over.set()
        thread.join()


def losses(tmp_path):
    return (tmp_path / "proxy.log").read_text().count("placed -> unplaced")


@pytest.mark.slow
def test_each_idle_link_comes_back_and_a_death_is_still_noticed(start_cluster, tmp_path):
    cluster = start_cluster(2, worker_timeout=600, elastic_slices=1)
    first, second = jax.devices()
    value = np.arange(MIB)
    kept = jax.device_put(jax.device_put(value, first), second).block_until_ready()

    def break_and_mend(pids, ports):
        count = sum(resets.reset_all(pid, ports) for pid in pids)
        assert count
        assert np.array_equal(jax.device_put(jax.device_put(value, first), second), value)
        wait_until(
            lambda: sum(len(resets.connections(pid, ports)) for pid in pids) == count,
            "the connections to be made again",
        )

    for link in resets.links_of(cluster).values():
        break_and_mend(*link)
    np.testing.assert_array_equal(kept + 1, value + 1)
    assert losses(tmp_path) == 0
    os.kill(worker_pid(cluster, 1), signal.SIGKILL)
    assert_lost(kept + 1, 1)
    wait_until_ready(cluster)


@pytest.mark.parametrize("shared_memory", ["1", heavy("0")])
def test_work_goes_on_through_a_storm_of_resets(
    start_cluster, tmp_path, monkeypatch, shared_memory
):
    monkeypatch.setenv("BYWAYS_SHARED_MEMORY", shared_memory)
    cluster, rng = start_cluster(2, log_level="info"), np.random.default_rng(0)
    here, there = (sharded(slice_devices(index)) for index in range(2))
    step = jax.jit(lambda count: count + 1, donate_argnums=0)
    count, steps, links = jax.device_put(0, here), 0, resets.links_of(cluster)
    value = np.frombuffer(rng.bytes(24 * MIB + 5), np.uint8)
    with storm(links) as counts:
        while min(counts.values()) < 15 or steps < 200:
            value = value + np.uint8(1)
            moved = jax.device_put(jax.device_put(value, here), there)
            for _ in range(50):  # An instruction that came twice, or never, would show.
                count, steps = step(count), steps + 1
            assert np.array_equal(moved, value)
            assert int(count) == steps
    assert total(jax.devices())
    assert losses(tmp_path) == 0
    assert "resumed a link" in (tmp_path / "proxy.log").read_text()
    assert "is gone" not in (tmp_path / "rm.log").read_text()
    del moved, count
    wait_until(lambda: bytes_in_use(cluster) == [0, 0], "every array to be freed")


@pytest.mark.slow
def test_a_host_callback_runs_once_however_its_link_breaks(start_cluster, processes):
    cluster = start_cluster(activate=False)
    wait_until_ready(cluster)
    script = """
        from jax.experimental import io_callback
        calls = []
        def double(x):
            calls.append(print("in call", len(calls)) or input())
            return x * 2
        f = jax.jit(lambda x: io_callback(double, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
        x = np.arange(1 << 20, dtype=np.int32)
        print("right", np.array_equal(f(f(x)), x * 4), len(calls))
    """
    client = processes.client(cluster.env | {"BYWAYS_PLUGIN": "1"}, script)
    (proxy,), ports = resets.links_of(cluster)["proxy-worker"]
    for call in range(2):
        client.wait_for(f"in call {call}")
        wait_until(lambda: len(resets.connections(proxy, ports)) == 2, "both links")
        assert resets.reset_all(proxy, ports) == 2
        client.proceed()
    assert "right True 2" in client.finish()


def port_of(worker):
    worker.wait_for("Pathways Server serving on")
    return Address.parse(worker.output.split("serving on ")[1].split()[0], 0).port


@pytest.mark.slow
def test_a_reset_during_attachment_costs_no_lease(processes):
    roles = Roles(processes)
    manager, worker = roles.manager(NEVER), roles.worker(0)
    manager.wait_for("joined")
    ports = {port_of(worker)}
    freeze(worker.pid)  # The kernel takes the connection, and nobody answers.
    proxy = roles.proxy()
    for _ in range(3):
        wait_until(lambda: resets.reset_all(proxy.process.pid, ports), "a connection to reset")
    worker.send_signal(signal.SIGCONT)
    proxy.wait_for_states("ready")
    assert manager.output.count("goes to proxy") == 1


@pytest.mark.slow
def test_a_stalled_role_keeps_its_lease_through_a_reset(processes):
    roles = Roles(processes)
    manager, worker, proxy = roles.manager(NEVER), roles.worker(0), roles.proxy()
    ports = {port_of(worker), roles.address.port}
    with pointed_at(proxy.env):
        x = jax.device_put(1).block_until_ready()
        for stalled, count in ((proxy.process, 3), (worker, 1)):
            freeze(stalled.pid)
            assert resets.reset_all(stalled.pid, ports) == count
            # The manager's knocks pile up at a port that is open, and is not served.
            wait_until(lambda pid=stalled.pid: backlog(pid) >= 3, "the manager to knock")
            stalled.send_signal(signal.SIGCONT)
            assert int(x + 1) == 2
    assert "is gone" not in manager.output
    assert "left" not in manager.output


def backlog(pid):
    found = psutil.Process(pid).net_connections("tcp")
    (port,) = (c.laddr.port for c in found if c.status == psutil.CONN_LISTEN)
    with open("/proc/net/tcp") as table:
        rows = [line.split() for line in table]
    (queues,) = (row[4] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A")
    return int(queues.split(":")[1], 16)


def test_deaths_are_noticed_by_proof(processes):
    roles = Roles(processes)
    manager = roles.manager(NEVER)
    worker, spare, proxy = roles.worker(0), roles.worker(1, "--devices=2"), roles.proxy()
    proxy.wait_for_states("ready")
    manager.wait_for("slice 1 host 0 joined")
    spare.kill()
    manager.wait_for("slice 1 host 0 is gone")
    for number, signum in enumerate((signal.SIGKILL, signal.SIGTERM), 1):
        send_fault(proxy.process.pid, signum)
        wait_until(
            lambda n=number: worker.output.count("every array is dropped") == n, "the worker"
        )
        proxy = roles.proxy()
        proxy.wait_for_states("ready")
    manager.kill()
    worker.kill()
    wait_until(lambda: states(proxy) == ["lost"], "the proxy to notice by itself")
    assert "its port refuses a new one" in proxy.process.output


def test_a_port_that_never_let_the_manager_in_proves_nothing(processes):
    roles = Roles(processes)
    manager = roles.manager("--worker-timeout=2")
    closed = Address("127.0.0.1", free_port())
    with contextlib.closing(dial_manager(roles.address, load_secret(), 10)) as link:
        link.send(
            mem.Join(mem.WorkerInfo("one", 0, 0, SliceShape(1, 1), closed, "host", 1), None, 1)
        )
        manager.wait_for("joined from")
    manager.wait_for("is gone")
    assert "no heartbeat" in manager.output and "refuses" not in manager.output


def test_a_workers_new_link_ends_the_one_that_it_gave_up(processes):
    roles = Roles(processes)
    roles.manager()
    address = Address("127.0.0.1", port_of(roles.worker(0)))
    with contextlib.ExitStack() as stack:

        def open_link(opening, *messages):
            link = stack.enter_context(contextlib.closing(DialedLink(address, load_secret(), 30)))
            for message in (opening, *messages):
                link.send(message)
            link.receive(bulk.decode_bulk if messages else reports.decode_reports)
            return link

        open_link(ins.Attach("lease", "slice 0 host 0", 60, 0, [(1, 1)]))
        old, other, new = (open_link(ins.Carry("lease", "theirs", by), bulk.Sync()) for by in "aba")
        with pytest.raises(OSError):
            old.receive(bulk.decode_bulk)
        for link in (other, new):
            link.send(bulk.Sync())
            assert link.receive(bulk.decode_bulk) == [bulk.Sync()]
