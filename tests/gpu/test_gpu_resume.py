"""`--resume` on GPU workers."""

import os
import signal

import jax
import numpy as np
import pytest
from jax.experimental.colocated_python import colocated_cpu_devices, colocated_python

import byways
from byways.launch.local.gpus import list_gpus
from resuming import check, run
from support import sharded

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(600)]


def load_and_add(start):
    rows, on_hosts = (
        sharded(d, "x") for d in (jax.devices(), colocated_cpu_devices(jax.devices()))
    )
    x = jax.device_put(np.zeros(4, np.int32), rows)
    like = jax.device_put(np.zeros(4, np.int32), on_hosts)
    load = colocated_python(lambda like: like + start)
    for _ in range(20):
        x = jax.jit(jax.numpy.add)(x, jax.device_put(load(like), rows))
    return x.tolist()


def test_a_run_goes_on_after_its_head_is_killed(tmp_path):
    hosts = min(len(list_gpus(os.environ)), 2)
    options = {"hosts": hosts, "platform": "cuda", "resume": tmp_path, "activate": False}
    with byways.Cluster(**options) as cluster:
        assert check(cluster).counts == (0, 0, 12)
        os.kill(cluster.pids["proxy"], signal.SIGKILL)
    with byways.Cluster(**options) as cluster:
        assert check(cluster, steps=14).counts == (12, 0, 2)
        assert check(cluster, steps=14, odd_step=5).counts == (5, 5, 9)
        for start, skipped in (1, 0), (1, 20), (2, 0):
            outcome = run(cluster, load_and_add, start)
            assert (outcome.result, outcome.skipped) == ([20 * start] * 4, skipped)
