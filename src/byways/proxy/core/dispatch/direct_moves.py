"""Copies large arrays between GPU hosts from device to device, through NCCL.

Such a copy runs as programs of collective permutes on the devices that send or receive. So it is in
order with all other collectives, and a lost slice ends it as it ends them. It is still one `Move`
op, and each time that it is issued it may go this way or through host memory.
"""

import logging
import math
from collections import OrderedDict

from byways.base.errors import Code, Failure
from byways.base.shapes import Shape
from byways.ifrt.dtypes import BY_NAME, DType
from byways.ifrt.sharding import Sharding
from byways.protocol import instructions as ins
from byways.protocol import reports
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.queries import Listener
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.permutes import Pairs, Permute, PieceKey, permute_program, plan_permutes
from byways.proxy.core.dispatch.gangs import Gang, Gangs
from byways.proxy.core.dispatch.runs import Runs
from byways.proxy.core.dispatch.throttle import Throttle
from byways.proxy.core.dispatch.transfers import Pieces, Transfers
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.ops import BoundProgram, Free, Move, Unload

logger = logging.getLogger(__name__)

MIN_BYTES = 4 << 20
"""A copy in which no device receives this many bytes goes through host memory instead.

A direct copy would not pay, since each new shape costs a compilation.
"""
MAX_BYTES = 1 << 30
"""The most bytes that a device may receive in one direct copy.

A collective permute needs twice that much memory on every device.
"""
MAX_UNFINISHED_BYTES = 256 << 20
"""A device-to-device copy waits while earlier ones have this many bytes left, to bound memory."""
_MAX_PERMUTES = 16
_MAX_PROGRAMS = 256


class DirectMoves:
    """Issues one client's `Move` ops on GPUs, as collective permutes or through host memory."""

    def __init__(
        self, workers: Workers, throttle: Throttle, gangs: Gangs, runs: Runs, transfers: Transfers
    ) -> None:
        self._workers, self._throttle, self._gangs = workers, throttle, gangs
        self._runs, self._transfers = runs, transfers
        self._programs: OrderedDict[object, BoundProgram] = OrderedDict()
        self._unfinished = 0
        self._unjoinable: set[frozenset[HostSlot]] = set()

    def issue(self, op: Move) -> bool:
        """Start a copy, from device to device if that pays, or else through host memory.

        Returns False if the copy cannot start yet, and must be tried again later.
        """
        permutes = self._plan(op)
        if not permutes or (gang := self._gang_for(permutes)) is None:
            self._transfers.move(op)
            return True
        devices = gang.device_list.devices
        tried = [self._try(gang, permute.pairs(devices)) for permute in permutes]
        if not all(tried) or self._unfinished >= MAX_UNFINISHED_BYTES:
            return False
        received: dict[PieceKey, tuple[int, int]] = {}
        results = []
        for permute in permutes:
            self._unfinished += (size := math.prod(permute.shape) * op.array.dtype.itemsize)
            pairs = permute.pairs(devices)
            results.append(self._run(gang, op.array.dtype, permute, pairs, size, self._finished))
            for device, position in zip(devices, gang.device_list.position_of, strict=True):
                if device in permute.received:
                    received[permute.received[device][1]] = results[-1], position
        self._transfers.move(op, received)
        self._transfers.free(Free(None, gang.device_list, results))
        return True

    def _plan(self, op: Move) -> list[Permute] | None:
        target, is_resident = op.array, self._transfers.is_resident
        # A direct copy may be held, and so hold up the ops behind it. That is not safe while the
        # throttle is lenient: a host callback, or another slice, may be waiting for those ops.
        if target.shard_bytes(0) < MIN_BYTES or target.dtype.bits < 8 or self._throttle.lenient:
            return None
        sources = {part.array for parts in op.shards for part in parts}
        if not all(map(is_resident, (target, *sources))):
            return None
        permutes = plan_permutes(op, _MAX_PERMUTES) or []
        size = sum(math.prod(permute.shape) for permute in permutes) * target.dtype.itemsize
        return permutes if MIN_BYTES <= size <= MAX_BYTES else None

    def _gang_for(self, permutes: list[Permute]) -> Gang | None:
        devices = sorted({each for p in permutes for each in (*p.sent, *p.received)})
        device_list = DeviceList(tuple(devices), self._workers.fleet.topology)
        host_slots = frozenset(map(self._workers.host_slot, device_list.hosts))
        if host_slots in self._unjoinable or any(each.lost for each in host_slots):
            return None
        return self._gangs.gang_for(device_list)

    def _try(self, gang: Gang, pairs: Pairs) -> bool:
        """Whether NCCL is known to connect `pairs`, the (sender, receiver) ranks in `gang`.

        The first call launches a trial permute of one number, and returns False.
        """
        if pairs not in gang.joined:
            gang.joined[pairs] = False
            result = self._run(
                gang, BY_NAME["int32"], Permute((1,)), pairs, (gang, pairs), self._tried
            )
            self._transfers.free(Free(None, gang.device_list, [result]))
        return gang.joined[pairs]

    def _tried(self, subject: tuple[Gang, Pairs], outcome: reports.Done | Failure) -> None:
        gang, pairs = subject
        host_slots = frozenset(gang.host_slots)
        if not isinstance(outcome, Failure):
            gang.joined[pairs] = True
        elif outcome.code in (Code.DATA_LOSS, Code.CANCELLED):
            del gang.joined[pairs]
        elif host_slots not in self._unjoinable:
            self._unjoinable.add(host_slots)
            logger.warning(
                "copies among hosts %s go through host memory, since NCCL could not join them: %s",
                list(gang.device_list.hosts),
                outcome.message,
            )

    def _finished(self, size: int, _: object) -> None:
        self._unfinished -= size

    def _run(
        self,
        gang: Gang,
        dtype: DType,
        permute: Permute,
        pairs: Pairs,
        subject: object,
        then: Listener,
    ) -> int:
        """Launch a collective permute, and return its result's handle.

        A device with nothing to send contributes zeros.
        """
        places, shape = gang.device_list, permute.shape
        argument, result = (-next(self._workers.numbers) for _ in range(2))  # Not the client's.
        shapes = (shape,) * len(places.devices)
        array = Array(dtype, shape, Sharding(places.devices), places, shapes, None)
        for host, indices in places.hosts.items():
            parts = [permute.sent.get(places.devices[at]) for at in indices]
            pieces: Pieces = [
                [ins.Held(p.handle, p.array.device_list.position_of[p.shard], p.box)] if p else []
                for p in parts
            ]
            self._transfers.assemble(argument, array, host, pieces)
        program = self._program(dtype, shape, places, pairs)
        self._runs.run_unlogged(program, argument, result, subject, then)
        self._transfers.free(Free(None, places, [argument]))
        return result

    def _program(
        self, dtype: DType, shape: Shape, places: DeviceList, pairs: Pairs
    ) -> BoundProgram:
        key = dtype.name, shape, places.devices, pairs
        if (program := self._programs.pop(key, None)) is None:
            written = permute_program(dtype, shape, len(places.devices), pairs)
            program = BoundProgram(next(self._workers.numbers), *written, places, [])
        self._programs[key] = program
        if len(self._programs) > _MAX_PROGRAMS:
            self._runs.unload(Unload(None, self._programs.popitem(last=False)[1]))
        return program
