"""Passes fetched host buffers from workers on to a client.

A small buffer comes with the worker's answer. A large one is *staged*: it stays on its worker until
the client looks it up, and is then read no faster than the client takes it. The client may be told
to look a buffer up before the worker has answered, so that the two round trips overlap.

The stock client gives each buffer a thread, from being told of the buffer until it has deleted it.
So the client is told of only a few buffers at a time.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from byways.base.errors import Code, Failure, refusal
from byways.ifrt.replies import ReplyTo
from byways.protocol import bulk
from byways.protocol import instructions as ins
from byways.protocol.messages import Buffer
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Fetch
from byways.proxy.core.ops.reply_queue import ReplyQueue

_CHUNK_BYTES = 1 << 20
_BUDGET = 8 << 20
_MAX_PROMISED = 2
MAX_TOLD = 16


class Lookup(Protocol):
    """The RPC, or the plugin's connection, with which the client reads one host buffer."""

    on_drain: Callable[[], None]
    on_cancel: Callable[[], None]

    @property
    def backlog(self) -> int: ...

    def send_chunk(self, data: Buffer) -> None: ...

    def finish(self, failure: Failure | None = None) -> None: ...


@dataclass(slots=True, eq=False)
class Staged:
    """A large fetched buffer that stays on its worker, to be read in chunks as the client takes it.

    Its `Fetch` op is unfinished until the last byte has come.
    """

    op: Fetch
    host_slot: HostSlot
    handle: int
    size: int
    loss: Failure | None = None
    stream: Lookup | None = None
    asked: int = 0
    got: int = 0


