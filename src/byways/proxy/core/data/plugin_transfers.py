"""Matches array bytes on the client plugin's own connections with the requests they belong to.

The two come on different connections, so either may come first. `protocol/plugin.py` has the
messages, and `programs/transfers.py` the requests.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from byways.base.errors import Code, FailureError, refusal
from byways.protocol.instructions import INLINE_BYTES
from byways.protocol.messages import Buffer
from byways.protocol.plugin import FIRST_UPLOAD, Push, SmallUpload, UploadChunk
from byways.proxy.core.data.downloads import Downloads, Lookup
from byways.proxy.core.data.uploads import BufferUpload, Store, Uploads
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Fetch
from byways.proxy.core.ops.table import Table

_CUT_OFF = "an upload did not arrive, since the client plugin's connection for it has closed"


class EarlyRequestError(Exception):
    """A request has come before a small upload that it needs. It must be handled again later."""


class TransferConnection(Protocol):
    """One of the client plugin's own connections to the proxy, for uploads or for fetches."""

    def lookup(self, size: int, done: Callable[[], None]) -> Lookup:
        """Returns a stream for the next fetched shard, which calls `done` once it has ended."""

    def close(self) -> None: ...


class PluginTransfers:
    """The extra connections on which one client's plugin moves array bytes, and their uploads."""

    def __init__(
        self,
        table: Table,
        log: Log,
        uploads: Uploads,
        downloads: Downloads,
        spare_handles: Iterator[int],
        wake: Callable[[], None],
    ) -> None:
        self._table, self._log, self._spare_handles = table, log, spare_handles
        self.uploads, self._downloads, self._wake = uploads, downloads, wake
        self.reserved: dict[int, tuple[int, Callable[[int, int], None]]] = {}
        """The small uploaded arrays that are made only once a run takes them as arguments.

        Maps each array's handle to its upload's number, and to a function that makes the array from
        the handle and that number.
        """
        self.awaited = 0
        """The number of the small upload that the session's next request waits for, or 0."""
        self._small: dict[int, SmallUpload] = {}
        self._arriving: dict[int, BufferUpload] = {}
        self._connections: dict[int, TransferConnection] = {}
        self._tags = itertools.count(1)
        self._cut_off = False

    def join(self, connection: TransferConnection) -> int:
        self._connections[tag := next(self._tags)] = connection
        return tag

    def leave(self, tag: int, carried_uploads: bool) -> None:
        """Forget a closed connection. If it carried uploads, all unfinished and later ones fail."""
        if self._connections.pop(tag, None) and carried_uploads:
            self._cut_off, self.awaited = True, 0
            self._arriving.clear()
            self.uploads.cut_off(FIRST_UPLOAD, _CUT_OFF)
            self._close_connections()  # A lost upload may have asked for a push.
            self._wake()

    def fetch(
        self, tag: int, wanted: Iterable[tuple[int, Iterable[int]]], is_push: bool = False
    ) -> None:
        """Send the `wanted` shards of each array on connection `tag`.

        If one of the arrays has failed, the connection is closed instead.
        """
        if (connection := self._connections.get(tag)) is None:
            return
        table, downloads, spare = self._table, self._downloads, self._spare_handles
        try:
            for handle, shards in wanted:
                array = table.get(handle)
                places = array.device_list
                for at in shards:
                    buffer, size = next(spare), array.shard_bytes(at)
                    done = functools.partial(downloads.delete, buffer)
                    downloads.push(buffer, connection.lookup(size, done))
                    holder = table.device_lists.of((places.devices[at],))
                    staged = next(spare) if size > INLINE_BYTES else 0
                    position = places.position_of[at]
                    self._log.append(
                        Fetch(
                            None,
                            handle,
                            holder,
                            None,
                            buffer,
                            staged,
                            array.program,
                            position,
                            is_push,
                        )
                    )
        except FailureError:
            connection.close()

    def add_small(self, upload: SmallUpload) -> None:
        self._small[upload.number] = upload
        if upload.number == self.awaited:
            self.awaited = 0
            self._wake()

    def add_chunk(self, chunk: UploadChunk, data: Buffer, store: Callable[[], Store]) -> None:
        if self._cut_off:
            return
        if (upload := self._arriving.get(chunk.number)) is None:
            upload = self.uploads.open(chunk.number, chunk.size, store())
            self._arriving[chunk.number] = upload
        self.uploads.add(upload, data)
        if upload.received >= chunk.size:
            del self._arriving[chunk.number]

    def expect_small(self, number: int) -> None:
        """Raise `EarlyRequestError` if this small upload is still to come."""
        if number not in self._small and not self._cut_off:
            self.awaited = number
            raise EarlyRequestError

    def take_small(self, number: int) -> list[bytes]:
        if number not in self._small:
            raise refusal(_CUT_OFF, Code.UNAVAILABLE)
        return self._small.pop(number).rows

    def require_connected(self) -> None:
        if self._cut_off:
            raise refusal(_CUT_OFF, Code.UNAVAILABLE)

    def make_reserved(self, arguments: list[int]) -> Push | None:
        """Make those of a run's `arguments` that so far exist only as small uploads.

        Returns the uploads' request, if any, to send the run's results as soon as they are ready.
        Raises `EarlyRequestError` if an upload is still to come.
        """
        push = None
        for handle in filter(self.reserved.__contains__, arguments):
            number, make = self.reserved[handle]
            if (upload := self._small.get(number)) is None:
                self.expect_small(number)
            else:
                push = upload.push  # Only a run's last upload has one.
            del self.reserved[handle]
            make(handle, number)
        return push

    def drop_reserved(self, handles: Iterable[int]) -> None:
        for handle in filter(self.reserved.__contains__, handles):
            self._small.pop(self.reserved.pop(handle)[0], None)

    def _close_connections(self) -> None:
        connections, self._connections = self._connections, {}
        for connection in connections.values():
            connection.close()

    def close(self) -> None:
        self._close_connections()
        for table in (self.reserved, self._small, self._arriving):
            table.clear()
