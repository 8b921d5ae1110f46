"""Turns a colocated object's state into an array, which a snapshot copies like any other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from byways.ifrt import dtypes
from byways.ifrt.sharding import HOST_MEMORY, Sharding
from byways.protocol.colocated import LOAD, SAVE
from byways.proxy.core.cluster.device_lists import DeviceLists
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.dispatch.scheduler import Scheduler
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import ColocatedCall, DropFunction, Free, Function, SaveObject
from byways.proxy.core.recovery.snapshotter import Snapshotter


@dataclass(slots=True)
class Saving:
    """The progress of saving one object."""

    load: ColocatedCall | None = None
    """The call that would restore the object's latest saved state, if its process were lost.

    It is None except while that state is being copied to other slices or to storage.
    """
    gap: str | None = None
    """Why the object could not be rebuilt if its slice were lost, or None if it could."""
    rest: int = 0
    dirty: bool = True
    """Whether the object may have changed since its last saved state."""


class StateSaver:
    """Issues the built-in colocated call that saves an object's state as an array."""

    def __init__(
        self,
        workers: Workers,
        log: Log,
        scheduler: Scheduler,
        snapshotter: Snapshotter,
        device_lists: DeviceLists,
        handles: Iterator[int],
    ) -> None:
        self._workers, self._log, self._scheduler = workers, log, scheduler
        self._snapshotter, self._device_lists, self._handles = snapshotter, device_lists, handles

    def save(
        self, devices: tuple[int, ...], stream: int, note: Callable[[ColocatedCall], None]
    ) -> ColocatedCall:
        """Save a colocated Python object's state as an array, and begin to back that array up.

        Returns the call that would restore the state. That call is recorded for a repair, and
        passed to `note`, before the save is sent. The two share an op number, so a host that has
        saved the state never loads it.
        """
        device_list, shapes = self._device_lists.of(devices), ((1,),) * len(devices)
        sharding = Sharding(devices, HOST_MEMORY, None, shapes)
        state = Array(dtypes.STRING, (len(devices),), sharding, device_list, shapes, None)
        handle, numbers = next(self._handles), self._workers.numbers
        loader = Function(next(numbers), LOAD, b"-", device_list, [state], [])
        self._log.record(load := ColocatedCall(None, loader, stream, [handle], []))
        note(load)
        saver = Function(next(numbers), SAVE, b"-", device_list, [], [state])
        self._scheduler.issue(SaveObject(None, saver, stream, [], [handle], number=load.number))
        self._snapshotter.pin({handle: state}, urgent=True)
        self._scheduler.issue(Free(None, device_list, [handle]))
        self._scheduler.issue(DropFunction(None, saver.number))
        return load
