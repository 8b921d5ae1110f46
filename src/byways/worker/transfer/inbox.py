"""Incoming transfers. Their bytes may come before or after the instruction that needs them."""

import threading
import time
from dataclasses import dataclass, field

import numpy as np

from byways.base.errors import Failure
from byways.platforms import Shard
from byways.protocol.bulk import Chunk
from byways.protocol.instructions import PROXY_HOST_SLOT, Arriving, Assemble
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block
from byways.worker.transfer.staging import CHUNK_BYTES, Inflow

_REMEMBERED = 1 << 15


@dataclass(slots=True)
class _Arrival:
    block: Block = field(default_factory=lambda: Block([0]))
    memory: Shard | None = None
    inflow: Inflow | None = None
    sender: int | None = None
    """The proxy's number for the sender, or None until an instruction waits for the transfer."""
    settled: bool = False
    failed: bool = False
    began: float = field(default_factory=time.perf_counter)


def _is_upload(part: object) -> bool:
    return type(part) is Arriving and part.host_slot == PROXY_HOST_SLOT


class Inbox:
    """Matches one session's incoming transfers with the instructions that wait for them."""

    def __init__(self, where: str, patience: float = 0.0) -> None:
        """Make an empty inbox. `where` names this host in errors.

        A large transfer waits up to `patience` seconds for its instruction, which says whether its
        bytes can stream straight to a device.
        """
        self._where, self._patience = where, patience
        self._arrivals: dict[int, _Arrival] = {}
        self._lock = threading.Lock()
        self._expected = threading.Condition(self._lock)
        self._closed = False
        self._ended: tuple[set[int], set[int]] = set(), set()
        """The ids of ended transfers whose late messages must be ignored: a newer and an older set.

        Such a message has bytes that were on their way when a transfer failed, or an error from a
        sender whose bytes did arrive. When the newer set is full, it replaces the older.
        """

    def transfers(self) -> list[int]:
        """The transfers that have not fully arrived, or that no instruction has asked for."""
        return list(self._arrivals)

    def _end(self, transfer: int, failed: bool) -> None:
        if self._arrivals.pop(transfer).sender != PROXY_HOST_SLOT or failed:
            self._ended[0].add(transfer)
            if len(self._ended[0]) >= _REMEMBERED:
                self._ended = set(), self._ended[0]

    def _is_late(self, transfer: int) -> bool:
        return self._closed or transfer in self._ended[0] or transfer in self._ended[1]

    def _arrival(self, transfer: int) -> _Arrival:
        if transfer not in self._arrivals:
            self._arrivals[transfer] = _Arrival()
        return self._arrivals[transfer]

    def expect(self, transfer: int, sender: int, inflow: Inflow | None = None) -> Block:
        with self._lock:
            arrival = self._arrival(transfer)
            arrival.sender, arrival.inflow = sender, inflow
            if self._patience:
                self._expected.notify_all()
            if arrival.settled:
                self._end(transfer, arrival.failed)
        return arrival.block

    def upload_began(self, instruction: Assemble) -> float | None:
        """The time at which the first bytes of an upload arrived, or now if none have.

        Returns None if `instruction` does not assemble an upload from the client.
        """
        if not (
            instruction.shards and instruction.shards[0] and _is_upload(instruction.shards[0][0])
        ):
            return None
        transfers = [
            p.transfer for parts in instruction.shards for p in parts if type(p) is Arriving
        ]
        with self._lock:
            return min(self._arrival(transfer).began for transfer in transfers)

    def senders(self) -> list[int]:
        """The proxy's numbers for the senders whose data an instruction is still waiting for."""
        with self._lock:
            return sorted({a.sender for a in self._arrivals.values() if a.sender is not None})

    def inflow_for(self, chunk: Chunk) -> Inflow | None:
        """The `Inflow` that streams this chunk's transfer straight to devices, if it has one."""
        if not self._patience or chunk.total <= CHUNK_BYTES:
            return None

        def is_known() -> bool:
            return self._is_late(chunk.transfer) or self._arrival(chunk.transfer).sender is not None

        with self._lock:
            if not chunk.offset:
                self._expected.wait_for(is_known, self._patience)
            arrival = self._arrivals.get(chunk.transfer)
            if arrival is None or (inflow := arrival.inflow) is None:
                return None
            inflow.begun |= not chunk.offset and chunk.total == inflow.nbytes
            return inflow if inflow.begun else None

    def memory_for(self, chunk: Chunk) -> Shard | None:
        """Where to put a chunk's bytes, or None if nobody wants them."""
        with self._lock:
            if chunk.transfer not in self._arrivals and (
                chunk.offset or self._is_late(chunk.transfer)
            ):
                return None
            arrival = self._arrival(chunk.transfer)
            if chunk.offset or arrival.settled:
                return arrival.memory
        try:
            arrival.memory = shards.allocate(chunk.total)
        except MemoryError as error:
            context = f"receiving {chunk.total} bytes on {self._where}"
            self.settle(chunk.transfer, Failure.from_exception(error, context))
        return arrival.memory

    def deliver(self, transfer: int, data: bytes) -> None:
        self.settle(transfer, np.frombuffer(data, np.uint8))

    def settle(self, transfer: int, outcome: Shard | Failure, expected_only: bool = False) -> None:
        with self._lock:
            if transfer not in self._arrivals and (expected_only or self._is_late(transfer)):
                return
            arrival = self._arrival(transfer)
            if arrival.settled:
                return
            arrival.settled, arrival.memory = True, None
            arrival.failed = isinstance(outcome, Failure)
            if arrival.sender is not None:
                self._end(transfer, arrival.failed)
        if isinstance(outcome, Failure):
            arrival.block.fail(outcome)
        else:
            arrival.block.sizes = [outcome.size]
            arrival.block.fill([outcome])

    def fail_from(self, host_slots: set[int] | None, error: Failure) -> None:
        """Fail the transfers from the senders with these numbers. None fails every transfer."""
        with self._lock:
            doomed = [
                t for t, a in self._arrivals.items() if host_slots is None or a.sender in host_slots
            ]
        for transfer in doomed:
            self.settle(transfer, error, expected_only=True)

    def close(self, error: Failure) -> None:
        self.fail_from(None, error)
        with self._lock:
            self._closed = True
            self._arrivals.clear()

    def bytes_held(self) -> int:
        """The bytes of transfers that have arrived, but that no instruction has asked for."""
        with self._lock:
            return sum(a.block.sizes[0] for a in self._arrivals.values() if a.sender is None)
