"""Runs the programs that one client sends to one list of devices, in the order that they come.

Each host of those devices has a `Lane` for them. Its `LaneState` chooses the next step, such as to
connect to the other hosts, launch or fail a run. Its `Formation` takes the steps that can block.
"""

import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from byways.base.errors import Failure
from byways.protocol.instructions import Entry, Form, Resume, Verdict
from byways.protocol.reports import Done, Halted, Vote
from byways.worker.buffers.blocks import Block, when_all_settled
from byways.worker.execution import lane_events as ev
from byways.worker.execution.formation import Formation
from byways.worker.execution.lane_state import GATHERING, OVER, RUNNING, LaneState
from byways.worker.execution.programs import HostRun
from byways.worker.host import Host
from byways.worker.services.launch_order import COLLECTIVES, OUTGOING
from byways.worker.thread_pools import ThreadPools


class Lane:
    """This host's queue of the runs that one client makes on one list of devices.

    The thread that follows the proxy's instructions calls the public methods, so they never wait.
    """

    def __init__(self, host: Host, thread_pools: ThreadPools, form: Form) -> None:
        self._host, self._thread_pools, self._form = host, thread_pools, form
        self.host_slots = frozenset(form.host_slots)
        own_rank = form.hosts.index(host.number)
        own = [index for rank, index in form.members if rank == own_rank]
        self.devices, self.is_first = len(own), not own_rank
        # On an accelerator, only a new formation aborts the collectives of a host's own devices.
        self.gates_collectives = len(form.host_slots) > 1 or (
            host.platform.ordered and len(own) > 1
        )
        self.shares_client = len(form.members) == 1 or not host.platform.disposable
        self._resources = own + [COLLECTIVES] * (len(form.members) > 1)
        self._ordered = host.platform.ordered
        self.state = LaneState(len(form.host_slots), host.platform.in_flight)
        self.formation: Formation | None = None
        self._closing: list[Block] = []
        """An event for each discarded `Formation` whose runs may still occupy an accelerator.

        It fires when they no longer do. A new formation waits for all of these before it connects.
        """
        self._events: deque[ev.Event] = deque()
        self._handling = threading.Lock()
        self._watched = self._guarded = 0
        self._recent: deque[tuple[set[int], frozenset[int]]] = deque(
            maxlen=host.platform.in_flight - 1
        )
        """For each run that may still be in flight: its results' ids, and a set of run numbers.

        The set has the run's own number, and those of the recent runs that it depends on.
        """

    @property
    def over(self) -> bool:
        return self.state.phase is OVER

    def trace(self, run: HostRun, arguments: list[int], results: list[int]) -> None:
        """Set `run.needs` to the numbers of the recent runs whose results `run` depends on.

        `arguments` and `results` are the ids of the run's arrays. Only runs that may still be in
        flight count as recent.
        """
        oldest = min((max(launches) for _, launches in self._recent), default=0)
        used = (launches for made, launches in self._recent if not made.isdisjoint(arguments))
        run.needs = frozenset(each for launches in used for each in launches if each >= oldest)
        self._recent.append((set(results), run.needs | {run.launch}))

    def submit(self, run: HostRun, awaited: list[Block]) -> None:
        """Queue a run, which starts only once everything in `awaited` is ready or has failed.

        `awaited` has the run's code and arguments that are not ready yet. It leaves out the results
        of this lane's earlier runs, which come first anyway.
        """
        # Even loading waits for its turn in the launch order, since tuning a program runs kernels.
        if self._ordered:
            resources = self._resources + [OUTGOING] * run.program.gated
            run.turn = self._host.launch_order.queue(resources, self)
            if not run.turn.come.done:
                awaited.append(run.turn.come)
        self._hear(ev.Submitted(run, not awaited))
        if awaited:
            arrived = ev.Arrived(run.launch)
            when_all_settled(awaited, lambda: self._hear(arrived), self._thread_pools.fail)

    def retire(self) -> None:
        self._hear(ev.RetireAsked())

    def hear_verdict(self, verdict: Verdict) -> None:
        if formation := self.formation:
            formation.endpoints |= frozenset(verdict.endpoints)
        self._hear(ev.Decided(verdict.error))

    def hear_entry(self, entry: Entry) -> None:
        if (formation := self.formation) and entry.epoch == formation.epoch:
            formation.keyvalues.answer(entry.key, entry.value)

    def halt(self, launch: int) -> None:
        self._hear(ev.HaltAsked(launch))

    def resume(self, instruction: Resume) -> None:
        self._hear(ev.Resumed(instruction.launch, instruction.error))

    def kill(self, error: Failure) -> None:
        self._hear(ev.Killed(error))

    def inspect(self) -> None:
        """Check on a collective run that has lasted since the last call, about a second ago.

        The run is given up if a local device has failed. Otherwise this starts to watch for hosts
        that cannot be reached.
        """
        formation = self.formation
        flight = formation.awaited if formation and self.state.phase is RUNNING else None
        if formation is None or flight is None:
            return
        launch = flight.run.launch
        lasting, self._watched = self._watched == launch, launch
        if not (lasting and flight.run.program.collective):
            return
        if self.devices > 1 and (error := formation.fault_in(flight)):
            self._hear(ev.Stuck(formation.epoch, launch, error))
        elif self._guarded != launch:
            self._guarded = launch
            formation.watch(flight.run)

    def _hear(self, event: ev.Event) -> None:
        """Handle an event, from any thread.

        The first thread to arrive handles all queued events. So no thread waits, and actions are
        performed one at a time, in the order that the state chose.
        """
        events, handling = self._events, self._handling
        events.append(event)
        while events and handling.acquire(False):
            try:
                while events:
                    for action in self.state.handle(events.popleft()):
                        try:
                            _PERFORMERS[type(action)](self, action)
                        except Exception as error:  # A later action may unblock other clients.
                            self._thread_pools.fail(error)
            except Exception as error:
                self._thread_pools.fail(error)
            finally:
                handling.release()

    def _listen(self, action: ev.Listen) -> None:
        self.formation = Formation(
            self._host, self._thread_pools, self._form, action.epoch, self._hear
        )
        self.formation.start(self._closing)

    def _hand_over(self, action: ev.Action) -> None:
        assert self.formation is not None
        self.formation.actions.put(action)

    def _hand_over_run(self, action: Any) -> None:
        assert self.formation is not None
        action.run.unfinished = self.formation.closed
        self.formation.actions.put(action)

    def _dispose(self, _: ev.Dispose) -> None:
        formation, self.formation = self.formation, None
        if formation is not None:
            formation.dispose()
            if self._ordered:
                self._closing = [b for b in (*self._closing, formation.closed) if not b.done]

    def _finish(self, action: Any) -> None:
        run: HostRun = action.run
        flight = action.outcome
        run.succeed(flight.loaded, flight.results)
        if run.query:
            busy = 0.0
            if formation := self.formation:
                busy, formation.busy = formation.busy, 0.0
            self._host.report(Done(run.query, None, perf_counter() - run.since, busy))

    def _fail(self, action: Any) -> None:
        runs: list[HostRun] = action.runs
        for run in runs:
            run.fail(action.error, self._thread_pools.fail)
            if run.query:
                self._host.report(Done(run.query, action.error))

    def _vote(self, action: ev.CastVote) -> None:
        formation = self.formation
        endpoint = formation.endpoint if formation and self.state.phase is GATHERING else None
        scope = self._form.session, self._form.gang, action.epoch
        self._host.report(Vote(*scope, action.error, endpoint, action.retiring))

    def _report_halt(self, action: ev.ReportHalt) -> None:
        if formation := self.formation:
            formation.halted = True
        scope = self._form.session, self._form.gang, action.epoch
        self._host.report(Halted(*scope, action.spent, action.launch, action.error))


_PERFORMERS: dict[type, Callable[[Lane, Any], None]] = {
    ev.Listen: Lane._listen,
    ev.Connect: Lane._hand_over,
    ev.Prepare: Lane._hand_over_run,
    ev.Launch: Lane._hand_over_run,
    ev.Withdraw: Lane._hand_over,
    ev.Dispose: Lane._dispose,
    ev.Finish: Lane._finish,
    ev.Fail: Lane._fail,
    ev.CastVote: Lane._vote,
    ev.ReportHalt: Lane._report_halt,
}
