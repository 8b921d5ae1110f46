"""Patches Orbax in the client, so that checkpoints are saved and restored safely on a cluster."""

import logging
from typing import Any

from byways.client.imports import when_imported
from byways.client.internals.orbax import arrays, dispatcher, safetensors, shardings, steps

logger = logging.getLogger(__name__)


def patch_orbax() -> None:
    """Patch Orbax when the program imports it. Importing it here would cost every program 1 s."""
    for name, patch in {
        "orbax.checkpoint": arrays.patch_handlers,
        "orbax.checkpoint._src.metadata.sharding": shardings.patch_shardings,
        "orbax.checkpoint._src.multihost.dispatchers": dispatcher.patch_dispatcher,
        "orbax.checkpoint.checkpoint_manager": steps.patch_manager,
        "orbax.checkpoint.experimental.v1._src.training.checkpointer": steps.patch_checkpointer,
        "orbax.checkpoint.experimental.v1._src.layout.safetensors_layout": safetensors.patch_layout,
    }.items():

        def attempt(module: Any, patch: Any = patch) -> None:
            try:
                patch(module)
            except (AttributeError, ImportError) as error:
                logger.warning(
                    "byways: %s stays as it is, because it is not built as Orbax 0.12.13 was (%r)",
                    module.__name__,
                    error,
                )

        when_imported(name, attempt)
