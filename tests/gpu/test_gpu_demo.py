"""The README's demo on GPU workers."""

import os
import signal
import sys

import pytest
from numpy.testing import assert_allclose

from byways.launch.local.gpus import list_gpus
from support import ROOT, losses_in, wait_until, worker_pid

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(600)]
DEMO = [sys.executable, ROOT / "examples" / "train_transformer.py"]


def test_the_demo_outlives_a_kill_and_has_the_losses_of_cpu_workers(start_cluster, processes):
    if len(list_gpus(os.environ)) < 4:
        pytest.skip("needs 4 GPUs")
    cluster = start_cluster(2, 2, 1, platform="cuda", activate=False)
    victim = worker_pid(cluster, 1, host=1)
    # By default, GPUs from the A100 on multiply float32 matrices with 10 bits of mantissa.
    env = cluster.env | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    demo = processes.start(*DEMO, "--steps=100000", env=env)  # It cannot end before the kill.

    def losses():
        assert demo.poll() is None, demo.output
        return losses_in(demo.output.rpartition("\n")[0])

    wait_until(lambda: len(losses()) >= 2, "the second step", 300)
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: cluster.status()["repair"]["repairs"], "the repair", 200)
    repaired_at = losses()[-1][0]
    wait_until(lambda: losses()[-1][0] >= repaired_at + 4, "four more steps", 200)
    on_gpus, status = losses(), cluster.status()
    demo.kill()
    cluster.stop()
    assert "mesh {'data': 2, 'model': 2}" in demo.output
    assert [slice_["losses"] for slice_ in status["slices"]] == [0, 1]
    assert status["repair"]["repairs"] == 1

    steps = f"--steps={on_gpus[-1][0]}"
    on_cpus = processes.byways("run", "--slices=2", "--hosts=2", "--", *DEMO, steps).finish()
    print(f"on GPUs: {on_gpus}\non CPUs: {losses_in(on_cpus)}")
    assert_allclose(on_gpus, losses_in(on_cpus), rtol=0, atol=1e-5)
