"""Run Byways and each peer in turn, check their results, and write tables and a plot.

    python benchmarks/run.py [SUITE...] [--quick] [--rounds N] [--output FOLDER]

Needs the `benchmarks` extra, and a machine that is doing nothing else.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import secrets
import shutil
import sys
import tempfile
import time
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import harness
import report
import scale
from byways.base.address import Address
from byways.client.environment import client_variables
from byways.launch.local.gpus import list_gpus
from harness import (
    PLUGIN,
    TURNS,
    against,
    controllers,
    in_turns,
    on_byways,
    progress,
    run_script,
    started,
)
from peer_settings import DEFAULTS, FOR_JAX, FOR_SOCKETS, TUNED
from rows import Row, enter
from turns import QUICK_VARIABLE

HEADLINES = "spmd", "trees", "first_calls", "start_up", "transfers", "ray", "recovery", "scale"
LOCAL, FOUR_DEVICES = "JAX in one process", {"JAX_NUM_CPU_DEVICES": "4"}
JAX = "multi-controller JAX"
PARITY_MS = (0.1, 0.3, 1, 3, 10, 30, 100)
RAY_SETUP = """
    ip link set lo up
    "$0" -m ray.scripts.scripts get-auth-token --generate > /dev/null 2>&1
    exec "$0" "$@"
