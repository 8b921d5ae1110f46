"""Builds the requests with which workers write and read a checkpoint's arrays.

Unlike Orbax's own requests, these take any sharding, memory kind and type.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from byways.client.builtin import load_builtin
from byways.client.internals.backends import channels, private


@dataclass(frozen=True, slots=True)
class Item:
    """One array that the workers write to storage, or read from it."""

    location: str
    name: str
    array: Any
    """The array to write, or the `ShapeDtypeStruct` of one to read."""
    fingerprint: bytes = b""
    """For a safetensors file, a hash by which a worker checks that it sees the client's file."""


def on_byways(sharding: Any) -> bool:
    return isinstance(sharding, jax.sharding.Sharding) and _devices(sharding)[0].client in channels


def _devices(sharding: Any) -> tuple[Any, ...]:
    return tuple(sharding._device_assignment)


def _groups(items: Sequence[Item]) -> Iterator[list[Item]]:
    """Group `items` by device list, since all arrays of one program must be on the same devices."""
    groups = defaultdict(list)
    for item in items:
        groups[_devices(item.array.sharding)].append(item)
    yield from groups.values()


def _load(kind: str, field: str, group: list[Item], seconds: int, extra: Any) -> Any:
    devices = _devices(group[0].array.sharding)
    shared = {"devices": {"device_ids": [d.id for d in devices]}, "timeout": {"seconds": seconds}}
    requests = []
    for item in group:
        sharding = item.array.sharding._to_xla_hlo_sharding(item.array.ndim)
        own = {
            "b64_location": item.location.encode(),
            "b64_name": item.name.encode(),
            "b64_hlo_sharding_string": sharding.to_proto().SerializeToString(),
        }
        requests.append(shared | own | extra(item))
    return load_builtin(devices[0].client, {kind: {field: requests}})


def prepare_write(items: Sequence[Item], indexed: bool, seconds: int) -> Callable[[], list[Any]]:
    """Prepare to have the workers save `items`, and return a function that starts the save.

    That function deletes the items' arrays, and returns JAX tokens that are ready when the writes
    end. `seconds` is the timeout, and `indexed` also writes an index in Orbax's OCDBT format.
    """

    def extra(item: Item) -> dict[str, Any]:
        return {"shape": item.array.shape, "indexed": indexed}

    programs = [
        (_load("save_request", "write_requests", group, seconds, extra), group)
        for group in _groups(items)
    ]

    def start() -> list[Any]:
        tokens = []
        for program, group in programs:
            results = program.execute_sharded([item.array for item in group], with_tokens=True)
            tokens.append(results.consume_token())
        for item in items:
            item.array.delete()
        return tokens

    return start


def read(
    items: Sequence[Item], seconds: int, kind: str = "restore_request"
) -> tuple[list[Any], list[Any]]:
    """Have the workers start to read `items` from storage, with a timeout of `seconds`.

    Returns one array for each item, and JAX tokens that are ready when the reads end. `kind` names
    the proxy's built-in program that does the reading.
    """

    def extra(item: Item) -> dict[str, Any]:
        like = item.array
        shape = {"xla_primitive_type_str": like.dtype.name, "dimensions": like.shape}
        memory_kind = like.sharding.memory_kind or ""
        return {"shape": shape, "memory_kind": memory_kind, "fingerprint": item.fingerprint}

    handler = private("interpreters.pxla").global_aval_to_result_handler
    arrays: dict[int, Any] = {}
    tokens = []
    for group in _groups(items):
        program = _load(kind, "read_requests", group, seconds, extra)
        results = program.execute_sharded([], with_tokens=True)
        handlers = [handler(_aval(item.array), item.array.sharding, True) for item in group]
        arrays.update(zip(map(id, group), results.consume_with_handlers(handlers), strict=True))
        tokens.append(results.consume_token())
    return [arrays[id(item)] for item in items], tokens


def _aval(like: Any) -> Any:
    """The JAX type of `like`, which includes its explicit mesh axes and its memory space."""
    plain = jax.core.ShapedArray(like.shape, like.dtype)
    return private("core").update_aval_with_sharding(plain, like.sharding)


def wait(tokens: Sequence[Any]) -> None:
    """Wait for all the reads or writes behind the JAX `tokens`, and then raise the first error.

    Raising sooner could let the caller delete the folder while other writes are still under way.
    """
    errors = []
    for token in tokens:
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            errors.append(error)
    if errors:
        raise errors[0]
