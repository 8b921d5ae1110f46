"""Settings from flags, files and saved defaults, as `--dry-run` shows them."""

import json
import math
import os
import random
import re
import shlex
import subprocess
import tarfile

import pytest
import yaml

from byways.launch.kubernetes.image import write_layer
from byways.launch.local.folder import Record, decode
from byways.launch.slurm.time_limits import seconds_of
from launchers.sites import AWKWARD

TOML = """\
name = "train"
num-slices = 2
topology = "v6e-8"
command = "python train.py"

[env]
VERSION = 1.10
FAST = true

[slurm]
time_limit = "1:30:00"
"""
YAML = """\
name: train
numSlices: 2
topology: v6e-8
command: python train.py
scratch:
env:
  VERSION: 1.10
  FAST: true
slurm:
  time-limit: 1:30:00
"""
EXPECTED = {
    "name": "train",
    "slices": 2,
    "topology": "v6e-8",
    "command": "python train.py",
    "env": {"VERSION": "1.10", "FAST": "true"},
    "time_limit": "1:30:00",
}


@pytest.fixture
def workload(cli):
    def read(*flags):
        plan = cli("job", "submit", "--dry-run", *flags)
        return json.JSONDecoder().raw_decode(plan, plan.index("\n{") + 1)[0]["workload"]

    return read


@pytest.fixture
def objects(cli):
    def read(*flags, render="jobs"):
        common = ["--on=kubernetes", "--image=i", "--name=w", f"--render={render}"]
        found = yaml.safe_load_all(cli("job", "submit", "--dry-run", *common, *flags))
        return {(item["kind"], item["metadata"]["name"]): item for item in found}

    return read


SAVED = pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be"))],
)


@SAVED
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", TOML), ("a.YML", YAML)], ids=["toml", "yaml"]
)
def test_a_spec_file_is_read_as_typed(workload, tmp_path, name, text, mark, encoding, newline):
    (tmp_path / name).write_bytes((mark + text.replace("\n", newline)).encode(encoding))
    assert workload(tmp_path / name) == EXPECTED


@SAVED
def test_other_files_open_however_they_were_saved(workload, tmp_path, mark, encoding):
    def save(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((mark + text).encode(encoding))
        return path

    save("config/byways/config.json", '{"format": 1, "defaults": {"env": {"A": "é"}}}')
    found = workload("--name=a", "--headless", "--env-file", save("env", "B=日本\r\nC=\r\n"))
    assert found["env"] == {"A": "é", "B": "日本", "C": ""}
    save("context/keys", "not for the image")
    write_layer(save("context/.dockerignore", "keys\r\n").parent, tmp_path / "layer.tar")
    with tarfile.open(tmp_path / "layer.tar") as layer:
        assert layer.getnames() == ["app", "app/.dockerignore"]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 20}]\n" for n in range(6))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.yaml", "slice: 2", "did you mean slices?"),
        ("a.yaml", "slices: two", "slices must be a whole number, not 'two'"),
        ("a.yaml", "slices: 1.5", "slices must be a whole number"),
        ("a.yaml", "slices: 1\nnum-slices: 2", "slices is given twice"),
        ("a.yaml", "slices: 1\nslices: 2", "line 2 is repeated"),
        ("a.yaml", "env: {A: [1]}", "env must be a table"),
        ("a.yaml", "name: a\n---\nname: b", "several documents"),
        ("a.yaml", "- a", "must be a table of settings"),
        ("a.yaml", "name: 'a", "not valid YAML"),
        ("a.yaml", "format: 2", "only format 1"),
        ("a.yaml", "apiVersion: v1", "a Kubernetes manifest"),
        ("a.yaml", "a: &a [*a]", "nests over"),
        ("a.yaml", BOMB, "100000 values"),
        ("a.toml", "a = " + "[" * 5000, "nests over"),
        ("a.toml", "name = a", "line 1"),
        ("a.toml", "#" * (2 << 20), "over 1 MiB"),
        ("a.toml", 'command = "\\u0000"', "NUL"),
        ("a.toml", "name = 'caf\udce9'", "not UTF-8"),
        ("a.toml", "name = 'a' # \0", "not valid TOML"),
        ("a.yaml", "name: a # \0", "not valid YAML"),
        ("a.txt", "", "end its name in .toml or .yaml"),
    ],
    ids=lambda value: value[:20].encode("ascii", "replace").decode(),
)
def test_a_bad_spec_file_is_refused_with_the_cause(cli, tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, errors="surrogateescape")
    error = cli("job", "submit", tmp_path / name, "--dry-run", status=1)
    assert name in error and expected in error


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "after -- or with --command; or add --headless"),
        ("--headless --command x", "not both"),
        ("--command x -- y", "not both"),
        ("--headless --name My_Job", "lower-case"),
        ("--headless --slices 0", "--slices must be a whole number from 1"),
        ("--headless --hosts 2 --topology v5p-8", "not both"),
        ("--headless --slices 2 --min-slices 1 --elastic-slices 0", "raise one of the two"),
        ("--headless --env A", "KEY=VALUE"),
        ("--headless --env JAX_PLATFORMS=cpu", "sets JAX_PLATFORMS itself"),
        ("--headless --on pbs", "local, ssh, slurm, kubernetes"),
        ("--headless --allow-anyone", "go with --expose"),
        ("--headless --on k8s", "--image"),
        ("--headless --on k8s --base-image b", "go together"),
        ("--headless --on k8s --image i --render jobs --queue q", "needs a JobSet"),
        ("--headless --on k8s --image i --render jobs --mount data", "CLAIM:/PATH"),
        ("--headless --resume ftp://a/b", "--resume: 'ftp://a/b' is not a location"),
        ("--headless --on k8s --image i --resume runs/a", "an absolute path under a --mount"),
        ("--headless --on k8s --image i --resume /ab --mount c:/a", "on no volume"),
        ("--headless --on k8s --image i --resume /a/b --mount c:/a:ro", "on no volume"),
        ("--headless --on slurm --resume /a --time-limit 0:50", "at least 3 minutes"),
        ("--headless --on slurm --state-dir /a%j", "no % or"),
    ],
)
def test_bad_flags_are_refused_with_the_fix(cli, flags, expected):
    assert expected in cli("job", "submit", "--name=a", "--dry-run", *flags.split(), status=1)


