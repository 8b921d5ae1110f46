"""A client of Google Cloud's Cluster Director API."""

import itertools
import os
import time
import uuid
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

from byways.base.errors import BywaysError

ENDPOINT_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_HYPERCOMPUTECLUSTER"
_ENDPOINT = "https://hypercomputecluster.googleapis.com/"
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_SECONDS, _TRIES = 60.0, 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 15.0
_LOG_IN = "run `gcloud auth application-default login`"
_REMEDIES = {
    "UNAUTHENTICATED": _LOG_IN,
    "PERMISSION_DENIED": "enable hypercomputecluster.googleapis.com in the project, and ask for "
    "the role roles/hypercomputecluster.editor",
    "RESOURCE_EXHAUSTED": "ask for more quota, or for fewer slices",
    "ALREADY_EXISTS": "choose another name, or delete what has it",
}
_STATUSES = {6: "ALREADY_EXISTS", 7: "PERMISSION_DENIED", 8: "RESOURCE_EXHAUSTED"}

Resource = dict[str, Any]


def collection(project: str, zone: str) -> str:
    return f"projects/{project}/locations/{zone.rpartition('-')[0]}/clusters"


def url_of(path: str) -> str:
    return f"{(os.environ.get(ENDPOINT_VARIABLE) or _ENDPOINT).rstrip('/')}/v1alpha/{path}"


def _refusal(error: Resource) -> BywaysError:
    status = error.get("status") or _STATUSES.get(error.get("code", 0), "an error")
    remedy = f" To mend that, {_REMEDIES[status]}" if status in _REMEDIES else ""
    return BywaysError(f"Google Cloud answered {status}: {error.get('message', '')}{remedy}")


def _pauses() -> Iterator[float]:
    return (
        min(_FIRST_PAUSE * 1.5**n, _LONGEST_PAUSE)
        for n in itertools.chain(range(20), itertools.repeat(20))
    )


class Director:
    """Creates, finds and deletes the Cluster Director clusters of one project and region."""

    def __init__(self, project: str, zone: str) -> None:
        try:
            import google.auth
            from google.auth.transport.requests import AuthorizedSession
        except ImportError:
            raise BywaysError("this needs Google's library: pip install 'byways[google]'") from None
        self._auth_error = google.auth.exceptions.GoogleAuthError
        try:
            self._session = AuthorizedSession(google.auth.default([_SCOPE])[0])  # type: ignore[no-untyped-call]
        except self._auth_error as error:
            raise BywaysError(f"{error} To mend that, {_LOG_IN}") from None
        self._clusters = collection(project, zone)

    def find(self, name: str) -> Resource | None:
        return self._call("GET", f"{self._clusters}/{name}", may_lack=True) or None

    def clusters(self) -> Iterator[Resource]:
        token = None
        while True:
            page = self._call("GET", self._clusters, pageToken=token)
            yield from page.get("clusters", ())
            if not (token := page.get("nextPageToken")):
                return

    def create(self, name: str, cluster: Resource) -> Resource:
        """Asks Google to create `cluster`, and returns the API's long-running operation."""
        return self._call("POST", self._clusters, cluster, clusterId=name, requestId=uuid.uuid4())

    def delete(self, name: str) -> Resource:
        return self._call("DELETE", f"{self._clusters}/{name}", requestId=uuid.uuid4())

    def under_way(self, name: str) -> Resource | None:
        """The unfinished operation on this cluster, which an earlier command may have begun."""
        token, operations = None, self._clusters.removesuffix("clusters") + "operations"
        while True:
            page = self._call("GET", operations, pageToken=token)
            for each in page.get("operations", ()):
                target = each.get("metadata", {}).get("target", "")
                if not each.get("done") and target.endswith(f"/clusters/{name}"):
                    return dict(each)
            if not (token := page.get("nextPageToken")):
                return None

    def follow(self, operation: Resource, tell: Callable[[str], None]) -> None:
        told = set()
        for pause in _pauses():
            for step in operation.get("metadata", {}).get("progress", {}).get("steps", ()):
                what = ", ".join(key for key in step if key != "state")
                if (line := f"{what}: {step.get('state', 'waiting').lower()}") not in told:
                    told.add(line)
                    tell(line)
            if "error" in operation:
                raise _refusal(operation["error"])
            if operation.get("done"):
                return
            time.sleep(pause)
            operation = self._call("GET", operation["name"])

    def await_ready(self, name: str) -> None:
        for pause in _pauses():
            if (cluster := self.find(name)) is None:
                raise BywaysError(f"the cluster {name} has disappeared while it was being made")
            if not cluster.get("reconciling"):
                return
            time.sleep(pause)

    def _call(
        self, method: str, path: str, body: Any = None, may_lack: bool = False, **query: object
    ) -> Resource:
        for pause in itertools.islice(_pauses(), _TRIES):
            try:
                response = self._session.request(  # type: ignore[no-untyped-call]
                    method, url_of(path), params=query, json=body, timeout=_SECONDS
                )
                if response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR:
                    content = dict(response.json())
                    break
                trouble = f"status {response.status_code}"
            except self._auth_error as error:
                raise BywaysError(f"cannot sign in ({error}): {_LOG_IN}") from None
            except OSError as error:  # The errors of `requests` are OSErrors too.
                trouble = str(error)
            time.sleep(pause)
        else:
            raise BywaysError(f"Cluster Director does not answer ({trouble}): run this again")
        if may_lack and response.status_code == HTTPStatus.NOT_FOUND:
            return {}
        if not response.ok:
            raise _refusal(content.get("error", {}))
        return content
