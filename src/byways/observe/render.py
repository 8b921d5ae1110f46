"""Formats the cluster's status as text for a terminal."""

import time
from collections.abc import Sequence
from typing import Any

from byways.base.logs import printable
from byways.base.topology import plural
from byways.protocol.readings import BOUNDS

_LAST_EVENTS = 8
_TOP_PROGRAMS = 10


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def format_age(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds // 1:.0f} s"


def format_bytes(count: int | None) -> str:
    if count is None:
        return "no answer"
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )


def render_status(status: dict[str, Any]) -> str:
    slices, proxy = status["slices"], status["proxy"]
    ready = sum(slice_["state"] == "ready" for slice_ in slices)
    lines = [
        f"Byways {status['version']}: proxy on {proxy['hostname']} (pid {proxy['pid']}), "
        f"{ready}/{len(slices)} slices ready, {plural(len(status['clients']), 'client')}"
    ]
    if not status["resource_manager"]["connected"]:
        lines.append("The proxy has no connection to its resource manager.")
    rows: list[Sequence[object]] = [
        ("SLICE", "STATE", "HOST", "DEVICES", "ADDRESS", "PID", "MEMORY")
    ]
    for slice_ in slices:
        index, state = slice_["index"], slice_["state"]
        rows += [
            (
                index,
                state,
                w["host"],
                str(len(w["devices"])),
                w["address"],
                w["pid"],
                format_bytes(w["bytes_in_use"]),
            )
            for w in status["workers"]
            if w["slice"] == index
        ] or [(index, state, "-", "-", "-", "-", "-")]
    rows += [("-", "spare", w["host"], "-", w["address"], w["pid"], "-") for w in status["spares"]]
    lines += ["", table(rows)]
    for slice_ in slices:
        lines += ["", slice_["reason"]] if slice_["reason"] else []
        if slice_["waiting_for"]:
            lines += ["", f"Slice {slice_['index']} is waiting for {slice_['waiting_for']}."]
    for w in status["workers"]:
        if slow := w.get("slow"):
            where = f"Slice {w['slice']} host {w['host']} ({w['hostname']})"
            lines += ["", f"{where} is slow, and holds the others up: {slow['cause']}."]
    if memory := status.get("memory"):  # An older proxy sends no such field.
        lines += ["", _memory(memory)] * any(memory.values())
    if repair := status.get("repair"):
        lines += ["", *_repair(repair, memory["copies"] if memory else repair["copy_bytes"])]
    if resume := status.get("resume"):
        lines += ["", *_resume(resume)]
    lines += _section(
        ("CLIENT", "ADDRESS", "STATE", "ARRAYS", "REQUESTS", "MEMORY", "SHARE"),
        [
            (
                "-" if client["number"] is None else client["number"],
                client["address"],
                _client_state(client),
                client["arrays"],
                client["requests"],
                format_bytes(client["bytes_in_use"]),
                f"{client.get('share', 1):g}",
            )
            for client in status["clients"]
        ],
    )
    lines += _section(
        ("PUBLISHED", "BY", "ARRAYS", "MEMORY"),
        [
            (
                *(tree[field] for field in ("name", "publisher", "arrays")),
                _published_memory(tree),
            )
            for tree in status.get("published", ())  # An older proxy sends no such field.
        ],
    )
    lines += _section(("PROGRAM", "CLIENT", "SLICES", "FOR", "QUEUED", "STATE"), _work(status))
    if status.get("programs"):
        lines += _recently(status)
    if status["page_url"]:
        lines += ["", f"Status page: {status['page_url']}"]
    return "\n".join(map(printable, "\n".join(lines).split("\n")))


def _memory(memory: dict[str, int]) -> str:
    clients, published, copies = (
        format_bytes(memory[name]) for name in ("clients", "published", "copies")
    )
    return (
        f"Workers hold {format_bytes(sum(memory.values()))}: {clients} for clients, "
        f"{published} more for published arrays, and {copies} more for safe copies."
    )


def _published_memory(tree: dict[str, Any]) -> str:
    if tree["lost"]:
        return "lost with its slice"
    return format_bytes(tree["bytes"]) + ", being repaired" * (tree.get("state") == "repairing")


def _owner(program: dict[str, Any]) -> object:
    return f"{program['address']} (left)" if program.get("left") else program["client"]


def _recently(status: dict[str, Any]) -> list[str]:
    programs = [
        (
            *(printable(each["name"]), _owner(each), f"{each['calls']:,}"),
            *(format_seconds(each[name] or None) for name in ("seconds", "compile_seconds")),
        )
        for each in status["programs"][:_TOP_PROGRAMS]
    ]
    kinds = list(status["slices"][0]["time"])
    slices = [(s["index"], *(f"{s['time'][kind]:.0%}" for kind in kinds)) for s in status["slices"]]
    return [
        "",
        f"In the last {status['window_seconds']:.0f} s, slices ran programs or waited for:",
        table([("SLICE", *map(str.upper, kinds)), *slices]),
        *_section(("PROGRAM", "CLIENT", "CALLS", "RUNNING", "COMPILING"), programs),
    ]


