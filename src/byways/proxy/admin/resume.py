"""Describes the state of `--resume` for the status."""

import dataclasses
import time
from typing import Any

from byways.proxy.core.proxy import Proxy


def describe_resume(proxy: Proxy) -> dict[str, Any] | None:
    if (resumption := proxy.resumption) is None:
        return None
    record, totals = resumption.record, resumption.totals
    tracks = record.manifest.tracks.values()
    until, purpose = max(((t.computed_until, t.computed_for) for t in tracks), default=(0, ""))
    first, age = totals.first_difference, record.age
    if age is None and record.manifest.written is not None:  # An earlier proxy has stored it.
        age = max(time.time() - record.manifest.written, 0.0)
    return {
        "location": record.location,
        "skipped": totals.skipped,
        "recomputed": totals.recomputed,
        "computed": totals.computed,
        "first_difference": first and dataclasses.asdict(first),
        "saved_calls": sum(track.calls for track in tracks),
        "saved_bytes": sum(array.size for track in tracks for array in track.arrays.values()),
        "saved_seconds_ago": age,
        "saving": bool(resumption.leaving)
        or any(each.resumer.saver.is_needed for each in proxy.slots if each.resumer),
        "computed_again": {"calls": until, "for": purpose} if until else None,
        "trouble": record.trouble,
    }
