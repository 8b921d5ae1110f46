"""Byways: one ordinary JAX program drives the devices of many hosts."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from byways.errors import BywaysError
    from byways.launch.local import Cluster

__all__ = ["BywaysError", "Cluster"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Every role imports this package, and so, for the plugin, does every JAX program.
    if name == "BywaysError":
        from byways.errors import BywaysError

        return BywaysError
    if name == "Cluster":
        from byways.launch.local import Cluster

        return Cluster
    raise AttributeError(f"module 'byways' has no attribute {name!r}")
