"""What `--resume` costs while all is well, and how fast a second run skips.

    python benchmarks/resume.py [demo] [large] [restoring] [skipping] [restart]

For the first two, a cluster with the flag and one without take turns. The one that waits is stopped
altogether, so that its snapshots fall in its own time. The runs are stored in TMPDIR.
"""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time

import psutil

import harness
import repair
import report

SECONDS = 150
RESTART_SECONDS = 600
SKIPPED_STEPS = 10**5
DEMO = harness.HERE.parent / "examples" / "train_transformer.py"


def slowdown(work, steps_a_turn):
    """Returns how long a step takes, and how much slower the flag makes it."""
    with contextlib.ExitStack() as stack:
        folder, sides, spent, turns = stack.enter_context(tempfile.TemporaryDirectory()), {}, {}, 0
        for location in folder, None:
            options = {"resume": location, "worker_timeout": 600}
            sides[location], spent[location] = repair.Side(stack, work, 2, slices=1, **options), 0.0
            sides[location].signal(signal.SIGSTOP)
        while spent[None] < SECONDS:
            for location in list(sides)[:: (-1) ** turns]:
                sides[location].signal(signal.SIGCONT)
                spent[location] += sides[location].run(steps_a_turn)
                sides[location].signal(signal.SIGSTOP)
            turns += 1
            harness.progress.turn()
        sides[folder].signal(signal.SIGCONT)
        status = sides[folder].cluster.status()["resume"]
        assert status["trouble"] is None and 2 * status["saved_calls"] > status["computed"], status
    return report.duration(spent[None] / turns / steps_a_turn), spent[folder] / spent[None] - 1


def demo():
    step, slower = slowdown(repair.demo, 100)
    yield f"The demo's steps of {step}, against no flag", f"{slower:+.1%}", "+3%"


def large():
    step, slower = slowdown(repair.large, repair.LARGE_TURN)
    yield f"1 GiB of state, steps of {step}, against no flag", f"{slower:+.1%}", "+5%"


def restore_and_train(checkpoint, step_number):
    """Saves 256 MiB with Orbax. It prints the time that restoring them and 100 steps take."""
    import jax
    import jax.numpy as jnp
    import orbax.checkpoint as ocp

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    step = jax.jit(
        lambda x: jax.lax.fori_loop(0, 7, lambda _, x: jnp.tanh(x) + 1, x), donate_argnums=0
    )
    like = jax.ShapeDtypeStruct((1 << 26,), jnp.float32, sharding=rows)
    with ocp.StandardCheckpointer() as saver:
        saver.save(
            checkpoint,
            {"x": jnp.full(like.shape, int(step_number), like.dtype, device=rows)},
            force=True,
        )
        saver.wait_until_finished()
        began = time.perf_counter()
        x = saver.restore(checkpoint, {"x": like})["x"]
    for _ in range(100):
        x = step(x)
    x.block_until_ready()
    print(time.perf_counter() - began)


def restoring():
    """Each round has a new checkpoint, so the flag can skip no step of the last round."""
    spent = {True: 0.0, False: 0.0}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(4):
            for flag in (True, False)[:: (-1) ** number]:
                options = {"resume": f"{folder}/run" if flag else None, "log_level": "error"}
                with harness.cluster(1, 2, **options) as cluster:
                    env = cluster.env | harness.PLUGIN | {"ENABLE_PATHWAYS_PERSISTENCE": "1"}
                    words = "restore_and_train", f"{folder}/checkpoint", number
                    with harness.client(env, "resume.py", *words) as client:
                        spent[flag] += harness.result_of(client)
    title = f"Restoring its own 256 MiB, and {spent[False] / 4:.0f} s of steps, against no flag"
    yield title, f"{spent[True] / spent[False] - 1:+.1%}", "no slower"


def loop(steps, proxy):
    """A batch of 6 KiB goes up at each step, and a loss comes down. It prints its figures."""
    import jax
    import numpy as np

    import train_transformer

    train_transformer.register_backend()
    steps, proxy = int(steps), int(proxy)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    step = jax.jit(lambda w, x: (w * 0.5 + x, (w * x).mean()), donate_argnums=0)
    weights, marks, total = jax.device_put(np.zeros((24, 64), np.float32), rows), [], 0.0
    for index in range(steps + 1):
        if index in (steps // 10, steps):
            marks += [time.perf_counter(), psutil.Process(proxy).memory_info().rss]
        batch = jax.device_put(np.full((24, 64), index, np.float32), rows)
        weights, loss = step(weights, batch)
        total += float(loss)
    print([0.9 * steps / (marks[2] - marks[0]), marks[1], marks[3], total])


def skipping():
    def run(env):
        with harness.cluster(1, 2, resume=folder, log_level="error") as cluster:
            words = "loop", SKIPPED_STEPS, cluster.pids["proxy"]
            with harness.client(cluster.env | env, "resume.py", *words) as client:
                return harness.result_of(client), cluster.status()["resume"]

    with tempfile.TemporaryDirectory() as folder:
        (computing, _, _, total), _ = run(harness.PLUGIN)
        for name, env in ("with the plugin", harness.PLUGIN), ("with the stock client", {}):
            (rate, early, late, again), status = run(env)
            assert again == total and (status["skipped"], status["computed"]) == (
                SKIPPED_STEPS + 1,
                0,
            )
            yield f"Skipping, {name}", f"{rate:,.0f} steps a second", "500"
            sizes = f"{early >> 20} MiB, then {late >> 20} MiB"
            yield "The proxy's memory at 10,000 and 100,000 of those steps", sizes, "flat"
    yield "Computing the same steps, with the plugin", f"{computing:,.0f} steps a second", ""


def restart():
    """Everything is killed after ten minutes. The demo prints every fifth step."""

    @contextlib.contextmanager
    def started():
        flags = "--hosts=2", f"--resume={folder}", "--", sys.executable, DEMO, "--steps=10000000"
        command = [sys.executable, "-m", "byways", "run", *flags]
        env = {name: value for name, value in harness.ENV.items() if name != "BYWAYS_PLUGIN"}
        with subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as child:
            yield child.stdout
            harness.kill_tree(child.pid)

    def step_in(line):
        return int(found[1]) if (found := re.match(r"step +(\d+)", line)) else 0

    with tempfile.TemporaryDirectory() as folder:
        with started() as lines:
            began = time.perf_counter()
            reached = next(
                step
                for step in map(step_in, lines)
                if step and time.perf_counter() - began > RESTART_SECONDS
            )
        began = time.perf_counter()
        with started() as lines:
            for line in lines:
                if found := re.search(r"skipped ([\d,]+) calls", line):
                    skipped, skipping = int(found[1].replace(",", "")), time.perf_counter() - began
                if step_in(line) > reached:
                    break
            seconds = time.perf_counter() - began
    title = f"From the second command to the first new step, after {reached:,} steps of the demo"
    replay = f"{seconds - skipping:.1f} s to replay {reached - skipped}"
    yield title, f"{skipping:.1f} s, and {replay}", "30 s, and the replay"


SUITES = {
    "demo": demo,
    "large": large,
    "restoring": restoring,
    "skipping": skipping,
    "restart": restart,
}

CLIENTS = {"loop": loop, "restore_and_train": restore_and_train}

if __name__ == "__main__" and CLIENTS.keys() & sys.argv[1:2]:
    CLIENTS[sys.argv[1]](*sys.argv[2:])
elif __name__ == "__main__":
    lines = [("Work", "Measured", "Target")]
    for name in sys.argv[1:] or SUITES:
        harness.progress.begin(name)
        lines += SUITES[name]()
    print(report.table(*lines))
