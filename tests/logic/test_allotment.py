"""Several proxies' real `Leases` and the real `Registry`, over connections that delay and break."""

import itertools
import logging
import random
from collections import deque
from types import SimpleNamespace

import pytest

from byways.base.address import Address
from byways.base.topology import SliceShape
from byways.base.tpus import parse_tpu
from byways.manager.registry import Registry
from byways.protocol import membership as mem
from byways.proxy.core import leases
from byways.proxy.core.cluster.fleet import State
from byways.proxy.core.control.policy import Policy
from support import slow

SHAPE = SliceShape(1, 1)
WIRE = SimpleNamespace(instruct=lambda _: None)


class Tenant:
    """A `Proxy` and its `Availability`. Its client uses its slices once it has them all."""

    failure = None

    def __init__(self, name, wanted, tpu):
        self.policy, self.wanted, self.tpu = Policy(wanted), wanted, tpu
        self.placed, self.used, self.client, self.yields = {}, set(), False, 0
        self.availability, self.min_slices = self, wanted
        self.restarts = SimpleNamespace(pending={})
        self.fleet = SimpleNamespace(
            topology=SimpleNamespace(shapes=[SHAPE] * wanted),
            slices=range(wanted),
            wanted=wanted,
            count=lambda state: (
                len(self.placed) if state is State.READY else wanted - len(self.placed)
            ),
        )
        self.leases = leases.Leases(self, name)
        self.peer, self.up, self.down = None, deque(), deque()

    @property
    def whole(self):
        return len(self.placed) == self.wanted

    def learn(self, hardware):
        pass

    def wants_slices(self):
        return self.client

    def uses(self, index):
        return index in self.used

    def place(self, lease, wires, forwarders):
        self.placed[lease.virtual] = lease

    outages = None

    def lose(self, index, reason):
        assert "no longer listens" in reason or "restarted" in reason
        del self.placed[index]
        self.used.clear()  # The client starts over.

    def unplace(self, index):
        assert index not in self.used
        del self.placed[index]
        self.yields += 1


class World:
    def __init__(self, seed, slices, wanted, tpu=None):
        self.rng, self.numbers = random.Random(seed), itertools.count(1)
        self.registry, self.workers, self.restarting = Registry(None, 10), {}, {}
        self.workers_restart = seed % 2
        """As GPU workers do, after each lease."""
        self.tenants = [Tenant(str(number), count, tpu) for number, count in enumerate(wanted)]
        for index in range(slices):
            self.start(index)
        for tenant in self.tenants:
            self.reconnect(tenant)
            self.settle()

    def start(self, index):
        peer = self.workers[index] = next(self.numbers)
        info = mem.WorkerInfo(
            str(peer), index, 0, SHAPE, Address("host", peer), "host", peer, runtime_ports=(1, 2)
        )
        self.registry.receive(peer, mem.Join(info, None, 1))

    def kill(self, index):
        self.registry.disconnect(peer := self.workers.pop(index))
        self.registry.gone(peer)

    def reconnect(self, tenant):
        """Whatever was under way is lost."""
        self.collect()
        self.registry.disconnect(tenant.peer)
        tenant.peer, tenant.up, tenant.down = next(self.numbers), deque(), deque()
        tenant.leases.disconnected()
        tenant.leases.connected()

    def collect(self):
        for tenant in self.tenants:
            while actions := tenant.leases.take_actions():
                for action in actions:
                    self.do(tenant, action)
        outbox, self.registry.outbox = self.registry.outbox, []
        for (peer, message), tenant in itertools.product(outbox, self.tenants):
            if peer == tenant.peer:
                tenant.down.append(message)

    def do(self, tenant, action):
        match action:
            case leases.Tell(message):
                tenant.up.append(message)
            case leases.Attach(lease):
                tenant.leases.attached(lease.id, [WIRE])
            case leases.Yielded(lease) if self.workers_restart:
                self.restarting[lease.physical] = self.rng.randint(1, 5), lease

    def step(self):
        self.collect()
        queues = [(t, queue) for t in self.tenants for queue in (t.up, t.down) if queue]
        if queues:
            tenant, queue = self.rng.choice(queues)
            if queue is tenant.up:
                self.registry.receive(tenant.peer, queue.popleft())
            else:
                tenant.leases.hear(queue.popleft())
        return bool(queues)

    def settle(self):
        assert not all(self.step() for _ in range(10_000)), "it never comes to rest"

    def pass_time(self, seconds=1, resets=0.0):
        for _ in range(seconds):
            for index, (left, lease) in list(self.restarting.items()):
                if self.workers.get(index) == lease.workers[0].pid:
                    self.kill(index)
                self.restarting[index] = left - 1, lease
                if not left:
                    del self.restarting[index]
                    self.start(index)
            for peer in self.workers.values():
                self.registry.receive(peer, mem.Beat(None))
            self.registry.tick(1.0)
            for tenant in self.tenants:
                for lease in tenant.placed.values():
                    tenant.leases.heard(lease.id, 0)
                tenant.leases.tick(1.0)
            while self.step():
                if self.rng.random() < resets:
                    self.reconnect(self.rng.choice(self.tenants))
            held = [lease.physical for t in self.tenants for lease in t.placed.values()]
            assert len(held) == len(set(held))
            assert all(t.whole or not t.placed for t in self.tenants if t.tpu)  # All or none.

    def yields(self):
        return sum(tenant.yields for tenant in self.tenants)

    def holdings(self):
        return [len(tenant.placed) for tenant in self.tenants]


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setattr(logging.getLogger("byways"), "disabled", True)


