"""A program is run again, with and without changes. What is the same is skipped, and no more."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from resuming import check, run, train, wait_until_saved
from support import BYWAYS, PRELUDE, ROOT, heavy, sharded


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
    assert re.search(line, (tmp_path / "logs/proxy.log").read_text())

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


@pytest.mark.heavy
@pytest.mark.slow
def test_the_programs_of_one_command_keep_their_own_snapshots(processes, location):
    def in_turn(*steps):
        script = f"{PRELUDE}\nfrom resuming import train\ntrain(int(sys.argv[1]), len(sys.argv))"
        line = f'"$0" -c "$1" {steps[0]} && "$0" -c "$1" {steps[1]} again'
        command = "sh", "-c", line, sys.executable, script
        env = {"PYTHONPATH": str(ROOT / "tests")}
        output = processes.byways("run", f"--resume={location}", "--", *command, env=env).finish()
        return re.findall(r"It skipped (\d+) calls, and made (\d+)", output)

    assert in_turn(10, 20) == []
    assert in_turn(25, 21) == [("10", "15"), ("20", "1")]
    assert in_turn(25, 21) == [("25", "0"), ("21", "0")]


@pytest.mark.heavy
@pytest.mark.slow
def test_a_new_call_early_in_the_run_does_not_cost_the_later_steps(start):
    def program(peek_at):
        def slow_step(x):
            return jax.lax.fori_loop(0, 12, lambda _, x: jax.numpy.cos(x @ x), x)

        x, step = np.eye(512, dtype=np.float32), jax.jit(slow_step)
        for index in range(100):
            x = step(x)
            if index == peek_at:
                assert np.isfinite(np.asarray(x.max()))
        return np.asarray(x).tobytes()

    cluster = start(1, 1, max_replay=2)
    first, peeking = run(cluster, program, None), run(cluster, program, 80)
    assert peeking.result == first.result and peeking.counts == (100, 81, 1)


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.parametrize("plugin", [False, True])
def test_large_uploads_wait_on_disk_until_an_edit_needs_them(start, plugin):
    def program(odd_step):
        rows, total = sharded(jax.devices(), "x"), np.int32(0)
        add = jax.jit(lambda total, batch: total + batch.max())
        for index in range(4):  # Each batch is larger than the proxy's spill buffer.
            batch = np.full(1 << 25, index + 10 * (index == odd_step), np.int32)
            total = add(total, jax.device_put(batch, rows))
        return int(total)

    cluster = start(1, 2)
    for odd_step, expected, counts in (
        (None, 6, (0, 0, 4)),
        (None, 6, (4, 0, 0)),
        (2, 16, (2, 2, 2)),
    ):
        outcome = run(cluster, program, odd_step, plugin=plugin)
        assert (outcome.result, outcome.counts) == (expected, counts)


@pytest.mark.heavy
@pytest.mark.slow
def test_another_jax_release_computes_again(processes, location):
    if not (other := os.environ.get("BYWAYS_OTHER_PYTHON")):
        pytest.skip("needs BYWAYS_OTHER_PYTHON: one with Byways and another jax")

    def skipped_by(python):
        script = "import jax; print(jax.jit(lambda x: x + 1)(41))"
        command = python, "-m", "byways", "run", f"--resume={location}", "--", python, "-c", script
        output = processes.start(*command, env={"BYWAYS_PLUGIN": "1"}).finish()
        assert "42" in output.splitlines()
        return "It skipped 1 calls" in output

    assert list(map(skipped_by, [sys.executable, other, other])) == [False, False, True]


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
