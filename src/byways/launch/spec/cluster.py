"""The settings of a cluster, and the command lines of its roles, for every launcher.

To add a setting, add a field to `ClusterSpec`. It is then a flag of `run`, `up`, `job submit` and
the roles that it names, a keyword of `Cluster`, and a key of spec files and of `config set`.
"""

# ruff: noqa: RUF009 (`setting` returns a dataclass field)

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.base.libtpu import is_libtpu_flag
from byways.base.sizes import parse_size
from byways.base.topology import (
    MAX_SLICES,
    SliceShape,
    Topology,
    check_count,
    choose_shape,
    named_tpu,
)
from byways.base.tpus import TpuShape
from byways.launch.spec.paths import find_interpreter, find_modules, read_modules, read_shared
from byways.launch.spec.settings import MANAGER, PROXY, WORKER, Kind, setting, settings_of
from byways.protocol.hardware import CPU, TPU, read_platform
from byways.protocol.membership import DEFAULT_CLIENT_TIMEOUT, DEFAULT_WORKER_TIMEOUT
from byways.protocol.programs import DEFAULT_CACHE_BYTES
from byways.protocol.relay import DEFAULT_DETACH_TIMEOUT

if TYPE_CHECKING:
    Location = str | os.PathLike[str]
else:  # msgspec decodes a stored workload, whose paths are strings.
    Location = str


def _xla_flags(given: str | Sequence[str]) -> tuple[str, ...]:
    flags = (given,) if isinstance(given, str) else tuple(given)
    for flag in flags:
        name = flag.partition("=")[0]
        if not (name.startswith("--xla_") or is_libtpu_flag(name)) or not name[3:].isidentifier():
            raise BywaysError(f"{flag!r} is not an XLA flag: write each as --xla_NAME=VALUE")
    return flags


