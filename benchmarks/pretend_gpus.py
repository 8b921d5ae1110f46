"""The host's CPU time for a step on a PRETEND GPU, and whether a GPU with a backlog waits.

    tools/pretend_gpus/run python benchmarks/pretend_gpus.py

The threads that stand in for the GPU are left out. The CUDA driver's own time is not a real one's.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import harness
import report
from turns import SAMPLES, give_way

CALLS, BACKLOG, IDLE_COUNTER = 500, 40, 5


def host_seconds(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    own = (each for each in threads if not (each / "comm").read_text().startswith("pretend"))
    return sum(int((each / "schedstat").read_text().split()[0]) for each in own) / 1e9


def measure(folder, *pids):
    """The last of the processes has the GPU. With none, this process has it."""
    import jax
    import numpy as np

    from workloads import connect

    connect()
    pids, results = [os.getpid(), *map(int, pids)], {}
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    for leaves, fetches in ((1, False), (32, False), (1, True)):
        tree = step(jax.device_put([np.zeros(8, np.int32) for _ in range(leaves)]))
        samples = results[f"{leaves} array{'s' * (leaves > 1)}" + ", fetched" * fetches] = []
        for _ in range(SAMPLES // 2):
            give_way()
            before = list(map(host_seconds, pids))
            for _ in range(CALLS):
                tree = step(tree)
                if fetches:
                    np.asarray(tree[0])
            jax.block_until_ready(tree)
            after = map(host_seconds, pids)
            samples.append([(b - a) / CALLS for a, b in zip(before, after, strict=True)])
        assert tree[0][0] == CALLS * len(samples) + 1

    long = jax.jit(
        lambda x: jax.lax.fori_loop(0, 16, lambda _, v: jax.numpy.sin(v), x, unroll=True)
    )
    x = long(jax.device_put(np.ones(1 << 17, np.float32))).block_until_ready()
    counters = np.memmap(Path(folder, str(pids[-1])), np.int64, "r")
    idle = {}
    for name, waits in ((f"{BACKLOG} runs queued", False), ("a wait after each run", True)):
        give_way()
        first = long(x)
        x = long(first)
        first.block_until_ready()
        began, before = time.perf_counter(), int(counters[IDLE_COUNTER])
        for _ in range(BACKLOG):
            x = long(x.block_until_ready() if waits else x)
        x.block_until_ready()
        idle[name] = (int(counters[IDLE_COUNTER]) - before) / 1e6, time.perf_counter() - began
    return {"cpu": results, "idle": idle}


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PRETEND_GPU_COUNTERS"] = folder
        env = harness.TURNS | {"PRETEND_GPU_COUNTERS": folder}
        with harness.cluster(1, 1, 1, platform="cuda") as cluster:
            pids = cluster.pids["proxy"], cluster.pids["worker-0-0"]
            ours, theirs = harness.in_turns(
                harness.client(cluster.env | env | harness.PLUGIN, __file__, folder, *pids),
                harness.started(__file__, folder, env=env | {"JAX_PLATFORMS": "cuda"}),
            )
    lines = [("A step with", "Client", "Proxy", "Worker", "Plain JAX")]
    for name, samples in ours["cpu"].items():
        columns = *zip(*samples, strict=True), *zip(*theirs["cpu"][name], strict=True)
        lines.append((name, *(report.duration(statistics.median(each)) for each in columns)))
    print(report.table(*lines))
    for name, side in (("Byways", ours), ("Plain JAX", theirs)):
        for how, times in side["idle"].items():
            print(
                f"{name}, with {how}: the GPU had no work for",
                " of ".join(map(report.duration, times)),
            )


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
