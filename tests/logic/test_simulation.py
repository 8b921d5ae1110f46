"""The promises, under random schedules of requests, delays and faults.

BYWAYS_SCHEDULES is the number of seeds in each slow batch.
"""

import logging
import os
from collections import Counter

import pytest

from byways.base.errors import Code
from simulation import bugs, feature_bugs, repair, repair_bugs, resume, resume_bugs, schedule, world
from simulation.client import Client
from simulation.features import FeatureClient
from support import slow

QUICK = range(40, 100)  # These reach even the rarest of the events below.
SLOW = range(100, 100 + int(os.environ.get("BYWAYS_SCHEDULES", "80")))
SEEDS = pytest.mark.parametrize("seeds", [QUICK, slow(SLOW)], ids=["quick", "slow"])
FAULTS = (
    *(Code.OK, Code.DATA_LOSS, Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED),
    *("bulk Chunk", "bulk Read", "bulk send", "congestion", "spilled", "full disk"),
    *("held back", "held order", "Halted", "several in flight", "no descriptors", "reset"),
    *("gathered answer", "early failure", "spread chunk", "instructions for some members"),
    *("chain", "stalled head", "head cut off"),
)
REPAIRS = (
    *("repaired", "loss during a cut", "loss during a repair", "handed over", "suspended"),
    *("WriteSnapshot", "ReadSnapshot", "both copies", "given up", "bulk Read", "spilled", "chain"),
    "repair failed",
)
FEATURES = (
    *("interrupt", Code.CANCELLED, "callback", "colocated call", "saved", "restored"),
    *("published", "looked up", "detached", "stalled head", "method call"),
)
RESUMING = (
    *("skipped", "recomputed", "crash", "crash among files", "killed", "edit", "damage", "chain"),
    *("full storage", "published before a crash", "loss during a cut", "colocated call", "saved"),
)
FOUND_AT = {
    "a_donation_overtakes_a_reader": 39,
    "a_forwarder_waits_for_members_that_were_not_asked": 3,
    "a_fetch_is_not_taken_up_again": 64,
    "a_write_that_ends_late_stays": 1634,
    "held_ops_outlast_the_loss_of_their_slice": 71,
    "a_lane_ignores_a_halt": 20,
    "a_resume_fails_one_launch_too_many": 733,
    "healthy_arrays_are_rebuilt_too": 498,
    "a_replay_calls_back_again": 95,
    "a_replay_saves_again": 35,
    "a_survivor_makes_a_call_again": 62,
    "a_lost_object_is_constructed_afresh": 61,
    "a_callbacks_value_is_not_in_the_key": 125,
    "a_loaders_results_are_keyed_by_their_shape": 20,
    "a_snapshot_does_not_wait_for_its_entries": 9,
}
"""The first seed that finds each planted bug which takes long to find. The search starts there."""


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    world.install(monkeypatch)
    repair.install(monkeypatch)
    monkeypatch.setattr(logging.getLogger("byways"), "level", logging.ERROR)


def run(simulation, client_kind, seeds, expected):
    seen = Counter()
    for seed in seeds:
        try:
            seen += simulation.simulate(seed, client_kind)
        except Exception as error:
            raise AssertionError(f"with seed {seed}") from error
    assert not [kind for kind in expected if not seen[kind]], "the schedules never came to these"


@SEEDS
def test_random_fault_schedules(seeds):
    run(schedule, Client, seeds, FAULTS)


@SEEDS
def test_every_feature_with_faults(seeds):
    run(schedule, FeatureClient, seeds, FEATURES)


@SEEDS
def test_values_outlive_faults_under_repair(seeds):
    run(repair, Client, seeds, REPAIRS)


@SEEDS
def test_every_feature_with_faults_under_repair(seeds):
    run(repair, FeatureClient, seeds, (*FEATURES, "repaired", "object saved", "object loaded"))


@pytest.mark.parametrize(
    "seeds", [(*range(12), 808, 1266), slow(SLOW[: len(SLOW) // 2])], ids=["quick", "slow"]
)
def test_values_outlive_crashes_and_edits_under_resume(seeds, monkeypatch):
    resume.install(monkeypatch)
    run(resume, None, seeds, RESUMING)


def test_a_seed_repeats_its_schedule():
    for seed in 6, 11, 19, 29, 53:
        assert repair.simulate(seed, FeatureClient) == repair.simulate(seed, FeatureClient)


@pytest.mark.parametrize(
    ("simulation", "client_kind", "bug"),
    [
        pytest.param(simulation, client_kind, bug, id=bug.__name__)
        for simulation, client_kind, planted in [
            (schedule, Client, bugs.ALL),
            (repair, Client, repair_bugs.ALL),
            (schedule, FeatureClient, feature_bugs.WITHOUT_REPAIR),
            (repair, FeatureClient, feature_bugs.UNDER_REPAIR),
            (resume, None, resume_bugs.ALL),
        ]
        for bug in planted
    ],
)
def test_a_planted_bug_is_caught(simulation, client_kind, bug, monkeypatch):
    if simulation is resume:
        resume.install(monkeypatch)
    with pytest.raises(AssertionError, match=bug(monkeypatch)):
        first = FOUND_AT.get(bug.__name__, 0)
        for seed in range(first, first + 600):
            simulation.simulate(seed, client_kind)
