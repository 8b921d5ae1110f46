"""Plans a replay, which runs some of a client's past ops again to remake its lost arrays."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from byways.base.errors import Failure
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.ops import DISCARDED, ColocatedCall, Free, Load, Op, Run, Unload

Links = Mapping[int, Iterable[int]]
"""Maps an op's number to those of earlier ops that it needs for their colocated Python state."""


@dataclass(frozen=True, slots=True)
class Sources:
    """The inputs to a plan for remaking lost arrays: the saved arrays, and which ops may rerun."""

    loadable: Mapping[int, Array]
    """The arrays that can be loaded from a snapshot, by handle."""
    failure_of: Callable[[int], Failure]
    """Returns the error for an array, by handle, that can be neither loaded nor computed again."""
    obstacle: Callable[[Op], Failure | None]
    """Returns the reason why an op must not be issued again, or None if it may be."""
    links: Links


@dataclass(slots=True)
class Plan:
    """The ops to run, in order, to remake lost arrays, and what cannot be recovered."""

    steps: list[Op] = field(default_factory=list)
    temporaries: set[int] = field(default_factory=set)
    """The handles of the intermediate arrays, which `steps` make or load only for later steps."""
    failed_arrays: dict[int, Failure] = field(default_factory=dict)
    failed_ops: list[tuple[Op, Failure]] = field(default_factory=list)


def dependencies(
    history: Sequence[Op],
    arrays: Iterable[int],
    ops: Iterable[int],
    given: Container[int],
    links: Links,
) -> tuple[list[Op], set[int]]:
    """Returns the ops that lead to `arrays` and to the numbered `ops`, and every array they use.

    The search stops at the `given` arrays.
    """
    used, numbers = set(arrays), set(ops)
    missing = {handle for handle in used if handle not in given}
    needed: list[Op] = []
    for op in reversed(history):
        if type(op) is Unload:
            needed.append(op)
        elif op.number in numbers or (missing and not missing.isdisjoint(op.writes())):
            needed.append(op)
            numbers.update(links.get(op.number, ()))
            missing.difference_update(op.writes())
            inputs = set(op.reads()) - used
            used |= inputs
            missing.update(handle for handle in inputs if handle not in given)
    programs = {op.program.number for op in needed if type(op) is Run}
    return [
        op for op in reversed(needed) if type(op) is not Unload or op.program.number in programs
    ], used


def plan_replay(
    history: Sequence[Op], arrays: set[int], ops: set[int], present: set[int], sources: Sources
) -> Plan:
    """Plan how to make `arrays` again, and redo the numbered `ops`, from the `present` arrays."""
    plan, given = Plan(), present | sources.loadable.keys()
    chosen, _ = dependencies(history, arrays, ops, given, sources.links)
    made: dict[int, Failure | None] = dict.fromkeys(given)

    def failure_of(handle: int) -> Failure | None:
        return made[handle] if handle in made else sources.failure_of(handle)

    possible, failed = [], dict[int, Failure]()
    for op in chosen:
        failure = sources.obstacle(op) or next(filter(None, map(failure_of, op.reads())), None)
        failure = failure or next(
            filter(None, map(failed.get, sources.links.get(op.number, ()))), None
        )
        made.update((handle, failure) for handle in op.writes() if handle not in given)
        if failure is None:
            possible.append(op)
        else:
            plan.failed_ops.append((op, failure))
            failed[op.number] = failure
    plan.failed_arrays = {h: failure for h in sorted(arrays) if (failure := failure_of(h))}
    arrays = arrays - plan.failed_arrays.keys()
    chosen, used = dependencies(possible, arrays, ops, given, sources.links)
    wanted = used - given
    plan.steps = _with_loads([op.only(wanted) for op in chosen], arrays, present, sources.loadable)
    plan.temporaries = used - present - arrays
    return plan


def _with_loads(
    ops: Sequence[Op], arrays: Collection[int], present: set[int], loadable: Mapping[int, Array]
) -> list[Op]:
    """Returns `ops`, with ops added that load missing inputs and free intermediate arrays.

    An input is loaded just before its first use, and freed after its last unless it is in `arrays`.
    Running the ops again thus takes no more of a device's memory than the first attempt did.
    """
    last_use = {handle: at for at, op in enumerate(ops) for handle in op.reads()}
    made: dict[int, Array] = {}
    steps: list[Op] = []

    def load(handles: Iterable[int]) -> None:
        for handle in handles:
            if handle not in made and handle not in present:
                made[handle] = loadable[handle]
                steps.append(Load(None, handle, loadable[handle]))

    for at, op in enumerate(ops):
        load(op.reads())
        if type(op) is Run:  # A resumed run may have loaded an array again since its donation.
            op = op.keeping(present)
        steps.append(op)
        made.update(op.made())
        for handle in op.frees():
            made.pop(handle, None)
        spent: dict[DeviceList, list[int]] = defaultdict(list)
        if isinstance(op, Run | ColocatedCall) and DISCARDED in op.results:
            spent[op.device_lists()[0]].append(DISCARDED)
        for handle in op.reads():
            if last_use[handle] == at and handle in made and handle not in arrays:
                spent[made.pop(handle).device_list].append(handle)
        steps += [Free(None, device_list, handles) for device_list, handles in spent.items()]
    load(sorted(arrays))
    return steps
