"""Continue a text with GPT-2, token by token, with its weights and its cache sharded across hosts.

    pip install huggingface_hub safetensors tokenizers
    byways run --hosts 2 --devices 2 -- python examples/gpt2_decode.py "Once upon a time"

This is plain JAX, and gives the same text on local devices:

    JAX_NUM_CPU_DEVICES=4 python examples/gpt2_decode.py "Once upon a time"
"""

import argparse
import functools
import json
import sys
import time
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tokenizers import Tokenizer

from train_transformer import register_backend

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# Each device has some heads, some of the MLP and some of the vocabulary. All have the rest.
SPECS = {
    "wte.weight": P("model"),
    "attn.c_attn.weight": P(None, None, "model"),
    "attn.c_attn.bias": P(None, "model"),
    "attn.c_proj.weight": P("model"),
    "mlp.c_fc.weight": P(None, "model"),
    "mlp.c_fc.bias": P("model"),
    "mlp.c_proj.weight": P("model"),
}
CACHE_SPEC = P(None, None, "model")  # Keys or values, position, head, feature.


def find_model(name):
    """The folder of that name, or else a copy of that model from the Hugging Face Hub."""
    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
        except Exception as error:
            sys.exit(f"{name} is no folder, and the Hugging Face Hub did not give it: {error}")
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        sys.exit(f"{name} lacks {', '.join(missing)}")
    return folder


def load_weights(folder, config, mesh):
    weights = {}
    for name, value in safetensors.numpy.load_file(folder / "model.safetensors").items():
        name = name.removeprefix("transformer.")
        if not name.endswith((".weight", ".bias")) or name.endswith(".attn.bias"):
            continue  # Those are causal masks.
        if ".c_attn." in name:
            value = value.reshape(*value.shape[:-1], 3, config["n_head"], -1)
        elif name == "wte.weight":
            value = np.pad(value, [(0, -len(value) % mesh.size), (0, 0)])
        spec = next((spec for end, spec in SPECS.items() if name.endswith(end)), P())
        weights[name] = jax.device_put(np.asarray(value, np.float32), NamedSharding(mesh, spec))
    return weights


def forward(config, weights, caches, tokens, start):
    """Reads `tokens`, which begin at position `start`. Returns the logits of the one after."""

    def normalize(name, x):
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"], algorithm="stable")
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(name, x):
        return jnp.tensordot(x, weights[f"{name}.weight"], 1) + weights[f"{name}.bias"]

    positions = start + jnp.arange(len(tokens))
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    updated = []
    for layer, cache in enumerate(caches):
        h = f"h.{layer}"
        projected = linear(f"{h}.attn.c_attn", normalize(f"{h}.ln_1", x)).swapaxes(0, 1)
        cache = jax.lax.dynamic_update_slice_in_dim(cache, projected[1:], start, axis=1)
        updated.append(cache)
        visible = jnp.arange(cache.shape[1]) <= positions[:, None]
        attended = jax.nn.dot_product_attention(projected[0], cache[0], cache[1], mask=visible)
        x += linear(f"{h}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"{h}.mlp.c_fc", normalize(f"{h}.ln_2", x)))
        x += linear(f"{h}.mlp.c_proj", hidden)
    return (weights["wte.weight"] @ normalize("ln_f", x[-1]))[: config["vocab_size"]], updated


def decode(config, weights, mesh, prompt, count):
    """Yields the likeliest next token and the logits behind it, `count` times."""
    whole, by_head = NamedSharding(mesh, P()), NamedSharding(mesh, CACHE_SPEC)

    @functools.partial(jax.jit, donate_argnums=1, out_shardings=(by_head, whole, whole, whole))
    def step(weights, caches, tokens, start):
        logits, caches = forward(config, weights, caches, tokens, start)
        return caches, logits.argmax(keepdims=True), start + len(tokens), logits

    heads = config["n_head"]
    shape = 2, len(prompt) + count, heads, config["n_embd"] // heads
    caches = [jnp.zeros(shape, device=by_head) for _ in range(config["n_layer"])]
    tokens, start = jax.device_put((np.array(prompt, np.int32), np.int32(0)), whole)
    for _ in range(count):
        caches, tokens, start, logits = step(weights, caches, tokens, start)
        yield tokens.item(), logits


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="The quickest way across the mountains is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add")
    parser.add_argument("--logits", type=Path, help="a .npy file for the logits of every step")
    options = parser.parse_args()

    folder = find_model(options.model)
    config = json.loads((folder / "config.json").read_text())
    if (config.get("model_type"), config.get("activation_function")) != ("gpt2", "gelu_new"):
        parser.error(f"{options.model} is not a GPT-2 model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    prompt, limit = list(tokenizer.encode(options.prompt).ids), config["n_positions"]
    if not prompt or not 0 < options.tokens <= limit - len(prompt):
        parser.error(f"the prompt and --tokens need 1 token each, and at most {limit} together")

    register_backend()
    count = max(n for n in range(1, jax.device_count() + 1) if config["n_head"] % n == 0)
    mesh = Mesh(np.array(jax.devices()[:count]), ("model",))
    weights = load_weights(folder, config, mesh)
    print(f"{config['n_head']} heads on {count} of {jax.device_count()} devices\n")

    tokens, history, times, shown = list(prompt), [], [], 0
    for token, logits in decode(config, weights, mesh, prompt, options.tokens):
        tokens.append(token)
        times.append(time.perf_counter())
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # A token may end within a character.
        print(text[shown:], end="", flush=True)
        shown = len(text)
        if options.logits:
            history.append(logits)
    print()
    if len(times) > 2:  # The first two steps compile.
        print(f"\n{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s")
    if options.logits:
        np.save(options.logits, jax.device_get(history))


if __name__ == "__main__":
    main()
