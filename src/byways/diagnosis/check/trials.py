"""Runs trials with a deadline, in parallel where they cannot disturb one another."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from byways.base.threads import Threads
from byways.diagnosis.check.figures import Figures, Host

_MAX_AT_ONCE = 8  # Trials share one interpreter, whose delays would look like the cluster's.
_MAX_FOR_ALL_PAIRS = 8


@dataclass(frozen=True)
class Trial:
    """One test of `byways check`: its name in findings, the hosts that it uses, and its code."""

    subject: str
    hosts: tuple[Host, ...]
    run: Callable[[], Figures]


def choose_pairs(hosts: Sequence[Host]) -> list[tuple[Host, Host]]:
    """Chooses the pairs of hosts whose links to test.

    In a small cluster that is every pair. In a large one, each host is paired with the next host
    and with a distant one.
    """
    count = len(hosts)
    if count <= _MAX_FOR_ALL_PAIRS:
        return list(itertools.combinations(hosts, 2))
    pairs = {(min(n, m), max(n, m)) for n in range(count) for m in _partners(n, count)}
    return [(hosts[n], hosts[m]) for n, m in sorted(pairs)]


def _partners(position: int, count: int) -> tuple[int, int]:
    return (position + 1) % count, (position + count // 2) % count


def plan_rounds(trials: Iterable[Trial]) -> list[list[Trial]]:
    """Groups trials into rounds, so that no machine has two trials in one round."""
    rounds: list[tuple[list[Trial], set[str]]] = []
    for trial in trials:
        machines = {host.machine for host in trial.hosts}
        for members, busy in rounds:
            if len(members) < _MAX_AT_ONCE and busy.isdisjoint(machines):
                members.append(trial)
                busy |= machines
                break
        else:
            rounds.append(([trial], machines))
    return [members for members, _ in rounds]


def run_round(trials: Sequence[Trial], timeout: float) -> Iterator[Figures | BaseException]:
    """Runs `trials` in parallel, and yields each one's figures or error, in order.

    A trial that exceeds `timeout` yields `TimeoutError` but keeps running, since a JAX call cannot
    be stopped.
    """
    outcomes: list[Future[Figures]] = [Future() for _ in trials]
    for trial, outcome in zip(trials, outcomes, strict=True):
        Threads(outcome.set_exception).start("trial", _run, trial, outcome)
    deadline = time.monotonic() + timeout
    for outcome in outcomes:
        try:
            yield outcome.result(max(0, deadline - time.monotonic()))
        except Exception as error:
            yield error


def _run(trial: Trial, outcome: "Future[Figures]") -> None:
    outcome.set_result(trial.run())