@pytest.mark.parametrize("batch", [0, *map(slow, range(1, 5))])
def test_every_client_gets_its_turn_and_slices_come_to_rest(batch):
    tpu = parse_tpu("v6e-1") if batch == 4 else None
    yields = 0
    for seed in range(100 * batch, 100 * (batch + 1)):
        rng = random.Random(seed)
        alive, dying = rng.randint(2, 5), rng.randint(0, 2)
        world = World(
            seed, alive + dying, [rng.randint(1, alive) for _ in range(rng.randint(2, 4))], tpu
        )
        for index in rng.sample(range(alive + dying), dying):
            world.kill(index)
        arrivals = {tenant: rng.randrange(10) for tenant in world.tenants}
        for second in range(150):
            for tenant in world.tenants:
                if arrivals.get(tenant) == second:
                    tenant.client = True
                    del arrivals[tenant]
                elif tenant.used and rng.random() < 0.4:
                    tenant.client, tenant.used = False, set()
                elif tenant.client and tenant.whole:
                    tenant.used = set(tenant.placed)
            world.pass_time(resets=0.05 * (seed % 3 == 0))
            if not (arrivals or any(tenant.client for tenant in world.tenants)):
                break
        else:
            raise AssertionError(f"with seed {seed}, a client waits for ever")
        world.pass_time(30)
        at_rest = world.yields()
        world.pass_time(10)
        assert world.yields() == at_rest <= 3 * alive * len(world.tenants), seed
        assert any(tenant.whole for tenant in world.tenants), seed
        yields += at_rest
    assert yields > 100


def test_without_clients_one_proxy_is_made_ready():
    world = World(0, 3, [2, 2])
    assert world.holdings() == [2, 1]
    world.kill(1)
    world.pass_time(5)
    assert (world.holdings(), world.yields()) == ([2, 0], 1)


@pytest.mark.parametrize(("first_has_arrays", "holdings"), [(False, [0, 2]), (True, [1, 1])])
def test_a_slice_with_arrays_is_never_taken(first_has_arrays, holdings):
    world = World(0, 3, [2, 2])
    first, second = world.tenants
    first.client = second.client = True
    second.used = set(second.placed)
    world.kill(1)
    while first.whole:
        first.used = {0, 1}
        world.step()
    first.used = {0} if first_has_arrays else set()
    world.pass_time(5)
    assert world.holdings() == holdings


def test_a_slice_that_is_used_before_its_recall_arrives_is_kept():
    world = World(0, 2, [2, 2])
    first, second = world.tenants
    second.client = True
    second.leases.tick(1.0)
    while not any(isinstance(message, mem.Recall) for message in first.down):
        assert world.step()
        world.collect()
    first.client, first.used = True, {0, 1}
    world.pass_time(5)
    assert (world.holdings(), world.yields()) == ([2, 0], 0)


def test_a_census_never_blames_others_for_a_proxys_own_slices():
    world = World(0, 3, [2, 2])
    world.pass_time()
    assert [sorted(tenant.leases.census.leased) for tenant in world.tenants] == [[2], [0, 1]]
