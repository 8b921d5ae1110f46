"""The Llama example's model, on Byways or under `jax.distributed`.

python real_model.py FOLDER decode|byways|orbax|safetensors    prints JSON, as workloads.py does
"""

import itertools
import json
import sys
import time
from pathlib import Path

import jax
import numpy as np

from byways.client.weights import load_safetensors
from byways.examples.llama import files, model
from turns import SAMPLES, give_way
from workloads import connect, counter, reduce_and_add

TOKENS = 16


def with_orbax():
    import orbax.checkpoint.experimental.v1 as ocp

    def load(folder, like):
        context = ocp.Context()
        context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS
        with context:
            return ocp.load(folder, like)

    return load


def with_safetensors():
    from safetensors import safe_open

    def one(part, like):
        return jax.make_array_from_callback(
            like.shape, like.sharding, lambda index: part[index].astype(like.dtype)
        )

    def load(folder, like):
        with safe_open(folder / "model.safetensors", "np") as file:
            return {name: one(file.get_slice(name), each) for name, each in like.items()}

    return load


def first_load(load, folder, like):
    """A program loads its weights once, so only a process's first load counts."""
    meet, x = counter(reduce_and_add)
    meet(x).block_until_ready()
    began = time.perf_counter()
    weights = jax.block_until_ready(load(folder, like))
    meet(x).block_until_ready()  # Every host has finished.
    seconds = time.perf_counter() - began
    total = jax.jit(lambda tree: sum(abs(leaf).sum() for leaf in tree))(list(weights.values())[:20])
    return {"load": [seconds], "sum": total.item()}


def decode(folder, config, mesh, like):
    decoder = model.Decoder(config, load_safetensors(folder, like), mesh, 1024)
    question = {"role": "user", "content": "Tell a long story about a road."}
    stream = decoder.continuation(files.Tokenizer(folder).encode_chat([question]))
    times, tokens = [], list(itertools.islice(stream, 4))
    for _ in range(SAMPLES):
        jax.block_until_ready(decoder.caches[-1])  # Nothing may run during another side's turn.
        give_way()
        began = time.perf_counter()
        tokens += itertools.islice(stream, TOKENS)
        jax.block_until_ready(decoder.caches[-1])
        times.append((time.perf_counter() - began) / TOKENS)
    return {"decode": times, "tokens": " ".join(map(str, tokens))}


def main(folder, work):
    folder = Path(folder)
    config, mesh = files.read_config(folder), jax.sharding.Mesh(jax.devices(), (model.AXIS,))
    like = model.abstract_weights(config, mesh, np.float32)
    if work == "decode":
        return decode(folder, config, mesh, like)
    loaders = {"byways": lambda: load_safetensors, "orbax": with_orbax}
    return first_load(loaders.get(work, with_safetensors)(), folder, like)


if __name__ == "__main__":
    connect()
    print(json.dumps(main(*sys.argv[1:])))
