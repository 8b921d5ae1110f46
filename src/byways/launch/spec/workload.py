"""A workload: a cluster, a command, and how an engine is to run the two."""

# ruff: noqa: RUF009 (`setting` returns a dataclass field)

import dataclasses
import ipaddress
import re
import shlex
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import msgspec

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.base.tpus import TpuShape
from byways.client.environment import client_variables
from byways.launch.spec.cluster import ClusterSpec
from byways.launch.spec.paths import read_shared
from byways.launch.spec.settings import (
    KUBERNETES,
    LOCAL,
    MANAGER,
    PROXY,
    SLURM,
    SSH,
    WORKER,
    Kind,
    setting,
    settings_of,
)
from byways.protocol.hardware import CPU, CUDA, TPU
from byways.transport.secret import SECRET_VARIABLE, TOKEN_VARIABLE

# Kubernetes adds up to 24 characters to make a pod's name, and allows 63.
MAX_NAME = 39
_NAME = re.compile(r"[a-z]([a-z0-9-]*[a-z0-9])?")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_RESERVED = {SECRET_VARIABLE, TOKEN_VARIABLE, *client_variables(Address("", 0))}
_GRID = re.compile(r"[0-9]+(x[0-9]+)+(_(un)?twisted)?")
_RESOURCES = {CUDA: "nvidia.com/gpu", TPU: "google.com/tpu"}

_slurm_kube = partial(setting, engines=(SLURM, KUBERNETES))
_not_local = partial(setting, engines=(SSH, SLURM, KUBERNETES))
_ssh = partial(setting, engines=(SSH,))
_slurm = partial(setting, engines=(SLURM,))
_kube = partial(setting, engines=(KUBERNETES,))
_TEXT, _PATH, _NUMBER, _SWITCH = Kind.TEXT, Kind.PATH, Kind.NUMBER, Kind.SWITCH
_WORDS, _PAIRS = Kind.WORDS, Kind.PAIRS


