"""The settings that a proxy was started with."""

from dataclasses import dataclass

from byways.protocol.hardware import CPU
from byways.proxy.core.recovery.outages import RepairPolicy


@dataclass(frozen=True)
class Policy:
    """A proxy's settings for slices, clients, memory limits and repair."""

    min_slices: int
    """Once this many slices have workers, ops that need the others fail instead of waiting."""
    elastic_slices: int = 0
    """How many slices may be missing while the proxy still counts as ready."""
    batch: bool = False
    """Whether the proxy exits with an error when losses exceed `elastic_slices`."""
    max_clients: int | None = None
    device_memory: int | None = None
    platform: str = CPU
    repair: RepairPolicy | None = None
    client_memory: int | None = None
    direct_moves: bool = False
    """Whether large copies between hosts go from device to device."""
