"""Renders the pods of a workload's head, workers and reaper, and the Jobs that run them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from byways.base.address import MANAGER_PORT, PROXY_PORT, WORKER_PORT, Address
from byways.base.errors import BywaysError
from byways.base.process import GRACE_VARIABLE
from byways.base.sizes import parse_size
from byways.client.environment import client_variables
from byways.launch.kubernetes import disruptions
from byways.launch.kubernetes.objects import (
    COMMAND_CONTAINER,
    HEAD,
    JOBSET_INDEX_LABEL,
    MANAGER_CONTAINER,
    PROXY_CONTAINER,
    REAPER,
    SECRET_SUFFIX,
    SLICE_LABEL,
    WORKER,
    WORKER_CONTAINER,
    WORKLOAD_LABEL,
    Object,
    given,
    own_labels,
)
from byways.launch.kubernetes.patches import patched
from byways.launch.spec import settings
from byways.launch.spec.workload import Workload
from byways.protocol.hardware import CUDA
from byways.protocol.resume import LAST_SNAPSHOT_SECONDS
from byways.transport.secret import SECRET_VARIABLE, TOKEN_VARIABLE

_NODE_POOL = "cloud.google.com/gke-nodepool"
_MOUNT = re.compile(r"([a-z0-9][a-z0-9.-]*):(/[^:]*)(?::(ro|rw))?")
# Workers wait long for the resource manager, since its pod may wait long for a node. Kubernetes
# ends them when the workload ends.
_PATIENCE = ["--startup-timeout=86400", "--grace-period=600"]
_LEAVING_SECONDS = 5
# A script that kills its own container's processes after $1 seconds. It tells them from those of
# the pod's other containers by their root directory.
_KILL_LATER = (
    '(sleep "$1"; set --; for p in /proc/[0-9]*; do [ "$p/root" -ef / ] && '
    '! [ "$p" -ef /proc/self ] && set -- "$@" "${p#/proc/}"; done; kill -9 "$@") >/dev/null 2>&1 &'
)
# A script that appends GKE's folder for NVIDIA's driver to the library path. Setting the variable
# in the manifest would replace the image's own path.
_WITH_DRIVER = (
    'export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"; '
    'exec "$@"'
)
_HEAD_REQUESTS = {
    MANAGER_CONTAINER: {"cpu": "100m", "memory": "128Mi"},
    PROXY_CONTAINER: {"cpu": "500m", "memory": "512Mi"},
    COMMAND_CONTAINER: {"cpu": "250m", "memory": "512Mi"},
}
_MAX_RETRIES = 2**31 - 1


class Mount(NamedTuple):
    """One `--mount`: a PersistentVolumeClaim, and the path at which containers see it."""

    claim: str
    path: str
    read_only: bool


def mounts(workload: Workload) -> list[Mount]:
    found = []
    for text in workload.mount:
        if not (match := _MOUNT.fullmatch(text)):
            raise BywaysError(f"--mount {text!r}: write CLAIM:/PATH, or CLAIM:/PATH:ro")
        found.append(Mount(match[1], match[2], match[3] == "ro"))
    return found


def _literal(text: str) -> str:
    """Escapes `$`, since Kubernetes expands `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")


def _listening(port: int, period: int, failures: int) -> Object:
    """A probe that looks for `port` in /proc, since the kubelet cannot dial a pod's loopback."""
    command = ["grep", "-qs", f":{port:04X} 0*:0000 0A", "/proc/net/tcp", "/proc/net/tcp6"]
    timing = {"periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures}
    return {"exec": {"command": command}, **timing}


class Pods:
    """Builds the spec of each Job of one workload, which is the same in a JobSet and outside."""

    def __init__(self, workload: Workload, image: str) -> None:
        self._workload, self._image, self._name = workload, image, workload.name
        self._cluster, self._mounts = workload.cluster, mounts(workload)
        # A TPU slice of several hosts is a node pool, and no other node is cabled to it.
        cabled = workload.real_tpu is not None and workload.shape.hosts > 1
        self.pool_label = workload.exclusive_topology or _NODE_POOL * cabled

    def _from_secret(self, variable: str, key: str) -> Object:
        source = {"secretKeyRef": {"name": self._name + SECRET_SUFFIX, "key": key}}
        return {"name": variable, "valueFrom": source}

    def _container(
        self, name: str, image: str, command: Sequence[str], variables: Mapping[str, str]
    ) -> Object:
        volumes = [
            {"name": f"claim-{self._claims.index(m.claim)}", "mountPath": m.path}
            | given(readOnly=m.read_only)
            for m in self._mounts
        ]
        return {
            "name": name,
            "image": image,
            "command": [_literal(word) for word in command],
            "env": [{"name": key, "value": _literal(value)} for key, value in variables.items()],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            **given(volumeMounts=volumes),
        }

    @property
    def _claims(self) -> list[str]:
        return list(dict.fromkeys(mount.claim for mount in self._mounts))

    def _python(self, name: str, module: str, arguments: Sequence[str]) -> Object:
        workload = self._workload
        command = [workload.python or "python3", "-Pm", module, *arguments]
        return self._container(name, workload.server_image or self._image, command, workload.env)

    def _role(self, name: str, arguments: Sequence[str], port: int) -> Object:
        role = self._python(name, "byways", [*arguments, f"--port={port}"])
        role["env"].append(self._from_secret(SECRET_VARIABLE, "secret"))
        return role | {
            "ports": [{"containerPort": port}],
            "startupProbe": _listening(port, period=1, failures=600),
            "readinessProbe": _listening(port, period=10, failures=3),
        }

    def _pod(self, component: str, selector: Mapping[str, str], **spec: object) -> Object:
        workload = self._workload
        volumes = [
            {"name": f"claim-{index}", "persistentVolumeClaim": {"claimName": claim}}
            for index, claim in enumerate(self._claims)
        ]
        common = {
            # Otherwise each program is process 1, which ignores signals that it does not handle.
            "shareProcessNamespace": True,
            "enableServiceLinks": False,
            "automountServiceAccountToken": workload.service_account is not None,
            "terminationGracePeriodSeconds": workload.termination_grace,
            **given(
                nodeSelector=dict(selector),
                priorityClassName=workload.priority,
                serviceAccountName=workload.service_account,
                volumes=volumes,
            ),
        }
        return {"metadata": {"labels": own_labels(self._name, component)}, "spec": common | spec}

    @staticmethod
    def _indexed(pods: int, retries: int, template: Object) -> Object:
        return {
            "completionMode": "Indexed",
            "completions": pods,
            "parallelism": pods,
            "backoffLimit": retries,
            "template": template,
        }

    def _command(self) -> Object:
        """The container that runs the user's command.

        The kubelet signals only a container's first process, and has one grace period for the whole
        pod. So a wrapper, or else a preStop hook, enforces the command's own grace period.
        """
        workload, grace = self._workload, str(self._workload.termination_grace)
        variables = {"TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONUNBUFFERED": "1", **workload.env}
        variables |= client_variables(Address("127.0.0.1", PROXY_PORT))
        if not workload.server_image:
            guarded = [workload.python or "python3", "-Pm", "byways.base.guard", *workload.argv]
            variables[GRACE_VARIABLE] = grace
            return self._container(COMMAND_CONTAINER, self._image, guarded, variables)
        # With --server-image, the command's image may lack Byways and so `byways.base.guard`. If it
        # lacks `sh` too, the kubelet only logs that the hook failed.
        command = self._container(COMMAND_CONTAINER, self._image, workload.argv, variables)
        hook = {"exec": {"command": ["sh", "-c", _KILL_LATER, "sh", grace]}}
        return command | given(lifecycle=workload.resume and {"preStop": hook})

    def head_job(self, retries: int) -> Object:
        workload, cluster = self._workload, self._cluster
        arguments = cluster.arguments(settings.PROXY, Address("127.0.0.1", MANAGER_PORT))
        arguments += ["--listen=0.0.0.0"] * workload.expose
        arguments += ["--allow-anyone"] * workload.allow_anyone
        if workload.server_image and not workload.headless:
            # The two images may run as different users, and only this pod reaches its loopback.
            arguments.append("--allow-anyone")
        manager = self._role(MANAGER_CONTAINER, cluster.arguments(settings.MANAGER), MANAGER_PORT)
        proxy = self._role(PROXY_CONTAINER, arguments, PROXY_PORT)
        if workload.needs_token:
            proxy["env"].append(self._from_secret(TOKEN_VARIABLE, "token"))
        roles = [manager, proxy]
        if workload.headless:
            # As a sidecar, a manager that dies is restarted; a proxy that dies ends the pod.
            containers = {"initContainers": [manager], "containers": [proxy]}
        else:
            containers = {"initContainers": roles, "containers": [self._command()]}
        for sidecar in containers["initContainers"]:
            sidecar["restartPolicy"] = "Always"
        pod = self._pod(HEAD, workload.head_node_selector, restartPolicy="Never", **containers)
        pod["metadata"]["annotations"] = dict(disruptions.NO_SCALE_DOWN)
        if workload.resume is not None:
            # The kubelet ends the command, the proxy and the manager in turn, in one grace period.
            pod["spec"]["terminationGracePeriodSeconds"] += math.ceil(LAST_SNAPSHOT_SECONDS)
        pod = patched(pod, workload.head_pod_patch)
        for container in (*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]):
            # Set after the patch, whose limits might be below these requests.
            if requests := _HEAD_REQUESTS.get(container.get("name")):
                container.setdefault("resources", {"requests": requests})
        return self._indexed(1, retries, pod) | disruptions.head_policy(workload.resume is not None)

    def worker_job(self, index: int | None) -> Object:
        """One slice's Job. `index` is None in a JobSet, whose controller numbers the slices."""
        workload, shape = self._workload, self._cluster.shape
        manager = Address(f"{self._name}-{HEAD}-0-0.{self._name}", MANAGER_PORT)
        role, *arguments = self._cluster.arguments(settings.WORKER, manager)
        worker = self._role(WORKER_CONTAINER, [role, *_PATIENCE, *arguments], WORKER_PORT)
        worker["command"] += ["--slice=$(BYWAYS_SLICE)", "--host=$(JOB_COMPLETION_INDEX)"]
        label = JOBSET_INDEX_LABEL if index is None else SLICE_LABEL
        source = {"fieldRef": {"fieldPath": f"metadata.labels['{label}']"}}
        worker["env"].append({"name": "BYWAYS_SLICE", "valueFrom": source})
        memory = workload.worker_memory and str(parse_size(workload.worker_memory))
        limits = given(memory=memory)
        outlives = workload.repairs or workload.elastic or workload.spare_slices
        tolerations = list(disruptions.LEAVE_DEAD_NODES if outlives else ())
        if workload.device_resource:
            limits[workload.device_resource] = workload.device_count
            tolerations.append({"key": workload.device_resource, "operator": "Exists"})
        requests = given(cpu=workload.worker_cpus) | limits
        worker |= given(resources=given(requests=requests, limits=limits))
        pod = self._pod(
            WORKER,
            workload.worker_node_selector,
            restartPolicy="OnFailure",
            containers=[worker],
            **given(tolerations=tolerations),
        )
        if not workload.device_resource:
            pod["metadata"]["annotations"] = dict(disruptions.NO_SCALE_DOWN)
        if workload.platform == CUDA:
            worker["command"][:0] = "sh", "-c", _literal(_WITH_DRIVER), "sh"
            # NCCL needs more than a container's own 64 MiB.
            volume = {"name": "shared-memory", "emptyDir": {"medium": "Memory"}}
            pod["spec"].setdefault("volumes", []).append(volume)
            mount = {"name": "shared-memory", "mountPath": "/dev/shm"}
            worker.setdefault("volumeMounts", []).append(mount)
        if workload.repairs:
            needed = math.ceil(workload.preemption_grace) + _LEAVING_SECONDS
            pod["spec"]["terminationGracePeriodSeconds"] = max(workload.termination_grace, needed)
        if index is not None:
            pod["metadata"]["labels"][SLICE_LABEL] = str(index)
            if self.pool_label:
                pod["spec"]["affinity"] = self._own_node_pool(index)
        # Kubernetes fails a Job when its restarts reach the limit, not when they pass it.
        retries = shape.hosts * workload.max_slice_restarts
        retries = min(retries + bool(retries), _MAX_RETRIES)
        job = self._indexed(shape.hosts, retries, patched(pod, workload.pod_patch))
        return job | disruptions.worker_policy(retries)

    def _own_node_pool(self, index: int) -> Object:
        """The pod affinity that keeps slice `index` in one node pool, and other slices out of it.

        It does for plain Jobs what the `exclusive-topology` annotation does for a JobSet.
        """
        own = {WORKLOAD_LABEL: self._name, SLICE_LABEL: str(index)}
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        sliced = {"key": SLICE_LABEL, "operator": "Exists"}
        others = [
            {"matchExpressions": [sliced, {"key": key, "operator": "NotIn", "values": [value]}]}
            for key, value in own.items()
        ]

        def terms(*selectors: Object) -> Object:
            key = self.pool_label
            return {required: [{"labelSelector": s, "topologyKey": key} for s in selectors]}

        return {"podAffinity": terms({"matchLabels": own}), "podAntiAffinity": terms(*others)}

    def reaper_job(self, jobs: list[str], account: str) -> Object:
        """The Job that watches and ends the Jobs named `jobs`, as the ServiceAccount `account`."""
        arguments = [str(self._workload.needed), *jobs]
        container = self._python(REAPER, "byways.launch.kubernetes.reaper", arguments)
        container.pop("volumeMounts", None)
        container["resources"] = {"requests": {"cpu": "10m", "memory": "32Mi"}}
        pod = self._pod(
            REAPER,
            self._workload.head_node_selector,
            restartPolicy="OnFailure",
            containers=[container],
            serviceAccountName=account,
            automountServiceAccountToken=True,
        )
        pod["spec"].pop("volumes", None)
        return {"backoffLimit": 1000, "template": pod}
