"""MaxText with `colocated_python_checkpointing`. BYWAYS_MAXTEXT_PYTHON names its interpreter."""

import pytest

import test_maxtext
from test_maxtext import PYTHON, isolated, steps_in, train_command  # noqa: F401

pytestmark = test_maxtext.pytestmark

SETTINGS = ["enable_checkpointing=true", "checkpoint_period=2", "steps=4"]


@pytest.mark.heavy
def test_hosts_write_the_checkpoint_and_a_resumed_run_repeats_the_loss(isolated, tmp_path):  # noqa: F811
    command = train_command(tmp_path, *SETTINGS, "colocated_python_checkpointing=true")
    cluster = ["run", "--hosts=2", "--devices=2", "--sidecar-python", PYTHON]
    checkpoints = tmp_path / "r/checkpoints"

    def train():
        return steps_in(
            isolated(*cluster, "--", "env", "BYWAYS_PLUGIN=1", *command).finish(timeout=280)
        )

    whole = train()
    assert len(whole) == 4 and whole[3] < whole[0]
    writers = {path.name for path in (checkpoints / "2").rglob("ocdbt.process_*")}
    assert writers == {"ocdbt.process_0", "ocdbt.process_1"}, "the client alone would be process 0"

    (checkpoints / "3").rename(tmp_path / "set aside")
    assert train() == whole[3:]
