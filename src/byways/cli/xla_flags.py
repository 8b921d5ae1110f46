"""`--xla_*` flags. XLA has hundreds, so argparse sees each as `--xla-flag=FLAG`."""

import argparse
from collections.abc import Sequence


def disguise(arguments: Sequence[str]) -> list[str]:
    return [f"--xla-flag={word}" if word.startswith("--xla_") else word for word in arguments]


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    options = parser.parse_args(disguise(arguments))
    if command := getattr(options, "command", None):  # The user's own words stay as they were.
        options.command = list(arguments[-len(command) :])
    return options
