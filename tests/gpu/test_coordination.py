"""A GPU worker's coordination service against jaxlib's real client, and the order of launches."""

import contextlib
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import jax
import pytest
from jaxlib import _jax

from byways.base.errors import FailureError
from byways.ifrt import ifrt_pb2 as pb
from byways.platforms.cuda.coordination import MAX_GANGS, Coordinator
from byways.platforms.cuda.incarnations import Incarnations, SharedIncarnations
from byways.platforms.keyvalues import KeyValues
from byways.worker.services.launch_order import LaunchOrder
from support import wait_until

DEVICES = [2, 1, 3]
CONNECTED = 3  # A task's state.


def nccl_key(incarnation):
    clique = f"devices=[0,2]; communication_id=0; incarnations=[{incarnation}]"
    return f"cuda:root_process: 0; clique: {clique}"


def relayed_key(incarnation):
    """Hosts with different numbers of GPUs would disagree on the root's number."""
    return nccl_key(incarnation).replace("root_process: 0; ", "")


class Gang(KeyValues):
    def __init__(self):
        self.sent, self.asked = {}, queue.SimpleQueue()
        super().__init__(self.sent.__setitem__, self.asked.put)


class TaskWatcher:
    """Follows `WatchTasks` as a GPU client does, which tells nobody what it learns or aborts."""

    def __init__(self, address):
        self._channel = grpc.insecure_channel(address)
        self.alive, self.aborted = set(), []

    def run(self):
        watch = self._channel.unary_unary(
            "/xla.coordination.CoordinationService/WatchTasks",
            pb.WatchTasksRequest.SerializeToString,
            pb.WatchTasksResponse.FromString,
        )
        version, before = -1, None
        with self._channel, contextlib.suppress(grpc.RpcError):
            while True:
                response = watch(pb.WatchTasksRequest(version_number=version))
                version, tasks = response.version_number, response.task_state
                for old, new in zip(before or tasks, tasks, strict=True):
                    assert old.task_id == new.task_id
                    if old.state == CONNECTED and old != new:
                        self.aborted.append(old.incarnation)
                self.alive, before = {t.incarnation for t in tasks if t.state == CONNECTED}, tasks


@pytest.fixture
def coordinator():
    coordinator = Coordinator([range(n * 2048, n * 2048 + size) for n, size in enumerate(DEVICES)])
    coordinator.watcher = TaskWatcher(coordinator.address)
    (thread := threading.Thread(target=coordinator.watcher.run)).start()
    yield coordinator
    coordinator.close()
    thread.join()


def store_of(coordinator):
    return _jax.get_distributed_runtime_client(coordinator.address, 0, use_compression=False)


def test_a_launch_gets_its_own_gangs_incarnation(coordinator):
    store = store_of(coordinator)
    for incarnation, hosts in ((1 << 56, [0, 2]), (7, [0, 1])):
        coordinator.launching = incarnation
        assert store.get_live_nodes(hosts) == dict.fromkeys(hosts, incarnation)
    assert store.get_live_nodes([]) == {}


class OneMapClient:
    """The GPU client before jaxlib 0.12.1, and its store. It notes each race for its map."""

    def __init__(self):
        self.launching = self.answer = self.map = self.races = 0
        self.hosts, self._inside = [0, 1], {}

    def get_live_nodes(self, hosts):
        self.answer = self.launching if hosts else 0

    def execute_sharded(self, arguments):
        own = threading.get_ident()
        self._inside[own] = answer = self.answer
        self.map = answer or self.map
        time.sleep(0.0002)
        inside = list(self._inside.values())
        self.races += len(inside) > 1 and any(inside)
        del self._inside[own]
        return self.map


