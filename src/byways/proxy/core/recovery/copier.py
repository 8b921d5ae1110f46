"""Makes and frees the safe copies of a client's arrays in the workers' memory.

A pytree may have thousands of small arrays. So those on the same devices share one message to each
worker, and cross the network joined into one byte array.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from byways.ifrt import dtypes
from byways.ifrt.sharding import HOST_MEMORY, Sharding
from byways.protocol.snapshots import Pin
from byways.proxy.core.cluster.device_lists import DeviceList, DeviceLists
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.dispatch.transfers import Transfers
from byways.proxy.core.ops.arrays import Array, Part
from byways.proxy.core.ops.ops import Free, Move, Pack, Unpack
from byways.proxy.core.recovery.budget import Budget
from byways.proxy.core.recovery.copies import Copy, Placing, pieces_of

PACKED_BYTES, _PACK_BYTES = 128 << 10, 4 << 20
_MAX_REMEMBERED = 1024


@functools.lru_cache(_MAX_REMEMBERED)
def _pin_of(array: Array) -> tuple[tuple[int, ...], Placing]:
    """Choose the shards that an array's own hosts keep as the first copy for its snapshot.

    Returns their indices, and for each its device and the index of the first shard with the same
    contents. A host with several replicas of a shard keeps only one.
    """
    places, pieces = array.device_list, pieces_of(array)
    shards = tuple(
        {key: at for at, key in enumerate(zip(places.host_of, pieces, strict=True))}.values()
    )
    return shards, tuple((places.devices[at], pieces[at]) for at in shards)


def distinct_shards(array: Array) -> tuple[int, ...]:
    """The indices of an array's shards, leaving out those that duplicate one on the same host."""
    return _pin_of(array)[0]


def _is_packable(array: Array) -> bool:
    return 0 < array.shard_bytes(0) <= PACKED_BYTES and len(set(array.shard_shapes)) == 1


