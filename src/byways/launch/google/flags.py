"""Translates the flags and variables of Google's Pathways containers into Byways' own flags.

xpk, PathwaysJob and Google's Slurm scripts pass these. They are translated before the parser of the
proxy, the resource manager or the worker sees them.
"""

import argparse
import contextlib
import logging
import os
import re
from collections.abc import Mapping, Sequence

from byways.base import logs
from byways.base.address import MANAGER_PORT, PROXY_PORT, Address
from byways.base.errors import BywaysError
from byways.base.topology import MAX_SLICES, check_count, parse_topology
from byways.launch.google import shapes
from byways.launch.spec.settings import MANAGER, PROXY, ROLES, WORKER
from byways.transport.secret import TOKEN_VARIABLE, load_secret

_PROGRAMS = {"proxy_server": PROXY, "server": None}
_THEIRS = re.compile(r"--?(?!xla_)([a-z0-9]+_[a-z0-9_]+)(?:=(.*))?", re.DOTALL)
# Each older flag's newer name, and the role that it implies.
_OLDER = {
    "pathways_server_port": ("server_port", None),
    "pathways_resource_manager": ("resource_manager_address", WORKER),
    "pathways_ifrt_proxy_server_port": ("server_port", PROXY),
    "pathways_ifrt_proxy_server_resource_manager": ("resource_manager_address", PROXY),
    "pathways_expected_instances": ("expected_instances", MANAGER),
    "pathways_resource_manager_expected_num_worker_jobs": ("instance_count", MANAGER),
    "pathways_tmp_dir_pattern": ("gcs_scratch_location", None),
}
_FALSE = "false", "f", "no", "n", "0"
_DECISIVE = re.compile(
    r"(?!xla_)(.*_)?(ports?|addr|address(es)?|resource_manager|node_type|role|flagfile)"
)
_MEMBER = {"server_port": "port", "resource_manager_address": "resource-manager"}
_RENAMED = {
    MANAGER: {"server_port": "port"},
    WORKER: _MEMBER,
    PROXY: _MEMBER
    | {
        "virtual_slices": "virtual-slices",
        "num_elastic_slices": "elastic-slices",
        "num_elastic_instances": "elastic-slices",
        "gcs_scratch_location": "scratch",
    },
}
_UNUSED_VARIABLES = (
    "HOST_ADDRESS",
    "JOBSET_NAME",
    "MEGASCALE_COORDINATOR_ADDRESS",
    "MEGASCALE_NUM_SLICES",
    "REPLICATED_JOB_NAME",
    "TPU_SKIP_MDS_QUERY",
    "TPU_TOPOLOGY",
    "TPU_WORKER_HOSTNAMES",
)


def warn(role: str, text: str) -> None:
    logs.say(role, logging.WARNING, text)


def ignore(role: str, words: Sequence[str]) -> None:
    """Warns that `byways ROLE` ignores the unknown arguments `words`.

    Raises instead if a flag's name suggests that it chooses an address, or which process to run.
    """
    for flag in (word.partition("=")[0] for word in words if word.startswith("-")):
        if _DECISIVE.fullmatch(flag.lstrip("-").replace("-", "_")):
            raise BywaysError(
                f"`byways {role}` cannot honour {flag}, which may decide a role or an address: "
                f"remove it, or use a flag from `byways {role} --help`"
            )
    if words:
        warn(role, f"ignoring {' '.join(words)}")


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Separates Google's flags, whose names have underscores, from all other arguments."""
    theirs, ours, rest = {}, [], list(arguments)
    while rest:
        word = rest.pop(0)
        if not (match := _THEIRS.fullmatch(word)):
            ours.append(word)
        elif match[2] is None and rest and not rest[0].startswith("-"):
            theirs[match[1]] = rest.pop(0)
        else:
            theirs[match[1]] = "true" if match[2] is None else match[2]
    return theirs, ours


def _has(arguments: Sequence[str], *flags: str) -> bool:
    return any(word.partition("=")[0] in flags for word in arguments)


def _take_roles(theirs: dict[str, str]) -> dict[str, str]:
    """Finds which roles (proxy, resource manager or worker) Google's flags in `theirs` imply.

    Returns each role with the flag that implies it. This also removes the flags that only name a
    role from `theirs`, and gives older flags their newer names.
    """
    roles = {}
    if (kind := theirs.pop("node_type", None)) is not None:
        if kind.replace("_", "-") not in ROLES:
            raise BywaysError(f"--node_type={kind} is no role: give resource_manager or worker")
        roles[kind.replace("_", "-")] = f"--node_type={kind}"
    if theirs.pop("nopathways_server_provides_devices", None):
        roles[MANAGER] = "--nopathways_server_provides_devices"
    if (provides := theirs.pop("pathways_server_provides_devices", None)) is not None:
        role = MANAGER if provides.lower() in _FALSE else WORKER
        roles[role] = f"--pathways_server_provides_devices={provides}"
    if (device := theirs.pop("pathways_device_type", None)) is not None:
        roles[MANAGER if device.upper() == "NONE" else WORKER] = f"--pathways_device_type={device}"
    for old, (new, implied) in _OLDER.items():
        if (value := theirs.pop(old, None)) is not None:
            if theirs.setdefault(new, value) != value:
                raise BywaysError(f"--{old}={value} does not fit {new}={theirs[new]}: drop one")
            if implied:
                roles.setdefault(implied, f"--{old}")
    return roles


