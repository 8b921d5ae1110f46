"""Sends compiled XLA programs to the hosts that run them together, and starts their runs."""

import functools

from byways.protocol import instructions as ins
from byways.protocol import reports
from byways.proxy.core.cluster.queries import Listener
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch import throttle
from byways.proxy.core.dispatch.gangs import Gang, Gangs
from byways.proxy.core.dispatch.prefetch import Prefetcher
from byways.proxy.core.dispatch.shares import Account, TimedRuns
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import BoundProgram, Run, Unload
from byways.proxy.core.ops.reply_queue import ReplyQueue
from byways.proxy.core.services.callbacks import Callbacks


class Runs:
    """Sends one client's `Run` and `Unload` ops to workers, and loads each program where needed."""

    def __init__(
        self,
        workers: Workers,
        log: Log,
        load: throttle.Throttle,
        reply_queue: ReplyQueue,
        uploads: Uploads,
        gangs: Gangs,
        callbacks: Callbacks,
    ) -> None:
        self._workers, self._throttle, self._reply_queue = workers, load, reply_queue
        self._uploads, self._gangs, self._callbacks = uploads, gangs, callbacks
        self._log, self.prefetcher = log, Prefetcher(workers)
        self._loaded: dict[int, Gang] = {}
        self._calling: dict[int, set[int]] = {}
        """For each program with host callbacks, the op numbers of its pending runs.

        The set also has 0 until the program is unloaded. Once it is empty, the plugin can forget
        the callbacks.
        """
        self.seconds: dict[int, float] = {}
        """How long each program's last reported run took."""
        self.account: Account | None = None
        """The client's use of device time, while clients take turns on the devices, else None."""

    def run(self, op: Run, watched: bool = False) -> bool:
        program, workers, load = op.program, self._workers, self._throttle
        gang = self._loaded.get(program.number)
        if (gang is None or not gang.open) and (gang := self._load(program)) is None:
            return False
        end: Listener = self.end
        # No run waits for its turn while the throttle is lenient: a paused client may be stuck
        # holding the GIL, which its host callback needs.
        if (account := self.account) is not None and not load.lenient:
            estimate = account.estimate(program.number, self.seconds.get(program.number))
            if not account.may_run(program.device_list, estimate):
                return False
            if runs := account.charge(program.device_list, estimate, watched):
                watched, end = True, functools.partial(self._settle, account, runs)
        count = op.calls
        gang.launches += count
        gang.last_used = next(workers.numbers)
        gang.unmarked += count + load.new_array_weight
        load.new_array_weight = query = 0
        calls_back = program.signature.callbacks
        if op.waiter is not None or calls_back or watched or gang.unmarked >= throttle.MARK:
            self._log.begin(op)
            query, gang.unmarked = load.mark(gang.host_slots, gang.unmarked, op, end), 0
            if calls_back:
                self._calling.setdefault(program.number, {0}).add(op.number)
        launch = ins.Launch(
            workers.session,
            gang.number,
            program.number,
            gang.launches,
            op.arguments,
            op.results,
            op.kept,
            query,
            op.fused_loop,
        )
        awaited = op.waiter is not None or calls_back
        (workers.post if awaited else workers.post_soon)(gang.host_slots, launch)
        if (prefetcher := self.prefetcher).wanted:
            prefetcher.ask_after(op)
        prefetcher.last = op
        return True

    def run_unlogged(
        self, program: BoundProgram, argument: int, result: int, subject: object, then: Listener
    ) -> None:
        """Run a program for the proxy itself, such as one step of a device-to-device copy.

        `then` gets `subject` and the outcome. `Gangs.gang_for` must already have succeeded for the
        program's devices.
        """
        workers, gang = self._workers, self._loaded.get(program.number)
        if gang is None or not gang.open:
            gang = self._load(program)
            assert gang is not None
        gang.launches += 1
        gang.last_used = next(workers.numbers)
        query = self._throttle.mark(gang.host_slots, 1, subject, then)
        scope = workers.session, gang.number, program.number
        launch = ins.Launch(*scope, gang.launches, [argument], [result], [], query)
        workers.post(gang.host_slots, launch)

    def unload(self, op: Unload) -> None:
        number, workers = op.program.number, self._workers
        if (gang := self._loaded.pop(number, None)) is not None and gang.open:
            workers.post(gang.host_slots, ins.Unload(workers.session, gang.number, number))
        self.seconds.pop(number, None)
        self.prefetcher.forget(number)
        if self.account is not None:
            self.account.forget(number)
        self._release_callbacks(op.program, 0)

    def _load(self, program: BoundProgram) -> Gang | None:
        if (gang := self._gangs.gang_for(program.device_list)) is not None:
            self._loaded[program.number], session = gang, self._workers.session
            transfer = self._uploads.send(program.binary, gang.host_slots)
            load = ins.Load(session, gang.number, program.number, program.signature, transfer)
            self._workers.post(gang.host_slots, load)
        return gang

    def _settle(self, account: Account, runs: TimedRuns, op: Run, outcome: object) -> None:
        account.settle(runs, outcome.busy if type(outcome) is reports.Done else None)
        if type(outcome) is reports.Done and op.program.number in self._loaded:
            account.note_run(op.program.number, outcome.seconds)
        self.end(op, outcome)

    def end(self, op: Run, outcome: object) -> None:
        if type(outcome) is reports.Done and op.program.number in self._loaded:
            self.seconds[op.program.number] = outcome.seconds
        if self._log.breaks(op, outcome):
            return
        self._log.finish(op)
        self._release_callbacks(op.program, op.number)
        self._reply_queue.settle(op.waiter, outcome)

    def _release_callbacks(self, program: BoundProgram, user: int) -> None:
        """Note that a run, or the loaded program itself, no longer needs the host callbacks.

        `user` is the run's op number, or 0 for the program. Once no user is left, the client's
        plugin is told to forget the callbacks.
        """
        if program.signature.callbacks:
            users = self._calling.get(program.number, {0})
            users.discard(user)
            if not users:
                self._calling.pop(program.number, None)
                self._callbacks.forget(program.number)
