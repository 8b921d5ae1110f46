"""Builds a workload from flags and saved defaults, and picks the engine that will run it."""

import argparse
import dataclasses
import shlex
from collections.abc import Collection
from pathlib import Path

from byways.base.errors import BywaysError
from byways.base.logs import tell
from byways.cli.flags import add_flag
from byways.launch.engine import Engine
from byways.launch.spec.layers import Layer, combine, load_defaults, make_layer
from byways.launch.spec.settings import ENGINES, KUBERNETES, SLURM, SSH, Kind
from byways.launch.spec.workload import SETTINGS, Workload

WHERE = ("on", "state_dir", "context", "namespace")
"""The settings with which a command finds existing workloads, such as the engine (`--on`)."""


def add_settings(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    groups = {}
    for name in names:
        setting = SETTINGS[name]
        if setting.engines not in groups:
            title = "every engine" if setting.engines == ENGINES else " and ".join(setting.engines)
            groups[setting.engines] = parser.add_argument_group(f"on {title}")
        add_flag(groups[setting.engines], name, setting)
        for alias in setting.aliases.split():
            other = dataclasses.replace(setting, flag=f"--{alias}")
            add_flag(groups[setting.engines], name, other, help=argparse.SUPPRESS)


def given(options: argparse.Namespace) -> Layer:
    items = []
    for name, setting in SETTINGS.items():
        value = getattr(options, name, None)
        if value is not None and setting.kind is Kind.WORDS:
            try:
                value = [word for text in value for word in shlex.split(text)]
            except ValueError as error:
                raise BywaysError(f"{setting.flag}: {str(error).lower()}") from None
        items.append((setting.flag, value))
    return make_layer(items, Path())


def resolve(options: argparse.Namespace, *below: Layer) -> Workload:
    """Builds the workload's settings from the flags in `options`, `below` and the saved defaults.

    Each of `below` is a dict of settings, as from a spec file. Flags override those, and those
    override the defaults.
    """
    flags = given(options)
    workload = combine(load_defaults(), *below, flags)
    for name in flags:
        if workload.on not in SETTINGS[name].engines:
            tell(f"warning: {SETTINGS[name].flag} has no effect with --on {workload.on}")
    return workload


def open_engine(settings: Workload) -> Engine:
    """Returns the engine that `--on` names: local, SSH, Slurm or Kubernetes.

    Only that engine is imported, so that Kubernetes can be used from any operating system.
    """
    if settings.on == KUBERNETES:
        from byways.launch.kubernetes.engine import KubernetesEngine

        return KubernetesEngine(settings)
    if settings.on == SSH:
        from byways.launch.ssh.engine import SshEngine

        return SshEngine(settings)
    if settings.on == SLURM:
        from byways.launch.slurm.engine import SlurmEngine

        return SlurmEngine(settings)
    from byways.launch.local.background import LocalEngine

    return LocalEngine(settings)
