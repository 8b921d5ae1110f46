"""Reinforcement learning with a trainer and a sampler on different devices, sharded differently.

    pip install 'byways[elastic]'
    byways run --slices 2 --hosts 2 -- python examples/weight_sync.py

The policy learns to answer each token with the next one. After every update, its weights go from
the trainer's hosts straight to the sampler's: no byte of them passes through this process.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import pathwaysutils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from pathwaysutils.reshard import reshard

VOCABULARY, WIDTH, BATCH = 24, 48, 480
LEARNING_RATE = 4.0


def logits(weights, prompts):
    return jnp.tanh(weights["embed"][prompts]) @ weights["unembed"]


def roll_out(weights, step):
    """Prompts, the policy's answers to them, and the rewards for those."""
    first, second = jax.random.split(jax.random.key(step))
    prompts = jax.random.randint(first, (BATCH,), 0, VOCABULARY)
    answers = jax.random.categorical(second, logits(weights, prompts).astype(jnp.float32))
    return prompts, answers, (answers == (prompts + 1) % VOCABULARY).astype(jnp.float32)


def reinforce(weights, prompts, answers, rewards):
    def objective(weights):
        odds = jax.nn.log_softmax(logits(weights, prompts))
        chosen = jnp.take_along_axis(odds, answers[:, None], 1)[:, 0]
        return jnp.mean((rewards - rewards.mean()) * chosen)

    return jax.tree.map(lambda w, g: w + LEARNING_RATE * g, weights, jax.grad(objective)(weights))


@jax.jit
def halve(weights):
    """The sampler needs less precision, and this halves the bytes that travel."""
    return jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()

    pathwaysutils.initialize()
    devices = jax.devices()
    count = max(n for n in range(1, max(len(devices) // 2, 1) + 1) if VOCABULARY % n == 0)
    trainer, sampler = Mesh(devices[:count], "fsdp"), Mesh(devices[-count:], "model")
    by_rows, by_columns = (
        NamedSharding(trainer, P("fsdp")),
        NamedSharding(sampler, P(None, "model")),
    )
    print(f"trainer on devices {trainer.device_ids}, sampler on {sampler.device_ids}")

    random = np.random.default_rng(0)
    weights = {
        "embed": random.standard_normal((VOCABULARY, WIDTH), np.float32),
        "unembed": np.zeros((WIDTH, VOCABULARY), np.float32),
    }
    weights = jax.device_put(weights, by_rows)
    sample = jax.jit(roll_out, out_shardings=NamedSharding(sampler, P()))
    update = jax.jit(reinforce, out_shardings=by_rows, donate_argnums=0)

    reward = 0.0
    for step in range(1, options.steps + 1):
        served = reshard(halve(weights), by_columns, donate=True)
        experience = sample(served, step)
        weights = update(weights, *reshard(experience, by_rows))
        if step == 1 or step % 10 == 0 or step == options.steps:
            reward = np.asarray(experience[2]).mean()
            print(f"step {step:3}  the sampler's mean reward {reward:.3f}", flush=True)
    print("the sampler has learned" if reward > 0.9 else "the sampler needs more --steps")


if __name__ == "__main__":
    main()
