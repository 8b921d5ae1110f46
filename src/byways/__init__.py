"""Byways: one ordinary JAX program drives the devices of many hosts."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from byways.client.environment import connect
    from byways.errors import BywaysError
    from byways.launch.local import Cluster
    from byways.observe.doctor import doctor

__all__ = ["BywaysError", "Cluster", "connect", "doctor"]
__version__ = "0.1.0"

_HOMES = {
    "BywaysError": "errors",
    "Cluster": "launch.local",
    "connect": "client.environment",
    "doctor": "observe.doctor",
}


def __getattr__(name: str) -> Any:
    # Every role imports this package, and so, for the plugin, does every JAX program.
    if name not in _HOMES:
        raise AttributeError(f"module 'byways' has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
