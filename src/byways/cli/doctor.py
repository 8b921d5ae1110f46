"""`byways doctor`: finds out why a client cannot use a cluster, and says how to mend that."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from byways.base.address import PROXY_PORT
from byways.cli.options import add_token, read_token
from byways.diagnosis import examine
from byways.diagnosis.findings import any_problem
from byways.observe.remote import target_address

_JSON_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = f"the proxy (default: $JAX_BACKEND_TARGET, or 127.0.0.1:{PROXY_PORT})"
    add("proxy", nargs="?", metavar="TARGET", help=about)
    add("--target", help=argparse.SUPPRESS)  # As `byways status` spells it.
    add_token(parser, "the proxy's token")
    add("--python", default=sys.executable, metavar="PATH", help="the client's (default: this one)")
    add(
        "--script",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="a program or notebook to search for variables that are set after importing jax",
    )
    add("--json", action="store_true", help="print JSON, for programs")


def run(options: argparse.Namespace) -> int:
    target = target_address(options.proxy or options.target)
    token, findings = read_token(options), []
    for finding in examine(target, token, options.python, options.script):
        findings.append(finding)
        if not options.json:
            print(finding, flush=True)
    if options.json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"format": _JSON_FORMAT, "findings": listed}, indent=2))
    return int(any_problem(findings))
