"""Llama's layers, and how its weights are sharded. The weights keep their published names."""

import functools
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Weights = dict[str, jax.Array]
AXIS = "model"
PROMPT_CHUNK = 32
"""A prompt is read this many tokens at a time, so that one program serves every length."""


class Rope(msgspec.Struct, frozen=True):
    """The settings of rotary position embeddings (RoPE), as `config.json` has them."""

    rope_type: Literal["default", "llama3"]
    rope_theta: float | None = None
    factor: float = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    original_max_position_embeddings: int = 8192


class Config(msgspec.Struct, frozen=True):
    """The fields of a model's `config.json` that matter here."""

    model_type: Literal["llama"]
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    tie_word_embeddings: bool = False
    eos_token_id: int | tuple[int, ...] = ()
    rope_theta: float = 10_000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def _split(mesh: Mesh, count: int) -> str | None:
    """The mesh axis to shard a dimension of size `count` on, or None if it does not divide."""
    return None if count % mesh.size else AXIS


def abstract_weights(config: Config, mesh: Mesh, dtype: Any) -> Weights:
    """The shape, dtype and sharding of each weight, by name.

    The attention heads, the MLP's inner dimension and the vocabulary are split across devices.
    """
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = (n * config.head_size for n in (config.num_attention_heads, config.key_heads))
    heads, mlp, words = (_split(mesh, n) for n in (config.key_heads, inner, config.vocab_size))

    def weight(shape: tuple[int, ...], *spec: str | None) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    layer = {
        "input_layernorm": weight((width,)),
        "self_attn.q_proj": weight((queries, width), heads),
        "self_attn.k_proj": weight((keys, width), heads),
        "self_attn.v_proj": weight((keys, width), heads),
        "self_attn.o_proj": weight((width, queries), None, heads),
        "post_attention_layernorm": weight((width,)),
        "mlp.gate_proj": weight((inner, width), mlp),
        "mlp.up_proj": weight((inner, width), mlp),
        "mlp.down_proj": weight((width, inner), None, mlp),
    }
    named = {"model.embed_tokens": weight((config.vocab_size, width), words)}
    for number in range(config.num_hidden_layers):
        named |= {f"model.layers.{number}.{name}": each for name, each in layer.items()}
    named["model.norm"] = weight((width,))
    if not config.tie_word_embeddings:
        named["lm_head"] = named["model.embed_tokens"]
    return {f"{name}.weight": each for name, each in named.items()}


def _frequencies(config: Config) -> np.ndarray:
    rope = config.rope_parameters or config.rope_scaling or Rope("default")
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    plain: np.ndarray = (rope.rope_theta or config.rope_theta) ** -exponents
    if rope.rope_type == "default":
        return plain
    # Llama 3 slows the slow rotations, keeps the fast ones, and blends those between.
    turns = rope.original_max_position_embeddings * plain / (2 * np.pi)
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return np.asarray(plain * (kept + (1 - kept) / rope.factor))


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    cos, sin, (a, b) = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None], jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
    """Causal grouped-query attention for the tokens at `positions`.

    `q` has the axes (token, head, feature), and `k` and `v` have (key head, position, feature).
    """
    grouped = q.reshape(len(q), len(k), -1, q.shape[-1]) * q.shape[-1] ** -0.5
    scores = jnp.einsum("thgf,hpf->hgtp", grouped, k).astype(np.float32)
    scores = jnp.where(jnp.arange(k.shape[1]) <= positions[:, None], scores, -jnp.inf)
    attended = jnp.einsum("hgtp,hpf->thgf", jax.nn.softmax(scores).astype(v.dtype), v)
    return attended.reshape(len(q), -1)


def _normalize(config: Config, scale: jax.Array, x: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(np.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + config.rms_norm_eps)).astype(x.dtype) * scale


