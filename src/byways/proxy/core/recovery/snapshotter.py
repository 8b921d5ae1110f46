"""Makes safe copies of a client's arrays in the background, and loads them after a loss.

An array is first *pinned*: its own hosts keep it under a second handle, which outlives a donation.
Once the array is ready, its pieces go to a second slice, or to the scratch location. Arrays on the
same devices are copied together, in one *round*. An array that has neither a copy nor an op in the
history is *unprotected*.
"""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from byways.base.errors import Failure
from byways.protocol import reports, snapshots
from byways.proxy.core.cluster.device_lists import DeviceList, DeviceLists
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.dispatch.transfers import Transfers
from byways.proxy.core.ops.arrays import Array, Part
from byways.proxy.core.ops.ops import Make, Move
from byways.proxy.core.recovery.copier import Copier
from byways.proxy.core.recovery.copies import ArraySnapshot, Copy, Holders, Route
from byways.proxy.core.recovery.files import SnapshotFiles
from byways.proxy.core.recovery.outages import Outages

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Round:
    """Copies of arrays on the same devices, which are made and awaited together."""

    pinning: bool
    members: dict[ArraySnapshot, list[Copy]] = field(default_factory=dict)
    """Maps each array's snapshot to its new copies. An empty list means that it goes to files."""
    lost: int = 0
    """A bit for each slice that was lost since the round began."""
    disturbed: bool = False
    """Whether a loss or an interrupt came during the round, and may be why a copy failed."""


def _by_device_list(members: Iterable[ArraySnapshot]) -> Iterable[list[ArraySnapshot]]:
    groups: dict[DeviceList, list[ArraySnapshot]] = defaultdict(list)
    for snapshot in members:
        groups[snapshot.array.device_list].append(snapshot)
    return groups.values()


