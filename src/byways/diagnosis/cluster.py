"""Finds problems in what the cluster reports about itself."""

from collections.abc import Callable, Iterator
from typing import Any

from byways.diagnosis.findings import Finding, ok, problem, warning
from byways.observe.render import format_bytes

Status = dict[str, Any]

_MAX_LISTED = 5
_NEARLY_FULL = 0.95
_LOGS = "`byways job list` and `byways job logs NAME` say what keeps them"
_SHORTAGES = {
    "absent": f"start its workers, with this cluster's --resource-manager and secret. {_LOGS}",
    "incomplete": f"start the missing workers: a slice is placed only when whole. {_LOGS}",
    "ended": "read that slice's logs, and start the cluster again, with more restarts if need be",
    "shape": "give the proxy and the workers the same --hosts, --devices and --platform",
    "taken": "wait for another proxy to exit, add slices, or ask for fewer",
    "unreachable": "open the workers' ports to the head, or give them --advertise",
    "manager": "start the resource manager, or check the proxy's --resource-manager",
    "placing": "wait a moment",
}


def _listed(names: list[str]) -> str:
    more = len(names) - _MAX_LISTED
    return "; ".join(names[:_MAX_LISTED]) + f"; and {more} more" * (more > 0)


def name_of(worker: Status) -> str:
    return f"slice {worker['slice']} host {worker['host']} ({worker['hostname']})"


def check_cluster(status: Status, ask: Callable[[str], Status]) -> Iterator[Finding]:
    repair = status.get("repair") or {"state": "running", "trouble": None}
    if repair["state"] == "running":
        yield from _slices(status)
    else:
        text = f"the job is {repair['state']}, so its clients wait"
        yield problem("suspended", text, "run `byways job resume NAME`")
    if repair["trouble"]:
        text = f"some arrays have no safe copy: {repair['trouble']}"
        yield warning("unprotected", text, "mend that, and the next snapshot copies them")
    if trouble := (status.get("resume") or {}).get("trouble"):
        text = f"the run is unprotected, since it cannot be saved: {trouble}"
        yield warning("unsaved", text, "mend that, and the next snapshot saves it")
    yield from _capacity(status)
    if slow := [f"{name_of(w)}: {w['slow']['cause']}" for w in status["workers"] if w.get("slow")]:
        fix = "look on that host for other work, a CPU quota, swapping or heat, or replace it"
        yield problem("slow-host", _listed(slow), fix)
    if not status["resource_manager"]["connected"]:
        text = "the proxy has no resource manager: it can place no slice, and will soon exit"
        yield problem("no-manager", text, _SHORTAGES["manager"])
    if silent := [name_of(w) for w in status["workers"] if w["bytes_in_use"] is None]:
        fix = "look at its host: it is frozen, swapping or cut off, and will be given up for dead"
        yield problem("silent-worker", f"no answer from {_listed(silent)}", fix)
    elif len(status["workers"]) > 1:
        yield _links(ask("/reach"))
    if status["scratch"] is not None:
        if trouble := ask("/scratch")["problem"]:
            fix = "let the head write there, or choose another. Until then, nothing is cached"
            yield problem("scratch", trouble, fix)
        else:
            yield ok("scratch", f"the head can write to {status['scratch']}")


def _slices(status: Status) -> Iterator[Finding]:
    slices = status["slices"]
    missing = [slice_ for slice_ in slices if slice_["state"] != "ready"]
    if not missing:
        yield ok("slices", f"{len(slices)} of {len(slices)} are ready")
    bearable = len(missing) <= status["elastic_slices"] and all(
        slice_["state"] == "lost" for slice_ in missing
    )
    for shortage in dict.fromkeys(slice_["shortage"] for slice_ in missing):
        texts = [
            f"slice {each['index']} "
            + (f"was lost because {each['loss']}, and " if each["loss"] else "")
            + f"is waiting for {each['waiting_for']}"
            for each in missing
            if each["shortage"] == shortage
        ]
        name = "cluster-full" if shortage == "taken" else "slices-not-ready"
        yield (warning if bearable else problem)(name, _listed(texts), _SHORTAGES[shortage])


def _capacity(status: Status) -> Iterator[Finding]:
    served = [client["address"] for client in status["clients"] if client["state"] != "waiting"]
    if status["max_clients"] is not None and len(served) >= status["max_clients"]:
        yield problem(
            "cluster-full",
            f"the proxy has --max-clients {status['max_clients']} and serves {_listed(served)}, "
            "so a new client will wait",
            "end one of those programs, such as a notebook's kernel, or raise --max-clients",
        )
    if full := [
        f"device {device['id']} holds {format_bytes(used)} of {format_bytes(limit)}"
        for worker in status["workers"]
        for device in worker["devices"]
        if (used := device["bytes_in_use"])
        and (limit := device["bytes_limit"])
        and used >= _NEARLY_FULL * limit
    ]:
        fix = "`byways status` shows which client holds it. Free arrays, or raise --device-memory"
        yield warning("memory-full", _listed(full), fix)


def _links(reach: Status) -> Finding:
    broken = [
        f"{name_of(link['from'])} cannot reach {name_of(link['to'])} at {link['to']['address']} "
        f"({link['error']})"
        for link in reach["failed"]
    ] + [f"{name_of(worker)} did not finish trying" for worker in reach["silent"]]
    if not broken:
        return ok("workers", f"they reach one another: {reach['tried']} links were tried")
    return problem(
        "workers-apart",
        _listed(broken),
        "allow all TCP ports between workers, since collectives pick their own. If an address is "
        "on the wrong network, give that worker --advertise",
    )
