"""`byways up`: starts a local cluster that serves clients until it is stopped."""

import argparse
import shlex
import signal
import sys

from byways.base import process
from byways.base.address import PROXY_PORT, is_loopback
from byways.base.errors import BywaysError
from byways.base.topology import plural
from byways.cli import local
from byways.client.environment import client_variables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    local.add_arguments(parser, port=PROXY_PORT, log_level="info")


def run(options: argparse.Namespace) -> int:
    process.configure_logging("up", options.log_level)
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda *_: sys.exit(0))
    with local.cluster(options, batch=False) as cluster:
        spec = cluster.spec
        print(f"# Ready: {plural(spec.slices, 'slice')} of {spec.shape}. In the client's shell:")
        for name, value in client_variables(cluster.address).items():
            print(f"export {name}={shlex.quote(value)}")
        if is_loopback(cluster.address.host) or spec.listen in ("0.0.0.0", "::"):
            print(f"# Status page: http://localhost:{cluster.address.port}/")
        sys.stdout.flush()
        raise BywaysError(cluster.wait())
