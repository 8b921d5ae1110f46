import argparse
import json

from byways.cli import options as shared
from byways.observe.render import render_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_target(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def run(options: argparse.Namespace) -> int:
    status = shared.call_target(options, "/status")
    print(json.dumps(status, indent=2) if options.json else render_status(status))
    return 0
