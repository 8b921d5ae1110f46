"""A pytest plugin for `run.py`: picks the tests, and records each as it begins and ends."""

import faulthandler
import hashlib
import json
import os

import jax
import pytest

ORDER = json.loads(os.environ["CONFORMANCE_ORDER"])

if os.environ["JAX_PLATFORMS"] == "proxy" and jax.__version_info__ < (0, 12):
    from pathwaysutils import proxy_backend

    proxy_backend.register_backend_factory()


def name_of(node):
    return node.nodeid.partition("::")[2]


def record(name, outcome, detail=""):
    with open(ORDER["results"], "a") as results:
        print(json.dumps({"test": name, "outcome": outcome, "detail": detail}), file=results)


def pytest_collection_modifyitems(items):
    with open(ORDER["choice"]) as file:
        choice = json.load(file)
    wanted = choice["only"]
    if wanted is None:
        names = sorted(map(name_of, items), key=lambda n: hashlib.sha256(n.encode()).digest())
        wanted = names[: choice["sample"]]
    wanted = set(wanted) - set(choice["done"])
    items[:] = [item for item in items if name_of(item) in wanted]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    item.outcome = "passed", ""
    record(name_of(item), "crashed")  # This stands if the process never gets any further.
    with open(ORDER["hang"], "w") as stacks:
        faulthandler.dump_traceback_later(ORDER["timeout"], exit=True, file=stacks)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()
            record(name_of(item), *item.outcome)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if not report.passed and item.outcome[0] != "failed":
        item.outcome = report.outcome, report.longreprtext[-6000:]
    return report
