"""Published trees of arrays, which have names and outlive their clients.

The arrays belong to a session with no client, so they are counted, lost and repaired like any
others. An array passes between sessions as an alias, which later donations do not affect.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from byways.base.errors import Code, Failure, FailureError, refusal
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Adopt, Await
from byways.proxy.core.ops.reply_queue import ReplyQueue
from byways.proxy.core.ops.table import Table

MAX_NAMES = 10_000
_MAX_LISTED = 20


class Holder(Protocol):
    """The parts of a `Session` that publishing uses."""

    number: int
    name: str
    closed: bool
    table: Table
    log: Log
    reply_queue: ReplyQueue

    def is_safe(self, handles: Sequence[int]) -> bool: ...


@dataclass(slots=True, eq=False)
class Tree:
    """One published pytree: its arrays' handles in the `holder` session, and its description."""

    holder: Holder
    publisher: str
    description: bytes
    """The client's description of the tree, which the proxy does not read."""
    handles: list[int]
    op_shardings: list[bytes]
    users: int = 1
    """A reference count: one for the tree's name, and one for each lookup in progress."""


@dataclass(slots=True)
class _Handover:
    taker: Holder
    handles: list[int]
    future: int
    then: Callable[[Failure | None], None]


class Published:
    """The published trees by name. It passes their arrays to and from clients' sessions."""

    def __init__(self, open_: Callable[[], Holder], close: Callable[[Holder], None]) -> None:
        self._open, self._close = open_, close
        self.holder: Holder | None = None
        """The session that owns the published arrays. It exists only while there is a tree."""
        self.trees: dict[str, Tree] = {}
        self._count = 0
        self.passing: list[_Handover] = []
        self.keep: Callable[[str, Tree | None, Callable[[], None]], None] = lambda _, __, then: (
            then()
        )
        """A hook that saves a change of the published trees to storage. `--resume` sets it.

        It takes a name, the name's new tree or None if it was unpublished, and a function to call
        when done. By default it stores nothing.
        """

    def new_tree(self, publisher: str, description: bytes, op_shardings: list[bytes]) -> Tree:
        """Returns a tree with no name yet. The caller must make its arrays, or `release` it."""
        if self.holder is None:
            self.holder = self._open()
        handles = [next(self.holder.reply_queue.handles) for _ in op_shardings]
        self._count += 1
        return Tree(self.holder, publisher, description, handles, op_shardings)

    def publish(
        self,
        name: str,
        giver: Holder,
        sources: list[int],
        description: bytes,
        op_shardings: list[bytes],
        then: Callable[[Failure | None], None],
    ) -> None:
        """Publish arrays as `name`.

        The name keeps its previous tree until the new arrays are ready and, under repair, have
        their safe copies.
        """
        if name not in self.trees and len(self.trees) >= MAX_NAMES:
            text = f"{MAX_NAMES:,} names are published, which is the most: unpublish some"
            raise refusal(text, Code.RESOURCE_EXHAUSTED)
        tree = self.new_tree(giver.name, description, op_shardings)
        finish = functools.partial(self._name, name, tree, then)
        try:
            self._pass(giver, sources, tree.holder, tree.handles, finish)
        except FailureError:
            self.release(tree)
            raise

    def unpublish(self, name: str) -> None:
        tree = self._find(name)
        del self.trees[name]
        self.keep(name, None, lambda: None)
        self.release(tree)

    def arrays_of(self, name: str) -> list[Array]:
        """The arrays that are published as `name`. Raises if any of them has failed or is lost."""
        tree = self._find(name)
        return list(map(tree.holder.table.get, tree.handles))

    def hold(self, name: str) -> Tree:
        """Keep the tree that now has this name until `release`, even if the name is reassigned."""
        (tree := self._find(name)).users += 1
        return tree

    def give(
        self, tree: Tree, taker: Holder, handles: list[int], then: Callable[[Failure | None], None]
    ) -> None:
        self._pass(tree.holder, tree.handles, taker, handles, then)

    def release(self, tree: Tree) -> None:
        tree.users -= 1
        if not tree.users and (holder := self.holder) is tree.holder:
            holder.table.drop(tree.handles, None)
            self._count -= 1
            if not self._count:
                self.holder = None
                self._close(holder)

    def forget(self) -> None:
        """Drop every tree, since the session that owned them has ended unexpectedly."""
        self.holder, self._count = None, 0
        self.trees.clear()

    def advance(self) -> None:
        for each in list(self.passing):
            done, failure = each.taker.reply_queue.outcome(each.future)
            if each.taker.closed:
                done, failure = True, Failure.of(Code.CANCELLED, "the session has ended")
            if done and not failure:  # A loss may take the arrays before they are safe.
                entries = map(each.taker.table.entries.get, each.handles)
                failure = next((entry for entry in entries if isinstance(entry, Failure)), None)
            if done and (failure or each.taker.is_safe(each.handles)):
                self.passing.remove(each)
                each.taker.reply_queue.forget(each.future)
                each.then(failure)

    def _find(self, name: str) -> Tree:
        if name not in self.trees:
            names = sorted(self.trees)
            known = ", ".join(map(repr, names[:_MAX_LISTED])) or "none"
            more = f", and {len(names) - _MAX_LISTED} more" * (len(names) > _MAX_LISTED)
            raise refusal(f"nothing is published as {name!r}. The names are: {known}{more}")
        return self.trees[name]

    def _name(
        self, name: str, tree: Tree, then: Callable[[Failure | None], None], failure: Failure | None
    ) -> None:
        dropped = tree if failure else self.trees.get(name)
        if failure is None:
            self.trees[name] = tree
        if dropped is not None:
            self.release(dropped)
        then(failure) if failure else self.keep(name, tree, lambda: then(None))

    def _pass(
        self,
        giver: Holder,
        sources: list[int],
        taker: Holder,
        handles: list[int],
        then: Callable[[Failure | None], None],
    ) -> None:
        arrays = list(map(giver.table.get, sources))
        by_device_list: dict[DeviceList, list[int]] = {}
        for count, (handle, source, array) in enumerate(zip(handles, sources, arrays, strict=True)):
            try:
                taker.table.admit(handle, array, giver.table.charges.get(source))
            except FailureError:
                taker.table.drop(handles[:count], None, free=False)  # No op will make them.
                raise
            by_device_list.setdefault(array.device_list, []).append(handle)
        taker.log.append(Adopt(None, handles, arrays, giver.number, sources))
        taker.reply_queue.promise(future := next(taker.reply_queue.handles))
        taker.log.append(Await(future, by_device_list))
        self.passing.append(_Handover(taker, handles, future, then))
