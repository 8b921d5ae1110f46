"""Tunix's GRPO on a tiny random Llama, with the trainer and the sampler on different slices.

    pip install google-tunix pathwaysutils
    byways run --slices 2 --hosts 2 -- python examples/tunix_grpo.py

The model is rewarded for saying large digits. The numbers are the same on local devices:

    JAX_NUM_CPU_DEVICES=4 python examples/tunix_grpo.py
"""

import argparse

import jax
import numpy as np
import optax
import pathwaysutils
import tunix
from flax import nnx
from jax.sharding import Mesh
from tunix.models.llama3 import model as llama

PROMPT_TOKENS, NEW_TOKENS, PROMPTS, GENERATIONS = 4, 4, 4, 4
MODEL = llama.ModelConfig(
    num_layers=1,
    vocab_size=16,
    embed_dim=16,
    hidden_dim=32,
    num_heads=2,
    head_dim=8,
    num_kv_heads=2,
    rope_theta=10_000,
    norm_eps=1e-5,
)


class Digits:
    """A tokenizer. Each digit is its own token."""

    def encode(self, text):
        return [int(digit) for digit in text]

    def decode(self, tokens):
        return "".join(str(token) for token in tokens if token < 10)

    def bos_id(self):
        return 10

    def eos_id(self):
        return 11

    def pad_id(self):
        return 12


@nnx.jit
def sharded_model():
    """Unsharded weights would reach a local sampler through the host, which Tunix forbids."""
    model = llama.Llama3(MODEL, rngs=nnx.Rngs(0))
    state = nnx.state(model)
    nnx.update(model, jax.lax.with_sharding_constraint(state, nnx.get_partition_spec(state)))
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()

    pathwaysutils.initialize()
    # Devices are in the order of their slices, so with two slices each half is one.
    trainer, sampler = (
        Mesh(half, ("fsdp", "tp")) for half in np.reshape(jax.devices(), (2, -1, 1))
    )
    with jax.set_mesh(trainer):
        actor = sharded_model()
    engine = tunix.RLCluster(
        actor=actor,
        tokenizer=Digits(),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh={
                tunix.Role.ACTOR: trainer,
                tunix.Role.REFERENCE: trainer,
                tunix.Role.ROLLOUT: sampler,
            },
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.sgd(0.5), eval_every_n_steps=1000, max_steps=options.steps
            ),
            rollout_config=tunix.RolloutConfig(
                max_prompt_length=PROMPT_TOKENS,
                max_tokens_to_generate=NEW_TOKENS,
                kv_cache_size=PROMPT_TOKENS + NEW_TOKENS,
                temperature=1.0,
            ),
        ),
    )

    def reward(prompts, completions, **_):
        rewards = [sum(map(int, text)) / (9 * NEW_TOKENS) for text in completions]
        print(f"reward {np.mean(rewards):.6f} for {' '.join(completions[:4])}", flush=True)
        return rewards

    algorithm = tunix.GRPOConfig(num_generations=GENERATIONS, beta=0.0)
    batch = {"prompts": np.array([f"{number}{number}" for number in range(PROMPTS)])}
    tunix.GRPOLearner(engine, algorithm, reward).train([batch] * options.steps)

    for role, model in (
        ("trainer", engine.actor_trainer.model),
        ("sampler", engine.rollout.model()),
    ):
        weights = jax.tree.leaves(nnx.state(model, nnx.Param))
        ids = sorted({device.id for each in weights for device in each.devices()})
        print(f"{role} on devices {ids} has weights of norm {optax.tree.norm(weights):.6f}")


if __name__ == "__main__":
    main()
