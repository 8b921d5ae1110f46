"""Makes command-line flags from settings, and reads the settings back from parsed flags."""

import argparse
from collections.abc import Mapping
from typing import Any

from byways.launch.spec.local import LocalSpec
from byways.launch.spec.settings import Kind, Setting, settings_of

Settings = Mapping[str, Setting]

LOGGING = ("log_level", "log_format")
_TYPES = {Kind.NUMBER: int, Kind.TIMEOUT: float}


def named(*names: str, role: str | None = None) -> Settings:
    """Selects cluster settings: those in `names`, and all that the process `role` accepts.

    `role` is the proxy, the resource manager or a worker. The result is keyed by setting name.
    """
    return {n: it for n, it in settings_of(LocalSpec).items() if n in names or role in it.roles}


def add_flag(parser: argparse._ActionsContainer, name: str, it: Setting, **more: Any) -> None:
    """Adds the flag of the setting `it`. `more` has further options for `add_argument`.

    A flag that the user does not give parses as None, unless `more` has a default.
    """
    default = more.get("default", it.default)
    about = it.about if default in (None, False, "", ()) else f"{it.about} (default: {default})"
    options: dict[str, Any] = {"metavar": it.metavar or None, "choices": it.choices}
    if it.kind is Kind.SWITCH:
        can_be_on = it.default is not False
        options = {"action": argparse.BooleanOptionalAction if can_be_on else "store_true"}
    elif it.kind in (Kind.WORDS, Kind.ITEMS, Kind.PAIRS):
        options["action"] = "append"
    options |= {"help": about.replace("%", "%%"), "default": None, **more}
    parser.add_argument(it.flag, dest=name, **options)


def add(parser: argparse.ArgumentParser, settings: Settings, **defaults: object) -> None:
    for name, it in settings.items():
        more: dict[str, Any] = {"type": _TYPES[it.kind]} if it.kind in _TYPES else {}
        add_flag(
            parser, name, it, **more, **{"default": defaults[name]} if name in defaults else {}
        )
    if "xla_flags" in settings:
        parser.epilog = "For --xla-flag=--xla_NAME=VALUE, you may simply write --xla_NAME=VALUE."


def given(options: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    return {name: value for name in settings if (value := getattr(options, name)) is not None}


def read(options: argparse.Namespace, settings: Settings, **instead: Any) -> LocalSpec:
    return LocalSpec(**given(options, settings) | instead).located()
