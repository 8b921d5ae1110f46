"""Receives array data from the proxy or another worker, and serves the proxy's reads."""

from collections.abc import Callable, Mapping

import numpy as np

from byways.base.errors import LinkError
from byways.protocol import bulk
from byways.protocol.builds import BuildAnswer
from byways.protocol.plugin import Return
from byways.protocol.readings import Timed
from byways.transport.blocking_stream import StreamLink
from byways.transport.shared import SharedMemory
from byways.transport.stream import OVERDUE_BYTES
from byways.worker.host import Host
from byways.worker.services.meter import Staged
from byways.worker.session import Session
from byways.worker.transfer.staging import Inflow

_DISCARD_BYTES = 1 << 20


class Receiver:
    """Serves one incoming bulk link, which carries array bytes from the proxy or another worker."""

    def __init__(
        self,
        link: StreamLink,
        host: Host,
        sessions: Mapping[int, Session],
        open_session: Callable[[int], Session | None],
    ) -> None:
        self._link, self._host = link, host
        self._sessions, self._open_session = sessions, open_session
        self._shared: SharedMemory | None = None

    def serve(self, from_proxy: bool) -> None:
        """Handle the link's messages until it ends, which raises `OSError`."""
        try:
            while True:
                for message in self._link.receive(bulk.decode_bulk):
                    self._handle(message)
                # A sending worker reads no acknowledgements. It asks with `Sync` instead.
                if from_proxy and self._link.stream.owed >= OVERDUE_BYTES:
                    self._link.acknowledge()
        finally:
            if self._shared is not None:
                self._shared.close()
                self._shared = None

    def _handle(self, message: bulk.Bulk) -> None:
        link = self._link
        if isinstance(message, bulk.Chunk):
            self._take(message, link.payload_size)
        elif isinstance(message, bulk.SharedChunk):
            if self._shared is None:
                raise LinkError("it names memory that was never found")
            with self._shared.unpack(message) as data:
                self._take(message.chunk, message.size, data)
        elif isinstance(message, bulk.Read):
            self._read(message)
        elif isinstance(message, bulk.Share):
            self._shared = self._shared or SharedMemory.find(message)
        elif isinstance(message, Return):
            self._host.callbacks.hear(message, link.read(link.payload_size))
        elif isinstance(message, BuildAnswer):
            self._host.builds.hear(message, link.read(link.payload_size))
        else:
            link.send(message, acknowledge=True)

    def _take(self, chunk: bulk.Chunk, size: int, data: memoryview | None = None) -> None:
        """Receive a chunk of `size` bytes: from `data`, or else from the link."""
        session, stop = self._open_session(chunk.session), chunk.offset + size
        if session and stop <= chunk.total and (inflow := session.inbox.inflow_for(chunk)):
            self._stream_to_devices(inflow, size, data)
            if stop == chunk.total:
                session.inbox.settle(chunk.transfer, np.empty(0, np.uint8), expected_only=True)
            return
        memory = session.inbox.memory_for(chunk) if session else None
        if session is None or memory is None or stop > memory.size:
            for at in range(0, size if data is None else 0, _DISCARD_BYTES):
                self._link.read(min(size - at, _DISCARD_BYTES))
            return
        if data is None:
            self._link.read_into(memory.data[chunk.offset : stop])
        else:
            memory[chunk.offset : stop] = np.frombuffer(data, np.uint8)  # Without the GIL.
        if stop == memory.size:
            session.inbox.settle(chunk.transfer, memory, expected_only=True)

    def _stream_to_devices(self, inflow: Inflow, size: int, data: memoryview | None) -> None:
        at = 0
        while at < size:
            room = inflow.room(size - at)
            if data is None:
                self._link.read_into(room.data)
            else:
                room[:] = np.frombuffer(data[at : at + room.size], np.uint8)
            inflow.advance(room.size)
            at += room.size

    def _read(self, instruction: bulk.Read) -> None:
        session = self._sessions.get(instruction.session)
        block = session.blocks.get(instruction.staged) if session else None
        if block is not None and block.shards:
            data = block.host_view(0).data
            chunk = bulk.Chunk(
                instruction.session, instruction.staged, instruction.offset, len(data)
            )
            part = data[instruction.offset : instruction.offset + instruction.size]
            message, payload = self._shared.pack(chunk, part) if self._shared else (chunk, part)
            self._link.send(message, payload=payload)
            if type(block) is Staged and instruction.offset + instruction.size == len(data):
                self._host.meter.record(Timed.DEVICE_TO_HOST, block.began, len(data))
