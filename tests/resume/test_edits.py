"""A program is run again, with and without changes. What is the same is skipped, and no more."""

import os
import subprocess

import jax
import numpy as np
import pytest

from resuming import check, run, train, wait_until_saved
from support import BYWAYS, heavy


def double(weights):
    return jax.jit(lambda x: x * 2)(weights) if isinstance(weights, jax.Array) else weights * 2


def test_what_is_the_same_is_skipped_and_the_rest_is_computed(start, tmp_path):
    cluster = start(1, 2)
    assert check(cluster).counts == (0, 0, 12)
    assert check(cluster).counts == (12, 0, 0)
    assert check(cluster, after=double).counts == (12, 0, 1)

    longer = check(cluster, steps=15)
    assert longer.counts == (12, 0, 3) and longer.status["saved_calls"] == 15

    one_batch = check(cluster, steps=15, odd_step=5)
    assert one_batch.counts == (5, 5, 10)
    first = {"call": 6, "program": "jit_step", "reason": "whose arguments differ"}
    assert one_batch.status["first_difference"] == first
    line = "skipped 5 calls of the run in .* call 6 .jit_step., whose arguments differ"
    assert subprocess.call(["grep", "-q", line, tmp_path / "logs/proxy.log"]) == 0

    constant = check(cluster, steps=15, odd_step=5, rate=4)
    assert constant.counts == (0, 0, 15)
    assert constant.status["first_difference"]["reason"] == "whose program is new or has changed"
    shown = subprocess.check_output([*BYWAYS, "status"], env=os.environ | cluster.env, text=True)
    assert "skipped 41 calls, of which 5 were computed after all" in shown
    assert "call 1 (jit_step), whose program is new or has changed" in shown

    assert check(cluster, steps=15, odd_step=5, rate=4, seed=1).counts == (0, 0, 15)
    assert check(cluster, steps=15, odd_step=5, rate=4, seed=1, width=4).counts == (0, 0, 15)


@pytest.mark.slow
def test_a_run_that_ends_early_leaves_the_snapshot_alone(start):
    def fail_at(last):
        def each(index, _):
            if index == last:
                raise NameError("a typo")

        return each

    cluster = start(1, 2)
    check(cluster, steps=30)
    for settings in {"each": fail_at(10)}, {"each": fail_at(3), "seed": 1}:
        with pytest.raises(NameError):
            run(cluster, train, steps=30, **settings)
    assert check(cluster, steps=31).counts == (30, 0, 1)


@pytest.mark.slow
def test_the_state_is_kept_though_the_program_has_dropped_it(start):
    def train_and_go_on():
        losses, _ = train(
            width=4096, each=lambda index, _: index == 11 and wait_until_saved(cluster)
        )
        return int(jax.jit(lambda x: x + 1)(np.int32(losses[-1])))

    cluster = start(1, 2, max_replay=2)
    assert run(cluster, train_and_go_on).status["saved_calls"] == 13
    assert check(cluster, steps=13, width=4096).counts == (12, 0, 1)


@pytest.mark.parametrize("change", [heavy("topology"), heavy("flags"), heavy("preload")])
def test_another_cluster_computes_again(start, tmp_path, change):
    (kernels := tmp_path / "kernels.py").write_text("import helper_of_kernels")
    (helper := tmp_path / "helper_of_kernels.py").write_text("SCALE = 2")
    settings = {"hosts": 2, "preload": [kernels]}
    for expected in (0, 0, 12), (12, 0, 0):
        cluster = start(**settings)
        assert check(cluster).counts == expected
    if change == "topology":
        settings |= {"hosts": 1, "devices": 2}
    elif change == "flags":
        settings |= {"xla_flags": ["--xla_cpu_enable_fast_math=true"]}
    else:
        helper.write_text("SCALE = 3 ")
    assert check(start(**settings)).counts == (0, 0, 12)
