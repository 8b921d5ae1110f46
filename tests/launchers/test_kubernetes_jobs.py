"""Against a real Kubernetes, which has no JobSet or Kueue controller."""

import contextlib
import json
import os
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import users
from byways.launch.kubernetes import disruptions
from byways.launch.kubernetes.objects import COMMAND_CONTAINER, PROXY_CONTAINER
from byways.launch.kubernetes.reaper import condition
from byways.launch.kubernetes.status import is_ready
from launchers import resuming, scenarios
from launchers.sites import TOOLS, Bed, eventually, need, python_folders, short_folder
from support import BYWAYS, ROOT, client_command, running, wait_until

pytestmark = [pytest.mark.engines, pytest.mark.slow]

KINDS = "jobs,pods,secrets,services,networkpolicies,serviceaccounts,roles,rolebindings"


class Kubernetes(Bed):
    def kubectl(self, *arguments, stdin=None):
        return self.run("kubectl", *arguments, stdin=stdin).stdout

    def find(self, kinds, name, *selectors):
        selector = ",".join([f"byways/workload={name}", *selectors])
        return json.loads(self.kubectl("get", kinds, "-l", selector, "-ojson"))["items"]

    def serves(self, kind, group):
        """Each listing learns of a CRD by itself. `kubectl wait` fails while it has no status."""
        groups = self.kubectl("get", "--raw=/apis")
        return group in groups and f"{kind}.{group}" in self.kubectl("api-resources", "-oname")

    def claim(self, name):
        """Makes a PersistentVolumeClaim, and returns the folder of this machine behind it."""
        (folder := self.folder / name).mkdir()
        volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
        claim = {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
        for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
            spec |= {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
            item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            self.kubectl("create", "-f-", stdin=json.dumps(item))
        return folder

    @contextlib.contextmanager
    def second_node(self, name, component):
        """A node for one component's first pod. Yields a function that cuts the node's power."""
        with short_folder() as folder:
            node = Bed("kube-testbed.sh", folder)
            node.env = self.env | {"KUBE_TESTBED_JOIN": str(self.bed)}

            def cut_power():
                eventually(lambda: is_ready(self.find("pods", name, component)[0]), "its probe")
                assert self.find("pods", name, component)[0]["spec"]["nodeName"] == "node1"
                node.control("down")
                self.kubectl("label", "node", "node0", "place=here")

            try:
                with node.running():
                    self.kubectl("label", "node", "node1", "place=here")
                    yield cut_power
            finally:
                self.kubectl("delete", "node", "node1", "--ignore-not-found")
                self.kubectl("label", "node", "node0", "place-")

    def delete_head(self, name, kind="pods"):
        selector = f"byways/workload={name},byways/component=pathways-head"
        assert "deleted" in self.kubectl("delete", kind, "-l", selector, "--wait=false")

    def leftovers(self, name):
        """An ended workload keeps its records, but no pod runs. A cancelled one keeps nothing."""
        found = self.find(KINDS, name)
        if not any(item["kind"] == "Job" for item in found):
            return found
        pods = [item for item in found if item["kind"] == "Pod"]
        return [pod for pod in pods if pod["status"]["phase"] not in ("Succeeded", "Failed")]


@pytest.fixture(scope="module")
def kubernetes(no_process_is_left_behind):
    need("containerd", "runc", "busybox", "jq", "ip", "openssl", str(TOOLS / "bin/kubelet"))
    if not Path("/sys/fs/cgroup/memory").is_dir():
        pytest.skip("the Kubernetes test bed's node needs cgroup v1")
    with short_folder() as folder:
        defaults = {"on": "kubernetes", "image": "localhost/host:testbed", "python": sys.executable}
        defaults |= {"env": {"PYTHONPATH": str(ROOT / "src")}, "termination_grace": 5}
        bed = Kubernetes("kube-testbed.sh", folder, **defaults)
        bed.env |= {
            "KUBE_TESTBED_TOOLS": str(TOOLS),
            "KUBE_TESTBED_MOUNTS": ":".join(python_folders()),
            "PATH": f"{os.environ['PATH']}:{TOOLS / 'bin'}",
        }
        with bed.running():
            yield bed


@pytest.fixture
def site(kubernetes):
    yield kubernetes
    kubernetes.cancel_all()


def test_the_demo_runs_as_a_batch_workload(site):
    scenarios.run_the_demo(site)
    site.kubectl("delete", "job", "demo-pathways-head-0")
    eventually(lambda: not site.find(KINDS, "demo"), "the rest to go with the head's Job")


def test_text_exit_code_and_restarts(site):
    scenarios.fail_with_awkward_text(site, restarts=1)


def test_clients_reach_a_headless_workload_though_the_tunnel_drops(site, processes):
    connects = []

    def has_far_end():
        (head,) = site.find("pods", "served", "byways/component=pathways-head")
        inside = "exec", head["metadata"]["name"], f"--container={PROXY_CONTAINER}", "--"
        return "-ISc" in site.kubectl(*inside, "sh", "-c", "cat /proc/[0-9]*/cmdline; true")

    def drop(connect):
        assert has_far_end()
        (kubectl,) = running(psutil.Process(connect.pid).children())
        assert "exec" in kubectl.cmdline()
        kubectl.kill()
        connect.wait_for("has dropped")
        connects.append(connect)

    scenarios.serve_clients(site, processes, drop=drop)
    assert "is back" in connects[0].output
    eventually(lambda: not has_far_end(), "the tunnels' far ends to exit", 30)
    scenarios.cancel(site, "served")
    assert not site.find(KINDS, "served")


def test_brief_tunnels_open_no_port_and_need_only_the_edit_role(site, processes, tmp_path):
    def as_user(name, *arguments):
        """Returns the command once it has ended, and the ports on which it ever listened."""
        config = json.loads(site.kubectl("config", "view", "--raw", "-ojson"))
        config["users"][0]["user"]["as"] = name
        (path := tmp_path / name).write_text(json.dumps(config))
        # The test bed's own kubectl would put its administrator back.
        variables = f"KUBECONFIG={path}", f"PATH={TOOLS / 'bin'}:{os.environ['PATH']}"
        command = processes.start(
            *site.prefix, "env", *variables, *BYWAYS, *arguments, env=site.env
        )
        ports = set()

        def ended():
            ports.update(users.listening_ports(command.pid))
            return command.poll() is not None

        wait_until(ended, "the command to end")
        return command, ports

    site.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
    reading = "--verb=get,list", "--resource=jobs,pods,secrets"
    site.kubectl("create", "role", "reader", *reading)
    site.kubectl("create", "rolebinding", "reader", "--role=reader", "--user=reader")
    flags = ["--headless", "--slices=2", "--repair", "--scratch=/tmp/scratch", "--expose", "--wait"]
    site.job("submit", "--name=brief", *flags)
    for action, status in (
        (["resize", "brief", "--slices=1"], "Running"),
        (["suspend", "brief"], "Suspended"),
        (["resume", "brief"], "Running"),
    ):
        command, ports = as_user("editor", "job", *action)
        command.finish()
        assert not ports
        eventually(lambda status=status: site.report("brief")["status"] == status, status)
    assert site.report("brief")["slices"] == 1
    command, ports = as_user("editor", "connect", "brief", "--", *BYWAYS, "status")
    assert "proxy on brief-" in command.finish() and len(ports) == 1
    command, _ = as_user("reader", "connect", "brief", "--", "true")
    assert "Ask for the namespace's edit role" in command.finish(status=1)


def test_followed_output_is_whole_though_kubectl_is_cut_off(site, processes):
    script = """
        import itertools, os, time
        for number in itertools.takewhile(lambda _: not os.path.exists("/tmp/end"), range(10**6)):
            print("line", number, flush=True)
            time.sleep(0.02)
        print("wide" * 10_000, number, end="")
    """
    command = sys.executable, "-c", textwrap.dedent(script)
    site.job("submit", "--name=cut", "--", *command)
    follower = site.start(processes, "job", "logs", "cut", "--main-only", "--follow")

    def cut():
        children = psutil.Process(follower.pid).children()
        (reader,) = [child for child in running(children) if reads_logs(child)]
        reader.kill()

    def reads_logs(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return "--follow" in child.cmdline() and "--timestamps" in child.cmdline()

    follower.wait_for("line 10\n", 150)
    cut()
    follower.wait_for(f"line {follower.output.count('line') + 100}\n")
    cut()
    (head,) = site.find("pods", "cut", "byways/component=pathways-head")
    inside = "exec", head["metadata"]["name"], f"--container={COMMAND_CONTAINER}", "--"
    site.kubectl(*inside, "touch", "/tmp/end")
    *lines, last = follower.finish().split("\n")
    assert lines == [f"line {number}" for number in range(len(lines))]
    assert last == f"{'wide' * 10_000} {len(lines) - 1}"


def test_a_slice_returns_after_its_pod_was_deleted(site, processes):
    def fault():
        assert "deleted" in site.kubectl("delete", "pods", "-l", "job-name=elastic-worker-1")

    scenarios.lose_a_slice_while_training(site, processes, 1, fault)


@pytest.mark.heavy
def test_a_plain_loop_outlives_a_preemption_and_a_suspension(site, processes):
    site.claim("scratch")

    def preempt():
        assert "deleted" in site.kubectl("delete", "pods", "-l", "job-name=kept-worker-1")

    def holds_slices():
        return site.find("pods", "kept", "byways/component=worker")

    mount = "--mount=scratch:/scratch"
    scenarios.preempt_and_suspend(site, processes, "/scratch", preempt, holds_slices, mount)


@pytest.mark.heavy
def test_a_plain_loop_outlives_a_node_that_vanishes(site, processes):
    site.claim("vanish")
    workers = "byways/component=worker"
    with site.second_node("lost", workers) as cut_power:
        flags = "--scratch=/s", "--mount=vanish:/s", "--node-selector=place=here", "--max-replay=5"
        flags += ("--head-node-selector=kubernetes.io/hostname=node0",)
        site.job("submit", "--name=lost", *flags, "--", *scenarios.COUNTING)
        follower = site.start(processes, "job", "logs", "lost", "--main-only", "--follow")
        follower.wait_for("right at step 20\n", 240)
        cut_power()
        eventually(lambda: "node does not answer" in site.report("lost")["reason"], "why", 180)
        follower.wait_for(f"right at step {follower.output.count('right') + 20}\n", 240)
        assert "repaired slice 0" in site.job("logs", "lost").stdout
        pods = {pod["spec"]["nodeName"]: pod for pod in site.find("pods", "lost", workers)}
        assert (
            pods.keys() == {"node0", "node1"} and "deletionTimestamp" in pods["node1"]["metadata"]
        )
        assert condition(pods["node1"], "DisruptionTarget")["reason"] == "DeletionByTaintManager"
        report = site.report("lost")
        assert (report["status"], report["reason"], report["restarts"]) == ("Running", "", 0)
        scenarios.cancel(site, "lost")
        follower.wait(60)


@pytest.mark.heavy
def test_a_run_is_resumed_after_its_heads_node_has_vanished(site, tmp_path):
    training = resuming.Training(site, "stray", site.claim("stray"))
    sooner = disruptions.LEAVE_DEAD_NODES  # By default the head waits 5 minutes for its node.
    (patch := tmp_path / "patch.yaml").write_text(json.dumps({"spec": {"tolerations": sooner}}))
    with site.second_node("stray", "byways/component=pathways-head") as cut_power:
        flags = "--head-node-selector=place=here", "--node-selector=kubernetes.io/hostname=node0"
        training.submit(f"--mount=stray:{training.folder}", f"--head-pod-patch={patch}", *flags)
        training.is_saved()
        with training.resumes(in_order=False):
            cut_power()
            eventually(lambda: "head's node" in site.report("stray")["reason"], "why", 240)
            assert "starts again" in site.job("resume", "stray").stderr
        assert training.finish()["status"] == "Succeeded"


@pytest.mark.heavy
def test_a_preempted_slice_of_many_hosts_returns_without_a_long_wait(site):
    def pods():
        found = site.find("pods", "wide", "byways/component=worker")
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    # These pods find no node. Counted together, 8 losses would cost a wait of 10 minutes.
    site.job("submit", "--name=wide", "--headless", "--hosts=8", "--node-selector=no=where")
    eventually(lambda: len(pods()) == 8, "the first pods")
    assert site.kubectl("delete", "pods", "-l", "job-name=wide-worker-0", "--wait=false")
    eventually(lambda: len(pods()) == 8, "their replacements")


@pytest.mark.heavy
def test_a_worker_on_its_nodes_network_serves_after_a_warning(site, tmp_path):
    (patch := tmp_path / "patch.yaml").write_text("spec: {hostNetwork: true}")
    command = client_command('print("the sum is", jax.numpy.arange(8).sum())')
    done = site.job("submit", "--name=bare", "--wait", f"--pod-patch={patch}", "--", *command)
    assert "no NetworkPolicy protects them" in done.stderr and "the sum is 28" in done.stdout


@pytest.mark.heavy
def test_a_cancelled_trainer_writes_its_last_checkpoint(site):
    folder = site.claim("saver")
    scenarios.save_when_cancelled(site, folder, "--hosts=2", f"--mount=saver:{folder}")


@pytest.mark.heavy
@pytest.mark.parametrize("flags", [[], ["--server-image=localhost/host:testbed"]])
def test_a_command_that_ignores_sigterm_leaves_time_for_the_last_snapshot(site, flags):
    name = f"deaf{len(flags)}"
    training = resuming.Training(site, name, site.claim(name))
    deaf = "env", "--ignore-signal=TERM"
    training.submit(f"--mount={name}:{training.folder}", "--max-replay=3600", *flags, under=deaf)
    with training.resumes():
        scenarios.cancel(site, name)
        site.job("resume", name)


def test_a_run_outlives_its_heads_pod(site):
    training = resuming.Training(site, "moved", site.claim("moved"))
    training.submit("--hosts=2", "--max-restarts=1", f"--mount=moved:{training.folder}")
    with training.resumes():
        site.delete_head("moved")
    report = training.finish("--hosts=2")
    assert (report["status"], report["restarts"]) == ("Succeeded", 1)
    site.job("cancel", "moved")
    assert not site.find(f"{KINDS},configmaps", "moved")


@pytest.mark.heavy
def test_a_run_goes_on_however_its_head_ends(site, processes):
    training = resuming.Training(site, "long", site.claim("long"))
    flags = "--hosts=2", f"--mount=long:{training.folder}"
    resuming.end_in_every_way(training, processes, lambda: site.delete_head("long", "jobs"), *flags)


@pytest.mark.heavy
def test_a_stopping_head_is_started_again_with_its_size_and_its_patch(site, tmp_path):
    training = resuming.Training(site, "again", site.claim("again"))
    (patch := tmp_path / "patch.yaml").write_text("metadata: {labels: {patched: here}}")
    training.submit("--slices=2", f"--mount=again:{training.folder}", f"--pod-patch={patch}")
    patch.unlink()
    (head,) = site.find("pods", "again", "byways/component=pathways-head")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": head["metadata"]}
    with training.resumes():  # An eviction uses no restart, and this workload has none.
        path = f"/api/v1/namespaces/default/pods/{head['metadata']['name']}/eviction"
        site.kubectl("create", f"--raw={path}", "-f-", stdin=json.dumps(eviction))
    with training.resumes():
        site.delete_head("again")
        assert "starts again" in site.job("resume", "again").stderr
    site.job("resize", "again", "--slices=1")
    site.job("cancel", "again")
    site.job("resume", "again")
    eventually(lambda: len(training.resumptions()) == 3, "a run on one slice")
    assert [entry["devices"] for entry in training.resumptions()] == [2, 2, 1]
    assert len(site.find("pods", "again", "patched=here")) == 1
    for _ in range(2):
        site.job("cancel", "again")
    assert site.report("again") is None and not site.find(f"{KINDS},configmaps", "again")


@pytest.mark.heavy
def test_slices_are_removed_and_added_again(site, processes):
    site.job("submit", "--name=sized", "--headless", "--slices=2", "--wait")
    assert "cannot grow past the 2" in site.job("resize", "sized", "--slices=3", status=1).stderr
    site.job("resize", "sized", "--slices=1")
    eventually(lambda: len(site.find("pods", "sized", "byways/component=worker")) == 1, "one pod")
    scenarios.resize(site, processes, "sized")
    scenarios.cancel(site, "sized")


def test_the_list_shows_why_pods_wait(site):
    flags = ["--headless", "--accelerator=nvidia.com/gpu", "--image=localhost:1/absent:1"]
    assert "has 1 of nvidia.com/gpu" in site.job("submit", "--name=stuck", *flags).stderr

    def explained():
        table = site.job("list", "--status=pending").stdout
        pulling = "head: ImagePullBackOff" in table or "head: ErrImagePull" in table
        return pulling and "worker-0-0: Unschedulable" in table and "nvidia.com/gpu" in table

    eventually(explained, "both reasons")
    scenarios.cancel(site, "stuck")


def test_checks_name_all_that_is_missing(site):
    flags = ["--queue=q", "--priority=high", "--mount=data:/data", "--service-account=s"]
    error = site.job("submit", "--name=no", "--headless", *flags, status=1).stderr
    for missing in ("JobSet", "Kueue", "priorityclass high", "persistentvolumeclaim data"):
        assert f"no {missing}" in error
    error = site.job("submit", "--name=no", "--headless", "--node-selector=a=b c", status=1).stderr
    assert "the cluster would refuse this workload" in error and "nodeSelector" in error
    assert not site.find(KINDS, "no")


@pytest.mark.heavy
def test_a_folder_is_layered_on_a_base_image(site, processes, tmp_path):
    need("crane", "docker-registry")
    (tmp_path / "registry.yaml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {tmp_path}/store}}}}\n"
        "http: {addr: '127.0.0.1:5000'}\n"
    )
    registry = processes.start(*site.prefix, "docker-registry", "serve", tmp_path / "registry.yaml")
    registry.wait_for("listening on")
    site.run("crane", "push", site.bed / "kube-state/host.tar", "localhost:5000/base:1")
    (context := tmp_path / "context").mkdir()
    for name, text in {"né.txt": "layered\n", "key": "", ".dockerignore": "key\n"}.items():
        (context / name).write_text(text)
    flags = ["--base-image=localhost:5000/base:1", f"--build-context={context}", "--name=built"]
    flags += ["--image-repo=localhost:5000/mine", "--command=pwd; cat né.txt; test ! -e key"]
    plan = site.job("submit", *flags, "--dry-run").stdout
    assert "mine" not in site.run("crane", "catalog", "localhost:5000").stdout
    assert site.job("submit", *flags, "--wait").stdout == "/app\nlayered\n"
    (head,) = site.find("pods", "built", "byways/component=pathways-head")
    assert head["spec"]["containers"][0]["image"] in plan


def test_the_jobset_fits_its_crd_and_its_pods_make_a_cluster(site):
    crd = os.environ.get("BYWAYS_JOBSET_CRD")
    if not crd:
        pytest.skip("set BYWAYS_JOBSET_CRD to a file with JobSet's CustomResourceDefinition")
    site.kubectl("apply", "--server-side", "-f", crd)
    try:
        eventually(lambda: site.serves("jobsets", "jobset.x-k8s.io"), "JobSet's API")
        everything = ["--queue=q", "--priority=high", "--accelerator=nvidia.com/gpu"]
        everything += [f"--name={'n' * 39}", "--mount=data:/data:ro", "--worker-memory=1GiB"]
        everything += ["--mount=runs:/runs", "--resume=/runs/a"]
        plan = site.job("submit", "--command=true", "--dry-run", *everything).stdout
        site.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", stdin=plan)

        flags = ["--headless", "--slices=2", "--expose", "--allow-from=10.0.0.0/8"]
        assert "a JobSet" in site.job("submit", "--name=set", *flags).stderr
        assert "JobSet controller has created no Jobs" in site.report("set")["reason"]
        for suspend, expected in (("true", "Suspended"), ("false", "Pending")):
            site.kubectl("patch", "jobset/set", "--type=merge", f"-pspec: {{suspend: {suspend}}}")
            assert site.report("set")["status"] == expected
        (jobset,) = site.find("jobsets", "set")
        site.kubectl("create", "-f-", stdin=json.dumps(_as_the_controller_would(jobset)))
        status = site.run(*BYWAYS, "connect", "set", "--", *BYWAYS, "status", "--json").stdout
        assert len(json.loads(status)["slices"]) == 2
        eventually(lambda: "2/2" in site.job("logs", "set", "-c", "rm").stdout, "both slices")
        scenarios.cancel(site, "set")
        assert not site.find("jobsets", "set")
    finally:
        site.kubectl("delete", "-f", crd)


def _as_the_controller_would(jobset):
    """The Jobs and the Service that JobSet's documentation describes."""
    name = jobset["metadata"]["name"]
    labels = {"byways/workload": name}
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
    metadata = {"name": name, "labels": labels}
    items = [{"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}]
    for replicated in jobset["spec"]["replicatedJobs"]:
        for index in range(replicated["replicas"]):
            job = json.loads(json.dumps(replicated["template"]))
            job["metadata"]["name"] = f"{name}-{replicated['name']}-{index}"
            pod = job["spec"]["template"]
            pod["metadata"]["labels"]["jobset.sigs.k8s.io/job-index"] = str(index)
            pod["spec"]["subdomain"] = name
            items.append({"apiVersion": "batch/v1", "kind": "Job", **job})
    return {"apiVersion": "v1", "kind": "List", "items": items}
