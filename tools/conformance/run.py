"""Run JAX's own tests on local CPU and through Byways, and compare.

    python tools/conformance/run.py path/to/jax/tests

Use the Python that has the jax of those tests, with Byways, pytest, absl-py, cloudpickle,
flatbuffers and pathwaysutils. A second run with the same --results goes on where the first stopped.
Fails if a test hangs or crashes, or if under 99% pass, leaving aside the client's own limits.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
FILES = """
    array pjit pmap shard_map layout memories multi_device api export linalg python_callback
    custom_partitioning debugging_primitives ffi aot jaxpr_effects mutable_array pickle
    transfer_guard string_array colocated_python
"""
SAMPLES = {"linalg_test": 300}
TARGET = 0.99
BYWAYS = [sys.executable, "-m", "byways", "run", "--hosts=2", "--devices=4", "--"]
COMMON = {"IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
# For each way to run: the launcher, and the client's variables.
WAYS = {
    "local": ([], {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}),
    "stock": (BYWAYS, {"BYWAYS_PLUGIN": "0"}),
    "plugin": (BYWAYS, {"BYWAYS_PLUGIN": "1"}),
}
COLUMNS = ["Pass locally", "Pass with the stock client", "More with the plugin"]
COLUMNS += ["Limits of the client", "Fail"]


def read(path):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return {row["test"]: row for row in rows}


def write(path, results):
    path.write_text("".join(json.dumps(row) + "\n" for row in results.values()))


def run(options, name, way, only=None):
    """Starts pytest again after each crash or hang. Returns each test's last record."""
    launcher, variables = WAYS[way]
    stem = options.results / f"{name}.{way}"
    files = {key: Path(f"{stem}.{key}") for key in ("results", "choice", "hang", "log", "done")}
    order = {key: str(path) for key, path in files.items()} | {"timeout": options.timeout}
    env = os.environ | COMMON | variables | {"CONFORMANCE_ORDER": json.dumps(order)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), env.get("PYTHONPATH")]))
    pytest = [sys.executable, "-m", "pytest", "-q", "-s", "--tb=short", "-p", "recorder"]
    pytest += ["-p", "no:cacheprovider", "-c", os.devnull, "--noconftest", f"{name}.py"]

    results = read(files["results"])
    if options.again and only is not None:
        results = {test: row for test, row in results.items() if row["outcome"] == "passed"}
        write(files["results"], results)
    while not (files["done"].exists() if only is None else set(only) <= set(results)):
        sample = options.sample or SAMPLES.get(name)
        choice = {"only": only, "sample": sample, "done": list(results)}
        files["choice"].write_text(json.dumps(choice))
        with files["log"].open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            subprocess.run([*launcher, *pytest], cwd=options.tests, env=env, **streams)
        before, results = len(results), read(files["results"])
        if len(results) == before:
            sys.exit(f"pytest ran none of the tests that are left in {name}: see {files['log']}")
        last = list(results.values())[-1]
        if last["outcome"] != "crashed":
            files["done"].touch()
        elif stacks := files["hang"].read_text():
            last.update(outcome="hung", detail=stacks)
            write(files["results"], results)
    return results


def judge(options, name, kinds):
    """Yields each test that passes locally, with its column, and its kind if it fails."""

    def among(results, tests, *, passed):
        return [test for test in tests if (results[test]["outcome"] == "passed") == passed]

    local = run(options, name, "local")
    tests = among(local, local, passed=True)
    # Nearly all of this file is callbacks, which the stock client refuses.
    stock = {} if name == "python_callback_test" else run(options, name, "stock", tests)
    plugin = run(options, name, "plugin", among(stock, tests, passed=False) if stock else tests)
    for test in tests:
        rows = [results[test] for results in (stock, plugin) if test in results]
        if broken := [row for row in rows if row["outcome"] in ("crashed", "hung")]:
            yield test, "Fail", broken[0]["outcome"]
        elif passed := [row for row in rows if row["outcome"] == "passed"]:
            yield test, COLUMNS[1 if passed[0] is stock.get(test) else 2], None
        else:
            text = f"{name}::{test}\n{rows[-1]['detail']}"
            kind = next((kind for kind in kinds if re.search(kind["pattern"], text)), {})
            column = "Limits of the client" if "client" in kind else "Fail"
            yield test, column, kind.get("name", "unexplained")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tests", type=Path, help="the folder `tests` of JAX's sources")
    everything = [f"{name}_test" for name in FILES.split()]
    parser.add_argument("files", nargs="*", default=everything)
    parser.add_argument("--results", type=Path, default=Path("build/conformance"))
    parser.add_argument("--sample", type=int, help="at most this many tests from each file")
    parser.add_argument("--timeout", type=float, default=300, help="seconds that make a hang")
    parser.add_argument("--again", action="store_true", help="repeat what failed through Byways")
    options = parser.parse_intermixed_args()
    names = [name.removesuffix(".py") for name in options.files]
    if missing := [name for name in names if not (options.tests / f"{name}.py").is_file()]:
        parser.error(f"{options.tests} has no {missing[0]}.py: name the folder of JAX's tests")
    options.results = options.results.resolve()
    options.results.mkdir(parents=True, exist_ok=True)
    kinds = tomllib.loads((HERE / "known.toml").read_text())["kind"]

    def line(*cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    line("File", *COLUMNS)
    line(*["---"] * (len(COLUMNS) + 1))
    total, failures = Counter(), {}
    for name in names:
        counts = Counter()
        for test, column, kind in judge(options, name, kinds):
            counts.update(["Pass locally", column])
            if kind:
                failures.setdefault((column, kind), []).append(f"{name}::{test}")
        line(f"`{name}`", *(counts[column] for column in COLUMNS))
        total += counts
    line("All", *(total[column] for column in COLUMNS))
    for (column, kind), tests in sorted(failures.items()):
        print(f"\n{column}: {kind} ({len(tests)})", *tests, sep="\n  ")
    share = 1 - total["Fail"] / max(total["Pass locally"] - total["Limits of the client"], 1)
    print(f"\n{share:.2%} pass, leaving aside the limits of the client")
    broken = any(kind in ("crashed", "hung") for _, kind in failures)
    sys.exit(int(broken or share < TARGET))


if __name__ == "__main__":
    main()
