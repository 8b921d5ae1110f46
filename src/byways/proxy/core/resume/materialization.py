"""Makes arrays whose ops `--resume` has skipped, or *deferred*, once they turn out to be needed.

1. A search goes back through the deferred ops, for those that lead to the needed arrays.
2. Arrays that the earlier run stored are loaded. If a file is damaged, the search begins again.
3. The chosen ops are issued batch by batch, with temporary handles for intermediate arrays.

There may be millions of ops, so they are never all in memory. Once issued, they are protected
against a lost slice like any other ops of the client.
"""

import logging
from collections.abc import Callable, Container, Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from byways.base.errors import Failure, FailureError
from byways.protocol.resume import StoredArray
from byways.protocol.snapshots import is_damage
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch import throttle
from byways.proxy.core.ops import ops
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log, frees_of
from byways.proxy.core.ops.ops import Op
from byways.proxy.core.ops.replay import dependencies
from byways.proxy.core.recovery.protector import Protector
from byways.proxy.core.resume.deferred import Batch, DeferredOp, DeferredOps
from byways.proxy.core.resume.keys import Key, Keys, result_keys

logger = logging.getLogger(__name__)

Steps = Generator[None, None, None]
Loads = dict[int, tuple[bytes, Array]]


class DroppedError(Exception):
    """A deferred op or upload is needed, and is no longer kept."""


@dataclass(frozen=True)
class Context:
    """The parts of a session that deferring ops, and issuing them later, both use."""

    log: Log
    keys: Keys
    deferred: DeferredOps
    protector: Protector
    workers: Workers
    uploads: Uploads
    load: throttle.Throttle
    handles: Iterator[int]
    issue: Callable[[Op], bool]
    wake: Callable[[], None]


class _Demand(NamedTuple):
    """The arrays that later ops need from a batch of deferred ops, or from earlier batches."""

    wanted: set[int]
    """The handles of the arrays that must be made in order to make the target arrays."""
    spare: set[int]
    """The handles of the arrays that are not needed now, but from which other skipped results that
    the client holds derive. The ops that make them are not run, but must be kept."""
    read_later: set[int]
    """The handles of the arrays that a later op reads which stays skipped for now. If such an array
    is made, it gets a safe copy for that op."""


class _Choice(NamedTuple):
    ops: list[DeferredOp]
    loads: Loads
    left_inputs: set[int] | None
    """The handles of the outside arrays that are read by the batch's ops which stay skipped for
    now. None if no such op remains, so that the batch can be dropped."""
    earlier: _Demand


class _Given:
    """The set of arrays that can be had without issuing a deferred op.

    Such an array is on the workers, in one of repair's snapshots, or in one of `stored`.
    """

    def __init__(self, context: Context, *stored: Container[int]) -> None:
        self._made, self._deferred = context.keys.arrays, context.log.deferred
        self._others = (context.deferred.inputs, *stored)

    def __contains__(self, handle: object) -> bool:
        is_present = handle in self._made and handle not in self._deferred
        return is_present or any(handle in each for each in self._others)


