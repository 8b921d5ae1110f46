"""The `setup` action and its flags, which `byways slurm` and `byways ssh` share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from byways.cli.workload_flags import add_settings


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
