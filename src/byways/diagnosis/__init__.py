"""`byways doctor`, which finds out why a client cannot use a cluster."""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from byways.base.address import Address
from byways.base.version import __version__
from byways.diagnosis import variables
from byways.diagnosis.client import Client
from byways.diagnosis.cluster import check_cluster
from byways.diagnosis.findings import Finding, any_problem, problem
from byways.diagnosis.network import check_way
from byways.observe import remote
from byways.transport.secret import TOKEN_VARIABLE, read_credential


def examine(
    target: Address, token: str | None, python: str, scripts: Sequence[Path] = ()
) -> Iterator[Finding]:
    client = Client(python)
    for script in scripts:
        yield from variables.check_script(script)
    yield from variables.check_variables(target, client.has_plugin)
    obstacles = list(client.check_packages())
    yield from obstacles
    yield from client.check_orbax()
    way, status = check_way(target, token)
    yield way
    if status is None:
        return
    if "jaxlib" not in status:
        text = f"the proxy is an older build of Byways {status['version']} than this {__version__}"
        yield problem("versions", text, "install the same at both ends")
        return
    yield from client.compare(status)
    for finding in check_cluster(status, functools.partial(remote.call, target, token)):
        obstacles.append(finding)
        yield finding
    if status["workers"] and not any_problem(obstacles):
        yield client.try_cluster(target, token, status["workers"][0]["devices"][0]["id"])


def doctor(target: str | None = None, token: str | None = None) -> bool:
    """Runs the checks of `byways doctor` for the calling process, and prints each finding.

    Returns True if no check found a problem.
    """
    token = token or read_credential(None, TOKEN_VARIABLE)
    findings, others = [], examine(remote.target_address(target), token, sys.executable)
    for finding in itertools.chain(variables.check_this_process(), others):
        print(finding, flush=True)
        findings.append(finding)
    return not any_problem(findings)
