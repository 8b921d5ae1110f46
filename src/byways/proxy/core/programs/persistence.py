"""Built-in programs that save and restore checkpoints.

The proxy decides which worker writes or reads each shard, and never sees the bytes.
"""

from collections import Counter, defaultdict

from byways.base.errors import FailureError, refusal
from byways.base.locations import MAX_LOCATION, read_location
from byways.base.shapes import Box
from byways.ifrt import builtin_programs as requests
from byways.ifrt.layout import read_shape
from byways.protocol import storage
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Restore, Save, Waiter
from byways.proxy.core.ops.table import Table
from byways.proxy.core.programs.builtin import Builtin, output_of
from byways.proxy.core.programs.chunks import choose_writers, chunk_shape


def _where(request: requests.Transfer, is_path: bool = True) -> tuple[str, str]:
    try:
        location, name = request.b64_location.decode(), request.b64_name.decode()
    except UnicodeDecodeError:
        raise refusal("the location and name of a stored array must be UTF-8") from None
    is_plain = "\0" not in name and not {"", ".", ".."} & set(name.split("/"))
    if len(name) > MAX_LOCATION or (is_path and not is_plain):
        raise refusal(f"{name!r} cannot name a stored array: it must be a plain relative path")
    return read_location(location), name


class SavingArrays(Builtin):
    """The built-in program that writes its arguments to a checkpoint."""

    name = "save"

    def __init__(self, table: Table, log: Log, writes: list[requests.Write]) -> None:
        super().__init__(table, log, writes[0].devices.device_ids if writes else ())
        self._writes, self._locations = writes, list(map(_where, writes))
        self._shardings = [write.sharding for write in writes]
        for (location, name), count in Counter(self._locations).most_common(1):
            if count > 1:
                raise refusal(f"{count} arrays are to be saved as {location}/{name}")

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        arrays = self._arguments(arguments, self._shardings)
        load: Counter[int] = Counter()
        work: dict[int, list[storage.Writing]] = defaultdict(list)
        written = []
        receipts: dict[tuple[str, int], str] = {}
        for handle, array, write, where in zip(
            arguments, arrays, self._writes, self._locations, strict=True
        ):
            dtype, device_list = array.dtype, array.device_list
            if write.shape != array.shape:
                raise refusal(f"{where[1]} has shape {array.shape}, not {write.shape}")
            if not dtype.itemsize:
                raise refusal(f"{where[1]} is a {dtype.name} array, which cannot be saved")
            # An assembled array may know only its shards' shapes, and not their positions.
            known = array.sharding.tiling is not None
            boxes = (array.sharding if known else write.sharding).boxes(array.shape)
            stored = storage.Stored(*where, dtype.name, array.shape, write.seconds)
            chunk = chunk_shape(array.shape, boxes, dtype.itemsize)
            # A host with nothing to write still reports whether the array failed.
            shares: dict[int, dict[int, Box]] = {host: {} for host in device_list.hosts}
            new_receipts = []
            for index in choose_writers(boxes, device_list.host_of, dtype.itemsize, load):
                host = device_list.host_of[index]
                shares[host][device_list.position_of[index]] = boxes[index]
                if (stored.location, host) not in receipts:
                    new_receipts.append(f"{stored.name}/.receipt-{host}")
                    receipts[stored.location, host] = new_receipts[-1]
            for host, share in shares.items():
                receipt = receipts.get((stored.location, host), "")
                work[host].append(storage.Writing(stored, chunk, handle, share, receipt))
            written.append(storage.Written(stored, chunk, new_receipts, write.indexed))

        self._log.append(Save(waiter, [array.device_list for array in arrays], dict(work), written))


class RestoringArrays(Builtin):
    """The built-in program that reads arrays from a checkpoint, and returns them as its results."""

    name = "restore"

    def __init__(self, table: Table, log: Log, reads: list[requests.Read]) -> None:
        super().__init__(table, log, reads[0].devices.device_ids if reads else ())
        self._arrays = []
        for read in reads:
            dtype, shape = read.shape.dtype, read_shape(read.shape.dimensions)
            array = table.describe(dtype, shape, read.sharding)
            where = _where(read, is_path=not read.fingerprint)
            stored = storage.Stored(*where, dtype.name, shape, read.seconds, read.fingerprint)
            self._arrays.append((array, stored, array.sharding.boxes(shape)))
            self.outputs.append(output_of(array, read.b64_hlo_sharding_string))

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        table = self._table
        self._arguments(arguments, [])
        work: dict[int, list[storage.Reading]] = defaultdict(list)
        for count, (handle, (array, stored, boxes)) in enumerate(
            zip(results, self._arrays, strict=True)
        ):
            try:
                table.admit(handle, array)
            except FailureError:
                table.drop(results[:count], None, free=False)
                raise
            for host, indices in array.device_list.hosts.items():
                reading = storage.Reading(stored, handle, [boxes[index] for index in indices])
                work[host].append(reading)
        targets = dict(zip(results, (array for array, _, _ in self._arrays), strict=True))
        self._log.append(Restore(waiter, targets, dict(work)))
