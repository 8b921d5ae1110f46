"""A workload's status, read from its JobSet or Jobs and its pods."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from byways.base.errors import BywaysError
from byways.launch import suspension
from byways.launch.engine import ENDED, Report, Status
from byways.launch.kubernetes.objects import (
    COMMAND_CONTAINER,
    COMPONENT_LABEL,
    HEAD,
    JOBSET_INDEX_LABEL,
    MANIFEST_FORMAT,
    SLICE_LABEL,
    SUMMARY_ANNOTATION,
    WORKER,
    WORKLOAD_LABEL,
    Object,
)
from byways.launch.kubernetes.reaper import REASON_ANNOTATION, condition

REMOVED_ANNOTATION = "byways/removed"
_MAX_DETAIL = 200
_OVERDUE, _OVERDUE_ON_TAINTED_NODE = timedelta(minutes=5), timedelta(seconds=20)


def label(resource: Object, name: str) -> str:
    return str(resource["metadata"].get("labels", {}).get(name, ""))


def is_root(resource: Object) -> bool:
    annotations = resource["metadata"].get("annotations", {})
    return resource["kind"] in ("JobSet", "Job") and SUMMARY_ANNOTATION in annotations


def pods_of(resources: Sequence[Object], component: str | None = None) -> list[Object]:
    """The pods among `resources`, or those of one component, oldest first."""
    pods = [r for r in resources if r["kind"] == "Pod"]
    pods = [pod for pod in pods if component in (None, label(pod, COMPONENT_LABEL))]
    return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])


def worker_jobs(resources: Sequence[Object]) -> list[Object]:
    return [r for r in resources if (r["kind"], label(r, COMPONENT_LABEL)) == ("Job", WORKER)]


def head_jobs(resources: Sequence[Object]) -> list[Object]:
    return [r for r in resources if (r["kind"], label(r, COMPONENT_LABEL)) == ("Job", HEAD)]


def slice_of_job(job: Object) -> int:
    return int(job["metadata"]["name"].rpartition("-")[2])


def is_removed(job: Object) -> bool:
    return REMOVED_ANNOTATION in job["metadata"].get("annotations", {})


def _summary(root: Object) -> dict[str, str]:
    text = root["metadata"]["annotations"][SUMMARY_ANNOTATION]
    return dict(item.partition("=")[::2] for item in text.split(","))


def resized_summary(root: Object, slices: int) -> dict[str, str]:
    summary = _summary(root)
    needed = max(int(summary["needed"]) + slices - int(summary["slices"]), 1)
    summary |= {"slices": str(slices), "needed": str(needed)}
    return {SUMMARY_ANNOTATION: ",".join(map("=".join, summary.items()))}


def _has_ended(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def is_unanswered(pod: Object) -> bool:
    """Whether the pod's node has stopped answering.

    Kubernetes then marks the pod as not ready, but leaves its containers marked as ready. A live
    kubelet would change both.
    """
    marked = not condition(pod, "Ready") and condition(pod, "ContainersReady") is not None
    return marked and not pod["spec"].get("readinessGates")


def is_stranded(pod: Object) -> bool:
    """Whether the pod is deleted, but no kubelet is there to end it."""
    if (due := pod["metadata"].get("deletionTimestamp")) is None or _has_ended(pod):
        return False
    # A pod that was not ready when its node vanished shows only that a taint has evicted it.
    tainted = (condition(pod, "DisruptionTarget") or {}).get("reason") == "DeletionByTaintManager"
    patience = _OVERDUE_ON_TAINTED_NODE if tainted else _OVERDUE
    return is_unanswered(pod) or datetime.now(UTC) - datetime.fromisoformat(due) > patience


def is_live(pod: Object) -> bool:
    return not (_has_ended(pod) or is_stranded(pod))


def head_is_stranded(resources: Sequence[Object]) -> bool:
    return any(map(is_stranded, pods_of(resources, HEAD)))


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready") is not None and "deletionTimestamp" not in pod["metadata"]


def has_command(pod: Object) -> bool:
    return any(container["name"] == COMMAND_CONTAINER for container in pod["spec"]["containers"])


def containers(pod: Object) -> list[Object]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def slice_of(pod: Object) -> str:
    return label(pod, SLICE_LABEL) or label(pod, JOBSET_INDEX_LABEL)


def pod_title(pod: Object) -> str:
    if label(pod, COMPONENT_LABEL) != WORKER:
        return "head"
    host = pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
    return f"worker-{slice_of(pod)}-{host}"


def _explain(reason: str, message: str | None) -> str:
    detail = (message or "").strip().rpartition("\n")[2][:_MAX_DETAIL]
    return f"{reason} ({detail})" if detail else reason


def _why_waiting(pod: Object) -> str:
    if is_unanswered(pod):
        return "its node does not answer"
    for found in pod["status"].get("conditions", []):
        if found["type"] == "PodScheduled" and found["status"] == "False":
            return _explain(found.get("reason", "Unschedulable"), found.get("message"))
    for container in containers(pod):
        state = container["state"].get("waiting") or container["state"].get("terminated") or {}
        if state.get("reason") not in (None, "PodInitializing", "Completed"):
            last = container.get("lastState", {}).get("terminated", {})
            return _explain(state["reason"], last.get("message") or state.get("message"))
    return "Terminating" if "deletionTimestamp" in pod["metadata"] else "starting"


def _waiting(pods: Sequence[Object]) -> str:
    groups: dict[str, list[str]] = {}
    for pod in sorted(pods, key=pod_title):
        if is_live(pod) and not is_ready(pod):
            groups.setdefault(_why_waiting(pod), []).append(pod_title(pod))
    return "; ".join(
        f"{titles[0]}{f' and {len(titles) - 1} more' * (len(titles) > 1)}: {why}"
        for why, titles in groups.items()
    )


def _exit_code(heads: Sequence[Object]) -> int | None:
    for container in containers(heads[-1]) if heads else ():
        if container["name"] == COMMAND_CONTAINER and "terminated" in container["state"]:
            return int(container["state"]["terminated"]["exitCode"])
    return None


def head_is_stopping(resources: Sequence[Object]) -> bool:
    """Whether the head's pod is shutting down.

    That includes the time after it has gone, until a new pod starts or the workload shows as ended.
    """
    if live := [pod for pod in pods_of(resources, HEAD) if is_live(pod)]:
        return "deletionTimestamp" in live[-1]["metadata"] or _exit_code(live) is not None
    counts = "active", "terminating", "failed", "succeeded"
    had_pod = any(job["status"].get(count) for job in head_jobs(resources) for count in counts)
    statuses = [report(root, resources).status for root in filter(is_root, resources)]
    settled = ENDED.issuperset(statuses)
    queued = any(root["spec"].get("suspend") for root in filter(is_root, resources))
    return had_pod and not (settled or queued or head_is_stranded(resources))


def report(root: Object, resources: Sequence[Object]) -> Report:
    name, annotations = label(root, WORKLOAD_LABEL), root["metadata"]["annotations"]
    summary = _summary(root)
    if summary.get("format") != str(MANIFEST_FORMAT):
        raise BywaysError(f"workload {name} is from another release of Byways: use that one")
    heads, workers = pods_of(resources, HEAD), pods_of(resources, WORKER)
    ready = Counter(slice_of(pod) for pod in workers if is_ready(pod))
    whole = sum(count >= int(summary["hosts"]) for count in ready.values())
    completed, code, reason = None, None, _waiting([*heads, *workers])
    if ended := condition(root, "Complete", "Completed"):
        status, completed, code, reason = Status.SUCCEEDED, ended["lastTransitionTime"], 0, ""
    elif ended := condition(root, "Failed"):
        status, completed = Status.FAILED, ended["lastTransitionTime"]
        code = _exit_code(heads) or None
        reason = annotations.get(REASON_ANNOTATION) or (
            f"its command exited with status {code}"
            if code
            else _explain(ended.get("reason", "Failed"), ended.get("message"))
        )
    elif any(job["spec"]["parallelism"] == 0 for job in head_jobs(resources)):
        status, reason = Status.CANCELLED, ""  # `cancel` stops the head before the rest.
    elif root["spec"].get("suspend"):
        queue = label(root, "kueue.x-k8s.io/queue-name")
        status, reason = Status.SUSPENDED, f"not admitted by queue {queue}" if queue else ""
    elif head_is_stranded(resources):
        status = Status.PENDING
        reason = (
            "its head's node does not answer: delete that node, or use `job resume` or `cancel`"
        )
    elif _exit_code(heads) is not None:
        status, reason = Status.RUNNING, "its command has ended"
    elif any(not (job["spec"]["parallelism"] or is_removed(job)) for job in worker_jobs(resources)):
        status, reason = Status.SUSPENDED, suspension.REASON
    elif any(map(is_ready, heads)) and whole >= int(summary["needed"]):
        status = Status.RUNNING
    else:
        status = Status.PENDING
        if not any(resource["kind"] == "Job" for resource in resources):
            reason = "the JobSet controller has created no Jobs: check that it runs"
        elif not reason:
            reason = "some pods do not exist yet: see `kubectl get events`"
    # A deleted pod is gone from `heads`, but its Job has counted it.
    failures = root.get("status", {}).get("failed", 0) - (status is Status.FAILED)
    replaced = max(len(heads) - 1, min(failures, root["spec"].get("backoffLimit", 0)), 0)
    restarts = root.get("status", {}).get("restarts", replaced)
    return Report(
        name,
        status,
        summary["headless"] == "1",
        int(summary["slices"]),
        root["metadata"]["creationTimestamp"],
        completed,
        code,
        restarts,
        reason,
    )
