"""Sending shards to another worker, over a plain socket and without copying them."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from byways.base.address import Address
from byways.base.errors import Code, Failure
from byways.base.threads import Threads
from byways.platforms import Shard
from byways.protocol.bulk import Chunk, Sync, decode_bulk
from byways.protocol.instructions import Carry
from byways.protocol.readings import Timed
from byways.protocol.reports import Undelivered
from byways.transport.blocking_stream import StreamLink
from byways.worker.buffers import shards
from byways.worker.services.meter import Meter
from byways.worker.transfer.staging import CHUNK_BYTES, Outflow

_CHUNK_BYTES = 1 << 30
_MAX_RETAINED = 64 << 20
_MAX_STAGED = 4 * CHUNK_BYTES


class OutgoingShard(NamedTuple):
    """A shard to send to another worker, with the session and transfer that it belongs to."""

    session: int
    transfer: int
    shard: Shard | Outflow

    def drop(self) -> None:
        if isinstance(self.shard, Outflow):
            self.shard.close()


class Sender:
    """Sends queued shards to one other worker, on a thread of its own.

    If that worker has not been placed yet, the shards wait until `locate` gives its address.
    """

    def __init__(
        self,
        host_slot: int,
        dial: Callable[[Address], StreamLink],
        own_lease: str,
        report: Callable[[Undelivered], None],
        where: str,
        meter: Meter,
        threads: Threads,
    ) -> None:
        self._host_slot, self._dial, self._own_lease = host_slot, dial, own_lease
        self._report, self._where, self._meter = report, where, meter
        self._threads = threads
        self._changed = threading.Condition()
        self._queue: list[tuple[OutgoingShard, float]] = []
        """The shards to send, each with the time at which it was ready."""
        self._located = 0.0
        self._destination: tuple[Address, str] | None = None
        self._link: StreamLink | None = None
        self._closed = self._started = self._sending = self._stale = False

    def locate(self, address: Address, lease: str) -> None:
        with self._changed:
            self._destination = address, lease
            self._located = self._located or time.perf_counter()
            self._changed.notify()

    @property
    def idle(self) -> bool:
        with self._changed:
            return not (self._queue or self._sending)

    def withhold(self) -> None:
        """Send nothing until the next `locate`, and then dial anew: the peer may have restarted."""
        with self._changed:
            self._destination, self._stale = None, True

    def send(self, outgoing: OutgoingShard) -> None:
        with self._changed:
            if not self._closed:
                if not self._started:
                    self._threads.start("sender", self._run)
                    self._started = True
                self._queue.append((outgoing, time.perf_counter()))
                return self._changed.notify()
        outgoing.drop()

    def forget(self, session: int) -> None:
        with self._changed:
            self._queue = [entry for entry in self._queue if entry[0].session != session]

    def close(self) -> None:
        with self._changed:
            self._closed, dropped, self._queue = True, self._queue, []
            self._changed.notify()
            if self._link is not None:
                self._link.interrupt()
        for outgoing, _ in dropped:
            outgoing.drop()

    def _run(self) -> None:
        try:
            while self._send_batch():
                pass
        finally:
            if self._link is not None:
                self._link.close()

    def _send_batch(self) -> bool:
        with self._changed:
            self._sending = False
            self._changed.wait_for(lambda: self._closed or (self._queue and self._destination))
            if self._closed:
                return False
            assert self._destination is not None
            batch, self._queue, self._sending = self._queue, [], True
            (address, lease), stale, self._stale = self._destination, self._stale, False
        if stale and self._link is not None:
            self._link.close()
            self._link = None
        try:
            if self._link is None:
                self._link = self._dial(address)
                self._link.send(Carry(lease, self._own_lease, self._where))
            if self._closed:
                return False
            link = self._link
            sent = [(outgoing, at) for outgoing, at in batch if self._send_shard(link, outgoing)]
            _sync(link)
            what = Timed.WITHIN_SLICE if lease == self._own_lease else Timed.BETWEEN_SLICES
            for outgoing, ready in sent:  # The wait for a slice to be placed is not counted.
                self._meter.record(what, max(ready, self._located), outgoing.shard.nbytes)
        except OSError as error:
            if self._link is not None:
                self._link.close()
                self._link = None
            failure = Failure.of(
                Code.UNAVAILABLE,
                f"{self._where} could not send an array to the worker at {address} ({error}). "
                "Check that workers can reach one another",
            )
            with self._changed:  # What queued up meanwhile would only wait out another timeout.
                if not self._stale:
                    batch, self._queue = batch + self._queue, []
            for outgoing, _ in batch:
                self._report(
                    Undelivered(outgoing.session, self._host_slot, outgoing.transfer, failure)
                )
        finally:
            for outgoing, _ in batch:
                outgoing.drop()
        return True

    def _refuse(self, outgoing: OutgoingShard, error: Exception) -> bool:
        failure = Failure.from_exception(error, f"sending an array from {self._where}")
        self._report(Undelivered(outgoing.session, self._host_slot, outgoing.transfer, failure))
        return False

    def _send_staged(self, link: StreamLink, outgoing: OutgoingShard, outflow: Outflow) -> bool:
        offset = 0
        while offset < outflow.nbytes:
            try:
                data = shards.flat_bytes(next(outflow.chunks)).data
            except Exception as error:
                return self._refuse(outgoing, error)
            link.send(
                Chunk(outgoing.session, outgoing.transfer, offset, outflow.nbytes), payload=data
            )
            offset += len(data)
            if link.stream.retained >= _MAX_STAGED:
                _sync(link)
        outflow.close()
        return True

    def _send_shard(self, link: StreamLink, outgoing: OutgoingShard) -> bool:
        if isinstance(outgoing.shard, Outflow):
            return self._send_staged(link, outgoing, outgoing.shard)
        try:
            data = shards.flat_bytes(outgoing.shard).data
        except MemoryError as error:
            return self._refuse(outgoing, error)
        for offset in range(0, max(len(data), 1), _CHUNK_BYTES):
            chunk = Chunk(outgoing.session, outgoing.transfer, offset, len(data))
            link.send(chunk, payload=data[offset : offset + _CHUNK_BYTES])
        # The link keeps sent bytes until they are acknowledged. Copies cost memory, so limit them.
        if not outgoing.shard.flags.c_contiguous and link.stream.retained > _MAX_RETAINED:
            _sync(link)
        return True


def _sync(link: StreamLink) -> None:
    """Wait until every sent byte has arrived, over a new connection if need be, and free them."""
    link.send(Sync())
    link.receive(decode_bulk)