class Materialization:
    """One attempt to load or compute arrays whose ops were skipped, now that they are needed."""

    def __init__(
        self,
        context: Context,
        targets: set[int],
        stored: dict[bytes, StoredArray],
        on_call: Callable[[DeferredOp], None],
    ) -> None:
        """Prepare to make the deferred arrays `targets`. Iterating over `steps` does the work.

        `stored` has the earlier run's arrays by key, and loses any whose files turn out damaged.
        `on_call` is called for each skipped call that is issued after all.
        """
        self._context, self._log, self._keys = context, context.log, context.keys
        self._deferred, self._snapshotter = context.deferred, context.protector.snapshotter
        self.targets, self._stored, self._on_call = targets, stored, on_call
        self.is_loading = True
        self._names: dict[int, int] = {}
        """Maps an intermediate array's handle in the deferred ops to the temporary handle under
        which the workers hold it now."""
        self._programs: dict[int, ops.BoundProgram] = {}
        self._has_all_inputs = True
        self.unsent: list[int] = []
        """The handles of the buffers being refilled for a skipped upload that must now run."""
        self.steps = self._run()
        """The generator that does the work. It yields whenever it has to wait, and raises
        `FailureError` or `DroppedError` if the targets cannot be made."""

    def _run(self) -> Steps:
        while True:
            plan, loads = yield from self._search()
            if (yield from self._load(loads)):
                break
        self.is_loading = False
        for batch, demand, is_chosen, _ in reversed(plan):
            if is_chosen:
                deferred = yield from self._read(batch)
                yield from self._issue_batch(self._choose(deferred, demand), demand)
        yield from self._free(list(self._names))
        inputs = self._deferred.inputs
        for batch, _, _, left_inputs in plan:
            for handle in (left_inputs or set()) & inputs.keys():
                self._deferred.add_input(batch, handle, inputs[handle])
        if self._has_all_inputs:
            self._deferred.drop(batch for batch, _, _, left in plan if left is None)

    def programs(self) -> list[ops.BoundProgram]:
        return list(self._programs.values())

    # The search.

    def _read(self, batch: Batch) -> Generator[None, None, list[DeferredOp]]:
        if (deferred := (yield from self._deferred.read_batch(batch))) is None:
            raise DroppedError
        return deferred

    def _search(
        self,
    ) -> Generator[None, None, tuple[list[tuple[Batch, _Demand, bool, set[int] | None]], Loads]]:
        loads = self._stored_among(self.targets)
        demand, plan = _Demand(self.targets - loads.keys(), set(), set()), []
        for batch in reversed(self._deferred.batches):
            if not demand.wanted:
                break
            choice = self._choose((yield from self._read(batch)), demand)
            plan.append((batch, demand, bool(choice.ops), choice.left_inputs))
            loads |= choice.loads
            demand = choice.earlier
        if demand.wanted:
            raise DroppedError
        return plan, loads

    def _stored_among(self, handles: set[int]) -> Loads:
        """Find the arrays in `handles` whose ops were skipped, and which the earlier run stored.

        The result maps each one's handle to its identifying hash and its description.
        """
        keys, arrays, live = self._keys.of, self._keys.arrays, handles & self._log.deferred
        return {h: (keys[h].value, arrays[h]) for h in live if keys[h].value in self._stored}

    def _choose(self, batch: list[DeferredOp], demand: _Demand) -> _Choice:
        all_ops = [each.op for each in batch]
        written = {handle for op in all_ops for handle in op.writes()}
        stored = self._stored_among({handle for op in all_ops for handle in op.reads()})
        for each in batch:
            if each.has_stored_result:
                keys = result_keys(each.source, len(each.op.writes()))
                made = zip(each.op.made(), keys, strict=True)
                stored.update({h: (key, array) for (h, array), key in made if key in self._stored})
        at_hand, given = _Given(self._context), _Given(self._context, stored)
        chosen, used = dependencies(all_ops, demand.wanted, (), given, {})
        numbers = {op.number for op in chosen}
        # A stored array counts as spare too, since its file may turn out to be damaged.
        others = [op for op in all_ops if op.number not in numbers]
        left, spare = dependencies(
            others, demand.spare | (written & self._log.deferred), (), at_hand, {}
        )
        left_inputs = {h for op in left for h in op.reads()}
        left_inputs.difference_update(h for op in left for h in op.writes())

        def earlier(handles: set[int], known: Container[int]) -> set[int]:
            return {handle for handle in handles - written if handle not in known}

        return _Choice(
            [each for each in batch if each.op.number in numbers],
            {h: stored[h] for h in used & stored.keys() if h not in at_hand},
            left_inputs if left else None,
            _Demand(
                earlier(used, given),
                earlier(spare, at_hand),
                earlier(demand.read_later | left_inputs, at_hand),
            ),
        )

    # Stored arrays.

    def _load(self, loads: Loads) -> Generator[None, None, bool]:
        """Load stored arrays onto the workers, and return whether that succeeded.

        If any array's files are damaged, all of the arrays are freed again.
        """
        log, names = self._log, self._names
        for handle, (key, array) in loads.items():
            name = names[handle] = handle if handle in log.deferred else next(self._context.handles)
            log.number(load := ops.Load(None, name, array))
            while True:  # A trim drops a snapshot that nothing needs yet.
                self._snapshotter.use_files(name, array, self._stored[key].files)
                if self._try(load):
                    break
                yield
            log.add_temporary(name, array)
            if name != handle:
                self._keys.add(load, [Key(key, computed=True)])
        failures = yield from self._inspect()
        if error := next((each for each in failures.values() if not is_damage(each)), None):
            raise FailureError(error)
        if not failures:
            for handle in loads.keys() & log.deferred:
                log.mark_materialized(handle)
                log.drop_temporary(names.pop(handle))
            return True
        logger.warning("computing again, since %s", next(iter(failures.values())).message)
        for handle in [handle for handle in loads if names[handle] in failures]:
            self._stored.pop(loads[handle][0], None)
        loaded = list(names.values())
        yield from self._free(list(names))
        self._snapshotter.drop(loaded)
        return False

    def _inspect(self) -> Generator[None, None, dict[int, Failure]]:
        """Wait for the arrays that come from a snapshot, and return the failures by handle.

        If a slice is lost meanwhile, repair loads them again, and the wait starts over.
        """
        protector, answers = self._context.protector, list[dict[int, Failure]]()

        def inspected(failures: dict[int, Failure]) -> None:
            answers.append(failures)
            self._context.wake()

        while True:
            while protector.repairing:
                yield
            losses, arrays = protector.losses, self._log.temporaries.items()
            self._context.workers.inspect([(h, a.device_list) for h, a in arrays], inspected)
            while not answers:
                yield
            failures = answers.pop()
            if protector.losses == losses:
                return failures

    # Deferred ops.

    def _issue_batch(self, choice: _Choice, later: _Demand) -> Steps:
        names, read_later = self._names, later.read_later | (choice.left_inputs or set())
        last_use = {
            handle: at
            for at, each in enumerate(choice.ops)
            for handle in (*each.op.writes(), *each.op.reads())
        }
        for at, each in enumerate(choice.ops):
            op = each.op
            yield from self._load_inputs(op)
            unwanted = yield from self._issue_deferred(each)
            for handle in read_later.intersection(op.writes()):
                yield from self._keep_input(handle)
            used = (h for h in (*op.reads(), *op.writes()) if h in names and last_use[h] == at)
            yield from self._free([*{h for h in used if h not in later.wanted}, *unwanted])

    def _load_inputs(self, op: Op) -> Steps:
        snapshotter, inputs = self._snapshotter, self._deferred.inputs
        for handle in op.reads():
            if handle not in self._names and handle not in self._keys.arrays:
                name = inputs[handle]
                while True:
                    if not snapshotter.can_load(name):
                        raise FailureError(snapshotter.failure_of(name))
                    array = snapshotter.by_handle[name].array
                    self._log.number(load := ops.Load(None, name, array))
                    if self._try(load):
                        break
                    yield
                self._names[handle] = name
                self._log.add_temporary(name, array)

    def _issue_deferred(self, deferred: DeferredOp) -> Generator[None, None, list[int]]:
        """Send one skipped op to the workers after all.

        Results that the client no longer awaits get temporary handles. Returns the handles of those
        that duplicate arrays already on the workers, and so can be freed.
        """
        log, names, op = self._log, self._names, deferred.op
        results = {h: h if h in log.deferred else next(self._context.handles) for h in op.writes()}
        issued = replace(op.renamed({h: names.get(h, h) for h in op.reads()} | results), number=0)
        if isinstance(issued, ops.Upload):
            issued = yield from self._upload_again(issued, deferred)
        elif isinstance(issued, ops.Run):
            issued = issued.keeping(set(issued.arguments) - log.temporaries.keys())
            self._programs[issued.program.number] = issued.program
        log.number(issued)
        while not self._try(issued):
            yield
        if deferred.called is not None:
            self._on_call(deferred._replace(op=issued))
        keys = result_keys(deferred.source, len(results))
        self._keys.add(issued, [Key(key, computed=True) for key in keys])
        for handle in op.frees():
            if handle in names:
                log.drop_temporary(names.pop(handle))
        unwanted = []
        for handle, (name, array) in zip(results, issued.made(), strict=True):
            if name == handle:
                log.mark_materialized(handle)
                continue
            is_twin = handle in names or handle in self._keys.arrays
            log.add_temporary(name, array)
            names[name if is_twin else handle] = name
            unwanted += [name] * is_twin
        return unwanted

    def _upload_again(
        self, op: ops.Upload, deferred: DeferredOp
    ) -> Generator[None, None, ops.Upload]:
        uploads, buffers = self._context.uploads, []
        for buffer, pieces in zip(op.buffers, deferred.pieces, strict=True):
            buffers.append(replace(buffer, handle=next(self._context.handles)))
            sizes = (
                len(each) if isinstance(each, bytes) else each and each.size for each in pieces
            )
            self.unsent.append(buffers[-1].handle)
            upload = uploads.open(buffers[-1].handle, sum(size or 0 for size in sizes))
            for piece in pieces:
                if (data := (yield from self._deferred.read(piece))) is None:
                    raise DroppedError
                uploads.add(upload, data)
                while uploads.crowded:
                    yield
        return replace(op, buffers=buffers)

    def _keep_input(self, handle: int) -> Steps:
        """Keep a copy of array `handle`, since an op that is still skipped may need it later."""
        name, snapshotter = self._names.get(handle, handle), self._snapshotter
        if handle in self._deferred.inputs:
            return
        arrays = {name: self._keys.arrays[name]}
        while self._context.protector.repairing or not snapshotter.keep(arrays):
            yield
        if snapshotter.can_load(name):
            self._deferred.add_input(self._deferred.batches[-1], handle, name)
        else:
            self._has_all_inputs = False

    def _free(self, handles: list[int]) -> Steps:
        temporaries = self._log.temporaries
        names = [self._names.pop(handle) for handle in handles]
        for op in frees_of({name: temporaries[name] for name in names}):
            while not self._context.issue(op):
                yield
            self._keys.forget([name for name in op.handles if name not in self._log.deferred])
            for name in op.handles:
                self._log.drop_temporary(name)

    def _try(self, op: Op) -> bool:
        context = self._context
        for device_list in op.device_lists():
            if loss := context.workers.fleet.loss_at(device_list):
                raise FailureError(loss)
        if context.load.exceeds(context.load.units, throttle.LIMIT) or not context.issue(op):
            return False
        self.unsent.clear()
        return True
