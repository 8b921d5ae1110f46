"""Fails a client's arrays, and the unsent ops that need them, after a lost slice or interrupt."""

from collections.abc import Callable

from byways.base.errors import Failure
from byways.proxy.core.dispatch.scheduler import Scheduler
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Free, Op, Run
from byways.proxy.core.ops.table import Table


class Failures:
    """Marks a client's arrays as failed, and cancels the ops not yet sent that depend on them."""

    def __init__(self, table: Table, log: Log, scheduler: Scheduler) -> None:
        self._table, self._log, self._scheduler = table, log, scheduler
        self.before: Callable[[Callable[[int, Array], bool], Failure], None] = lambda *_: None
        """Called before arrays fail, with a predicate that picks them out, and with the error."""

    def fail_slice(self, index: int, error: Failure) -> dict[int, Array]:
        """Fail the arrays and unsent ops that need slice `index`, and return those arrays."""

        def needs_it(op: Op) -> bool:
            return any(device_list.mask >> index & 1 for device_list in op.device_lists())

        self.before(lambda _, array: bool(array.device_list.mask >> index & 1), error)
        arrays = dict(self._table.arrays())
        self._table.lose(index, error, self._withdraw(needs_it, error))
        return {h: array for h, array in arrays.items() if self._table.entries[h] is not array}

    def fail_runs(self, error: Failure) -> None:
        self.before(lambda *_: False, error)
        self.fail_arrays(self._withdraw(lambda op: type(op) is Run, error), error)

    def fail_arrays(self, handles: set[int], error: Failure) -> None:
        """Fail arrays that were lost or never made, and the unsent ops that depend on them."""
        self.before(lambda handle, _: handle in handles, error)
        handles |= self._withdraw(lambda op: not handles.isdisjoint(op.reads()), error)
        self._table.drop([handle for handle, _ in self._table.arrays() if handle in handles], error)

    def _withdraw(self, doomed: Callable[[Op], bool], error: Failure) -> set[int]:
        """Fail the unsent ops for which `doomed` is true, and the ops that depend on them.

        Returns the handles of the arrays that those ops would have made.
        """
        unmade: set[int] = set()
        for op in self._log.withdraw(doomed):
            self._scheduler.cancel(op, error)
            unmade.update(op.writes())
            if isinstance(op, Run) and (donated := op.frees()):
                self._log.append(Free(None, op.program.device_list, donated))
        return unmade
