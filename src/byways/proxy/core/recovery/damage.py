"""Tracks one client's recovery from lost slices, and finds the work that they may have broken."""

from collections import deque
from dataclasses import dataclass, field

from byways.protocol.colocated import is_method
from byways.proxy.core.ops import ops
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Op
from byways.proxy.core.recovery.outages import Outcome
from byways.proxy.core.recovery.snapshotter import Snapshotter


@dataclass(slots=True, eq=False)
class Repair:
    """The progress of one client's repair, from a loss until everything is made again."""

    slice: int | None
    """The slice that was lost last.

    It is None if the repair only repeats a colocated call, to check that a new sidecar returns the
    same result.
    """
    lost: int = 0
    """A bit for each slice that was lost during this repair."""
    outcome: Outcome = field(default_factory=Outcome)
    attempt: int = 0
    unconfirmed: set[int] = field(default_factory=set)
    """The handles of arrays on surviving slices that may depend on a lost one. They count as lost
    until their workers report them ready."""
    inspecting: bool = False
    plan_due: bool = True
    awaited_ops: set[int] = field(default_factory=set)
    """The numbers of the ops that the repair must repeat, but that are still running. It plans
    again once they have ended."""
    steps: deque[Op] = field(default_factory=deque)
    temporaries: set[int] = field(default_factory=set)
    remade: set[int] = field(default_factory=set)
    """The arrays that this repair has made again."""
    redone: set[int] = field(default_factory=set)
    """The ops that this repair has issued again."""
    issued: bool = False
    """Whether all the ops that rebuild the lost arrays have been sent to the workers."""


def trace(log: Log, repair: Repair) -> tuple[set[int], list[int]]:
    """Find the work that uses a lost slice, or depends on work that does, and so may fail.

    Returns the handles of such arrays, and the numbers of such ops that are still unfinished.
    """
    at_risk: list[int] = []
    arrays, streams = log.absent | repair.remade, set[int]()
    for op in log.history:
        # A worker skips the method calls behind a skipped call, to keep their order.
        behind = type(op) is ops.ColocatedCall and (
            repair.redone or (op.stream in streams and is_method(op.function.name))
        )
        if (
            op.number in repair.redone
            or type(op) is ops.Adopt
            or any(device_list.mask & repair.lost for device_list in op.device_lists())
            or not arrays.isdisjoint(op.reads())
            or behind
        ):
            arrays.update(op.writes())
            if (pending := log.pending.get(op.number)) is not None:
                at_risk += [op.number] * pending.replayable
                if type(op) is ops.ColocatedCall:
                    streams.add(op.stream)
    return arrays, at_risk


def needed_arrays(log: Log, snapshotter: Snapshotter) -> dict[int, Array]:
    needed = log.needed_arrays()
    arrays = {h: each.array for h, each in snapshotter.by_handle.items() if h in needed}
    arrays |= {h: array for h, (array, _) in snapshotter.unprotected.items() if h in needed}
    return arrays | log.describe(needed - arrays.keys())
