"""Describes the state of repair for the status."""

from typing import Any

from byways.observe.history import History
from byways.proxy.core.proxy import Proxy


def describe_repair(proxy: Proxy, history: History) -> dict[str, Any] | None:
    if (outages := proxy.outages) is None:
        return None
    repairers = [each.repairer for each in proxy.sessions.values() if each.repairer]
    protectors = [repairer.protector for repairer in repairers]
    copies = [protector.snapshotter.bytes_kept() for protector in protectors]
    return {
        "state": outages.suspension.value,
        "refusal": outages.refusal,
        "under_way": sum(repairer.repair is not None for repairer in repairers),
        "copying": not all(protector.snapshotter.idle for protector in protectors),
        "repairs": sum(history.repairs.counts),
        "seconds_lost": history.repairs.seconds,
        "waiting": [
            {
                "slice": index,
                "seconds_left": outages.policy.timeout - outage.seconds if outage.timed else None,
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
