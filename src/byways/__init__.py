"""Byways: one ordinary JAX program drives the devices of many hosts."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from byways.base.errors import BywaysError
    from byways.base.version import __version__ as __version__
    from byways.client.environment import connect
    from byways.client.interrupting import interrupt
    from byways.client.publishing import lookup, publish, published, unpublish
    from byways.client.weights import load_safetensors
    from byways.diagnosis import doctor
    from byways.launch.local.cluster import Cluster

__all__ = [
    "BywaysError",
    "Cluster",
    "connect",
    "doctor",
    "interrupt",
    "load_safetensors",
    "lookup",
    "publish",
    "published",
    "unpublish",
]

_HOMES = {
    "__version__": "base.version",
    "BywaysError": "base.errors",
    "Cluster": "launch.local.cluster",
    "connect": "client.environment",
    "doctor": "diagnosis",
    "interrupt": "client.interrupting",
    "load_safetensors": "client.weights",
    **dict.fromkeys(("lookup", "publish", "published", "unpublish"), "client.publishing"),
}


def __getattr__(name: str) -> Any:
    # Import lazily: every role imports this package, and so does every JAX program, for the plugin.
    if name not in _HOMES:
        raise AttributeError(f"module 'byways' has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
