"""Talks to a cluster through kubectl, which knows how to log in to every cloud."""

import functools
import json
from collections.abc import Sequence

from byways.base.errors import BywaysError
from byways.launch.engine import require, run_tool
from byways.launch.kubernetes.objects import Object
from byways.launch.spec.workload import Workload

JOBSETS = "jobsets.jobset.x-k8s.io"


class Kubectl:
    """Runs kubectl in a workload's context and namespace."""

    def __init__(self, settings: Workload) -> None:
        scope = {"context": settings.context, "namespace": settings.namespace}
        self._scope = [f"--{name}={value}" for name, value in scope.items() if value]

    def command(self, *arguments: str) -> list[str]:
        require("kubectl", "install it, and point it at the cluster")
        return ["kubectl", *self._scope, *arguments]

    def run(self, *arguments: str, objects: Sequence[Object] = ()) -> str:
        if not objects:
            return run_tool(self.command(*arguments))
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return run_tool(self.command(*arguments, "--filename=-"), listing)

    def find(self, kinds: str, selector: str = "") -> list[Object]:
        found = self.run("get", kinds, "--output=json", f"--selector={selector}")
        return list(json.loads(found)["items"])

    def get(self, kind: str, name: str) -> Object | None:
        found = self.run("get", "--ignore-not-found", "--output=json", "--", kind, name)
        return dict(json.loads(found)) if found.strip() else None

    @functools.cached_property
    def groups(self) -> set[str]:
        """The cluster's API groups. The first call also finds out whether there is a cluster."""
        command = self.command("get", "--raw=/apis", "--request-timeout=20s")
        try:
            return {group["name"] for group in json.loads(run_tool(command))["groups"]}
        except BywaysError as error:
            raise BywaysError(
                f"no Kubernetes cluster answers: check KUBECONFIG and --context. {error}"
            ) from None

    @property
    def has_jobsets(self) -> bool:
        return JOBSETS.partition(".")[2] in self.groups
