"""The client of test_partition.py. At each `pause`, the test breaks or mends the network."""

import concurrent.futures
import os
import sys

import jax
import numpy as np

from byways.client.environment import pointed_at
from support import assert_lost, assert_ordinary, endless, error_of, per_device, total, wait_until


def pause(request):
    print(request, flush=True)
    input()


def during_a_collective(devices):
    loop = endless(devices)
    loop(np.zeros(2)).block_until_ready()
    stuck = loop(np.ones(2))
    pause("break when busy")
    return [stuck]


def during_a_transfer(devices):
    value = np.ones(8 << 20, np.uint8)
    arrays = [jax.device_put(value, device) for device in devices]
    jax.block_until_ready(
        [jax.device_put(x, d) for x, d in zip(arrays, devices[::-1], strict=True)]
    )
    pause("break")
    return [jax.device_put(x, d) for x, d in zip(arrays, devices[::-1], strict=True)]


def during_a_compile(devices):
    program = per_device(lambda x: jax.lax.pmin(x, "x") * 41, devices).lower(np.ones(2))
    pause("stop the compiler")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = pool.submit(program.compile)
        pause("break, and let the compiler go on")
    return [compiling.result()(np.ones(2))]


def while_a_gang_forms(devices):
    program = per_device(lambda x: jax.lax.psum(x, "x"), devices[::-1]).lower(np.ones(2)).compile()
    pause("break")
    return [program(np.ones(2))]


def works(devices):
    try:
        return total(devices)
    except jax.errors.JaxRuntimeError as error:
        assert "DATA_LOSS" in str(error)
        return False


def main(kind, *moments):
    devices = jax.devices()
    kept = jax.device_put(3, devices[0])
    for moment in moments:
        wait_until(lambda: works(devices), "both slices")
        other = jax.device_put(4, devices[1]).block_until_ready()
        for result in globals()[moment](devices):
            if kind == "cut_off":
                assert_lost(result, 1)
            else:
                assert_ordinary(message := error_of(result))
                assert "host 0" in message
                assert int(other + 1) == 5
        assert int(kept + 1) == 4
        pause("heal")
    wait_until(lambda: works(devices), "both slices")
    pause("done")


if __name__ == "__main__":
    with pointed_at(os.environ.copy()):
        main(*sys.argv[1:])
