"""Lets a client read lost arrays from their safe copies while their slice awaits a replacement.

A wait for such an array needs no worker. A fetch, or a copy to a live slice, reads a temporary
array that another host makes from the safe copy. With no slice at all, the proxy reads its
files. The intermediate arrays that a client makes in order to fetch are only recorded, and the
repair makes them later if they are still needed.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from byways.base.errors import Failure
from byways.ifrt.sharding import HOST_MEMORY, Sharding
from byways.proxy.core.cluster.device_lists import DeviceLists
from byways.proxy.core.cluster.fleet import Fleet, State
from byways.proxy.core.data.downloads import Downloads
from byways.proxy.core.dispatch.scheduler import Scheduler
from byways.proxy.core.ops.arrays import Array, Part
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Alias, Await, Fetch, Free, Load, Move, Op, Pack
from byways.proxy.core.recovery.outages import RepairPolicy
from byways.proxy.core.recovery.snapshotter import Snapshotter

_MAX_HELD_BYTES = 256 << 20


class StandIns:
    """Serves waits, fetches and copies of lost arrays from their snapshots, before the replay."""

    def __init__(
        self,
        fleet: Fleet,
        log: Log,
        scheduler: Scheduler,
        snapshotter: Snapshotter,
        device_lists: DeviceLists,
        handles: Iterator[int],
        downloads: Downloads,
        policy: RepairPolicy,
    ) -> None:
        self._downloads, self._read, self._reading = downloads, policy.read, False
        self._fleet, self._log, self._scheduler = fleet, log, scheduler
        self._snapshotter, self._device_lists, self._handles = snapshotter, device_lists, handles
        self.postponed: dict[int, Alias | Pack] = {}
        self._temporaries: list[Part] = []

    def issue(self, op: Op) -> bool:
        """Serve an op that reads lost arrays from safe copies. Returns False if it must wait."""
        log = self._log
        absent = log.absent.intersection(op.reads())
        ready = self._fleet.mask_of(State.READY)
        if not (self._fleet.count(State.WAITING) and all(map(self._can_read, absent))):
            return False
        if type(op) is Await:
            rest = {d: [h for h in each if h not in absent] for d, each in op.handles.items()}
            return self._scheduler.issue(replace(op, handles={d: h for d, h in rest.items() if h}))
        if (type(op) is Alias or type(op) is Pack) and absent == set(op.reads()):
            self.postponed[op.handle] = op
            log.mark_absent([op.handle])
            return True
        if type(op) is Fetch:
            shard = self._array(op.handle).device_list.hosts[op.device_list.host_of[0]][op.position]
            if not ready:
                return self._read_on_the_head(op, shard)
            first = (ready & -ready).bit_length() - 1
            devices = self._fleet.topology.devices_of_slice[first]
            part = self._load(op.handle, shard, devices[shard % len(devices)].id)
            op = replace(op, handle=part.handle, device_list=part.array.device_list, position=0)
        elif type(op) is Move and not op.array.device_list.mask & ~ready:
            pairs = zip(op.shards, op.array.device_list.devices, strict=True)
            op = replace(op, shards=[[self._source(p, to) for p in parts] for parts, to in pairs])
        else:
            return False
        self._scheduler.issue(op)
        while self._temporaries:
            part = self._temporaries.pop()
            self._scheduler.issue(Free(None, part.array.device_list, [part.handle]))
        return True

    def _can_read(self, handle: int) -> bool:
        if op := self.postponed.get(handle):
            return all(map(self._can_read, op.reads()))
        return self._snapshotter.can_load(handle)

    def _array(self, handle: int) -> Array:
        return (self.postponed.get(handle) or self._snapshotter.by_handle[handle]).array

    def _read_on_the_head(self, op: Fetch, shard: int) -> bool:
        busy = self._reading or self._downloads.bytes_held() > _MAX_HELD_BYTES
        if busy or self._read is None or op.strides is not None:
            return False

        def offer(outcome: bytes | Failure) -> None:
            self._reading = False
            if op.number in self._log.pending:  # Otherwise the session has ended.
                if isinstance(outcome, bytes) and self._downloads.on_bytes is not None:
                    self._downloads.on_bytes(op, outcome, len(outcome))
                self._log.finish(op)
                self._downloads.offer(op.buffer, op.waiter, outcome)

        self._reading = True
        self._log.begin(op)
        self._read(self._snapshotter.files.folder, self._files(op.handle, shard), offer)
        return True

    def _files(self, handle: int, shard: int) -> list[str]:
        postponed = self.postponed.get(handle)
        if type(postponed) is Alias:
            return self._files(postponed.part.handle, postponed.part.shard)
        if type(postponed) is Pack:
            return [
                key for h in postponed.sources for key in self._files(h, postponed.shards[shard])
            ]
        snapshot = self._snapshotter.by_handle[handle]
        return [snapshot.key(snapshot.pieces[shard])]

    def _source(self, part: Part, device: int) -> Part:
        if part.handle not in self._log.absent:
            return part
        return self._load(part.handle, part.shard, device)._replace(box=part.box, into=part.into)

    def _load(self, handle: int, shard: int, device: int) -> Part:
        """Load one shard of the lost array `handle` from its safe copy, as a temporary array in the
        memory of `device`'s host."""
        postponed, whole = self.postponed.get(handle), self._array(handle)
        if type(postponed) is Alias:
            return self._load(postponed.part.handle, postponed.part.shard, device)
        shape, places = whole.shard_shapes[shard], self._device_lists.of((device,))
        array = Array(whole.dtype, shape, Sharding((device,), HOST_MEMORY), places, (shape,), None)
        self._temporaries.append(part := Part(next(self._handles), array, 0))
        if type(postponed) is Pack:
            sources = [self._load(h, postponed.shards[shard], device) for h in postponed.sources]
            handles = [source.handle for source in sources]
            self._scheduler.issue(Pack(None, part.handle, array, places, handles, [0]))
        else:
            self._snapshotter.load(Load(None, part.handle, array), handle, [shard])
        return part
