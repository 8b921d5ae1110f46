"""The proxy's control and bulk links to a worker or forwarder, and memory shared with a worker."""

import logging
import os
from collections.abc import Sequence

from byways.base.errors import BywaysError, LinkError
from byways.base.topology import Topology
from byways.protocol import bulk, fanout, reports
from byways.protocol.membership import CUT_OFF_TIMEOUTS, WorkerInfo
from byways.protocol.messages import Message, Payload
from byways.proxy.core.cluster.fanout import default_fanout
from byways.transport.aio_stream import DialedLink
from byways.transport.fallback_routes import FallbackRoutes
from byways.transport.shared import SharedMemory

logger = logging.getLogger(__name__)

SWITCH_VARIABLE = "BYWAYS_SHARED_MEMORY"
FANOUT_VARIABLE = "BYWAYS_TEAM_SIZE"
_MAX_FANOUT = 62  # A fan-out group's mask must fit a MessagePack integer.
# The most workers that get shared memory, which counts against the proxy's own memory.
MAX_SHARING = 8
_BATCH = 512
_COSTLY_BYTES = 1 << 20


def chosen_fanout(topology: Topology) -> int:
    if not (text := os.environ.get(FANOUT_VARIABLE)):
        return default_fanout(topology)
    if not (text.isdecimal() and int(text) <= _MAX_FANOUT):
        raise BywaysError(
            f"{FANOUT_VARIABLE} is {text!r}: give the most hosts in a fan-out group, up to "
            f"{_MAX_FANOUT}, or 0 for no such groups"
        )
    return int(text)


class ForwarderWire:
    """The proxy's links, for instructions and for large data, to a worker that passes both on to a
    group of its neighbours."""

    def __init__(self, members: Sequence[WorkerInfo], secret: bytes, timeout: float) -> None:
        self.members = members
        self.control = DialedLink(members[0].address, secret, fanout.decode_from_forwarder, timeout)
        self.bulk = DialedLink(members[0].address, secret, fanout.decode_from_forwarder, timeout)
        self.control.patience = self.bulk.patience = CUT_OFF_TIMEOUTS * timeout
        self.fallback_routes = FallbackRoutes(self.control.send)

    @property
    def congested(self) -> bool:
        return self.bulk.congested

    def carry(self, message: Message, payload: Payload = b"") -> None:
        self.bulk.send(message, payload=payload)

    def instruct(self, encoded: Sequence[bytes], payload: Payload = b"") -> None:
        self.control.send_encoded(encoded, payload)

    def close(self) -> None:
        self.control.close()
        self.bulk.close()
        self.fallback_routes.close()


class WorkerWire:
    """The proxy's control and bulk links to one worker, and the memory that they share, if any."""

    def __init__(self, worker: WorkerInfo, secret: bytes, timeout: float) -> None:
        self.worker = worker
        self.control = DialedLink(worker.address, secret, reports.decode_reports, timeout)
        self.bulk = DialedLink(worker.address, secret, bulk.decode_bulk, timeout)
        self.control.patience = self.bulk.patience = CUT_OFF_TIMEOUTS * timeout
        self.shared: SharedMemory | None = None
        self._unsettled = self._holds_view = False

    @property
    def congested(self) -> bool:
        return self.bulk.congested

    def share(self) -> None:
        """Offer the worker shared memory, if it seems to be on this host."""
        if self.bulk.local and os.environ.get(SWITCH_VARIABLE) != "0":
            try:
                self.shared, offer = SharedMemory.create()
            except OSError as error:
                return logger.info("cannot share memory with %s: %s", self.worker, error)
            self.bulk.send(offer)

    def instruct(self, encoded: Sequence[bytes]) -> None:
        # The instructions queued for a slice without workers may not fit in one frame.
        for at in range(0, len(encoded), _BATCH):
            self.control.send_encoded(encoded[at : at + _BATCH])

    def carry(self, message: Message, payload: Payload = b"") -> None:
        if self.shared is not None and isinstance(message, bulk.Chunk):
            message, payload = self.shared.pack(message, payload)
        self._unsettled = True
        self.bulk.send(message, payload=payload)

    def take(self, message: bulk.SharedChunk) -> bytes:
        """Copy a chunk out of shared memory, so that a slow client does not occupy its slot."""
        if self.shared is None:
            raise LinkError("it names memory that was never offered")
        with self.shared.unpack(message) as data:
            return bytes(data)

    def note_arrival(self, chunk: bulk.Chunk, size: int, shared: bool) -> None:
        """Note that a piece of a fetch has come, and acknowledge a large fetch once it is whole.

        Until the acknowledgement, the worker keeps a view of the array that it sent by socket, and
        so would have to copy the array if a program donated it.
        """
        if not shared:
            self._unsettled = self._holds_view = True
        is_last, is_large = chunk.offset + size == chunk.total, chunk.total >= _COSTLY_BYTES
        if self._holds_view and is_last and is_large:
            self._holds_view = False
            self.bulk.acknowledge()

    def settle(self) -> None:
        """Exchange acknowledgements on the bulk link, so that both ends drop their last payloads.

        On the control link, pings have that effect.
        """
        if self._unsettled and not self.congested:
            self._unsettled = self._holds_view = False
            self.bulk.acknowledge()
            self.bulk.send(bulk.Sync())

    def close(self) -> None:
        self.control.close()
        self.bulk.close()
        if self.shared is not None:
            self.shared.close()
            self.shared = None
