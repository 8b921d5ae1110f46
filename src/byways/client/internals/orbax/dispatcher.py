"""Lets a program donate the arrays that Orbax's colocated Python dispatcher is still saving.

Orbax moves the arrays to their hosts' CPU devices, and relies on that move to copy them. On CPU
workers they are on those devices already, so this patch makes the copies.
"""

from typing import Any

import jax

from byways.client.internals.storage.requests import on_byways


def patch_dispatcher(module: Any) -> None:
    kind = module.ColocatedPythonDispatcher
    stock = kind.device_to_host

    def device_to_host(dispatcher: Any, arrays: Any) -> Any:
        moved, tree = jax.tree.flatten(stock(dispatcher, arrays))
        unmoved = [
            at
            for at, (before, after) in enumerate(zip(jax.tree.leaves(arrays), moved, strict=True))
            if on_byways(getattr(before, "sharding", None)) and before.devices() == after.devices()
        ]
        # A copy on the same devices shares the original's memory until that is donated.
        originals = [moved[at] for at in unmoved]
        copies = jax.device_put(originals, [x.sharding for x in originals], may_alias=False)
        for at, copy in zip(unmoved, copies, strict=True):
            moved[at] = copy
        return jax.tree.unflatten(tree, moved)

    kind.device_to_host = device_to_host
