"""Asks workers for a run's small results at launch, if the client fetched the previous run's.

A loop that fetches after every call then costs its workers one message a step. An early request is
not an op: its answer is only kept for the `Fetch` op that is expected to follow.
"""

from dataclasses import dataclass

from byways.base.errors import Failure
from byways.protocol import instructions as ins
from byways.protocol import reports
from byways.proxy.core.cluster.queries import Listener
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.ops.ops import Fetch, Run

_MAX_SHARDS = 16

_Shard = tuple[int, int, int]
"""Identifies a shard of a program's result.

It holds the result's index, a host, and the shard's index among the result's shards on that host.
"""


@dataclass(slots=True, eq=False)
class _Early:
    shard: _Shard
    query: int = 0
    answer: reports.Fetched | Failure | None = None


def _keep(early: _Early, answer: reports.Fetched | Failure) -> None:
    early.answer = answer


class Prefetcher:
    """Learns which small results a client fetches after each program, and asks for them early."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.last: Run | None = None
        """The run that was issued last."""
        self.wanted: dict[int, set[_Shard]] = {}
        """For each program, the result shards that the client fetched right after its last run."""
        self._early: dict[tuple[int, int, int], _Early] = {}
        """The early requests for the last run's shards that no `Fetch` op has used yet.

        The key is the array's handle, the host, and the shard's position there.
        """

    def ask_after(self, run: Run) -> None:
        """Ask for the shards of `run` that the client is expected to fetch.

        Call this after posting the launch, and before setting `last`. It can be skipped while
        `wanted` is empty.
        """
        workers = self._workers
        if self._early:
            assert self.last is not None
            unused, self._early = {each.shard for each in self._early.values()}, {}
            if rest := self.wanted.pop(self.last.program.number) - unused:
                self.wanted[self.last.program.number] = rest
        for shard in self.wanted.get(run.program.number, ()):
            index, host, position = shard
            if handle := run.results[index]:
                early = self._early[handle, host, position] = _Early(shard)
                host_slots = [workers.host_slot(host)]
                early.query = workers.ask(host_slots, early, _keep)
                fetch = ins.Fetch(workers.session, early.query, handle, None, 0, position)
                workers.post(host_slots, fetch)

    def serve(self, op: Fetch, listener: Listener) -> bool:
        """Pass the answer to `listener`, now or when it comes, if `op`'s shard was asked for early.

        Returns False if the caller has to ask the worker itself.
        """
        if op.staged or op.strides is not None or (run := self.last) is None:
            return False
        host = op.device_list.host_of[0]
        if (early := self._early.pop((op.handle, host, op.position), None)) is None:
            if op.handle in run.results:
                shards = self.wanted.setdefault(run.program.number, set())
                if len(shards) < _MAX_SHARDS:
                    shards.add((run.results.index(op.handle), host, op.position))
            return False
        if early.answer is None:
            self._workers.redirect(early.query, op, listener)
        elif isinstance(early.answer, Failure):  # A repair may have made the array since.
            return False
        else:
            listener(op, early.answer)
        return True

    def forget(self, program: int) -> None:
        self.wanted.pop(program, None)
        if self.last is not None and self.last.program.number == program:
            self.last, self._early = None, {}
