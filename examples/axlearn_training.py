"""AXLearn's SpmdTrainer on a tiny GPT, with its own checkpoints. Run it again, and it resumes.

    byways run --slices 2 --devices 2 -- python examples/axlearn_training.py /tmp/run --steps 10

It needs AXLearn's sources on PYTHONPATH, and the packages in .ci/axlearn.txt. The losses are the
same on local devices:

    JAX_NUM_CPU_DEVICES=4 python examples/axlearn_training.py /tmp/local --steps 10
"""

import argparse
import itertools
import os

import jax
import numpy as np
import pathwaysutils
from axlearn.common import causal_lm, learner, optimizers
from axlearn.common.attention import StackedTransformerLayer
from axlearn.common.checkpointer import every_n_steps_policy
from axlearn.common.config import config_for_function
from axlearn.common.input_base import Input
from axlearn.common.summary_writer import NoOpWriter
from axlearn.common.trainer import SpmdTrainer

VOCABULARY, LENGTH, BATCH = 16, 8, 16


class Counting(Input):
    """Each token is one more than the token before it."""

    def dataset(self):
        tokens = (np.arange(BATCH)[:, None] + np.arange(LENGTH + 1)).astype(np.int32) % VOCABULARY
        return itertools.repeat({"input_ids": tokens[:, :-1], "target_labels": tokens[:, 1:]})


class PrintingWriter(NoOpWriter):
    def __call__(self, step, values):
        if "loss" in values:
            print(f"step {step:4}  loss {values['loss']:.6f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=os.path.abspath, help="for checkpoints")
    parser.add_argument("--steps", type=int, default=10, help="the step to stop at")
    options = parser.parse_args()

    pathwaysutils.initialize()
    jax.config.update("jax_default_prng_impl", "rbg")  # AXLearn restores no other kind of key.
    os.makedirs(options.folder, exist_ok=True)
    decoder = causal_lm.gpt_decoder_config(
        StackedTransformerLayer.default_config(),
        num_layers=1,
        hidden_dim=16,
        num_heads=2,
        vocab_size=VOCABULARY,
        max_position_embeddings=LENGTH,
    )
    adamw = config_for_function(optimizers.adamw_optimizer)
    config = SpmdTrainer.default_config().set(
        name="trainer",
        dir=options.folder,
        max_step=options.steps,
        mesh_axis_names=("data", "expert", "fsdp", "seq", "model"),
        mesh_shape=(jax.device_count() // 2, 1, 1, 1, 2),
        model=causal_lm.Model.default_config().set(decoder=decoder, dtype=jax.numpy.float32),
        input=Counting.default_config(),
        learner=learner.Learner.default_config().set(
            optimizer=adamw.set(learning_rate=1e-2, b1=0.9, b2=0.99, eps=1e-6)
        ),
        summary_writer=PrintingWriter.default_config(),
    )
    config.checkpointer.save_policy = config_for_function(every_n_steps_policy).set(n=5)
    config.instantiate(parent=None).run(jax.random.PRNGKey(0))


if __name__ == "__main__":
    main()
