"""Passes the host buffers that a client uploads on to the workers.

The client stores each buffer with an RPC of its own, often before the request that says where it
goes. An error in that RPC would disconnect the client, so a bad buffer fails only its array.
"""

import math
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Protocol

import xxhash

from byways.base.errors import Code, Failure, refusal
from byways.protocol import bulk
from byways.protocol import instructions as ins
from byways.protocol.messages import Buffer
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.spill_buffer import Segment, SpillBuffer

_CHUNK_BYTES = 1 << 20
_MAX_GATHERED = 32 << 20


class Store(Protocol):
    """The RPC, or the plugin's connection, with which the client stores one host buffer."""

    holding: bool

    def release(self) -> None: ...

    def choke(self, choked: bool) -> None:
        """Stop reading from the RPC's whole connection, or resume reading."""


@dataclass(slots=True, eq=False)
class BufferUpload:
    """One host buffer on its way through the proxy: the bytes so far, and where they are to go."""

    handle: int | None
    size: int | None = None
    """The size that the store RPC declared, or None until that RPC begins."""
    store: Store | None = None
    received: int = 0
    sent: int = 0
    segments: deque[Segment] = field(default_factory=deque)
    failure: Failure | None = None
    host_slots: list[HostSlot] | None = None
    """The hosts to send the buffer to, or None until a request has said what it is for."""
    transfer: int = 0
    expected: int | None = None
    """The size in bytes that the array's shape and type require, if that is known."""
    collector: Callable[[list[Buffer] | Failure], None] | None = None
    """Called with the whole buffer, if the buffer is for the proxy itself."""
    awaited: bool = False
    """Whether an op is held until the buffer has arrived."""
    kept: list[Segment] | None = None
    """The bytes already sent, kept in case a lost slice needs them again. None if not kept."""
    hasher: xxhash.xxh3_128 | None = None
    on_hashed: Callable[[bytes | None], None] | None = None


