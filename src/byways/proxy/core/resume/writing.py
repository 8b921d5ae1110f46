"""Has the snapshots of some arrays written to the run's storage, and follows their progress."""

from collections.abc import Iterable

from byways.proxy.core.recovery.copies import ArraySnapshot
from byways.proxy.core.recovery.snapshotter import Snapshotter


class Writing:
    """One attempt to write the snapshots of a set of arrays to the run's storage."""

    def __init__(self, snapshotter: Snapshotter, handles: Iterable[int]) -> None:
        """Begin to write the snapshots of the arrays `handles` to files.

        `Snapshotter.pin` must have begun those snapshots already. If it had no room for one,
        nothing is written, and `is_spoiled` is set.
        """
        self._snapshotter = snapshotter
        self.members: dict[int, ArraySnapshot] = {}
        self.is_spoiled = False
        """Whether some array will not be written."""
        self.problem: str | None = None
        """Why an array cannot be written. None if all can, or if a lost slice is to blame and the
        next try may work."""
        for handle in handles:
            if (snapshot := snapshotter.by_handle.get(handle)) is None:
                self._spoil(handle)
            else:
                self.members[handle], snapshot.for_storage = snapshot, True
        self._unwritten = list(self.members.values())
        if self.is_spoiled:
            self.abandon()
        else:
            snapshotter.add_missing_copies(self._unwritten)

    def has_ended(self) -> bool:
        """Whether every array is in files or has itself failed, or else the write was given up."""
        snapshotter, unwritten = self._snapshotter, self._unwritten
        while unwritten and not self.is_spoiled:
            snapshot = unwritten[-1]
            if snapshot.in_scratch or snapshot.failure:
                unwritten.pop()
            elif snapshotter.is_busy(snapshot):
                return False
            else:
                self._spoil(snapshot.handle)
                self.problem = snapshotter.lacking.get(snapshot, self.problem)
                self.abandon()
        return True

    def _spoil(self, handle: int) -> None:
        self.is_spoiled = True
        if unprotected := self._snapshotter.unprotected.get(handle):
            self.problem = unprotected[1]

    def abandon(self) -> None:
        """Stop requiring that the unwritten snapshots go to files. Other slices may hold them."""
        for snapshot in self._unwritten:
            snapshot.for_storage = False

    def names(self) -> Iterable[str]:
        return (snapshot.files for snapshot in self.members.values())
