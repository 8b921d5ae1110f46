"""The messages and errors of `byways job resume`, which are the same on every engine."""

from byways.base.errors import BywaysError
from byways.launch.engine import Report


def carries_on(name: str) -> str:
    return f"{name} carries on as soon as it has its slices"


def started_again(name: str, where: str) -> str:
    return f"{name} starts again, and skips what it has done: {where}"


def succeeded(name: str) -> str:
    return f"{name} has succeeded, so there is nothing to resume"


def nothing_kept(report: Report) -> BywaysError:
    reason = f" ({report.reason})" if report.reason else ""
    return BywaysError(
        f"{report.name} is {report.status}{reason}, and not running. It had no --resume, so its "
        "work ended with its head. Submit it again, with --resume LOCATION to keep the next run"
    )


def still_ending(name: str) -> BywaysError:
    return BywaysError(f"the last run of {name} is still ending its parts: try again later")
