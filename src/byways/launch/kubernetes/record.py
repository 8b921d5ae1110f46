"""Stores a `--resume` workload's settings in a ConfigMap, so that `job resume` can restart it.

The ConfigMap outlives the workload's other objects. It holds settings and not manifests, so that
whoever may edit it cannot have a more powerful user create just any object.
"""

import contextlib
import dataclasses
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from byways.base.errors import BywaysError
from byways.launch.engine import Report, Status
from byways.launch.kubernetes import status
from byways.launch.kubernetes.kubectl import Kubectl
from byways.launch.kubernetes.objects import WORKLOAD_LABEL, Object, own_labels
from byways.launch.spec.file import read_text
from byways.launch.spec.workload import Workload

RECORD_FORMAT = 1
_KEY = "workload.json"
_PATCHES = "pod_patch", "head_pod_patch"
_LOCK_ANNOTATION = "byways/resuming-since"
# An older lock was left by a command that was killed.
_LOCK_SECONDS = 300.0
_POLL_SECONDS = 1.0


class Record(msgspec.Struct, frozen=True):
    """All that `job resume` needs to create a workload's Kubernetes objects again."""

    format: int
    workload: Workload
    image: str
    """The command's image, which `submit` may have built."""
    jobset: bool
    patches: dict[str, str]
    """The contents of the pod patch files, keyed by `pod_patch` or `head_pod_patch`.

    The files themselves are only on the machine that submitted the workload.
    """

    @classmethod
    def of(cls, workload: Workload, image: str, jobset: bool) -> "Record":
        paths = {name: getattr(workload, name) for name in _PATCHES}
        patches = {name: read_text(Path(path)) for name, path in paths.items() if path}
        return cls(RECORD_FORMAT, workload, image, jobset, patches)

    def as_object(self) -> Object:
        workload = self.workload
        metadata = {"name": _name_of(workload.name), "labels": own_labels(workload.name)}
        metadata |= {"namespace": workload.namespace} if workload.namespace else {}
        text = json.dumps(msgspec.to_builtins(self) | {"workload": workload.given()})
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {_KEY: text}}

    @contextlib.contextmanager
    def settings(self, where: Workload) -> Iterator[Workload]:
        """Yields the stored workload, moved to the kubectl context and namespace of `where`.

        Its pod patches are in temporary files, which last until the `with` block ends.
        """
        with tempfile.TemporaryDirectory(prefix="byways-patches-") as folder:
            paths = {name: Path(folder, name) for name in _PATCHES if name in self.patches}
            for name, path in paths.items():
                path.write_text(self.patches[name], "utf-8")
            changes: Object = dict.fromkeys(_PATCHES) | {n: str(p) for n, p in paths.items()}
            changes |= {"context": where.context, "namespace": where.namespace}
            yield dataclasses.replace(self.workload, **changes)


def _name_of(workload: str) -> str:
    return f"{workload}-byways"


def _decode(found: Object) -> Record:
    name = status.label(found, WORKLOAD_LABEL)
    with contextlib.suppress(msgspec.DecodeError):
        record = msgspec.json.decode(found.get("data", {}).get(_KEY, ""), type=Record)
        if (record.format, record.workload.name) == (RECORD_FORMAT, name):
            return record
    raise BywaysError(
        f"the ConfigMap {_name_of(name)} is damaged, or from another release of Byways: delete "
        "it, and submit the workload again with the same --resume"
    )


def report_of(found: Object) -> Report:
    """The report of a cancelled workload, of which only the ConfigMap `found` is left."""
    workload, created = _decode(found).workload, found["metadata"]["creationTimestamp"]
    shape = workload.headless, workload.slices
    return Report(workload.name, Status.CANCELLED, *shape, created)


class Records:
    """Reads, changes and locks the ConfigMaps that store workloads' settings for `job resume`."""

    def __init__(self, kubectl: Kubectl) -> None:
        self._kubectl = kubectl

    def find(self, name: str | None) -> list[Object]:
        """The ConfigMaps of all workloads, or of the one called `name`.

        Returns none to a user who may not read ConfigMaps, since only `--resume` needs that right.
        """
        selector = f"{WORKLOAD_LABEL}={name}" if name else WORKLOAD_LABEL
        try:
            found = self._kubectl.find("configmaps", selector)
        except BywaysError as error:
            if "Forbidden" not in str(error):
                raise
            return []
        return [
            item
            for item in found
            if item["metadata"]["name"] == _name_of(status.label(item, WORKLOAD_LABEL))
        ]

    def read(self, name: str) -> Record | None:
        return next(map(_decode, self.find(name)), None)

    def delete(self, name: str) -> None:
        if self.find(name):
            self._kubectl.run("delete", "configmap", _name_of(name), "--ignore-not-found")

    def resize(self, name: str, slices: int) -> None:
        if record := self.read(name):
            resized = msgspec.structs.replace(record, workload=record.workload.resized(slices))
            self._kubectl.run("replace", objects=[resized.as_object()])

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Locks the workload's ConfigMap in a `with` block, so that other `job resume`s wait."""
        while not self._try_lock(name):
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            with contextlib.suppress(BywaysError):
                self._kubectl.run("annotate", "configmap", _name_of(name), f"{_LOCK_ANNOTATION}-")

    def _try_lock(self, name: str) -> bool:
        if not (found := self.find(name)):
            raise BywaysError(f"{name} has just been removed")
        metadata = found[0]["metadata"]
        since = metadata.get("annotations", {}).get(_LOCK_ANNOTATION, "")
        if since.isdecimal() and abs(time.time() - int(since)) < _LOCK_SECONDS:
            return False
        lock = f"{_LOCK_ANNOTATION}={int(time.time())}", "--overwrite"
        unchanged = f"--resource-version={metadata['resourceVersion']}"
        try:
            self._kubectl.run("annotate", "configmap", _name_of(name), *lock, unchanged)
        except BywaysError as error:
            if "Conflict" not in str(error):
                raise
            return False
        return True
