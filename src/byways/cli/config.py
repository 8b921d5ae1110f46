"""`byways config`: sets and shows the user's saved defaults for workloads."""

import argparse
import json
import shlex

from byways.base.errors import BywaysError
from byways.launch.spec.layers import load_defaults, make_layer, save_defaults, setting_named

_PER_WORKLOAD = ("name", "command", "headless", "resume", "expose", "allow_anyone")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add = actions.add_parser("set", help="save a default for `job`, `connect` and `slurm`")
    add.add_argument("key", metavar="KEY", help="a flag of `job submit`, such as partition")
    add.add_argument(
        "value", nargs=argparse.REMAINDER, metavar="VALUE", help="as that flag takes it"
    )
    unset = actions.add_parser("unset", help="forget a default")
    unset.add_argument("key", metavar="KEY", help="one that `config show` lists")
    show = actions.add_parser("show", help="print the defaults")
    show.add_argument("--json", action="store_true", help="print JSON, for programs")


def _spell(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    return shlex.join(value) if isinstance(value, list) else str(value)


def run(options: argparse.Namespace) -> int:
    defaults = load_defaults()
    if options.action == "show":
        lines = [
            f"{name.replace('_', '-')} = {_spell(value)}\n" for name, value in defaults.items()
        ]
        print(json.dumps(defaults, indent=2) + "\n" if options.json else "".join(lines), end="")
        return 0
    name = setting_named(options.key)
    if options.action == "unset":
        defaults.pop(name, None)
    elif name in _PER_WORKLOAD:
        raise BywaysError(f"{options.key} cannot be a default: give it with each workload")
    elif not options.value:
        raise BywaysError(f"give a value: byways config set {options.key} VALUE")
    else:
        values = options.value
        defaults |= make_layer([(name, values if len(values) > 1 else values[0])])
    save_defaults(defaults)
    return 0
