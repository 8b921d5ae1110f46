"""Memory under bulk traffic and over a million calls, and CPU at rest."""

import json
import os
import re
import time
from pathlib import Path

import jax
import numpy as np
import psutil

import byways
from workloads import MIB, add_one, random_bytes

CALLS, IDLE_SECONDS = 10**6, 10


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def bulk(cluster):
    """4 GiB up and then down, all asked for at once."""
    value = random_bytes(256 * MIB)
    arrays = [jax.device_put(value, jax.devices()[n % 2]) for n in range(16)]
    assert all(np.array_equal(fetched, value) for fetched in jax.device_get(arrays))
    return {
        "the proxy's peak while 4 GiB go up and come down": f"{peak_mib(cluster.pids['proxy'])} MiB"
    }


def many_calls(cluster):
    pids = {
        "client": os.getpid(),
        "proxy": cluster.pids["proxy"],
        "worker": cluster.pids["worker-0-0"],
    }
    step, x, sizes = jax.jit(add_one), jax.numpy.int32(0), []
    for call in range(1, CALLS + 1):
        x = step(x)
        if call % 1000 == 0:
            assert x.item() == call
        if call in (CALLS // 10, CALLS):
            sizes.append(
                {name: psutil.Process(pid).memory_info().rss >> 20 for name, pid in pids.items()}
            )
    return {
        f"the {name} after 10^5 and 10^6 calls": f"{sizes[0][name]} and {sizes[1][name]} MiB"
        for name in pids
    }


def idle():
    def used():
        return sum(
            sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True)
        )

    before = used()
    time.sleep(IDLE_SECONDS)
    return {
        "all roles of an idle 2-host cluster": f"{(used() - before) / IDLE_SECONDS:.1%} of a core"
    }


if __name__ == "__main__":
    with byways.Cluster(hosts=2) as cluster:
        print(json.dumps(many_calls(cluster) | idle() | bulk(cluster)))
