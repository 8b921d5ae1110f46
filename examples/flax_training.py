"""A Flax NNX and Optax loop that Orbax checkpoints. Run it again, and it resumes.

    pip install flax pathwaysutils
    byways run --hosts 2 --devices 2 -- python examples/flax_training.py /tmp/run --steps 20
    byways run --hosts 2 --devices 2 -- python examples/flax_training.py /tmp/run --steps 40

With ENABLE_PATHWAYS_PERSISTENCE=1 the workers write and read the arrays themselves. The losses are
the same on local devices:

    JAX_NUM_CPU_DEVICES=4 python examples/flax_training.py /tmp/local --steps 40
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pathwaysutils
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

FEATURES, WIDTH, CLASSES, BATCH = 16, 96, 4, 96


class Classifier(nnx.Module):
    def __init__(self, rngs):
        def split(*axes):
            return nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)

        self.up = nnx.Linear(FEATURES, WIDTH, kernel_init=split(None, "devices"), rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.down = nnx.Linear(WIDTH, CLASSES, kernel_init=split("devices", None), rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(nnx.gelu(self.norm(self.up(x)))))


@nnx.jit
def create():
    model = Classifier(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x, labels):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def batch_at(step):
    """The label says which quarter of the features has the largest sum."""
    x = np.random.default_rng(step).standard_normal((BATCH, FEATURES), np.float32)
    return jax.device_put((x, x.reshape(BATCH, CLASSES, -1).sum(2).argmax(1)), P("devices"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for checkpoints")
    parser.add_argument("--steps", type=int, default=20, help="the step to stop at")
    options = parser.parse_args()

    pathwaysutils.initialize()
    jax.set_mesh(Mesh(np.array(jax.devices()), ("devices",), axis_types=(AxisType.Auto,)))
    trained = create()
    policy = ocp.CheckpointManagerOptions(save_interval_steps=5, max_to_keep=2)
    with ocp.CheckpointManager(options.folder.absolute(), options=policy) as manager:
        if done := manager.latest_step() or 0:
            restore = ocp.args.StandardRestore(nnx.state(trained))
            nnx.update(trained, manager.restore(done, args=restore))
            print(f"resumed after step {done}")
        for step in range(done + 1, options.steps + 1):
            loss = train_step(*trained, *batch_at(step))
            manager.save(step, args=ocp.args.StandardSave(nnx.state(trained)))
            print(f"step {step:4}  loss {loss:.6f}", flush=True)


if __name__ == "__main__":
    main()
