"""What cannot be rebuilt fails by name, and leaves the rest as it was."""

import jax
import numpy as np
import pytest

import byways
from striking import strike, strike_together, wait_until_safe
from support import (
    endless,
    error_of,
    sharded,
    slice_devices,
    wait_until,
    wait_until_busy,
    wait_until_ready,
    worker_pid,
)


def test_one_slice_with_no_scratch_is_refused():
    with pytest.raises(byways.BywaysError, match="add a slice, or give --scratch"):
        byways.Cluster(repair=True)


@pytest.mark.slow
def test_an_array_with_both_copies_gone_fails_with_the_reason(cluster):
    x = jax.device_put(np.arange(4.0), sharded(jax.devices(), "x")) + 1
    wait_until_safe(cluster)
    strike_together(cluster, 0, 1)
    message = error_of(x * 2)
    assert "DATA_LOSS" in message and "float32[4] array cannot be rebuilt" in message
    assert jax.device_put(np.arange(4.0), sharded(jax.devices(), "x")).sum() == 6


@pytest.mark.slow
def test_a_program_that_kills_its_worker_is_tried_three_times(cluster):
    kept = jax.device_put(np.arange(2.0), sharded(slice_devices(1), "x")) + 1
    doomed = endless(slice_devices(1))(kept)
    for _ in range(3):
        wait_until_ready(cluster)
        wait_until(lambda: "loop" in str(cluster.status()["work"]), "the program to run")
        wait_until_busy(worker_pid(cluster, 1))
        strike(cluster, 1)
    assert "jit_loop is not tried again: slice 1 was lost each of the 3 times" in error_of(doomed)
    assert kept.tolist() == [1, 2]


@pytest.mark.slow
def test_the_wait_for_a_replacement_ends(start_cluster):
    cluster = start_cluster(slices=2, repair=True, repair_timeout=2, max_slice_restarts=0)
    first, second = jax.devices()
    lost = jax.device_put(np.arange(4), second) + 1
    kept = (jax.device_put(np.arange(4), first) * 2).block_until_ready()
    strike(cluster, 1)
    message = error_of(lost + 1)
    assert "DATA_LOSS" in message and "nothing replaced it within --repair-timeout (2 s)" in message
    assert (kept + 1).tolist() == [1, 3, 5, 7]
