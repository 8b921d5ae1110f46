"""Submits, lists and cancels workloads on Kubernetes."""

import contextlib
import json
import time
from collections.abc import Callable

import yaml

from byways.base.errors import BywaysError
from byways.base.logs import tell
from byways.launch import resuming, suspension
from byways.launch.engine import Engine, Logs, Report, Status, Tunnel, happens_within, stop_seconds
from byways.launch.kubernetes import status
from byways.launch.kubernetes.checks import check_cluster, check_location, check_network
from byways.launch.kubernetes.image import check_image, prepare_image
from byways.launch.kubernetes.kubectl import JOBSETS, Kubectl
from byways.launch.kubernetes.manifests import Manifests
from byways.launch.kubernetes.objects import HEAD, WORKER, WORKLOAD_LABEL, Object
from byways.launch.kubernetes.pod_logs import PodLogs
from byways.launch.kubernetes.record import Record, Records, report_of
from byways.launch.kubernetes.tunnel import ExecTunnel
from byways.launch.resizing import resize_proxy
from byways.launch.spec.workload import Workload

_SUPPORT_KINDS = "secrets,services,networkpolicies"
_REAPER_KINDS = "serviceaccounts,roles,rolebindings"
_POLL_SECONDS = 0.5
_REMOVAL_SECONDS = 120.0


