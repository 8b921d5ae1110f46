"""Checks a request to make an array from parts of other arrays, and appends its op to the log."""

from collections.abc import Sequence

from byways.base.errors import refusal
from byways.proxy.core.cluster.memory_accounting import Charge
from byways.proxy.core.data.planner import plan_copies
from byways.proxy.core.ops.arrays import Array, Part
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Move
from byways.proxy.core.ops.table import Table


class Mover:
    """Makes a client's arrays from parts of its other arrays, by appending `Move` ops."""

    def __init__(self, table: Table, log: Log) -> None:
        self._table, self._log = table, log

    def take_shards(self, handle: int, target: Array, parts: Sequence[Part]) -> None:
        """Make an array each of whose shards is one whole shard of another array."""
        given = [(part.array.shard_shapes[part.shard], part.array.dtype) for part in parts]
        wanted = [(shape, target.dtype) for shape in target.shard_shapes]
        if len(given) != len(wanted) or (given != wanted and _holds_data(target)):
            raise refusal(
                f"shards {[f'{dtype.name}{list(shape)}' for shape, dtype in given]} do not make a "
                f"{target.dtype.name} array with shards {list(target.shard_shapes)}"
            )
        self.make(handle, target, [[part] for part in parts])

    def reshard(self, handle: int, target: Array, source_handle: int) -> None:
        source, devices = (
            self._table.get(source_handle),
            self._table.device_lists.topology.all_devices,
        )
        if source.shape != target.shape or source.dtype is not target.dtype:
            raise refusal(
                f"cannot reshard {source.dtype.name}{list(source.shape)} into "
                f"{target.dtype.name}{list(target.shape)}"
            )
        plan = plan_copies(
            source.sharding.boxes(source.shape),
            tuple(devices[device] for device in source.device_list.devices),
            target.sharding.boxes(target.shape),
            tuple(devices[device] for device in target.device_list.devices),
        )
        if not target.dtype.itemsize and any(c.box or c.into for copies in plan for c in copies):
            raise refusal("the shards of a string array can be moved, but not cut or joined")
        shards = [[Part(source_handle, source, *copy) for copy in copies] for copies in plan]
        self.make(handle, target, shards)

    def make(
        self, handle: int, target: Array, shards: Sequence[Sequence[Part]], kind: type[Move] = Move
    ) -> None:
        table = self._table
        table.admit(
            handle,
            target,
            self._charges(target, shards) if table.memory_accounting.enabled else None,
        )
        self._log.append(kind(None, handle, target, shards))

    def _charges(self, target: Array, shards: Sequence[Sequence[Part]]) -> list[Charge]:
        """Returns the device memory to count for each shard of `target`, given its parts.

        A shard that is a whole source shard on the same device shares that one's `Charge`.
        """
        charges = target.charges()
        for index, (charge, parts) in enumerate(zip(charges, shards, strict=False)):
            if len(parts) == 1 and parts[0].box is None and parts[0].into is None:
                held = self._table.charges.get(parts[0].handle)
                if held and held[parts[0].shard].device == charge.device:
                    charges[index] = held[parts[0].shard]
        return charges


def _holds_data(array: Array) -> bool:
    """Whether an array has any data, which tokens and empty arrays do not.

    JAX passes each of those two in place of the other.
    """
    return array.dtype.name != "token" and 0 not in array.shape
