"""JAX's functions that the plugin patches can be sent to a sidecar."""

import jax
import numpy as np
import pytest
from jax.experimental.colocated_python import colocated_python

from support import sharded

pytest.importorskip("cloudpickle")


@pytest.mark.slow
def test_a_colocated_function_may_refer_to_them(devices):
    double = jax.jit(lambda x: 2 * x)
    get, assemble = jax.device_get, jax.make_array_from_single_device_arrays

    @colocated_python
    def work(x):
        shards = [jax.device_put(get(double(s.data)) + 1, s.device) for s in x.addressable_shards]
        return assemble(x.shape, x.sharding, shards)

    x = jax.device_put(np.arange(4, dtype=np.int32), sharded(devices[:2], "x"))
    assert double(x).tolist() == [0, 2, 4, 6]
    assert work(x).tolist() == [1, 3, 5, 7]
