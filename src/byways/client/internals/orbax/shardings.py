"""Lets Orbax restore an array saved from a local CPU device onto the cluster's CPU device.

This matters when the program gives no sharding, so that Orbax uses the one in the checkpoint.
"""

import re
from typing import Any

import jax

from byways.client.internals.host_devices import cpu_backends

_CPU = re.compile("(?:cpu:|TFRT_CPU_)([0-9]+)")


def patch_shardings(module: Any) -> None:
    """Patch Orbax to map a saved device name such as `cpu:0` to the cluster's device of that id.

    Orbax looks a device up by `str(device)`, which is different for the cluster's devices.
    """
    kind = module.SingleDeviceShardingMetadata
    stock = kind.to_jax_sharding

    def to_jax_sharding(metadata: Any) -> Any:
        if (named := _CPU.fullmatch(metadata.device_str)) and cpu_backends():
            texts = {str(device.id): str(device) for device in jax.devices()}
            metadata = kind(device_str=texts.get(named[1], named[0]))
        return stock(metadata)

    kind.to_jax_sharding = to_jax_sharding
