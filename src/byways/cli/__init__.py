"""The `byways` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import contextlib
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from byways.base import logs
from byways.base.errors import BywaysError, FailureError
from byways.base.version import __version__
from byways.cli import xla_flags
from byways.launch.google import flags as google
from byways.launch.spec.settings import ROLES

COMMANDS = {
    "run": "run a command against a local cluster that lasts as long as it does",
    "up": "start a local cluster that serves client after client",
    "job": "submit, list, follow and cancel workloads: here, over SSH, on Slurm or Kubernetes",
    "connect": "point a client at a cluster, over a link that is made again when it drops",
    "disconnect": "end a client's session, and free its arrays",
    "interrupt": "cancel a client's running and queued programs",
    "share": "set a client's weight, by which it shares devices with others",
    "config": "set and show the defaults of workloads",
    "slurm": "prepare a Slurm cluster for workloads",
    "ssh": "prepare plain machines for workloads",
    "cluster": "create, describe, list and delete Slurm clusters with TPUs on Google Cloud",
    "compile": "compile a command's programs for a topology, with no cluster running",
    "status": "show a cluster's slices, workers and clients",
    "doctor": "find out why a client cannot use a cluster, and how to mend it",
    "check": "try every device and link of a cluster, and name any that is wrong or slow",
    "chaos": "kill or freeze a slice's workers, to rehearse a fault",
    "proxy": "start a proxy, which clients connect to",
    "resource-manager": "start a resource manager, which places slices",
    "worker": "start a worker, which owns one host's devices",
}


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="byways", description="One ordinary JAX program drives the devices of many hosts."
    )
    parser.add_argument("--version", action="version", version=f"byways {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in arguments[:1]:  # Importing only this command keeps every role light.
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _parse(arguments: list[str], stack: contextlib.ExitStack) -> argparse.Namespace:
    if "--" in arguments and (arguments[0] == "connect" or arguments[:2] == ["job", "submit"]):
        # argparse cannot tell a command from the positional arguments before it.
        at = arguments.index("--")
        options = xla_flags.parse_for_job(_parser(arguments), arguments[:at])
        options.trailing = arguments[at + 1 :]
        return options
    translation = google.Translation(arguments)
    arguments = translation.arguments
    if not translation.foreign:
        if arguments[:1] in (["job"], ["connect"]):
            return xla_flags.parse_for_job(_parser(arguments), arguments)
        return xla_flags.parse(_parser(arguments), arguments)
    options, unknown = _parser(arguments).parse_known_args(xla_flags.wrap(arguments))
    google.ignore(arguments[0], unknown)
    translation.settle_shapes(options, stack)
    return options


def _peek(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="byways", add_help=False, allow_abbrev=False)
    parser.add_argument("--log-format", choices=logs.FORMATS)
    return parser.parse_known_args(arguments)[0]


def _choose_log_format(options: argparse.Namespace) -> None:
    """Puts `--log-format` in the environment, so that it reaches every child process."""
    if name := getattr(options, "log_format", None):
        os.environ[logs.FORMAT_VARIABLE] = name


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if arguments and (arguments[0] in ROLES or arguments[0] not in COMMANDS):
            _choose_log_format(_peek(arguments))  # A role may warn while it reads its flags.
        with contextlib.ExitStack() as stack:
            options = _parse(arguments, stack)
            _choose_log_format(options)
            return int(options.run(options))
    except BrokenPipeError:  # As in `byways job logs NAME | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (BywaysError, FailureError, OSError) as error:
        command = next((word for word in arguments[:1] if word in COMMANDS), "")
        logs.say(command, logging.ERROR, str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
