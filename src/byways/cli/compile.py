"""`byways compile`: runs a command with no workers, to compile its programs into the cache."""

import argparse
import asyncio
import os
import sys

import uvloop

from byways.base import process
from byways.base.address import Address
from byways.base.children import Command
from byways.base.errors import BywaysError
from byways.base.topology import Topology, plural
from byways.cli import compilation, flags
from byways.client.environment import client_variables
from byways.protocol.programs import Origin, Settings
from byways.proxy.io.compiler import CompilerProcess
from byways.proxy.io.dry_run import serving
from byways.transport.sockets import listen

_SETTINGS = flags.named(
    "slices",
    "hosts",
    "devices",
    "topology",
    "scratch",
    "cache_size",
    "xla_flags",
    "preload",
    "device_memory",
    *flags.LOGGING,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --scratch LOCATION [OPTIONS] -- COMMAND ..."
    flags.add(parser, _SETTINGS, log_level="warning")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


async def _compile(topology: Topology, settings: Settings, command: list[str]) -> int:
    compiler, listener = CompilerProcess(settings), listen(Address("127.0.0.1", 0))
    environment = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ}
    environment |= client_variables(Address.of(listener))
    async with serving(topology, compiler, listener):
        status = await asyncio.to_thread(Command.in_foreground(command, environment).status)
    print(
        f"byways compile: compiled {plural(compiler.counts[Origin.COMPILED], 'program')}, and "
        f"found {compiler.counts[Origin.SCRATCH]} in {settings.scratch}",
        file=sys.stderr,
    )
    return status


def run(options: argparse.Namespace) -> int:
    command = options.command[options.command[:1] == ["--"] :]
    if not command or options.scratch is None:
        raise BywaysError(
            "name a location and a command, as in: "
            "byways compile --scratch cache --hosts 2 -- python train.py"
        )
    process.configure_logging("compile", options.log_level)
    spec = flags.read(options, _SETTINGS)
    topology = Topology([spec.shape] * spec.slices, tpus=[spec.tpu] * spec.slices)
    return uvloop.run(_compile(topology, compilation.settings(spec), command))
