"""Keeps the ops that `--resume` skips, and their uploads, on disk in case they are needed later.

These *deferred* ops are written in batches. There are at most two files, and the older one is
dropped as a whole.
"""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from byways.protocol.resume import Called
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.ops import BoundProgram, Op
from byways.proxy.core.resume.record import Record

MAX_BYTES = 8 << 30
"""The most bytes that a client's deferred ops may take, with their uploads and input arrays."""
BATCH_OPS, BATCH_BYTES = 256, 1 << 20
SMALL_PIECE_BYTES = 64 << 10
"""A chunk of a skipped upload with at most this many bytes is pickled along with its op. A larger
one is written to disk by itself."""
_MAX_UNWRITTEN_BYTES = 32 << 20


@dataclass(slots=True, eq=False)
class _File:
    number: int
    size: int = 0
    weight: int = 0
    """The bytes that count against `MAX_BYTES`: the file's, and those of its ops' input arrays."""
    is_gone: bool = False
    shared: list[object] = field(default_factory=list)
    """The programs, array descriptions and device lists that the file's ops refer to. These stay in
    memory, and the pickled ops hold only their positions in this list."""
    positions: dict[object, int] = field(default_factory=dict)


class Extent(NamedTuple):
    """A range of bytes in one of the files of deferred ops."""

    file: int
    offset: int
    size: int


KeptPiece = bytes | Extent | None
"""A piece of a deferred upload: its bytes, their place on disk, or None if they are lost."""


class DeferredOp(NamedTuple):
    """An op that was skipped, with all that it takes to issue the op later."""

    op: Op
    source: bytes
    """The hash of the op's computation, from which `result_keys` derives a hash for each result."""
    has_stored_result: bool
    called: Called | None
    pieces: list[list[KeptPiece]]
    """For an upload: one list for each buffer that the client sent, with that buffer's chunks."""


@dataclass(slots=True, eq=False)
class Batch:
    """Consecutive deferred ops, which are written to disk and read back together."""

    ops: list[DeferredOp] | Extent = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)
    """The handles of the arrays in `DeferredOps.inputs` that this batch's ops read."""


def _shared(position: int) -> object:
    """A placeholder that is pickled instead of an object which stays in memory.

    It is never called: `_Unpickler` replaces it with a lookup of `position` in `_File.shared`.
    """
    raise NotImplementedError


class _Unpickler(pickle.Unpickler):
    shared: list[object]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.shared.__getitem__ if found is _shared else found


def _identity(value: Array | DeviceList | BoundProgram) -> object:
    if isinstance(value, Array):
        return value.dtype.name, value.shape, value.sharding, value.order, value.program
    return value.devices if isinstance(value, DeviceList) else value.number


