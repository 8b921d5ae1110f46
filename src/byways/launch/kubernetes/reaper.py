"""Ends a workload of plain Jobs, as a JobSet's controller would.

Run in a pod as `python -m byways.launch.kubernetes.reaper NEEDED HEAD_JOB WORKER_JOB...`. When the
head's Job ends, the reaper ends the workers' Jobs. When fewer than NEEDED slices have restarts
left, it ends the head's Job. It uses no Kubernetes library, and may touch only those Jobs.
"""

import http.client
import json
import logging
import os
import ssl
import sys
import time
from pathlib import Path
from typing import Any

from byways.base import process

logger = logging.getLogger("byways.launch.kubernetes.reaper")

REASON_ANNOTATION = "byways/reason"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_POLL_SECONDS = 2.0
# The workers' Jobs are polled less often, which also lets the command report its own error first.
_POLLS_PER_WORKER_CHECK = 10


def condition(resource: dict[str, Any], *kinds: str) -> dict[str, Any] | None:
    for found in resource.get("status", {}).get("conditions") or []:
        if found["type"] in kinds and found["status"] == "True":
            return dict(found)
    return None


class _Jobs:
    def __init__(self) -> None:
        self._context = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
        self._path = f"/apis/batch/v1/namespaces/{(_ACCOUNT / 'namespace').read_text()}/jobs/"

    def _call(self, method: str, name: str, body: object = None) -> dict[str, Any] | None:
        host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
        connection = http.client.HTTPSConnection(host, int(port), timeout=30, context=self._context)
        headers = {
            "Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}",  # The token rotates.
            "Content-Type": "application/merge-patch+json",
        }
        try:
            connection.request(
                method, self._path + name, json.dumps(body) if body else None, headers
            )
            response = connection.getresponse()
            content = response.read()
        finally:
            connection.close()
        if response.status == http.client.NOT_FOUND:
            return None
        if response.status != http.client.OK:
            raise OSError(f"{method} {name}: {response.status} {content[:300]!r}")
        return dict(json.loads(content))

    def has_ended(self, name: str) -> bool:
        job = self._call("GET", name)
        # With a pod on a dead node, a Job gets no further than FailureTarget.
        return job is None or condition(job, "Complete", "Failed", "FailureTarget") is not None

    def end(self, name: str, reason: str) -> None:
        logger.info("ending %s: %s", name, reason)
        metadata = {"annotations": {REASON_ANNOTATION: reason}}
        self._call("PATCH", name, {"metadata": metadata, "spec": {"activeDeadlineSeconds": 1}})


def _watch(jobs: _Jobs, needed: int, head: str, workers: list[str]) -> None:
    polls, was_too_few = 0, False
    while not jobs.has_ended(head):
        polls += 1
        if polls % _POLLS_PER_WORKER_CHECK == 0:
            ended = [name for name in workers if jobs.has_ended(name)]
            too_few = len(workers) - len(ended) < needed
            if too_few and was_too_few:
                jobs.end(head, f"too few slices are left: {', '.join(ended)} used up its restarts")
            was_too_few = too_few
        time.sleep(_POLL_SECONDS)
    for name in workers:
        jobs.end(name, "the head has ended")


def main(needed: str, head: str, *workers: str) -> None:
    process.configure_logging("reaper", "info")
    jobs = _Jobs()
    while True:
        try:
            return _watch(jobs, int(needed), head, list(workers))
        except (OSError, http.client.HTTPException) as error:
            logger.warning("cannot use the API server, and will try again: %s", error)
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
