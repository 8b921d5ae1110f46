"""`jax.make_mesh` over several slices, against the same call on the client's own CPU devices."""

import jax
import numpy as np
import pytest
from jax.experimental import mesh_utils

AXES = "data", "model"


def slices_of(mesh):
    return np.vectorize(lambda device: device.slice_index)(mesh.devices).tolist()


@pytest.mark.parametrize("shape", [(8,), (4, 2), (8, 1), (1, 8), (2, 2, 2), (3, 2), (5,), (2, 2)])
def test_a_mesh_is_as_on_one_machine(devices, shape):
    names = tuple("abc"[: len(shape)])
    for types in (None, (jax.sharding.AxisType.Auto,) * len(shape)):
        mesh = jax.make_mesh(shape, names, types)
        local = jax.make_mesh(shape, names, types, devices=jax.devices("cpu"))
        assert mesh == jax.sharding.Mesh(
            np.array(devices)[local.device_ids], names, local.axis_types
        )


def test_slices_lie_along_the_first_axes_in_any_order_of_devices(devices):
    mixed = [devices[at] for at in (7, 0, 6, 1, 5, 2, 4, 3)]
    mesh = jax.make_mesh((4, 2), AXES, devices=mixed)
    assert slices_of(mesh) == [[1, 1], [1, 1], [0, 0], [0, 0]]
    value = np.arange(64, dtype=np.float32).reshape(8, 8)
    x = jax.device_put(value, jax.NamedSharding(mesh, jax.P(*AXES)))
    np.testing.assert_array_equal(jax.jit(lambda v: v.sum(0))(x), value.sum(0))


def test_the_other_ways_and_jaxs_errors_are_unchanged(devices):
    plain = mesh_utils.create_device_mesh((4, 2))
    hybrid = mesh_utils.create_hybrid_device_mesh((2, 2), (2, 1))
    assert plain.tolist() == hybrid.tolist() == jax.make_mesh((4, 2), AXES).devices.tolist()
    with pytest.raises(ValueError, match="Number of devices 8 must be >="):
        jax.make_mesh((4, 4), AXES)


def test_it_may_be_the_call_that_connects(cluster, start_client):
    script = """
        from jax import make_mesh
        print("ids", make_mesh((2, 4), ("data", "model")).device_ids.tolist())
    """
    assert "ids [[0, 1, 2, 3], [4, 5, 6, 7]]" in start_client(cluster.env, script).finish()
