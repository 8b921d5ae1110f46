"""Describes the pytrees that clients have published for one another, for the status and metrics."""

from typing import Any

from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.services.published import Tree

STATES = ("ready", "repairing", "lost")


def state_of(tree: Tree) -> str:
    if not all(isinstance(tree.holder.table.entries.get(h), Array) for h in tree.handles):
        return "lost"
    return "ready" if tree.holder.log.absent.isdisjoint(tree.handles) else "repairing"


def describe_published(proxy: Proxy) -> list[dict[str, Any]]:
    return [_describe(*each) for each in sorted(proxy.published.trees.items())]


def _describe(name: str, tree: Tree) -> dict[str, Any]:
    entries = map(tree.holder.table.entries.get, tree.handles)
    state = state_of(tree)
    return {
        "name": name,
        "publisher": tree.publisher,
        "arrays": len(tree.handles),
        "bytes": sum(size_of(entry) for entry in entries if isinstance(entry, Array)),
        "lost": state == "lost",
        "state": state,
    }


def size_of(array: Array) -> int:
    """The bytes of an array's shards, over all its devices."""
    return sum(map(array.shard_bytes, range(len(array.shard_shapes))))
