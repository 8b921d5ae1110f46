"""Records which backends are connected to Byways, and imports JAX's private modules."""

import importlib
import weakref
from typing import Any

from byways.client.channel import Channel

channels: weakref.WeakKeyDictionary[Any, Channel | None] = weakref.WeakKeyDictionary()
"""Maps each JAX backend that is connected to Byways to the plugin's connection to its proxy.

The value is None if the proxy speaks another version of the plugin's protocol.
"""


def private(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def channel_of(backend: Any) -> Channel | None:
    try:
        return channels.get(backend)
    except TypeError:  # Another plugin's backend may not support weak references.
        return None
