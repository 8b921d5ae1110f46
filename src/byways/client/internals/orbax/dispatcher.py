"""Lets a program donate the arrays that Orbax's colocated Python dispatcher is still saving.

Orbax moves them to the CPU devices beside theirs, and counts on that to make copies. On CPU workers
those are the same devices, so it would save the program's own arrays.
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
