"""Has the workers write and read checkpoints, whichever of Orbax's array handlers is in use.

This applies when Pathways persistence is on. Orbax's handler for Pathways refuses much that its
ordinary one takes, and gets random keys wrong. So programs such as MaxText choose the ordinary one,
which would send every byte through the head.
"""

import asyncio
import copy
import importlib
import os
from typing import Any

import jax

from byways.client.internals.backends import channels, private
from byways.client.internals.orbax import steps
from byways.client.internals.storage import requests
from byways.client.internals.storage.requests import Item, on_byways

VARIABLE = "ENABLE_PATHWAYS_PERSISTENCE"
_SECONDS = 3600


def _orbax(name: str) -> Any:
    return importlib.import_module(f"orbax.checkpoint._src.{name}")


def _is_key(dtype: Any) -> bool:
    return dtype is not None and bool(jax.numpy.issubdtype(dtype, jax.dtypes.prng_key))


def _fits_jax(dtype: Any) -> bool:
    """Whether JAX can hold `dtype` unchanged, which a 64-bit type needs x64 mode for."""
    return dtype is None or bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)


def _seconds(handler: Any) -> int:
    timeout = getattr(handler, "timeout", None)
    return max(1, round(timeout.total_seconds())) if timeout else _SECONDS


class _Handler:
    """Replacements for an array handler's methods. They fall back on Orbax's ordinary handler."""

    def __init__(self) -> None:
        handlers, metadata = (
            _orbax("serialization.jax_array_handlers"),
            _orbax("metadata.array_metadata"),
        )
        ordinary = handlers.ArrayHandler
        self._serialize, self._deserialize = ordinary.serialize, ordinary.deserialize
        self._metadata = ordinary.metadata
        self._write_shardings = handlers._async_serialize_shardings
        self._read_shardings = handlers._deserialize_shardings
        self._sharding_file = handlers._SHARDING_FILE_NAME
        self._as_key_data, self._as_keys = (
            handlers._physical_read_spec,
            handlers._wrap_random_key_data,
        )
        self._note, self._key_impl = metadata.ArrayMetadata, metadata.RANDOM_KEY_IMPL
        self._in_background = _orbax("futures.future").CommitFutureAwaitingContractedSignals
        self._exists = _orbax("path.async_path").exists

    async def serialize(self, handler: Any, values: Any, infos: Any, args: Any = None) -> Any:
        casts = [arg.dtype for arg in args] if args else [None] * len(values)
        ours = [at for at, value in enumerate(values) if on_byways(value.sharding)]
        if not (ours and all(map(_fits_jax, casts))):
            return await self._serialize(handler, values, infos, args)
        arrays, notes = zip(*map(self._to_store, values, infos, casts), strict=True)
        futures = []
        if rest := sorted(set(range(len(values))) - set(ours)):
            # Orbax writes the client's own arrays. The files about all arrays are written below.
            plain = copy.copy(handler)
            plain._enable_write_sharding_file, plain._array_metadata_store = False, None
            columns = (each and [each[at] for at in rest] for each in (values, infos, args))
            futures = await self._serialize(plain, *columns)
        await asyncio.gather(*(info.await_path_creation() for info in infos))
        # Orbax has yet to clear the folder, and the program may donate the arrays before it has.
        # A copy on the same devices shares their memory until then.
        shardings = [array.sharding for array in arrays]
        sources = [arrays[at] for at in ours], [shardings[at] for at in ours]
        copies = jax.device_put(*sources, may_alias=False)
        steps.watch(copies)
        items = [
            Item(str(infos[at].parent_dir), infos[at].name, array)
            for at, array in zip(ours, copies, strict=True)
        ]
        start = requests.prepare_write(items, bool(infos[0].is_ocdbt_checkpoint), _seconds(handler))

        async def write() -> None:
            requests.wait(start())
            if handler._enable_write_sharding_file:
                await self._write_shardings(shardings, infos, primary_host=handler._primary_host)
            if store := handler._array_metadata_store:
                await store.write(infos[0].parent_dir, list(notes), process_index=0)

        return [*futures, self._in_background(write(), name="byways_save")]

    def _to_store(self, value: Any, info: Any, cast: Any) -> tuple[Any, Any]:
        """The array to write for `value`, and Orbax's `ArrayMetadata` for it."""
        extra = None
        if _is_key(value.dtype):
            extra = {self._key_impl: str(jax.random.key_impl(value))}
            value = jax.random.key_data(value)
        elif cast is not None:
            value = value.astype(cast)
        shard = value.sharding.shard_shape(value.shape)
        return value, self._note(
            param_name=info.name,
            shape=value.shape,
            dtype=value.dtype,
            write_shape=shard,
            chunk_shape=shard,
            use_ocdbt=info.is_ocdbt_checkpoint,
            use_zarr3=info.use_zarr3,
            ext_metadata=extra,
        )

    async def metadata(self, handler: Any, infos: Any) -> Any:
        try:
            return await self._metadata(handler, infos)
        except ValueError:
            # Byways 0.1.0 wrote only plain zarr 2, whatever Orbax recorded.
            if not await self._exists(infos[0].parent_dir / infos[0].name / ".zarray"):
                raise
        plain = [info.replace(is_ocdbt_checkpoint=False, use_zarr3=False) for info in infos]
        return await self._metadata(handler, plain)

    async def deserialize(self, handler: Any, infos: Any, args: Any = None) -> Any:
        if args is None:
            return await self._deserialize(handler, infos, args)
        saved, folder = await self.metadata(handler, infos), infos[0].parent_dir
        has_shardings = await self._exists(folder / self._sharding_file)
        targets = await self._read_shardings(infos, args, has_shardings)
        likes = list(map(self._like, infos, args, targets, saved))
        ours = [at for at, like in enumerate(likes) if like is not None]
        items = [Item(str(infos[at].parent_dir), infos[at].name, likes[at]) for at in ours]
        arrays, tokens = requests.read(items, _seconds(handler))
        await asyncio.to_thread(requests.wait, tokens)
        for index, at in enumerate(ours):
            if getattr(targets[at], "layout", None) is not None:
                arrays[index] = jax.device_put(arrays[index], targets[at])
        if (store := handler._array_metadata_store) and (notes := await store.read(folder)):
            arrays = self._as_keys(notes, [infos[at] for at in ours], arrays)
        results = dict(zip(ours, arrays, strict=True))
        if rest := [at for at, like in enumerate(likes) if like is None]:
            others = [infos[at] for at in rest], [args[at] for at in rest]
            results.update(zip(rest, await self._deserialize(handler, *others), strict=True))
        return [results[at] for at in range(len(infos))]

    def _like(self, info: Any, arg: Any, target: Any, saved: Any) -> Any:
        """The `ShapeDtypeStruct` in which the workers are to restore one array of a checkpoint.

        Returns None if Orbax must read the array in the client: workers cannot pad or truncate an
        array, or fill in a missing chunk.
        """
        shape, dtype, sharding = self._as_key_data(arg, getattr(target, "sharding", target))
        if not (on_byways(sharding) and info.raise_array_data_missing_error):
            return None
        if shape is not None and tuple(shape) != saved.shape:
            return None
        dtype = jax.dtypes.canonicalize_dtype(saved.dtype if dtype is None else dtype)
        return jax.ShapeDtypeStruct(saved.shape, dtype, sharding=sharding)  # type: ignore[no-untyped-call]


def patch_handlers(_: object) -> None:
    ours, ordinary = _Handler(), _orbax("serialization.jax_array_handlers").ArrayHandler
    for_pathways = _orbax("serialization.cloud_pathways_array_handler").CloudPathwaysArrayHandler

    def wanted(handler: Any) -> bool:
        return (
            (isinstance(handler, for_pathways) or os.environ.get(VARIABLE) == "1")
            and not (handler.has_dispatcher() or handler._metadata_key)
            and private("xla_bridge").get_backend() in channels
        )

    def replace(kind: type, name: str) -> None:
        stock = getattr(kind, name)

        async def method(handler: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                if wanted(handler):
                    return await getattr(ours, name)(handler, *args, **kwargs)
            except jax.errors.JaxRuntimeError as error:
                if "Bad PluginProgram" not in str(error):  # An older proxy has no such program.
                    raise
            return await stock(handler, *args, **kwargs)

        setattr(kind, name, method)

    replace(ordinary, "metadata")
    for kind in (ordinary, for_pathways):
        replace(kind, "serialize")
        replace(kind, "deserialize")
