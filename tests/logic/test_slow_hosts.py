"""The workers' sampling of stops and the proxy's verdicts, against a model of time."""

import math
import random

import pytest

from byways.protocol.readings import Condition
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.monitoring.slow_hosts import SlowHosts
from byways.worker.services.condition import sample_stops

SEEDS = range(15)
SWITCH_SECONDS = 0.005


def never(moment):
    return moment


def regularly(share, cycle, since=0.0, until=math.inf):
    """Gives the moment at which a process can go on that wants to at some moment."""

    def resumed(moment):
        into = (moment - since) % cycle
        return moment + max(share * cycle - into, 0) if since <= moment < until else moment

    return resumed


def conditions(rng, end, resumed=never, work=0.3, load=lambda _: 0.0):
    """Yields what a worker reports, and when. Under `load` it waits so many seconds for each."""
    now = rng.random()

    def sleep_until(moment):
        nonlocal now
        waited = rng.expovariate(100) * min(load(moment), 3) + rng.choice([0, 0, SWITCH_SECONDS])
        now = resumed(moment) + waited + rng.uniform(0, 0.001)
        return now, waited + SWITCH_SECONDS * (resumed(moment) > moment)

    while (began := now) < end:
        seconds, stopped = sample_stops(began, sleep_until, rng)
        used = work * min(end - began, seconds) * rng.uniform(0.8, 1.2)
        # The kernel lets a process that mostly sleeps go first.
        queued = used * load(began) * min(4 * work, 1) * rng.uniform(0.6, 1.6)
        yield now, Condition(seconds, used, stopped, queued, rng.uniform(1, 1.5))


def verdicts(hosts, seconds):
    """Returns each change as its second, the host's number, and the slowness or None."""
    judge, changes, reports = SlowHosts(), [], [list(each) for each in hosts]
    host_slots = [HostSlot(n, 0, n, n) for n in range(len(hosts))]
    judge.on_change = lambda host, slowness: changes.append((second, host.number, slowness))
    for second in range(1, seconds):
        for host_slot, own in zip(host_slots, reports, strict=True):
            if due := [condition for at, condition in own if second - 1 <= at < second]:
                judge.hear(host_slot, due)
        judge.tick()
    return changes


def changing_load(rng):
    levels = [rng.choice([0, 0.3, 2, 8]) for _ in range(100)]
    length = rng.uniform(1, 10)
    return lambda moment: levels[int(moment / length)]


@pytest.mark.parametrize("cycle", [0.1, 0.12, 0.2, 0.5, 1, 2, 4])
def test_a_host_that_is_stopped_30_to_50_percent_of_the_time_is_named_once(cycle):
    for seed in SEEDS:
        rng = random.Random(seed)
        count, share, since = rng.choice([2, 3, 4]), rng.uniform(0.3, 0.5), rng.uniform(0, 12)
        victim, load, until = rng.randrange(count), changing_load(rng), since + 20
        stops = {victim: regularly(share, cycle, since, until)}
        hosts = [conditions(rng, 50, stops.get(n, never), load=load) for n in range(count)]
        changes = verdicts(hosts, 50)
        assert [(host, bool(slow)) for _, host, slow in changes] == [
            (victim, True),
            (victim, False),
        ]
        (named, _, slowness), (cleared, _, _) = changes
        assert since < named < since + 10 + cycle and until - cycle < cleared < until + 12, seed
        assert "stopped" in slowness.cause and 1 < slowness.times < 4


@pytest.mark.parametrize("cycle", [0.04, 0.08, 0.1, 0.12, 0.2, 1, 3])
def test_the_sampling_does_not_fall_into_step_with_regular_stops(cycle):
    reports = [each for _, each in conditions(random.Random(0), 300, regularly(0.5, cycle))]
    share = sum(each.stopped for each in reports) / sum(each.seconds for each in reports)
    assert share == pytest.approx(0.5 - 0.007 / cycle, abs=0.03)


def test_nobody_is_named_in_runs_that_are_uneven_or_end_on_a_loaded_machine():
    for seed in range(5 * len(SEEDS)):
        rng = random.Random(seed)
        load, end = changing_load(rng), rng.uniform(3, 25)
        # The whole machine may stand still now and then, and one worker may do so once.
        pauses = rng.choice([never, regularly(rng.uniform(0.1, 0.5), rng.uniform(0.1, 3))])
        since = rng.uniform(0, end)
        once = regularly(0.05, 100, since, since + 5) if pauses is never else pauses
        hosts = [
            conditions(
                rng,
                end + rng.choice([0, 0, rng.uniform(0, 10)]),
                pauses if n else once,
                rng.choice([0.3, 0.3, 0.02, 1.0]),
                load,
            )
            for n in range(rng.choice([2, 3, 4, 8]))
        ]
        assert verdicts(hosts, 45) == [], seed


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ([(0.1, 0, 0.02, 1), (0.1, 0, 0.9, 1)], [1]),  # Under a quota.
        ([(0.05, 0, 0, 1), (0.3, 0, 0.9, 1)], [1]),  # Beside other work, on its own machine.
        ([(0.3, 0, 0.1, 1), (0.3, 0, 0.1, 1), (0.9, 0, 0.1, 3)], [2]),
        ([(0.1, 0.9, 0, 1), (0.1, 0, 0, 1), (0.1, 0.4, 0, 1), (0.1, 0, 0, 1)], [0, 2]),
        ([(0.5, 0, 0.9, 1)] * 4, []),  # All share a small machine.
        ([(0.05, 0, 0.1, 1), (1.0, 0, 0.5, 1)], []),  # One stage has more to do.
        ([(0.02, 0, 0.02, 1), (0.3, 0, 1.8, 1)], []),  # The same, on a loaded machine.
        ([(0.9, 0, 0.0, 1), (0.05, 0, 0.0, 3)], []),  # The slower host has little to do.
        ([(0.1, 0.9, 0.9, 1)], []),
    ],
)
def test_only_a_host_that_holds_the_others_up_is_named(hosts, expected):
    """Each host is its share of time used, stopped and queued, and its pace."""
    reports = [[(second, Condition(1.0, *host)) for second in range(10)] for host in hosts]
    assert [host for _, host, _ in verdicts(reports, 10)] == expected
