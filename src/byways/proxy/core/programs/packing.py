"""Built-in programs with which the client plugin uploads or fetches many arrays as one.

The stock client spends an RPC on each shard that it uploads or fetches. A *pack* is a byte array
that holds many arrays, its *leaves*. It has one row for each distinct shard of the leaves, on the
first device that holds that shard. It is in host memory, so it uses none of the device's.
"""

from collections.abc import Iterator

from byways.base.errors import refusal
from byways.ifrt import builtin_programs as requests
from byways.ifrt import dtypes
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.layout import read_shape
from byways.ifrt.sharding import HOST_MEMORY, Sharding, read_tiling
from byways.proxy.core.data.mover import Mover
from byways.proxy.core.ops.arrays import Array, Part
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Pack, Unpack, Waiter
from byways.proxy.core.ops.table import Table
from byways.proxy.core.programs.builtin import NO_DONATION, Builtin, output_of

_BYTE = dtypes.BY_NAME["uint8"]


def describe_leaf(table: Table, leaf: requests.Leaf, sharding: Sharding) -> Array:
    dtype = dtypes.BY_NAME.get(leaf.dtype)
    if dtype is None or not dtype.itemsize:
        raise refusal(f"an array of {leaf.dtype!r} cannot be packed")
    array = table.describe(dtype, read_shape(leaf.shape), sharding)
    if len(set(array.shard_shapes)) > 1:
        raise refusal("an array with uneven shards cannot be packed")
    return array


def _rows_of(sharding: Sharding) -> tuple[int, ...]:
    """For each device of `sharding`, the row that holds its shard when arrays are packed.

    Packing joins arrays into one 2-D byte array, with a row for each distinct shard. Devices that
    hold replicas of a shard share a row.
    """
    tiling = sharding.tiling
    if tiling is None or tiling.partial:
        raise refusal("an array whose shards are not plain parts of it cannot be packed")
    rows: dict[tuple[int, ...], int] = {}
    tiles = tiling.tiles or [()] * len(sharding.devices)
    return tuple(rows.setdefault(tile, len(rows)) for tile in tiles)


class _Packed(Builtin):
    metadata = NO_DONATION

    def __init__(self, table: Table, log: Log, request: requests.Leaves) -> None:
        super().__init__(table, log, request.devices.device_ids)
        shardings = [request.devices.sharding(each) for each in request.shardings]
        patterns = set(map(_rows_of, shardings))
        if len(patterns) != 1 or not all(0 <= x.sharding < len(shardings) for x in request.leaves):
            raise refusal("the arrays of a pack must all have their replicas on the same devices")
        (self._rows,) = patterns
        arrays = {x: describe_leaf(table, x, shardings[x.sharding]) for x in set(request.leaves)}
        self._leaves = [arrays[leaf] for leaf in request.leaves]
        self._holders = [self._rows.index(row) for row in range(max(self._rows) + 1)]
        count, size = len(self._holders), sum(leaf.shard_bytes(0) for leaf in self._leaves)
        self._by_row = pb.OpSharding(
            type=3, tile_assignment_dimensions=(count, 1), tile_assignment_devices=range(count)
        )
        devices = tuple(self.device_list.devices[at] for at in self._holders)
        sharding = Sharding(devices, HOST_MEMORY, read_tiling(self._by_row, count))
        self._pack = table.describe(_BYTE, (count, size), sharding)


class Unpacking(_Packed):
    """The built-in program that splits one uploaded byte array into the arrays packed in it.

    If one of those does not fit in memory, only that one fails.
    """

    name = "unpack"

    def __init__(
        self, table: Table, log: Log, mover: Mover, spare: Iterator[int], request: requests.Unpacks
    ) -> None:
        super().__init__(table, log, request)
        self._mover, self._spare_handles = mover, spare
        row, devices = self._pack.shard_shapes[0], self.device_list.devices
        self._spread = table.describe(_BYTE, row, Sharding(devices, HOST_MEMORY))
        self.device_list = self._pack.device_list
        pairs = dict(zip(self._leaves, request.leaves, strict=True))
        outputs = {a: output_of(a, request.shardings[x.sharding]) for a, x in pairs.items()}
        self.outputs = [outputs[leaf] for leaf in self._leaves]

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        table, spread = self._table, self._spread
        (pack,) = self._arguments(arguments, [self._pack.sharding])
        _check_fit(self.name, pack, self._pack)
        source = arguments[0]
        if replicated := len(self._rows) > len(self._holders):
            source = next(self._spare_handles)
            self._mover.make(source, spread, [[Part(arguments[0], pack, at)] for at in self._rows])
        for handle, leaf in zip(results, self._leaves, strict=True):
            with table.making(handle):
                table.admit(handle, leaf)
        made = [
            handle if table.entries[handle] is leaf else 0
            for handle, leaf in zip(results, self._leaves, strict=True)
        ]
        self._log.append(Unpack(None, source, spread.device_list, made, self._leaves))
        if replicated:
            table.drop([source], None)
        self._report(waiter, {spread.device_list: list(filter(None, made))})


class Packing(_Packed):
    """The built-in program that joins arrays into one byte array, so that one fetch gets all."""

    name = "pack"

    def __init__(self, table: Table, log: Log, request: requests.Packs) -> None:
        super().__init__(table, log, request)
        self.outputs = [output_of(self._pack, self._by_row.SerializeToString())]

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        if len(arguments) != len(self._leaves):
            raise refusal(f"{self.name} takes {len(self._leaves)} arguments, not {len(arguments)}")
        for array, leaf in set(zip(map(self._table.get, arguments), self._leaves, strict=True)):
            _check_fit(self.name, array, leaf)
        self._table.admit(results[0], self._pack)
        self._log.append(
            Pack(None, results[0], self._pack, self.device_list, arguments, self._holders)
        )
        self._report(waiter, {self._pack.device_list: results})


def _check_fit(name: str, given: Array, wanted: Array) -> None:
    def traits(array: Array) -> object:
        return array.dtype, array.device_list.devices, array.sharding.boxes(array.shape)

    if traits(given) != traits(wanted):
        raise refusal(
            f"{name} takes a {wanted.dtype.name}{list(wanted.shape)} array on devices "
            f"{list(wanted.device_list.devices)}, and got another, or one that is sharded otherwise"
        )
