"""Fuses the runs of a tight loop, each of which feeds the next, into one op.

Workers still run the executable once for each run, so values are the same. So are errors, since any
run's error would have reached the last run. Fusing saves the work between two runs.
"""

import math
from collections.abc import Callable

import msgspec

from byways.ifrt.dtypes import BY_NAME
from byways.protocol.programs import FusedLoop, Signature
from byways.proxy.core.ops.ops import Free, Op, Run

MIN_STREAK = 32
MAX_LENGTH = 64
SHARE = 8
"""Limits the runs that are delayed, to be sent as one op, to 1/`SHARE` of the loop's runs so far.

Workers thus have earlier runs to work on meanwhile, and devices hardly idle.
"""
MAX_RESULT_BYTES = 1 << 20
"""Runs whose results are larger than this are not fused.

They are too slow to gain from it, and a fused loop keeps its first arguments in memory.
"""


def _can_fuse(signature: Signature) -> bool:
    sizes = (math.prod(slot.shape) * BY_NAME[slot.dtype].itemsize for slot in signature.results)
    return not signature.callbacks and sum(sizes) <= MAX_RESULT_BYTES


class FusedLoops:
    """Detects a tight loop among one client's runs, and delays its runs in order to fuse them."""

    def __init__(self, pass_on: Callable[[Op], None]) -> None:
        self._pass_on = pass_on
        self.enabled, self.forbidden = True, False
        self._program: object = None
        self._streak = 0
        self.waiting: list[Run] = []
        self._feeds: list[tuple[int, int]] = []
        self._involved: set[int] = set()
        self._freed: list[Free] = []

    def add(self, run: Run) -> None:
        if run.program is not self._program or run.waiter is not None or run.kept:
            self.end()
            self._program = run.program
            return self._pass_on(run)
        self._streak = streak = self._streak + 1
        if streak <= MIN_STREAK:
            allowed = self.enabled and not self.forbidden
            if streak == MIN_STREAK and not (allowed and _can_fuse(run.program.signature)):
                self._streak = 0
            return self._pass_on(run)
        waiting = self.waiting
        if waiting and len(waiting) < min(streak // SHARE, MAX_LENGTH):
            if not self._follows(waiting[-1], run):
                self.end()
                return self._pass_on(run)
        else:
            self.release()
            self._involved.update(run.arguments)
        self._involved.update(run.results)
        self.waiting.append(run)

    def free(self, op: Free) -> None:
        if self._involved.issuperset(op.handles):
            self._freed.append(op)
        else:  # Later runs may need the memory that this op frees.
            self.release()
            self._pass_on(op)

    def catch_up(self) -> None:
        """Pass on the runs that wait to be fused. This is called on a timer.

        If only one run has come since the last call, the loop is not tight, and fusing stops.
        """
        self.end() if len(self.waiting) == 1 else self.release()

    def end(self) -> None:
        self._streak = 0
        if self.waiting:
            self.release()

    def release(self) -> None:
        for op in self.take():
            self._pass_on(op)

    def take(self) -> list[Op]:
        """Remove and return the delayed `Run` and `Free` ops, with runs merged where possible.

        A run whose results have all been freed is fused with the next run.
        """
        runs, frees, self.waiting, self._freed = self.waiting, self._freed, [], []
        self._involved.clear()
        gone = {handle for op in frees for handle in op.handles}
        if runs and runs[0].program.signature.donated:
            gone.update(handle for run in runs for handle in run.frees())
        ops: list[Op] = []
        unmade: set[int] = set()
        first = 0
        for at, run in enumerate(runs):
            if run is not runs[-1] and gone.issuperset(run.results):
                unmade.update(run.results)
                continue
            if at > first:
                fused_loop = FusedLoop(at - first + 1, self._feeds)
                run = msgspec.structs.replace(
                    runs[first], results=run.results, fused_loop=fused_loop
                )
            ops.append(run)
            first = at + 1
        for op in frees:
            if handles := [handle for handle in op.handles if handle not in unmade]:
                ops.append(Free(None, op.device_list, handles))
        return ops

    def _follows(self, last: Run, run: Run) -> bool:
        """Whether `run` has the arguments of `last`, except for some that are results of `last`."""
        if len(self.waiting) == 1:
            results = {handle: index for index, handle in enumerate(last.results)}
            self._feeds = [(at, results[h]) for at, h in enumerate(run.arguments) if h in results]
        expected = last.arguments[:]
        for argument, result in self._feeds:
            expected[argument] = last.results[result]
        return bool(self._feeds) and run.arguments == expected
