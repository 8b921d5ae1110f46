"""Issues the ops that save and restore checkpoints, and that start and stop traces."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from byways.base.errors import Code, Failure
from byways.protocol import reports, storage
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import DropTrace, Op, Restore, Save, ToggleTrace
from byways.proxy.core.ops.reply_queue import ReplyQueue


@dataclass(slots=True, eq=False)
class _Round:
    """One step of an op on several hosts. It ends only once every host has answered or is lost."""

    op: Op
    host_slots: list[HostSlot]
    then: Callable[["_Round"], None]
    queries: dict[HostSlot, int] = field(default_factory=dict)
    failure: Failure | None = None


class Storage:
    """Sends one client's checkpoint and trace ops to workers, and collects their answers."""

    def __init__(self, workers: Workers, log: Log, reply_queue: ReplyQueue) -> None:
        self._workers, self._log, self._reply_queue = workers, log, reply_queue
        self.tracing: dict[int, list[HostSlot]] = {}
        self.checksums: dict[int, dict[int, dict[int, int]]] | None = None
        """The checksums of what each checkpoint restore read, by op number, host and array handle.

        They show whether a restore that is repeated reads the same bytes. None without `--repair`.
        """
        self.restored: set[int] = set()
        """The op numbers of the restores that succeeded. A rerun must read the same bytes."""
        self._committing: set[int] = set()
        """The op numbers of the saves that have begun to write their metadata.

        If a lost slice makes such a save run again, it may overwrite the checkpoint, which is its
        own.
        """

    def save(self, op: Save) -> None:
        """Issue a save: the hosts write their chunks, and then one host writes the metadata."""
        own, host_slot = op.number in self._committing, self._workers.host_slot
        shares = {host_slot(host): (share, own) for host, share in op.shares.items()}
        self._begin(op, storage.Save, shares, self._commit)

    def cancel_save(self, op: Save, error: Failure) -> None:
        self._committing.discard(op.number)
        self._reply_queue.settle(op.waiter, error)

    def _commit(self, written: _Round) -> None:
        op, alive = (
            written.op,
            [host_slot for host_slot in written.host_slots if not host_slot.lost],
        )
        assert isinstance(op, Save)
        if written.failure is None and written.host_slots and not alive:
            text = "every slice of a save was lost before it was complete"
            written.failure = Failure.data_loss(text)
        if written.failure is not None:
            return self._settle(written)
        self._committing.add(op.number)
        self._begin(op, storage.Commit, dict.fromkeys(alive[:1], (op.arrays,)), self._settle)

    def restore(self, op: Restore) -> None:
        number, expected = 0, {}
        if self.checksums is not None and op.number in self.restored:
            expected = {host: self.checksums[op.number].get(host, {}) for host in op.shares}
        elif self.checksums is not None:
            self.checksums.setdefault(number := op.number, {})
        shares = {
            self._workers.host_slot(host): (share, number, expected.get(host))
            for host, share in op.shares.items()
        }
        self._begin(op, storage.Restore, shares, self._settle)

    def hear_checksums(self, host: int, report: reports.Checksums) -> None:
        if self.checksums is not None and report.op in self.checksums:
            self.checksums[report.op].setdefault(host, {}).update(report.values)

    def keep_only(self, ops: set[int]) -> None:
        self.checksums = {n: each for n, each in (self.checksums or {}).items() if n in ops}
        self.restored &= ops

    def toggle_trace(self, op: ToggleTrace) -> None:
        trace, fleet = op.trace, self._workers.fleet
        if trace.number in self.tracing:
            # Elastic clients stop the trace after a loss, and get the surviving hosts' traces.
            alive = [
                host_slot for host_slot in self.tracing.pop(trace.number) if not host_slot.lost
            ]
            stops = dict.fromkeys(alive, (trace.number,))
            return self._begin(op, storage.StopTrace, stops, self._settle)
        hosts = [
            host for host, host_slot in enumerate(fleet.host_slots) if host_slot.wire is not None
        ]
        hosts = hosts or [
            host for host, host_slot in enumerate(fleet.host_slots) if not host_slot.lost
        ]
        if not hosts:
            nobody = fleet.slices[0].loss or Failure.of(Code.UNAVAILABLE, "no host to trace")
            return self._reply_queue.settle(op.waiter, nobody)
        host_slots = self.tracing[trace.number] = list(
            map(self._workers.host_slot, hosts[: trace.max_hosts])
        )
        starts = {
            host_slot: (
                trace.number,
                trace.folder,
                f"slice{host_slot.slice}-host{host_slot.host_in_slice}",
                trace.host_level,
                trace.seconds,
            )
            for host_slot in host_slots
        }
        self._begin(op, storage.StartTrace, starts, self._started)

    def _started(self, start: _Round) -> None:
        assert isinstance(start.op, ToggleTrace)
        if start.failure is not None:
            self.drop_trace(DropTrace(None, start.op.trace.number))
        self._settle(start)

    def drop_trace(self, op: DropTrace) -> None:
        stop = storage.StopTrace(self._workers.session, 0, op.trace)
        self._workers.post(self.tracing.pop(op.trace, ()), stop)

    def _begin(
        self,
        op: Op,
        kind: type[storage.Instruction],
        fields: dict[HostSlot, Any],
        then: Callable[[_Round], None],
    ) -> None:
        """Send an instruction of type `kind` to each host in `fields`. Call `then` once all answer.

        `fields` maps each host to the arguments for `kind` that follow `session` and `query`.
        """
        workers, round_ = self._workers, _Round(op, list(fields), then)
        if kind is not storage.Commit:  # A commit is the second round of its save.
            self._log.begin(op)
        for host_slot, rest in fields.items():
            query = round_.queries[host_slot] = workers.ask(
                [host_slot], (round_, host_slot), self._answered
            )
            workers.post([host_slot], kind(workers.session, query, *rest))
        if not fields:
            then(round_)

    def _answered(self, subject: tuple[_Round, HostSlot], answer: object) -> None:
        round_, host_slot = subject
        del round_.queries[host_slot]
        if isinstance(answer, Failure) and round_.failure is None:
            round_.failure = answer
            for other, query in round_.queries.items():
                self._workers.post([other], storage.Abandon(self._workers.session, query, answer))
        if not round_.queries:
            round_.then(round_)

    def _settle(self, round_: _Round) -> None:
        op, failure = round_.op, round_.failure
        if self._log.breaks(op, failure):
            return
        if failure is None and op.number in (self.checksums or ()):
            self.restored.add(op.number)
        self._committing.discard(op.number)
        self._log.finish(op)
        self._reply_queue.settle(op.waiter, failure)
