"""`byways chaos`: kills or freezes a slice's workers, to rehearse a fault."""

import argparse

from byways.base.errors import BywaysError
from byways.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["kill", "freeze"], help="SIGKILL or SIGSTOP")
    add("--slice", type=int, required=True, metavar="N", help="the slice, as clients number it")
    add("--host", type=int, metavar="N", help="only this host of the slice (default: all)")
    add("--seconds", type=float, help="thaw after this long (default: never)")
    shared.add_target(parser)


def run(options: argparse.Namespace) -> int:
    if options.seconds is not None and not (
        options.action == "freeze" and 0 < options.seconds < 1e6
    ):
        raise BywaysError("--seconds goes with freeze, and must be a positive number")
    body = {name: getattr(options, name) for name in ("action", "slice", "host", "seconds")}
    verb = "killed" if options.action == "kill" else "froze"
    for worker in shared.call_target(options, "/chaos", body)["workers"]:
        where = f"{worker['hostname']}, pid {worker['pid']}"
        print(f"{verb} slice {options.slice} host {worker['host']} ({where})")
    return 0
