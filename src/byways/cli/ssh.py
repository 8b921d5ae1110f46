"""`byways ssh setup`: installs Byways on every machine of a hostfile."""

import argparse

from byways.base.logs import tell
from byways.cli.setup_flags import add_setup
from byways.cli.workload_flags import resolve
from byways.launch.spec.settings import SSH
from byways.launch.ssh.engine import machines_of
from byways.launch.ssh.setup import set_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "install this Byways, its jax and your requirements on every machine of a hostfile"
    add_setup(parser, SSH, about, ("hostfile", "ssh", "platform"))


def run(options: argparse.Namespace) -> int:
    settings = resolve(options)
    machines = [machine for group in machines_of(settings) for machine in group]
    tell(f"setting up {len(machines)} machines, which may take minutes")
    inputs = options.source, options.package, options.requirement, options.force
    print(*set_up(settings, machines, *inputs), sep="\n")
    return 0
