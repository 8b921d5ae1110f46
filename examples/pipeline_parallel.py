"""Train a model that is cut into stages, one on each slice, with a different program on each.

    byways run --slices 2 --hosts 2 -- python examples/pipeline_parallel.py

The loop below only enqueues work. Stages then run at the same time, each on another microbatch,
and activations and gradients go straight from slice to slice.
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from train_transformer import register_backend

WIDTH, LAYERS_PER_STAGE, ROWS_PER_DEVICE = 64, 2, 16
LEARNING_RATE = 0.3


def stage_devices():
    """A stage for each slice. With a single slice, one for each half of it."""
    devices = jax.devices()
    by_slice = itertools.groupby(devices, lambda device: getattr(device, "slice_index", 0))
    groups = [list(group) for _, group in by_slice]
    half = max(len(devices) // 2, 1)
    return groups if len(groups) > 1 else [devices[:half], devices[-half:]]


def layers(weights, x):
    for weight in weights:
        x += jnp.tanh(x @ weight)
    return x


def error(prediction, target):
    return jnp.mean((prediction - target) ** 2)


forward = jax.jit(layers)
error_and_gradient = jax.jit(jax.value_and_grad(error))


@functools.partial(jax.jit, donate_argnums=1)
def backward(weights, total, x, gradient):
    """Computes the activations again, so that a stage keeps only its input meanwhile."""
    by_weights, by_input = jax.vjp(layers, weights, x)[1](gradient)
    return jax.tree.map(jnp.add, total, by_weights), by_input


@functools.partial(jax.jit, donate_argnums=(0, 1))
def descend(weights, total, microbatches):
    weights = jax.tree.map(lambda w, g: w - LEARNING_RATE * g / microbatches, weights, total)
    return weights, jax.tree.map(lambda g: g * 0, total)


class Stage:
    """Its devices each hold all of its weights, and share out the rows of a microbatch."""

    def __init__(self, devices, weights):
        mesh = Mesh(devices, "data")
        self.rows = NamedSharding(mesh, P("data"))
        zeros = jax.tree.map(np.zeros_like, weights)
        self.weights, self.total = jax.device_put((weights, zeros), NamedSharding(mesh, P()))


def train_step(stages, inputs, targets):
    """GPipe's schedule: every microbatch forward, then every microbatch backward."""
    stashed, losses = [], []
    for x, target in zip(inputs, targets, strict=True):
        stage_inputs = []
        for stage in stages:
            stage_inputs.append(jax.device_put(x, stage.rows))
            x = forward(stage.weights, stage_inputs[-1])
        loss, gradient = error_and_gradient(x, jax.device_put(target, stages[-1].rows))
        stashed.append((stage_inputs, gradient))
        losses.append(loss)
    for stage_inputs, gradient in stashed:
        for stage, x in zip(stages[::-1], stage_inputs[::-1], strict=True):
            gradient = jax.device_put(gradient, stage.rows)
            stage.total, gradient = backward(stage.weights, stage.total, x, gradient)
    for stage in stages:
        stage.weights, stage.total = descend(stage.weights, stage.total, len(inputs))
    return losses


@jax.jit
def reference_step(weights, x, target):
    loss, grads = jax.value_and_grad(lambda w: error(layers(w, x), target))(weights)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, grads), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--microbatches", type=int, default=4)
    options = parser.parse_args()

    register_backend()
    groups, random = stage_devices(), np.random.default_rng(0)
    shape = len(groups), LAYERS_PER_STAGE, WIDTH, WIDTH
    weights = random.standard_normal(shape, np.float32) / WIDTH
    teacher = random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    stages = [Stage(devices, list(own)) for devices, own in zip(groups, weights, strict=True)]
    print(f"{len(stages)} stages on devices {[[d.id for d in group] for group in groups]}")

    whole = list(weights.reshape(-1, WIDTH, WIDTH))
    rows = ROWS_PER_DEVICE * np.lcm.reduce([len(group) for group in groups])
    for step in range(1, options.steps + 1):
        inputs = random.standard_normal((options.microbatches, rows, WIDTH), np.float32)
        targets = inputs + np.tanh(inputs @ teacher)
        losses = train_step(stages, inputs, targets)
        whole, expected = reference_step(whole, inputs, targets)
        if step == 1 or step % 5 == 0 or step == options.steps:
            loss = np.mean(jax.device_get(losses))
            print(f"step {step:3}  loss {loss:.6f}  on one device {expected:.6f}", flush=True)
            np.testing.assert_allclose(loss, expected, rtol=1e-4)
    print("the pipeline matches one device")


if __name__ == "__main__":
    main()
