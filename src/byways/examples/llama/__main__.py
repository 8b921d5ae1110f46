"""Chat with a model of the Llama family, or fine-tune it, sharded across all hosts.

    byways run --hosts 2 -- python -m byways.examples.llama "Why is the sky blue?"
    byways run --hosts 2 -- python -m byways.examples.llama --fine-tune book.txt --save tuned

With no message, it reads one from each line that you type. It needs the `examples` extra. Without
`byways run`, it gives the same answers on local devices.
"""

import argparse
import functools
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import byways

try:
    import optax  # type: ignore[import-untyped]

    from byways.examples.llama import files, model
except ModuleNotFoundError as missing:
    sys.exit(f"this example needs {missing.name}: pip install '.[examples]' in a clone of Byways")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def typed_lines() -> Iterator[str]:
    while True:
        try:
            if line := input("> " * sys.stdin.isatty()).strip():
                yield line
        except EOFError:
            return


def chat(
    decoder: model.Decoder,
    tokenizer: files.Tokenizer,
    ends: set[int | None],
    questions: Iterable[str],
    options: argparse.Namespace,
) -> None:
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.encode_chat(messages)
        if not 0 < len(prompt) < options.context:
            sys.exit(f"the chat has {len(prompt)} tokens, and --context is {options.context}")
        answer, times, shown = [], [], ""
        for token in itertools.islice(decoder.continuation(prompt), options.tokens):
            if token in ends:
                break
            answer.append(token)
            times.append(time.perf_counter())
            text = tokenizer.decode(answer).rstrip("\ufffd")  # A token may end within a character.
            print(text[len(shown) :], end="", flush=True)
            shown = text
        print(flush=True)
        messages.append({"role": "assistant", "content": shown})
        if len(times) > 2:
            speed = (len(times) - 2) / (times[-1] - times[1])
            print(f"({len(times)} tokens, {speed:.1f} a second)", file=sys.stderr)


def fine_tune(
    config: model.Config, weights: model.Weights, text: np.ndarray, options: argparse.Namespace
) -> model.Weights:
    """Train on the tokens `text`, one random window in each step, and return the new weights."""
    optimizer, size = optax.adamw(options.learning_rate), min(options.window + 1, len(text))
    state = optimizer.init(weights)

    def loss_of(weights: model.Weights, tokens: jax.Array) -> Any:
        logits = model.logits_of(weights, model.forward(config, weights, tokens[:-1])[0])
        losses = optax.softmax_cross_entropy_with_integer_labels
        return losses(logits.astype(np.float32), tokens[1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: model.Weights, state: Any, tokens: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
        updates, state = optimizer.update(gradients, state, weights)
        updated = optax.apply_updates(weights, updates)
        return jax.lax.with_sharding_constraint(updated, shardings), state, loss

    shardings = {name: each.sharding for name, each in weights.items()}
    starts = np.random.default_rng(0).integers(len(text) - size + 1, size=options.steps)
    for number, start in enumerate(starts, 1):
        weights, state, loss = step(weights, state, text[start : start + size])
        print(f"step {number:4}  loss {float(loss):.6f}", flush=True)
    return weights


def read_options() -> argparse.Namespace:
    def count(text: str) -> int:
        if not text.isdecimal() or not int(text):
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
        return int(text)

    parser = argparse.ArgumentParser(
        "python -m byways.examples.llama",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("messages", nargs="*", metavar="MESSAGE", help="each is one turn of the chat")
    add("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    add("--dtype", default="float32", choices=["float32", "bfloat16"])
    add("--upload", action="store_true", help="for workers that cannot see the model's folder")
    add("--tokens", type=count, default=200, help="the most in one answer")
    add("--context", type=count, default=1024, help="the most tokens in the whole chat")
    add("--fine-tune", type=Path, metavar="FILE", help="first train on this text, in UTF-8")
    add("--steps", type=count, default=20)
    add("--window", type=count, default=128, help="the tokens in each step of training")
    add("--learning-rate", type=float, default=1e-4)
    add("--save", type=Path, metavar="FOLDER", help="a new folder for the tuned model")
    options = parser.parse_args()
    if options.save and not options.fine_tune:
        parser.error("--save needs --fine-tune")
    return options


def training_text(path: Path, tokenizer: files.Tokenizer) -> np.ndarray:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"--fine-tune needs a text file in UTF-8, and {path} is not one: {error}")
    if "\0" in text or len(tokens := tokenizer.encode(text)) < 2:
        sys.exit(f"--fine-tune needs some words in UTF-8, and {path} has none")
    return np.array(tokens, np.int32)


def main() -> None:
    options = read_options()
    folder = files.find_model(options.model)
    config, tokenizer = files.read_config(folder), files.Tokenizer(folder)
    options.context = min(options.context, config.max_position_embeddings)
    text = training_text(options.fine_tune, tokenizer) if options.fine_tune else None
    if options.save:  # Before training, so that a bad path loses no work.
        options.save.mkdir(parents=True, exist_ok=True)
        if any(options.save.iterdir()):
            sys.exit(f"{options.save} is not empty: give --save a new folder")

    mesh = jax.sharding.Mesh(np.array(jax.devices()), (model.AXIS,))
    like = model.abstract_weights(config, mesh, options.dtype)
    weights = byways.load_safetensors(folder, like, upload=options.upload)
    total = sum(each.size for each in like.values())
    own = sum(np.prod(each.sharding.shard_shape(each.shape)) for each in like.values())
    print(f"{total:,} parameters, {own:,} on each of {mesh.size} devices", file=sys.stderr)

    if text is not None:
        weights = fine_tune(config, weights, text, options)
        if options.save:
            files.save_model(weights, folder, options.save)
    if options.messages or not options.save:
        decoder = model.Decoder(config, weights, mesh, options.context)
        ends = {*np.ravel(config.eos_token_id).tolist(), tokenizer.end}
        chat(decoder, tokenizer, ends, options.messages or typed_lines(), options)


if __name__ == "__main__":
    try:
        main()
    except (byways.BywaysError, OSError) as error:
        sys.exit(str(error))
