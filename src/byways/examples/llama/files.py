"""Finds, reads and saves a model's files: its configuration, tokenizer and chat template."""

import datetime
import json
import shutil
import sys
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
import jax
import jinja2.sandbox
import msgspec
import safetensors.numpy
import tokenizers

from byways.examples.llama.model import Config, Weights

_SETTINGS = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
FILES = [*_SETTINGS, "model*.safetensors", "model.safetensors.index.json"]


def find_model(name: str) -> Path:
    """The folder of that name, or else a copy of that model from the Hugging Face Hub."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    except Exception as error:
        sys.exit(f"{name} is no folder, and the Hugging Face Hub did not give it: {error}")


def read_config(folder: Path) -> Config:
    try:
        return msgspec.convert(json.loads((folder / "config.json").read_bytes()), Config)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        sys.exit(f"{folder}/config.json is not that of a Llama which this example runs: {error}")


def save_model(weights: Weights, original: Path, folder: Path) -> None:
    for name in _SETTINGS:
        if (original / name).exists():
            shutil.copyfile(original / name, folder / name)
    values = jax.device_get(weights)
    safetensors.numpy.save_file(values, folder / "model.safetensors", {"format": "pt"})


class Tokenizer:
    """Converts between text and a model's tokens, and applies the model's chat template."""

    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
            settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        except Exception as error:
            sys.exit(f"cannot read tokenizer.json and tokenizer_config.json in {folder}: {error}")
        own_file = folder / "chat_template.jinja"
        self._template = (
            own_file.read_text("utf-8-sig") if own_file.exists() else settings.get("chat_template")
        )
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token")
            if (token := settings.get(name))
        }
        self.end = self._tokenizer.token_to_id(self._special.get("eos_token", ""))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """Encodes a chat as a prompt. Without a chat template, only the last message is used."""
        if not isinstance(self._template, str):
            return self.encode(messages[-1]["content"])
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        text = jinja.from_string(self._template).render(
            messages=messages,
            add_generation_prompt=True,
            strftime_now=datetime.date.today().strftime,
            raise_exception=_refuse,
            **self._special,
        )
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def _refuse(message: Any) -> NoReturn:
    sys.exit(f"the model's chat template refuses these messages: {message}")
