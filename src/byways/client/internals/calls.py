"""Hooks jit's C++ fast path, to upload a call's NumPy arguments and to see its results.

The fast path hands an argument back to Python if the argument has a layout, so each NumPy or scalar
argument gets a fake one. It rebuilds the results with a pytree, so the plugin puts its own node at
the root. Calls whose arguments are all `jax.Array`s get neither hook.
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
    """Collects the small uploads of this thread's current jit call, to send them in one write."""

    def __init__(self) -> None:
        self.uploads: list[SmallUpload] = []
        self.arrays: list[weakref.ref[Any]] = []


_call = _Call()


class HostArgument:
    """A fake layout for a jitted function's NumPy or scalar argument.

    A layout makes jit's C++ fast path hand the argument to Python, where the plugin uploads it.
    """

    def __init__(self, program: ArgumentUpload | None, alone: bool) -> None:
        self.program, self.alone = program, alone
        """`program` is the uploader for a small argument, and None for any other.

        `alone` says whether the argument goes to a single device.
        """
        self.function: Pushable | None = None
        """The jitted function's record, which only its last small argument has. Others have None.

        Uploading that last argument sends all of the call's small arguments in one write.
        """

    def upload(self, value: Any) -> Any:
        """Upload `value` together with the call's other small arguments, and return its array.

        Returns None if that is not possible, and the caller must then upload `value` separately.
        """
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
    """A pytree node around a jitted function's results, which lets the plugin see them.

    JAX calls `_returned` to rebuild this node after every call.
    """

    def __init__(self, function: Pushable, tree: Any) -> None:
        self.function, self.tree = function, tree


def _returned(node: _Results, results: Sequence[Any]) -> Any:
    latest.returned(node.function, results)
    return node.tree.unflatten(results)


def _changes_backend(argument: Any, sharding: Any) -> bool:
    """Whether `argument` is a multi-device array whose backend differs from that of `sharding`."""
    if not (isinstance(argument, jax.Array) and argument.sharding.num_devices > 1):
        return False
    own: Any = argument.sharding  # A donated array has no `devices()`.
    return own._device_assignment[0].client is not sharding._device_assignment[0].client


class Calls:
    """Installs the plugin's hooks in the data that jit caches for its C++ fast path."""

    def __init__(self) -> None:
        self._describe, self._program = describer(), cache(ArgumentUpload, 256)
        self._canonical = private("dtypes").canonicalize_value
        self._guard = require_tags().transfer_guard_device_to_host
        self._registry = private("tree_util").dispatch_registry
        self._registry.register_node(
            _Results, lambda node: ([0] * node.tree.num_leaves, node), _returned, None
        )

    def take_over(self, fastpath: Any, arguments: Sequence[Any]) -> Any:
        """Return a copy of jit's cached `fastpath` data that has the plugin's hooks.

        jit reuses that data for later calls with arguments of the same types. Returns None if such
        calls must not take the fast path.
        """
        if fastpath is None:
            return None
        every = zip([*fastpath.const_args, *arguments], fastpath.kept_var_bitvec, strict=True)
        kept = [argument for argument, is_kept in every if is_kept]
        if any(map(_changes_backend, kept, fastpath.in_shardings)):
            # The C++ path would not copy that argument between backends, as the Python path does.
            return None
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
