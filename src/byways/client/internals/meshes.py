"""Lets `jax.make_mesh` take the devices of several slices, which JAX refuses.

That function is often what first connects, and so it is already running when the plugin loads.
Replacing it would come too late. The plugin replaces the `mesh_utils` that it is about to use.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from byways.client.internals.backends import channels, private


class _Grid:
    """Wraps an array of devices, to get it past `jax.make_mesh`'s check for several slices.

    That check reads `flat`, which shows no device, while `Mesh` converts this to the real array.
    """

    flat = (None,)

    def __init__(self, devices: Any) -> None:
        self._devices, self.shape = devices, devices.shape

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        return self._devices


def _within_slice(shape: Sequence[int], size: int) -> tuple[int, ...]:
    """The shape in which to arrange one slice's `size` devices, as part of a mesh of `shape`.

    It ends with as many of the mesh's last axes as divide `size`, and its first axis takes the
    rest. For example, 8 devices in a mesh of shape (6, 4) get the shape (2, 4).
    """
    inner: list[int] = []
    for axis in reversed(shape):
        if size % axis:
            break
        inner.insert(0, axis)
        size //= axis
    return size, *inner


def _across_slices(stock: Callable[..., Any]) -> Callable[..., Any]:
    def create_device_mesh(shape: Sequence[int], devices: Sequence[Any], **options: Any) -> Any:
        slices: dict[int, list[Any]] = {}
        if all(getattr(device, "client", stock) in channels for device in devices):
            for device in devices:
                slices.setdefault(device.slice_index, []).append(device)
        if len(slices) < 2:
            return stock(shape, devices, **options)
        options["allow_split_physical_axes"] = True  # The program chose no shape for one slice.
        parts = [stock(_within_slice(shape, len(own)), own, **options) for own in slices.values()]
        return _Grid(np.concatenate([part.ravel() for part in parts]).reshape(shape))

    return create_device_mesh


def patch_make_mesh() -> None:
    module = private("sharding_impls")
    ours = types.SimpleNamespace(**vars(module.mesh_utils))
    ours.create_device_mesh = _across_slices(ours.create_device_mesh)
    module.mesh_utils = ours