def _bucket(seconds: float, bounds: Sequence[float]) -> str:
    """Format a latency as the bound of its histogram bucket, with "<=" or "over" before it.

    A quantile that comes from a histogram is known no more exactly than that.
    """
    above = next((bound for bound in bounds if seconds <= bound), None)
    return f"over {format_seconds(bounds[-1])}" if above is None else f"<= {format_seconds(above)}"


def _client_state(client: dict[str, Any]) -> str:
    away = client.get("detached_seconds")  # An older proxy sends no such field.
    return client["state"] if away is None else f"detached for {format_age(away)}"


def _resume(resume: dict[str, Any]) -> list[str]:
    again = f", of which {resume['recomputed']:,} were computed after all"
    skipped = plural(resume["skipped"], "call") + again * bool(resume["recomputed"])
    age = resume["saved_seconds_ago"]
    snapshot = "no snapshot yet"
    if resume["saved_calls"] or resume["saved_bytes"]:
        when = "" if age is None else f", from {format_age(age)} ago"
        calls = plural(resume["saved_calls"], "call")
        snapshot = f"a snapshot of {format_bytes(resume['saved_bytes'])} after {calls}{when}"
    lines = [
        f"Resume: skipped {skipped}, and made {resume['computed']:,} others.",
        f"{resume['location']} has {snapshot}.",
    ]
    if first := resume["first_difference"]:
        call = f"call {first['call']:,} ({first['program']})"
        lines.append(f"The first call that was not there is {call}, {first['reason']}.")
    if computed := resume["computed_again"]:
        calls = plural(computed["calls"], "call")
        lines.append(f"The next run may compute {calls} again, because of {computed['for']}.")
    if resume["trouble"]:
        lines.append(f"The run is unprotected, since it cannot be saved: {resume['trouble']}")
    return lines


def _repair(repair: dict[str, Any], copies: int) -> list[str]:
    kept = format_bytes(repair["upload_bytes"] + repair["callback_bytes"])
    done, lost = plural(repair["repairs"], "repair"), repair["seconds_lost"]
    under_way = f", and {repair['under_way']} under way" * bool(repair["under_way"])
    lines = [
        f"Repair: {done} succeeded so far, with {lost:.1f} s lost{under_way}.",
        f"It keeps {plural(repair['orders'], 'op')} and {kept} on the head, "
        f"{format_bytes(copies)} on workers and "
        f"{format_bytes(repair['scratch_bytes'])} in the scratch location.",
    ]
    if failures := repair.get("failures"):
        arrays = f"{plural(repair['arrays_lost'], 'array')} ({format_bytes(repair['bytes_lost'])})"
        lines.append(f"{plural(failures, 'repair')} failed, and lost {arrays}.")
        lines.append(f"In the last, {printable(repair['last_failure'])}.")
    if repair["state"] != "running":
        lines.append(f"The job is {repair['state']}. Its clients wait until it is resumed.")
    else:
        lines += [
            f"Clients wait for slice {outage['slice']}"
            + ("." if outage["seconds_left"] is None else f", {outage['seconds_left']:.0f} s more.")
            for outage in repair["waiting"]
        ]
    if repair["trouble"]:
        lines.append(f"Some arrays have no safe copy: {repair['trouble']}")
    return lines


def _section(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    return ["", table([heads, *rows])] if rows else []


def _work(status: dict[str, Any]) -> list[Sequence[object]]:
    programs: list[Sequence[object]] = [
        (
            printable(work["program"] or "(not yet sent)"),
            work["client"],
            ",".join(map(str, work["slices"])),
            format_seconds(work["seconds"]),
            work["queued"],
            f"waiting for {work['waiting_for']}" if work["waiting_for"] else "running",
        )
        for work in status["work"]
    ]
    ages = map(format_seconds, status["compiler"]["under_way"])
    return programs + [("(a compilation)", "-", "-", age, "-", "running") for age in ages]


def render_activity(status: dict[str, Any], before: dict[str, Any] | None) -> str:
    """The text that `byways status --watch` adds to the status.

    It has the rate of calls since the earlier status `before`, the latencies and the last events.
    """
    rate = "-"
    if before is not None and before["proxy"] == status["proxy"]:
        calls, seconds = (status[name] - before[name] for name in ("dispatches", "time"))
        rate = f"{calls / seconds:,.0f}"
    latencies = [
        (
            *(
                name.replace("_", " "),
                each["count"],
                format_seconds(each["seconds"] / each["count"]),
            ),
            *(_bucket(each[quantile], BOUNDS) for quantile in ("median", "p99")),
        )
        for name, each in status["latencies"].items()
        if each["count"]
    ]
    events = [
        (
            time.strftime("%H:%M:%S", time.localtime(event["time"])),
            event["slice"],
            event["event"],
            printable(event["detail"]),
        )
        for event in reversed(status["events"][-_LAST_EVENTS:])
    ]
    return "\n".join(
        [
            f"{rate} calls a second, {status['dispatches']:,} in all",
            *_section(("LATENCY", "COUNT", "MEAN", "MEDIAN", "P99"), latencies),
            *_section(("TIME", "SLICE", "EVENT", ""), events),
        ]
    )
