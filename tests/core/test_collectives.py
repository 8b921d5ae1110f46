"""Every collective that CPUs have, against NumPy, on blocks larger than a socket's buffer.

A sender that reuses its memory too early is right on small blocks, as jaxlib's reduce-scatter was
before 0.12.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh

MIB = 1 << 20
PERIOD = 1021


def ring(size):
    return [(at, (at + 1) % size) for at in range(size)]


# Each has what a device does with its blocks, one for each member of its group, and then what NumPy
# expects from all of them, indexed by member, group, block and element.
COLLECTIVES = {
    "psum_scatter": (
        lambda v: lax.psum_scatter(v, "member", tiled=True),
        lambda x: x.sum(0).swapaxes(0, 1)[:, :, None],
    ),
    "psum": (lambda v: lax.psum(v, "member"), lambda x: x.sum(0)),
    "pmax": (lambda v: lax.pmax(v, "member"), lambda x: x.max(0)),
    "pmin": (lambda v: lax.pmin(v, "member"), lambda x: x.min(0)),
    "all_gather": (lambda v: lax.all_gather(v[0], "member"), lambda x: x[:, :, 0].swapaxes(0, 1)),
    "all_to_all": (lambda v: lax.all_to_all(v, "member", 0, 0), lambda x: x.swapaxes(0, 2)),
    "ppermute": (lambda v: lax.ppermute(v, "member", ring(len(v))), lambda x: np.roll(x, 1, 0)),
}


def check(devices, members, block_bytes, dtype, names, runs):
    """A block repeats a random pattern, so that only patterns pass through the client."""
    mesh = Mesh(np.array(devices).reshape(members, -1), ("member", "group"))
    spec, repeats = P(*mesh.axis_names), block_bytes // np.dtype(dtype).itemsize // PERIOD
    # Sums of these are exact in every dtype and in any order.
    patterns = np.random.default_rng(0).integers(-15, 16, (*mesh.devices.shape, members, PERIOD))

    def count_wrong(function, pattern, expected):
        result = function(jnp.tile(pattern[0, 0].astype(dtype), repeats))
        wrong = result.reshape(len(result), repeats, PERIOD) != expected[0, 0, :, None].astype(
            dtype
        )
        return wrong.sum().reshape(1, 1)

    for name in names:
        function, reference = COLLECTIVES[name]
        expected = reference(patterns)
        expected = np.broadcast_to(expected, (*mesh.devices.shape, *expected.shape[-2:])).copy()
        on_each = functools.partial(count_wrong, function)
        program = jax.jit(jax.shard_map(on_each, mesh=mesh, in_specs=spec, out_specs=spec))
        for run in range(runs):
            wrong = np.asarray(program(patterns, expected))
            assert not wrong.any(), f"wrong elements on each device, in run {run} of {name}"


def test_between_two_hosts(devices):
    check(devices[:4], 2, 8 * MIB, "float32", COLLECTIVES, runs=1)


def test_repeated_reduce_scatter(devices):
    check(devices, 2, 16 * MIB, "float32", ["psum_scatter"], runs=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "members"),
    [
        (8, 2),
        (6, 3),
        pytest.param(4, 4, marks=pytest.mark.heavy),
        pytest.param(5, 5, marks=pytest.mark.heavy),
    ],
)
def test_groups_of_any_size(devices, count, members):
    check(devices[:count], members, 8 * MIB, "float32", COLLECTIVES, runs=2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "int32", "bfloat16", "float16", "float64", "complex64"])
def test_each_kind_of_dtype(devices, dtype):
    unordered = {"pmax", "pmin"} if dtype == "complex64" else set()
    with jax.enable_x64():
        check(devices[::4], 2, 8 * MIB, dtype, sorted(COLLECTIVES.keys() - unordered), runs=1)
