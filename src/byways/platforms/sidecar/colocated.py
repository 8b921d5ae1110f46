"""Runs colocated Python functions, to which JAX looks like one process of a multi-host job.

This runs in the sidecar, whose interpreter need not have Byways or its other dependencies.
"""

import contextlib
import gc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.experimental.colocated_python import func_backend, serialization
from jaxlib import _jax, _pathways

from byways.platforms.sidecar import spanning
from byways.platforms.sidecar.fields import pack_strings, unpack_bytes, unpack_strings

JAX_VERSION = jax.__version__

_UNPACK = {"T": unpack_strings, "y": unpack_bytes}
"""Decoders for items that vary in size, by dtype kind: NumPy's strings and JAX's `bytes_dtype`."""
_WIDE = ("int64", "uint64", "float64", "complex128")


class ResultError(Exception):
    """A colocated function returned something other than what its output specs declare."""


def become_host(host: int, devices: Sequence[int], first: int) -> None:
    """Set up the sidecar's JAX as host number `host` of the cluster.

    JAX then lists every CPU device under the id that the client knows it by, counting from `first`.
    Only this host's devices are addressable. `devices` has each host's number of devices.
    """
    hosts = dict(enumerate((at for at, count in enumerate(devices) for _ in range(count)), first))
    own = {device for device, at in hosts.items() if at == host}
    jax.extend.backend.register_backend_factory(
        "cpu", lambda: _pathways._create_cpu_client(own, hosts), fail_quietly=False
    )
    jax.devices()
    spanning.install()

    # A first call stashes its result for a second program to collect. If the call failed on another
    # host, nothing collects the result, and a retry would fail on the stale entry.
    store: Any = func_backend.SINGLETON_RESULT_STORE
    push = store.push

    def replace(uid: int, result: Any) -> None:
        with contextlib.suppress(ValueError):
            store.pop(uid)
        push(uid, result)

    store.push = replace


def collect() -> None:
    gc.collect()
    _jax.collect_garbage()


class Function:
    """An unpickled colocated function, with the specs of its arguments and results."""

    def __init__(self, code: bytes) -> None:
        parts = serialization._deserialize(code)
        self._function, self._in_tree, self._inputs, self._out_tree, self._outputs, _ = parts
        # The client does not say whether x64 is on, but a 64-bit argument or result implies it.
        self._wide = any(spec.dtype.name in _WIDE for spec in (*self._inputs, *self._outputs))

    def call(self, buffers: Sequence[memoryview]) -> list[Any]:
        """Call the function on this host's shards, and return the results' shards, all as bytes."""
        with jax.enable_x64(True) if self._wide else contextlib.nullcontext():
            given = iter(buffers)
            args, kwargs = self._in_tree.unflatten([_array(spec, given) for spec in self._inputs])
            results, tree = jax.tree.flatten(self._function(*args, **kwargs))
            if tree != self._out_tree:
                raise ResultError(f"it returned {tree}, where {self._out_tree} was expected")
            return [
                shard
                for index, (spec, result) in enumerate(zip(self._outputs, results, strict=True))
                for shard in _shards(index, spec, result)
            ]


def _array(spec: Any, buffers: Iterator[memoryview]) -> jax.Array:
    shape, kind = spec.sharding.shard_shape(spec.shape), spec.sharding.memory_kind
    devices, shards = spec.sharding._addressable_device_assignment, []
    for device, buffer in zip(devices, itertools.islice(buffers, len(devices)), strict=True):
        if unpack := _UNPACK.get(spec.dtype.kind):
            values, target = np.array(unpack(buffer), spec.dtype), device
        else:
            values, target = np.frombuffer(buffer, spec.dtype), _on(device, kind)
        shards.append(jax.device_put(values.reshape(shape), target, may_alias=True))
    return jax.make_array_from_single_device_arrays(
        spec.shape, spec.sharding, shards, dtype=spec.dtype
    )


def _on(device: Any, memory_kind: str) -> Any:
    if memory_kind == device.default_memory().kind:
        return device
    return serialization._unreduce_single_device_sharding(device.id, memory_kind)


def _shards(index: int, spec: Any, result: Any) -> list[Any]:
    if not isinstance(result, jax.Array | np.ndarray | np.generic):
        raise ResultError(f"result {index} is a {type(result).__name__}, not an array")
    if result.shape != spec.shape or result.dtype != spec.dtype:
        raise ResultError(
            f"result {index} is {result.dtype}{list(result.shape)}, where "
            f"{spec.dtype}{list(spec.shape)} was expected. Every call must return what "
            "out_specs_fn says, or else what the first call returned"
        )
    packed: dict[tuple[int, int], Any] = {}  # Replicas that share their memory are sent once.
    shards: list[Any] = []
    for values in _cut(index, spec, result):
        if spec.dtype.kind in _UNPACK:
            shards.append(pack_strings(values.reshape(-1).tolist()))
        else:
            flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            shards.append(packed.setdefault((flat.ctypes.data, flat.size), flat))
    return shards


def _cut(index: int, spec: Any, result: Any) -> Iterator[Any]:
    """The shard of `result` for each of this host's devices, in the order of the device list."""
    on_devices = isinstance(result, jax.Array)
    held = {shard.device: shard for shard in result.addressable_shards} if on_devices else {}
    parts = spec.sharding.devices_indices_map(spec.shape)
    for device in spec.sharding._addressable_device_assignment:
        part, shard = parts[device], held.get(device)
        if shard is not None and _bounds(shard.index, spec.shape) == _bounds(part, spec.shape):
            yield np.asarray(shard.data)
        elif not on_devices or result.is_fully_addressable or result.is_fully_replicated:
            yield np.asarray(result)[(*part, ...)]
        else:
            raise ResultError(
                f"result {index} has the sharding {result.sharding}, where {spec.sharding} was "
                "expected, and a sidecar cannot fetch the shards of other hosts"
            )


def _bounds(part: Sequence[slice], shape: Sequence[int]) -> list[tuple[int, int, int]]:
    return [span.indices(size) for span, size in zip(part, shape, strict=True)]