class _Dumper(yaml.SafeDumper):
    """Writes YAML with quotes around strings that Kubernetes might read as numbers or booleans."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = len(data) > 1 and data.isascii() and data.isprintable()
        plain = plain and (data[0].isalpha() or data.startswith(("--", "/")))
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


class KubernetesEngine(Engine):
    """Runs each workload on Kubernetes, as a JobSet or as plain Jobs, through kubectl."""

    def __init__(self, settings: Workload) -> None:
        super().__init__(settings)
        self._kubectl = Kubectl(settings)
        self._records = Records(self._kubectl)

    def _uses_jobset(self) -> bool:
        render, queue = self.settings.render, self.settings.queue
        if queue and render == "jobs":
            raise BywaysError("Kueue would admit plain Jobs one by one: --queue needs a JobSet")
        return render == "jobset" or bool(queue) or (render == "auto" and self._kubectl.has_jobsets)

    def _objects(self, jobset: bool, image: str) -> list[Object]:
        manifests = Manifests(self.settings, image)
        return manifests.as_jobset() if jobset else manifests.as_jobs()

    def _record_objects(self, jobset: bool, image: str) -> list[Object]:
        if self.settings.resume is None:
            return []
        return [Record.of(self.settings, image, jobset).as_object()]

    def render(self) -> str:
        check_image(self.settings)
        check_location(self.settings)
        check_network(self.settings)
        try:
            jobset = self._uses_jobset()
        except BywaysError:
            if self.settings.render != "auto":
                raise
            tell("no cluster answers, so this is a JobSet; --render jobs gives plain Jobs")
            jobset = True
        image = prepare_image(self.settings, push=False)
        objects = self._objects(jobset, image) + self._record_objects(jobset, image)
        return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=1 << 20)

    def submit(self) -> str:
        workload, kubectl, name = self.settings, self._kubectl, self.settings.name
        check_image(workload)
        check_location(workload)
        check_network(workload)
        jobset = self._uses_jobset()
        check_cluster(kubectl, workload, jobset)
        if self._resources(name) or kubectl.get("secret", f"{name}-byways"):
            raise BywaysError(
                f"workload {name} exists: remove it with `byways job cancel {name}`, or choose "
                "another --name"
            )
        image = prepare_image(workload, push=True)
        objects, records = self._objects(jobset, image), self._record_objects(jobset, image)

        def replace_record() -> None:
            self._records.delete(name)
            if records:
                kubectl.run("create", objects=records)

        return self._create(objects, jobset, replace_record)

    def _create(self, objects: list[Object], jobset: bool, then: Callable[[], None]) -> str:
        """Creates the objects and calls `then`. If either fails, it removes the objects again."""
        kubectl, name, (secret, *rest) = self._kubectl, self.settings.name, objects
        try:
            # A dry run of a RoleBinding fails while its Role does not exist.
            trial = [item for item in objects if item["kind"] != "RoleBinding"]
            kubectl.run("create", "--dry-run=server", objects=trial)
        except BywaysError as error:
            hint = ""
            if 'cannot create resource "roles"' in str(error):
                hint = " Plain Jobs need the namespace's admin role: ask for it, or for JobSet."
            raise BywaysError(f"the cluster would refuse this workload.{hint} {error}") from None
        # If two submissions race for a name, one fails here.
        kubectl.run("create", objects=[secret])
        try:
            kubectl.run("create", objects=rest)
            self._adopt(objects)
            then()
        except BaseException:
            with contextlib.suppress(BywaysError):
                self._delete(name, plain=not jobset)
            raise
        return f"{'a JobSet' if jobset else 'plain Jobs'}, labelled {WORKLOAD_LABEL}={name}"

    def _adopt(self, objects: list[Object]) -> None:
        """Makes the JobSet, or the head's Job, own the other objects, so that they go with it."""
        root = next(filter(status.is_root, objects))
        found = json.loads(self._kubectl.run("get", "--output=json", objects=[root]))
        metadata = found.get("items", [found])[0]["metadata"]
        owner = {key: root[key] for key in ("apiVersion", "kind")}
        owner |= {key: metadata[key] for key in ("name", "uid")}
        patch = json.dumps({"metadata": {"ownerReferences": [owner]}})
        rest = [item for item in objects if item is not root]
        self._kubectl.run("patch", "--type=merge", f"--patch={patch}", objects=rest)

    @property
    def _job_kinds(self) -> str:
        return f"{JOBSETS},jobs" if self._kubectl.has_jobsets else "jobs"

    def _resources(self, name: str | None) -> list[Object]:
        selector = f"{WORKLOAD_LABEL}={name}" if name else WORKLOAD_LABEL
        return self._kubectl.find(f"{self._job_kinds},pods", selector)

    def reports(self, name: str | None = None) -> list[Report]:
        workloads: dict[str, list[Object]] = {}
        for resource in self._resources(name):
            workloads.setdefault(status.label(resource, WORKLOAD_LABEL), []).append(resource)
        reports = []
        for resources in workloads.values():
            try:
                reports += [status.report(r, resources) for r in resources if status.is_root(r)]
            except BywaysError as error:
                if name:
                    raise
                tell(f"warning: {error}")
        if not (name and reports):
            reports += self._cancelled(name, {report.name for report in reports})
        return reports

    def _cancelled(self, name: str | None, known: set[str]) -> list[Report]:
        """Reports on cancelled workloads of which only the ConfigMap for `job resume` is left.

        Workloads whose names are in `known` are skipped.
        """
        reports = []
        for found in self._records.find(name):
            try:
                if status.label(found, WORKLOAD_LABEL) not in known:
                    reports.append(report_of(found))
            except BywaysError as error:
                if name:
                    raise
                tell(f"warning: {error}")
        return reports

    def logs(self, name: str, wanted: Callable[[str], bool], follow: bool) -> Logs:
        return PodLogs(self._kubectl, name, wanted, follow)

    def _kinds(self, plain: bool) -> str:
        return ",".join([self._job_kinds, _SUPPORT_KINDS, *[_REAPER_KINDS] * plain])

    def _delete(self, name: str, plain: bool) -> str:
        selector = f"--selector={WORKLOAD_LABEL}={name}"
        flags = ["--ignore-not-found", "--wait=false", "--output=name"]
        deleted = self._kubectl.run("delete", self._kinds(plain), selector, *flags)
        # Force the deletion of pods on unresponsive nodes, which would otherwise stay listed. If
        # such a node returns, its kubelet ends the pod.
        pods = status.pods_of(self._resources(name))
        if pods := [pod for pod in pods if status.is_unanswered(pod) or status.is_stranded(pod)]:
            self._kubectl.run("delete", "--force", *flags, objects=pods)
        return deleted

    def cancel(self, name: str) -> None:
        resources = self._resources(name)
        plain = any(r["kind"] == "Job" and status.is_root(r) for r in resources)
        recorded = bool(self._records.find(name))
        roots = filter(status.is_root, resources if recorded else [])
        resumable = any(status.report(r, resources).status is not Status.SUCCEEDED for r in roots)
        if resumable or any(map(status.has_command, status.pods_of(resources, HEAD))):
            self._stop_head(name, resources)
        if not (self._delete(name, plain).strip() or resources or recorded):
            raise self.unknown(name)
        if resumable:
            tell(f"{name} stays listed for `byways job resume`, until it is cancelled once more")
        elif recorded:
            self._records.delete(name)

    def _stop_head(self, name: str, resources: list[Object]) -> None:
        """Ends the head's pod while the workers still run, so its command and proxy can save."""

        def stopped() -> bool:
            return not any(map(status.is_live, status.pods_of(self._resources(name), HEAD)))

        if live := list(filter(status.is_live, status.pods_of(resources, HEAD))):
            for job in status.head_jobs(resources):
                self._patch(job, {"spec": {"parallelism": 0}})
            happens_within(
                stopped, live[-1]["spec"]["terminationGracePeriodSeconds"] + _REMOVAL_SECONDS
            )

    def suspend(self, name: str) -> None:
        self.report(name)
        with contextlib.closing(ExecTunnel(self._kubectl, name)) as tunnel:
            try:
                suspension.save(tunnel.ask)
            except BywaysError as error:
                raise suspension.not_suspended(name, error) from None
        self._scale_workers(name, wanted=False)
        while any(map(status.is_live, status.pods_of(self._resources(name), WORKER))):
            time.sleep(_POLL_SECONDS)

    def resume(self, name: str) -> str:
        record = self._records.read(name)
        if record is None:
            if (report := self.report(name)).ended:
                raise resuming.nothing_kept(report)
        elif outcome := self._start_if_ended(name, record):
            return outcome
        self._scale_workers(name, wanted=True)
        # With `--resume`, a head that is not ready yet is a new one, which is not suspended.
        if record is None or any(map(status.is_ready, status.pods_of(self._resources(name), HEAD))):
            with contextlib.closing(ExecTunnel(self._kubectl, name)) as tunnel:
                suspension.resume_proxy(tunnel.ask)
        return resuming.carries_on(name)

    def _start_if_ended(self, name: str, record: Record) -> str | None:
        """Starts the workload again from its stored settings, if it has failed or was cancelled.

        Returns a message for the user, or None if the workload has not ended.
        """

        def settled() -> bool:
            return not status.head_is_stopping(self._resources(name))

        def removed() -> bool:
            kinds = f"{self._kinds(plain=not record.jobset)},pods"
            return not self._kubectl.find(kinds, f"{WORKLOAD_LABEL}={name}")

        if not happens_within(settled, stop_seconds(record.workload)):
            raise resuming.still_ending(name)
        with self._records.locked(name), record.settings(self.settings) as workload:
            report = self.report(name)
            if not (report.ended or status.head_is_stranded(self._resources(name))):
                return None
            if report.status is Status.SUCCEEDED:
                return resuming.succeeded(name)
            workload.check()
            check_cluster(self._kubectl, workload, record.jobset)
            self._delete(name, plain=not record.jobset)
            if not happens_within(removed, _REMOVAL_SECONDS):
                raise resuming.still_ending(name)
            engine = KubernetesEngine(workload)
            objects = engine._objects(record.jobset, record.image)
            where = engine._create(objects, record.jobset, then=lambda: None)
        return resuming.started_again(name, where)

    def resize(self, name: str, slices: int | None, hostfile: str | None = None) -> int:
        """Changes the workload to `slices` slices, at most as many as it was submitted with.

        A removed slice's Job is scaled to no pods, since a JobSet would recreate a deleted Job.
        """
        assert slices is not None
        before, resources = self.report(name).slices, self._resources(name)
        jobs = {status.slice_of_job(job): job for job in status.worker_jobs(resources)}
        removed = sorted(index for index, job in jobs.items() if status.is_removed(job))
        if slices > before + len(removed):
            raise BywaysError(
                f"on Kubernetes, {name} cannot grow past the {before + len(removed)} slices that "
                "it was submitted with. Submit the most that you will need, and resize it down"
            )
        with contextlib.closing(ExecTunnel(self._kubectl, name)) as tunnel:
            gone = resize_proxy(tunnel.ask, slices, jobs.keys() - set(removed))
        for index in [*gone, *removed[: max(slices - before, 0)]]:
            job, stays = jobs[index], index not in gone
            note = {"annotations": {status.REMOVED_ANNOTATION: None if stays else "true"}}
            patch = {"metadata": note, "spec": {"parallelism": job["spec"]["completions"] * stays}}
            self._patch(job, patch)
        root = next(filter(status.is_root, resources))
        self._patch(root, {"metadata": {"annotations": status.resized_summary(root, slices)}})
        self._records.resize(name, slices)
        return slices

    def _patch(self, resource: Object, patch: Object) -> None:
        kind = JOBSETS if resource["kind"] == "JobSet" else "job"
        name = resource["metadata"]["name"]
        self._kubectl.run("patch", kind, name, "--type=merge", "-p", json.dumps(patch))

    def _scale_workers(self, name: str, wanted: bool) -> None:
        """Scales the workers' Jobs up to all their pods if `wanted`, or else down to none.

        Setting the Jobs' `suspend` field would not work, since a JobSet resets it.
        """
        for job in status.worker_jobs(self._resources(name)):
            if not status.is_removed(job):
                self._patch(job, {"spec": {"parallelism": job["spec"]["completions"] * wanted}})

    def released(self, name: str) -> bool:
        resources = self._resources(name)
        if not any(map(status.is_root, resources)):
            return all(r["kind"] == "Pod" and status.is_stranded(r) for r in resources)
        return not any(map(status.is_live, status.pods_of(resources)))

    def tunnel(self, name: str) -> Tunnel:
        return ExecTunnel(self._kubectl, name)
