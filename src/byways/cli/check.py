"""`byways check`: tries a cluster's devices and links, and names any that is wrong or slow."""

import argparse
import dataclasses
import functools
import json
import math
import os
import sys
from collections.abc import Iterable

from byways.base.errors import BywaysError
from byways.base.locations import read_location
from byways.base.paths import absolute
from byways.base.sizes import parse_size
from byways.cli.options import add_target, read_token
from byways.client.environment import connect
from byways.diagnosis.check import report
from byways.diagnosis.check.figures import Figures
from byways.diagnosis.cluster import check_cluster
from byways.diagnosis.findings import Finding, any_problem
from byways.observe import remote

_JSON_FORMAT = 1
_MAX_SIZE = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_target(parser)
    about = "a folder or bucket that the workers share (default: the cluster's --scratch)"
    add("--checkpoint", metavar="LOCATION", help=about)
    add("--size", default="64MiB", help="of the largest array on a device (default: %(default)s)")
    about = "how long one host, link or slice may take (default: %(default)g)"
    add("--timeout", type=float, default=60, metavar="SECONDS", help=about)
    add("--json", action="store_true", help="print JSON, for programs")


def run(options: argparse.Namespace) -> int:
    if (size := parse_size(options.size)) > _MAX_SIZE:
        raise BywaysError(f"--size is {options.size}: give at most 1GiB")
    if not 1 <= options.timeout < math.inf:
        raise BywaysError(f"--timeout is {options.timeout:g}: give 1 second or more")
    if (location := options.checkpoint) is not None:
        location = read_location(absolute(location))
    target, token = remote.target_address(options.target), read_token(options)
    ask = functools.partial(remote.call, target, token)
    findings: list[Finding] = []
    figures: Figures = {}

    def tell(found: Iterable[Finding]) -> None:
        for finding in found:
            findings.append(finding)
            if not options.json:
                print(finding, flush=True)

    # A "slow-host" finding would stop the check, but it is a reason to go on and measure.
    tell(found for found in check_cluster(ask("/status"), ask) if found.name != "slow-host")
    if not any_problem(findings):
        connect(str(target), token)
        from byways.diagnosis.check.inspection import Inspection  # JAX reads variables on import.

        inspection = Inspection(lambda: ask("/status"), size, options.timeout)
        tell(inspection.run(location))
        figures = inspection.figures
    if options.json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        whole = {"format": _JSON_FORMAT, "findings": listed} | report.as_json(figures)
        print(json.dumps(whole, indent=2))
    else:
        print(report.as_text(figures), end="")
    if any(finding.name == "unfinished" for finding in findings):
        sys.stdout.flush()
        os._exit(1)  # JAX's exit handlers would wait for the unfinished work.
    return int(any_problem(findings))
