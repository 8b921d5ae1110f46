"""MaxText, unmodified. Set BYWAYS_MAXTEXT_PYTHON to an interpreter that has it: see .ci/run."""

import json
import os
import re
import shutil
import subprocess

import psutil
import pytest
from numpy.testing import assert_allclose

from byways.launch.local.gpus import list_gpus
from namespaces import inside, namespace, needs_namespaces
from support import BYWAYS, Process, wait_until

PYTHON = os.environ.get("BYWAYS_MAXTEXT_PYTHON")
pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="BYWAYS_MAXTEXT_PYTHON is not set"),
    needs_namespaces,  # Google's libraries look for a cloud's metadata server.
    pytest.mark.timeout(600),
    pytest.mark.slow,
]
SETTINGS = """
    enable_single_controller=true run_name=r dataset_type=synthetic attention=dot_product
    base_emb_dim=32 base_mlp_dim=64 base_num_query_heads=2 base_num_kv_heads=2 head_dim=16
    base_num_decoder_layers=2 vocab_size=256 max_target_length=32 per_device_batch_size=1
    dtype=float32 learning_rate=1e-2 enable_goodput_recording=false monitor_goodput=false
    enable_tensorboard=false log_config=false jax_cache_dir= learning_rate_schedule_steps=10000
    warmup_steps_fraction=0
"""
LOCAL = ["enable_single_controller=false", "hardware=cpu", "skip_jax_distributed_system=true"]
ENV = {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def train_command(folder, *settings):
    ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = subprocess.check_output([PYTHON, "-c", ask], text=True).strip()
    train = [
        PYTHON,
        "-m",
        "maxtext.trainers.pre_train.train",
        f"{packages}/maxtext/configs/base.yml",
    ]
    chosen = [*SETTINGS.split(), f"base_output_directory={folder}", *settings]
    return [*train, *{setting.partition("=")[0]: setting for setting in chosen}.values()]


def steps_in(output):
    """Each step's tokens, which tell how many devices took part, and its loss."""
    found = re.findall(r"completed step: \d+,.* total_weights: (\d+), loss: ([\d.]+)", output)
    return [(int(tokens), float(loss)) for tokens, loss in found]


@pytest.fixture
def isolated(processes):
    with namespace("maxtext") as name:
        yield lambda *command: processes.start(*inside(name), *BYWAYS, *command, env=ENV)
        processes.kill_all()


@pytest.fixture(scope="module")
def local_losses(tmp_path_factory):
    """Of 6 steps on 8 local devices."""
    folder = tmp_path_factory.mktemp("local")
    train = train_command(folder, "steps=6", "enable_checkpointing=false", *LOCAL)
    with namespace("local") as name:
        output = Process([*inside(name), *train], folder / "log", ENV).finish(timeout=500)
    losses = [loss for _, loss in steps_in(output)]
    assert len(losses) == 6 and losses[-1] < losses[0] - 1
    return losses


@pytest.mark.heavy
def test_training_and_resuming_have_the_losses_of_a_local_run(isolated, tmp_path, local_losses):
    losses = []
    for steps in (3, 6):
        train = train_command(tmp_path, f"steps={steps}", "enable_checkpointing=true")
        run = isolated("run", "--slices=2", "--hosts=2", "--devices=2", "--", *train)
        losses += [loss for _, loss in steps_in(run.finish(timeout=500))]
    assert_allclose(losses, local_losses, atol=2e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("checkpoints", ["false", "true"])
def test_with_resume_it_skips_or_restores_by_itself(isolated, tmp_path, local_losses, checkpoints):
    losses = []
    for steps in (3, 6):
        train = train_command(tmp_path, f"steps={steps}", f"enable_checkpointing={checkpoints}")
        flags = "--hosts=2", "--devices=4", f"--resume={tmp_path}/run"
        output = isolated("run", *flags, "--", *train).finish(timeout=500)
        losses += [loss for _, loss in steps_in(output)]
    if checkpoints == "false":
        assert losses[:3] == losses[3:6] and "computed after all" not in output
        assert "(jit_train_step), which comes after the snapshot" in output
        del losses[:3]
    assert_allclose(losses, local_losses, atol=2e-3)


@pytest.mark.heavy
def test_with_persistence_checkpoints_stay_off_the_head(isolated, tmp_path, local_losses):
    """And MaxText on local devices resumes from them. It needs Byways beside it, for the plugin."""
    metrics = (
        "import urllib.request as r; print(r.urlopen('http://127.0.0.1:29000/metrics').read())"
    )
    then_metrics = ["sh", "-c", '"$@" && "$1" -c "$0"', metrics]
    client = ["env", "BYWAYS_PLUGIN=1", "ENABLE_PATHWAYS_PERSISTENCE=1", *then_metrics]
    shape, losses = ["--slices=2", "--hosts=2", "--devices=2", "--port=29000"], []
    for steps in (3, 6):
        train = train_command(tmp_path / "cluster", f"steps={steps}", "enable_checkpointing=true")
        output = isolated("run", *shape, "--", *client, *train).finish(timeout=500)
        losses += [loss for _, loss in steps_in(output)]
        chunks = tmp_path.glob(f"cluster/r/checkpoints/{steps - 1}/items/*/[0-9]*")
        stored = sum(chunk.stat().st_size for chunk in chunks)
        moved = re.findall(
            r'byways_transfer_bytes_total{kind="(\w*host\w*)".*?} ([\d.e+]+)', output
        )
        print(f"{stored} bytes were stored, and the head moved {moved}")
        assert len(moved) == 4 and sum(float(size) for _, size in moved) < stored / 2
        if steps == 3:
            shutil.copytree(tmp_path / "cluster", tmp_path / "local")
    assert_allclose(losses, local_losses, atol=2e-3)
    train = train_command(tmp_path / "local", "steps=6", "enable_checkpointing=true", *LOCAL)
    with namespace("local") as name:
        output = Process([*inside(name), *train], tmp_path / "log", ENV).finish(timeout=500)
    assert_allclose([loss for _, loss in steps_in(output)], local_losses[3:], atol=2e-3)


@pytest.mark.heavy
def test_elastic_training_goes_from_8_devices_to_4_and_back(isolated, tmp_path, local_losses):
    elastic = ["elastic_enabled=true", "elastic_min_slice_count=1", "enable_checkpointing=true"]
    train = train_command(tmp_path, "steps=100000", "checkpoint_period=10", *elastic)
    shape = ["--slices=2", "--devices=4", "--elastic-slices=1"]
    run = isolated("run", *shape, "--port=29000", "--", *train)  # The namespace is all ours.

    def devices():
        assert run.poll() is None, run.output
        counts = [tokens // 32 for tokens, _ in steps_in(run.output)]
        return [count for at, count in enumerate(counts) if counts[at - 1 : at] != [count]]

    wait_until(lambda: len(steps_in(run.output)) > 15 and devices(), "a checkpoint", 300)
    children = psutil.Process(run.pid).children()
    (manager,) = [child for child in children if "resource-manager" in child.cmdline()]
    manager.suspend()  # Holds the replacement up, or MaxText would hardly miss the slice.
    isolated("chaos", "kill", "--slice=1").finish()
    wait_until(lambda: devices() == [8, 4], "training on one slice", 200)
    manager.resume()
    wait_until(lambda: devices() == [8, 4, 8], "training on both again", 200)
    losses = [loss for _, loss in steps_in(run.output)]
    assert_allclose(losses[:6], local_losses, atol=2e-3)
    assert losses[-1] < losses[0]
    run.terminate()
    run.wait()


def test_with_repair_and_no_elastic_setting_a_kill_changes_nothing(
    isolated, tmp_path, local_losses
):
    train = train_command(tmp_path, "steps=100000", "enable_checkpointing=false")
    run = isolated("run", "--slices=2", "--devices=4", "--repair", "--port=29000", "--", *train)

    def steps():
        assert run.poll() is None, run.output
        return steps_in(run.output)

    wait_until(steps, "the first step", 300)
    isolated("chaos", "kill", "--slice=1").finish()
    wait_until(lambda: '"repairs": 1' in isolated("status", "--json").finish(), "the repair", 200)
    so_far = len(steps())
    wait_until(lambda: len(steps()) > so_far + 6, "training to go on", 200)
    tokens, losses = zip(*steps(), strict=True)
    assert set(tokens) == {8 * 32} and "DATA_LOSS" not in run.output
    assert_allclose(losses[:6], local_losses, atol=2e-3)
    assert losses[-1] < losses[0]
    run.terminate()
    run.wait()


@pytest.mark.gpu
@pytest.mark.heavy
def test_gpu_workers_give_the_losses_of_cpu_workers(isolated, tmp_path):
    if len(list_gpus(os.environ)) < 4:
        pytest.skip("needs 4 GPUs")

    def losses_on(platform):
        metrics = tmp_path / f"{platform}.jsonl"  # MaxText's log rounds losses to three places.
        settings = ["steps=5", "enable_checkpointing=false", "matmul_precision=highest"]
        train = train_command(tmp_path / platform, *settings, f"metrics_file={metrics}")
        run = isolated("run", f"--platform={platform}", "--hosts=2", "--devices=2", "--", *train)
        assert [tokens for tokens, _ in steps_in(run.finish(timeout=500))] == [4 * 32] * 5
        return [json.loads(line)["learning/loss"] for line in metrics.read_text().splitlines()]

    on_gpus, on_cpus = losses_on("cuda"), losses_on("cpu")
    print(f"on GPUs: {on_gpus}\non CPUs: {on_cpus}")
    assert len(on_gpus) == 5 and on_gpus[-1] < on_gpus[0] - 1
    assert_allclose(on_gpus, on_cpus, rtol=0, atol=1e-5)


LOADER = """
import subprocess, sys, time
import grain, jax, numpy as np
from byways.base.address import Address
from byways.observe import remote
from maxtext.input_pipeline.multihost_dataloading import RemoteIteratorWrapper

def source(dataloading_host_index, dataloading_host_count):
    return grain.MapDataset.range(200)[dataloading_host_index::dataloading_host_count]

def preprocess(dataset):
    return dataset.map(lambda n: {"x": np.full((1, 1), n, np.int32)}).to_iter_dataset()

def repair():
    return remote.call(Address("127.0.0.1", 29000), None, "/repair")["repair"]

loader = RemoteIteratorWrapper(source, preprocess, jax.sharding.Mesh(jax.devices(), "data"), (2, 1))
seen = []
for step in range(8):
    seen += np.asarray(next(loader)["x"]).ravel().tolist()
    while step == 3 and (repair()["orders"] or repair()["copying"]):
        time.sleep(0.1)
    if step == 5:
        subprocess.run([sys.executable, "-m", "byways", "chaos", "kill", "--slice=1"], check=True)
print("read", seen, "with", repair()["repairs"], "repair and trouble", repair()["trouble"])
"""


@pytest.mark.heavy
def test_its_colocated_loader_goes_on_after_a_loss(processes):
    with namespace("loader") as name:
        # The loader kills any orphaned process of `multiprocessing` that it can see.
        alone = [*inside(name), "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
        run = "run", "--slices=2", "--port=29000", f"--sidecar-python={PYTHON}"
        output = processes.start(
            *alone, *BYWAYS, *run, "--", PYTHON, "-c", LOADER, env=ENV
        ).finish()
    assert f"read {list(range(16))} with 1 repair and trouble None" in output