def test_flags_win_over_the_file_which_wins_over_defaults(cli, workload, tmp_path):
    for setting in (["slices", 4], ["hosts", 3], ["env", "A=1", "FAST=no"], ["max-restarts", 2]):
        cli("config", "set", *setting)
    cli("config", "unset", "restarts")
    assert cli("config", "show") == "env = A=1 FAST=no\nhosts = 3\nslices = 4\n"
    assert "whole number" in cli("config", "set", "slices", "many", status=1)
    (tmp_path / "a.toml").write_text(TOML)
    (tmp_path / "env").write_text("# note\n\nB=x=y\nVERSION=2\n")
    flags = ["--headless", "--tpu-type=v5p-8", "--env=VERSION=3", "--env-file", tmp_path / "env"]
    assert workload(tmp_path / "a.toml", *flags) == {
        "name": "train",
        "slices": 2,
        "headless": True,
        "compute_type": "v5p-8",
        "env": {"A": "1", "B": "x=y", "FAST": "true", "VERSION": "3"},
        "time_limit": "1:30:00",
    }


def test_damaged_defaults_are_reported_and_kept(cli, tmp_path):
    (path := tmp_path / "config/byways/config.json").parent.mkdir(parents=True)
    path.write_text('{"format": 2, "defaults": {}}')
    assert "not in format 1" in cli("config", "set", "slices", "2", status=1)
    assert json.loads(path.read_text())["format"] == 2


def test_the_spellings_of_xpk_and_gcluster(cli):
    def plan(flags):
        text = cli("job", "submit", "--on=k8s", "--render=jobset", "--dry-run", *shlex.split(flags))
        return re.sub("secret: .*", "", text)

    ours = plan("--name a --slices 2 --topology v6e:2x4 --image i --scratch /s --headless")
    assert "--scratch=/s" in ours
    assert ours == plan(
        "--workload a --num-slices 2 --tpu-type v6e-8 --docker-image i --headless "
        "--pathways-gcs-location /s"
    )
    assert ours == plan(
        "--name a --num-slices 2 --compute-type ct6e-standard-4t --topology 2x4 --image i "
        "--pathways --pathways-headless --pathways-gcs-location /s"
    )
    assert "--scratch" not in plan("--name a --image i --headless")


def test_any_text_survives_kubernetes_expansion_and_yaml(objects):
    generator = random.Random(0)
    pieces = [*AWKWARD, "$(A)", "$$", "yes", "null", "1e3", "\r", "\x85", "\u2028", "\x1b", "- "]
    texts = ["".join(generator.choices(pieces, k=generator.randint(0, 6))) for _ in range(300)]
    head = objects("--env=A=$(A)", "--", "run", *texts)["Job", "w-pathways-head-0"]
    (container,) = head["spec"]["template"]["spec"]["containers"]

    def expand(text):
        return re.sub(r"\$\$|\$\(A\)", lambda m: "$" if m[0] == "$$" else "expanded", text)

    assert list(map(expand, container["command"]))[3:] == ["run", *texts]
    assert {"name": "A", "value": "$$(A)"} in container["env"]


