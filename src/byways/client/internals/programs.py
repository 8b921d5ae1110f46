"""Base classes for the proxy's built-in programs that upload and fetch arrays.

Such a program is faster than jaxlib's own transfers, but loading it costs three round trips. So
jaxlib transfers the arrays until the time that the program would have saved covers that cost.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from byways.client import packs
from byways.client.builtin import load_builtin
from byways.client.internals.backends import channels, private
from byways.client.internals.waits import in_callback
from byways.client.packs import Leaf, Spread
from byways.client.transfers import Transfers
from byways.ifrt.dtypes import BY_NAME

T = TypeVar("T")
WORTH_LOADING = 32
"""How much work the proxy's faster way to upload or fetch must save before it is loaded.

The count adds up the RPCs that it would have avoided and the MiB that it would have carried.
"""


def cache(function: Callable[..., T], size: int) -> Callable[..., T]:
    """An LRU cache that JAX empties when it drops its backends, so that they can disconnect."""
    cached = functools.lru_cache(size)(function)
    private("util").register_cache(cached, __name__)
    return cached


@functools.cache
def describer() -> Callable[[Any, tuple[int, ...], Any, bool], Leaf | None]:
    """Return a cached function that describes an array for the plugin's uploads and fetches.

    The function maps a sharding, shape, dtype and weak type to a `Leaf`. It returns None for an
    array that the plugin cannot transfer: one that is not on Byways, is empty, has an unusual
    dtype, or is not simply cut into equal shards.
    """
    spread_of = cache(Spread, 4096)

    def describe(sharding: Any, shape: Any, dtype: Any, weak_type: bool) -> Leaf | None:
        devices, spec = tuple(sharding._device_assignment), getattr(sharding, "spec", None)
        if not (
            devices[0].client in channels
            and isinstance(dtype, np.dtype)
            and dtype.isnative
            and dtype.name in BY_NAME
            and math.prod(shape)
            and not (spec is not None and (spec.unreduced or spec.reduced))
            and not getattr(getattr(sharding, "mesh", None), "manual_axes", None)
        ):
            return None
        try:
            shard_shape = sharding.shard_shape(shape)
        except ValueError:  # The stock upload raises a better error for this.
            return None
        rows, indices = packs.divide(sharding, shape)
        spread = spread_of(devices, tuple(map(rows.index, range(len(indices)))), rows)
        size = math.prod(shard_shape) * dtype.itemsize
        return Leaf(dtype, shape, weak_type, sharding, spread, indices, shard_shape, size)

    return cache(describe, 4096)


class Program:
    """One of the proxy's built-in transfer programs, for one list of devices.

    It is loaded only once it would have saved more time than loading it takes.
    """

    def __init__(self, kind: str, devices: Sequence[Any]) -> None:
        self._kind, self._devices, self._savings = kind, devices, 0

    def request(self) -> dict[str, Any]:
        """The fields of the request that loads this program, other than its devices."""
        raise NotImplementedError

    def is_worth(self, saving: int) -> bool:
        self._savings += saving
        return self._savings >= WORTH_LOADING and self.executable is not None

    @functools.cached_property
    def executable(self) -> Any:
        devices = {"device_ids": [device.id for device in self._devices]}
        request = {f"{self._kind}_request": {"devices": devices, **self.request()}}
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The proxy may be an older one.
            return load_builtin(self._devices[0].client, request)


class TaggedProgram(Program):
    """An upload or fetch that the proxy runs as a built-in program, with its bytes outside gRPC.

    They travel on the plugin's own connections, and each run carries a number (its tag) by which
    the proxy matches it with them.
    """

    transfers: Transfers

    def __init__(self, kind: str, devices: Sequence[Any], guard: Any) -> None:
        """Prepare the built-in program `kind`, such as "upload", for `devices`.

        `guard` is JAX's transfer guard option for this direction. Only the stock client enforces
        it, so this program is not used while the guard is on.
        """
        super().__init__(kind, devices)
        self._guard, self._has_channel = guard, False
        if channel := channels[devices[0].client]:
            self.transfers, self._has_channel = channel.transfers, True
        extension = private("lib")._jax
        self._tag, self._set_tag = (
            extension.get_execution_stream_id,
            extension.set_execution_stream_id,
        )

    def is_worth(self, saving: int) -> bool:
        # Only the stock client's transfers apply the guard, and a host callback's time limit.
        if self._guard.value not in (None, "allow") or in_callback():
            return False
        return self._has_channel and self.transfers.usable and super().is_worth(saving)

    def run(self, tag: int, arguments: Sequence[Any] = ()) -> Any:
        stream = self._tag()
        try:
            self._set_tag(tag)
            return self.executable.execute_sharded(arguments)
        finally:
            self._set_tag(stream)


def require_tags() -> Any:
    """Raise unless this jax can set an execution stream id. Returns the module `jax._src.config`.

    The plugin uses that id to tell the proxy which upload or connection a program's run refers to.
    """
    extension = private("lib")._jax
    _ = extension.get_execution_stream_id, extension.set_execution_stream_id
    return private("config")
