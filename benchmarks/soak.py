"""The elastic example through random faults, checked against a run without any.

    python benchmarks/soak.py --faults 100

Fails on a hang, a wrong value, a lost slice that no fault touched, or a process that grows.
"""

import argparse
import contextlib
import faulthandler
import logging
import os
import random
import signal
import statistics
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # The client warns of every failed wait.

import jax
import pathwaysutils
import psutil
from pathwaysutils.elastic import manager

import byways

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import resets
from elastic_training import Trainer

HANG_SECONDS = 120
# Training on fewer slices adds up in another order, and the difference grows step by step.
# So the job is short, and runs again and again.
STEPS, TOLERANCE = 40, 2e-4
FAULTS = {"kill a worker": 5, "kill a slice": 2, "freeze a worker": 2, "preempt a worker": 2}
FAULTS |= {"kill two slices": 1, "kill the manager": 1, "reset a link": 3, "reset every link": 1}
# The pools of the stock client and of XLA's GPU client keep a thread for each call of their largest
# burst so far, which is a matter of timing. Those threads take turns at the work, so a leaked one
# shows by standing still, or by being Python's.
UNCHECKED = {("client", "threads")}
UNCHECKED_ON_GPUS = UNCHECKED | {("steady worker", "threads")}


def context_switches(pid):
    """A pair for each thread of a process, which changes whenever that thread runs."""
    found = set()
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(psutil.NoSuchProcess):
            found.add((thread.id, psutil.Process(thread.id).num_ctx_switches()))
    return found


