"""MaxText with `colocated_python_checkpointing`. BYWAYS_MAXTEXT_PYTHON names its interpreter."""

import json
import os
import subprocess

import pytest
from support import BYWAYS

PYTHON = os.environ.get("BYWAYS_MAXTEXT_PYTHON")
# MaxText's libraries probe cloud metadata addresses, so everything runs with loopback alone.
OFFLINE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SETTINGS = """
    enable_single_controller=true run_name=r dataset_type=synthetic attention=dot_product
    base_emb_dim=32 base_mlp_dim=64 base_num_query_heads=2 base_num_kv_heads=2 head_dim=16
    base_num_decoder_layers=2 vocab_size=256 max_target_length=32 per_device_batch_size=1
    dtype=float32 learning_rate=1e-2 enable_goodput_recording=false monitor_goodput=false
    enable_tensorboard=false log_config=false jax_cache_dir= enable_checkpointing=true
    checkpoint_period=2 learning_rate_schedule_steps=5 steps=4 colocated_python_checkpointing=true
""".split()  # noqa: SIM905
# docs/colocated-python.md says why MaxText 0.2.5 needs this.
TRAIN = """
import runpy
from maxtext.common import checkpoint_context


def build_context(build=checkpoint_context.build_context, **options):
    context = build(**options, colocated_python_checkpointing=True)
    context.memory.copy_device_arrays_for_async_transfer = True
    return context


checkpoint_context.build_context = build_context
runpy.run_module("maxtext.trainers.pre_train.train", run_name="__main__", alter_sys=True)
"""

pytestmark = pytest.mark.skipif(not PYTHON, reason="BYWAYS_MAXTEXT_PYTHON is not set")


@pytest.mark.timeout(600)
def test_hosts_write_the_checkpoint_and_a_resumed_run_repeats_the_loss(tmp_path, processes):
    if subprocess.run(["sh", "-c", '"$@"', "sh", *OFFLINE, "true"]).returncode:
        pytest.skip("this user cannot make a network namespace")
    locate = (
        "import importlib.util as u; print(u.find_spec('maxtext').submodule_search_locations[0])"
    )
    package = subprocess.check_output([PYTHON, "-c", locate], text=True).strip()
    checkpoints = tmp_path / "out/r/checkpoints"

    def train(name):
        processes.start(
            *OFFLINE,
            *BYWAYS,
            *("run", "--hosts=2", "--devices=2", "--sidecar-python", PYTHON, "--"),
            *(PYTHON, "-c", TRAIN, f"{package}/configs/base.yml"),
            *SETTINGS,
            f"base_output_directory={tmp_path / 'out'}",
            f"metrics_file={tmp_path / name}",
            env={"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1"},
        ).finish(timeout=280)
        rows = map(json.loads, (tmp_path / name).read_text().splitlines())
        return {int(row["step"]): row["learning/loss"] for row in rows}

    whole = train("whole")
    assert list(whole) == [0, 1, 2, 3] and whole[3] < whole[0]
    writers = {path.name for path in (checkpoints / "2").rglob("ocdbt.process_*")}
    assert writers == {"ocdbt.process_0", "ocdbt.process_1"}, "the client alone would be process 0"

    (checkpoints / "3").rename(tmp_path / "set aside")
    assert train("resumed") == {3: whole[3]}
