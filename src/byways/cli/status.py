"""`byways status`: shows a cluster's slices, workers and clients, once or continuously."""

import argparse
import json
import math
import shutil
import sys
import time

from byways.base.errors import BywaysError
from byways.cli import options as shared
from byways.observe.render import render_activity, render_status

_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_target(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.add_argument(
        "--watch",
        type=float,
        nargs="?",
        const=1.0,
        metavar="SECONDS",
        help="keep it up to date, with rates, latencies and losses (default: every second)",
    )


def _show(text: str) -> None:
    """Prints `text`. On a terminal it replaces what is on the screen, instead of scrolling."""
    if sys.stdout.isatty():
        width, height = shutil.get_terminal_size()
        lines = [line[: width - 1] + _CLEAR_LINE for line in text.splitlines()[: height - 1]]
        text = _HOME + "\n".join(lines) + _CLEAR_BELOW
    print(text, flush=True)


def _watch(options: argparse.Namespace) -> None:
    last = None
    while True:
        try:
            status = shared.call_target(options, "/status/live")
        except BywaysError as error:
            if last is None:
                raise
            _show(json.dumps({"error": str(error)}) if options.json else f"{error}\n")
        else:
            if options.json:
                print(json.dumps(status), flush=True)
            else:
                _show(f"{render_status(status)}\n\n{render_activity(status, last)}\n")
            last = status
        time.sleep(options.watch)


def run(options: argparse.Namespace) -> int:
    if options.watch is not None:
        if not 0.1 <= options.watch < math.inf:
            raise BywaysError("--watch takes a number of seconds, from 0.1 up")
        _watch(options)
    status = shared.call_target(options, "/status")
    print(json.dumps(status, indent=2) if options.json else render_status(status))
    return 0
