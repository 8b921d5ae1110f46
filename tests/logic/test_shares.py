"""Turns and the window of usage, against a model of time."""

import heapq
import itertools
import random

import pytest

from byways.base.topology import SliceShape, Topology
from byways.protocol.readings import Spent
from byways.proxy.core.cluster.device_lists import DeviceLists
from byways.proxy.core.dispatch.shares import Account, Shares
from byways.proxy.core.monitoring.usage import (
    MAX_PROGRAMS,
    OTHERS,
    WINDOW_SECONDS,
    ClientLabel,
    ProgramLabel,
    Usage,
)

TOPOLOGY = Topology([SliceShape(2, 2)])
DELAY, POLL = 0.0003, 0.005


def simulate(clients, seconds=60.0):
    """Each client is a weight, its program's seconds, its devices, and how many calls it keeps
    under way. Each has a lane of its own, as on CPU. Returns the device time that each has had."""
    now, events, order = 0.0, [], itertools.count()
    shares = Shares(lambda: now, side_by_side=True)
    shares.accounts = [Account(shares, lambda ahead=ahead: ahead > 1) for *_, ahead in clients]
    had, free_at, unreported, unfinished = ([0.0] * len(clients) for _ in range(4))
    known = [None] * len(clients)
    for account, (weight, *_) in zip(shares.accounts, clients, strict=True):
        account.weight = weight
    while now < seconds:
        for n, (_, length, devices, ahead) in enumerate(clients):
            place, account = DeviceLists(TOPOLOGY).of(devices), shares.accounts[n]
            while unfinished[n] < ahead and account.may_run(place, known[n]):
                runs = account.charge(place, known[n], False)
                free_at[n] = max(free_at[n], now + DELAY) + length
                unfinished[n] += 1
                heapq.heappush(events, (free_at[n] + DELAY, next(order), n, runs))
        if not events or events[0][0] > now + POLL:
            now += POLL
            continue
        now, _, n, runs = heapq.heappop(events)
        had[n], unreported[n] = had[n] + clients[n][1], unreported[n] + clients[n][1]
        unfinished[n] -= 1
        if runs is not None:
            shares.accounts[n].settle(runs, unreported[n])
            known[n], unreported[n] = clients[n][1], 0.0
    return had


@pytest.mark.parametrize("seed", range(8))
def test_busy_clients_get_device_time_by_their_weights(seed):
    draw = random.Random(seed)
    weights = [draw.choice([1, 2, 4, 8]) for _ in range(draw.randint(2, 4))]
    lengths = [draw.choice([0.001, 0.01, 0.1]) for _ in weights]
    clients = [
        (w, s, (0, 1), draw.choice([1, 1000])) for w, s in zip(weights, lengths, strict=True)
    ]
    had = simulate(clients, 20)
    assert [each / sum(had) for each in had] == pytest.approx(
        [weight / sum(weights) for weight in weights], rel=0.1
    )
    assert sum(had) > 20 * (0.9 if all(each[3] > 1 for each in clients) else 0.5)


def test_what_a_client_does_not_use_goes_to_the_others():
    apart, idle = (1, 0.01, (2, 3), 1000), (8, 0.01, (0, 1), 0)
    assert simulate([(1, 0.01, (0, 1), 1000), apart, idle], 5) == pytest.approx([5, 5, 0], abs=0.2)


def test_an_endless_program_blocks_nobody():
    assert simulate([(1000, 1e9, (0, 1), 1000), (0.001, 0.01, (0, 1), 1000)], 5)[1] > 4.5


def test_who_waits_for_the_turn_of_another():
    now, place = 0.0, DeviceLists(TOPOLOGY).of((0, 1))
    shares = Shares(lambda: now, side_by_side=True)
    busy, queued, lone = shares.accounts = [
        Account(shares, lambda backlog=backlog: backlog) for backlog in (True, True, False)
    ]
    untimed = busy.charge(place, None, False)
    assert not busy.may_run(place, None) and not queued.may_run(place, 0.001)
    busy.settle(untimed, 0.0)
    busy.charge(place, 0.015, False)
    assert not queued.may_run(place, 0.001)
    assert lone.may_run(place, 0.01) and not lone.may_run(place, 0.1)
    now = 0.0145  # Its runs are about to end.
    assert queued.may_run(place, 0.001)


@pytest.mark.parametrize(
    ("side_by_side", "slower", "extra"),
    [(True, 0.008, 0), (True, 0.03, 0.02), (False, 0.008, 0.008)],
)
def test_a_run_on_cpu_is_not_charged_for_waiting_for_a_core(side_by_side, slower, extra):
    place, account = DeviceLists(TOPOLOGY).of((0,)), Account(Shares(float, side_by_side), bool)
    for seconds in (0.01, 0.017):
        account.note_run(7, seconds)
    estimate = account.estimate(7, 0.017)
    assert estimate == (0.01 if side_by_side else 0.017)
    account.settle(account.charge(place, estimate, True), estimate + slower)
    assert account._standing == pytest.approx(estimate + extra)


@pytest.mark.parametrize(("pause", "waits"), [(0.01, False), (0.002, True)])
def test_small_calls_wait_only_if_they_take_more_than_their_share(pause, waits):
    now, place = 0.0, DeviceLists(TOPOLOGY).of((0, 1))
    shares = Shares(lambda: now, side_by_side=True)
    small, flood = shares.accounts = [Account(shares, bool) for _ in range(2)]
    flood.weight, held = 8, 0
    for _ in range(200):  # The flood wants the devices, and is never charged.
        now, flood.waiting, flood._wanted = now + pause, True, place.device_mask
        if small.may_run(place, 0.001):
            small.settle(small.charge(place, 0.001, False), 0.001)
        else:
            held += 1
    assert (held > 100) if waits else not held


def test_the_window_forgets_and_is_bounded():
    usage = Usage(TOPOLOGY)
    for n in range(2 * MAX_PROGRAMS):
        usage.count(ProgramLabel(f"p{n}", ClientLabel(0, "a", 1)), 1, 0.5)
    calls = {program.name: count for program, count, _, _ in usage.programs()}
    assert (len(calls), calls[OTHERS]) == (MAX_PROGRAMS + 1, MAX_PROGRAMS)
    for _ in range(WINDOW_SECONDS + 1):
        usage.spend(0, Spent.RUNNING, 0.5)  # On one of its two hosts.
        usage.tick(1.0)
    assert list(usage.programs()) == []
    shares = usage.shares_of(0)
    assert (shares[Spent.RUNNING], shares[Spent.CLIENT]) == pytest.approx((0.25, 0.75))
