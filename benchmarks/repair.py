"""What repair costs while all is well, and what a kill costs with it.

    python benchmarks/repair.py [spmd] [demo] [trees] [large] [kill] [useful]

For the first four, a cluster with repair and one without take turns. For `large`, the one that
waits is stopped altogether, so that its snapshots fall in its own time.
"""

import contextlib
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import harness
import report
from byways.base import process

ROUNDS = 3
LARGE_BYTES, LARGE_SECONDS, LARGE_TURN = 1 << 30, 300, 20
KILLS, KILL_EVERY, MINUTES = 9, 60, 3


def demo():
    import jax

    import train_transformer as model

    text, mesh = model.read_text(), model.make_mesh(jax.devices())
    state = model.initial_state(2, 64)
    step = model.compile_step(state, mesh)
    state = jax.device_put(state, model.state_shardings(state, mesh))
    for index in range(10**9):
        batch = jax.device_put(model.batch_at(text, index), model.batch_sharding(mesh))
        state, loss = step(state, batch)
        yield loss


def large():
    """No shard has a replica, so every byte has to go to the other slice."""
    import jax
    import jax.numpy as jnp

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    state = [jnp.ones(LARGE_BYTES // 64, device=sharding) for _ in range(16)]

    def update(state):
        state = [jax.lax.fori_loop(0, 7, lambda _, x: jnp.tanh(x) + 1, x) for x in state]
        return state, sum(x.mean() for x in state)

    step = jax.jit(update, donate_argnums=0)
    while True:
        state, loss = step(state)
        yield loss


def client(env, work, pipe):
    os.environ.update(harness.ENV | env)
    sys.path.insert(0, str(harness.HERE.parent / "examples"))
    process.end_with_parent()
    steps = work()
    while count := pipe.recv():
        started = time.perf_counter()
        for _ in range(count):
            loss = next(steps)
        loss.block_until_ready()
        pipe.send(time.perf_counter() - started)


class Side:
    def __init__(self, stack, work, hosts, slices=2, **options):
        self.cluster = stack.enter_context(
            harness.cluster(slices, hosts, log_level="error", **options)
        )
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        env = self.cluster.env | {process.PARENT_VARIABLE: str(os.getpid())}
        self._client = context.Process(target=client, args=(env, work, theirs))
        self._client.start()
        stack.callback(self._client.join)
        stack.callback(self._pipe.send, 0)
        stack.callback(self.signal, signal.SIGCONT)
        self.run(3)

    def run(self, steps):
        self._pipe.send(steps)
        return self._pipe.recv()

    def signal(self, number):
        for pid in (*self.cluster.pids.values(), self._client.pid):
            os.kill(pid, number)

    def peak_memory(self):
        workers = [pid for name, pid in self.cluster.pids.items() if name.startswith("worker")]
        files = (Path(f"/proc/{pid}/status").read_text() for pid in workers)
        return max(int(text.split("VmHWM:")[1].split()[0]) << 10 for text in files)

    def kill(self):
        os.kill(self.cluster.status()["workers"][-1]["pid"], signal.SIGKILL)


def suite(hosts, devices, *workloads, env=None):
    """Yields the speed of each workload. It compares sums, since a median would miss snapshots."""
    spent = {True: Counter(), False: Counter()}
    for number in range(ROUNDS):
        order = (True, False)[:: (-1) ** number]
        options = {"devices": devices, "env": env}
        sides = [harness.on_byways(2, hosts, *workloads, repair=on, **options) for on in order]
        for repair, result in zip(order, harness.in_turns(*sides), strict=True):
            timed = {name: times for name, times in result.items() if isinstance(times, list)}
            spent[repair].update({name: statistics.mean(times) for name, times in timed.items()})
    for name, seconds in spent[True].items():
        yield f"`{name}`{', plugin' * bool(env)}", f"{spent[False][name] / seconds:.2f}x", "0.97x"


def spmd():
    decode = f"decode:{harness.run_script('workloads.py', 'calibrate')['seconds']}"
    return suite(1, 1, decode, "decode_argmax", "op_by_op", "fused", "train_step")


def trees():
    yield from suite(1, 2, "trees", env=harness.PLUGIN)
    yield from suite(1, 2, "trees")


def large_state():
    with contextlib.ExitStack() as stack:
        sides, spent, steps = {}, {True: 0.0, False: 0.0}, 0
        for repair in spent:
            sides[repair] = Side(stack, large, 1, repair=repair, worker_timeout=600)
            sides[repair].signal(signal.SIGSTOP)
        while spent[False] < LARGE_SECONDS:
            for repair in list(spent)[:: (-1) ** (steps // LARGE_TURN)]:
                sides[repair].signal(signal.SIGCONT)
                spent[repair] += sides[repair].run(LARGE_TURN)
                sides[repair].signal(signal.SIGSTOP)
            steps += LARGE_TURN
            harness.progress.turn()
        peaks = {repair: side.peak_memory() for repair, side in sides.items()}
    step = report.duration(spent[False] / steps)
    title = f"1 GiB of state, steps of {step}, for {LARGE_SECONDS / 60:g} minutes"
    yield title, f"{spent[True] / spent[False] - 1:+.1%}", "+5%"
    more = (peaks[True] - peaks[False]) / (LARGE_BYTES / 2)
    yield "What that adds to a worker's peak memory", f"{more:.1f}x its arrays", "2x"


def kill():
    beyond, replays = [], []
    with contextlib.ExitStack() as stack:
        side = Side(stack, demo, 2, repair=True, spare_slices=1)
        for number in range(KILLS):
            steps = 0
            while steps < 30 + 10 * number or len(side.cluster.status()["spares"]) < 2:
                step, steps = side.run(10) / 10, steps + 10
            started = time.perf_counter()
            side.kill()
            side.run(1)
            waited = time.perf_counter() - started
            side.run(1)
            events = side.cluster.status()["events"]
            repairs = [event["detail"] for event in events if event["event"] == "repaired"]
            replays.append(int(repairs[number].split()[-3]) * step)
            beyond.append(waited - replays[-1])
            harness.progress.turn()
    measured = f"the replay and {statistics.median(beyond):.2f} s (at most {max(beyond):.2f} s)"
    yield "From a kill to the next new step, with a spare", measured, "the replay and 1 s"


def useful():
    """Against the pace of the same run in the half minute before each kill. There is no spare."""
    with contextlib.ExitStack() as stack:
        side, calm, batches = Side(stack, demo, 2, repair=True), [], 0
        began = time.perf_counter()
        for minute in range(MINUTES + 1):
            until = began + min(minute + 0.5, MINUTES) * KILL_EVERY
            while time.perf_counter() < until:
                seconds, batches = side.run(5), batches + 1
                if time.perf_counter() - seconds > until - KILL_EVERY / 2 and minute < MINUTES:
                    calm.append(seconds)
            if minute < MINUTES:
                side.kill()
        elapsed = time.perf_counter() - began
        assert side.cluster.status()["repair"]["repairs"] == MINUTES
    share = batches * statistics.mean(calm) / elapsed
    yield f"Useful time with a kill every {KILL_EVERY} s", f"{share:.1%}", "98%"


SUITES = {
    "spmd": spmd,
    "demo": lambda: suite(2, 1, "demo_step"),
    "trees": trees,
    "large": large_state,
    "kill": kill,
    "useful": useful,
}

if __name__ == "__main__":
    lines = [("Work", "Against no repair", "Target")]
    for name in sys.argv[1:] or SUITES:
        harness.progress.begin(name)
        lines += SUITES[name]()
    print(report.table(*lines))
