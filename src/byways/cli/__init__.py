"""The `byways` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from byways import __version__
from byways.errors import BywaysError

COMMANDS = {
    "run": "run a command against a local cluster that lasts as long as it does",
    "up": "start a local cluster that serves client after client",
    "status": "show a cluster's slices, workers and clients",
    "chaos": "kill or freeze a slice's workers, to rehearse a fault",
    "proxy": "start a proxy, which clients connect to",
    "resource-manager": "start a resource manager, which places slices",
    "worker": "start a worker, which owns one host's devices",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="byways", description="One ordinary JAX program drives the devices of many hosts."
    )
    parser.add_argument("--version", action="version", version=f"byways {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in arguments[:1]:  # Importing only this one keeps every role light.
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    try:
        options = parser.parse_args(arguments)
        return int(options.run(options))
    except BywaysError as error:
        print(f"byways {arguments[0]}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
