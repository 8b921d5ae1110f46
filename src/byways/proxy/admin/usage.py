"""Recent programs, and how each slice's time divides, for the status."""

from typing import Any

from byways.protocol.readings import Spent
from byways.proxy.core.monitoring.usage import ClientLabel, Usage
from byways.proxy.core.proxy import Proxy

MAX_LISTED = 50


def _describe_client(proxy: Proxy, client: ClientLabel) -> dict[str, Any]:
    left = proxy.sessions.get(client.session) not in proxy.slots
    return {"client": client.number, "address": client.address, "left": left}


def describe_programs(proxy: Proxy) -> list[dict[str, Any]]:
    """The recent programs that took the most time, counting both runs and compilation."""
    programs = sorted(proxy.time_accounting.usage.programs(), key=lambda each: -each[2] - each[3])
    return [
        {"name": program.name, **_describe_client(proxy, program.client)}
        | {"calls": calls, "seconds": seconds, "compile_seconds": compiling}
        for program, calls, seconds, compiling in programs[:MAX_LISTED]
    ]


def describe_time(usage: Usage, index: int) -> dict[str, Any]:
    shares = usage.shares_of(index)
    return {
        "time": {what.value: round(shares[what], 4) for what in Spent},
        "useful": round(shares[Spent.RUNNING], 4),
    }
