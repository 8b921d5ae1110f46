"""Issues the ops that make arrays from uploads or from other arrays, and that free them."""

from collections.abc import Mapping

from byways.base.shapes import Box
from byways.ifrt.sharding import DEFAULT_MEMORY, box_shape
from byways.protocol import instructions as ins
from byways.protocol import packs, sessions
from byways.protocol.snapshots import ReadSnapshot
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.permutes import PieceKey
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch import throttle
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.ops import (
    Adopt,
    Bitcast,
    Constant,
    Free,
    Make,
    Move,
    Pack,
    Unpack,
    Upload,
)

Pieces = list[list[ins.Held | ins.Arriving]]
"""For each of a host's shards, the pieces that it is made of."""


class Transfers:
    """Sends workers the instructions that upload, copy, join and free one client's arrays."""

    def __init__(self, workers: Workers, load: throttle.Throttle, uploads: Uploads) -> None:
        self._workers, self._throttle, self._uploads = workers, load, uploads
        self._unmarked = 0
        self._topology = workers.fleet.topology

    def upload(self, op: Upload) -> bool:
        """Have workers make an array from the client's bytes. Returns False if it has to wait.

        A small array waits until its bytes have come, so that one message carries everything.
        """
        buffers, uploads = op.buffers, self._uploads
        shape = buffers[0].shape
        sizes = {
            each.handle: each.size
            for each in buffers
            if each.size
            and each.size <= ins.INLINE_BYTES
            and not each.strides
            and each.shape == shape
        }
        if len(sizes) < len(buffers):
            self._stream(op)
        elif any(uploads.is_coming(*each) for each in sizes.items()):
            return False
        elif (data := uploads.take_whole(sizes)) is None:
            self._stream(op)
        else:
            self._fill(op, data, {at: n for n, each in enumerate(buffers) for at in each.shards})
        self._weigh(op, 1 + (op.array.shard_bytes(0) >> 20))
        return True

    def _stream(self, op: Upload) -> None:
        device_list, host_slot = op.array.device_list, self._workers.host_slot
        pieces: dict[int, ins.Arriving] = {}
        for buffer in op.buffers:
            host_slots = [
                host_slot(host) for host in {device_list.host_of[at] for at in buffer.shards}
            ]
            transfer = self._uploads.name(buffer.handle, host_slots, buffer.size)
            piece = ins.Arriving(transfer, ins.PROXY_HOST_SLOT, buffer.shape, buffer.strides)
            pieces.update(dict.fromkeys(buffer.shards, piece))
        for host, indices in device_list.hosts.items():
            self.assemble(op.handle, op.array, host, [[pieces[at]] for at in indices])

    def read_snapshot(self, op: Make, folder: str, keys: list[str]) -> None:
        """Make the op's array from files in `folder`. `keys` names the file of each shard."""
        workers, shapes = self._workers, op.array.shard_shapes
        for host, indices in op.array.device_list.hosts.items():
            transfers = {at: next(workers.numbers) for at in indices}
            pieces: Pieces = [
                [ins.Arriving(transfer, ins.PROXY_HOST_SLOT, shapes[at])]
                for at, transfer in transfers.items()
            ]
            self.assemble(op.handle, op.array, host, pieces)
            for at, transfer in transfers.items():
                read = ReadSnapshot(workers.session, transfer, folder, keys[at])
                workers.post([workers.host_slot(host)], read)

    def constant(self, op: Constant) -> None:
        self._fill(op, [op.data], {})

    def _fill(self, op: Make, data: list[bytes], which: dict[int, int]) -> None:
        """Make an array from bytes that travel inside the instruction.

        If `data` has several items, `which` maps each shard's index to the index of its item.
        """
        workers, array = self._workers, op.array
        by_contents: dict[tuple[int, ...], list[HostSlot]] = {}
        for host, indices in array.device_list.hosts.items():
            contents = (
                tuple([which[at] for at in indices]) if len(data) > 1 else (0,) * len(indices)
            )
            by_contents.setdefault(contents, []).append(workers.host_slot(host))
        described = op.handle, array.dtype.itemsize, array.shard_shapes[0]
        for contents, host_slots in by_contents.items():
            shards = [
                first if (first := contents.index(n)) < at else data[n]
                for at, n in enumerate(contents)
            ]
            workers.post_later(host_slots, packs.Fill(workers.session, *described, shards))
        self.send_to_devices(op.handle, array)

    def pack(self, op: Pack) -> None:
        workers, size = self._workers, op.array.shard_bytes(0)
        for host, rows in op.array.device_list.hosts.items():
            positions = [op.device_list.position_of[op.shards[row]] for row in rows]
            pack = packs.Pack(workers.session, op.handle, op.sources, positions, size)
            workers.post_later([workers.host_slot(host)], pack)

    def unpack(self, op: Unpack) -> None:
        workers = self._workers
        itemsizes = [leaf.dtype.itemsize for leaf in op.leaves]
        shapes = [leaf.shard_shapes[0] for leaf in op.leaves]
        unpack = packs.Unpack(workers.session, op.pack, op.results, itemsizes, shapes)
        workers.post(workers.host_slots_of(op.device_list), unpack)
        for handle, leaf in zip(op.results, op.leaves, strict=True):
            if handle:
                self.send_to_devices(handle, leaf)

    def send_to_devices(self, handle: int, array: Array) -> None:
        """Move an array that workers made in host memory onto accelerators, if it belongs there."""
        for host, indices in array.device_list.hosts.items() if self.is_resident(array) else ():
            pieces: Pieces = [[ins.Held(handle, position)] for position in range(len(indices))]
            self.assemble(handle, array, host, pieces)

    def move(self, op: Move, received: Mapping[PieceKey, tuple[int, int]] = {}) -> None:
        """Make the op's array from parts of other arrays, and have other hosts send their parts.

        If collective permutes have already brought those parts, nothing is sent. `received` then
        maps each to the handle of the array that holds it, and its index among that array's local
        shards.
        """
        workers, target, sent = self._workers, op.array, 0
        for host, indices in target.device_list.hosts.items():
            transfers: dict[tuple[int, int, Box | None], int] = {}
            pieces: Pieces = []
            for index in indices:
                pieces.append([])
                for source, array, at, box, into in op.shards[index]:
                    position, origin = (
                        array.device_list.position_of[at],
                        array.device_list.host_of[at],
                    )
                    if origin == host:
                        pieces[-1].append(ins.Held(source, position, box, into))
                        continue
                    if received:
                        pieces[-1].append(ins.Held(*received[host, source, at, box], None, into))
                        continue
                    sender = workers.host_slot(origin)
                    if (transfer := transfers.get((source, at, box))) is None:
                        transfer = transfers[source, at, box] = next(workers.numbers)
                        host_slot = workers.peer(sender, host).number
                        send = ins.Send(workers.session, source, position, box, host_slot, transfer)
                        workers.post([sender], send)
                        sent = max(sent, 1 + (target.shard_bytes(index) >> 20))
                    shape = box_shape(box) if box else array.shard_shapes[at]
                    pieces[-1].append(ins.Arriving(transfer, sender.number, shape, None, into))
            self.assemble(op.handle, target, host, pieces)
        if sent:
            self._weigh(op, sent)

    def bitcast(self, op: Bitcast) -> None:
        target = op.array
        instruction = ins.Bitcast(
            self._workers.session,
            op.handle,
            op.source_handle,
            op.source.order,
            target.dtype.itemsize,
            target.shard_shapes[0],
            target.order,
            target.dtype.name,
        )
        self._workers.post(self._workers.host_slots_of(target.device_list), instruction)

    def adopt(self, op: Adopt) -> None:
        workers, by_host = self._workers, dict[int, sessions.Adopt]()
        for handle, array, source in zip(op.handles, op.arrays, op.sources, strict=True):
            for host, indices in array.device_list.hosts.items():
                if (adopt := by_host.get(host)) is None:
                    adopt = by_host[host] = sessions.Adopt(workers.session, [], op.owner, [], [])
                adopt.handles.append(handle)
                adopt.sources.append(source)
                adopt.shards.append(len(indices))
        for host, adopt in by_host.items():
            workers.post([workers.host_slot(host)], adopt)

    def free(self, op: Free) -> None:
        workers = self._workers
        workers.post_later(
            workers.host_slots_of(op.device_list), ins.Free(workers.session, op.handles)
        )

    def is_resident(self, array: Array) -> bool:
        """Whether the array takes up an accelerator's own memory."""
        return (
            array.device_list.devices[0] < self._topology.first_cpu
            and array.sharding.memory_kind == DEFAULT_MEMORY
            and max(array.device_list.devices) < self._topology.first_cpu
            and all(map(array.shard_bytes, range(len(array.shard_shapes))))
        )

    def assemble(self, handle: int, array: Array, host: int, pieces: Pieces) -> None:
        workers, indices, post = (
            self._workers,
            array.device_list.hosts[host],
            self._workers.post_later,
        )
        shapes = [array.shard_shapes[index] for index in indices]
        assemble = ins.Assemble(workers.session, handle, array.dtype.itemsize, shapes, pieces)
        if self.is_resident(array):
            devices = [
                self._topology.devices[array.device_list.devices[at]].local for at in indices
            ]
            assemble.residence = ins.Residence(array.dtype.name, devices)
            if any(type(part) is ins.Arriving for parts in pieces for part in parts):
                post = workers.post  # The bytes wait until the worker knows where they go.
        post([workers.host_slot(host)], assemble)

    def _weigh(self, op: Make, weight: int) -> None:
        """Count a new array as `weight` units of queued work, too much of which pauses a client."""
        self._throttle.new_array_weight += weight - 1
        self._unmarked += weight
        if self._unmarked >= throttle.MARK:
            workers, host_slots = self._workers, self._workers.host_slots_of(op.array.device_list)
            query, self._unmarked = self._throttle.mark(host_slots, self._unmarked), 0
            workers.post(host_slots, ins.Await(workers.session, query, [op.handle]))