def _choose_role(program: str, theirs: dict[str, str]) -> str:
    """Decides whether to run the proxy, the resource manager or a worker.

    Google's entry point `program` may not say, so its flags `theirs` count too. Raises if they
    disagree.
    """
    roles = _take_roles(theirs)
    if named := program if program in ROLES else _PROGRAMS.get(program):
        roles[named] = f"`byways {program}`"
    if len(roles) > 1:
        raise BywaysError(f"{' does not fit '.join(list(roles.values())[:2])}: drop one")
    if roles:
        return next(iter(roles))
    only_proxies = {"virtual_slices", "num_elastic_slices", "num_elastic_instances", "sidecar_name"}
    is_proxy = theirs.get("server_port") == str(PROXY_PORT) or only_proxies & theirs.keys()
    return PROXY if is_proxy else WORKER


def _instances(theirs: dict[str, str]) -> list[str]:
    """Returns each slice's topology, from Google's flags `theirs`, and removes the flags it reads.

    Those are `--expected_instances`, `--instance_type` and `--instance_count`.
    """
    listed, kind = theirs.pop("expected_instances", ""), theirs.pop("instance_type", "")
    count = theirs.pop("instance_count", "1") if kind else "1"
    check_count("--instance_count", int(count) if count.isdecimal() else 0, 1, MAX_SLICES)
    spellings = listed.split(",") if listed else [kind] * int(count) if kind else []
    for spelling in spellings:
        parse_topology(spelling)
    return spellings


def _first(variables: Mapping[str, str], *names: str) -> str | None:
    return next((variables[name] for name in names if variables.get(name)), None)


class Translation:
    """Translates a command line that was written for Google's Pathways containers.

    `arguments` is the result, and `foreign` says whether it used Google's flags or program names.
    """

    def __init__(self, arguments: Sequence[str], variables: Mapping[str, str] = os.environ) -> None:
        self.arguments, self.foreign = list(arguments), False
        self._instances: list[str] = []
        first = arguments[0] if arguments else ""
        named = first in ROLES or first in _PROGRAMS
        theirs, ours = _split(arguments[named:])
        if not (named or (first.startswith("-") and theirs)):
            return
        self.foreign = bool(theirs) or first in _PROGRAMS
        role = self._role = _choose_role(first, theirs)
        self._instances = _instances(theirs)
        flags = [
            f"--{new}={value}"
            for old, new in _RENAMED[role].items()
            if (value := theirs.pop(old, ""))
        ]
        if role == MANAGER and (count := theirs.pop("instance_count", len(self._instances))):
            flags.append(f"--slices={count}")
        if role != MANAGER and (head := variables.get("PATHWAYS_HEAD")):
            flags.insert(0, f"--resource-manager={head}")
        if role == WORKER:
            places = {
                "slice": _first(variables, "MEGASCALE_SLICE_ID"),
                "host": _first(variables, "TPU_WORKER_ID", "JOB_COMPLETION_INDEX"),
            }
            flags += [f"--{name}={value}" for name, value in places.items() if value]
        if role == PROXY and self.foreign:
            flags += self._proxy_flags([*flags, *ours], variables)
        self.arguments = [role, *flags, *ours]  # Where both are given, ours come last and win.
        if theirs.get("enable_metrics_collection") == "true":  # Metrics are always collected.
            del theirs["enable_metrics_collection"]
        ignore(role, [f"--{name}" for name in theirs])
        if self.foreign and (unused := [name for name in _UNUSED_VARIABLES if name in variables]):
            warn(role, f"ignoring the variables {', '.join(unused)}")

    def _proxy_flags(self, flags: list[str], variables: Mapping[str, str]) -> list[str]:
        """The extra flags that make the proxy behave like Google's.

        With `--elastic-slices`, it exits when too many slices are lost. With a token or
        `--allow-anyone`, it listens on all addresses.
        """
        added = ["--batch"] * _has(flags, "--elastic-slices")
        if variables.get(TOKEN_VARIABLE) or _has(flags, "--token-file", "--allow-anyone"):
            added.append("--listen=0.0.0.0")
        elif not _has(flags, "--listen"):
            warn(
                PROXY,
                "listening only on 127.0.0.1. For clients that use another address, add "
                f"--allow-anyone or set {TOKEN_VARIABLE}",
            )
        return added

    def settle_shapes(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        """Fills in the slices' shapes, which Google's manifests give only to the resource manager.

        The manager serves them until `stack` closes. A proxy or worker that was given no shape asks
        the manager, and stores the answer in `options`.
        """
        if not self.foreign:
            return
        spellings, role = self._instances, self._role
        if role == MANAGER:
            if spellings and options.port:
                address = Address(options.listen, options.port)
                try:
                    secret = load_secret(options.secret_file)
                    stack.enter_context(shapes.published(address, secret, spellings))
                except BywaysError as error:
                    warn(role, f"the other roles will need --topology, because {error}")
            return
        names = ("hosts", "devices", "topology", "virtual_slices")
        if any(getattr(options, name, None) is not None for name in names):
            return
        if not spellings:
            manager = Address.parse(options.resource_manager, MANAGER_PORT)
            logs.say(role, logging.INFO, f"asking {manager} for the slices' shape")
            secret = load_secret(options.secret_file)
            spellings = shapes.ask(manager, secret, options.startup_timeout) or []
        if not spellings:
            raise BywaysError(
                "the slices' shape is unknown: give the resource manager --instance_type and "
                "--instance_count, and let it use the port after its own, or give this role "
                "--topology"
            )
        if role == WORKER:
            options.topology = spellings[options.slice % len(spellings)]
        elif options.slices is None:
            options.virtual_slices = ",".join(spellings)
        else:
            options.topology = spellings[0]