"""


class Suites:
    def __init__(self, options):
        self._count, self._quick, self._ray_python = (
            options.rounds,
            options.quick,
            options.ray_python,
        )
        self.rows, self.curves, self.tables = [], {}, []

    def _rounds(self, name, more=0):
        """Each round starts new processes, since their speed differs too."""
        for number in range(count := self._count + more):
            progress.begin(f"{name}, round {number + 1} of {count}")
            yield

    @cached_property
    def _seconds_per_round(self):
        return run_script("workloads.py", "calibrate")["seconds"]

    def _against_controllers(self, name, slices, hosts, rows, *workloads):
        for _ in self._rounds(name):
            peer = partial(controllers, slices * hosts, "workloads.py", *workloads, env=TURNS)
            enter(rows, *against(peer, FOR_JAX, on_byways(slices, hosts, *workloads)))

    def spmd(self):
        decoding = {
            "decode": ("Decoding: 2 ms a call, a token in and out", 0.9, 0.75),
            "decode_argmax": ("Decoding with a sharded `argmax`", 0.75, 0.5),
        }
        plugin = {n: Row(f"{work}, plugin", JAX, aim) for n, (work, aim, _) in decoding.items()}
        stock = {
            n: Row(f"{work}, stock client", JAX, aim) for n, (work, _, aim) in decoding.items()
        }
        workloads = f"decode:{self._seconds_per_round}", "decode_argmax"
        peer = partial(controllers, 2, "workloads.py", *workloads, env=TURNS)
        for _ in self._rounds("spmd, decoding"):
            ours = on_byways(1, 2, *workloads, env=PLUGIN), on_byways(1, 2, *workloads)
            with_plugin, without, theirs = against(peer, FOR_JAX, *ours)
            enter(plugin, with_plugin, theirs)
            enter(stock, without, theirs)
        self.rows += [rows[name] for name in decoding for rows in (plugin, stock)]
        rows = {
            "op_by_op": Row("All-reduce and add, a call each", JAX, 1.3),
            "fused": Row("128 of those in one call", JAX, 0.95),
            "train_step": Row("Training step, 226 arrays", JAX, 1.0),
        }
        self._against_controllers("spmd", 1, 2, rows, *rows)
        self.rows += rows.values()

    def demo(self):
        rows = {"demo_step": Row("The demo's step, 2 slices x 2 hosts", JAX)}
        self._against_controllers("demo", 2, 2, rows, *rows)
        self.rows += rows.values()

    def model(self):
        """The Llama example's SmolLM2, which this downloads."""
        from byways.examples.llama.__main__ import MODEL, files

        script = "real_model.py", files.find_model(MODEL)

        @contextlib.contextmanager
        def ours(work, env):
            with (
                harness.cluster(1, 2) as cluster,
                harness.client(cluster.env | PLUGIN | env, *script, work) as child,
            ):
                yield child

        row = Row("A token of SmolLM2-135M on 2 hosts, plugin", JAX, 0.95)
        for _ in self._rounds("model, decoding"):
            peer = partial(controllers, 2, *script, "decode", env=TURNS)
            enter({"decode": row}, *against(peer, FOR_JAX, ours("decode", TURNS)))
        loaders = {"orbax": "Orbax", "safetensors": "`safetensors`", "byways": "our reader"}
        work = "Loading it: 257 MiB of bfloat16, as float32"
        loads = {how: Row(work, f"{JAX} with {name}", 1) for how, name in loaders.items()}
        for _ in self._rounds("model, loading"):
            (own,) = in_turns(ours("byways", {}))
            for how, load in loads.items():
                peer = partial(controllers, 2, *script, how)
                enter({"load": load}, own, {s: in_turns(peer(settings=s))[0] for s in FOR_JAX})
        self.rows += row, *loads.values()

    def trees(self):
        works = {
            "tree_put": ("`device_put` of 1,000 leaves", 1 / 4),
            "tree_put_whole": ("`device_put` of 1,000 replicated leaves", None),
            "tree_get": ("`device_get` of 100 leaves", 1 / 10),
            "tree_add": ("Eager `x + 1` over 1,000 leaves", 1 / 2.5),
        }
        plugin = {name: Row(f"{work}, plugin", LOCAL, aim) for name, (work, aim) in works.items()}
        stock = {name: Row(f"{work}, stock client", LOCAL) for name, (work, _) in works.items()}
        for _ in self._rounds("trees"):
            with_plugin, without, local = against(
                partial(started, "workloads.py", "trees", env=TURNS | FOUR_DEVICES),
                FOR_JAX,
                on_byways(1, 2, "trees", devices=2, env=PLUGIN),
                on_byways(1, 2, "trees", devices=2),
            )
            enter(plugin, with_plugin, local)
            enter(stock, without, local)
        self.rows += [rows[name] for name in works for rows in (plugin, stock)]

    def first_calls(self):
        def ours(scratch=None, env=None):
            with (
                harness.cluster(1, 2, devices=2, scratch=scratch) as cluster,
                harness.client(cluster.env | (env or {}), "first_calls.py") as child,
            ):
                return harness.result_of(child)

        plugin = Row("First calls of 60 small eager programs, plugin", LOCAL, 0.9)
        cold = Row("First calls of 60 small eager programs, stock client", LOCAL, 0.9)
        warm = Row("The same, with a warm `--scratch`", LOCAL, 1)
        with tempfile.TemporaryDirectory() as scratch:
            ours(scratch)
            for _ in self._rounds("first_calls", 2):
                peer = partial(run_script, "first_calls.py", env=FOUR_DEVICES)
                first, local = ours(), {settings: peer(settings=settings) for settings in FOR_JAX}
                enter({"first_calls": cold}, first, local)
                enter({"first_calls": plugin}, ours(env=PLUGIN), local)
                enter({"first_calls": warm}, ours(scratch), local)
        self.rows += plugin, cold, warm

    def ray(self):
        rows = {
            "chain": Row("Chained tiny operation, 1 host", "Ray actor", 2),
            "round_trip": Row("Dispatch and fetch a scalar, median", "Ray actor", 1 / 1.5),
            "round_trip_p99": Row("The same, p99", "Ray actor", 1 / 1.5),
        }
        isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", RAY_SETUP, self._ray_python]

        @contextlib.contextmanager
        def actor(settings):
            with tempfile.TemporaryDirectory() as home:
                env = TURNS | {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
                with started(
                    "peers/ray_actor.py", env=env, python=isolated, settings=settings
                ) as child:
                    yield child

        for _ in self._rounds("ray"):
            enter(rows, *against(actor, FOR_JAX, on_byways(1, 1, "chain", "round_trip")))
        self.rows += rows.values()

    def transfers(self):
        @contextlib.contextmanager
        def null_server(settings):
            with started("peers/null_server.py", settings=settings) as server:
                env = TURNS | client_variables(Address("127.0.0.1", int(server.stdout.readline())))
                with harness.client(env, "workloads.py", "host_transfers:no") as child:
                    yield child

        between = {"slice_to_slice": Row("256 MiB from slice to slice", "plain TCP socket", 0.6)}
        works = {
            f"{way}_{name}": f"{way.title()} {size}"
            for way in ("upload", "fetch")
            for name, size in (("one", "256 MiB"), ("many", "200 x 1 MiB"))
        }
        idle = "stock client of a server that does no work"
        plugin = {name: Row(f"{work}, plugin", idle, 0.85) for name, work in works.items()}
        stock = {name: Row(f"{work}, stock client", idle) for name, work in works.items()}
        for _ in self._rounds("transfers"):
            plain = partial(started, "peers/plain_socket.py", env=TURNS)
            enter(between, *against(plain, FOR_SOCKETS, on_byways(2, 1, "slice_to_slice")))
            with mock.patch.dict(os.environ, BYWAYS_SHARED_MEMORY="0"):  # A real cluster's route.
                ours = (on_byways(1, 1, "host_transfers", env=env) for env in (PLUGIN, None))
                with_plugin, without, theirs = against(null_server, FOR_SOCKETS, *ours)
            enter(plugin, with_plugin, theirs)
            enter(stock, without, theirs)
        self.rows += between.values()
        self.rows += [rows[name] for name in works for rows in (plugin, stock)]

    def relay(self):
        @contextlib.contextmanager
        def from_afar(relayed, env):
            token = secrets.token_hex(16) if relayed else None
            with (
                harness.cluster(1, 2, token=token) as cluster,
                started("peers/delay_line.py", cluster.address.port) as line,
                contextlib.ExitStack() as stack,
            ):
                near = Address("127.0.0.1", int(line.stdout.readline()))
                if relayed:
                    near = stack.enter_context(harness.relay(near, token))
                env = TURNS | client_variables(near) | env
                yield stack.enter_context(harness.client(env, "workloads.py", "from_afar"))

        works = {
            "far_call": ("a call and a small fetch", "one round trip", 1 / 1.5),
            "far_tree": ("a call and a tree of 8", "one round trip", 1 / 1.8),
            "far_upload": ("upload 256 MiB", "plain TCP socket", None),
            "far_fetch": ("fetch 256 MiB", "plain TCP socket", 0.5),
        }
        relayed = {n: Row(f"40 ms away, {w}, plugin, TLS", *to) for n, (w, *to) in works.items()}
        direct = {n: Row(f"40 ms away, {w}, stock client", to) for n, (w, to, _) in works.items()}
        for _ in self._rounds("relay"):
            plain = partial(started, "peers/far_socket.py", env=TURNS)
            ours = from_afar(True, PLUGIN), from_afar(False, {})
            through, without, peer = against(plain, FOR_SOCKETS, *ours)
            enter(relayed, through, peer)
            enter(direct, without, peer)
        self.rows += [rows[name] for name in works for rows in (relayed, direct)]

    def recovery(self):
        def restarts(settings):
            """Nothing waits to notice the death: both are killed and started again at once."""
            times = []
            with tempfile.TemporaryDirectory() as folder:
                for attempt in range(4):
                    began = time.perf_counter()
                    if attempt == 1:
                        shutil.rmtree(f"{folder}/cache")
                    job = controllers(2, "recovery.py", "restart", folder, settings=settings)
                    with job as (first, _):
                        steps = (line.split() for line in first.stdout if line.startswith("step"))
                        assert (int(next(steps)[1]) > 0) == (attempt > 0), "it did not resume"
                        times.append(time.perf_counter() - began)
                        for _ in range(11):
                            next(steps)
            return {"cold": times[1:2], "warm": times[2:]}

        rows = {
            "warm": Row("From a kill to the next step, compiled before", f"restarting {JAX}", 5),
            "cold": Row("The same, when both must compile", f"restarting {JAX}", 5),
        }

        def survives():
            warm, cold = (run_script("recovery.py", "byways", start) for start in rows)
            return warm | cold

        for _ in self._rounds("recovery"):
            enter(rows, survives(), {settings: restarts(settings) for settings in FOR_JAX})
        self.rows += rows.values()

    def start_up(self):
        def first_result(**options):
            began = time.perf_counter()
            with started("first_result.py", **options) as child:
                assert child.stdout.readline() == "3\n"
                seconds = time.perf_counter() - began
                child.wait()
            return {"start_up": [seconds]}

        row = Row("From `byways run --hosts 2` to a result", "plain local JAX", 1 / 2)
        launched = sys.executable, "-m", "byways", "run", "--hosts=2", "--", sys.executable
        for _ in self._rounds("start_up", 4):
            ours = first_result(python=launched)
            enter({"start_up": row}, ours, {s: first_result(settings=s) for s in (DEFAULTS, TUNED)})
        self.rows.append(row)

    def parity(self):
        workload = ":".join(map(str, ("parity", self._seconds_per_round, *PARITY_MS)))
        for hosts in (2, 4):
            curve = self.curves[hosts] = {ms: Row(f"{ms} ms", JAX) for ms in PARITY_MS}
            rows = {f"parity {ms}": row for ms, row in curve.items()}
            self._against_controllers(f"parity on {hosts} hosts", 1, hosts, rows, workload)
        self.tables.append(report.parity(self.curves))

    def monitoring(self):
        self.tables.append(report.table(*run_script("monitoring.py", 4 * self._count)))

    def shares(self):
        self.tables.append(report.table(*run_script("shares.py", self._seconds_per_round)))

    def gpu(self):
        """Only when it is named. One worker has all the GPUs, as the peer does."""
        count, local = len(list_gpus(os.environ)) or 1, "local JAX on the same GPUs"
        rows = {
            "chain": Row("Chained tiny operation, 1 GPU", local),
            "round_trip": Row("Dispatch and fetch a scalar, median", local),
            "op_by_op": Row(f"All-reduce and add, {count} GPUs", local),
            "fused": Row("128 of those in one call", local),
        } | ({"train_step": Row("Training step, 226 arrays", local)} if count == 2 else {})
        workloads = list(rows)
        for _ in self._rounds("gpu"):  # Not in turns, since each side takes the GPUs' memory.
            (ours,) = in_turns(on_byways(1, 1, *workloads, devices=count, platform="cuda"))
            peer = partial(run_script, "workloads.py", *workloads, env={"JAX_PLATFORMS": "cuda"})
            enter(rows, ours, {settings: peer(settings=settings) for settings in (DEFAULTS, TUNED)})
        self.rows += rows.values()

    def scale(self):
        row = Row("Proxy CPU for a call on 512 simulated hosts", "the same on 8", 1 / 2)
        for _ in self._rounds("scale"):
            large, small = in_turns(*(scale.simulated(n, "calls", TURNS) for n in (512, 8)))
            row.add(large["cpu"], small["cpu"])
        self.rows.append(row)
        growth = Row("The first step on 4,096 simulated hosts", "the same on 512", 1 / 8)
        for _ in self._rounds("scale, first step") if scale.fits(4096) else ():
            growth.add(*([scale.measure(hosts)["time"]] for hosts in (4096, 512)))
        self.rows += [growth] * scale.fits(4096)
        if not self._quick:
            live = scale.measure(8, "live_arrays")
            self.rows.append(Row("Proxy CPU for a call with 100,000 live arrays", "with none"))
            self.rows[-1].add(live["many"], live["few"])
        lines = [("Simulated hosts", "Start-up", "First step", "Its proxy CPU", "Proxy memory")]
        for hosts in (8, 512, 4096) if self._quick else (8, 64, 512, 2048, 4096):
            if not scale.fits(hosts):
                remedy = f"needs `ulimit -Hn {scale.descriptors_for(hosts)}`"
                lines.append((f"{hosts:,}", remedy, "", "", ""))
                continue
            progress.begin(f"scale, {hosts} hosts")
            first = scale.measure(hosts)
            times = (report.duration(first[name]) for name in ("start_up", "time", "cpu"))
            lines.append((f"{hosts:,}", *times, f"{first['memory'] >> 20} MiB"))
        self.tables.append(report.table(*lines))

    def breakdown(self):
        results = run_script("breakdown.py")
        lines = [(name, *map(report.duration, times)) for name, times in results.items()]
        header = "Work", "Time", "Client's CPU", "Proxy's CPU", "Worker's CPU"
        self.tables.append(report.table(header, *lines))

    def footprint(self):
        self.tables.append(report.table(("Of", "Figure"), *run_script("footprint.py").items()))


def main():
    names = [name for name in vars(Suites) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = [name for name in names if name != "gpu"]
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: {' '.join(usual)}")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="half the samples, of the headlines",
    )
    parser.add_argument(
        "--rounds", type=int, help="starts of each side (default: 3, or 1 if quick)"
    )
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    parser.add_argument("--ray-python", default=sys.executable, help="one that has the extra")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"no suite {', '.join(unknown)}: choose from {', '.join(names)}")
    if options.rounds is None:
        options.rounds = 1 if options.quick else 3
    elif options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.quick:
        harness.ENV[QUICK_VARIABLE] = "1"
    options.output.mkdir(parents=True, exist_ok=True)
    suites = Suites(options)
    for name in options.suites or (HEADLINES if options.quick else usual):
        progress.begin(name)
        done = len(suites.rows)
        getattr(suites, name)()
        for row in suites.rows[done:]:
            print(f"{report.speed(row):>22}  {row.work}", file=sys.stderr)
        text = "\n\n".join([report.comparison(suites.rows)] * bool(suites.rows) + suites.tables)
        (options.output / "results.md").write_text(text + "\n")
        rows = [*suites.rows, *(row for curve in suites.curves.values() for row in curve.values())]
        samples = json.dumps(list(map(dataclasses.asdict, rows)))
        (options.output / "samples.json").write_text(samples)
    print(text)
    if suites.rows and suites.curves:
        report.plot(suites.rows, suites.curves, options.output / "performance.png")


if __name__ == "__main__":
    main()
