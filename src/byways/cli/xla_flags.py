"""Parses `--xla_*` flags. XLA has hundreds, so argparse sees each as `--xla-flag=FLAG`."""

import argparse
from collections.abc import Sequence

from byways.base.libtpu import is_libtpu_flag


def wrap(arguments: Sequence[str]) -> list[str]:
    return [f"--xla-flag={word}" if _is_xla(word) else word for word in arguments]


def _is_xla(word: str) -> bool:
    return word.startswith("--xla_") or is_libtpu_flag(word)


def parse_for_job(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments of `job` or `connect`, and collects any XLA flags in `xla_flags`.

    Only words that the parser does not recognize count as XLA flags, since the value of a flag such
    as `--command` may look like one.
    """
    options, rest = parser.parse_known_args(arguments)
    if rest and not (hasattr(options, "xla_flags") and all(map(_is_xla, rest))):
        is_command = hasattr(options, "trailing") and not rest[0].startswith("-")
        hint = ". Put -- before the command to run" * is_command
        parser.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    if rest:
        options.xla_flags = [*(options.xla_flags or ()), *rest]
    return options


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    options = parser.parse_args(wrap(arguments))
    if command := getattr(options, "command", None):  # Undo `wrap` in the user's command.
        options.command = list(arguments[-len(command) :])
    return options
