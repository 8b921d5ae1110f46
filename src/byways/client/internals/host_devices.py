"""Lets one call mix the client's CPU devices with the CPU workers' devices of the same ids.

On one machine `jax.devices("cpu")[0]` is `jax.devices()[0]`, and programs use either name for it.
Here they are of two backends, so JAX would refuse such a call. The plugin compiles it for one of
the two, and JAX then copies the other's arguments, as it does uncommitted ones.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from byways.client.internals.backends import channels, private


def cpu_backends() -> tuple[Any, Any] | None:
    """The cluster's JAX backend and the client's local CPU one, or None without CPU workers."""
    bridge = private("xla_bridge")
    cluster, own = bridge.get_backend(), bridge.backends().get("cpu")
    return (cluster, own) if own and cluster in channels and cluster.platform == "cpu" else None


def _moved(sharding: Any, source: Any, target: Any) -> Any:
    """Move `sharding` from the backend `source` to the devices of `target` with the same ids.

    A sharding that is not on `source`, or that cannot be moved, is returned unchanged.
    """
    if not getattr(sharding, "_is_concrete", False):
        return sharding
    by_id = {device.id: device for device in target.devices()}
    if not all(each.client is source and each.id in by_id for each in sharding.device_set):
        return sharding
    devices = [by_id[device.id] for device in sharding._device_assignment]
    if isinstance(sharding, jax.NamedSharding):
        mesh = sharding.mesh
        grid = np.reshape(devices, mesh.axis_sizes)
        return sharding.update(mesh=jax.sharding.Mesh(grid, mesh.axis_names, mesh.axis_types))
    if len(devices) > 1:
        return sharding
    single: Any = jax.sharding.make_single_device_sharding
    return single(devices[0], memory_kind=sharding.memory_kind)


def _moved_beside(sharding: Any, other: Any, backends: tuple[Any, Any]) -> Any:
    """Move `sharding` to whichever of the two `backends` the sharding `other` is on."""
    is_on_first = other._device_assignment[0].client is backends[0]
    return _moved(sharding, *(backends[::-1] if is_on_first else backends))


def _lowering_for_either(stock: Callable[..., Any], mismatch: type[Exception]) -> Any:
    @functools.wraps(stock)
    def lower(jaxpr: Any, inputs: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(jaxpr, inputs, outputs, *args, **kwargs)
        except mismatch:
            if (backends := cpu_backends()) is None:
                raise
            # The results stay where the program asks for them, unless it asks for both backends.
            for moves_outputs in (False, True):
                for target, source in (backends, backends[::-1]):
                    move = functools.partial(_moved, source=source, target=target)
                    arguments = tuple(  # A reference is changed in place, and so cannot move.
                        each if isinstance(aval, jax.ref.AbstractRef) else move(each)
                        for aval, each in zip(jaxpr.in_avals, inputs, strict=True)
                    )
                    results = tuple(map(move, outputs)) if moves_outputs else outputs
                    with contextlib.suppress(mismatch):
                        return stock(jaxpr, arguments, results, *args, **kwargs)
            raise

    return lower


def _checking_for_either(stock: Callable[..., None]) -> Any:
    """Wrap JAX's check of the argument shardings of a function compiled ahead of time.

    The wrapper treats the client's CPU devices and the workers' with the same ids as equal.
    """

    def expected(argument: Any, sharding: Any, backends: tuple[Any, Any]) -> Any:
        is_array = isinstance(argument, jax.Array)
        return _moved_beside(sharding, argument.sharding, backends) if is_array else sharding

    @functools.wraps(stock)
    def check(arguments: Sequence[Any], shardings: Sequence[Any], *args: Any) -> None:
        try:
            stock(arguments, shardings, *args)
        except ValueError:
            if (backends := cpu_backends()) is None:
                raise
            pairs = zip(arguments, shardings, strict=False)
            with contextlib.suppress(ValueError):
                return stock(arguments, [expected(*pair, backends) for pair in pairs], *args)
            raise

    return check


def _assembling_from_either(stock: Callable[..., Any]) -> Any:
    @functools.wraps(stock)
    def assemble(shape: Any, sharding: Any, arrays: Any, **kwargs: Any) -> Any:
        try:
            return stock(shape, sharding, arrays, **kwargs)
        except ValueError:
            if (backends := cpu_backends()) is None:
                raise
            if not all(isinstance(each, jax.Array) for each in arrays):
                raise
            wanted = [_moved_beside(each.sharding, sharding, backends) for each in arrays]
        return stock(shape, sharding, jax.device_put(list(arrays), wanted), **kwargs)

    return assemble


def patch_host_devices() -> None:
    pjit, pxla = private("pjit"), private("interpreters.pxla")
    lower = _lowering_for_either(pjit._pjit_lower, private("stages").DeviceAssignmentMismatchError)
    check = _checking_for_either(pxla.check_array_xla_sharding_layout_match)
    pjit._pjit_lower, pxla.check_array_xla_sharding_layout_match = lower, check
    assemble = _assembling_from_either(jax.make_array_from_single_device_arrays)
    assemble.__module__ = "jax"  # Where pickle finds it, so that a sidecar gets the stock one.
    jax.make_array_from_single_device_arrays = assemble
