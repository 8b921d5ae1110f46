"""One random schedule of requests, delays and faults, and the promises that must hold after it."""

import random

from byways.base.topology import SliceShape
from byways.proxy.core.cluster.fleet import State
from byways.proxy.core.leases import TIMEOUT_MARGIN
from simulation.client import Client
from simulation.world import TIMEOUT, World


def simulate(seed, client_kind=Client):
    """Returns a count of the kinds of thing that happened."""
    rng = random.Random(seed)
    slices = rng.randint(1, 3)
    fanout = rng.choice([0, 0, 0, 0, 2, 3])
    shape = SliceShape(rng.randint(1, 2) + bool(fanout), rng.randint(1, 2))
    with World(rng, shape, slices, rng.randint(0, 1), rng.randint(1, slices), fanout) as world:
        _run(world, rng, slices, client_kind)
    return world.seen


def _run(world, rng, slices, client_kind):
    for _ in range(rng.choice([0, 99, 99])):
        world.start_worker()
    if rng.random() < 0.6:
        world.settle()
    clients = [client_kind(world) for _ in range(rng.randint(1, 2))]
    faults = [world.kill, world.freeze, world.thaw, world.restart_manager, world.reset_link]
    events = [
        *faults,
        world.stall_head,
        world.cut_head_off,
        *[world.start_worker, world.pass_time] * 3,
    ]
    for _ in range(30):
        chance = rng.random()
        if chance < 0.2:
            rng.choice(events)()
        elif chance < 0.21:
            world.proxy.close(clients.pop(0).session)
            clients.append(client_kind(world))
        else:
            rng.choice(clients).act()
        for _ in range(rng.choice([0, 0, 3, 30])):
            world.step()

    # The faults stop. Every call ends, and in the right value or an error that is due.
    for client in clients:
        client.attach()
        for handle in list(client.arrays):
            rng.choice([client.wait, client.fetch])(handle)
    for _ in range(int(TIMEOUT + TIMEOUT_MARGIN) + 1 if world.faulted else 0):
        world.pass_time()
    world.thaw()
    while world.absent:
        world.start_worker()
    for _ in range(int(TIMEOUT) + 3):
        world.pass_time()
        if world.proxy.fleet.count(State.READY) == slices:
            break
    assert world.proxy.fleet.count(State.READY) == slices, "a slice has not come back"
    assert not any(client.pending for client in clients), "a call has not ended"
    check_nothing_is_left(world, clients)


def check_nothing_is_left(world, clients, *waits):
    """What is deleted is freed, and a client that leaves frees all else."""
    assert not any(client.session.throttle.units for client in clients), "a load has not drained"
    assert not any(client.session.log.pending for client in clients), "an op has not finished"
    for name in list(world.proxy.published.trees):
        world.proxy.published.unpublish(name)
    active_leases = [
        worker.active_lease for worker in world.workers.values() if worker.active_lease
    ]
    if world.rng.random() < 0.7:
        for client in clients:
            client.finish_work()
            for handle in list(client.arrays):
                client.delete(handle)
        world.settle()
        for wait in waits:
            wait()
        leftovers = [active_lease.leftovers() for active_lease in active_leases]
        assert not any(leftovers), f"a worker holds what was deleted: {leftovers}"
    for client in clients:
        world.proxy.close(client.session)
    world.settle()
    assert all(active_lease.holds_nothing() for active_lease in active_leases), (
        "a client has left something"
    )
    spill_buffer = world.proxy.spill_buffer
    assert not (spill_buffer.in_memory or spill_buffer.on_disk or world.disk.files), (
        "the spill buffer holds bytes"
    )
    outages = world.proxy.outages
    assert not (outages and any(outages.budget.used.values())), "copies are still accounted for"
    assert not any(world.proxy.memory_accounting.used), "memory is still accounted for"
    world.seen["spilled"] += bool(world.disk.written)
