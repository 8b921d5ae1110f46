"""Patches `Device.memory_stats` to ask the proxy over the plugin's own connection.

The stock client has no request for memory statistics.
"""

from typing import Any

import jax
import numpy as np

from byways.base.errors import Code, FailureError
from byways.client.internals.backends import channel_of, private


def patch_memory_stats() -> None:
    kind, eval_context = private("lib").xla_client.Device, private("core").eval_context
    stock = kind.memory_stats

    def memory_stats(device: Any) -> Any:
        channel = channel_of(device.client)
        if channel is None:
            return stock(device)
        # The channel could overtake earlier requests, so wait until the proxy has received them.
        with eval_context():
            jax.device_put(np.zeros(0, np.uint8), device).block_until_ready()
        try:
            return channel.memory_stats(device.id)
        except FailureError as error:
            text = f"{Code(error.failure.code).name}: {error}"
            raise jax.errors.JaxRuntimeError(text) from None

    kind.memory_stats = memory_stats
