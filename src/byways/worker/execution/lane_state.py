"""The state machine of a lane, which is one host's queue of the runs on one list of devices.

Events come in and actions go out, with no thread, lock or clock. A run that needs every host (a
*gated* run) must fail on all of them or on none. So the hosts vote before a program's first run. If
a run fails later, the proxy halts them all and has them connect again, in a new *epoch*. The
proxy's side is in `proxy/core/dispatch/gangs.py`.
"""

import enum
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Final

from byways.base.errors import Failure
from byways.worker.execution import lane_events as ev
from byways.worker.execution.lane_events import Action, Event, Work


class Phase(enum.Enum):
    """The states of one host's queue of runs. Each value says what the queue is doing meanwhile."""

    DORMANT = "It has no thread, client or socket, until a run is ready."
    LISTENING = "It is opening this host's end of the gang."
    GATHERING = "It has voted to form."
    CONNECTING = "It is joining the other members."
    IDLE = "It is formed, and no run is ready."
    PREPARING = "It is loading a gated program for its first run."
    AGREEING = "It has voted on that run."
    RUNNING = "Runs are in flight."
    BROKEN = "It could not connect, and says so with the next run."
    HALTED = "It has stopped, and waits for the proxy's ruling."
    RETIRING = "It has voted to retire."
    OVER = "It has retired, or was killed."

    __hash__ = object.__hash__  # Enum's own hash is written in Python, and slow.


# Members of an Enum are slow to look up.
DORMANT, LISTENING, GATHERING, CONNECTING, IDLE, PREPARING, *_LATER = Phase
AGREEING, RUNNING, BROKEN, HALTED, RETIRING, OVER = _LATER

MOVES: Final = {
    DORMANT: {LISTENING, RETIRING, HALTED, OVER},
    LISTENING: {GATHERING, CONNECTING, DORMANT, HALTED, OVER},
    GATHERING: {CONNECTING, DORMANT, HALTED, OVER},
    CONNECTING: {IDLE, BROKEN, DORMANT, HALTED, OVER},
    IDLE: {PREPARING, RUNNING, RETIRING, HALTED, OVER},
    PREPARING: {AGREEING, HALTED, OVER},
    AGREEING: {IDLE, HALTED, OVER},
    RUNNING: {IDLE, HALTED, OVER},
    BROKEN: {RETIRING, HALTED, OVER},
    HALTED: {LISTENING, OVER},
    RETIRING: {HALTED, OVER},
    OVER: set(),
}
FORMED: Final = frozenset({IDLE, PREPARING, AGREEING, RUNNING})


class IllegalMoveError(RuntimeError):
    """`LaneState` got an event, or tried a change of `Phase`, that its current phase forbids."""


