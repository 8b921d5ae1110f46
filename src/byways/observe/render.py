"""The cluster's status, for a terminal."""

from collections.abc import Sequence
from typing import Any

from byways.topology import plural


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
        index, state, devices = slice_["index"], slice_["state"], slice_["devices_per_host"]
        rows += [
            (
                index,
                state,
                w["host"],
                devices,
                w["address"],
                w["pid"],
                format_bytes(w["bytes_in_use"]),
            )
            for w in status["workers"]
            if w["slice"] == index
        ] or [(index, state, "-", "-", "-", "-", "-")]
    rows += [("-", "spare", w["host"], "-", w["address"], w["pid"], "-") for w in status["spares"]]
    lines += ["", table(rows)]
    if reasons := [slice_["reason"] for slice_ in slices if slice_["reason"]]:
        lines += ["", *reasons]
    if clients := [
        (c["address"], c["state"], c["arrays"], c["requests"]) for c in status["clients"]
    ]:
        lines += ["", table([("CLIENT", "STATE", "ARRAYS", "REQUESTS"), *clients])]
    return "\n".join(lines)