class Snapshotter:
    """The snapshots of one client's arrays: it makes, tracks, loads and frees their copies."""

    def __init__(
        self,
        workers: Workers,
        device_lists: DeviceLists,
        transfers: Transfers,
        handles: Iterator[int],
        outages: Outages,
        files: SnapshotFiles,
        wake: Callable[[], None],
    ) -> None:
        self._workers, self._device_lists, self._transfers = workers, device_lists, transfers
        self._outages, self._wake = outages, wake
        self._copier = Copier(workers, device_lists, transfers, handles, outages.budget)
        self.files = files
        self.write_seconds: dict[HostSlot, float] = defaultdict(float)
        """The processor time that each host has spent on writing files. `--resume` resets this."""
        self.by_handle: dict[int, ArraySnapshot] = {}
        """The snapshot of each array by handle, whether or not its copies are complete yet."""
        self.unprotected: dict[int, tuple[Array, str]] = {}
        """The arrays that have no safe copy and cannot be recomputed, should their slice be lost.

        It maps each one's handle to its description, and the reason why it has no safe copy.
        """
        self.lacking: dict[ArraySnapshot, str] = {}
        """The snapshots that have too few copies, each with the reason why copying failed."""
        self._rounds: dict[_Round, None] = {}
        self.changed = False
        """Whether snapshots have changed since `Protector` last dropped the ops they replace."""

    @property
    def idle(self) -> bool:
        return not self._rounds

    def copying(self, urgent_too: bool = True) -> bool:
        copied = (each for round_ in self._rounds if not round_.pinning for each in round_.members)
        return any(urgent_too or not snapshot.urgent for snapshot in copied)

    @property
    def trouble(self) -> str | None:
        """Why some array has fewer copies than it should, or None."""
        reasons = (*self.lacking.values(), *(reason for _, reason in self.unprotected.values()))
        return reasons[0] if reasons else None

    def covered(self) -> set[int]:
        """The handles of the arrays whose ops need no longer be kept for replay.

        Each of them has a finished snapshot, or the attempt to back it up was given up.
        """
        return {h for h, snapshot in self.by_handle.items() if snapshot.safe} | set(
            self.unprotected
        )

    def has_settled(self, handle: int) -> bool:
        snapshot = self.by_handle.get(handle)
        return handle in self.unprotected or (snapshot is not None and snapshot.safe)

    def can_load(self, handle: int) -> bool:
        snapshot = self.by_handle.get(handle)
        return snapshot is not None and bool(snapshot.in_scratch or snapshot.copies)

    def failure_of(self, handle: int) -> Failure:
        """The error of an array that is lost, and can be neither loaded nor made again."""
        snapshot, loss_at = self.by_handle.get(handle), self._workers.fleet.loss_at
        if snapshot and (failure := snapshot.failure or loss_at(snapshot.array.device_list)):
            return failure
        array, reason = self.unprotected[handle]
        name = f"a {array.dtype.name}{list(array.shape)} array"
        return Failure.data_loss(f"{name} cannot be rebuilt: {reason}. Restore a checkpoint")

    def pin(
        self, arrays: Mapping[int, Array], urgent: bool = False, donors: Container[int] = ()
    ) -> Counter[int]:
        """Begin a snapshot of each array that has none, by having its own hosts keep it.

        Returns the bytes that this takes on each host. `urgent` snapshots go ahead even while
        earlier ones are still being copied. `donors` are the arrays that a run is likely to donate.
        """
        pinned: Counter[int] = Counter()
        new = (ArraySnapshot(h, a, urgent) for h, a in arrays.items() if h not in self.by_handle)
        for members in _by_device_list(new):
            round_ = _Round(pinning=True)
            for snapshot in members:
                handle, array = snapshot.handle, snapshot.array
                copies = self._copier.pin(handle, array, handle in donors)
                if isinstance(copies, int):
                    self.give_up({handle: array}, self._no_room_on(copies))
                else:
                    self.by_handle[handle], round_.members[snapshot] = snapshot, copies
                    for host, size in copies[0].sizes.items():
                        pinned[host] += size
            self._begin(round_)
        return pinned

    def give_up(self, arrays: Mapping[int, Array], reason: str) -> None:
        """Stop trying to copy `arrays`, for `reason`, so that a lost slice would destroy them.

        The ops that made them need then no longer be kept for replay.
        """
        if arrays and self.trouble is None:
            logger.warning("arrays have no safe copy: %s", reason)
        self.unprotected.update({handle: (array, reason) for handle, array in arrays.items()})
        self._changed()

    def add_missing_copies(self, among: Iterable[ArraySnapshot] | None = None) -> None:
        """Make the copies that are missing, after slices came or went, or after copying failed."""
        busy, among = self._busy(), self.by_handle.values() if among is None else among
        for members in _by_device_list(each for each in among if each not in busy):
            self._spread(members)

    def keep(self, arrays: Mapping[int, Array]) -> bool:
        """Take snapshots of these arrays at once. Returns whether all attempts have ended.

        Call this until it returns True. `can_load` then tells which of them succeeded.
        """
        new = {handle: array for handle, array in arrays.items() if handle not in self.unprotected}
        self.pin(new, urgent=True)
        return all(map(self.has_settled, arrays))

    def is_busy(self, snapshot: ArraySnapshot) -> bool:
        return any(snapshot in round_.members for round_ in self._rounds)

    def use_files(self, handle: int, array: Array, name: str) -> None:
        """Take files that an earlier proxy had written as the snapshot of `handle`."""
        snapshot = ArraySnapshot(handle, array, False, in_scratch=True, files=name, safe=True)
        self.by_handle[handle] = snapshot

    def file_names(self) -> set[str]:
        return {each.files for each in (*self.by_handle.values(), *self._busy())}

    def make_room(self, hosts: set[int]) -> None:
        """Move the copies off hosts that are short of memory, or else give those copies up."""
        busy = self._busy()
        crowding = [
            snapshot
            for snapshot in self.by_handle.values()
            if snapshot not in busy
            and any(not hosts.isdisjoint(c.array.device_list.hosts) for c in snapshot.copies)
        ]
        if self._outages.policy.scratch is None or self.lacking:
            self._discard(crowding, f"{self._name(min(hosts))} is short of memory")
        else:
            for members in _by_device_list(crowding):
                self._begin(_Round(False, {snapshot: [] for snapshot in members}))

    def release(self, needed: Container[int]) -> None:
        busy = self._busy()
        self.drop([h for h, s in self.by_handle.items() if h not in needed and s not in busy])
        self.unprotected = {h: each for h, each in self.unprotected.items() if h in needed}

    def load(self, op: Make, handle: int, shards: Iterable[int]) -> None:
        """Make `op.array` on its devices from the snapshot of the array `handle`.

        `shards` has, for each of those devices, the index of the saved shard that it gets.
        """
        snapshot, devices = self.by_handle[handle], op.array.device_list.devices
        pieces = [snapshot.pieces[at] for at in shards]
        if snapshot.in_scratch:
            self._transfers.read_snapshot(op, self.files.folder, list(map(snapshot.key, pieces)))
        else:
            nearest = self._holders(snapshot).nearest
            parts = [[nearest(*each)] for each in zip(pieces, devices, strict=True)]
            self._transfers.move(Move(None, op.handle, op.array, parts))

    def lose(self, index: int | None) -> None:
        """Forget the copies on the lost slice `index`, and expect that copies under way may fail.

        With None, only the latter applies: no slice was lost, but a repair was interrupted.
        """
        lost, self.changed = 0 if index is None else 1 << index, True
        for round_ in self._rounds:
            round_.lost, round_.disturbed = round_.lost | lost, True
        if index is not None:
            self._copier.release_slice(self.copies(), index)
        gone = []
        for snapshot in self.by_handle.values():
            if any(copy.intact & lost for copy in snapshot.copies):
                for copy in snapshot.copies:
                    copy.intact &= ~lost
                self._copier.free([copy for copy in snapshot.copies if not copy.intact])
                snapshot.copies = [copy for copy in snapshot.copies if copy.intact]
                if not self._holders(snapshot).whole:
                    gone.append(snapshot)
        self._discard(gone, f"its only copy was on slice {index}")

    def drop(self, handles: Iterable[int]) -> None:
        members = [each for handle in handles if (each := self.by_handle.pop(handle, None))]
        self._copier.free([copy for snapshot in members for copy in snapshot.copies])
        self._erase([snapshot for snapshot in members if snapshot.in_scratch])
        for snapshot in members:
            self.lacking.pop(snapshot, None)

    def bytes_kept(self) -> tuple[int, int]:
        """Returns the bytes of snapshots in the workers' memory, and in the scratch location."""
        copies = (copy for each in self.by_handle.values() for copy in each.copies)
        in_scratch = (each for each in self.by_handle.values() if each.in_scratch)
        return (
            sum(sum(copy.sizes.values()) for copy in copies),
            sum(each.array.shard_bytes(piece) for each in in_scratch for piece in set(each.pieces)),
        )

    def copies(self) -> list[Copy]:
        """The copies in the workers' memory, with those that are being made."""
        made = [each.copies for each in self.by_handle.values()]
        made += [copies for round_ in self._rounds for copies in round_.members.values()]
        return [copy for copies in made for copy in copies]

    def close(self) -> None:
        self._copier.release(self.copies())
        self._rounds.clear()
        self.by_handle.clear()
        self.files.close()

    def _changed(self) -> None:
        self.changed = True
        self._wake()

    def _discard(self, members: list[ArraySnapshot], reason: str) -> None:
        for snapshot in members:
            if snapshot.safe:
                why = self.lacking.get(snapshot)
                text = reason if why is None else f"{reason}, since no other could be made ({why})"
                self.unprotected[snapshot.handle] = snapshot.array, text
        self.drop([snapshot.handle for snapshot in members])

    def _busy(self) -> set[ArraySnapshot]:
        return {snapshot for round_ in self._rounds for snapshot in round_.members}

    def _holders(self, snapshot: ArraySnapshot) -> Holders:
        return Holders(snapshot, self._device_lists.topology)

    def _name(self, host: int) -> str:
        return self._workers.fleet.host_slots[host].name

    def _no_room_on(self, host: int) -> str:
        return f"copies do not fit on {self._name(host)}: see --repair-memory and --scratch"

    def _spread(self, members: list[ArraySnapshot]) -> None:
        """Start the copies, on other slices or in files, that these snapshots still lack.

        A snapshot that lacks none, or for whose copies there is no room, is marked as finished.
        """
        outages, to_slices, to_scratch = self._outages, _Round(False), _Round(False)
        needs_scratch, routes = outages.needs_scratch, dict[object, list[Route]]()
        for snapshot in members:
            if snapshot.in_scratch or snapshot.failure:
                continue
            if snapshot.for_storage:
                to_scratch.members[snapshot] = []
                continue
            # Many arrays are alike, and have their copies in the same places.
            alike = snapshot.array, *((copy.array, copy.intact) for copy in snapshot.copies)
            if alike not in routes:
                targets = [] if needs_scratch else outages.target_slices
                routes[alike] = self._holders(snapshot).shortfall(targets)
            copies = self._copier.reserve(snapshot.array, (each.placing for each in routes[alike]))
            if needs_scratch or (isinstance(copies, int) and outages.policy.scratch):
                to_scratch.members[snapshot] = []
            elif isinstance(copies, int):
                self._settle(snapshot, self._no_room_on(copies))
            elif not copies:
                self._settle(snapshot, None)
            else:
                to_slices.members[snapshot], held = copies, snapshot.copies
                for copy, route in zip(copies, routes[alike], strict=True):
                    parts = [Part(held[n].handle, held[n].array, at) for n, at in route.sources]
                    self._copier.copy(copy, parts)
        self._begin(to_slices)
        self._begin(to_scratch)

    def _settle(self, snapshot: ArraySnapshot, problem: str | None) -> None:
        """Mark a snapshot as finished, so that the ops which made its array need not be kept.

        That happens even if a `problem` left it short of copies, since the ops kept for replay
        would otherwise pile up without end.
        """
        if problem is None:
            self.lacking.pop(snapshot, None)
        else:
            if self.trouble is None:
                logger.warning("arrays have no safe copy: %s", problem)
            self.lacking[snapshot] = problem
        # In a suspension, the older snapshot must stay until this one is really written.
        if not snapshot.safe and not (problem and self._outages.suspended):
            snapshot.safe = True
            self.unprotected.pop(snapshot.handle, None)
            self._changed()

    def _begin(self, round_: _Round) -> None:
        if not round_.members:
            return
        self._rounds[round_] = None
        copies = [copy for copies in round_.members.values() for copy in copies]
        if not copies:
            return self._write(round_)
        self._copier.send()
        arrays = [(copy.handle, copy.array.device_list) for copy in copies]
        if round_.pinning:  # The originals tell an array's own error from a failure to pin it.
            arrays += [(each.handle, each.array.device_list) for each in round_.members]
        self._workers.inspect(arrays, functools.partial(self._end, round_))

    def _write(self, round_: _Round) -> None:
        workers, target = self._workers, self.files
        files: dict[HostSlot, list[snapshots.Piece]] = defaultdict(list)
        for snapshot in round_.members:
            snapshot.files = target.new_name()
            for piece, (handle, array, at, *_) in self._holders(snapshot).one_of_each():
                places = array.device_list
                file = snapshots.Piece(handle, places.position_of[at], snapshot.key(piece))
                files[workers.host_slot(places.host_of[at])].append(file)
        failures: dict[int, Failure] = {}

        def answered(host_slot: HostSlot, answer: reports.Done | Failure) -> None:
            del files[host_slot]
            if isinstance(answer, Failure):
                failures.update({snapshot.handle: answer for snapshot in round_.members})
            elif target.durable:
                self.write_seconds[host_slot] += answer.seconds
            if not files:
                self._end(round_, failures)

        for host_slot, pieces in files.items():
            query = workers.ask([host_slot], host_slot, answered)
            write = snapshots.WriteSnapshot(
                workers.session, query, target.folder, pieces, target.durable
            )
            workers.post([host_slot], write)

    def _end(self, round_: _Round, failures: dict[int, Failure]) -> None:
        del self._rounds[round_]
        made, again = [], []
        for snapshot, copies in round_.members.items():
            handles = [snapshot.handle, *(copy.handle for copy in copies)] if failures else []
            failure = next(filter(None, map(failures.get, handles)), None)
            current = self.by_handle.get(snapshot.handle) is snapshot
            if current and failure is None:
                made += [snapshot] * self._adopt(snapshot, copies, round_.lost)
                continue
            self._copier.free(copies)
            self._erase([] if copies else [snapshot])
            if current and round_.disturbed and not round_.pinning:
                again.append(snapshot)
            elif current and failure is not None:
                self._fail(round_, snapshot, failure, own=snapshot.handle in failures)
        if round_.pinning and made and self._is_behind(made[0].array.device_list):
            self.drop([each.handle for each in made if not (each.urgent or each.for_storage)])
            made = [each for each in made if each.urgent or each.for_storage]
        self._spread(made + again)
        self._changed()

    def _is_behind(self, device_list: DeviceList) -> bool:
        """Whether an earlier snapshot of arrays on these devices is still being copied.

        If so, a new one is dropped, or snapshots would pile up in the hosts' memory.
        """
        firsts = (next(iter(each.members)) for each in self._rounds if not each.pinning)
        return any(each.array.device_list is device_list and not each.urgent for each in firsts)

    def _adopt(self, snapshot: ArraySnapshot, copies: list[Copy], lost: int) -> bool:
        """Add newly made `copies` to a snapshot. An empty list means that it was written to files.

        `lost` has a bit for each slice that was lost meanwhile. Returns whether the snapshot may
        need further copies.
        """
        if not copies:
            self._copier.free(snapshot.copies)
            snapshot.copies, snapshot.in_scratch = [], True
            self._settle(snapshot, None)
            return False
        for copy in copies:
            copy.intact = copy.array.device_list.mask & ~lost
        snapshot.copies += copies
        if lost and not self._holders(snapshot).whole:
            self.drop([snapshot.handle])
            return False
        return True

    def _fail(self, round_: _Round, snapshot: ArraySnapshot, failure: Failure, own: bool) -> None:
        if not round_.pinning:
            self._settle(snapshot, failure.message)
        elif own and not round_.disturbed:
            snapshot.failure = failure
            self._settle(snapshot, None)
        else:
            self.drop([snapshot.handle])
            if not round_.disturbed:
                self.give_up({snapshot.handle: snapshot.array}, failure.message)

    def _erase(self, members: list[ArraySnapshot]) -> None:
        if members:
            self.files.erase({each.files for each in members})