@dataclass(frozen=True, kw_only=True)
class Workload(ClusterSpec):
    """A workload's settings. Each is a flag, a key of spec files and a key of `config set`."""

    on: str = setting(_TEXT, "ENGINE", "local, ssh, slurm or kubernetes", default=LOCAL)
    name: str = setting(_TEXT, "NAME", "the workload's name", default="", aliases="workload")
    command: str | list[str] | None = setting(Kind.COMMAND, "TEXT", "what bash runs as the client")
    headless: bool = setting(
        _SWITCH, "", "serve clients until cancelled", aliases="pathways-headless"
    )
    compute_type: str | None = setting(
        _TEXT, "TYPE", "a topology, or the family of one", aliases="tpu-type device-type"
    )
    env: dict[str, str] = setting(_PAIRS, "KEY=VALUE", "a variable for the command and every role")
    max_restarts: int = setting(
        _NUMBER,
        "N",
        "how often a failure is retried",
        default=0,
        limits=(0, 10**6),
        aliases="restarts",
    )
    termination_grace: int = setting(
        _NUMBER,
        "SECONDS",
        "between the command's SIGTERM and SIGKILL, while the devices still serve it",
        default=30,
        limits=(0, 86_400),
        aliases="termination-grace-period-seconds grace-period",
    )
    proxy_args: list[str] = setting(
        _WORDS,
        "FLAGS",
        "more flags for the proxy",
        aliases="custom-pathways-proxy-server-args pathways-proxy-args",
    )
    manager_args: list[str] = setting(
        _WORDS,
        "FLAGS",
        "more flags for the resource manager",
        aliases="custom-pathways-server-args pathways-server-args",
    )
    worker_args: list[str] = setting(
        _WORDS,
        "FLAGS",
        "more flags for each worker",
        aliases="custom-pathways-worker-args pathways-worker-args",
    )
    state_dir: str | None = setting(
        _PATH,
        "PATH",
        "for records and logs (default: ~/.local/state/byways)",
        engines=(LOCAL, SSH, SLURM),
    )

    priority: str | None = _slurm_kube(_TEXT, "NAME", "a PriorityClass; a Slurm QOS or level")
    python: str | None = _not_local(_TEXT, "PATH", "a Python on the machines that has Byways")
    worker_cpus: int | None = _slurm_kube(
        _NUMBER, "N", "cores to ask for, for each worker", limits=(1, 10**4)
    )
    worker_memory: str | None = _slurm_kube(_TEXT, "SIZE", "memory for each, e.g. 64GiB")
    expose: bool = _not_local(
        _SWITCH, "", "serve the network, and require a token", aliases="load-balancer"
    )
    allow_anyone: bool = _not_local(_SWITCH, "", "with --expose: require no token")

    hostfile: str | None = _ssh(_PATH, "PATH", "the machines: [user@]host [devices=N] [slice=N]")
    head_address: str | None = _ssh(
        _TEXT, "HOST", "how they reach this machine (default: as their sshd sees it)"
    )

    partition: str | None = _slurm(_TEXT, "NAME", "for the slices (default: the cluster's)")
    head_partition: str | None = _slurm(_TEXT, "NAME", "for the head (default: the cluster's)")
    account: str | None = _slurm(_TEXT, "NAME", "the account to charge")
    time_limit: str | None = _slurm(_TEXT, "TIME", "as for sbatch --time")
    gpu_type: str | None = _slurm(_TEXT, "NAME", "as in --gres=gpu:NAME:N (default: any)")
    head_sbatch: list[str] = _slurm(_WORDS, "FLAGS", "more sbatch flags for the head")
    slice_sbatch: list[str] = _slurm(_WORDS, "FLAGS", "more sbatch flags for each slice")
    wait_minutes: int = _slurm(
        _NUMBER, "N", "give up on the first slices; 0 is never", default=60, limits=(0, 10**6)
    )
    ssh: list[str] = setting(
        _WORDS, "COMMAND", "how to run ssh (default: ssh)", engines=(SSH, SLURM)
    )
    login: str | None = _slurm(_TEXT, "HOST", "for `connect` from outside: the login host")

    context: str | None = _kube(_TEXT, "NAME", "the kubectl context")
    namespace: str | None = _kube(_TEXT, "NAME", "default: the context's")
    render: str = _kube(_TEXT, "HOW", "jobset, jobs, or auto to ask the cluster", default="auto")
    queue: str | None = _kube(_TEXT, "NAME", "a Kueue LocalQueue")
    image: str | None = _kube(_TEXT, "IMAGE", "the command's image", aliases="docker-image")
    server_image: str | None = _kube(
        _TEXT, "IMAGE", "the roles' image (default: the command's)", aliases="pathways-server-image"
    )
    base_image: str | None = _kube(
        _TEXT, "IMAGE", "build the image on this", aliases="base-docker-image"
    )
    build_context: str | None = _kube(
        _PATH, "PATH", "the folder to put in /app", aliases="script-dir"
    )
    image_repo: str | None = _kube(_TEXT, "REPO", "where the built image is pushed")
    image_platform: str = _kube(_TEXT, "OS/ARCH", "of the built image", default="linux/amd64")
    accelerator: str | None = _kube(
        _TEXT, "RESOURCE", "one for each device (default: nvidia.com/gpu or google.com/tpu)"
    )
    node_selector: dict[str, str] = _kube(_PAIRS, "KEY=VALUE", "a label of the workers' nodes")
    head_node_selector: dict[str, str] = _kube(_PAIRS, "KEY=VALUE", "a label of the head's node")
    exclusive_topology: str | None = _kube(
        _TEXT, "LABEL", "give each slice nodes with one value of this label, and no other slice"
    )
    pod_patch: str | None = _kube(_PATH, "PATH", "YAML that is merged into the workers' pods")
    head_pod_patch: str | None = _kube(_PATH, "PATH", "the same for the head's")
    service_account: str | None = _kube(_TEXT, "NAME", "for the head and the workers")
    mount: list[str] = _kube(_WORDS, "CLAIM:PATH[:ro]", "a PersistentVolumeClaim for every pod")
    allow_from: list[str] = _kube(_WORDS, "CIDR", "with --expose: who may reach the proxy")

    def __post_init__(self) -> None:
        # In gcluster and in stored records, the platform may be an image's: linux/amd64.
        if "/" in self.platform:
            object.__setattr__(self, "image_platform", self.platform)
            object.__setattr__(self, "platform", CPU)

    @property
    def shape_name(self) -> str | None:
        """The name of a slice's shape, such as `v6e:2x4`, from `--topology` and `--compute-type`.

        Either flag may hold the whole name, or they may hold a half each, as in Google's gcluster.
        """
        if self.compute_type is None or self.topology is None:
            return self.topology or self.compute_type
        if not _GRID.fullmatch(self.topology):
            raise BywaysError("with --compute-type, --topology is only a grid, such as 2x4")
        return f"{self.compute_type}:{self.topology}"

    @property
    def needed(self) -> int:
        """The fewest slices with which work can go on."""
        return max(self.slices - self.elastic, 1)

    @property
    def argv(self) -> list[str]:
        return ["bash", "-c", self.command] if isinstance(self.command, str) else self.command or []

    @property
    def device_resource(self) -> str | None:
        """The Kubernetes resource for a worker's accelerators, such as `nvidia.com/gpu`, if any."""
        return self.accelerator or _RESOURCES.get(self.platform)

    @property
    def real_tpu(self) -> TpuShape | None:
        return self.tpu if self.platform == TPU else None

    @property
    def device_count(self) -> int:
        """How much of `device_resource` a worker needs. Kubernetes counts TPUs by the chip."""
        return self.real_tpu.host_chips if self.real_tpu else self.shape.devices

    @property
    def worker_node_selector(self) -> dict[str, str]:
        if (tpu := self.real_tpu) is None:
            return self.node_selector
        return {
            "cloud.google.com/gke-tpu-accelerator": tpu.family.node_label,
            "cloud.google.com/gke-tpu-topology": tpu.sides,
            **self.node_selector,
        }

    @property
    def needs_token(self) -> bool:
        return self.on != LOCAL and self.expose and not self.allow_anyone

    @property
    def resume_folder(self) -> str | None:
        """The location of `--resume`, if it is a folder and not a bucket."""
        if self.resume is None:
            return None
        location = read_shared("--resume", self.resume)
        return location if location.startswith("/") else None

    def given(self) -> dict[str, Any]:
        """The settings that differ from their defaults, which is how a workload is stored."""
        values, plain = msgspec.to_builtins(self), msgspec.to_builtins(Workload())
        return {name: values[name] for name in SETTINGS if values[name] != plain[name]}

    def resized(self, slices: int) -> Self:
        """A copy with `slices` slices. `min_slices`, if set, changes by the same amount."""
        least = self.min_slices and max(self.min_slices + slices - self.slices, 1)
        return dataclasses.replace(self, slices=slices, min_slices=least)

    @cached_property
    def cluster(self) -> ClusterSpec:
        """The validated settings from which the proxy, resource manager and workers are started.

        Unless the workload is headless, they make the proxy exit when too many slices are lost.
        """
        # On Slurm with --resume, a slice is started again after its time limit, whatever
        # `max_slice_restarts` says.
        renewed = self.on == SLURM and self.resume is not None
        return dataclasses.replace(self, batch=not self.headless, restarted=renewed).checked()

    def arguments(self, role: str, manager: Address | str | None = None) -> list[str]:
        more = {MANAGER: self.manager_args, PROXY: self.proxy_args, WORKER: self.worker_args}
        return [*super().arguments(role, manager), *more[role]]

    def check(self) -> None:
        """Raises if the settings are invalid. An engine makes further checks of its own."""
        check_name(self.name)
        if self.headless == bool(self.command):
            raise BywaysError(
                "give --command or --headless, not both"
                if self.headless
                else "give a command, after -- or with --command; or add --headless for clients"
            )
        if self.cluster.shape.each and self.on in (SLURM, KUBERNETES):
            raise BywaysError(f"on {self.on}, the hosts of a slice must have equally many devices")
        if self.resume is not None:
            read_shared("--resume", self.resume)
        for name in self.env:
            if not _VARIABLE.fullmatch(name):
                raise BywaysError(f"--env: {name!r} is not a variable's name: write KEY=VALUE")
            if name in _RESERVED:
                raise BywaysError(f"--env: Byways sets {name} itself, so leave it out")
        if (self.allow_anyone or self.allow_from) and not self.expose:
            raise BywaysError("--allow-anyone and --allow-from go with --expose")
        if self.expose and not self.headless:
            raise BywaysError("--expose goes with --headless: a command runs beside its proxy")
        for network in self.allow_from:
            try:
                ipaddress.ip_network(network)
            except ValueError as error:
                raise BywaysError(f"--allow-from: {error}: write e.g. 10.0.0.0/8") from None


_ALL = {name: it for name, it in settings_of(Workload).items() if not it.internal}
SETTINGS = {name: _ALL[name] for name in ("on", "name", "command", "headless", *_ALL)}
"""The settings that a user may give, in the order of `--help`."""


def is_name(name: str) -> bool:
    return len(name) <= MAX_NAME and _NAME.fullmatch(name) is not None


def check_name(name: str) -> None:
    if not name:
        raise BywaysError("name the workload with --name")
    if not is_name(name):
        raise BywaysError(
            f"{shlex.quote(name[:80])} cannot name a workload: use up to {MAX_NAME} lower-case "
            "letters, digits and hyphens, begin with a letter, and do not end with a hyphen"
        )
