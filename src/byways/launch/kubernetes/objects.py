"""The names and labels of a workload's Kubernetes objects, by which Byways finds them again."""

from typing import Any

Object = dict[str, Any]

MANIFEST_FORMAT = 1
WORKLOAD_LABEL, COMPONENT_LABEL = "byways/workload", "byways/component"
SLICE_LABEL, SUMMARY_ANNOTATION = "byways/slice", "byways/summary"
JOBSET_INDEX_LABEL = "jobset.sigs.k8s.io/job-index"
HEAD, WORKER, REAPER = "pathways-head", "worker", "reaper"
COMMAND_CONTAINER, PROXY_CONTAINER = "workload-container", "pathways-proxy"
MANAGER_CONTAINER, WORKER_CONTAINER = "pathways-rm", "pathways-worker"
SECRET_SUFFIX = "-byways"


def own_labels(name: str, component: str | None = None) -> dict[str, str]:
    labels = {"app.kubernetes.io/managed-by": "byways", WORKLOAD_LABEL: name}
    return labels | ({COMPONENT_LABEL: component} if component else {})


def given(**fields: object) -> Object:
    """Returns `fields` without the empty or false ones, to keep those out of a manifest."""
    return {name: value for name, value in fields.items() if value}