@dataclass(frozen=True)
class ClusterSpec:
    """A cluster's settings as the user gave them. `checked` and `located` validate them."""

    slices: int = setting(
        Kind.NUMBER,
        "N",
        "slices that clients see",
        default=1,
        limits=(1, MAX_SLICES),
        roles=(PROXY,),
        aliases="num-slices",
    )
    hosts: int | None = setting(
        Kind.NUMBER, "N", "hosts in a slice (default: 1)", roles=(PROXY, WORKER)
    )
    devices: int | None = setting(
        Kind.NUMBER, "N", "devices on a host (default: 1)", roles=(PROXY, WORKER)
    )
    topology: str | None = setting(
        Kind.TEXT, "SHAPE", "instead of those two: v5p-8, v6e:2x4, cpu:2x4", roles=(PROXY, WORKER)
    )
    _: KW_ONLY
    elastic_slices: int | None = setting(
        Kind.NUMBER,
        "K",
        "how many slices may be missing (default: 0)",
        limits=(0, MAX_SLICES),
        roles=(PROXY,),
        aliases="pathways-elastic-slices",
    )
    repair: bool | None = setting(
        Kind.SWITCH,
        "",
        "rebuild what a lost slice held, unseen by programs (default: with two slices or "
        "--scratch, and no --elastic-slices)",
        default=None,
        roles=(PROXY,),
    )
    repair_memory: int | str | None = setting(
        Kind.TEXT,
        "SIZE",
        "what safe copies may take on a host (default: half of its free memory)",
        parse=parse_size,
        roles=(PROXY,),
    )
    repair_timeout: float = setting(
        Kind.TIMEOUT,
        "SECONDS",
        "how long a repair waits for a replacement",
        default=1800.0,
        roles=(PROXY,),
    )
    max_replay: float = setting(
        Kind.TIMEOUT,
        "SECONDS",
        "the most work that a repair or a resumed run redoes",
        default=30.0,
        roles=(PROXY,),
    )
    preemption_grace: float = setting(
        Kind.TIMEOUT,
        "SECONDS",
        "how long a worker may hand its arrays over after SIGTERM, under repair",
        default=25.0,
        roles=(PROXY,),
    )
    resume: Location | None = setting(
        Kind.LOCATION,
        "LOCATION",
        "keep the run in this folder or bucket, and skip what an earlier run there has done",
        locate=partial(read_shared, "--resume"),
        roles=(PROXY,),
    )
    min_slices: int | None = setting(
        Kind.NUMBER, "N", "begin with this many (default: all)", roles=(PROXY,)
    )
    spare_slices: int = setting(
        Kind.NUMBER, "N", "idle slices that replace lost ones", default=0, limits=(0, MAX_SLICES)
    )
    max_slice_restarts: int = setting(
        Kind.NUMBER,
        "N",
        "how often each slice is restarted",
        default=1000,
        limits=(0, 10**9),
        aliases="pathways-max-slice-restarts",
    )
    max_clients: int | None = setting(
        Kind.NUMBER,
        "N",
        "further clients wait (default: no limit)",
        limits=(1, 10**6),
        roles=(PROXY,),
    )
    device_memory: int | str | None = setting(
        Kind.TEXT,
        "SIZE",
        "what a device may hold, e.g. 4GiB (default: no cap)",
        parse=parse_size,
        roles=(PROXY,),
    )
    client_memory: int | str | None = setting(
        Kind.TEXT,
        "SIZE",
        "what one client may hold on a device (default: no cap)",
        parse=parse_size,
        roles=(PROXY,),
    )
    worker_timeout: float | None = setting(
        Kind.TIMEOUT,
        "SECONDS",
        f"silence after which a worker counts as dead (default: {DEFAULT_WORKER_TIMEOUT:g})",
        roles=(MANAGER,),
    )
    client_timeout: float | None = setting(
        Kind.TIMEOUT,
        "SECONDS",
        f"silence after which a client counts as gone (default: {DEFAULT_CLIENT_TIMEOUT:g})",
        roles=(PROXY,),
    )
    detach_timeout: float = setting(
        Kind.TIMEOUT,
        "SECONDS",
        "how long a session is kept while its relay has no connection",
        default=DEFAULT_DETACH_TIMEOUT,
        roles=(PROXY,),
    )
    sidecar_python: Location | None = setting(
        Kind.TEXT,
        "PATH",
        "the interpreter for colocated Python (default: the worker's own)",
        locate=find_interpreter,
        roles=(WORKER,),
    )
    preload: Sequence[Location] = setting(
        Kind.ITEMS,
        "MODULE",
        "a module or .py file that registers FFI targets, for workers and the compiler to import",
        default=(),
        parse=read_modules,
        locate=find_modules,
        roles=(PROXY, WORKER),
    )
    scratch: Location | None = setting(
        Kind.LOCATION,
        "LOCATION",
        "keep compiled programs and safe copies in this folder or bucket",
        locate=partial(read_shared, "--scratch"),
        roles=(PROXY,),
        aliases="pathways-gcs-location",
    )
    cache_size: int | str | None = setting(
        Kind.TEXT,
        "SIZE",
        f"the most to keep there (default: {DEFAULT_CACHE_BYTES >> 30}GiB)",
        parse=parse_size,
        roles=(PROXY,),
    )
    platform: str = setting(
        Kind.TEXT,
        "NAME",
        "the workers' devices: cpu, cuda or tpu",
        default=CPU,
        parse=read_platform,
        roles=(PROXY, WORKER),
    )
    xla_flags: Sequence[str] = setting(
        Kind.ITEMS,
        "FLAG",
        "for the compiler, after $XLA_FLAGS: --xla-flag=--xla_NAME=VALUE",
        default=(),
        parse=_xla_flags,
        roles=(PROXY,),
        flag="--xla-flag",
    )
    batch: bool = setting(
        Kind.SWITCH,
        "",
        "exit when more than --elastic-slices are missing",
        roles=(PROXY,),
        internal=True,
    )
    restarted: bool = setting(
        Kind.SWITCH,
        "",
        "something starts lost slices again, so that a repair waits for them",
        roles=(PROXY,),
        internal=True,
    )

    def checked(self) -> Self:
        """Returns a copy with normalized values, and raises if the settings are invalid.

        This makes only the checks that do not depend on the machine, so it looks for no files.
        """
        values = {name: it.checked(getattr(self, name)) for name, it in settings_of(self).items()}
        spec = dataclasses.replace(self, **values)
        Topology([spec.shape] * spec.slices)
        if spec.platform == TPU and spec.tpu is None:
            raise BywaysError(
                "--platform tpu needs the slices' real shape, such as --topology v6e:2x4, instead "
                "of a number of hosts and devices"
            )
        check_count("--min-slices", spec.minimum, 1, spec.slices)
        if spec.resume is not None and spec.repair is False:
            raise BywaysError("--resume is built on repair: drop --no-repair, or drop --resume")
        if spec.repair and spec.slices == 1 and not spec.has_storage:
            raise BywaysError(
                "--repair keeps its safe copies on another slice, and there is only one: add a "
                "slice, or give --scratch a folder or bucket that every host shares"
            )
        if spec.elastic < (missing := spec.slices - spec.minimum):
            raise BywaysError(
                f"beginning with {spec.minimum} of {spec.slices} slices leaves {missing} missing, "
                f"but --elastic-slices is {spec.elastic}: raise one of the two"
            )
        return spec

    def located(self) -> Self:
        """A checked copy with absolute paths. Raises if a named file is not on this machine."""
        spec, values = self.checked(), dict[str, Any]()
        for name, it in settings_of(spec).items():
            if it.locate and (value := getattr(spec, name)) is not None:
                values[name] = it.locate(value)
        return dataclasses.replace(spec, **values)

    @property
    def shape_name(self) -> str | None:
        return self.topology

    @cached_property
    def shape(self) -> SliceShape:
        return choose_shape(self.hosts, self.devices, self.shape_name)

    @cached_property
    def tpu(self) -> TpuShape | None:
        """The TPU topology that the settings name, if any, even if CPUs or GPUs imitate it."""
        return named_tpu(self.shape_name)

    @property
    def physical_slices(self) -> int:
        return self.slices + self.spare_slices

    @property
    def workers(self) -> int:
        return self.physical_slices * self.shape.hosts

    @property
    def minimum(self) -> int:
        """How many slices must be ready before work begins."""
        return self.slices if self.min_slices is None else self.min_slices

    @property
    def elastic(self) -> int:
        """How many slices the cluster may be without, while the program goes on with the rest."""
        return self.slices - self.minimum if self.elastic_slices is None else self.elastic_slices

    @property
    def has_storage(self) -> bool:
        """Whether snapshots can be written to a folder or bucket."""
        return self.scratch is not None or self.resume is not None

    @property
    def repairs(self) -> bool:
        """Whether the proxy rebuilds a lost slice's arrays, so that the program need not handle it.

        By default it does if no slice may be missing, and another slice or storage can hold copies.
        """
        if self.repair is not None or self.resume is not None:
            return self.repair is not False
        apart = self.slices > 1 and self.platform != TPU  # Joined TPU slices are lost together.
        return not self.elastic and (apart or self.scratch is not None)

    def arguments(self, role: str, manager: Address | str | None = None) -> list[str]:
        """The arguments of `byways` that start `role`: the proxy, resource manager or a worker.

        For a worker, the caller must add `--slice` and `--host`.
        """
        named = self.tpu is not None and (role == PROXY or self.platform == TPU)
        derived = {
            "slices": self.slices,
            "hosts": None,
            "devices": None,
            "topology": str(self.tpu) if named else self.shape.spelling,
            "min_slices": self.minimum,
            "elastic_slices": self.elastic,
        }
        # Otherwise a batch run would end before a spare could replace a lost slice.
        if self.elastic_slices is None and (self.repair or not self.repairs):
            derived["elastic_slices"] = max(self.elastic, self.spare_slices)
        if self.repairs and self.max_slice_restarts:
            derived["restarted"] = True
        first = f"--resource-manager={manager}"
        words = [role, f"--slices={self.physical_slices}" if role == MANAGER else first]
        for name, it in settings_of(self).items():
            if role in it.roles and (name in derived or getattr(self, name) != it.default):
                words += it.words(derived.get(name, getattr(self, name)))
        return words
