"""Fetches arrays over the plugin's own connections, straight into their NumPy arrays.

After any failure the stock client fetches the array, and so raises the error that it always would.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from byways.client.internals.backends import private
from byways.client.internals.programs import TaggedProgram, cache, describer, require_tags
from byways.client.internals.pushes import begin_new_era, latest, receive
from byways.client.packs import Leaf, Spread

_STARTED = "_byways_copy_started"
"""The attribute that marks an array which the stock client has begun to fetch."""


class _Fetch(TaggedProgram):
    def __init__(self, spread: Spread) -> None:
        super().__init__("fetch", spread.devices, require_tags().transfer_guard_device_to_host)
        self._spread = spread

    def request(self) -> dict[str, Any]:
        return {"shards": self._spread.holders}


class Fetches:
    """Decides which arrays to fetch over the plugin's transfer connections, and fetches them."""

    def __init__(self) -> None:
        self._describe, self._program = describer(), cache(_Fetch, 256)
        self._array_type = private("array").ArrayImpl
        _ = self._array_type._npy_value, require_tags().transfer_guard_device_to_host

    def leaf_of(self, array: Any) -> Leaf | None:
        """Describe `array` for a fetch. Returns None if the plugin cannot or need not fetch it."""
        if type(array) is not self._array_type or array._npy_value is not None:
            return None
        if hasattr(array, _STARTED) or array.is_deleted():
            return None
        aval = array.aval
        return self._describe(array._sharding, aval.shape, aval.dtype, aval.weak_type)

    def choose(self, arrays: Iterable[Any]) -> dict[_Fetch, list[tuple[Any, Leaf]]]:
        """Pick the arrays that are faster to fetch over a transfer connection than by gRPC.

        Returns each with its description, grouped by the built-in program that will fetch it.
        """
        chosen: dict[_Fetch, list[tuple[Any, Leaf]]] = {}
        for array in arrays:
            if leaf := self.leaf_of(array):
                saving = len(leaf.indices) * (1 + (leaf.shard_bytes >> 20))
                if (program := self._program(leaf.spread)).is_worth(saving):
                    chosen.setdefault(program, []).append((array, leaf))
        return chosen

    def fetch(self, chosen: dict[_Fetch, list[tuple[Any, Leaf]]]) -> None:
        """Fetch the arrays that `choose` has picked, and cache each value in its `jax.Array`.

        After a failure the arrays have no cached value, so the stock client fetches them.
        """
        transfers = next(iter(chosen)).transfers
        latest.learn(array for pairs in chosen.values() for array, _ in pairs)
        own = {each: pairs for each, pairs in chosen.items() if each.transfers is transfers}
        arrays, leaves = zip(*(pair for pairs in own.values() for pair in pairs), strict=True)
        with contextlib.suppress(OSError, jax.errors.JaxRuntimeError):
            receiver = transfers.receiver()
            try:
                for program, pairs in own.items():
                    program.run(receiver.tag, [array for array, _ in pairs])
                receive(transfers, receiver, list(arrays), list(leaves))
            except BaseException:
                # A traceback would keep the connection open, and its unread bytes stall other
                # fetches.
                receiver.close()
                raise


@functools.cache
def fetches() -> Fetches:
    return Fetches()


def _marking(stock: Callable[..., Any], several: bool) -> Callable[..., Any]:
    @functools.wraps(stock)
    def start(subject: Any, *args: Any, **kwargs: Any) -> Any:
        for array in subject if several else [subject]:
            with contextlib.suppress(AttributeError):
                setattr(array, _STARTED, True)
        return stock(subject, *args, **kwargs)

    return start


def patch_fetches() -> None:
    own, kind, extension = fetches(), private("array").ArrayImpl, private("lib")._jax
    stock, start, replace = kind._value.fget, kind.copy_to_host_async, kind._replace_with
    traced = jax.profiler.TraceAnnotation

    def value(array: Any) -> Any:
        if array._npy_value is None:
            with traced("np.asarray(jax.Array)"):
                if not latest.receive(array) and (chosen := own.choose((array,))):
                    own.fetch(chosen)
            if (fetched := array._npy_value) is not None:
                return fetched
        return stock(array)

    def replace_with(array: Any, other: Any) -> None:
        begin_new_era()
        replace(array, other)

    kind._replace_with = replace_with
    kind._value, kind.copy_to_host_async = property(value), _marking(start, several=False)
    if hasattr(extension, "batched_copy_to_host_async"):
        extension.batched_copy_to_host_async = _marking(extension.batched_copy_to_host_async, True)
