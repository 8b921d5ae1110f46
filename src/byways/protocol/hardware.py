"""The kinds of device that workers can have."""

import msgspec

from byways.base.errors import BywaysError
from byways.base.tpus import TpuShape

CPU, CUDA, TPU = PLATFORMS = ("cpu", "cuda", "tpu")
GPU_ATTRIBUTES = (
    "compute_capability",
    "device_vendor",
    "core_count",
    "shared_memory_per_block_optin",
    "device_memory_bytes_limit",
)
"""Attributes of JAX's GPU devices, which `Hardware` has under the same names."""


class Hardware(msgspec.Struct, frozen=True, array_like=True):
    """A kind of device, in enough detail for the head to describe it and compile for it.

    The head has no such device itself.
    """

    platform: str = CPU
    kind: str = CPU
    compute_capability: str = ""
    config: str = ""
    """XLA's description of a GPU, or the `TpuShape` of a slice."""
    device_vendor: str = ""
    core_count: int = 0
    shared_memory_per_block_optin: int = 0
    device_memory_bytes_limit: int = 0
    """The size of a GPU's whole memory."""
    memory_limit: int = 0
    """The bytes that XLA's allocator will give out on each GPU. It is 0 for other devices."""


def tpu_hardware(shape: TpuShape) -> Hardware:
    return Hardware(TPU, shape.family.kind, config=str(shape))


def read_platform(name: str) -> str:
    platform = str(name).strip().lower().replace("gpu", CUDA)
    if platform not in PLATFORMS:
        raise BywaysError(f"--platform must be cpu, cuda or tpu, not {name!r}")
    return platform
