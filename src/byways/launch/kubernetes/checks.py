"""Checks that a Kubernetes cluster can run a workload, before anything is created."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from byways.base.errors import BywaysError
from byways.base.logs import tell
from byways.launch.kubernetes.kubectl import Kubectl
from byways.launch.kubernetes.manifests import Manifests
from byways.launch.kubernetes.objects import (
    HEAD,
    PROXY_CONTAINER,
    WORKER,
    WORKER_CONTAINER,
    Object,
)
from byways.launch.kubernetes.pods import mounts
from byways.launch.spec.workload import Workload

# The first release with sidecar containers on by default.
_OLDEST = (1, 29)


def check_location(workload: Workload) -> None:
    """Raises if `--resume` names a folder that is lost with its pod, or that is read-only."""
    if (folder := workload.resume_folder) is None:
        return
    jobs = [item for item in Manifests(workload, "").as_jobs() if item["kind"] == "Job"]
    for pod in (job["spec"]["template"]["spec"] for job in jobs):
        for container in (*pod.get("initContainers", []), *pod["containers"]):
            name = container.get("name")
            if name in (PROXY_CONTAINER, WORKER_CONTAINER) and not _keeps(pod, container, folder):
                raise BywaysError(
                    f"--resume {folder} is on no volume that {name} can write and that outlives "
                    "its pod. Give a bucket, or an absolute path under a --mount CLAIM:/PATH"
                )


def check_network(workload: Workload) -> None:
    """Warns about what a pod patch with `hostNetwork` exposes to the node's network.

    Raises if that is a proxy which admits any client.
    """
    parts = Manifests(workload, "").on_host_network()
    if HEAD in parts and workload.server_image and not workload.headless:
        raise BywaysError(
            "with --server-image the proxy admits anyone on its loopback, and hostNetwork shares "
            "that with the whole node: use one image, or drop hostNetwork from --head-pod-patch"
        )
    if HEAD in parts and workload.expose:
        tell("warning: the head has hostNetwork, so no NetworkPolicy limits who reaches its proxy")
    if WORKER in parts:
        tell(
            "warning: the workers have hostNetwork, so no NetworkPolicy protects them. Collectives "
            "prove no secret: keep others away from those nodes with a firewall"
        )


def _keeps(pod: Object, container: Object, folder: str) -> bool:
    """Whether the container has `folder` on a lasting volume, which a pod patch may have added."""
    by_path = {PurePosixPath(m.get("mountPath", "")): m for m in container.get("volumeMounts", [])}
    volumes = {volume.get("name"): volume for volume in pod.get("volumes", [])}
    for path in (PurePosixPath(folder), *PurePosixPath(folder).parents):
        if mount := by_path.get(path):
            kinds = volumes.get(mount.get("name"), {}).keys()
            return not (mount.get("readOnly") or kinds & {"emptyDir", "ephemeral"})
    return False


def check_cluster(kubectl: Kubectl, workload: Workload, jobset: bool) -> None:
    if problems := list(_problems(kubectl, workload, jobset)):
        raise BywaysError("nothing was submitted:" + "".join(f"\n  {p}" for p in problems))
    for warning in _warnings(kubectl, workload):
        tell(f"warning: {warning}, so pods will wait unless an autoscaler adds one")
    if workload.queue and (workload.elastic or workload.spare_slices or workload.repairs):
        tell(
            "warning: since 0.19, Kueue evicts a whole workload, head and all, once a pod has been "
            "missing for 30 minutes. To wait longer for a slice, have its operator set "
            "waitForPodsReady.recoveryTimeout to 0s, or leave out --queue"
        )


def _problems(kubectl: Kubectl, workload: Workload, jobset: bool) -> Iterator[str]:
    if jobset and not kubectl.has_jobsets:
        yield "the cluster has no JobSet: install it, or use --render jobs, without --queue"
    version = json.loads(kubectl.run("get", "--raw=/version"))["gitVersion"]
    if tuple(map(int, re.findall(r"[0-9]+", version)[:2])) < _OLDEST:
        yield f"the cluster runs Kubernetes {version}, and Byways needs 1.29 or later"
    wanted = [
        ("--namespace", "namespace", workload.namespace),
        ("--priority", "priorityclass", workload.priority),
        ("--service-account", "serviceaccount", workload.service_account),
        *[("--mount", "persistentvolumeclaim", mount.claim) for mount in mounts(workload)],
    ]
    if "kueue.x-k8s.io" in kubectl.groups:
        wanted.append(("--queue", "localqueue.kueue.x-k8s.io", workload.queue))
    elif workload.queue:
        yield "the cluster has no Kueue: install it, or leave out --queue"
    for flag, kind, name in wanted:
        try:
            if name and kubectl.get(kind, name) is None:
                yield f"there is no {kind} {name}: create it, or change {flag}"
        except BywaysError as error:
            # A user may be allowed to use an object but not read it.
            if "Forbidden" not in str(error):
                raise


def _warnings(kubectl: Kubectl, workload: Workload) -> Iterator[str]:
    if not (workload.device_resource or workload.node_selector or workload.head_node_selector):
        return
    try:
        nodes = kubectl.find("nodes")
    except BywaysError:
        return

    def offers(selector: Mapping[str, str]) -> list[Mapping[str, str]]:
        matching = [n for n in nodes if selector.items() <= n["metadata"]["labels"].items()]
        return [node["status"].get("allocatable", {}) for node in matching]

    if not offers(workload.head_node_selector):
        yield "no node matches --head-node-selector"
    workers, count = offers(workload.worker_node_selector), workload.device_count
    if not workers:
        tpu = workload.real_tpu
        yield "no node matches --node-selector" + (f" and is part of a {tpu}" if tpu else "")
    elif resource := workload.device_resource:
        amounts = [offer.get(resource, "0") for offer in workers]
        if all(amount.isdecimal() and int(amount) < count for amount in amounts):
            yield f"no node for the workers has {count} of {resource}"