def test_the_jobset_has_the_usual_names_and_the_same_pods_as_plain_jobs(objects):
    flags = ["--command=x", "--slices=3", "--hosts=2", "--devices=8", "--max-restarts=4"]
    flags += ["--accelerator=nvidia.com/gpu", "--node-selector=pool=a", "--priority=high"]
    jobset, plain = objects(*flags, "--queue=q", render="jobset")["JobSet", "w"], objects(*flags)
    assert jobset["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "q"
    assert jobset["metadata"]["labels"]["xpk.google.com/workload"] == "w"
    assert jobset["spec"]["failurePolicy"]["maxRestarts"] == 4
    head, worker = jobset["spec"]["replicatedJobs"]
    assert [(job["name"], job["replicas"]) for job in (head, worker)] == [
        ("pathways-head", 1),
        ("worker", 3),
    ]
    twin = plain["Job", "w-pathways-head-0"]["spec"]["template"]["spec"]
    assert head["template"]["spec"]["template"]["spec"] | {"subdomain": "w"} == twin
    pod = worker["template"]["spec"]["template"]["spec"]
    assert (pod["nodeSelector"], pod["priorityClassName"]) == ({"pool": "a"}, "high")
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 8}


def test_only_an_exposed_proxy_is_open_to_the_network(objects):
    closed = objects("--headless")
    assert "--listen" not in json.dumps(list(closed.values()))
    assert len(closed["NetworkPolicy", "w"]["spec"]["ingress"]) == 1
    exposed = objects("--headless", "--load-balancer", "--allow-from=10.0.0.0/8")
    assert "token" in exposed["Secret", "w-byways"]["stringData"]
    assert exposed["Service", "w-proxy"]["spec"]["loadBalancerSourceRanges"] == ["10.0.0.0/8"]
    rule = {"ports": [{"port": 29000}], "from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]}
    assert exposed["NetworkPolicy", "w"]["spec"]["ingress"][1] == rule


def _pod(found, job):
    return found["Job", f"w-{job}-0"]["spec"]["template"]


def test_the_head_asks_for_resources_and_is_kept_from_the_autoscaler(objects, tmp_path):
    own = {"limits": {"cpu": "100m"}}
    patch = {"spec": {"containers": [{"name": "workload-container", "resources": own}]}}
    (path := tmp_path / "patch").write_text(json.dumps(patch))
    head = _pod(objects("--command=x", f"--head-pod-patch={path}"), "pathways-head")
    assert head["spec"]["containers"][0]["resources"] == own
    asked = [set(role["resources"]["requests"]) for role in head["spec"]["initContainers"]]
    assert asked == [{"cpu", "memory"}] * 2
    notes = head["metadata"]["annotations"]
    assert notes["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"


@pytest.mark.parametrize("own", ["", "/opt/a b"])
def test_gpu_workers_find_gkes_driver_after_the_images_own_libraries(objects, own):
    (worker,) = _pod(objects("--headless", "--platform=cuda"), "worker")["spec"]["containers"]
    words = [word.replace("$$", "$") for word in worker["command"]]
    command = [*words[: words.index("python3")], "printenv", "LD_LIBRARY_PATH"]
    path = subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": own}, text=True)
    assert path.strip().split(":") == [*[own] * bool(own), "/usr/local/nvidia/lib64"]


def test_the_host_network_is_not_joined_silently(cli, objects, tmp_path):
    (path := tmp_path / "patch").write_text("spec: {hostNetwork: true}")
    for flag, port in ("--pod-patch", 29001), ("--head-pod-patch", 29005):
        policy = objects("--headless", "--expose", f"{flag}={path}")["NetworkPolicy", "w"]
        assert "hostNetwork, so no NetworkPolicy" in cli.stderr
        assert {"ports": [{"port": port}]} in policy["spec"]["ingress"]
    flags = "--on=k8s", "--name=w", "--image=i", "--server-image=s", "--command=x", "--dry-run"
    assert "admits anyone" in cli("job", "submit", *flags, f"--head-pod-patch={path}", status=1)


def test_the_slurm_plan_has_a_job_for_each_slice(cli):
    flags = ["--slices=2", "--hosts=3", "--partition=t p", "--head-partition=c", "--priority=low"]
    plan = cli("job", "submit", "--on=slurm", "--name=a", "--headless", "--dry-run", *flags)
    head, sweep, *slices = (shlex.split(s) for s in plan.splitlines() if s.startswith("sbatch"))
    assert {"--partition=c", "--no-requeue", "--nice=300"} <= set(head)
    assert "--dependency=afterany:HEAD_JOB_ID" in sweep
    assert len(slices) == 2
    assert all({"--partition=t p", "--nodes=3", "--requeue"} <= set(job) for job in slices)


def test_a_runs_folder_starts_from_where_it_was_named(cli, workload, tmp_path, monkeypatch):
    (spec := tmp_path / "specs/a.toml").parent.mkdir()
    spec.write_text('name = "a"\nheadless = true\nresume = "runs/a"')
    monkeypatch.chdir(tmp_path)
    assert workload(spec)["resume"] == str(tmp_path / "specs/runs/a")
    assert workload(spec, "--resume=runs/b")["resume"] == str(tmp_path / "runs/b")
    assert workload(spec, "--resume=file:///runs/c")["resume"] == "file:///runs/c"
    assert "cannot be a default" in cli("config", "set", "resume", "runs", status=1)


def test_a_scratch_folder_starts_from_where_it_was_named(cli, workload, tmp_path, monkeypatch):
    (spec := tmp_path / "specs/a.toml").parent.mkdir()
    spec.write_text('scratch = "s"')
    monkeypatch.chdir(tmp_path)
    cli("config", "set", "scratch", "saved")
    monkeypatch.chdir(spec.parent)
    for given, expected in [
        ([], f"{tmp_path}/saved"),
        ([spec], f"{tmp_path}/specs/s"),
        (["--scratch=../t"], f"{tmp_path}/t"),
        (["--scratch=file:///u"], "file:///u"),
    ]:
        assert workload(*given, "--name=a", "--headless")["scratch"] == expected


def test_only_with_resume_does_a_slurm_head_hear_of_its_time_limit(cli):
    def head(*flags):
        plan = cli("job", "submit", "--on=slurm", "--name=a", "--headless", "--dry-run", *flags)
        return next(shlex.split(line) for line in plan.splitlines() if line.startswith("sbatch"))

    added = {"--requeue", "--signal=B:USR1@85"}
    assert added <= set(head("--resume=/a")) and added.isdisjoint(head())
    times = {"5": 300, "5:07": 307, "1:02:03": 3723, "1-2": 93_600, "1-0:02": 86_520}
    times |= {"1-00:00:01": 86_401, "UNLIMITED": math.inf, "": math.inf}
    assert {time: seconds_of(time) for time in times} == times


def test_with_resume_a_heads_pod_has_time_to_save_and_a_record_outlives_it(objects, tmp_path):
    def grace(found):
        pod = found["Job", "w-pathways-head-0"]["spec"]["template"]["spec"]
        return pod["terminationGracePeriodSeconds"]

    plain, kept = objects("--headless"), objects("--headless", "--resume=/a/b", "--mount=c:/a/")
    assert (grace(plain), grace(kept)) == (30, 630)
    assert kept.keys() - plain.keys() == {("ConfigMap", "w-byways")}


@pytest.mark.parametrize(("volume", "status"), [("nfs: {server: s}", 0), ("emptyDir: {}", 1)])
def test_a_patch_may_bring_the_volume_of_a_run(cli, tmp_path, volume, status):
    flags = ["--on=k8s", "--render=jobs", "--image=i", "--name=a", "--headless", "--resume=/a/b"]
    for flag, container in ("pod", "pathways-worker"), ("head-pod", "pathways-proxy"):
        mount = f"{{name: {container}, volumeMounts: [{{name: v, mountPath: /a}}]}}"
        text = f"spec: {{volumes: [{{name: v, {volume}}}], containers: [{mount}]}}"
        (tmp_path / flag).write_text(text)
        flags.append(f"--{flag}-patch={tmp_path / flag}")
    cli("job", "submit", "--dry-run", *flags, status=status)


def test_a_layer_follows_dockerignore_and_depends_only_on_content(tmp_path):
    context = tmp_path / "context"
    for name in ("a.py", "a.log", "sub/b.log", "data/big", "data/keep", ".git/HEAD", "x/y/z.tmp"):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_text(name)
    (context / "link").symlink_to(tmp_path)
    (context / ".dockerignore").write_text(
        "# note\n*.log\n/data/\n!data/keep\n**/*.tm[p]\n.docker*"
    )
    write_layer(context, tmp_path / "1.tar")
    (context / "a.py").touch()
    write_layer(context, tmp_path / "2.tar")
    assert (tmp_path / "1.tar").read_bytes() == (tmp_path / "2.tar").read_bytes()
    with tarfile.open(tmp_path / "1.tar") as layer:
        names = {entry.name for entry in layer if not entry.isdir()}
    assert names == {"app/a.py", "app/sub/b.log", "app/data/keep", "app/link"}


def test_a_record_whose_platform_is_an_images_still_opens():
    workload = {"on": "kubernetes", "name": "train", "headless": True, "platform": "linux/arm64"}
    stored = {"format": 1, "run": "a1", "created": "", "workdir": "/", "workload": workload}
    workload = decode(json.dumps(stored), Record, "a record").workload
    assert (workload.image_platform, workload.cluster.platform) == ("linux/arm64", "cpu")
