"""Checks the client's Python: its versions, and whether it can really use the cluster."""

import json
import os
import subprocess
from collections.abc import Iterator
from typing import Any

from byways.base.address import Address, is_loopback
from byways.base.errors import BywaysError, abridge
from byways.client import switch
from byways.client.environment import variables_for
from byways.diagnosis.cluster import name_of
from byways.diagnosis.findings import Finding, ok, problem, warning
from byways.ifrt.versions import NEWEST_JAX, OLDEST_JAX, release_of
from byways.transport.secret import TOKEN_VARIABLE

_SECONDS = 60
_PACKAGES = """
import importlib.metadata as metadata, json
found = {}
for name in ("jax", "jaxlib", "pathwaysutils", "orbax-checkpoint", "byways"):
    try:
        found[name] = metadata.version(name)
    except metadata.PackageNotFoundError:
        pass
print(json.dumps(found))
"""
_TRIAL = """
import os, sys, jax
from jax.extend import backend
options = backend.ifrt_proxy.ClientConnectionOptions()
options.connection_timeout_in_seconds = 3
if token := os.environ.get("BYWAYS_TOKEN"):
    options.initialization_data = {"byways_token": token.encode()}
try:
    client = backend.ifrt_proxy.get_client(os.environ["JAX_BACKEND_TARGET"], options)
    backend.register_backend_factory("proxy", lambda: client)
    result = jax.jit(lambda x: x + 1)(jax.device_put(1, jax.devices()[int(sys.argv[1])]))
    print("sum", int(result))
except Exception as error:
    print(error)
"""


def _run(python: str, script: str, *arguments: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            [python, "-c", script, *arguments],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it had not finished after {_SECONDS} s"
    except OSError as error:
        raise BywaysError(f"cannot run {python} ({error}): check --python") from None
    return done.stdout.strip() or done.stderr.strip() or f"it ended with status {done.returncode}"


class Client:
    """The checks of one Python interpreter that is meant to be a client of the cluster."""

    def __init__(self, python: str) -> None:
        self._python, output = python, _run(python, _PACKAGES)
        try:
            self._packages = dict(json.loads(output.splitlines()[-1]))
        except (ValueError, TypeError):
            raise BywaysError(f"{python} is not a working Python: {abridge(output, 400)}") from None
        self.has_plugin = "byways" in self._packages and switch.enabled()

    def check_packages(self) -> Iterator[Finding]:
        jax = self._packages.get("jaxlib")
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST_JAX, NEWEST_JAX))
        fix = f"pip install 'jax>={oldest},<={newest}', or name the client's Python with --python"
        if jax is None or "jax" not in self._packages:
            yield problem("versions", f"{self._python} has no jax", fix)
        elif not OLDEST_JAX <= release_of(jax) <= NEWEST_JAX:
            text = f"the client has jaxlib {jax}, and Byways knows {oldest} to {newest}"
            yield (problem if release_of(jax) < OLDEST_JAX else warning)("versions", text, fix)
        elif release_of(jax) < (0, 12) and not (
            self.has_plugin or "pathwaysutils" in self._packages
        ):
            fix = "install Byways there, or pathwaysutils and call `pathwaysutils.initialize()`"
            yield problem("versions", f"jax {jax} has no `proxy` backend of its own", fix)

    def check_orbax(self) -> Iterator[Finding]:
        """Warns if this client's setup makes a save with Orbax's v1 API hang.

        Orbax deadlocks before it sends a request, so the proxy can neither see nor prevent the
        hang.
        """
        has_persistence = os.environ.get("ENABLE_PATHWAYS_PERSISTENCE") == "1"
        if has_persistence and "orbax-checkpoint" in self._packages and not self.has_plugin:
            yield warning(
                "orbax",
                "with Pathways persistence and no client plugin, a save with Orbax's v1 API waits "
                "forever for its own folder",
                "use the client plugin, or save within an `ocp.Context()` that has "
                "`context.asynchronous.create_directories_asynchronously = False`",
            )

    def compare(self, status: dict[str, Any]) -> Iterator[Finding]:
        own, theirs = self._packages.get("jaxlib"), status["jaxlib"]
        if own == theirs:
            yield ok("versions", f"the client and the cluster have jaxlib {own}")
        elif own is not None:
            yield warning(
                "versions",
                f"the client has jaxlib {own} and the cluster {theirs}, which may refuse programs",
                f"pip install jax=={theirs} jaxlib=={theirs}",
            )
        if odd := next((w for w in status["workers"] if w["jaxlib"] != theirs), None):
            text = f"{name_of(odd)} has jaxlib {odd['jaxlib']}, and the head {theirs}"
            yield warning("versions", text, "install the same on every host")
        if self.has_plugin and self._packages["byways"] != status["version"]:
            text = (
                f"the client has Byways {self._packages['byways']}, the proxy {status['version']}"
            )
            yield warning("versions", text, "install the same at both ends, for host callbacks")

    def try_cluster(self, target: Address, token: str | None, device: int) -> Finding:
        encrypted = token is not None and not is_loopback(target.host)
        variables = {TOKEN_VARIABLE: ""} | variables_for(target, token, relay=encrypted)
        output = _run(self._python, _TRIAL, str(device), **variables, TF_CPP_MIN_LOG_LEVEL="3")
        if output == "sum 2":
            return ok("trial", f"a client compiled a program and ran it on device {device}")
        detail = abridge(output.rpartition("detailed error: ")[2], 1000)
        if "failed to agree" in output:
            return problem("protocol", detail, "install the cluster's jax in the client")
        fix = "look this message up in docs/troubleshooting.md, and read the proxy's log"
        return problem("trial", f"a client could not compute 1 + 1: {detail}", fix)
