"""Renders a workload as Kubernetes objects: a JobSet or plain Jobs, with the same pods."""

import math
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from byways.base.address import MANAGER_PORT, PROXY_PORT, WORKER_PORT, Address
from byways.base.errors import BywaysError
from byways.base.process import GRACE_VARIABLE
from byways.base.sizes import parse_size
from byways.client.environment import client_variables
from byways.launch.kubernetes import disruptions
from byways.launch.kubernetes.patches import patched
from byways.launch.spec import settings
from byways.launch.spec.workload import Workload
from byways.protocol.hardware import CUDA
from byways.protocol.resume import LAST_SNAPSHOT_SECONDS
from byways.transport.secret import SECRET_VARIABLE, TOKEN_VARIABLE

Object = dict[str, Any]

MANIFEST_FORMAT = 1
WORKLOAD_LABEL, COMPONENT_LABEL = "byways/workload", "byways/component"
SLICE_LABEL, SUMMARY_ANNOTATION = "byways/slice", "byways/summary"
JOBSET_INDEX_LABEL = "jobset.sigs.k8s.io/job-index"
HEAD, WORKER, REAPER = "pathways-head", "worker", "reaper"
COMMAND_CONTAINER, PROXY_CONTAINER = "workload-container", "pathways-proxy"
MANAGER_CONTAINER, WORKER_CONTAINER = "pathways-rm", "pathways-worker"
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


def own_labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "byways", WORKLOAD_LABEL: name}


