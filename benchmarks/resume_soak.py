"""Kills the demo's whole cluster again and again, and checks its losses against an unbroken run.

    python benchmarks/resume_soak.py [KILLS] [SEED]

Most kills come at a random time after the demo has begun to compute. The others come while it
starts or skips, or as soon as a snapshot's or a manifest's file is being written.
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import harness
from byways.protocol.resume import FOLDER

DEMO = harness.HERE.parent / "examples" / "train_transformer.py"
PATIENCE = 120.0


def start(log, steps, *flags):
    command = [sys.executable, "-m", "byways", "run", "--hosts=2", *flags, "--", sys.executable]
    env = {name: value for name, value in harness.ENV.items() if name != "BYWAYS_PLUGIN"}
    with log.open("w") as output:
        return subprocess.Popen(
            [*command, DEMO, f"--steps={steps}"], env=env, stdout=output, stderr=output
        )


def losses_in(log):
    return {int(s): loss for s, loss in re.findall(r"step +(\d+) +loss (\S+) ", log.read_text())}


def wait_until(condition, child, log):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert child.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.002)


def main(kills=100, seed=0):
    rng, seen, moments = random.Random(seed), {}, Counter()
    with tempfile.TemporaryDirectory() as folder:
        log, root = Path(folder, "log"), Path(folder, "run", FOLDER)
        flags = f"--resume={folder}/run", f"--scratch={folder}/scratch", "--max-replay=2"

        def is_computing():
            return "not there is" in log.read_text() or (is_first and losses_in(log))

        def files():
            return {path.name for path in (*root.glob("arrays/*"), *root.glob("manifest.*"))}

        for _ in range(kills):
            is_first, child = not (root / "manifest").exists(), start(log, 10**7, *flags)
            moments[moment := rng.choice(["starting", "computing", "computing", "writing"])] += 1
            if moment != "starting":
                wait_until(is_computing, child, log)
            if moment == "writing":
                before = files()
                wait_until(lambda before=before: files() - before, child, log)
            time.sleep(rng.uniform(0, {"starting": 3, "computing": 3, "writing": 0.08}[moment]))
            assert child.poll() is None and harness.kill_tree(child.pid), log.read_text()
            child.wait()
            assert "computing again" not in log.read_text(), log.read_text()
            for step, loss in losses_in(log).items():
                assert seen.setdefault(step, loss) == loss, f"step {step} has changed"
            harness.progress.turn()

        steps = max(seen) + 5
        assert start(log, steps, *flags).wait() == 0, log.read_text()
        resumed, skipped = losses_in(log), re.search(r"skipped ([\d,]+) calls", log.read_text())[1]
        assert start(log, steps).wait() == 0, log.read_text()
        assert resumed == losses_in(log) and seen.items() <= resumed.items(), "a loss differs"
    print(f"{kills} kills {dict(moments)}: {steps:,} steps have the losses of an unbroken run.")
    print(f"The last run skipped {skipped} of them.")


if __name__ == "__main__":
    harness.progress.begin("kills")
    main(*map(int, sys.argv[1:]))