class Uploads:
    """The host buffers that one client is uploading, and the proxy's own bytes for its workers."""

    def __init__(
        self, workers: Workers, spill_buffer: SpillBuffer, wake: Callable[[], None]
    ) -> None:
        self._workers, self._session = workers, workers.session
        self._spill_buffer, self._client_buffer = spill_buffer, spill_buffer.client_buffer(wake)
        self._wake = wake
        self.may_wait = True
        """Whether the op that makes a small array may be delayed until its bytes have arrived."""
        self.hashes = False
        """Whether buffers are hashed as they arrive."""
        self._had_disk_error = False
        self._cut_off: tuple[int, Failure] | None = None
        self._choked: list[Store] = []
        self._uploads: dict[int, BufferUpload] = {}
        self._blocked: dict[BufferUpload, None] = {}

    def _upload(self, handle: int) -> BufferUpload:
        if handle not in self._uploads:
            self._uploads[handle] = upload = BufferUpload(handle)
            if self._cut_off is not None and handle >= self._cut_off[0]:
                upload.size, upload.failure = 0, self._cut_off[1]
        return self._uploads[handle]

    def open(self, handle: int, size: int, store: Store | None = None) -> BufferUpload:
        upload = self._upload(handle)
        if upload.size is not None:
            raise refusal(f"the host buffer {handle} is already being stored")
        upload.size, upload.store = size, store
        if self.hashes:
            upload.hasher = xxhash.xxh3_128()
        self._advance(upload)
        return upload

    def add(self, upload: BufferUpload, data: Buffer) -> None:
        assert upload.size is not None
        upload.received += len(data)
        if upload.hasher is not None:
            upload.hasher.update(data)
        if upload.received > upload.size:
            self.fail(upload, f"a host buffer of {upload.size} bytes brought more than that")
        elif (
            upload.failure is None
            and (upload.host_slots != [] or upload.kept is not None)
            and len(data)
        ):
            upload.segments.append(self._spill_buffer.put(self._client_buffer, data))
        self._advance(upload)
        # Each store RPC has its own flow-control window, so pausing only this one is not enough.
        if upload.store is not None and self._spill_buffer.crowded(self._client_buffer):
            self._choked.append(upload.store)
            upload.store.choke(True)

    def end(self, upload: BufferUpload) -> None:
        if upload.received != upload.size:
            self.fail(upload, f"a host buffer of {upload.size} bytes brought {upload.received}")

    def fail(self, upload: BufferUpload, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        upload.failure = upload.failure or Failure.of(code, message)
        self._discard(upload)
        self._advance(upload)

    def cut_off(self, first_handle: int, message: str) -> None:
        """Fail the incomplete buffers from `first_handle` on, since their bytes will never come."""
        self._cut_off = first_handle, Failure.of(Code.UNAVAILABLE, message)
        for handle, upload in list(self._uploads.items()):
            if handle >= first_handle and upload.received != upload.size:
                upload.size = upload.size or 0
                self.fail(upload, message, Code.UNAVAILABLE)

    def name(self, handle: int, host_slots: list[HostSlot], expected: int | None = None) -> int:
        """Send a buffer to these host slots, or drop it if there are none.

        Returns the transfer number under which the workers get it.
        """
        upload, transfer = self._upload(handle), next(self._workers.numbers)
        if upload.host_slots is not None:
            failure = Failure.of(Code.INVALID_ARGUMENT, f"host buffer {handle} is used twice")
            self._workers.post(host_slots, ins.FailTransfer(self._session, transfer, failure))
        else:
            upload.host_slots, upload.transfer, upload.expected = host_slots, transfer, expected
            self._advance(upload)
        return transfer

    def is_being_sent(self, handle: int) -> bool:
        upload = self._uploads.get(handle)
        return bool(upload and any(not host_slot.lost for host_slot in upload.host_slots or ()))

    def keep(self, handle: int) -> None:
        """Keep a buffer's bytes after sending them, in case a lost slice needs them again.

        If they were kept and sent before, prepare to send them again.
        """
        upload = self._upload(handle)
        if upload.kept is not None and upload.host_slots is not None:
            self._finish(upload)
            upload.segments.extendleft(reversed(upload.kept))
            upload.host_slots, upload.sent = None, 0
            self._client_buffer.damaged |= any(segment.error for segment in upload.kept)
        upload.kept = []

    def keep_only(self, handles: Container[int]) -> None:
        for handle, upload in list(self._uploads.items()):
            if upload.kept is not None and handle not in handles:
                self._drop_kept(upload)

    def bytes_kept(self) -> int:
        return sum(each.received for each in self._uploads.values() if each.kept is not None)

    def problem_with_kept(self) -> str | None:
        """Returns a message if a disk error lost bytes that `keep` was to keep, else None."""
        suspects = self._uploads.values() if self._had_disk_error else ()
        kept = (segment for each in suspects for segment in each.kept or ())
        error = next((segment.error for segment in kept if segment.error), None)
        text = f"the proxy cannot keep an upload on disk ({error}): make room in its TMPDIR"
        return None if error is None else text

    def _drop_kept(self, upload: BufferUpload) -> None:
        kept, upload.kept = upload.kept or [], None
        for segment in kept:
            self._spill_buffer.discard(self._client_buffer, segment)
        if upload.host_slots == [] and upload.size is not None:
            self._finish(upload)

    def is_coming(self, handle: int, size: int) -> bool:
        """Whether a small buffer is still on its way, so that its op should be held for it.

        If so, the buffer's arrival wakes the proxy.
        """
        upload = self._upload(handle)
        upload.awaited = (
            self.may_wait and upload.received < size and self._is_unclaimed(upload, size)
        )
        return upload.awaited

    def take_whole(self, sizes: dict[int, int]) -> list[bytes] | None:
        """Remove and return the bytes of small buffers, given as a map from handle to size.

        Returns None, and takes nothing, unless all have fully arrived and are in memory.
        """
        uploads = [(self._upload(handle), size) for handle, size in sizes.items()]
        for upload, size in uploads:
            whole = upload.received == size and self._is_unclaimed(upload, size)
            if not whole or any(segment.data is None for segment in upload.segments):
                return None
        taken = [self._take_all(upload) for upload, _ in uploads]
        for upload, _ in uploads:
            self._finish(upload)
        return taken

    @staticmethod
    def _is_unclaimed(upload: BufferUpload, size: int) -> bool:
        unclaimed = upload.host_slots is None and upload.collector is None
        return unclaimed and upload.failure is None and upload.size in (None, size)

    def when_hashed(self, handle: int, then: Callable[[bytes | None], None]) -> None:
        """Call `then` with the hash of a buffer that no op has taken yet, or None if it fails."""
        (upload := self._upload(handle)).on_hashed = then
        self._report_hash(upload)

    @staticmethod
    def _report_hash(upload: BufferUpload) -> None:
        if (then := upload.on_hashed) and (upload.failure or upload.received == upload.size):
            upload.on_hashed = None
            then(None if upload.failure or upload.hasher is None else upload.hasher.digest())

    def take_chunk(self, handle: int) -> tuple[bytes, bool] | Failure | None:
        """Take the next chunk of a buffer that has fully arrived.

        Returns the bytes and whether they are the last, or the buffer's failure, or None while they
        are read from disk.
        """
        upload, parts, size = self._upload(handle), [], 0
        if upload.failure is None and not self._load(upload, _CHUNK_BYTES):
            return None
        while upload.segments and size < _CHUNK_BYTES:
            parts.append(self._take(upload))
            size += len(parts[-1])
        if is_last := not upload.segments:
            self._finish(upload)
        return upload.failure or (b"".join(parts), is_last)

    @property
    def crowded(self) -> bool:
        return self._spill_buffer.crowded(self._client_buffer)

    def collect(self, handle: int, collector: Callable[[list[Buffer] | Failure], None]) -> None:
        upload = self._upload(handle)
        if upload.host_slots is not None or upload.collector is not None:
            raise refusal(f"host buffer {handle} is used twice")
        upload.collector = collector
        self._advance(upload)

    def delete(self, handle: int) -> None:
        upload = self._uploads.get(handle)
        if upload and upload.host_slots is None and not upload.collector and upload.kept is None:
            self.name(handle, [])

    def send(self, data: bytes, host_slots: list[HostSlot]) -> int:
        """Send the proxy's own bytes, such as a binary. Returns their transfer number."""
        upload = BufferUpload(None, len(data), received=len(data), host_slots=host_slots)
        upload.transfer = next(self._workers.numbers)
        view = memoryview(data)
        parts = (view[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES))
        upload.segments.extend(Segment(len(part), part) for part in parts)
        self._advance(upload)
        return upload.transfer

    def pump(self) -> None:
        """Go on with uploads that waited for a link, or for the disk."""
        client_buffer = self._client_buffer
        if client_buffer.damaged:
            self._fail_damaged()
        while self._blocked:
            wanted = client_buffer.wanted
            for upload in list(self._blocked):
                self._advance(upload)
            if client_buffer.wanted >= wanted:  # Otherwise there is room to read more back.
                break
        if self._choked and not self._spill_buffer.crowded(client_buffer):
            self._unchoke()

    def close(self) -> None:
        for upload in (*self._uploads.values(), *self._blocked):
            self._drop_kept(upload)
            self._finish(upload)
        self._unchoke()
        self._spill_buffer.close(self._client_buffer)

    def _unchoke(self) -> None:
        while self._choked:
            self._choked.pop().choke(False)

    def _fail_damaged(self) -> None:
        self._client_buffer.damaged, self._had_disk_error = False, True
        for upload in list(self._uploads.values()):
            if error := next((segment.error for segment in upload.segments if segment.error), None):
                text = f"the proxy cannot hold an upload on disk ({error}): make room in its TMPDIR"
                self.fail(upload, text, Code.RESOURCE_EXHAUSTED)

    def _load(self, upload: BufferUpload, size: float = math.inf) -> bool:
        """Whether the upload's next `size` bytes are in memory. If not, read them from disk."""
        segments = []
        for segment in upload.segments:
            segments.append(segment)
            if (size := size - segment.size) <= 0:
                break
        if self._spill_buffer.load(self._client_buffer, segments):
            return True
        self._blocked[upload] = None
        return False

    def _take(self, upload: BufferUpload) -> Buffer:
        segment = upload.segments.popleft()
        data = segment.data
        assert data is not None
        if upload.handle is not None:
            self._spill_buffer.discard(self._client_buffer, segment)
        if upload.kept is not None:  # A small view may keep a much larger buffer alive.
            own = bytes(data) if len(data) <= ins.INLINE_BYTES else data
            upload.kept.append(self._spill_buffer.put(self._client_buffer, own))
        return data

    def _take_all(self, upload: BufferUpload) -> bytes:
        return b"".join([self._take(upload) for _ in range(len(upload.segments))])

    def _discard(self, upload: BufferUpload) -> None:
        for segment in upload.segments if upload.handle is not None else ():
            self._spill_buffer.discard(self._client_buffer, segment)
        upload.segments.clear()

    def _advance(self, upload: BufferUpload) -> None:
        host_slots, size = upload.host_slots, upload.size
        if upload.on_hashed is not None:
            self._report_hash(upload)
        if upload.collector is not None and (upload.failure or upload.received == size):
            if upload.failure is None and not self._load(upload):
                return
            collector, upload.collector = upload.collector, None
            outcome = upload.failure or [self._take(upload) for _ in range(len(upload.segments))]
            self._finish(upload)
            return collector(outcome)
        if host_slots is None or size is None:
            return self._wake() if upload.awaited and upload.received == size else None
        if upload.failure is None and upload.expected not in (None, size):
            text = f"a host buffer has {size} bytes, but its shape and type need {upload.expected}"
            upload.failure = Failure.of(Code.INVALID_ARGUMENT, text)
        if any(host_slot.lost for host_slot in host_slots):
            host_slots = upload.host_slots = [
                host_slot for host_slot in host_slots if not host_slot.lost
            ]
        if upload.failure is not None:
            self._workers.post(
                host_slots, ins.FailTransfer(self._session, upload.transfer, upload.failure)
            )
        elif host_slots and size <= ins.INLINE_BYTES:
            if upload.received < size or not self._load(upload):
                return
            data = self._take_all(upload)
            self._workers.post(host_slots, ins.Deliver(self._session, upload.transfer, data))
        elif host_slots:
            self._stream(upload, host_slots, size)
            if upload.sent < size:
                return
        self._finish(upload)

    def _stream(self, upload: BufferUpload, host_slots: list[HostSlot], size: int) -> None:
        wires = self._workers.carriers(host_slots)
        # Each chunk wakes the worker, so wait for a full chunk, unless much memory is in use.
        least = _CHUNK_BYTES if self._spill_buffer.in_memory < _MAX_GATHERED else 1
        while upload.segments and upload.received >= min(upload.sent + least, size):
            if wires is None or any(wire.congested for wire in wires):
                self._blocked[upload] = None
                # A busy link drains by itself, and pausing this RPC is cheaper than spilling.
                if upload.store is not None and wires is not None:
                    upload.store.holding = True
                return
            if not self._load(upload, _CHUNK_BYTES):
                return
            chunk, parts = bulk.Chunk(self._session, upload.transfer, upload.sent, size), []
            while upload.segments and upload.sent < chunk.offset + _CHUNK_BYTES:
                parts.append(self._take(upload))
                upload.sent += len(parts[-1])
            for wire in wires:
                wire.carry(chunk, parts)
        self._unblock(upload)

    def _unblock(self, upload: BufferUpload) -> None:
        self._blocked.pop(upload, None)
        if upload.store is not None and upload.store.holding:
            upload.store.release()

    def _finish(self, upload: BufferUpload) -> None:
        upload.host_slots = []
        self._unblock(upload)
        if upload.kept is not None:
            self._wake()  # A replay may wait to send the buffer again.
            # Segments still marked as `wanted` would keep other uploads from being read from disk.
            return self._spill_buffer.unload(self._client_buffer, upload.segments)
        if upload.handle is not None and self._uploads.get(upload.handle) is upload:
            del self._uploads[upload.handle]
        self._discard(upload)
