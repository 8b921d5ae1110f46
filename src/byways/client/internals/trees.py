"""Patches JAX to upload and fetch many small arrays together, as one byte array (a pack)."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from byways.client import packs
from byways.client.internals.backends import private
from byways.client.internals.fetches import fetches
from byways.client.internals.leaves import op_sharding
from byways.client.internals.programs import Program, cache, describer
from byways.client.internals.pushes import latest
from byways.client.packs import Leaf

_PACKS_AT_ONCE = 4
_BY_ROW = jax.P("row")  # type: ignore[no-untyped-call]


class _Program(Program):
    """A built-in program that joins arrays into one byte array (a pack), or splits one up.

    `kind` is "pack" or "unpack", and `leaves` describes the arrays.
    """

    def __init__(self, kind: str, leaves: tuple[Leaf, ...]) -> None:
        super().__init__(kind, leaves[0].spread.devices)
        self._leaves = leaves

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        results = self.executable.execute_sharded(arguments)
        return results.consume_with_handlers(self._handlers)  # type: ignore[no-any-return]

    @functools.cached_property
    def pack(self) -> tuple[Any, Any]:
        """The JAX type and sharding of the byte array that holds all this program's arrays."""
        spread, size = self._leaves[0].spread, sum(leaf.shard_bytes for leaf in self._leaves)
        mesh = jax.sharding.Mesh(np.array([spread.devices[at] for at in spread.holders]), "row")
        sharding = jax.NamedSharding(mesh, _BY_ROW, memory_kind="unpinned_host")
        return jax.core.ShapedArray((len(spread.holders), size), np.uint8), sharding

    def request(self) -> dict[str, Any]:
        numbers: dict[bytes, int] = {}
        described = {
            leaf: (leaf.dtype.name, leaf.shape, numbers.setdefault(op_sharding(leaf), len(numbers)))
            for leaf in dict.fromkeys(self._leaves)
        }
        return {"shardings": list(numbers), "leaves": [described[leaf] for leaf in self._leaves]}

    @functools.cached_property
    def _handlers(self) -> list[Any]:
        handler = private("interpreters.pxla").global_aval_to_result_handler
        if self._kind == "pack":
            return [handler(*self.pack, True)]
        shaped = jax.core.ShapedArray
        by_leaf = {
            leaf: handler(shaped(leaf.shape, leaf.dtype, leaf.weak_type), leaf.sharding, True)
            for leaf in set(self._leaves)
        }
        return [by_leaf[leaf] for leaf in self._leaves]


def _can_pack(leaf: Leaf) -> bool:
    return leaf.sharding.memory_kind in (None, "device")


class _Trees:
    def __init__(self) -> None:
        self._describe, self._program, self._fetches = describer(), cache(_Program, 64), fetches()
        self._put, self._stock_get = private("lib").xla_client.batched_device_put, jax.device_get
        _ = private("interpreters.pxla").global_aval_to_result_handler

    def _leaf_for(self, x: Any, sharding: Any) -> Leaf | None:
        return self._describe(sharding, x.shape, x.dtype, getattr(x, "weak_type", False))

    def upload(
        self, stock: Callable[..., Any], xs: Any, shardings: Any, layouts: Any, semantics: Any
    ) -> Any:
        wanted = (
            (number, leaf)
            for number, leaf in enumerate(map(self._leaf_for, xs, shardings))
            if leaf and _can_pack(leaf) and layouts[number] is None
        )
        results: dict[int, Any] = {}
        for members in packs.group(wanted):
            leaves = tuple(members.values())
            first, rows = leaves[0], len(leaves[0].indices)
            spared = first.spread.upload_rpcs * len(leaves) - rows
            saving = spared * (1 + (first.shard_bytes >> 20))
            if saving > 1 and (program := self._program("unpack", leaves)).is_worth(saving):
                values = [np.asarray(xs[number]) for number in members]
                aval, sharding = program.pack
                shards = list(packs.pack(leaves, values)[:, None])
                pack = self._put(aval, sharding, shards, list(sharding._device_assignment), True)
                results.update(zip(members, program([pack]), strict=True))
        if not results:
            return stock(xs, shardings, layouts, semantics)
        if rest := [number for number in range(len(xs)) if number not in results]:
            columns = (
                [each[number] for number in rest] for each in (xs, shardings, layouts, semantics)
            )
            results.update(zip(rest, stock(*columns), strict=True))
        return [results[number] for number in range(len(xs))]

    def device_get(self, x: Any) -> Any:
        arrays, tree = jax.tree.flatten(x)
        if latest.push is not None:
            arrays = [array._npy_value if latest.receive(array) else array for array in arrays]
        wanted = (
            (number, leaf)
            for number, array in enumerate(arrays if len(arrays) > 2 else ())
            if (leaf := self._fetches.leaf_of(array)) and _can_pack(leaf)
        )
        under_way = []
        for members in packs.group(wanted):
            leaves = tuple(members.values())
            saving = len(leaves[0].indices) * (len(leaves) - 1)
            if saving > 1 and (program := self._program("pack", leaves)).is_worth(saving):
                under_way.append((members, *program([arrays[number] for number in members])))
        # If one array has failed, so has its pack. JAX's own fetch then raises the array's error.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            while under_way:
                batch, under_way = under_way[:_PACKS_AT_ONCE], under_way[_PACKS_AT_ONCE:]
                for (members, _), rows in zip(batch, self._get([p for _, p in batch]), strict=True):
                    for number, value in zip(
                        members, packs.unpack(list(members.values()), rows), strict=True
                    ):
                        arrays[number]._npy_value = value
                        arrays[number] = value
        return jax.tree.unflatten(tree, self._get(arrays))

    def _get(self, arrays: list[Any]) -> Any:
        if chosen := self._fetches.choose({id(array): array for array in arrays}.values()):
            own = {id(array) for pairs in chosen.values() for array, _ in pairs}
            if rest := [array for array in arrays if id(array) not in own]:
                jax.copy_to_host_async(rest)  # type: ignore[no-untyped-call]
            self._fetches.fetch(chosen)
            values = (array._npy_value if id(array) in own else None for array in arrays)
            arrays = [
                a if value is None else value for a, value in zip(arrays, values, strict=True)
            ]
        return self._stock_get(arrays)


def patch_transfers() -> None:
    trees, handlers = _Trees(), private("interpreters.pxla").shard_arg_handlers
    kinds = np.ndarray, private("literals").TypedNdArray
    # JAX batches the arguments that have the same handler.
    patched = functools.cache(functools.partial)
    handlers.update({kind: patched(trees.upload, handlers[kind]) for kind in kinds})

    @functools.wraps(jax.device_get)
    def device_get(x: Any) -> Any:
        return trees.device_get(x)

    device_get.__module__ = "jax"  # Where pickle finds it, so that a sidecar gets the stock one.
    jax.device_get = device_get
