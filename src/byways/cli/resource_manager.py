"""`byways resource-manager`: starts the process that tracks workers and leases out slices."""

import argparse

import uvloop

from byways.base import process
from byways.base.address import MANAGER_PORT, Address
from byways.cli import flags
from byways.cli import options as shared
from byways.launch.spec.settings import MANAGER
from byways.manager.server import serve
from byways.protocol.membership import DEFAULT_WORKER_TIMEOUT
from byways.transport.secret import load_secret
from byways.transport.sockets import inherit_or_listen

_SETTINGS = flags.named("listen", "port", *flags.LOGGING, role=MANAGER)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--slices", type=int, metavar="N", help="how many to expect, for the log")
    flags.add(parser, _SETTINGS, listen="0.0.0.0", port=MANAGER_PORT, log_level="info")
    shared.add_secret(parser)


def run(options: argparse.Namespace) -> int:
    process.become_role("resource-manager", options.log_level)
    spec = flags.read(options, _SETTINGS)
    timeout = spec.worker_timeout or DEFAULT_WORKER_TIMEOUT
    secret = load_secret(options.secret_file)
    listener = inherit_or_listen(Address(spec.listen, spec.port))
    return uvloop.run(serve(listener, secret, options.slices, timeout))
