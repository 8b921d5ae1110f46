"""Describes repair, which rebuilds the arrays of lost slices, for operators.

The status gets its current state, and the event history gets the outcome of each repair.
"""

import re
from typing import Any

from byways.base.topology import plural
from byways.observe.history import History
from byways.observe.render import format_bytes
from byways.proxy.admin.published import size_of
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.recovery.outages import Outcome

_MAX_NAMES, _MAX_NAME = 3, 100
_ADVICE = re.compile(r"(\. (Its arrays are gone|Go on without it|Restore a checkpoint)| \[Place).*")
"""Matches the advice at the end of a lost slice's error message, which events leave out."""


def record_repair(
    proxy: Proxy, history: History, session: int, index: int, outcome: Outcome
) -> None:
    client = proxy.time_accounting.labels.get(session)
    who = f"client {client.number} ({client.address})" if client else "the published arrays"
    fields = {"client": client and client.number, "address": client and client.address}
    if outcome.failure is None:
        return history.repaired(index, who, outcome.calls, fields)
    lost, size = outcome.lost, sum(map(size_of, outcome.lost.values()))
    what = f"{plural(len(lost), 'array')} ({format_bytes(size)})" if lost else "unfinished work"
    text = f"{who} lost {what}"
    if client is None:
        trees = sorted(proxy.published.trees.items())
        names = [
            repr(n[:_MAX_NAME]) for n, tree in trees if not lost.keys().isdisjoint(tree.handles)
        ]
        more = f" and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)
        text = f"the published {', '.join(names[:_MAX_NAMES]) or 'arrays'}{more} lost {what}"
    cause = _ADVICE.sub("", outcome.failure.message)
    history.failed(index, f"{text}: {cause}", len(lost), size, fields)


def describe_repair(proxy: Proxy, history: History) -> dict[str, Any] | None:
    if (outages := proxy.outages) is None:
        return None
    repairers = [each.repairer for each in proxy.sessions.values() if each.repairer]
    protectors = [repairer.protector for repairer in repairers]
    copies = [protector.snapshotter.bytes_kept() for protector in protectors]
    timeout = outages.policy.timeout
    return {
        "state": outages.suspension.value,
        "refusal": outages.refusal,
        "under_way": sum(repairer.repair is not None for repairer in repairers),
        "copying": not all(protector.snapshotter.idle for protector in protectors),
        "repairs": sum(history.repairs.counts),
        "seconds_lost": history.repairs.seconds,
        "failures": history.failures,
        "arrays_lost": history.arrays_lost,
        "bytes_lost": history.bytes_lost,
        "last_failure": history.last_failure,
        "waiting": [
            {
                "slice": index,
                # The timeout runs only while there are clients.
                "seconds_left": timeout - outage.seconds if outage.timed and proxy.slots else None,
            }
            for index, outage in outages.awaited.items()
        ],
        "orders": sum(protector.ops_kept() for protector in protectors),
        "upload_bytes": sum(each.uploads.bytes_kept() for each in proxy.sessions.values()),
        "callback_bytes": sum(protector.recordings.size for protector in protectors),
        "copy_bytes": sum(memory for memory, _ in copies),
        "scratch_bytes": sum(files for _, files in copies),
        "trouble": next(filter(None, (protector.trouble for protector in protectors)), None),
    }