class DeferredOps:
    """The ops that `--resume` has skipped for one client, kept in order in case they must run."""

    def __init__(self, record: Record, wake: Callable[[], None]) -> None:
        self._disk, self._numbers, self._wake = record.disk, record.disk_files, wake
        self._files: dict[int, _File] = {}
        self._unwritten = self._batch_bytes = 0
        self.batches = [Batch()]
        """The batches of deferred ops, oldest first. All but the last have their ops on disk."""
        self.inputs: dict[int, int] = {}
        """Maps the handle of each real array that a skipped op reads to the handle of a safe copy,
        which keeps the value in case the op must run after the array is freed."""
        self._readers: Counter[int] = Counter()
        self.disk_error: OSError | None = None

    @property
    def is_behind(self) -> bool:
        return self._unwritten > _MAX_UNWRITTEN_BYTES

    @property
    def is_full(self) -> bool:
        return len(self._files) == 2 and 2 * self._newest().weight >= MAX_BYTES

    def _newest(self) -> _File:
        file = next(reversed(self._files.values()), None)
        if file is None or (len(self._files) == 1 and 2 * file.weight >= MAX_BYTES):
            file = _File(next(self._numbers))
            self._files[file.number] = file
        return file

    # Writing.

    def keep(self, data: bytes) -> KeptPiece:
        if len(data) > SMALL_PIECE_BYTES:
            return self._write(self._newest(), data)
        self._batch_bytes += len(data)
        return data

    def append(self, deferred: DeferredOp, inputs: dict[int, Array]) -> None:
        """Add a deferred op to the last batch, and write that batch to disk once it is full.

        `inputs` has the arrays on the workers that the op reads. Each must have a snapshot.
        """
        batch = self.batches[-1]
        assert isinstance(batch.ops, list)
        batch.ops.append(deferred)
        for handle, array in inputs.items():
            if handle not in self.inputs:
                self._newest().weight += array.shard_bytes(0) * len(array.shard_shapes)
            self.add_input(batch, handle, self.inputs.get(handle, handle))
        if deferred.called is not None:
            self._batch_bytes += sum(len(call.payload) for call in deferred.called.callbacks)
        if len(batch.ops) >= BATCH_OPS or self._batch_bytes >= BATCH_BYTES:
            file = self._newest()
            batch.ops, self._batch_bytes = self._write(file, self._pickle(file, batch.ops)), 0
            self.batches.append(Batch())

    def add_input(self, batch: Batch, handle: int, snapshot: int) -> None:
        self.inputs[handle] = snapshot
        self._readers[handle] += handle not in batch.inputs
        batch.inputs.add(handle)

    @staticmethod
    def _pickle(file: _File, ops: list[DeferredOp]) -> bytes:
        def share(value: Array | DeviceList | BoundProgram) -> tuple[Any, tuple[int]]:
            position = file.positions.setdefault(_identity(value), len(file.shared))
            if position == len(file.shared):
                file.shared.append(value)
            return _shared, (position,)

        pickler = pickle.Pickler(output := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = dict.fromkeys((Array, DeviceList, BoundProgram), share)
        pickler.dump(ops)
        return output.getvalue()

    def _write(self, file: _File, data: bytes) -> Extent:
        extent = Extent(file.number, file.size, size := len(data))
        file.weight += size

        def written(error: OSError | None) -> None:
            self._unwritten -= size
            if error is not None:
                self.disk_error, file.weight = error, MAX_BYTES
                self._remove(file)
            self._wake()

        if not file.is_gone:
            file.size += size
            self._unwritten += size
            self._disk.append(file.number, [data], written)
        return extent

    # Reading. These generators yield while they wait for the disk, and return None for lost bytes.

    def read(self, piece: KeptPiece) -> Generator[None, None, bytes | None]:
        if not isinstance(piece, Extent):
            return piece
        if (file := self._files.get(piece.file)) is None or file.is_gone:
            return None
        outcomes: list[bytes | OSError] = []

        def done(outcome: bytes | OSError) -> None:
            outcomes.append(outcome)
            self._wake()

        self._disk.read(*piece, done)
        while not outcomes:
            yield
        if isinstance(data := outcomes[0], OSError):
            self.disk_error = data
        return None if file.is_gone or isinstance(data, OSError) else data

    def read_batch(self, batch: Batch) -> Generator[None, None, list[DeferredOp] | None]:
        if isinstance(batch.ops, list):
            return batch.ops
        if (data := (yield from self.read(batch.ops))) is None:
            return None
        unpickler = _Unpickler(io.BytesIO(data))  # Only this process can open the file.
        unpickler.shared = self._files[batch.ops.file].shared
        ops: list[DeferredOp] = unpickler.load()
        return ops

    # Dropping.

    def drop(self, batches: Iterable[Batch]) -> None:
        last, dropped = self.batches[-1], set(batches)
        for batch in dropped:
            for handle in batch.inputs:
                self._readers[handle] -= 1
                if not self._readers[handle]:
                    del self._readers[handle], self.inputs[handle]
        if last in dropped:
            self.batches[-1], self._batch_bytes = Batch(), 0
        if len(dropped) > (last in dropped):
            self.batches = [batch for batch in self.batches if batch not in dropped]

    def drop_older_file(self) -> None:
        file = self._files.pop(next(iter(self._files)))
        self._remove(file)
        written = (batch for batch in self.batches if isinstance(batch.ops, Extent))
        self.drop([batch for batch in written if batch.ops[0] == file.number])

    def clear(self) -> None:
        self.drop(self.batches)
        while self._files:
            self._remove(self._files.popitem()[1])

    def _remove(self, file: _File) -> None:
        if file.size and not file.is_gone:
            self._disk.remove(file.number)
        file.is_gone = True
