"""Turns tensors of safetensors files into arrays, which the workers or the client read."""

import contextlib
import difflib
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from byways.base.errors import BywaysError, Code, FailureError
from byways.base.locations import read_location
from byways.base.paths import absolute
from byways.base.shapes import Box
from byways.base.stores import failure_of
from byways.client.internals.storage import requests
from byways.ifrt.sharding import box_shape
from byways.safetensors.catalog import Catalog
from byways.safetensors.files import open_file
from byways.safetensors.header import Header, read_header
from byways.safetensors.shards import plan_reads

Sharding = jax.sharding.Sharding
Placement = Sharding | Callable[[str, tuple[int, ...]], Sharding] | None
_SECONDS = 24 * 3600
_FIXABLE = Code.INVALID_ARGUMENT.name, Code.FAILED_PRECONDITION.name


def locate(path: str | os.PathLike[str]) -> str:
    """The checked, absolute location of a file or folder of weights."""
    return read_location(absolute(path))


def load_tensors(
    path: object, catalog: Catalog, wanted: list[tuple[str, Any]], sharding: Placement, upload: bool
) -> list[Any]:
    """Load a `jax.Array` for each pair of tensor name and abstract array in `wanted`.

    All names, shapes and shardings are checked before any tensor is read.
    """
    if missing := [name for name, _ in wanted if name not in catalog]:
        more = f", nor {len(missing) - 1:,} more that you asked for" * (len(missing) > 1)
        nearest = ", ".join(map(repr, difflib.get_close_matches(missing[0], catalog, 3, 0)))
        raise BywaysError(f"{path} has no tensor {missing[0]!r}{more}. The nearest are {nearest}")
    items = []
    for name, leaf in wanted:
        header = catalog[name]
        target = _target(name, header, leaf, sharding)
        items.append(requests.Item(header.path, name, target, header.fingerprint))
    on_workers = [not upload and requests.on_byways(item.array.sharding) for item in items]
    there = iter(_read_on_workers(list(itertools.compress(items, on_workers))))
    with plain_errors(path):
        here = iter(_read_here([i for i, on in zip(items, on_workers, strict=True) if not on]))
    return [next(there if on else here) for on in on_workers]


@contextlib.contextmanager
def plain_errors(path: object) -> Iterator[None]:
    try:
        yield
    except FailureError as error:
        raise BywaysError(str(error)) from None
    except FileNotFoundError as error:
        raise BywaysError(
            f"there is no {error.filename}. Check the path, and that the download finished"
        ) from None
    except (OSError, ValueError) as error:  # TensorStore raises `ValueError`.
        raise BywaysError(failure_of(error, f"cannot read {path}").message) from None


def saved_type(name: str, header: Header) -> np.dtype:
    tensor = header.tensors[name]
    if tensor.dtype is None:
        raise BywaysError(
            f"{name!r} in {header.path} has the type {tensor.type_name}, which Byways cannot read. "
            "Name the other tensors with `like`"
        )
    return tensor.dtype


def _target(name: str, header: Header, leaf: Any, placement: Placement) -> Any:
    saved_type(name, header)
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise BywaysError(f"`like` has {leaf!r} for {name!r}: give an array or a ShapeDtypeStruct")
    if (shape := header.tensors[name].shape) != tuple(leaf.shape):
        raise BywaysError(f"{name!r} in {header.path} has shape {shape}, not {tuple(leaf.shape)}")
    sharding = _own_sharding(leaf) or (placement(name, shape) if callable(placement) else placement)
    if sharding is None:
        single: Any = jax.sharding.make_single_device_sharding
        sharding = single(jax.local_devices()[0])
    if not isinstance(sharding, Sharding):
        raise BywaysError(f"{name!r} has {sharding!r} for a sharding: give a jax.NamedSharding")
    try:
        sharding.shard_shape(shape)
    except (ValueError, IndexError) as error:
        raise BywaysError(
            f"{name!r}, of shape {shape}, does not fit its sharding: {error}"
        ) from None
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)  # type: ignore[no-untyped-call]


def _own_sharding(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    mesh = jax.sharding.get_mesh()  # `jax.eval_shape` gives shardings whose mesh has no devices.
    return None if mesh.empty else jax.NamedSharding(mesh, leaf.sharding.spec)


def _read_on_workers(items: list[requests.Item]) -> list[Any]:
    try:
        arrays, tokens = requests.read(items, _SECONDS, "safetensors_request")
        requests.wait(tokens)
    except jax.errors.JaxRuntimeError as error:
        code, _, text = str(error).partition(": ")
        if code not in _FIXABLE:
            raise
        raise BywaysError(f"{text}. With upload=True, the client reads the files instead") from None
    return arrays


def _read_here(items: list[requests.Item]) -> list[Any]:
    """Read the tensors in the client and upload them, one at a time to limit its memory."""
    arrays: dict[int, Any] = {}
    ordered = sorted(items, key=lambda item: item.location)
    for path, group in itertools.groupby(ordered, lambda item: item.location):
        file = open_file(path)
        header = read_header(file, path)
        with ThreadPoolExecutor(file.readers, "byways-safetensors") as threads:
            for item in group:
                if header.fingerprint != item.fingerprint:
                    raise BywaysError(f"{path} was replaced while it was being read. Load it again")
                like = item.array
                indices = like.sharding.addressable_devices_indices_map(like.shape).values()
                boxes = {_box(index, like.shape) for index in indices}
                shards = {box: np.empty(box_shape(box), like.dtype) for box in boxes}
                list(threads.map(lambda read: read(), plan_reads(file, header, item.name, shards)))
                arrays[id(item)] = _place(like, shards)
    return [arrays[id(item)] for item in items]


def _place(like: Any, shards: dict[Box, np.ndarray]) -> Any:
    array: jax.Array = jax.make_array_from_callback(
        like.shape, like.sharding, lambda index: shards[_box(index, like.shape)], like.dtype
    )
    return array.block_until_ready()


def _box(index: Any, shape: tuple[int, ...]) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))
