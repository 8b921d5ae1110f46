"""How clients divide the same devices, and what that costs. Prints a table as JSON."""

import collections
import contextlib
import json
import multiprocessing
import operator
import os
import statistics
import sys
import time

import harness
from byways.base import process
from byways.observe import remote

WEIGHTS = 1, 2, 4, 8
SECONDS, SETTLE = 4.0, 1.5
SINGLY = 8
"""Up to this many calls in flight are waited for one by one, and more as a batch."""
CONTEXT = multiprocessing.get_context("spawn")


def serve(env, rounds, pipe):
    """Keeps `ahead` calls of a program on all devices in flight, or else fetches each result."""
    os.environ.update(harness.ENV | env)
    sys.path.insert(0, str(harness.HERE.parent / "examples"))
    import numpy as np

    import workloads

    with process.relaxed_timers():
        workloads.connect()
        step, x = workloads.counter(
            lambda x: workloads.reduce_and_add(x + workloads.spin(x, rounds))
        )
    pipe.send(np.asarray(x := step(x)))
    while (ahead := pipe.recv()) is not None:
        times, stride = [], 1 if ahead <= SINGLY else ahead
        marks = collections.deque([x] * max(ahead // stride - 1, 1))
        while not pipe.poll():
            began = time.perf_counter()
            for _ in range(stride):
                x = step(x)
            marks.append(x)
            oldest = marks.popleft()
            oldest.block_until_ready() if ahead else np.asarray(x)
            times.append(time.perf_counter() - began)
        pipe.recv()
        x.block_until_ready()
        pipe.send(times)


class Bench:
    def __init__(self, stack, hosts, seconds_per_round, *milliseconds, ahead=None):
        """A client for each length of program."""
        self.cluster, self._clients = stack.enter_context(harness.cluster(1, hosts)), []
        env = self.cluster.env | {process.PARENT_VARIABLE: str(os.getpid())}
        for ms in milliseconds:
            ours, theirs = CONTEXT.Pipe()
            rounds = round(ms / 1e3 / seconds_per_round)
            (child := CONTEXT.Process(target=serve, args=(env, rounds, theirs))).start()
            stack.callback(child.join)
            stack.callback(ours.send, None)
            ours.recv()
            self._clients.append((ours, ahead or (ms and max(round(50 / ms), 2))))

    def weigh(self, *weights):
        for client, weight in enumerate(weights):
            remote.call(self.cluster.address, None, "/share", {"client": client, "weight": weight})

    def _totals(self):
        status, totals = self.cluster.status(), [[0, 0.0] for _ in self._clients]
        assert status["window_seconds"] < 60, "the window has begun to forget"
        for each in status["programs"]:
            totals[each["client"]][0] += each["calls"]
            totals[each["client"]][1] += each["seconds"]
        return status["time"], totals

    def run(self, *numbers, seconds=SECONDS):
        """For each of these clients: its calls and device seconds a second, and its samples."""
        for number in numbers:
            self._clients[number][0].send(self._clients[number][1])
        time.sleep(SETTLE)
        began, before = self._totals()
        time.sleep(seconds)
        ended, after = self._totals()
        for number in numbers:
            self._clients[number][0].send("stop")
        return [
            (
                *((b - a) / (ended - began) for a, b in zip(before[n], after[n], strict=True)),
                self._clients[n][0].recv(),
            )
            for n in numbers
        ]


def against_weights(amounts, weights):
    parts = [sum(weights) * each / sum(amounts) for each in amounts]
    worst = max(abs(part / weight - 1) for part, weight in zip(parts, weights, strict=True))
    return " : ".join(f"{part:.2f}" for part in parts) + f", off by at most {worst:.0%}"


def division(pace, hosts, lengths):
    with contextlib.ExitStack() as stack:
        (bench := Bench(stack, hosts, pace, *lengths)).weigh(*WEIGHTS)
        calls = [each[0] for each in bench.run(0, 1, 2, 3, seconds=25)]
    return against_weights(list(map(operator.mul, calls, lengths)), WEIGHTS)


def finished_work(pace, weights=(1, 3, 6)):
    with contextlib.ExitStack() as stack:
        (bench := Bench(stack, 1, pace, 10, 10, 10, ahead=8)).weigh(*weights)
        return against_weights([each[0] for each in bench.run(0, 1, 2, seconds=12)], weights)


def together(pace):
    """Also a busy client beside idle ones of other weights, whose turns are all its own."""
    ratios, lone = [], []
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, 2, pace, *[5] * 4)
        for _ in range(3):
            bench.weigh(1, 1, 1, 1)
            alone = bench.run(0, seconds=3)[0][0]
            bench.weigh(*WEIGHTS)
            lone.append(bench.run(0, seconds=3)[0][0] / alone)
            ratios.append(sum(each[0] for each in bench.run(0, 1, 2, 3, seconds=3)) / alone)
    return [f"{statistics.median(each):.0%}" for each in (ratios, lone)]


def notebook(pace, weights):
    def tail(samples):
        return statistics.quantiles(samples, n=100)[-1]

    with contextlib.ExitStack() as stack:
        (bench := Bench(stack, 2, pace, 0, 1)).weigh(*weights)
        pairs = [(tail(bench.run(0)[0][2]), tail(bench.run(0, 1)[0][2])) for _ in range(3)]
    alone, beside = (statistics.median(each) * 1e3 for each in zip(*pairs, strict=True))
    return f"{beside / alone:.1f} times ({beside:.1f} ms against {alone:.1f})"


if __name__ == "__main__":
    process.end_with_parent()
    pace, rows = float(sys.argv[1]), [("Work", "Measured", "Target")]
    for hosts, lengths in ((1, (1, 1, 1, 1)), (2, (100, 1, 100, 1)), (2, (1, 100, 1, 100))):
        work = (
            f"Finished work at 1:2:4:8, programs of {', '.join(map(str, lengths))} ms, {hosts} host"
        )
        rows.append((work + "s" * (hosts > 1), division(pace, hosts, lengths), "10%"))
    work = "Finished calls at 1:3:6, each with 8 calls of 10 ms in flight, 1 host"
    rows.append((work, finished_work(pace), "10%"))
    four, lone = together(pace)
    rows.append(("Calls of those four, against one busy client", four, "90%"))
    rows.append(("Calls of one busy client, while idle ones have other weights", lone, ""))
    for weights in ((1, 1), (1, 8)):
        work = f"p99 of a small call beside a flood, at {weights[0]}:{weights[1]}"
        rows.append((work, notebook(pace, weights), "3 times"))
    print(json.dumps(rows))