@pytest.mark.parametrize("guarded", [True, False])
def test_launches_on_other_gpus_never_meet_one_that_sets_the_clients_map(guarded):
    client, done = OneMapClient(), threading.Event()
    incarnations = Incarnations(client, client)
    if guarded:
        incarnations = SharedIncarnations(client, client, lambda device: client)

    def launch():
        with incarnations.launching():
            return client.execute_sharded([])

    def keep_launching():
        while not done.is_set():
            launch()

    with ThreadPoolExecutor() as pool:
        others = [pool.submit(keep_launching) for _ in range(3)]
        try:
            for gang in random.Random(0).choices([1, 2, 3], k=200):
                incarnations.select(gang, None)
                assert launch() == gang or not guarded
        finally:
            done.set()
    assert [other.result() for other in others] == [None] * 3
    assert (client.races == 0) == guarded


def test_a_launch_that_never_returns_does_not_keep_a_gang_from_its_turn():
    client = OneMapClient()
    incarnations = SharedIncarnations(client, client, lambda device: client)
    with ThreadPoolExecutor() as pool, incarnations.launching():
        pool.submit(incarnations.select, 5, None).result(60)
    assert (client.map, client.answer) == (5, 0)


def test_keys_go_to_the_gang_that_they_name_and_fail_with_it(coordinator):
    store, gangs = store_of(coordinator), {11: Gang(), 111: Gang()}
    for incarnation, gang in gangs.items():
        coordinator.admit(incarnation, gang)
    coordinator.launching = 11
    store.key_value_set_bytes(nccl_key(111), b"\0\xff")
    assert (gangs[11].sent, gangs[111].sent) == ({}, {relayed_key(111): b"\0\xff"})
    with ThreadPoolExecutor() as pool:
        reads = {
            n: pool.submit(store.blocking_key_value_get_bytes, nccl_key(n), 60_000) for n in gangs
        }
        assert [gangs[n].asked.get(timeout=60) for n in gangs] == list(map(relayed_key, gangs))
        gangs[111].close()
        with pytest.raises(jax.errors.JaxRuntimeError, match="dissolved"):
            reads[111].result()
        gangs[11].answer(relayed_key(11), b"id")
        assert reads[11].result() == b"id"
    with pytest.raises(jax.errors.JaxRuntimeError, match="dissolved"):
        store.blocking_key_value_get_bytes(nccl_key(5), 60_000)


def test_only_dismissed_gangs_are_aborted_and_each_is_known_before_it_runs(coordinator):
    rng, watcher, live, dismissed = random.Random(0), coordinator.watcher, [], []
    for incarnation in range(1, 2 * MAX_GANGS):
        coordinator.admit(incarnation, Gang())
        live.append(incarnation)
        assert watcher.alive == set(live)
        while len(live) > rng.randrange(8):
            coordinator.dismiss(gone := live.pop(rng.randrange(len(live))))
            coordinator.dismiss(gone)
            dismissed.append(gone)
    wait_until(lambda: sorted(watcher.aborted) == sorted(dismissed), "the aborts")


def test_too_many_gangs_is_an_error_for_the_last(coordinator):
    for incarnation in range(1, MAX_GANGS + 1):
        coordinator.admit(incarnation, Gang())
    with pytest.raises(FailureError, match="gangs already"):
        coordinator.admit(1000, Gang())
    assert len(coordinator.watcher.alive) == MAX_GANGS


@pytest.mark.parametrize("seed", range(5))
def test_a_turn_comes_exactly_when_no_earlier_one_shares_a_resource(seed):
    rng, launch_order, waiting, woken = random.Random(seed), LaunchOrder(), [], []
    for _ in range(2000):
        if rng.random() < 0.5 and waiting:  # Runs also fail before their turn, and leave twice.
            turn = waiting.pop(rng.choice([0, rng.randrange(len(waiting))]))
            for _ in range(rng.choice([1, 2])):
                launch_order.leave(turn)
        else:
            waiting.append(launch_order.queue(rng.sample(range(5), rng.randint(1, 3))))
            waiting[-1].come.when_done(woken.append, pytest.fail)
        taken = set()
        for turn in waiting:
            assert turn.come.done == taken.isdisjoint(turn.resources) == (turn.come in woken)
            taken.update(turn.resources)
        woken[:] = [turn.come for turn in waiting if turn.come in woken]