def forward(
    config: Config, weights: Weights, tokens: jax.Array, start: Any = 0, caches: Any = None
) -> tuple[jax.Array, Any]:
    """Run the transformer on `tokens`, the first of which is at position `start`.

    Returns each token's final features, and the key-value `caches` with these tokens added.
    """
    positions = start + jnp.arange(len(tokens))
    angles, updated = positions[:, None] * _frequencies(config).astype(np.float32), []
    x = weights["model.embed_tokens.weight"][tokens]
    for number in range(config.num_hidden_layers):

        def of(name: str, number: int = number) -> jax.Array:
            return weights[f"model.layers.{number}.{name}.weight"]

        h = _normalize(config, of("input_layernorm"), x)
        q, k, v = (
            jnp.inner(h, of(f"self_attn.{part}_proj")).reshape(len(h), -1, config.head_size)
            for part in "qkv"
        )
        k, v = _rotate(k, angles).swapaxes(0, 1), v.swapaxes(0, 1)
        if caches is not None:
            k = jax.lax.dynamic_update_slice_in_dim(caches[number][0], k, start, 1)
            v = jax.lax.dynamic_update_slice_in_dim(caches[number][1], v, start, 1)
            updated.append((k, v))
        x += jnp.inner(_attend(_rotate(q, angles), k, v, positions), of("self_attn.o_proj"))
        h = _normalize(config, of("post_attention_layernorm"), x)
        h = jax.nn.silu(jnp.inner(h, of("mlp.gate_proj"))) * jnp.inner(h, of("mlp.up_proj"))
        x += jnp.inner(h, of("mlp.down_proj"))
    return _normalize(config, weights["model.norm.weight"], x), updated


def logits_of(weights: Weights, features: jax.Array) -> jax.Array:
    return jnp.inner(features, weights.get("lm_head.weight", weights["model.embed_tokens.weight"]))


class Decoder:
    """Generates text greedily, and reuses its key-value cache for a prompt's unchanged start."""

    def __init__(self, config: Config, weights: Weights, mesh: Mesh, context: int) -> None:
        whole = NamedSharding(mesh, P())
        by_head = NamedSharding(mesh, P(_split(mesh, config.key_heads)))
        shape = config.key_heads, context + PROMPT_CHUNK, config.head_size
        dtype = weights["model.norm.weight"].dtype

        @functools.partial(jax.jit, out_shardings=by_head)
        def empty_caches() -> Any:
            return [(jnp.zeros(shape, dtype),) * 2] * config.num_hidden_layers

        @functools.partial(jax.jit, donate_argnums=1, out_shardings=(by_head, whole, whole))
        def step(weights: Weights, caches: Any, tokens: Any, start: Any, last: Any = 0) -> Any:
            features, caches = forward(config, weights, tokens, start, caches)
            token = logits_of(weights, features[last]).argmax(keepdims=True)
            return caches, token, start + last + 1

        self._step, self.caches = functools.partial(step, weights), empty_caches()
        self._context = context
        self._cached: list[int] = []

    def continuation(self, prompt: list[int]) -> Iterator[int]:
        """Yields the tokens that follow `prompt`, until the context is full."""
        same = [a == b for a, b in zip(self._cached, prompt[:-1], strict=False)]
        known = [*same, False].index(False)
        del self._cached[known:]
        for at in range(known, len(prompt), PROMPT_CHUNK):
            chunk = prompt[at : at + PROMPT_CHUNK]
            padded = np.pad(np.array(chunk, np.int32), (0, PROMPT_CHUNK - len(chunk)))
            arguments = padded, np.int32(at), np.int32(len(chunk) - 1)
            self.caches, token, position = self._step(self.caches, *arguments)
            self._cached += chunk
        while len(self._cached) < self._context:
            # The devices work on the next token while this one is fetched and printed.
            self.caches, following, position = self._step(self.caches, token, position)
            self._cached.append(int(np.asarray(token)[0]))
            yield self._cached[-1]
            token = following
