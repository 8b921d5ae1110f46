"""`byways proxy`: starts the proxy, which clients connect to."""

import argparse
import logging
import os
from typing import Any

import uvloop

from byways.base import process
from byways.base.address import MANAGER_PORT, PROXY_PORT, Address
from byways.base.errors import BywaysError
from byways.base.sizes import parse_size
from byways.base.topology import (
    Topology,
    named_tpu,
    parse_topology,
    stand_in_notice,
)
from byways.cli import compilation, flags
from byways.cli import options as shared
from byways.launch.spec.local import LocalSpec
from byways.launch.spec.settings import PROXY
from byways.protocol.hardware import CPU, CUDA, TPU, read_platform
from byways.protocol.membership import DEFAULT_CLIENT_TIMEOUT
from byways.proxy.core.control.policy import Policy
from byways.proxy.core.recovery.outages import RepairPolicy
from byways.proxy.core.resume import progress
from byways.proxy.io import scratch
from byways.proxy.io.access import Access, read_monitor_token
from byways.proxy.server import ProxyConfig, serve
from byways.transport.secret import check_exposure, load_secret
from byways.transport.sockets import inherit_or_listen

logger = logging.getLogger(__name__)

_SETTINGS = flags.named("listen", "port", *flags.LOGGING, role=PROXY)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, _SETTINGS, port=PROXY_PORT, log_level="info")
    about = "a topology for each slice, or their number"
    parser.add_argument("--virtual-slices", metavar="SHAPE,...", help=about)
    shared.add_token(parser, "require this token")
    shared.add_member(parser)


def _read(options: argparse.Namespace) -> tuple[LocalSpec, Topology]:
    """Builds the proxy's settings, and the layout of its slices, from the parsed flags.

    `--virtual-slices` gives either a number of slices or a shape for each, so shapes may differ.
    """
    virtual, spellings, instead = options.virtual_slices, list[str](), dict[str, Any]()
    if virtual is not None:
        if options.slices is not None:
            raise BywaysError("give --slices or --virtual-slices, not both")
        spellings = [] if virtual.isdecimal() else virtual.split(",")
        instead = {"slices": len(spellings) or int(virtual)}
    if spellings and (options.hosts, options.devices, options.topology) != (None, None, None):
        raise BywaysError(
            "--virtual-slices names the shapes: drop --hosts, --devices and --topology"
        )
    if len(set(map(named_tpu, spellings))) == 1:
        instead["topology"] = spellings[0]
    elif spellings and read_platform(options.platform or CPU) == TPU:
        raise BywaysError("with --platform tpu, give every one of --virtual-slices the same shape")
    spec = flags.read(options, _SETTINGS, **instead)
    shapes = list(map(parse_topology, spellings)) or [spec.shape] * spec.slices
    for spelling in dict.fromkeys([*spellings, spec.topology]):
        if notice := stand_in_notice(spelling, spec.platform):
            logger.info(notice)  # No warning, since a launcher has shown the notice already.
    tpus = list(map(named_tpu, spellings)) or [spec.tpu] * spec.slices
    return spec, Topology(shapes, spec.platform != CPU, tpus)


def run(options: argparse.Namespace) -> int:
    process.become_role("proxy", options.log_level)
    process.keep_freed_memory()
    spec, topology = _read(options)
    memory = None if spec.device_memory is None else parse_size(spec.device_memory)
    token = shared.read_token(options)
    check_exposure(spec.listen, token, spec.allow_anyone, spec.require_tls)
    compiler, repair = compilation.settings(spec), None
    if spec.repairs:
        repair = RepairPolicy(
            spec.repair_timeout,
            spec.max_replay,
            spec.preemption_grace,
            compiler.scratch if spec.resume is None else os.fspath(spec.resume),
            scratch.erase,
            memory=None if spec.repair_memory is None else parse_size(spec.repair_memory),
            patient=spec.repair is not None,
            restarts=spec.restarted,
            joined=spec.platform == TPU and not spec.elastic,
            read=scratch.read,
            owner=scratch.owner(),
        )
    config = ProxyConfig(
        topology,
        Policy(
            spec.minimum,
            spec.elastic,
            spec.batch,
            spec.max_clients,
            memory,
            spec.platform,
            repair,
            None if spec.client_memory is None else parse_size(spec.client_memory),
            # Memory accounting does not count the temporary arrays of a direct GPU-to-GPU copy.
            direct_moves=spec.platform == CUDA
            and not (memory or spec.client_memory)
            and os.environ.get("BYWAYS_DIRECT_COPIES") != "0",
        ),
        Access(token, spec.allow_anyone, read_monitor_token(token), spec.require_tls),
        Address.parse(options.resource_manager, MANAGER_PORT),
        load_secret(options.secret_file),
        spec.client_timeout or DEFAULT_CLIENT_TIMEOUT,
        options.grace_period,
        options.startup_timeout,
        compiler=compiler,
        detach_timeout=spec.detach_timeout,
        resume=None if spec.resume is None else os.fspath(spec.resume),
    )
    # Log what a resumed run skips, even though other INFO messages are hidden.
    if options.log_level == "warning":
        progress.logger.setLevel(logging.INFO)
    return uvloop.run(serve(config, inherit_or_listen(Address(spec.listen, spec.port))))
