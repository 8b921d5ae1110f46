"""`byways worker`: starts the worker process that owns one host's devices."""

import argparse
import logging
import os
import socket
import sys

from byways.base import logs, process
from byways.base.address import MANAGER_PORT, WORKER_PORT, Address, is_loopback
from byways.base.errors import BywaysError
from byways.base.sizes import parse_size
from byways.base.topology import check_count, stand_in_notice
from byways.cli import flags
from byways.cli import options as shared
from byways.launch.spec.settings import WORKER
from byways.transport.secret import load_secret
from byways.transport.sockets import LISTENER_VARIABLE, inherit_or_listen, listen
from byways.worker.server import Worker, WorkerConfig

logger = logging.getLogger(__name__)

_SETTINGS = flags.named("device_memory", *flags.LOGGING, role=WORKER)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--slice", type=int, default=0, metavar="N", help="this worker's slice (default: 0)")
    add("--host", type=int, default=0, metavar="N", help="its place in that slice (default: 0)")
    flags.add(parser, _SETTINGS, log_level="info")
    add("--listen", metavar="HOST", help="default: loopback if the resource manager is, else all")
    add("--port", type=int, help=f"default: {WORKER_PORT}, or any free one if that is taken")
    add(
        "--advertise",
        metavar="HOST",
        help="where other hosts reach this one (default: the address that reaches the manager)",
    )
    shared.add_member(parser)


def _listen(options: argparse.Namespace, manager: Address) -> socket.socket:
    if LISTENER_VARIABLE in os.environ:
        return inherit_or_listen(manager)
    local = is_loopback(options.advertise or manager.host)
    hosts = ("::1", "::") if ":" in manager.host else ("127.0.0.1", "0.0.0.0")
    host = options.listen or (options.advertise if local else None) or hosts[not local]
    try:
        return listen(Address(host, WORKER_PORT if options.port is None else options.port))
    except BywaysError:
        if options.port is not None:
            raise
        return listen(Address(host, 0))


def run(options: argparse.Namespace) -> int:
    process.become_role(f"worker {options.slice}/{options.host}", options.log_level)
    logs.divert_stdout()
    spec = flags.read(options, _SETTINGS, sidecar_python=options.sidecar_python or sys.executable)
    check_count("--slice", options.slice, 0, 10**6)
    check_count("--host", options.host, 0, spec.shape.hosts - 1)
    if notice := stand_in_notice(spec.topology, spec.platform):
        logger.warning(notice)
    manager = Address.parse(options.resource_manager, MANAGER_PORT)
    listener = _listen(options, manager)
    bound = Address.of(listener).host
    config = WorkerConfig(
        manager,
        load_secret(options.secret_file),
        options.slice,
        options.host,
        spec.shape,
        options.advertise or (None if bound in ("0.0.0.0", "::") else bound),
        None if spec.device_memory is None else parse_size(spec.device_memory),
        options.grace_period,
        options.startup_timeout,
        sidecar_python=str(spec.sidecar_python),
        platform=spec.platform,
        preload=tuple(map(str, spec.preload)),
    )
    try:
        status = Worker(config, listener).run()
    except BywaysError as error:
        logs.say("worker", logging.ERROR, str(error))
        status = 1
    except KeyboardInterrupt:
        status = 130
    os._exit(status)  # An orderly exit would wait for programs that cannot be interrupted.
