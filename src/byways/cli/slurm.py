"""`byways slurm setup`: builds the nodes' shared Python environment, and checks the partitions."""

import argparse

from byways.cli.setup_flags import add_setup
from byways.cli.workload_flags import resolve
from byways.launch.slurm import setup
from byways.launch.spec.settings import SLURM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "build the Python environment that the nodes share, and check the partitions"
    add_setup(
        parser, SLURM, about, ("state_dir", "python", "partition", "head_partition", "account")
    )


def run(options: argparse.Namespace) -> int:
    settings = resolve(options)
    partitions = setup.chosen_partitions(settings)
    if settings.python:
        print(f"building nothing, since python is set to {settings.python}")
    else:
        inputs = options.source, options.package, options.requirement, options.force
        for step in setup.build(settings, *inputs):
            print(step, flush=True)
    for partition in partitions:
        print(setup.check(settings, partition), flush=True)
    return 0
