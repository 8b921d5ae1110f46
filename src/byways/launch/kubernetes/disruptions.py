"""Settings that let a workload's Jobs and pods survive evictions, preemptions and lost nodes."""

from typing import Any

_UNANSWERED_SECONDS = 30

NO_SCALE_DOWN = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
"""Annotations that keep an autoscaler from taking a node that only looks idle."""

LEAVE_DEAD_NODES = [
    {
        "key": f"node.kubernetes.io/{taint}",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": _UNANSWERED_SECONDS,
    }
    for taint in ("not-ready", "unreachable")
]
"""Tolerations that evict a pod from an unresponsive node sooner than the default 5 minutes."""


def head_policy(resumes: bool) -> dict[str, Any]:
    # Two heads must never share a DNS name, and an old one may still be saving.
    policy: dict[str, Any] = {"podReplacementPolicy": "Failed"}
    if resumes:  # An eviction, a preemption or a lost node is not the workload's failure.
        disrupted = {"type": "DisruptionTarget", "status": "True"}
        rule = {"action": "Ignore", "onPodConditions": [disrupted]}
        policy["podFailurePolicy"] = {"rules": [rule]}
    return policy


def worker_policy(retries: int) -> dict[str, Any]:
    return {
        # A pod on a dead node never ends. The manager admits only one worker for each host.
        "podReplacementPolicy": "TerminatingOrFailed",
        # Each lost pod doubles the wait for a new one, even under an `Ignore` rule. Counted for
        # the whole Job, one preemption of 7 hosts would reach the longest wait, of 10 minutes.
        "backoffLimitPerIndex": retries,
    }
