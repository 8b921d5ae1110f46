"""Built-in programs that upload and fetch arrays over the client plugin's own connections.

The stock client spends a request and an RPC on each shard that it uploads, and four on each that it
fetches. A run of one of these programs is one request for a whole array, or for several.
"""

from byways.base.errors import refusal
from byways.ifrt import builtin_programs as requests
from byways.protocol.instructions import INLINE_BYTES
from byways.protocol.plugin import FIRST_UPLOAD
from byways.proxy.core.data.plugin_transfers import PluginTransfers
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Constant, HostBuffer, Upload, Waiter
from byways.proxy.core.ops.table import Table
from byways.proxy.core.programs.builtin import NO_DONATION, Builtin, output_of
from byways.proxy.core.programs.packing import describe_leaf

_CONSTANT_BYTES = 1 << 10
"""The largest upload, in bytes, whose data is kept inside its op, which is then a `Constant`.

Larger ones go to a buffer that can spill to disk, since the proxy may have to keep them in order to
send them again after a slice is lost.
"""


class Uploading(Builtin):
    """The built-in program that makes an array from bytes that the client's plugin uploads.

    A run may instead reserve handles for later small uploads. Each such array is made when a
    program first takes it as an argument, so it needs no request of its own.
    """

    name = "upload"
    metadata = NO_DONATION

    def __init__(
        self, table: Table, log: Log, transfers: PluginTransfers, request: requests.Upload
    ) -> None:
        super().__init__(table, log, request.devices.device_ids)
        leaf = requests.Leaf(request.dtype, request.shape, 0)
        self._array = array = describe_leaf(table, leaf, request.sharding)
        self._transfers, self._reserves, self._tag = transfers, bool(request.reserved), 0
        self._shards: dict[int, list[int]] = {}
        """Maps the position of each distinct shard in the upload to the indices of the array's
        shards that get its bytes. Replicas are uploaded only once."""
        for index, row in enumerate(request.rows):
            self._shards.setdefault(row, []).append(index)
        self._size = array.shard_bytes(0)
        self._is_small = self._size * len(self._shards) <= INLINE_BYTES
        numbered = list(self._shards) == list(range(len(self._shards)))
        if not (numbered and self._size) or len(request.rows) != len(array.shard_shapes):
            raise refusal("the rows of an upload do not fill each shard of its array once")
        if self._reserves and not self._is_small:
            raise refusal(f"an array of more than {INLINE_BYTES} bytes cannot be reserved")
        self.outputs = [output_of(array, request.xla_hlo_sharding)] * (request.reserved or 1)

    def begin(self, tag: int) -> None:
        """Say which upload the next run reads. `tag` is the number that the client gave it.

        Raises `EarlyRequestError` if that is a small upload that has not arrived yet.
        """
        if tag < FIRST_UPLOAD:
            raise refusal(f"the tag {tag} names no upload")
        self._tag = tag
        if self._is_small and not self._reserves:
            self._transfers.expect_small(tag)

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        if not self._reserves:
            self._make(results[0], self._tag)
            return self._report(waiter, {self.device_list: results})
        for at, handle in enumerate(results):
            self._transfers.reserved[handle] = self._tag + at * len(self._shards), self._make
        self._report(waiter, {})

    def _make(self, handle: int, number: int) -> None:
        table, transfers = self._table, self._transfers
        with table.making(handle):
            if self._is_small:
                return self._make_small(handle, number, transfers.take_small(number))
            transfers.require_connected()
            table.admit(handle, self._array)
            return self._append_upload(handle, number)
        for row in () if self._is_small else self._shards:
            transfers.uploads.name(number + row, [])

    def _make_small(self, handle: int, number: int, rows: list[bytes]) -> None:
        if list(map(len, rows)) != [self._size] * len(self._shards):
            raise refusal(f"an upload does not have {len(self._shards)} x {self._size} bytes")
        if not (is_constant := len(rows) == 1 and self._size <= _CONSTANT_BYTES):
            self._transfers.require_connected()
        self._table.admit(handle, self._array)
        if is_constant:
            return self._log.append(Constant(None, handle, self._array, rows[0]))
        uploads = self._transfers.uploads
        for row, data in enumerate(rows):
            uploads.add(uploads.open(number + row, len(data)), data)
        self._append_upload(handle, number)

    def _append_upload(self, handle: int, number: int) -> None:
        shape = self._array.shard_shapes[0]
        buffers = [
            HostBuffer(number + row, shape, None, self._size, shards)
            for row, shards in self._shards.items()
        ]
        self._log.append(Upload(None, handle, self._array, buffers))


class Fetching(Builtin):
    """The built-in program that sends chosen shards of its arguments to the client's plugin.

    They go over one of the plugin's own connections, which each run names by a number.
    """

    name = "fetch"
    metadata = NO_DONATION

    def __init__(
        self, table: Table, log: Log, transfers: PluginTransfers, request: requests.Fetch
    ) -> None:
        super().__init__(table, log, request.devices.device_ids)
        self._transfers, self._shards, self._tag = transfers, request.shards, 0

    def begin(self, tag: int) -> None:
        self._tag = tag

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        self._transfers.fetch(self._tag, [(handle, self._shards) for handle in arguments])
        self._report(waiter, {})