class Soak:
    faults, tolerance = FAULTS, TOLERANCE

    def __init__(self, cluster, options):
        self.cluster, self.options, self.rng = cluster, options, random.Random(options.seed)
        self.expected, self.progress = {}, threading.Condition()
        self.steps, self.slices, self.worst = 0, 0, 0.0
        self.finished = False
        self.recoveries, self.samples, self.switches = defaultdict(list), [], {}
        self.restarts = set()
        # One slice is never touched: it must lose nothing, and its workers show any leak.
        self.steady = options.slices - 1

    def report(self, step, loss, slices):
        error = abs(loss / self.expected.setdefault(step, loss) - 1)
        assert error <= self.tolerance, f"step {step} gave {loss}, not {self.expected[step]}"
        with self.progress:
            self.steps, self.slices, self.worst = self.steps + 1, slices, max(self.worst, error)
            self.progress.notify_all()

    def wait(self, condition, what):
        with self.progress:
            if not self.progress.wait_for(condition, HANG_SECONDS):
                raise TimeoutError(f"waited {HANG_SECONDS} s for {what}")

    def workers(self):
        return {(w["slice"], w["host"]): w["pid"] for w in self.cluster.status()["workers"]}

    def losses(self):
        return [slice_["losses"] for slice_ in self.cluster.status()["slices"]]

    def reset(self, fault):
        """Reset one connection between our roles, of a random kind, or all of them."""
        links = [
            [
                (pid, connection, ports)
                for pid in pids
                for connection in resets.connections(pid, ports)
            ]
            for pids, ports in resets.links_of(self.cluster).values()
        ]
        if "every" in fault:
            chosen = [each for kind in links for each in kind]
        else:
            chosen = [self.rng.choice(self.rng.choice([kind for kind in links if kind]))]
        assert sum(resets.reset(*each) for each in chosen), f"{fault} found no connection"

    def strike(self, fault):
        """Returns the processes that must end."""
        if fault.startswith("reset"):
            self.reset(fault)
            return []
        rng, workers = self.rng, self.workers()
        slices = rng.sample(range(self.steady), min(self.steady, 1 + ("two" in fault)))
        victims = [pid for (index, _), pid in workers.items() if index in slices]
        if "worker" in fault:
            victims = [rng.choice(victims)]
        elif "manager" in fault:
            victims = [self.cluster.pids["rm"]]
        signum = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "preempt": signal.SIGTERM}
        for pid in victims:
            os.kill(pid, signum[fault.split()[0]])
        return victims

    def whole(self, victims):
        with self.progress:
            steps = self.steps
        present = set(self.workers().values())
        if "rm" not in self.cluster.pids:
            return False
        if present & set(victims) or len(present) < self.options.slices * self.options.hosts:
            return False
        self.wait(lambda: self.steps > steps + 1, "training to go on")
        return self.slices == self.options.slices and not any(map(psutil.pid_exists, victims))

    def sample(self):
        pids = {"client": os.getpid(), "proxy": self.cluster.pids["proxy"]}
        pids["steady worker"] = self.workers()[self.steady, 0]
        events = self.cluster.status()["events"]
        self.restarts |= {each["time"] for each in events if each["event"] == "renewed"}
        row = {("client", "Python threads"): threading.active_count()}
        for name in ("client", "steady worker"):
            before, self.switches[name] = self.switches.get(name, ()), context_switches(pids[name])
            row[name, "still threads"] = len(self.switches[name].intersection(before))
        for name, pid in pids.items():
            process = psutil.Process(pid)
            row[name, "MiB"] = process.memory_info().rss >> 20
            row[name, "threads"], row[name, "descriptors"] = (
                process.num_threads(),
                process.num_fds(),
            )
        self.samples.append(row)

    def inject(self):
        for step in range(STEPS + 1):
            self.wait(lambda step=step: self.steps > step, "the run without faults")
        for number in range(1, self.options.faults + 1):
            time.sleep(self.rng.random())
            faults = {f: n for f, n in self.faults.items() if self.options.only in f}
            (fault,) = self.rng.choices(list(faults), faults.values())
            before = self.workers(), self.losses()
            started, victims = time.monotonic(), self.strike(fault)
            steps = self.steps + 1  # The step under way may still finish.
            self.wait(lambda steps=steps: self.steps > steps, f"a step after {fault}")
            self.recoveries[fault].append(time.monotonic() - started)
            while not self.whole(victims):
                assert time.monotonic() < started + HANG_SECONDS, f"not whole after {fault}"
                time.sleep(0.1)
            if not victims:
                time.sleep(self.options.worker_timeout + 3)  # A link that stayed down would show.
                assert (self.workers(), self.losses()) == before, f"{fault} lost a slice"
            assert not self.losses()[self.steady], f"{fault} lost a slice that it did not touch"
            self.sample()
            print(
                f"{number:4}  {fault}: a step {self.recoveries[fault][-1]:.2f} s later", flush=True
            )

    def run_injector(self):
        try:
            self.inject()
        except BaseException:
            logging.exception("the soak failed")
            faulthandler.dump_traceback()
            os._exit(1)  # The training thread may be the one that hangs.
        self.finished = True

    def run(self):
        pathwaysutils.initialize()
        elastic_manager = manager.Manager()
        witness = jax.device_put(17, elastic_manager.slice_to_devices[self.steady][0])
        trainer = Trainer(elastic_manager, layers=1, width=32)
        train = elastic_manager.elastic_retry(minimum_slice_count=1, poll_interval=0.2)(
            trainer.train
        )
        threading.Thread(target=self.run_injector, daemon=True).start()
        while not self.finished:
            trainer.snapshots.clear()
            train(lambda step: step < STEPS and not self.finished, self.report)
        assert int(witness + 1) == 18

    def summarize(self):
        print(f"\n{'fault':20}{'count':>6}   seconds to the next step: median, longest")
        for fault, times in sorted(self.recoveries.items()):
            print(f"{fault:20}{len(times):6}   {statistics.median(times):.2f}, {max(times):.2f}")
        print(f"\nworkers started afresh {len(self.restarts)} times, to free what Gloo kept")
        # The first quarter warms up: it compiles for each set of slices, and fills caches.
        quarter, grown = max(len(self.samples) // 4, 1), []
        unchecked = UNCHECKED if self.options.platform == "cpu" else UNCHECKED_ON_GPUS
        print(f"\n{'median of':30}{'2nd quarter':>12}{'last quarter':>14}")
        for key in self.samples[0]:
            early, late = (
                statistics.median(row[key] for row in rows)
                for rows in (
                    self.samples[quarter : 2 * quarter] or self.samples,
                    self.samples[-quarter:],
                )
            )
            print(f"{' '.join(key):30}{early:12g}{late:14g}")
            if quarter >= 10 and key not in unchecked and late > 1.15 * early + 8:
                grown.append(" ".join(key))
        assert not grown, f"these grew: {', '.join(grown)}"
        print(f"\n{self.options.faults} faults, no hang, no wrong value, in {self.steps} steps")
        print(f"largest relative difference in a loss: {self.worst:.1e}")


def parse(description, kind, **defaults):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    numbers = {"faults": 100, "slices": 3, "hosts": 2, "devices": 1, "seed": 0} | defaults
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--worker-timeout", type=float, default=4)
    parser.add_argument("--only", default="", help="only the faults with this word in their names")
    parser.add_argument("--platform", default="cpu")
    options = parser.parse_args()
    if not any(options.only in fault for fault in kind.faults):
        parser.error(f"--only takes a part of one of these: {', '.join(kind.faults)}")
    if not resets.possible():
        parser.error("resetting links takes pidfd_getfd, which this system refuses")
    if options.slices < 2 or options.faults < 1:
        parser.error("it takes at least 2 slices and 1 fault")
    return options


def run(kind, options, **settings):
    shape = options.slices, options.hosts, options.devices
    settings |= {"platform": options.platform, "worker_timeout": options.worker_timeout}
    with byways.Cluster(*shape, **settings, log_level="error") as cluster:
        soak = kind(cluster, options)
        soak.run()
        soak.summarize()


if __name__ == "__main__":
    logging.getLogger(manager.__name__).setLevel(logging.CRITICAL)
    given = parse(__doc__, Soak)
    run(Soak, given, elastic_slices=given.slices - 1)
