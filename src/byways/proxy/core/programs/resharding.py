"""The built-in reshard program, which moves arrays just as a `ReshardArrays` request does."""

from collections import defaultdict

from byways.base.errors import FailureError, refusal
from byways.ifrt import builtin_programs as requests
from byways.ifrt import ifrt_pb2 as pb
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.data.mover import Mover
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Waiter
from byways.proxy.core.ops.table import DELETED, Table
from byways.proxy.core.programs.builtin import Builtin, output_of


class Resharding(Builtin):
    """The built-in program that copies its arguments to new shardings.

    Its request has no shapes or dtypes, so the first run sets `outputs` from its arguments.
    """

    name = "reshard"

    def __init__(self, table: Table, log: Log, mover: Mover, request: requests.Reshard) -> None:
        count = len(request.in_sharding)
        if len(request.out_sharding) != count:
            raise refusal(f"a reshard has {count} sources and {len(request.out_sharding)} targets")
        super().__init__(table, log, request.in_sharding[0].devices.device_ids if count else ())
        self._mover, self._request = mover, request
        self._sources = [placed.sharding for placed in request.in_sharding]
        self._targets: list[Array] | None = None
        self.outputs = [pb.ExecuteResponse.Output() for _ in range(count)]
        donated = {"donated_input_indices": range(count if request.donate_input else 0)}
        self.metadata = pb.MetadataResponse(donated_input_indices=donated).SerializeToString()

    def donated(self, arguments: list[int], kept: list[int]) -> list[int]:
        if not self._request.donate_input:
            return []
        return [handle for index, handle in enumerate(arguments) if index not in kept]

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        table = self._table
        arrays = self._arguments(arguments, self._sources)
        if self._targets is None:
            pairs = list(zip(arrays, self._request.out_sharding, strict=True))
            self._targets = [table.describe(a.dtype, a.shape, to.sharding) for a, to in pairs]
            self.outputs = [
                output_of(target, to.xla_hlo_sharding)
                for target, (_, to) in zip(self._targets, pairs, strict=True)
            ]
        made: dict[DeviceList, list[int]] = defaultdict(list)
        for count, (source, target, handle) in enumerate(
            zip(arguments, self._targets, results, strict=True)
        ):
            try:
                self._mover.reshard(handle, target, source)
            except FailureError:
                table.drop(results[:count], None)
                raise
            made[target.device_list].append(handle)
        table.drop(self.donated(arguments, kept), DELETED)
        self._report(waiter, dict(made))
