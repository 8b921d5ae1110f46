"""Byways: one ordinary JAX program drives the devices of many hosts."""

from typing import TYPE_CHECKING, Any

from byways.errors import BywaysError

if TYPE_CHECKING:
    from byways.launch.local import Cluster

__all__ = ["BywaysError", "Cluster"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Every role imports this package, and none of them needs the launcher.
    if name == "Cluster":
        from byways.launch.local import Cluster

        return Cluster
    raise AttributeError(f"module 'byways' has no attribute {name!r}")
