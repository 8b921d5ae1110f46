"""The pass that replaces reduce-scatter before jaxlib 0.12."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding
from numpy.testing import assert_array_equal

from byways.base.errors import FailureError
from byways.platforms.cpu import reduce_scatter

BROKEN = jax.__version_info__ < (0, 12)


def run(function, *arguments):
    """Also checks that the pass rewrote the program, and only on the releases that need it."""
    compiled = function.lower(*arguments).compile()
    text = compiled.as_text()
    assert (".replica-id." in text) == BROKEN  # The pass names its instructions like this.
    assert not (BROKEN and " reduce-scatter(" in text)
    return compiled(*arguments)


def on_each(function, mesh, **options):
    spec = P(*mesh.axis_names)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped, **options)


@pytest.fixture
def mesh(devices):
    return Mesh(np.array(devices)[[6, 1, 3, 0, 7, 2, 5, 4]].reshape(2, 4), ("x", "y"))


def test_every_axis_dimension_and_dtype(mesh):
    value = np.random.default_rng(0).integers(0, 8, (2, 4, 8, 3, 8))
    dtypes = ["int8", "uint16", "int32", "bfloat16", "float16", "float32", "complex64"]

    def scatters(v):
        return (
            lax.psum_scatter(v, "x", scatter_dimension=2, tiled=True),
            lax.psum_scatter(v, ("y", "x"), scatter_dimension=4),
            lax.psum_scatter(
                v, "y", scatter_dimension=2, tiled=True, axis_index_groups=[[3, 0], [1, 2]]
            ),
            [lax.psum_scatter(v.astype(d), "y", scatter_dimension=4, tiled=True) for d in dtypes],
        )

    along_x, along_both, in_pairs, along_y = run(on_each(scatters, mesh), value.astype(np.int32))
    assert_array_equal(along_x, np.stack(np.split(value.sum(0), 2, 1)))
    assert_array_equal(along_both, value.sum((0, 1)).reshape(8, 3, 4, 2).transpose(3, 2, 0, 1))
    ends, middle = value[:, 0] + value[:, 3], value[:, 1] + value[:, 2]
    halves = [ends[:, 4:], middle[:, :4], middle[:, 4:], ends[:, :4]]
    assert_array_equal(in_pairs, np.stack(halves, 1))
    for dtype, result in zip(dtypes, along_y, strict=True):
        assert result.dtype == dtype
        assert_array_equal(result, np.stack(np.split(value.sum(1), 4, 3), 1).astype(result.dtype))


def test_a_gradient_in_a_branch_in_a_loop_with_a_donated_argument(mesh):
    def step(at, v):
        def gradient(v):  # The transpose of an all-gather is a reduce-scatter.
            return jax.grad(lambda v: (lax.all_gather(v, "y") ** 2).sum() / 2)(v)

        return lax.cond(at % 2 == 0, gradient, lambda v: v + 1, v)

    value = np.arange(2 * 4 * 5, dtype=np.float32).reshape(2, 4, 5)
    x = jax.device_put(value, NamedSharding(mesh, P("x", "y")))
    loop = on_each(lambda v: lax.fori_loop(0, 3, step, v), mesh, donate_argnums=0)
    assert_array_equal(run(loop, x), (value * 4 + 1) * 4)
    assert x.is_deleted()


def test_a_sum_that_the_partitioner_scatters(devices):
    """For CPUs it writes an all-reduce and a slice by itself, so the pass may find nothing."""
    mesh = Mesh(np.array(devices), ("x",), axis_types=(AxisType.Explicit,))
    value = np.arange(64, dtype=np.float32).reshape(8, 8)

    @jax.jit
    def product(a, b):
        return jax.reshard(jnp.dot(a, b, out_sharding=P(unreduced={"x"})), P("x"))

    with jax.set_mesh(mesh):
        a, b = jax.device_put(value, P(None, "x")), jax.device_put(value, P("x"))
        assert not (BROKEN and " reduce-scatter(" in product.lower(a, b).compile().as_text())
        assert_array_equal(product(a, b), value @ value)


def test_a_mesh_that_is_only_partly_manual(mesh):
    value = np.arange(8 * 8, dtype=np.float32).reshape(8, 8)
    scatter = jax.shard_map(
        lambda v: lax.psum_scatter(v, "y", tiled=True),
        mesh=mesh,
        in_specs=P("y"),
        out_specs=P("y"),
        axis_names={"y"},
    )
    x = jax.device_put(np.tile(value, (4, 1)), NamedSharding(mesh, P("y", "x")))
    assert_array_equal(run(jax.jit(scatter), x), value * 4)


def test_layouts_and_memory_kinds_outlast_the_pass(mesh):
    value = np.arange(2 * 16 * 3, dtype=np.float32).reshape(2, 16, 3)
    sharding = NamedSharding(mesh, P("x", "y"))
    turned = Format(Layout((2, 0, 1)), sharding)
    outputs = (turned, sharding.with_memory_kind("pinned_host"))

    def scatter(v):
        part = lax.psum_scatter(v, "y", scatter_dimension=1, tiled=True)
        return part, -part

    function = on_each(scatter, mesh, in_shardings=turned, out_shardings=outputs)
    first, second = run(function, jax.device_put(value, turned))
    assert first.format.layout.major_to_minor == (2, 0, 1)
    assert second.sharding.memory_kind == "pinned_host"
    assert_array_equal(first, value.reshape(2, 4, 4, 3).sum(1))
    assert_array_equal(second, -value.reshape(2, 4, 4, 3).sum(1))


def test_an_executable_that_missed_the_pass_is_refused(monkeypatch):
    monkeypatch.setattr(reduce_scatter, "BROKEN", True)
    reduce_scatter.refuse_if_broken(
        '  %a = f32[] add(%b, %c), metadata={op_name="a reduce-scatter("}'
    )
    for shape in ("f32[4]{0}", "(f32[4]{0}, /*index=1*/f32[4]{0})"):
        with pytest.raises(FailureError, match=r"has a reduce-scatter.*jax 0\.12 or later"):
            reduce_scatter.refuse_if_broken(f"ENTRY %f {{\n  ROOT %a = {shape} reduce-scatter(%b)")