class Copier:
    """Makes and frees safe copies of arrays in the workers' memory.

    Calls of `pin`, and calls of `copy` for small arrays, take effect together at the next `send`.
    """

    def __init__(
        self,
        workers: Workers,
        device_lists: DeviceLists,
        transfers: Transfers,
        handles: Iterator[int],
        budget: Budget,
    ) -> None:
        self._workers, self._device_lists, self._transfers = workers, device_lists, transfers
        self._handles, self._budget = handles, budget
        self._describe = functools.lru_cache(_MAX_REMEMBERED)(self._describe_anew)
        self._pins: dict[tuple[DeviceList, tuple[int, ...], bool], dict[int, int]] = defaultdict(
            dict
        )
        self._packs: dict[
            tuple[DeviceList, tuple[int, ...], DeviceList], list[tuple[int, Copy]]
        ] = defaultdict(list)

    def _describe_anew(
        self, array: Array, placing: Placing
    ) -> tuple[Array, list[int], Counter[int]]:
        devices, pieces = tuple(device for device, _ in placing), [piece for _, piece in placing]
        places, shapes = (
            self._device_lists.of(devices),
            tuple(array.shard_shapes[p] for p in pieces),
        )
        sizes: Counter[int] = Counter()
        for host, piece in zip(places.host_of, pieces, strict=True):
            sizes[host] += array.shard_bytes(piece)
        sharding = Sharding(devices, HOST_MEMORY, None, shapes)
        return Array(array.dtype, array.shape, sharding, places, shapes, None), pieces, sizes

    def reserve(self, array: Array, placings: Iterable[Placing]) -> list[Copy] | int:
        """Reserve host memory for copies of `array`, without making them.

        Each placing describes one copy, as pairs of a device and a shard's index. Returns the
        copies, or else the number of a host that has no room.
        """
        copies: list[Copy] = []
        for placing in placings:
            copy = Copy(next(self._handles), *self._describe(array, placing))
            if (host := self._budget.take(copy.sizes)) is not None:
                self.release(copies)
                return host
            copies.append(copy)
        return copies

    def pin(self, handle: int, array: Array, donated: bool) -> list[Copy] | int:
        """Have an array's hosts keep a copy that outlives its deletion or donation.

        This takes effect at the next `send`. Returns a list of that one copy, or else the number of
        a host that has no room.
        """
        shards, placing = _pin_of(array)
        if isinstance(copies := self.reserve(array, [placing]), list):
            self._pins[array.device_list, shards, donated][handle] = copies[0].handle
        return copies

    def copy(self, copy: Copy, parts: list[Part]) -> None:
        """Fill `copy`, whose memory is reserved already. Its shard `i` is read from `parts[i]`."""
        source = parts[0]
        if _is_packable(copy.array) and all(part.handle == source.handle for part in parts):
            shards = tuple(part.shard for part in parts)
            way = source.array.device_list, shards, copy.array.device_list
            self._packs[way].append((source.handle, copy))
        else:
            self._transfers.move(Move(None, copy.handle, copy.array, [[part] for part in parts]))

    def send(self) -> None:
        workers = self._workers
        for (places, shards, donated), handles in self._pins.items():
            by_host = defaultdict(list)
            for at in shards:
                by_host[places.host_of[at]].append(places.position_of[at])
            for host, positions in by_host.items():
                pin = Pin(
                    workers.session, list(handles), list(handles.values()), positions, donated
                )
                workers.post([workers.host_slot(host)], pin)
        for way, members in self._packs.items():
            size, first = 0, 0
            for at, (_, copy) in enumerate(members, 1):
                size += copy.array.shard_bytes(0)
                if size >= _PACK_BYTES or at == len(members):
                    self._send_pack(*way, members[first:at], size)
                    size, first = 0, at
        self._pins.clear()
        self._packs.clear()

    def _send_pack(
        self,
        origin: DeviceList,
        shards: Sequence[int],
        target: DeviceList,
        members: list[tuple[int, Copy]],
        size: int,
    ) -> None:
        def rows_on(places: DeviceList) -> Array:
            shapes = ((1, size),) * len(places.devices)
            sharding = Sharding(places.devices, HOST_MEMORY, None, shapes)
            return Array(dtypes.BY_NAME["uint8"], shapes[0], sharding, places, shapes, None)

        rows, transfers = sorted(set(shards)), self._transfers
        packed = rows_on(self._device_lists.of(tuple(origin.devices[at] for at in rows)))
        here, there = next(self._handles), next(self._handles)
        transfers.pack(Pack(None, here, packed, origin, [source for source, _ in members], rows))
        parts = [[Part(here, packed, rows.index(at))] for at in shards]
        transfers.move(Move(None, there, rows_on(target), parts))
        copies = [copy for _, copy in members]
        handles, leaves = [copy.handle for copy in copies], [copy.array for copy in copies]
        transfers.unpack(Unpack(None, there, target, handles, leaves))
        transfers.free(Free(None, packed.device_list, [here]))
        transfers.free(Free(None, target, [there]))

    def release(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            self._budget.give_back(copy.sizes)

    def release_slice(self, copies: Iterable[Copy], index: int) -> None:
        """Stop counting the memory that these copies took on the lost slice `index`.

        The slice that replaces it can then use that much for new copies.
        """
        hosts = set(self._device_lists.topology.hosts_of_slice[index])
        for copy in copies:
            if not hosts.isdisjoint(sizes := copy.sizes):
                self._budget.give_back({host: sizes[host] for host in hosts & sizes.keys()})
                copy.sizes = {host: sizes[host] for host in sizes.keys() - hosts}

    def free(self, copies: list[Copy]) -> None:
        self.release(copies)
        handles: dict[DeviceList, list[int]] = defaultdict(list)
        for copy in copies:
            handles[copy.array.device_list].append(copy.handle)
        for device_list, each in handles.items():
            self._transfers.free(Free(None, device_list, each))
