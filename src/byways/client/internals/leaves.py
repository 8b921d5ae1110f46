"""Describes a published array's type and sharding as JSON, and makes an array from that."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from byways.base.errors import BywaysError
from byways.client.internals.backends import private


def op_sharding(array: Any) -> bytes:
    """The encoded `OpSharding` of an array, or of anything else with a sharding and a shape."""
    sharding = array.sharding._to_xla_hlo_sharding(len(array.shape))
    return sharding.to_proto().SerializeToString()  # type: ignore[no-any-return]


def describe(array: Any) -> dict[str, Any]:
    sharding = array.sharding
    described = {
        "dtype": "T" if array.dtype.kind == "T" else array.dtype.name,  # "T" is for strings.
        "shape": array.shape,
        "weak_type": array.weak_type,
        "committed": array.committed,
        "memory_kind": sharding.memory_kind,
        "devices": [device.id for device in sharding._device_assignment],
    }
    if isinstance(sharding, jax.NamedSharding):
        mesh, spec = sharding.mesh, sharding.spec
        types = [each.name for each in mesh.axis_types]
        described["mesh"] = mesh.axis_sizes, mesh.axis_names, types
        described["spec"] = list(spec._partitions), list(spec.unreduced), list(spec.reduced)
    elif len(sharding.device_set) > 1:
        raise BywaysError(
            f"cannot publish an array with a {type(sharding).__name__}: give it a NamedSharding "
            "with jax.device_put"
        )
    return described


def handlers_for(backend: Any, leaves: list[dict[str, Any]]) -> list[Callable[..., Any]]:
    """Return one function per array description, which wraps a program's output as a `jax.Array`.

    `leaves` are JSON descriptions from `describe`, with each array's type and sharding. The
    functions are for jaxlib's `consume_with_handlers`.
    """
    by_id = {device.id: device for device in backend._get_all_devices()}
    handlers = []
    for leaf in leaves:
        sharding = _sharding(leaf, [by_id[number] for number in leaf["devices"]])
        plain = jax.core.ShapedArray(leaf["shape"], np.dtype(leaf["dtype"]), leaf["weak_type"])
        aval = private("core").update_aval_with_sharding(plain, sharding)
        handler = private("interpreters.pxla").global_aval_to_result_handler
        handlers.append(handler(aval, sharding, leaf["committed"]))
    return handlers


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _sharding(leaf: dict[str, Any], devices: list[Any]) -> Any:
    kind = leaf["memory_kind"]
    if "mesh" not in leaf:
        single: Any = jax.sharding.make_single_device_sharding
        return single(devices[0], memory_kind=kind)
    (sizes, names, types), (parts, unreduced, reduced) = leaf["mesh"], leaf["spec"]
    kinds = tuple(jax.sharding.AxisType[name] for name in types)
    mesh = jax.sharding.Mesh(np.array(devices).reshape(sizes), _tuples(names), kinds)
    spec = jax.P(*_tuples(parts), unreduced=set(unreduced), reduced=set(reduced))  # type: ignore[no-untyped-call]
    return jax.NamedSharding(mesh, spec, memory_kind=kind)
