"""Reporting a worker's memory and queues. This runs on the dispatch thread, only when asked."""

import os
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import cast

from byways.protocol.instructions import Measure
from byways.protocol.readings import Activity, Step, Survey
from byways.worker.execution.lane import Lane
from byways.worker.execution.lane_state import FORMED, Phase
from byways.worker.execution.programs import HostRun
from byways.worker.reports import memory
from byways.worker.session import Session


def survey(asked: Measure, sessions: Mapping[int, Session]) -> Survey:
    return Survey(
        memory.by_device(asked.holdings, sessions),
        [each for number, session in sessions.items() for each in _activities(number, session)],
        {number: session.inbox.senders() for number, session in sessions.items()},
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        memory.totals(asked, sessions),
    )


def _activities(number: int, session: Session) -> Iterator[Activity]:
    for gang, lane in session.lanes.items():
        if activity := _in_lane(number, gang, lane):
            yield activity
    calls, checkpoints = session.side_work()
    for query, name, arguments, ran in calls:
        late = [index for index, block in enumerate(arguments) if not block.done]
        step = Step.VOTING if ran else Step.ARGUMENT if late else Step.RUNNING
        yield Activity(number, query, 0, name, step, argument=min(late, default=0))
    for query in checkpoints:
        yield Activity(number, query, 0, "a checkpoint's arrays", Step.RUNNING)


def _in_lane(number: int, gang: int, lane: Lane) -> Activity | None:
    phase, formation, queue = lane.state.phase, lane.formation, tuple(lane.state.queue)
    if not queue:
        return None
    run, depth = cast(HostRun, queue[0]), len(queue)
    late = [index for index, block in enumerate(run.arguments) if not block.done]
    if phase not in FORMED and phase is not Phase.DORMANT:
        step = Step.FORMING
    elif phase is Phase.AGREEING:
        step = Step.VOTING
    elif run.turn is not None and not run.turn.come.done:
        step = Step.TURN
    elif late and phase is not Phase.RUNNING:
        step = Step.ARGUMENT
    elif formation not in run.program.loaded:
        step = Step.LOADING
    else:
        step = Step.RUNNING
    name, seconds = run.program.signature.name, perf_counter() - run.since
    return Activity(number, gang, run.launch, name, step, seconds, depth, min(late, default=0))
