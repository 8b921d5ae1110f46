"""Lets Orbax load safetensors files on a cluster, which it otherwise refuses on any Pathways."""

import asyncio
import os
from typing import Any

from byways.base.errors import BywaysError, FailureError
from byways.client.internals.backends import channels, private
from byways.client.internals.orbax.arrays import VARIABLE


def patch_layout(module: Any) -> None:
    # Only now, since this imports the readers, which a program without Orbax should not wait for.
    from byways.client.internals.storage.tensors import load_tensors, locate
    from byways.safetensors.catalog import tensors_in

    layout, find_files = module.SafetensorsLayout, module._discover_files
    stock_init, stock_load, everywhere = layout.__init__, layout.load, module._replicated_sharding
    is_flat = module.tree_utils.is_flat_dict

    def on_byways() -> bool:
        return private("xla_bridge").get_backend() in channels

    def init(self: Any) -> None:
        if not on_byways():
            stock_init(self)

    async def load(
        self: Any, path: Any, checkpointable_name: Any = None, abstract_state: Any = None
    ) -> Any:
        if abstract_state is None or not (on_byways() and is_flat(abstract_state)):
            return await stock_load(self, path, checkpointable_name, abstract_state)
        files = await find_files(path)

        def read() -> dict[str, Any]:
            wanted, upload = list(abstract_state.items()), os.environ.get(VARIABLE) != "1"
            catalog = None
            try:
                catalog = tensors_in(map(locate, files))
                arrays = load_tensors(path, catalog, wanted, everywhere(), upload)
            except (BywaysError, FailureError) as error:  # Programs catch Orbax's own types.
                lacks = catalog is not None and abstract_state.keys() - catalog.keys()
                raise (KeyError if lacks else ValueError)(str(error)) from None
            return dict(zip(abstract_state, arrays, strict=True))

        return asyncio.to_thread(read)

    layout.__init__, layout.load = init, load
