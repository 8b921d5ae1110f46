"""One client under repair: it rebuilds what a loss took, and touches nothing else.

1. The arrays on the lost slice are *absent*. So are those on other slices that were being made from
   them, until their workers say that they are ready. Ops that read an absent array are held.
2. Once every op that the loss may break has ended, the log plans how to make the absent arrays
   again. What cannot be made fails at once. The rest waits for the slices that it needs.
3. The plan is issued, under the same handles, ahead of all held ops.

Another loss, or an interrupt, drops the plan and begins again at the first step.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable

from byways.base.errors import Code, Failure
from byways.protocol import instructions as ins
from byways.proxy.core.cluster.fleet import State
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.downloads import Downloads
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch import throttle
from byways.proxy.core.dispatch.scheduler import Scheduler
from byways.proxy.core.ops import ops
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Op, Run
from byways.proxy.core.ops.replay import Plan, Sources
from byways.proxy.core.recovery.damage import Repair, needed_arrays, trace
from byways.proxy.core.recovery.outages import Outages, Outcome
from byways.proxy.core.recovery.pace import weight_of
from byways.proxy.core.recovery.protector import Protector
from byways.proxy.core.recovery.stand_ins import StandIns

logger = logging.getLogger(__name__)

MAX_TRIES = 3
HARMLESS = (ops.Await, ops.Fetch, ops.Free)
_CHANGING_HANDS = Failure.data_loss("an array was lost just as it changed hands")


class Repairer:
    """Sends one client's ops to the workers, and rebuilds its arrays after a slice is lost."""

    def __init__(
        self,
        workers: Workers,
        log: Log,
        scheduler: Scheduler,
        load: throttle.Throttle,
        uploads: Uploads,
        downloads: Downloads,
        protector: Protector,
        stand_ins: StandIns,
        outages: Outages,
        fail_arrays: Callable[[set[int], Failure], None],
        wake: Callable[[], None],
    ) -> None:
        self._workers, self._log, self._scheduler, self._throttle = workers, log, scheduler, load
        self._uploads, self._downloads, self._outages = uploads, downloads, outages
        self.protector, self._stand_ins = protector, stand_ins
        self._fail_arrays, self._wake = fail_arrays, wake
        self._snapshotter, self._sidecars = protector.snapshotter, protector.sidecars
        self._pace, self._devices = protector.pace, len(workers.fleet.topology.devices)
        self.repair: Repair | None = None
        self._interrupted: tuple[int, Failure] | None = None
        """The number of the last op before the last interrupt, and the interrupt's error."""
        self._tries: dict[int, int] = {}
        """For each run, by op number, how often its slice was lost while it was running."""
        self._given_up: dict[int, Failure] = {}
        self._placements = 0

    # Issuing ops.

    def issue(self, op: Op) -> bool:
        if self._outages.paused and not isinstance(op, HARMLESS):
            return False
        protector = self.protector
        if (
            protector.uncommitted
            and not isinstance(op, ops.Await)
            and protector.is_uncommitted(op.reads())
        ):
            return False
        if type(op) is ops.Adopt and not self._outages.can_adopt(op):
            return False
        if type(op) is ops.ColocatedCall and (check := self._sidecars.check_before(op)):
            if self.repair is None:
                self._sidecars.redo.add(check)
                self._begin(Repair(None))
            return False
        if (repair := self.repair) is not None and not repair.issued:
            if repair.steps and not isinstance(op, ops.Await | ops.Fetch):
                return False
            if isinstance(op, ops.ColocatedCall | ops.DropFunction) and (
                repair.inspecting or self._log.at_risk or self._sidecars.must_wait(op, repair.lost)
            ):
                return False
            if not self._log.absent.isdisjoint(op.reads()):
                return not repair.steps and self._stand_ins.issue(op)
        return self._issue(op, watched=False)

    def _issue(self, op: Op, watched: bool) -> bool:
        if type(op) is Run:
            return self._run(op, watched)
        if type(op) is ops.Upload:
            issued = self._upload(op)
        elif type(op) is ops.Load:
            self._snapshotter.load(op, op.handle, range(len(op.array.shard_shapes)))
            issued = True
        else:
            issued = self._scheduler.issue(op)
        if issued:
            self.protector.note(op)
        return issued

    def _run(self, op: Run, watched: bool) -> bool:
        runs, load, program = self._scheduler.runs, self._throttle, op.program
        if watched and load.exceeds(load.units, throttle.LIMIT):
            return False
        seconds, device_list = runs.seconds.get(program.number), program.device_list
        total = seconds and seconds * (op.fused_loop.length if op.fused_loop else 1)
        weight = weight_of(total, len(device_list.devices) / self._devices)
        load.new_array_weight += weight
        if not runs.run(op, watched or seconds is None):
            load.new_array_weight -= weight
            return False
        self._pace.work(device_list, total or 0.0)
        if program.signature.impure:
            self.protector.note(op)
        else:
            self._pace.count(1 + len(op.results))
        return True

    def _upload(self, op: ops.Upload) -> bool:
        uploads = self._uploads
        # In a replay, the first attempt may still be on its way to the hosts that survive.
        if self.repair and any(uploads.is_being_sent(buffer.handle) for buffer in op.buffers):
            return False
        size = 0
        for buffer in op.buffers:
            uploads.keep(buffer.handle)
            size += buffer.size or 0
        if issued := self._scheduler.issue(op):
            self._pace.count(0, size)
        return issued

    # Finding what a loss took.

    def lose(self, index: int, by_fault: bool) -> None:
        """Begin to rebuild the arrays of the lost slice `index`.

        Call this before failing the replies that its workers still owe. `by_fault` is False for a
        preemption or a suspension, for which no program is to blame.
        """
        if by_fault:
            self._blame(index)
        self._sidecars.lose(index)
        self.protector.lose(index)
        self._downloads.forget_lost_reads()
        repair = self.repair or Repair(index)
        repair.slice, repair.lost = index, repair.lost | 1 << index
        self._survey(repair, 1 << index)

    def give_up(self, index: int, error: Failure, lost: dict[int, Array], awaited: bool) -> None:
        """Note that a slice is lost for good, and with it the arrays in `lost`.

        `awaited` is True if the proxy had waited for a replacement, and False if the slice was
        removed on purpose.
        """
        self.protector.lose(index)
        if (repair := self.repair) is not None:
            if lost or repair.slice == index:
                repair.slice = index
                repair.outcome.fail(error, lost)
            repair.lost |= 1 << index
            self._survey(repair, 1 << index)
        # No repair had begun, since none of the lost arrays had been made yet.
        elif awaited and lost:
            self._outages.on_repair(self._workers.session, index, Outcome(0, error, lost))

    def interrupt(self, error: Failure) -> None:
        """Note that the client was interrupted, so that no repair restarts a cancelled run.

        A lost array that needs such a run fails with `error` instead.
        """
        self._interrupted = max((op.number for op in self._log.history), default=0), error
        if (repair := self.repair) is not None:
            if repair.redone or repair.remade:
                self.protector.lose(None)
                self._survey(repair, 0)
            repair.plan_due = True

    def reconsider(self) -> None:
        """Have a waiting repair plan again, since a slice has just been given workers."""
        if self.repair is not None and not self.repair.issued:
            self.repair.plan_due = True

    def _begin(self, repair: Repair) -> None:
        self.repair, self.protector.repairing = repair, True
        self._wake()

    def _survey(self, repair: Repair, lost: int) -> None:
        """Mark the arrays and ops that the loss of the slices in the mask `lost` may have reached.

        Surviving workers are then asked which of the marked arrays they still have.
        """
        log, workers = self._log, self._workers
        self._drop_plan(repair)
        doubtful, at_risk = trace(log, repair)
        arrays = needed_arrays(log, self._snapshotter)
        asked = {q.subject.number for q in workers.open_queries() if type(q.subject) is ops.Fetch}
        for number in at_risk:
            op = log.pending[number]
            # A staged fetch has no query. It is safe unless its own worker is lost.
            staged = type(op) is ops.Fetch and number not in asked
            if not staged:
                log.mark_at_risk(op)
            elif type(op) is ops.Fetch and self._downloads.is_stranded(op.buffer):
                log.mark_broken(op)
        gone = {h for h, array in arrays.items() if array.device_list.mask & lost}
        gone |= log.absent - repair.unconfirmed
        suspects = ((doubtful | repair.unconfirmed) & arrays.keys()) - gone
        log.mark_absent(gone | suspects)
        if self.repair is None and not (
            log.absent or log.at_risk or log.broken or self._sidecars.needs_replay
        ):
            return
        repair.unconfirmed = suspects
        repair.attempt = attempt = repair.attempt + 1
        repair.inspecting = repair.plan_due = True
        self._begin(repair)

        def inspected(failures: dict[int, Failure]) -> None:
            if repair.attempt == attempt:
                ready, repair.unconfirmed = suspects - failures.keys(), set()
                log.mark_present(ready)
                log.known_to_have_run(ready)
                repair.inspecting = False
                self._wake()

        workers.inspect([(h, arrays[h].device_list) for h in sorted(suspects)], inspected)

    def _drop_plan(self, repair: Repair) -> None:
        for op in repair.steps:  # The plan's last steps unload what its earlier steps loaded.
            if isinstance(op, ops.Unload | ops.DropFunction):
                self._scheduler.issue(op)
        self._free(repair.temporaries)
        repair.steps.clear()
        repair.temporaries, repair.issued, self.protector.replaying = set(), False, False

    def _free(self, handles: Iterable[int]) -> None:
        if stale := sorted(handles):
            workers = self._workers
            workers.post_later(workers.fleet.in_use(), ins.Free(workers.session, stale))

    def _blame(self, index: int) -> None:
        """Count a loss of slice `index` against the program run that was being replayed there.

        That is the oldest unfinished run on the slice. After `MAX_TRIES` losses it is not tried
        again, since it is probably what crashes the workers.
        """
        placements, self._placements = self._placements, self._outages.placements
        if self.repair is None or placements == self._placements:
            return
        for run in self._log.pending.values():
            if type(run) is Run and run.program.device_list.mask >> index & 1:
                tries = self._tries[run.number] = self._tries.get(run.number, 1) + 1
                if tries >= MAX_TRIES:
                    error = self._given_up[run.number] = Failure.data_loss(
                        f"{run.program.signature.name} is not tried again: slice {index} was lost "
                        f"each of the {MAX_TRIES} times that it ran. It may take more memory than "
                        "a host has, or crash XLA: read the workers' logs"
                    )
                    logger.error(error.message)
                return

    # Rebuilding what a loss took.

    def advance(self) -> None:
        """Move the repair on as far as it can go. Call this between requests."""
        repair, log = self.repair, self._log
        assert repair is not None
        if repair.inspecting or log.at_risk:
            return
        if repair.awaited_ops and repair.awaited_ops.isdisjoint(log.pending):
            repair.awaited_ops, repair.plan_due = set(), True
        if repair.plan_due and not (repair.steps or repair.issued):
            self._plan(repair)
        while repair.steps and not self._outages.paused:
            if not self._issue(op := repair.steps[0], watched=True):
                return
            repair.steps.popleft()
            repair.redone.add(op.number)
            repair.remade.update(op.writes())
            self._sidecars.redo.discard(op.number)
        if self.protector.replaying and not repair.steps:
            self._await_results(repair)
        elif repair.issued and repair.redone.isdisjoint(log.pending):
            self._finish(repair)

    def _plan(self, repair: Repair) -> None:
        log, fleet, snapshotter = self._log, self._workers.fleet, self._snapshotter
        repair.plan_due = False
        self._sidecars.take_stock()
        for results in self.protector.uncommitted.values():
            if not log.absent.isdisjoint(results):  # The results of one run must stay together.
                snapshotter.drop(results)
        loadable = {
            handle: each.array
            for handle, each in snapshotter.by_handle.items()
            if snapshotter.can_load(handle) and not fleet.loss_at(each.array.device_list)
        }
        have_run = log.known_to_have_run() if self._interrupted else set()
        sources = Sources(
            loadable,
            snapshotter.failure_of,
            lambda op: self._obstacle(op, have_run),
            self._sidecars.links(),
        )
        plan = log.materialize(self._sidecars.redo, sources)
        if self._fail(plan, repair):
            return self._plan(repair)
        repair.awaited_ops = {op.number for op in plan.steps} & log.pending.keys()
        masks = {each.mask for op in plan.steps for each in op.device_lists()}
        awaited = fleet.mask_of(State.WAITING)
        if repair.awaited_ops or any(mask & awaited for mask in masks):
            return
        self.protector.recordings.note_ended(log.broken)
        self._free(log.absent)
        self._stand_ins.postponed.clear()
        repair.steps = deque(self._sidecars.prepare(plan.steps))
        repair.temporaries, self.protector.replaying = plan.temporaries, True
        runs = (op for op in plan.steps if type(op) is Run)
        repair.outcome.calls += sum(op.calls for op in runs)

    def _obstacle(self, op: Op, have_run: set[int]) -> Failure | None:
        for device_list in op.device_lists():
            if loss := self._workers.fleet.loss_at(device_list):
                return loss.met_by(op.program.signature.name if type(op) is Run else None)
        if type(op) is ops.ColocatedCall:
            return self._sidecars.obstacle(op)
        if type(op) is ops.Adopt:
            lost = (h for h in op.handles if h in self._snapshotter.unprotected)
            return next(map(self._snapshotter.failure_of, lost), _CHANGING_HANDS)
        if type(op) is not Run:
            return None
        for snapshot in map(self._snapshotter.by_handle.get, op.results):
            if snapshot is not None and snapshot.failure is not None:
                return snapshot.failure
        if self._interrupted and op.number <= self._interrupted[0] and op.number not in have_run:
            return self._interrupted[1]
        signature = op.program.signature
        if signature.impure and op.number not in self.protector.uncommitted:
            return Failure.data_loss(
                f"an array cannot be rebuilt: {signature.name} would not give the same results "
                "again, and they had no safe copy. Restore a checkpoint"
            )
        return self._given_up.get(op.number)

    def _fail(self, plan: Plan, repair: Repair) -> bool:
        """Fail the arrays and ops that `plan` has found no way to rebuild.

        Returns whether any array failed, in which case the caller must plan again.
        """
        log, by_failure = self._log, dict[Failure, set[int]]()
        self._note_losses(repair, plan.failed_arrays)
        for op, failure in plan.failed_ops:
            if failure.code == Code.DATA_LOSS:
                repair.outcome.fail(failure, {})
            self._sidecars.fail(op, failure)
            if op.number in log.broken:
                self._scheduler.cancel(op, failure)
        for handle, failure in plan.failed_arrays.items():
            by_failure.setdefault(failure, set()).add(handle)
        for failure, handles in by_failure.items():
            self._fail_arrays(handles, failure)
        return bool(by_failure)

    def _note_losses(self, repair: Repair, failures: dict[int, Failure]) -> None:
        """Record in the repair's outcome the arrays that have failed with `DATA_LOSS`.

        An array with an error of its own, or from an interrupt, is not a failure of the repair.
        """
        live = dict(self._log.live()) if failures else {}
        for handle, failure in failures.items():
            if failure.code == Code.DATA_LOSS:
                repair.outcome.fail(failure, {handle: live[handle]} if handle in live else {})

    def _await_results(self, repair: Repair) -> None:
        log, attempt = self._log, repair.attempt
        arrays = needed_arrays(log, self._snapshotter)
        remade = [(h, arrays[h].device_list) for h in sorted(log.absent & arrays.keys())]
        log.mark_present(log.absent)
        repair.temporaries, repair.issued, self.protector.replaying = set(), True, False
        repair.inspecting = True

        def ready(failures: dict[int, Failure]) -> None:
            if repair.attempt == attempt:
                repair.inspecting = False
                self._note_losses(repair, failures)
            self._wake()

        self._workers.inspect(remade, ready)

    def _finish(self, repair: Repair) -> None:
        self.repair, self.protector.repairing = None, False
        self._tries.clear()
        self._pace.count(1)
        self._report(repair)
        self._wake()

    def _report(self, repair: Repair) -> None:
        if repair.slice is not None:
            self._outages.on_repair(self._workers.session, repair.slice, repair.outcome)

    def close(self) -> None:
        self._snapshotter.close()
        # The client may be leaving because of the failure, so report it now.
        if self.repair is not None and self.repair.outcome.failure:
            self._report(self.repair)
