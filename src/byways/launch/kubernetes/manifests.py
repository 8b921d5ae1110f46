"""Renders a workload as Kubernetes objects: a JobSet or plain Jobs, and what they need."""

import secrets

from byways.base.address import MANAGER_PORT, PROXY_PORT, WORKER_PORT
from byways.launch.kubernetes.objects import (
    COMPONENT_LABEL,
    HEAD,
    MANIFEST_FORMAT,
    REAPER,
    SECRET_SUFFIX,
    SUMMARY_ANNOTATION,
    WORKER,
    WORKLOAD_LABEL,
    Object,
    given,
    own_labels,
)
from byways.launch.kubernetes.pods import Pods
from byways.launch.spec.workload import Workload


class Manifests:
    """Builds the Kubernetes objects of one workload."""

    def __init__(self, workload: Workload, image: str) -> None:
        self._workload, self._name, self._cluster = workload, workload.name, workload.cluster
        self._pods = Pods(workload, image)

    def as_jobset(self) -> list[Object]:
        workload = self._workload
        replicated = [
            (HEAD, 1, self._pods.head_job(retries=0)),
            (WORKER, self._cluster.physical_slices, self._pods.worker_job(None)),
        ]
        spec: Object = {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "successPolicy": {"operator": "All", "targetReplicatedJobs": [HEAD]},
            "failurePolicy": {"maxRestarts": workload.max_restarts, "restartStrategy": "Recreate"},
            "replicatedJobs": [
                {
                    "name": name,
                    "replicas": replicas,
                    "template": {"metadata": {"labels": own_labels(self._name, name)}, "spec": job},
                }
                for name, replicas, job in replicated
            ],
        }
        spec["replicatedJobs"][1]["dependsOn"] = [{"name": HEAD, "status": "Ready"}]
        if self._pods.pool_label:
            alone = {"alpha.jobset.sigs.k8s.io/exclusive-topology": self._pods.pool_label}
            spec["replicatedJobs"][1]["template"]["metadata"]["annotations"] = alone
        jobset = self._root(self._object("jobset.x-k8s.io/v1alpha2", "JobSet", "", spec=spec))
        jobset["metadata"]["labels"] |= {
            "xpk.google.com/workload": self._name,
            "gcluster.google.com/workload": self._name,
            **given(**{"kueue.x-k8s.io/queue-name": workload.queue}),
        }
        return [*self._shared(), jobset]

    def as_jobs(self) -> list[Object]:
        """Plain Jobs with the names that a JobSet would give them, and so the same DNS names."""
        service = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {WORKLOAD_LABEL: self._name},
        }
        head = self._job(f"-{HEAD}-0", HEAD, self._pods.head_job(self._workload.max_restarts))
        workers = [
            self._job(f"-{WORKER}-{index}", WORKER, self._pods.worker_job(index))
            for index in range(self._cluster.physical_slices)
        ]
        jobs = [self._root(head), *workers]
        for job in jobs:
            job["spec"]["template"]["spec"]["subdomain"] = self._name
        reaper = self._reaper([job["metadata"]["name"] for job in jobs])
        return [*self._shared(), self._object("v1", "Service", "", spec=service), *jobs, *reaper]

    def on_host_network(self) -> list[str]:
        """Which of the head and the workers have `hostNetwork`, through the user's pod patches."""
        jobs = {HEAD: self._pods.head_job(0), WORKER: self._pods.worker_job(None)}
        return [part for part, job in jobs.items() if job["template"]["spec"].get("hostNetwork")]

    def _object(self, version: str, kind: str, suffix: str, **content: object) -> Object:
        metadata = {"name": self._name + suffix, **given(namespace=self._workload.namespace)}
        metadata["labels"] = own_labels(self._name)
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **content}

    def _job(self, suffix: str, component: str, spec: Object) -> Object:
        job = self._object("batch/v1", "Job", suffix, spec=spec)
        job["metadata"]["labels"] = own_labels(self._name, component)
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
        objects = [self._object("v1", "Secret", SECRET_SUFFIX, immutable=True, stringData=values)]
        if workload.expose:
            blocks = [{"ipBlock": {"cidr": network}} for network in workload.allow_from]
            ingress.append({"ports": [{"port": PROXY_PORT}], **given(**{"from": blocks})})
            objects.append(self._load_balancer())
        policy = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress}
        return [*objects, self._object("networking.k8s.io/v1", "NetworkPolicy", "", spec=policy)]

    def _load_balancer(self) -> Object:
        spec = {
            "type": "LoadBalancer",
            "externalTrafficPolicy": "Local",  # Keeps clients' addresses, for the NetworkPolicy.
            "selector": {WORKLOAD_LABEL: self._name, COMPONENT_LABEL: HEAD},
            "ports": [{"name": "proxy", "port": PROXY_PORT}],
            **given(loadBalancerSourceRanges=self._workload.allow_from),
        }
        service = self._object("v1", "Service", "-proxy", spec=spec)
        service["metadata"]["annotations"] = {
            "networking.gke.io/load-balancer-type": "Internal",
            "service.beta.kubernetes.io/aws-load-balancer-internal": "true",
            "service.beta.kubernetes.io/aws-load-balancer-scheme": "internal",
            "service.beta.kubernetes.io/azure-load-balancer-internal": "true",
        }
        return service

    def _reaper(self, jobs: list[str]) -> list[Object]:
        """The Job and RBAC objects of the reaper, a pod that ends the workers after the head."""
        name, rbac = f"{self._name}-{REAPER}", "rbac.authorization.k8s.io"
        rule = {"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": jobs}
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
            self._job(suffix, REAPER, self._pods.reaper_job(jobs, name)),
        ]
