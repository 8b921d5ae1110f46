"""`byways run`: runs a command against a local cluster that ends when the command does."""

import argparse
import signal
import sys

from byways.base import process
from byways.base.errors import BywaysError
from byways.cli import local
from byways.launch.local.batch import run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND ..."
    local.add_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise BywaysError("name a command, as in: byways run --hosts 2 -- python train.py")
    process.configure_logging("run", options.log_level or "warning")
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    return run_command(local.cluster(options, batch=True), command)
