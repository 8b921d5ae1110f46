"""`byways slurm setup`: builds the nodes' shared Python environment, and checks the partitions."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from byways.cli.workload_flags import add_settings, resolve
from byways.launch.slurm import setup
from byways.launch.spec.settings import SLURM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "build the Python environment that the nodes share, and check the partitions"
    add_setup(
        parser, SLURM, about, ("state_dir", "python", "partition", "head_partition", "account")
    )


def add_setup(
    parser: argparse.ArgumentParser, on: str, about: str, settings: Sequence[str]
) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    action = actions.add_parser("setup", help=about, description=about, allow_abbrev=False)
    action.set_defaults(on=on)
    add = action.add_argument
    add("--source", metavar="PATH", help="Byways, for pip (default: where this one came from)")
    add("--package", action="append", default=[], metavar="SPEC", help="also install this")
    add(
        "--requirement",
        "-r",
        action="append",
        default=[],
        type=Path,
        metavar="PATH",
        help="also install what this requirements file lists",
    )
    add("--force", action="store_true", help="install again, though nothing has changed")
    add_settings(action, settings)


def run(options: argparse.Namespace) -> int:
    settings = resolve(options)
    partitions = setup.chosen_partitions(settings)
    if settings.python:
        print(f"building nothing, since python is set to {settings.python}")
    else:
        inputs = options.source, options.package, options.requirement, options.force
        for step in setup.build(settings, *inputs):
            print(step, flush=True)
    for partition in partitions:
        print(setup.check(settings, partition), flush=True)
    return 0
