"""The first calls of 60 small eager programs over 4 devices, each with its result fetched."""

import json
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from train_transformer import register_backend
from turns import give_way

PROGRAMS = (
    lambda xp, x: x + x,
    lambda xp, x: x * 3,
    lambda xp, x: x / 2.5,
    lambda xp, x: x > 0.5,
    lambda xp, x: xp.sin(x),
    lambda xp, x: xp.exp(x),
    lambda xp, x: xp.sqrt(x),
    lambda xp, x: xp.maximum(x, 0.5),
    lambda xp, x: x.astype("int32"),
    lambda xp, x: x.T,
    lambda xp, x: x.reshape(-1),
    lambda xp, x: xp.cumsum(x, axis=1),
    lambda xp, x: x.argmax(axis=1),
    lambda xp, x: x.sum(),
    lambda xp, x: x.mean(axis=0),
)
WIDTHS = 8, 16, 24, 32


def main():
    register_backend()
    assert jax.device_count() == 4
    by_rows = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x"))
    values = [np.random.default_rng(width).random((8, width), np.float32) for width in WIDTHS]
    arrays = jax.block_until_ready(jax.device_put(values, by_rows))
    give_way()
    began = time.perf_counter()
    results = [np.asarray(program(jnp, x)) for x in arrays for program in PROGRAMS]
    seconds = time.perf_counter() - began
    give_way()
    expected = [program(np, x) for x in values for program in PROGRAMS]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5)
    print(json.dumps({"first_calls": [seconds]}))


if __name__ == "__main__":
    main()
