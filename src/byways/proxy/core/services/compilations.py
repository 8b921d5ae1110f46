"""Assigns compilations to compiler processes, and decides when a process starts or ends.

XLA cannot be interrupted, so an unwanted compilation is stopped by killing its process. To spare
other clients, a busy process works for one client, and a client has one process. An idle process
goes to the client that has waited longest, so clients that compile in turn share a single process.
"""

import itertools
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from byways.base.errors import Code, Failure
from byways.protocol.programs import MAX_JOBS

MAX_PROCESSES = 8
IDLE_SECONDS = 30.0
START_ATTEMPTS = 3

Waiter = TypeVar("Waiter")


@dataclass(eq=False, slots=True)
class Job(Generic[Waiter]):
    """One program to compile, for all the clients that wait for it."""

    number: int
    key: bytes
    source: bytes
    began: float
    waiters: dict[int, list[Waiter]] = field(default_factory=dict)
    """The waiters for this job's result, by client."""
    process: int | None = None
    alone: bool = False
    """Whether a process ended while running this job. If so, the job next runs by itself, so that
    another job cannot take it down again."""


@dataclass(frozen=True, slots=True)
class Start:
    """An action for the caller: start a compiler process, and report when it is ready."""

    process: int


@dataclass(frozen=True, slots=True)
class Kill:
    """An action for the caller: kill a compiler process."""

    process: int


@dataclass(frozen=True, slots=True)
class RunJob(Generic[Waiter]):
    """An action for the caller: give a job to a compiler process."""

    process: int
    job: Job[Waiter]


@dataclass(frozen=True, slots=True)
class Fail(Generic[Waiter]):
    """An action for the caller: tell a job's waiters that it has failed."""

    job: Job[Waiter]
    failure: Failure


@dataclass(slots=True)
class _Process(Generic[Waiter]):
    number: int
    ready: bool = False
    jobs: dict[int, Job[Waiter]] = field(default_factory=dict)
    client: int = -1
    """The client that owns this process while it has jobs. If that client has left, the process
    only finishes the jobs that other clients wait for."""
    idle_seconds: float = 0.0

    @property
    def idle(self) -> bool:
        return self.ready and not self.jobs

    def has_room(self, job: Job[Waiter], limit: int) -> bool:
        return len(self.jobs) < limit and not any(j.alone for j in (job, *self.jobs.values()))


class Compilations(Generic[Waiter]):
    """The queue of compilations, and the pool of processes that run them.

    After each event, carry out `take_actions()`. Report no further events for a killed process.
    """

    def __init__(self) -> None:
        self.jobs: dict[bytes, Job[Waiter]] = {}
        """The jobs that are waiting or running, by key, oldest first."""
        self.clients: set[int] = set()
        """The clients that have asked for a program, and so may ask again. The caller adds them."""
        self._processes: dict[int, _Process[Waiter]] = {}
        self._numbers = itertools.count(1)
        self._failed_starts = 0
        self._actions: list[Start | Kill | RunJob[Waiter] | Fail[Waiter]] = []
        self._start()

    def take_actions(self) -> list[Start | Kill | RunJob[Waiter] | Fail[Waiter]]:
        actions, self._actions = self._actions, []
        return actions

    def ask(self, client: int, key: bytes, source: bytes, waiter: Waiter, now: float) -> None:
        if key not in self.jobs:
            self.jobs[key] = Job(next(self._numbers), key, source, now)
        self.jobs[key].waiters.setdefault(client, []).append(waiter)
        self._assign()

    def forget(self, client: int) -> None:
        self.clients.discard(client)
        doomed = set()
        for job in list(self.jobs.values()):
            if job.waiters.pop(client, None) and not job.waiters:
                del self.jobs[job.key]
                if job.process is not None:
                    doomed.add(job.process)
        for number in sorted(doomed):
            self._kill(number)
        if doomed and not self._processes:
            self._start()
        self._assign()

    def ready(self, process: int) -> None:
        self._processes[process].ready = True
        self._failed_starts = 0
        self._assign()

    def finished(self, process: int, number: int) -> Job[Waiter]:
        job = self._processes[process].jobs.pop(number)
        del self.jobs[job.key]
        self._assign()
        return job

    def died(self, process: int, fate: str) -> None:
        """Handle the death of a compiler process, and fail or requeue its jobs.

        A replacement starts only if a job needs one, so that crashes cannot loop.
        """
        dead = self._remove(process)
        if len(dead.jobs) == 1:
            text = (
                f"the compiler process died on this program (it {fate}): it ran out of memory, "
                "or met a bug in XLA. The proxy's log may say more"
            )
            self._fail(next(iter(dead.jobs.values())), text)
        elif not dead.ready:
            self._failed_starts += 1
            working = any(other.ready for other in self._processes.values())
            if self._failed_starts >= START_ATTEMPTS and not working:
                text = f"no compiler process can start (it {fate}). The proxy's log may say why"
                for job in list(self.jobs.values()):
                    self._fail(job, text)
        self._assign()

    def tick(self, elapsed: float) -> None:
        """End surplus idle processes, and keep one spare if a client may need it."""
        processes = list(self._processes.values())
        for extra in [process for process in processes if process.idle][1:]:
            extra.idle_seconds += elapsed
            if extra.idle_seconds >= IDLE_SECONDS:
                self._kill(extra.number)
        all_busy = 0 < len(processes) < MAX_PROCESSES and all(p.jobs for p in processes)
        if all_busy and not self._failed_starts and self.clients - {p.client for p in processes}:
            self._start()
        self._assign(retry=True)

    def _assign(self, retry: bool = False) -> None:
        processes = self._processes.values()
        idle = [process for process in processes if process.idle]
        busy = {process.client: process for process in processes if process.jobs}
        coming = sum(not process.ready for process in processes)
        clients = {client for job in self.jobs.values() for client in job.waiters}
        # With many clients the limit is 1, so a process can change clients after every job.
        limit = max(1, MAX_JOBS // max(1, len(clients)))
        may_start = retry or self._failed_starts < START_ATTEMPTS or not processes
        held: set[int] = set()  # Clients with an earlier job that is still waiting.
        for job in self.jobs.values():
            if job.process is not None:
                continue
            candidates = [client for client in job.waiters if client not in held]
            roomy = [busy[c] for c in candidates if c in busy and busy[c].has_room(job, limit)]
            without = [client for client in candidates if client not in busy]
            if roomy:
                self._run(job, roomy[0])
                continue
            if without and idle:
                busy[without[0]] = process = idle.pop(0)
                process.client, process.idle_seconds = without[0], 0.0
                self._run(job, process)
                continue
            held.update(job.waiters)
            if without and coming:
                coming -= 1
            elif without and may_start and len(processes) < MAX_PROCESSES:
                self._start()

    def _run(self, job: Job[Waiter], process: _Process[Waiter]) -> None:
        job.process, process.jobs[job.number] = process.number, job
        self._actions.append(RunJob(process.number, job))

    def _fail(self, job: Job[Waiter], text: str) -> None:
        del self.jobs[job.key]
        self._actions.append(Fail(job, Failure.of(Code.ABORTED, text)))

    def _start(self) -> None:
        number = next(self._numbers)
        self._processes[number] = _Process(number)
        self._actions.append(Start(number))

    def _kill(self, number: int) -> None:
        self._remove(number)
        self._actions.append(Kill(number))

    def _remove(self, number: int) -> _Process[Waiter]:
        process = self._processes.pop(number)
        for job in process.jobs.values():
            job.process, job.alone = None, True
        return process