class LaneState:
    """Decides when this host connects to its peers, and when each queued run launches or fails.

    It does none of that itself: `handle` takes an event, and returns the actions to perform.
    """

    def __init__(self, hosts: int, in_flight: int = 1) -> None:
        """`in_flight` is how many runs may be launched before the first of them has ended."""
        self._alone, self._window = hosts == 1, in_flight
        self.phase, self.epoch = DORMANT, 0
        self.queue: deque[Work] = deque()
        self.launched = 0
        """How many runs at the head of the queue have been launched."""
        self._unready: set[int] = set()
        self._agreed: weakref.WeakSet[Any] = weakref.WeakSet()
        """The programs that every host has confirmed it can run, since the hosts last connected."""
        self._spent = 0
        """The number of the last run that needed every host and cannot be run again."""
        self._halt_at: int | None = None
        self._fault: Failure | None = None
        self._retiring = False

    def handle(self, event: Event) -> list[Action]:
        actions: list[Action] = []
        _HANDLERS[type(event)](self, event, actions)
        return actions

    def _move(self, phase: Phase) -> None:
        if phase not in MOVES[self.phase]:
            raise IllegalMoveError(f"a lane cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase

    def _advance(self, actions: list[Action]) -> None:
        """Append to `actions` the step that is now due, if any: connect, launch, halt or retire."""
        if self._halt_at is not None and self._halt_is_due(self._halt_at):
            return self._halt(actions)
        phase, queue = self.phase, self.queue
        if not queue:
            if self._retiring and phase in (DORMANT, IDLE, BROKEN):
                # Members retire by a vote, since closing sockets early would fail a slower member's
                # run.
                self._move(RETIRING)
                actions.append(ev.CastVote(self.epoch, None, retiring=True))
        elif phase is IDLE or phase is RUNNING:
            self._launch(actions)
        elif phase is DORMANT and queue[0].launch not in self._unready:
            self._listen(actions)
        elif phase is BROKEN:
            assert self._fault is not None
            self._break(self._fault, actions)

    def _launch(self, actions: list[Action]) -> None:
        """Launch as many runs as are ready and allowed. This is the hot path."""
        queue, launched = self.queue, self.launched
        while launched < self._window and launched < len(queue):
            run = queue[launched]
            if run.launch in self._unready or (launched and not self._may_follow(run)):
                return
            if run.program.gated and run.program not in self._agreed:
                if self.phase is IDLE:
                    self._move(PREPARING)
                    actions.append(ev.Prepare(run))
                return
            if self.phase is IDLE:
                self._move(RUNNING)
            self.launched = launched = launched + 1
            actions.append(ev.Launch(run))

    def _may_follow(self, run: Work) -> bool:
        """Whether `run` may be launched while the runs before it are still in flight."""
        if run.exclusive or (self._halt_at is not None and run.launch >= self._halt_at):
            return False
        # When a collective fails, the runs in flight behind it are run again. So a run that is not
        # repeatable may follow a collective only if it would fail with that collective anyway.
        return run.program.repeatable or all(
            earlier.launch in run.needs
            and not (earlier.program.gated and earlier.program.repeatable)
            for earlier in (self.queue[at] for at in range(self.launched))
            if earlier.program.collective
        )

    def _halt_is_due(self, launch: int) -> bool:
        if self.phase is HALTED or self.phase is OVER:
            return False
        if self.phase not in FORMED or not self.queue:
            return True
        run = self.queue[0]
        return run.launch >= launch and (run.program.gated or not self.launched)

    def _halt(self, actions: list[Action], launch: int = 0, error: Failure | None = None) -> None:
        if self.launched and not self.queue[0].program.repeatable:
            self._spent = self.queue[0].launch
        self.launched = 0
        self._move(HALTED)
        actions.append(ev.ReportHalt(self.epoch, self._spent, launch, error))

    def _break(self, error: Failure, actions: list[Action]) -> None:
        """Stop launching runs, because the run at the head of the queue has failed with `error`.

        If that run needs every host, the proxy decides whether it is run again. Otherwise it fails
        here.
        """
        run = self.queue[0]
        if not run.program.gated:
            self.launched = 0
            self._fail([self.queue.popleft()], error, actions)
        self._halt(actions, run.launch, error)

    def _fail(self, runs: list[Work], error: Failure, actions: list[Action]) -> None:
        if runs:
            self._unready.difference_update(run.launch for run in runs)
            actions.append(ev.Fail(runs, error))

    def _drop_all(self, error: Failure, phase: Phase, actions: list[Action]) -> None:
        self._move(phase)
        actions.append(ev.Dispose())
        self._fail(list(self.queue), error, actions)
        self.queue.clear()
        self.launched = 0

    def _listen(self, actions: list[Action]) -> None:
        self._move(LISTENING)
        actions.append(ev.Listen(self.epoch))

    def _gathered(self, error: Failure | None, actions: list[Action]) -> None:
        if error is None:
            self._move(CONNECTING)
            actions.append(ev.Connect())
        else:
            # Every member hears the error between the same two launches, so all drop the same runs,
            # and all try to form again for the next run.
            self._drop_all(error, DORMANT, actions)
            self._advance(actions)

    def _is_current(self, epoch: int) -> bool:
        return epoch == self.epoch and self.phase is not HALTED and self.phase is not OVER

    # One handler for each event.

    def _submitted(self, event: ev.Submitted, actions: list[Action]) -> None:
        self.queue.append(event.run)
        if not event.ready:
            self._unready.add(event.run.launch)
        if self.launched < self._window:
            self._advance(actions)

    def _arrived(self, event: ev.Arrived, actions: list[Action]) -> None:
        self._unready.discard(event.launch)
        self._advance(actions)

    def _listening(self, event: ev.Listening, actions: list[Action]) -> None:
        if not self._is_current(event.epoch):
            return
        if self._alone:
            return self._gathered(event.error, actions)
        self._move(GATHERING)
        actions.append(ev.CastVote(self.epoch, event.error))

    def _connected(self, event: ev.Connected, actions: list[Action]) -> None:
        if not self._is_current(event.epoch):
            return
        if event.error is not None and self._alone:
            return self._gathered(event.error, actions)
        self._fault = event.error
        self._move(IDLE if event.error is None else BROKEN)
        self._advance(actions)

    def _prepared(self, event: ev.Prepared, actions: list[Action]) -> None:
        if self._is_current(event.epoch):
            self._move(AGREEING)
            actions.append(ev.CastVote(self.epoch, event.error))

    def _decided(self, event: ev.Decided, actions: list[Action]) -> None:
        if self.phase is GATHERING:
            self._gathered(event.error, actions)
        elif self.phase is RETIRING:
            self._move(OVER)
            actions.append(ev.Dispose())
        elif self.phase is AGREEING:
            self._move(IDLE)
            if event.error is None:
                self._agreed.add(self.queue[0].program)
            else:
                self._spent = self.queue[0].launch
                actions.append(ev.Withdraw())
                self._fail([self.queue.popleft()], event.error, actions)
            self._advance(actions)
        elif self.phase is not HALTED and self.phase is not OVER:
            raise IllegalMoveError(f"a lane that is {self.phase.name} has cast no vote")

    def _ended(self, event: ev.Ended, actions: list[Action]) -> None:
        if self.phase is not RUNNING or event.epoch != self.epoch:
            return
        run = self.queue[0]
        if run.program.gated:
            if event.error is not None:
                return self._break(event.error, actions)
            self._spent = run.launch
        self.queue.popleft()
        if event.error is None:
            actions.append(ev.Finish(run, event.outcome))
        else:
            actions.append(ev.Fail([run], event.error))
        self.launched -= 1
        if self._halt_at is None and self.queue:
            self._launch(actions)
        if not self.launched:
            self._move(IDLE)
        if not self.launched or self._halt_at is not None:
            self._advance(actions)

    def _stuck(self, event: ev.Stuck, actions: list[Action]) -> None:
        if self._is_current(event.epoch) and self.launched and self.queue[0].launch == event.launch:
            self._break(event.error, actions)

    def _halt_asked(self, event: ev.HaltAsked, actions: list[Action]) -> None:
        self._halt_at = event.launch
        self._advance(actions)

    def _resumed(self, event: ev.Resumed, actions: list[Action]) -> None:
        doomed: list[Work] = []
        kept: deque[Work] = deque()
        for run in self.queue:
            (doomed if run.program.gated and run.launch < event.launch else kept).append(run)
        self.queue, self._halt_at, self._fault = kept, None, None
        self._agreed.clear()
        self.epoch += 1
        actions.append(ev.Dispose())
        self._fail(doomed, event.error, actions)
        self._listen(actions)  # At once, since another member may still have runs queued.

    def _retire_asked(self, _: ev.RetireAsked, actions: list[Action]) -> None:
        self._retiring = True
        self._advance(actions)

    def _killed(self, event: ev.Killed, actions: list[Action]) -> None:
        if self.phase is not OVER:
            self._drop_all(event.error, OVER, actions)


_HANDLERS: Final[dict[type, Callable[[LaneState, Any, list[Action]], None]]] = {
    ev.Submitted: LaneState._submitted,
    ev.Arrived: LaneState._arrived,
    ev.Listening: LaneState._listening,
    ev.Connected: LaneState._connected,
    ev.Prepared: LaneState._prepared,
    ev.Decided: LaneState._decided,
    ev.Ended: LaneState._ended,
    ev.Stuck: LaneState._stuck,
    ev.HaltAsked: LaneState._halt_asked,
    ev.Resumed: LaneState._resumed,
    ev.RetireAsked: LaneState._retire_asked,
    ev.Killed: LaneState._killed,
}
