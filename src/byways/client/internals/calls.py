"""Takes over the host arguments of calls on jit's C++ path, and sees their results.

That path leaves an argument to Python if the argument has a layout, and it rebuilds its results
with a tree that may have a node of ours. Calls with no argument on the host have neither.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from byways.client.internals.backends import channels, private
from byways.client.internals.programs import cache, describer, require_tags
from byways.client.internals.pushes import Pushable, latest
from byways.client.internals.upload_programs import ArgumentUpload
from byways.client.packs import Leaf
from byways.protocol.instructions import INLINE_BYTES
from byways.protocol.plugin import SmallUpload

_HOST_VALUES = (np.ndarray, np.generic, int, float, complex)


class _Call(threading.local):
    """The small arguments of a thread's current call, until the last of them sends them all."""

    def __init__(self) -> None:
        self.uploads: list[SmallUpload] = []
        self.arrays: list[weakref.ref[Any]] = []


_call = _Call()


class HostArgument:
    """The fake layout of an argument that is on the host."""

    def __init__(self, program: ArgumentUpload | None, alone: bool) -> None:
        self.program, self.alone = program, alone
        """`alone` is whether the function runs on one device."""
        self.function: Pushable | None = None
        """Set on the function's last small argument, which sends them all in one write."""

    def upload(self, value: Any) -> Any:
        """Returns the array to pass, or None if the argument is to be uploaded by itself."""
        if (program := self.program) is None:
            return None
        array, upload = program(value) or (None, None)
        uploads, earlier = _call.uploads, _call.arrays
        if upload is not None:
            uploads.append(upload)
            earlier.append(weakref.ref(array))
        if (function := self.function) is None:
            return array
        _call.uploads, _call.arrays = [], []
        if upload is None:
            latest.forget()
        else:
            upload.push = latest.ask(function, [each() for each in earlier])
        if uploads:
            with contextlib.suppress(OSError):  # The proxy then fails the run.
                function.transfers.send_small(uploads)
        return array


class _Results:
    """The root of a function's tree of results, which JAX rebuilds with `_returned`."""

    def __init__(self, function: Pushable, tree: Any) -> None:
        self.function, self.tree = function, tree


def _returned(node: _Results, results: Sequence[Any]) -> Any:
    latest.returned(node.function, results)
    return node.tree.unflatten(results)


def _changes_backend(argument: Any, sharding: Any) -> bool:
    """Whether `argument` is on several devices, of another backend than the function's."""
    if not (isinstance(argument, jax.Array) and argument.sharding.num_devices > 1):
        return False
    own: Any = argument.sharding  # A donated array has no `devices()`.
    return own._device_assignment[0].client is not sharding._device_assignment[0].client


class Calls:
    def __init__(self) -> None:
        self._describe, self._program = describer(), cache(ArgumentUpload, 256)
        self._canonical = private("dtypes").canonicalize_value
        self._guard = require_tags().transfer_guard_device_to_host
        self._registry = private("tree_util").dispatch_registry
        self._registry.register_node(
            _Results, lambda node: ([0] * node.tree.num_leaves, node), _returned, None
        )

    def take_over(self, fastpath: Any, arguments: Sequence[Any]) -> Any:
        """Change `fastpath`, which jit reuses for later calls with arguments of the same types."""
        if fastpath is None:
            return None
        every = zip([*fastpath.const_args, *arguments], fastpath.kept_var_bitvec, strict=True)
        kept = [argument for argument, is_kept in every if is_kept]
        if any(map(_changes_backend, kept, fastpath.in_shardings)):
            return None  # The C++ path would pass it as it is, while Python's copies it.
        layouts, last = list(fastpath.in_device_local_layouts), None
        for at, (argument, sharding) in enumerate(zip(kept, fastpath.in_shardings, strict=True)):
            devices = sharding._device_assignment if isinstance(argument, _HOST_VALUES) else None
            if layouts[at] is None and devices and devices[0].client in channels:
                has_channel = channels[devices[0].client] is not None
                program = self._program_for(argument, sharding) if has_channel else None
                layouts[at] = HostArgument(program, len(devices) == 1)
                last = layouts[at] if program else last
        tree = fastpath.out_pytree_def
        if last is not None:
            leaves = list(map(self._small_leaf, fastpath.out_avals, fastpath.out_shardings))
            last.function = Pushable(last.program.transfers, leaves, self._guard)
            _, tree = self._registry.flatten(_Results(last.function, tree))
        return fastpath._replace(in_device_local_layouts=layouts, out_pytree_def=tree)

    def _small_leaf(self, aval: Any, sharding: Any) -> Leaf | None:
        is_plain = isinstance(aval.dtype, np.dtype)
        if not is_plain or math.prod(aval.shape) * aval.dtype.itemsize > INLINE_BYTES:
            return None
        return self._describe(sharding, aval.shape, aval.dtype, False)

    def _program_for(self, argument: Any, sharding: Any) -> ArgumentUpload | None:
        leaf = self._small_leaf(jax.typeof(self._canonical(argument)), sharding)
        return self._program(leaf, jax.core.ShapedArray(leaf.shape, leaf.dtype)) if leaf else None
