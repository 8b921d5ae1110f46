"""Train a small transformer on Python's own library sources, data- and tensor-parallel.

    byways run --slices 2 --hosts 2 -- python examples/train_transformer.py

This is plain JAX, and gives the same losses on local devices:

    JAX_NUM_CPU_DEVICES=4 python examples/train_transformer.py
"""

import argparse
import contextlib
import importlib
import math
import os
import sysconfig
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VOCABULARY, CONTEXT, HEADS, BATCH = 128, 64, 4, 24
LEARNING_RATE = 3e-3


def register_backend():
    """Before 0.12, jax gets its proxy backend from pathwaysutils, or else from Byways' plugin."""
    if "proxy" in os.environ.get("JAX_PLATFORMS", "") and jax.__version_info__ < (0, 12):
        with contextlib.suppress(ImportError):
            importlib.import_module("pathwaysutils").initialize()


def read_text():
    library = Path(sysconfig.get_path("stdlib"))
    names = ["argparse", "calendar", "dataclasses", "functools", "inspect", "shutil", "tempfile"]
    text = b"".join((library / f"{name}.py").read_bytes() for name in names)
    return np.minimum(np.frombuffer(text, np.uint8), VOCABULARY - 1).astype(np.int32)


def batch_at(text, step):
    starts = np.random.default_rng(step).integers(len(text) - CONTEXT - 1, size=BATCH)
    return np.stack([text[start : start + CONTEXT + 1] for start in starts])


def make_mesh(devices):
    """Data-parallel across slices and tensor-parallel within them. One slice is cut in two."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    model = math.gcd(max(len(devices) // max(slices, 2), 1), HEADS)
    return Mesh(np.array(devices).reshape(-1, model), ("data", "model"))


def initial_state(layers, width):
    """Parameters, and Adam's two moments and step count."""
    random = np.random.default_rng(0)

    def matrix(rows, columns):
        return (random.standard_normal((rows, columns)) / rows**0.5).astype(np.float32)

    def layer():
        attention = {name: matrix(width, width) for name in ("query", "key", "value", "mix")}
        norms = {name: np.ones(width, np.float32) for name in ("norm1", "norm2")}
        return (
            attention | norms | {"up": matrix(width, 4 * width), "down": matrix(4 * width, width)}
        )

    params = {
        "embed": matrix(VOCABULARY, width),
        "position": matrix(CONTEXT, width),
        "layers": [layer() for _ in range(layers)],
        "unembed": matrix(width, VOCABULARY) / 4,
    }
    zeros = jax.tree.map(np.zeros_like, params)
    return {"params": params, "mean": zeros, "variance": zeros, "step": np.int32(0)}


def state_shardings(state, mesh):
    """Megatron's split: columns going into a block, rows coming out."""
    specs = dict.fromkeys(("query", "key", "value", "up"), P(None, "model"))
    specs |= dict.fromkeys(("mix", "down"), P("model", None))
    return jax.tree.map_with_path(
        lambda path, _: NamedSharding(mesh, specs.get(path[-1].key, P())), state
    )


def batch_sharding(mesh):
    return NamedSharding(mesh, P() if BATCH % mesh.shape["data"] else P("data"))


def normalize(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def loss_of(params, tokens):
    x = params["embed"][tokens[:, :-1]] + params["position"]
    for layer in params["layers"]:
        h = normalize(x) * layer["norm1"]
        q, k, v = (
            (h @ layer[name]).reshape(*h.shape[:2], HEADS, -1) for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += attended.reshape(x.shape) @ layer["mix"]
        x += jax.nn.gelu(normalize(x) * layer["norm2"] @ layer["up"]) @ layer["down"]
    odds = jax.nn.log_softmax(normalize(x) @ params["unembed"])
    return -jnp.take_along_axis(odds, tokens[:, 1:, None], -1).mean()


def train_step(state, tokens):
    loss, grads = jax.value_and_grad(loss_of)(state["params"], tokens)
    step = state["step"] + 1
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["mean"], grads)
    variance = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, state["variance"], grads)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    params = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-6), state["params"], mean, variance
    )
    return {"params": params, "mean": mean, "variance": variance, "step": step}, loss


def compile_step(state, mesh):
    shardings = state_shardings(state, mesh), NamedSharding(mesh, P())
    return jax.jit(train_step, out_shardings=shardings, donate_argnums=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()

    register_backend()
    text, mesh = read_text(), make_mesh(jax.devices())
    state = initial_state(options.layers, options.width)
    size = sum(param.size for param in jax.tree.leaves(state["params"]))
    print(f"{size:,} parameters, {len(text):,} characters, mesh {dict(mesh.shape)}", flush=True)
    step = compile_step(state, mesh)
    state = jax.device_put(state, state_shardings(state, mesh))
    started = time.monotonic()
    for index in range(options.steps):
        state, loss = step(state, jax.device_put(batch_at(text, index), batch_sharding(mesh)))
        if index < 5 or (index + 1) % 5 == 0 or index + 1 == options.steps:
            print(
                f"step {index + 1:4}  loss {loss:.6f}  {time.monotonic() - started:5.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
