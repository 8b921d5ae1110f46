"""The table of a client's arrays: each one's description or failure, but never its bytes."""

import functools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

from byways.base.errors import Code, Failure, FailureError, refusal
from byways.base.shapes import Shape
from byways.ifrt import dtypes
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.layout import AxisOrder, parse_layout, read_shape
from byways.ifrt.sharding import Sharding, read_sharding
from byways.proxy.core.cluster.device_lists import DeviceList, DeviceLists
from byways.proxy.core.cluster.fleet import Fleet
from byways.proxy.core.cluster.memory_accounting import Charge, MemoryAccounting
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Free

DELETED = Failure.of(Code.INVALID_ARGUMENT, "the array has been deleted or donated")


class Table:
    """Maps each handle to an `Array` that workers hold, or to the `Failure` that replaced it."""

    def __init__(
        self, device_lists: DeviceLists, fleet: Fleet, memory_accounting: MemoryAccounting, log: Log
    ) -> None:
        self.device_lists, self._fleet, self.memory_accounting, self._log = (
            device_lists,
            fleet,
            memory_accounting,
            log,
        )
        self.entries: dict[int, Array | Failure] = {}
        self.charges: dict[int, Sequence[Charge]] = {}
        self._own: Counter[int] = Counter()
        """The bytes on each device that count against this client's memory limit."""
        self.describe = functools.lru_cache(256)(self._describe)
        self.shard_of = functools.lru_cache(4096)(self._describe_shard)

    def _describe(
        self, dtype: dtypes.DType, shape: Shape, sharding: Sharding, order: AxisOrder = None
    ) -> Array:
        if order is not None and len(order) != len(shape):
            raise refusal(f"a layout of rank {len(order)} does not fit shape {shape}")
        device_list = self.device_lists.of(sharding.devices)
        return Array(dtype, shape, sharding, device_list, sharding.shard_shapes(shape), order)

    def _describe_shard(self, array: Array, index: int) -> Array:
        sharding = Sharding((array.device_list.devices[index],), array.sharding.memory_kind)
        return self.describe(array.dtype, array.shard_shapes[index], sharding, array.order)

    def read_spec(self, spec: pb.ArraySpec) -> Array:
        return self.describe(
            dtypes.from_kind(spec.dtype.kind),
            read_shape(spec.shape.dims),
            read_sharding(spec.sharding),
            parse_layout(spec.layout) if spec.layout else None,
        )

    def get(self, handle: int) -> Array:
        """Returns an array's description, or raises the array's failure."""
        entry = self.entries.get(handle)
        if type(entry) is Array:
            return entry
        if isinstance(entry, Failure):
            raise FailureError(entry)
        raise refusal(f"this client has no array with handle {handle}")

    def require(self, device_list: DeviceList, program: str | None = None) -> None:
        """Raise the error of the slice's loss, if any of these devices is on a lost slice."""
        if device_list.mask & self._fleet.lost_mask and (loss := self._fleet.loss_at(device_list)):
            raise FailureError(loss.met_by(program))

    def admit(self, handle: int, array: Array, charges: Sequence[Charge] | None = None) -> None:
        """Add a new array to the table. Raises if its devices are lost or full."""
        self.require(array.device_list)
        if handle in self.entries:
            raise refusal(f"the array handle {handle} is already in use")
        if self.memory_accounting.enabled:
            charges = array.charges() if charges is None else charges
            self.memory_accounting.check(
                self._own, charges, f"a {array.dtype.name}{list(array.shape)} array"
            )
            self.charge(handle, charges)
        self.entries[handle] = array

    def charge_results(
        self,
        name: str,
        results: Iterable[tuple[int, Array]],
        scratch: Iterable[Charge] = (),
        donated: Iterable[int] = (),
    ) -> None:
        """Charge device memory for all of a program's results, or raise and charge for none."""
        charges = {handle: array.charges() for handle, array in results}
        needed = [charge for each in (*charges.values(), scratch) for charge in each]
        freed = [charge for handle in donated for charge in self.charges.get(handle, ())]
        self.memory_accounting.check(self._own, needed, name, freed)
        for handle, each in charges.items():
            self.charge(handle, each)

    def charge(self, handle: int, charges: Sequence[Charge]) -> None:
        self.memory_accounting.hold(self._own, charges)
        self.memory_accounting.release(self.charges.get(handle, ()))
        self.charges[handle] = charges

    def making(self, handle: int) -> "_Making":
        """Returns a context manager that catches a `FailureError`, and stores it as `handle`.

        The client then gets the error when it uses the array.
        """
        return _Making(self, handle)

    def poison(self, handles: Iterable[int], failure: Failure) -> None:
        """Store `failure` under each of `handles` that has no entry, so that using it raises."""
        for handle in handles:
            self.entries.setdefault(handle, failure)

    def drop(self, handles: Iterable[int], leaving: Failure | None, free: bool = True) -> None:
        """Drop arrays. Their entries become the failure `leaving`, or are removed if it is None."""
        freed: dict[DeviceList, list[int]] = {}
        entries = self.entries
        for handle in handles:
            entry = entries.pop(handle, None)
            if entry is not None and leaving is not None:
                entries[handle] = leaving
            if type(entry) is Array:
                if free:
                    freed.setdefault(entry.device_list, []).append(handle)
                if self.charges:
                    self.memory_accounting.release(self.charges.pop(handle, ()))
        for device_list, dropped in freed.items():
            self._log.append(Free(None, device_list, dropped))

    def delete(self, handles: Sequence[int], leaving: Failure | None) -> None:
        """Drop arrays at the client's request."""
        if not self._log.delays_frees:
            return self.drop(handles, leaving)
        arrays = {h: entry for h in handles if type(entry := self.entries.get(h)) is Array}
        self.drop(handles, leaving, free=False)
        self._log.delete(arrays)

    def arrays(self) -> Iterator[tuple[int, Array]]:
        return ((handle, entry) for handle, entry in self.entries.items() if type(entry) is Array)

    def lose(self, index: int, error: Failure, unmade: Container[int]) -> None:
        """Fail the arrays on the lost slice `index`, and the `unmade` results of dropped ops."""
        doomed: dict[str | None, list[int]] = {}
        for handle, array in self.arrays():
            if array.device_list.mask >> index & 1 or handle in unmade:
                doomed.setdefault(array.program, []).append(handle)
        for program, handles in doomed.items():
            self.drop(handles, error.met_by(program))

    def close(self) -> None:
        self.drop(list(self.entries), None, free=False)


class _Making:
    __slots__ = ("_handle", "_table")

    def __init__(self, table: Table, handle: int) -> None:
        self._table, self._handle = table, handle

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, FailureError):
            self._table.poison([self._handle], error.failure)
        return isinstance(error, FailureError)