def _literal(text: str) -> str:
    """Escapes `$`, since Kubernetes expands `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")


def _given(**fields: object) -> Object:
    return {name: value for name, value in fields.items() if value}


def _listening(port: int, period: int, failures: int) -> Object:
    """A probe that looks for `port` in /proc, since the kubelet cannot dial a pod's loopback."""
    command = ["grep", "-qs", f":{port:04X} 0*:0000 0A", "/proc/net/tcp", "/proc/net/tcp6"]
    timing = {"periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures}
    return {"exec": {"command": command}, **timing}


class Manifests:
    """Builds the Kubernetes objects of one workload."""

    def __init__(self, workload: Workload, image: str) -> None:
        self._workload, self._image, self._name = workload, image, workload.name
        self._cluster, self._mounts = workload.cluster, mounts(workload)
        self._secret_name = f"{self._name}-byways"
        # A TPU slice of several hosts is a node pool, and no other node is cabled to it.
        cabled = workload.real_tpu is not None and workload.shape.hosts > 1
        self._pool_label = workload.exclusive_topology or _NODE_POOL * cabled

    def as_jobset(self) -> list[Object]:
        workload = self._workload
        replicated = [
            (HEAD, 1, self._head_job(retries=0)),
            (WORKER, self._cluster.physical_slices, self._worker_job(None)),
        ]
        spec: Object = {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "successPolicy": {"operator": "All", "targetReplicatedJobs": [HEAD]},
            "failurePolicy": {"maxRestarts": workload.max_restarts, "restartStrategy": "Recreate"},
            "replicatedJobs": [
                {
                    "name": name,
                    "replicas": replicas,
                    "template": {"metadata": {"labels": self._labels(name)}, "spec": job},
                }
                for name, replicas, job in replicated
            ],
        }
        spec["replicatedJobs"][1]["dependsOn"] = [{"name": HEAD, "status": "Ready"}]
        if self._pool_label:
            alone = {"alpha.jobset.sigs.k8s.io/exclusive-topology": self._pool_label}
            spec["replicatedJobs"][1]["template"]["metadata"]["annotations"] = alone
        jobset = self._root(self._object("jobset.x-k8s.io/v1alpha2", "JobSet", "", spec=spec))
        jobset["metadata"]["labels"] |= {
            "xpk.google.com/workload": self._name,
            "gcluster.google.com/workload": self._name,
            **_given(**{"kueue.x-k8s.io/queue-name": workload.queue}),
        }
        return [*self._shared(), jobset]

    def as_jobs(self) -> list[Object]:
        """Plain Jobs with the names that a JobSet would give them, and so the same DNS names."""
        service = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {WORKLOAD_LABEL: self._name},
        }
        head = self._job(f"-{HEAD}-0", HEAD, self._head_job(self._workload.max_restarts))
        workers = [
            self._job(f"-{WORKER}-{index}", WORKER, self._worker_job(index))
            for index in range(self._cluster.physical_slices)
        ]
        jobs = [self._root(head), *workers]
        for job in jobs:
            job["spec"]["template"]["spec"]["subdomain"] = self._name
        reaper = self._reaper([job["metadata"]["name"] for job in jobs])
        return [*self._shared(), self._object("v1", "Service", "", spec=service), *jobs, *reaper]

    def on_host_network(self) -> list[str]:
        """Which of the head and the workers have `hostNetwork`, through the user's pod patches."""
        jobs = {HEAD: self._head_job(0), WORKER: self._worker_job(None)}
        return [part for part, job in jobs.items() if job["template"]["spec"].get("hostNetwork")]

    def _labels(self, component: str | None = None) -> dict[str, str]:
        return own_labels(self._name) | ({COMPONENT_LABEL: component} if component else {})

    def _object(self, version: str, kind: str, suffix: str, **content: object) -> Object:
        metadata = {"name": self._name + suffix, **_given(namespace=self._workload.namespace)}
        metadata["labels"] = self._labels()
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **content}

    def _job(self, suffix: str, component: str, spec: Object) -> Object:
        job = self._object("batch/v1", "Job", suffix, spec=spec)
        job["metadata"]["labels"] = self._labels(component)
        return job

    def _root(self, root: Object) -> Object:
        """Annotates the JobSet, or the head's Job, with the summary that `job list` reads."""
        workload = self._workload
        summary = {
            "format": MANIFEST_FORMAT,
            "headless": int(workload.headless),
            "slices": workload.slices,
            "hosts": workload.shape.hosts,
            "needed": min(workload.needed, workload.minimum),
        }
        text = ",".join(f"{key}={value}" for key, value in summary.items())
        root["metadata"]["annotations"] = {SUMMARY_ANNOTATION: text}
        return root

    def _shared(self) -> list[Object]:
        workload = self._workload
        names = ["secret", *["token"] * workload.needs_token]
        values = {name: secrets.token_hex(32) for name in names}
        own = {"matchLabels": {WORKLOAD_LABEL: self._name}}
        # Collectives use any port and prove no secret, so only the workload's pods may connect.
        ingress: list[Object] = [{"from": [{"podSelector": own}]}]
        # No selector matches a pod on its node's network. These two ports ask for the secret.
        dialed = {WORKER: MANAGER_PORT, HEAD: WORKER_PORT}
        ingress += [{"ports": [{"port": dialed[part]}]} for part in self.on_host_network()]
        objects = [self._object("v1", "Secret", "-byways", immutable=True, stringData=values)]
        if workload.expose:
            blocks = [{"ipBlock": {"cidr": network}} for network in workload.allow_from]
            ingress.append({"ports": [{"port": PROXY_PORT}], **_given(**{"from": blocks})})
            objects.append(self._load_balancer())
        policy = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress}
        return [*objects, self._object("networking.k8s.io/v1", "NetworkPolicy", "", spec=policy)]

    def _load_balancer(self) -> Object:
        spec = {
            "type": "LoadBalancer",
            "externalTrafficPolicy": "Local",  # Keeps clients' addresses, for the NetworkPolicy.
            "selector": {WORKLOAD_LABEL: self._name, COMPONENT_LABEL: HEAD},
            "ports": [{"name": "proxy", "port": PROXY_PORT}],
            **_given(loadBalancerSourceRanges=self._workload.allow_from),
        }
        service = self._object("v1", "Service", "-proxy", spec=spec)
        service["metadata"]["annotations"] = {
            "networking.gke.io/load-balancer-type": "Internal",
            "service.beta.kubernetes.io/aws-load-balancer-internal": "true",
            "service.beta.kubernetes.io/aws-load-balancer-scheme": "internal",
            "service.beta.kubernetes.io/azure-load-balancer-internal": "true",
        }
        return service

    def _from_secret(self, variable: str, key: str) -> Object:
        source = {"secretKeyRef": {"name": self._secret_name, "key": key}}
        return {"name": variable, "valueFrom": source}

    def _container(
        self, name: str, image: str, command: Sequence[str], variables: Mapping[str, str]
    ) -> Object:
        volumes = [
            {"name": f"claim-{self._claims.index(m.claim)}", "mountPath": m.path}
            | _given(readOnly=m.read_only)
            for m in self._mounts
        ]
        return {
            "name": name,
            "image": image,
            "command": [_literal(word) for word in command],
            "env": [{"name": key, "value": _literal(value)} for key, value in variables.items()],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            **_given(volumeMounts=volumes),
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
            **_given(
                nodeSelector=dict(selector),
                priorityClassName=workload.priority,
                serviceAccountName=workload.service_account,
                volumes=volumes,
            ),
        }
        return {"metadata": {"labels": self._labels(component)}, "spec": common | spec}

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
        return command | _given(lifecycle=workload.resume and {"preStop": hook})

    def _head_job(self, retries: int) -> Object:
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

    def _worker_job(self, index: int | None) -> Object:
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
        limits = _given(memory=memory)
        outlives = workload.repairs or workload.elastic or workload.spare_slices
        tolerations = list(disruptions.LEAVE_DEAD_NODES if outlives else ())
        if workload.device_resource:
            limits[workload.device_resource] = workload.device_count
            tolerations.append({"key": workload.device_resource, "operator": "Exists"})
        requests = _given(cpu=workload.worker_cpus) | limits
        worker |= _given(resources=_given(requests=requests, limits=limits))
        pod = self._pod(
            WORKER,
            workload.worker_node_selector,
            restartPolicy="OnFailure",
            containers=[worker],
            **_given(tolerations=tolerations),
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
            if self._pool_label:
                pod["spec"]["affinity"] = self._own_node_pool(index)
        # Kubernetes fails a Job when its restarts reach the limit, not when they pass it.
        retries = shape.hosts * workload.max_slice_restarts
        retries = min(retries + bool(retries), _MAX_RETRIES)
        job = self._indexed(shape.hosts, retries, patched(pod, workload.pod_patch))
        return job | disruptions.worker_policy(retries)

    def _own_node_pool(self, index: int) -> Object:
        """The affinity that gives a slice a node pool to itself, like `exclusive-topology`."""
        own = {WORKLOAD_LABEL: self._name, SLICE_LABEL: str(index)}
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        sliced = {"key": SLICE_LABEL, "operator": "Exists"}
        others = [
            {"matchExpressions": [sliced, {"key": key, "operator": "NotIn", "values": [value]}]}
            for key, value in own.items()
        ]

        def terms(*selectors: Object) -> Object:
            key = self._pool_label
            return {required: [{"labelSelector": s, "topologyKey": key} for s in selectors]}

        return {"podAffinity": terms({"matchLabels": own}), "podAntiAffinity": terms(*others)}

    def _reaper(self, jobs: list[str]) -> list[Object]:
        """The Job and RBAC objects of the reaper, a pod that ends the workers with the head."""
        name, rbac = f"{self._name}-{REAPER}", "rbac.authorization.k8s.io"
        rule = {"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": jobs}
        arguments = [str(self._workload.needed), *jobs]
        container = self._python(REAPER, "byways.launch.kubernetes.reaper", arguments)
        container.pop("volumeMounts", None)
        container["resources"] = {"requests": {"cpu": "10m", "memory": "32Mi"}}
        pod = self._pod(
            REAPER,
            self._workload.head_node_selector,
            restartPolicy="OnFailure",
            containers=[container],
            serviceAccountName=name,
            automountServiceAccountToken=True,
        )
        pod["spec"].pop("volumes", None)
        suffix = f"-{REAPER}"
        return [
            self._object("v1", "ServiceAccount", suffix),
            self._object(f"{rbac}/v1", "Role", suffix, rules=[rule | {"verbs": ["get", "patch"]}]),
            self._object(
                f"{rbac}/v1",
                "RoleBinding",
                suffix,
                roleRef={"apiGroup": rbac, "kind": "Role", "name": name},
                subjects=[{"kind": "ServiceAccount", "name": name}],
            ),
            self._job(suffix, REAPER, {"backoffLimit": 1000, "template": pod}),
        ]
