"""Lets the program overwrite a NumPy array as soon as the call that uploads it has returned.

The stock client reads the array later, on another thread, and has no setting that changes that. So
the plugin uploads the array itself, or else the client gets a copy, or the call waits until the
client has let go of the array. Views that the client would refuse work too.

jaxlib uploads in two places. One is `batched_device_put`, which Python calls. The other is jit's
C++ path, which leaves an argument to Python if that argument has a layout.
"""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from byways.client.internals.backends import channels, private
from byways.client.internals.calls import Calls, HostArgument
from byways.client.internals.programs import cache, describer, require_tags
from byways.client.internals.upload_programs import Upload
from byways.client.transfers import LARGE_BYTES

_POLL_SECONDS = 0.001


def _is_local(shard: Any) -> bool:
    """Whether `shard` is a JAX array of another backend, and so may alias NumPy's memory."""
    sharding: Any = shard.sharding if isinstance(shard, jax.Array) else None
    return sharding is not None and sharding._device_assignment[0].client not in channels


def _watched_view(array: Any, owners: list[weakref.ref[Any]]) -> Any:
    """Return a view of `array`, and add to `owners` a weak reference that dies with the view."""
    flat = np.frombuffer(np.asarray(array).reshape(-1).view(np.uint8).data, array.dtype)
    owners.append(weakref.ref(flat.base))
    return flat.reshape(array.shape).view(type(array))


def _distinct(shards: Sequence[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """Return the distinct shards, and for each of `shards` its index among them.

    Views of the same memory count as one shard.
    """
    places: list[Any] = list(map(id, shards))
    if len(set(places)) > 1 and all(isinstance(each, np.ndarray) for each in shards):
        places = [(each.ctypes.data, each.shape, each.strides) for each in shards]
    by_place = dict(zip(places, shards, strict=True))
    numbers = {place: number for number, place in enumerate(by_place)}
    return list(by_place.values()), tuple(map(numbers.__getitem__, places))


def _detached(shards: list[Any], owners: list[weakref.ref[Any]]) -> list[Any]:
    """Return what the stock client should upload in place of `shards`: copies, or else views.

    Large shards are not copied. Each gets a view, with a weak reference in `owners`, and may be
    overwritten once all those references are dead.
    """
    arrays = {
        at: np.asanyarray(shard)
        for at, shard in enumerate(shards)
        if isinstance(shard, np.ndarray) or _is_local(shard)
    }
    large, detached = sum(array.nbytes for array in arrays.values()) > LARGE_BYTES, shards[:]
    for at, array in arrays.items():
        if large and array.flags.c_contiguous and not array.dtype.hasobject:
            detached[at] = _watched_view(array, owners)
        else:
            detached[at] = array.copy("K")  # Unlike `np.array`, this keeps JAX's subclass.
    return detached


class _Uploads:
    def __init__(self) -> None:
        client, self._pxla = private("lib").xla_client, private("interpreters.pxla")
        self._stock_put, self._stock_shard_args = client.batched_device_put, self._pxla.shard_args
        self._collect_garbage = private("lib")._jax.collect_garbage
        self._canonical, self._describe = private("dtypes").canonicalize_value, describer()
        self._upload = cache(self._plan, 256)
        _ = require_tags().transfer_guard_host_to_device, self._pxla.global_aval_to_result_handler

    def _plan(
        self, aval: Any, sharding: Any, rows: tuple[int, ...], committed: bool
    ) -> Upload | None:
        if type(aval) is not jax.core.ShapedArray:
            return None
        leaf = self._describe(sharding, aval.shape, aval.dtype, aval.weak_type)
        return Upload(leaf, rows, aval, committed) if leaf else None

    def put(
        self,
        aval: Any,
        sharding: Any,
        xs: Any,
        devices: Any,
        committed: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not (devices and devices[0].client in channels):
            return self._stock_put(aval, sharding, xs, devices, committed, *args, **kwargs)
        shards, rows = _distinct(xs)
        if all(isinstance(each, np.ndarray | np.generic) for each in shards):
            upload = self._upload(aval, sharding, rows, committed)
            if (
                upload
                and tuple(devices) == (leaf := upload.leaf).spread.devices
                and len(rows) == len(devices)
                and all((x.dtype, x.shape) == (leaf.dtype, leaf.shard_shape) for x in shards)
                and (array := upload(shards)) is not None
            ):
                return array
        owners: list[weakref.ref[Any]] = []
        shards = _detached(shards, owners)
        xs = [shards[row] for row in rows]
        array = self._stock_put(aval, sharding, xs, devices, committed, *args, **kwargs)
        del shards, xs
        while any(owner() is not None for owner in owners):
            time.sleep(_POLL_SECONDS)
            # jaxlib's threads drop their Python references only in this call.
            self._collect_garbage()
        return array

    def shard_args(
        self, shardings: Any, layouts: Any, semantics: Any, xs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if len(layouts) != 1 or type(layout := layouts[0]) is not HostArgument:
            return self._stock_shard_args(shardings, layouts, semantics, xs, *args, **kwargs)
        if (array := layout.upload(xs[0])) is not None:
            return [array]
        if not layout.alone:
            return self._stock_shard_args(shardings, [None], semantics, xs, *args, **kwargs)
        value, sharding = self._canonical(xs[0]), shardings[0]
        return [self.put(jax.typeof(value), sharding, [value], sharding._device_assignment)]


def patch_uploads() -> None:
    client, extension = private("lib").xla_client, private("lib")._jax
    pjit, pxla, uploads = private("pjit"), private("interpreters.pxla"), _Uploads()
    registry, calls = private("tree_util").dispatch_registry, Calls()
    stock_fastpath, stock_aot_call = pjit._get_fastpath_data, pxla.MeshExecutable.create_cpp_call
    make_jit, cache_keys, shard_arg = extension.pjit, pxla.JitGlobalCppCacheKeys, pxla.cc_shard_arg
    _ = pxla.MeshExecutableFastpathData.in_device_local_layouts

    @functools.wraps(stock_fastpath)  # A jitted function's pickle must refer to this by name.
    def fastpath_data(executable: Any, tree: Any, arguments: Any, *args: Any) -> Any:
        fastpath = stock_fastpath(executable, tree, arguments, *args)
        return calls.take_over(fastpath, arguments)

    def aot_call(executable: Any, params: Any) -> Any:
        if (stock := stock_aot_call(executable, params)) is None:
            return None

        def cache_miss(*args: Any, **kwargs: Any) -> Any:
            results, fastpath, *rest = stock._cache_miss(*args, **kwargs)
            arguments = jax.tree.leaves((args, kwargs))
            return results, calls.take_over(fastpath, arguments), *rest

        name = executable.unsafe_call.name
        return make_jit(name, None, cache_miss, [], [], cache_keys(), registry, shard_arg)

    client.batched_device_put, pxla.shard_args = uploads.put, uploads.shard_args
    pjit._get_fastpath_data, pxla.MeshExecutable.create_cpp_call = fastpath_data, aot_call
    if hasattr(extension, "shard_args"):
        extension.shard_args = functools.partial(_shard_in_python, extension.shard_args)


def _shard_in_python(
    stock: Callable[..., Any], shardings: Any, *args: Any, fallback: Callable[..., Any]
) -> Any:
    """Shard arguments with the Python `fallback` if they go to Byways, or else with `stock`.

    With `jax_use_cpp_shard_args`, the C++ code would bypass the plugin's safe upload.
    """
    if any(sharding._device_assignment[0].client in channels for sharding in shardings):
        return fallback(shardings, *args)
    return stock(shardings, *args, fallback=fallback)
