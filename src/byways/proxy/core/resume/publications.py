"""Stores published trees with the run, and publishes them again when the next proxy starts."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from byways.base.errors import FailureError
from byways.ifrt import dtypes
from byways.ifrt.sharding import Sharding, Tiling
from byways.protocol.resume import Manifest, PublishedArray, PublishedTree
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.ops import Load
from byways.proxy.core.recovery.copies import ArraySnapshot
from byways.proxy.core.recovery.snapshotter import Snapshotter
from byways.proxy.core.resume.record import Record
from byways.proxy.core.resume.writing import Writing
from byways.proxy.core.services.published import Holder, Published, Tree

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0


@dataclass(slots=True)
class _Change:
    name: str
    tree: Tree | None
    """The tree to store under `name`, or None to remove the name from the manifest."""
    then: Callable[[], None]
    writing: Writing | None = None
    is_committing: bool = False


def _stored(snapshot: ArraySnapshot, op_sharding: bytes) -> PublishedArray:
    array, sharding = snapshot.array, snapshot.array.sharding
    tiling = sharding.tiling
    return PublishedArray(
        snapshot.files,
        array.dtype.name,
        array.shape,
        array.order,
        sharding.devices,
        sharding.memory_kind,
        None if tiling is None else (tiling.counts, tiling.tiles, tiling.partial),
        sharding.shapes,
        op_sharding,
    )


def _described(holder: Holder, stored: PublishedArray) -> Array:
    tiling = None if stored.tiling is None else Tiling(*stored.tiling)
    sharding = Sharding(stored.devices, stored.memory_kind, tiling, stored.shard_shapes)
    return holder.table.describe(dtypes.BY_NAME[stored.dtype], stored.shape, sharding, stored.order)


class Publications:
    """Keeps the stored run's published trees in step with those that clients publish."""

    def __init__(
        self, record: Record, published: Published, snapshotter_of: Callable[[Holder], Snapshotter]
    ) -> None:
        self._record, self._published, self._snapshotter_of = record, published, snapshotter_of
        self._changes: deque[_Change] = deque()
        self._unstored: set[str] = set()
        self._retry_in = _RETRY_SECONDS
        published.keep = self._keep

    @property
    def idle(self) -> bool:
        return not self._changes

    def publish_stored(self) -> None:
        for name, stored in self._record.manifest.published.items():
            op_shardings = [array.op_sharding for array in stored.arrays]
            tree = self._published.new_tree(stored.publisher, stored.description, op_shardings)
            holder, loads = tree.holder, []
            try:
                for handle, each in zip(tree.handles, stored.arrays, strict=True):
                    loads.append(Load(None, handle, _described(holder, each)))
                    holder.table.admit(handle, loads[-1].array)
            except FailureError as error:
                logger.warning("%r stays stored, but is not published again: %s", name, error)
                holder.table.drop(tree.handles, None, free=False)
                self._published.release(tree)
                continue
            for load, each in zip(loads, stored.arrays, strict=True):
                self._snapshotter_of(holder).use_files(load.handle, load.array, each.files)
                holder.log.append(load)
            self._published.trees[name] = tree

    def _keep(self, name: str, tree: Tree | None, then: Callable[[], None]) -> None:
        if tree is not None:
            tree.users += 1
        self._changes.append(_Change(name, tree, then))

    def tick(self, elapsed: float) -> None:
        """Every few seconds, retry the publications that failed to store, unless they are lost."""
        self._retry_in -= elapsed
        if self._retry_in <= 0 and not self._changes:
            self._retry_in, names, self._unstored = _RETRY_SECONDS, self._unstored, set()
            for name in sorted(names):
                with contextlib.suppress(FailureError):
                    if (tree := self._published.trees.get(name)) is not None:
                        self._published.arrays_of(name)
                    self._keep(name, tree, lambda: None)

    def advance(self) -> None:
        """Store queued publications and removals one by one, so that a name's last change wins."""
        while self._changes and not (change := self._changes[0]).is_committing:
            if (tree := change.tree) is None:
                return self._commit(change, None)
            if tree.holder.closed:
                self._end(is_stored=True)
                continue
            if change.writing is None:
                change.writing = Writing(self._snapshotter_of(tree.holder), tree.handles)
            if not change.writing.has_ended():
                return
            members = change.writing.members.values()
            if not change.writing.is_spoiled and all(each.in_scratch for each in members):
                arrays = list(map(_stored, members, tree.op_shardings))
                return self._commit(change, PublishedTree(tree.publisher, tree.description, arrays))
            why = change.writing.problem or "a slice was lost meanwhile"
            self._record.report(f"{change.name!r} is published, but not stored: {why}")
            self._end(is_stored=False)

    def _commit(self, change: _Change, stored: PublishedTree | None) -> None:
        def apply(manifest: Manifest) -> Manifest:
            others = {
                name: each for name, each in manifest.published.items() if name != change.name
            }
            return replace(manifest, published=others | ({change.name: stored} if stored else {}))

        change.is_committing = True
        self._record.commit(apply, lambda failure: self._end(is_stored=failure is None))

    def _end(self, is_stored: bool) -> None:
        change = self._changes.popleft()
        (self._unstored.discard if is_stored else self._unstored.add)(change.name)
        if change.tree is not None:
            self._published.release(change.tree)
        change.then()

    def names_in_use(self) -> Iterator[str]:
        for change in self._changes:
            yield from change.writing.names() if change.writing else ()
