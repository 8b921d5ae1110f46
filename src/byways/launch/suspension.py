"""Asks a workload's proxy to suspend or resume, in the same way on every engine."""

import time
from collections.abc import Callable

from byways.base.errors import BywaysError
from byways.observe.remote import Ask

REASON = "its arrays are in storage until `byways job resume`"
# The pause between polls grows, since on Kubernetes each poll starts a `kubectl exec`.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


def save(ask: Ask, wanted: Callable[[], bool] = lambda: True) -> None:
    """Suspends the proxy, and returns once all the workers' arrays are in storage."""
    repair, pause = ask("/suspend", {})["repair"], _FIRST_PAUSE
    while repair["state"] == "suspending" and wanted():
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
        repair = ask("/repair", None)["repair"]
    if repair["state"] != "suspended":
        resume_proxy(ask)
        raise BywaysError(repair["refusal"] or "it was resumed before everything was saved")


def resume_proxy(ask: Ask) -> None:
    ask("/resume", {})


def not_suspended(name: str, cause: object) -> BywaysError:
    return BywaysError(f"{name} is not suspended, and keeps its slices: {cause}")