class Downloads:
    """The host buffers that one client is fetching, from the worker's answer until deletion."""

    def __init__(self, workers: Workers, log: Log, reply_queue: ReplyQueue) -> None:
        self._log = log
        self._workers, self._session, self._reply_queue = workers, workers.session, reply_queue
        self._told: set[int] = set()
        self.max_told = MAX_TOLD
        self.on_told: Callable[[int], None] | None = None
        """Called with a fetched buffer's handle, when the client is told that it can read it."""
        self.on_bytes: Callable[[Fetch, Buffer, int], None] | None = None
        """Called with each piece of a fetched shard, in order, and with the shard's size."""
        self.untold: deque[tuple[int, ReplyTo]] = deque()
        self._buffers: dict[int, bytes | Staged | Failure] = {}
        self._promised: dict[int, Lookup | None] = {}
        self._queued: deque[Staged] = deque()
        self._active: dict[int, Staged] = {}

    @property
    def busy(self) -> bool:
        return bool(self._buffers)

    def bytes_held(self) -> int:
        return sum(len(buffer) for buffer in self._buffers.values() if isinstance(buffer, bytes))

    def push(self, handle: int, stream: Lookup) -> None:
        """Send a buffer on `stream` as soon as it is fetched, with no lookup by the client."""
        self._promised[handle] = stream

    def expect(self, handle: int, reply_to: ReplyTo | None) -> None:
        """Reply to a fetch before the worker has answered, so the client asks for the bytes early.

        That saves a round trip. This does nothing if the client already has too many buffers to
        read.
        """
        room = len(self._promised) < _MAX_PROMISED and len(self._told) < self.max_told
        if reply_to and room and self.on_told is None and handle not in self._promised:
            self._promised[handle] = None
            self._told.add(handle)
            self._reply_queue.reply(reply_to)

    def offer(
        self, handle: int, reply_to: ReplyTo | None, buffer: bytes | Staged | Failure
    ) -> None:
        if reply_to is None or handle in self._promised:
            self._keep_promise(handle, buffer)
        elif isinstance(buffer, Failure):
            self._reply_queue.reply(reply_to, buffer)
        else:
            self._drop(handle)
            self._buffers[handle] = buffer
            self.untold.append((handle, reply_to))
            self._tell()

    def delete(self, handle: int) -> None:
        self._drop(handle)
        self._told.discard(handle)
        self._tell()

    def _keep_promise(self, handle: int, buffer: bytes | Staged | Failure) -> None:
        self._drop(handle)
        self._buffers[handle] = buffer
        if (stream := self._promised.pop(handle, None)) is not None:
            self.look_up(handle, stream)

    def _tell(self) -> None:
        while self.untold and len(self._told) < self.max_told:
            handle, reply_to = self.untold.popleft()
            self._told.add(handle)
            self._reply_queue.reply(reply_to)
            if self.on_told is not None and handle in self._buffers:
                self.on_told(handle)

    def _drop(self, handle: int) -> None:
        buffer = self._buffers.pop(handle, None)
        if isinstance(buffer, Staged):
            self._end(buffer, Failure.of(Code.CANCELLED, "the host buffer was deleted"))
            self._workers.post([buffer.host_slot], ins.Free(self._session, [buffer.handle]))

    def look_up(self, handle: int, stream: Lookup) -> None:
        if handle in self._promised and self._promised[handle] is None:
            self._promised[handle] = stream
            return None
        buffer = self._buffers.get(handle)
        if isinstance(buffer, Failure):
            return stream.finish(buffer)
        if isinstance(buffer, bytes):
            for start in range(0, len(buffer) or 1, _CHUNK_BYTES):
                stream.send_chunk(buffer[start : start + _CHUNK_BYTES])
            return stream.finish()
        if buffer is None or buffer.stream is not None or buffer.asked:
            raise refusal(f"this client has no unread host buffer with handle {handle}")
        if buffer.loss is not None:
            return stream.finish(buffer.loss)
        buffer.stream = stream
        stream.on_drain = self._pump
        stream.on_cancel = lambda: self.delete(handle)
        self._queued.append(buffer)
        self._pump()

    def receive(self, chunk: bulk.Chunk, data: Buffer) -> None:
        staged = self._active.get(chunk.transfer)
        if staged is not None and staged.stream is not None:
            staged.got += len(data)
            if self.on_bytes is not None:
                self.on_bytes(staged.op, data, staged.size)
            if staged.got == staged.size:
                self._log.finish(staged.op)
            staged.stream.send_chunk(data)

    def lose(self, error: Failure, everything: bool = False) -> None:
        for handle in list(self._promised) if everything else ():
            self._keep_promise(handle, error)
        staged = [b for b in self._buffers.values() if isinstance(b, Staged)]
        for buffer in staged:
            buffer.loss = buffer.loss or (error if everything or buffer.host_slot.lost else None)
        for buffer in staged:
            if buffer.loss is not None:
                self._end(buffer, buffer.loss)

    def has_staged(self, op: Fetch) -> bool:
        """Whether an earlier attempt at this fetch already left its buffer waiting on a worker."""
        staged = self._buffers.get(op.buffer)
        return type(staged) is Staged and staged.op.number == op.number

    def is_reading(self, host_slot: HostSlot) -> bool:
        return any(
            each.host_slot is host_slot and each.got < each.asked for each in self._active.values()
        )

    def forget_lost_reads(self) -> None:
        """Forget the chunks that lost workers were asked for, and never sent.

        Each buffer goes on from its last received byte, once another worker has it.
        """
        for staged in self._buffers.values():
            if isinstance(staged, Staged) and staged.host_slot.lost:
                staged.asked = staged.got

    def is_stranded(self, handle: int) -> bool:
        """Whether a buffer's worker was lost, and the buffer waits to be fetched on another."""
        staged = self._buffers.get(handle)
        return isinstance(staged, Staged) and staged.host_slot.lost and staged.loss is None

    def restage(self, handle: int, outcome: HostSlot | Failure) -> bool:
        """Go on reading a buffer whose worker was lost from the host `outcome`, or else fail it.

        Returns whether the reading goes on.
        """
        if not self.is_stranded(handle):
            return False
        staged = self._buffers[handle]
        assert isinstance(staged, Staged)
        if isinstance(outcome, Failure):
            staged.loss = outcome
            self._end(staged, outcome)
            return False
        staged.host_slot = outcome
        self._queued.append(staged)
        self._pump()
        return True

    def _end(self, staged: Staged, failure: Failure) -> None:
        self._log.finish(staged.op)
        stream, staged.stream = staged.stream, None
        self._active.pop(staged.handle, None)
        if stream is not None:
            stream.finish(failure)
            self._pump()

    def _pump(self) -> None:
        room = _BUDGET
        for staged in list(self._active.values()):
            assert staged.stream is not None
            room -= staged.asked - staged.got + staged.stream.backlog
            if staged.got == staged.size and not staged.stream.backlog:
                stream, staged.stream = staged.stream, None
                del self._active[staged.handle]
                stream.finish()
        while room >= _CHUNK_BYTES and self._queued:
            staged = self._queued[0]
            wire = staged.host_slot.wire
            if staged.stream is None or staged.loss or wire is None or staged.asked == staged.size:
                self._queued.popleft()
                continue
            self._active[staged.handle] = staged
            size = min(_CHUNK_BYTES, staged.size - staged.asked)
            wire.carry(bulk.Read(self._session, staged.handle, staged.asked, size))
            staged.asked += size
            room -= size
