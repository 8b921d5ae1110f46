"""`byways connect`: runs a local relay to a cluster's proxy, and points a client at it."""

import argparse
import contextlib
import os
import shlex
import signal
import socket
import sys
import time

from byways.base.address import PROXY_PORT, Address
from byways.base.children import Command
from byways.base.errors import BywaysError
from byways.base.logs import tell
from byways.base.process import keep_freed_memory
from byways.cli import options as shared
from byways.cli.workload_flags import WHERE, add_settings, open_engine, resolve
from byways.client.environment import client_defaults, relay_variables
from byways.client.own_weight import own_weight
from byways.client.relay.server import relaying
from byways.client.relay.uplink import GoneError, Route
from byways.launch.engine import Engine, Status
from byways.launch.spec.settings import SLURM
from byways.launch.spec.workload import check_name
from byways.protocol.relay import Hello, Purpose
from byways.transport import admission
from byways.transport.secret import TOKEN_VARIABLE
from byways.transport.sockets import listen

_POLL_SECONDS = 2.0
_TRY_SECONDS = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME | --target HOST:PORT [OPTIONS] [-- COMMAND ...]"
    parser.set_defaults(trailing=[])
    parser.add_argument("workload", metavar="NAME", nargs="?", help="a headless workload")
    parser.add_argument("--target", metavar="HOST:PORT", help="instead of that, a proxy")
    shared.add_token(parser, "the token of --target")
    parser.add_argument("--port", type=int, default=0, help="on this machine (default: any)")
    add_settings(parser, (*WHERE, "ssh", "login"))


def _await_running(engine: Engine, name: str) -> None:
    said = None
    while (report := engine.report(name)).status is not Status.RUNNING:
        if report.ended:
            raise BywaysError(f"workload {name} has ended ({report.reason or report.status})")
        if report.reason != said:
            tell(f"waiting for {name}, which is {report.status}: {(said := report.reason)}")
        time.sleep(_POLL_SECONDS)


def _route_to_workload(options: argparse.Namespace, stack: contextlib.ExitStack) -> Route:
    name, settings = options.workload, resolve(options)
    check_name(name)
    engine = open_engine(settings)
    # With --login, this machine is outside the Slurm cluster and cannot ask for the status.
    can_ask = not (settings.on == SLURM and settings.login)
    if can_ask:
        _await_running(engine, name)
    tunnel = stack.enter_context(contextlib.closing(engine.tunnel(name)))

    def dial() -> socket.socket:
        try:
            return tunnel.dial()
        except (OSError, BywaysError):
            if can_ask and all(report.ended for report in engine.reports(name)):
                raise GoneError("the workload has ended") from None
            raise

    return Route(f"workload {name}", dial, tunnel.token)


def _try(route: Route) -> None:
    try:
        (sock := route.dial()).settimeout(_TRY_SECONDS)
        admission.enter(sock, route.name, route.token, Hello(Purpose.HTTP)).close()
    except OSError as error:
        raise BywaysError(
            f"no proxy answers at {route.name} ({error}): check that it runs, and any tunnel to it"
        ) from None


def run(options: argparse.Namespace) -> int:
    if (options.workload is None) == (options.target is None):
        raise BywaysError("name either a workload, or a proxy with --target HOST:PORT")
    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    own_weight()
    keep_freed_memory()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(Address("127.0.0.1", options.port)))
        if options.target is None:
            route = _route_to_workload(options, stack)
        else:
            route = Route.to(Address.parse(options.target, PROXY_PORT), shared.read_token(options))
        _try(route)
        variables = relay_variables(Address.of(listener))
        if options.workload and route.token:  # For a client that sends the token itself.
            variables[TOKEN_VARIABLE] = route.token
        stack.enter_context(relaying(listener, route, tell))
        if options.trailing:
            environment = {**client_defaults(), **os.environ, **variables}
            return Command.in_foreground(options.trailing, environment).status()
        print(f"# Connected to {route.name}, until you press Ctrl-C. In the client's shell:")
        for variable, value in variables.items():
            print(f"export {variable}={shlex.quote(value)}")
        sys.stdout.flush()
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                signal.pause()
    return 0
