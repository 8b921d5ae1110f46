"""The JAX programs of `byways check`. They use integer values, so results are exact everywhere."""

# mypy: allow-untyped-calls

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from byways.diagnosis.check.figures import Figures, Host, Measure, Quantity
from byways.diagnosis.check.verdicts import WrongError

_SIDE = 128
_SAMPLES = 3
_GROWTH = 8
_FIRST_BYTES = 1 << 20
_BUSY_SECONDS = 0.01, 0.25
_ODD = np.uint32(2654435761)  # Multiplying by this odd number mixes the bits.

Work = Callable[[], Any]


@functools.cache
def _devices() -> dict[int, Any]:
    return {device.id: device for device in jax.devices()}


def by_rows(ids: Sequence[int]) -> Any:
    """A sharding that gives each of these devices one index of the first axis."""
    mesh = jax.sharding.Mesh(np.array([_devices()[n] for n in ids]), ("device",))
    return jax.NamedSharding(mesh, jax.P("device"))


def random_integers(*shape: int) -> Any:
    return np.random.default_rng(0).integers(1 << 32, size=shape, dtype=np.uint32)


def expect(what: str, array: Any, expected: Any) -> None:
    """Raises, naming the devices, if `array` (sharded on its first axis) is not `expected`."""
    rows = (np.asarray(array) != expected).reshape(len(expected), -1).any(axis=1)
    if wrong := sorted({s.device.id for s in array.addressable_shards if rows[s.index[0]].any()}):
        raise WrongError(what, wrong)


def _best_time(work: Work, samples: int = _SAMPLES) -> float:
    best = math.inf
    for _ in range(samples):
        started = time.perf_counter()
        jax.block_until_ready(work())
        best = min(best, time.perf_counter() - started)
    return best


def _rate(prepare: Callable[[int], Work], first: int, most: int, round_trip: float) -> float:
    """Measures how many units of work, such as bytes, are done per second.

    `prepare(amount)` returns the work to time. The amount grows from `first` up to `most`, until
    the work takes long enough that a call's `round_trip` hardly counts.
    """
    shortest, longest = _BUSY_SECONDS
    enough, amount = min(max(shortest, 5 * round_trip), longest), min(first, most)
    while (seconds := _best_time(prepare(amount), 2)) < enough and amount < most:
        amount = min(amount * _GROWTH, most)
    return amount / seconds


def _stir(x: Any) -> Any:
    return (x ^ (x >> 15)) * _ODD


_stirred, _stirred_in_place = jax.jit(_stir), jax.jit(_stir, donate_argnums=0)


@jax.jit
def _squares(x: Any) -> list[Any]:
    narrowed = (x.astype(dtype) for dtype in (jnp.float32, jnp.bfloat16))
    return [jnp.matmul(y, y, preferred_element_type=jnp.float32) for y in narrowed]


@jax.jit
def _powers(x: Any, count: Any) -> Any:
    """Multiplies the matrix `x` by itself `count` times, to keep a device busy.

    Every element of `x` is 1 / its side, so the product neither overflows nor vanishes.
    """
    return jax.lax.fori_loop(0, count, lambda _, y: y @ x, x)


def try_host(host: Host, size: int) -> Figures:
    sharding, count = by_rows(host.devices), len(host.devices)
    values = random_integers(count, _SIDE, _SIDE)
    x = jax.device_put(values, sharding)
    expect("an upload", jax.device_put(x, may_alias=False), values)
    expect("integer arithmetic", _stirred(x), _stir(values))
    small = (values % 5).astype(np.float32) - 2
    for square in _squares(jax.device_put(small, sharding)):
        expect("a matrix product", square, small @ small)
    if count > 1:
        moved = jax.device_put(x, by_rows(host.devices[1:] + host.devices[:1]))
        expect("a copy between devices", moved, values)
    alias = jax.device_put(x, sharding, may_alias=False)
    expect("a donation", _stirred_in_place(_stirred_in_place(x)), _stir(_stir(values)))
    expect("a donated array's copy", alias, values)

    call = _best_time(lambda: _stirred(alias), 2 * _SAMPLES)
    side = max(_SIDE, math.isqrt(size // 64) // _SIDE * _SIDE)
    matrix = jnp.full((count, side, side), 1 / side, jnp.float32, device=sharding)
    speed = 2 * side**3 * _rate(lambda n: lambda: _powers(matrix, n), 1, 1 << 20, call)
    return {Measure(Quantity.CALL, (host,)): call, Measure(Quantity.SPEED, (host,)): speed}


def _first_device(host: Host) -> Any:
    return _devices()[host.devices[0]]


def try_head_link(head: Host, host: Host, size: int) -> Figures:
    """Tests and measures uploads to `host` and fetches from it, which pass through the head."""
    sharding, values = by_rows(host.devices[:1]), random_integers(1, size // 4)
    expect("an upload and a fetch", jax.device_put(values, sharding), values)

    def uploading(count: int) -> Work:
        return lambda: jax.device_put(values[:, : count // 4], sharding)

    def fetching(count: int) -> Work:
        x = uploading(count)().block_until_ready()
        return lambda: np.asarray(jax.device_put(x, may_alias=False))  # JAX keeps what it fetched.

    round_trip = _best_time(uploading(4), 2 * _SAMPLES)
    return {
        Measure(Quantity.BANDWIDTH, (head, host)): _rate(uploading, _FIRST_BYTES, size, round_trip),
        Measure(Quantity.BANDWIDTH, (host, head)): _rate(fetching, _FIRST_BYTES, size, round_trip),
        Measure(Quantity.LATENCY, (head, host)): round_trip / 2,
    }


@functools.partial(jax.jit, static_argnums=1)
def _pattern(seed: Any, length: int) -> Any:
    return _stir(_stir(jnp.arange(length, dtype=jnp.uint32) + seed))


@jax.jit
def _differs(x: Any, seed: Any) -> Any:
    return (x != _pattern(seed, len(x))).any()


def _send(sender: Host, receiver: Host, size: int, round_trip: float) -> Figures:
    """Tests and measures transfers from `sender` to `receiver`.

    The devices make and check the data themselves, so that it crosses no other link.
    """
    source, target = _first_device(sender), _first_device(receiver)
    seed = jax.device_put(np.uint32(source.id), source)

    def sending(count: int) -> Work:
        x = _pattern(seed, count // 4)
        if _differs(jax.device_put(x, target), np.uint32(source.id)):
            raise WrongError(f"a transfer from device {source.id}", [target.id])
        return lambda: jax.device_put(x, target)

    rate = _rate(sending, _FIRST_BYTES, size, round_trip)
    return {Measure(Quantity.BANDWIDTH, (sender, receiver)): rate}


def try_link(first: Host, second: Host, size: int) -> Figures:
    there_and_back = [_first_device(second), _first_device(first)]
    ball = jax.device_put(np.uint32(0), _first_device(first))

    def bouncing(hops: int) -> Work:
        return lambda: functools.reduce(jax.device_put, there_and_back * (hops // 2), ball)

    round_trip = _best_time(lambda: jax.device_put(ball, may_alias=False))
    latency = 1 / _rate(bouncing, 8, 512, round_trip)
    figures = _send(first, second, size, round_trip) | _send(second, first, size, round_trip)
    return figures | {Measure(Quantity.LATENCY, (first, second)): latency}


def try_collectives(hosts: tuple[Host, ...], groups: list[list[int]], size: int) -> Figures:
    """Checks the results of five kinds of collective, and returns the measured all-reduce rate.

    Each of the equally large `groups` lists device ids that run a collective together. `hosts`
    labels the result, and `size` is the most bytes to reduce on each device.
    """
    count, members = len(groups), len(groups[0])
    devices = np.array([[_devices()[n] for n in group] for group in groups])
    mesh = jax.sharding.Mesh(devices, ("group", "member"))
    spec = jax.P(("group", "member"))
    sharding = jax.NamedSharding(mesh, spec)

    def on_each(function: Callable[[Any], Any]) -> Any:
        return jax.jit(
            jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        )

    def collectives(x: Any) -> dict[str, Any]:
        ring = [(n, (n + 1) % members) for n in range(members)]
        return {
            "an all-reduce": jax.lax.psum(x, "member"),
            "an all-gather": jax.lax.all_gather(x[0, 0], "member")[None],
            "a reduce-scatter": jax.lax.psum_scatter(x, "member", scatter_dimension=1, tiled=True),
            "an all-to-all": jax.lax.all_to_all(x, "member", 1, 1, tiled=True),
            "a permutation": jax.lax.ppermute(x, "member", ring),
        }

    values = random_integers(count, members, members)
    sums = values.sum(axis=1, dtype=np.uint32)
    expected = {
        "an all-reduce": sums.repeat(members, axis=0),
        "an all-gather": values[:, :, 0].repeat(members, axis=0),
        "a reduce-scatter": sums,
        "an all-to-all": values.transpose(0, 2, 1),
        "a permutation": np.roll(values, 1, axis=1),
    }
    small, program = jax.device_put(values.reshape(-1, members), sharding), on_each(collectives)
    for what, result in program(small).items():
        expect(what, result, expected[what].reshape(result.shape))

    reduce = on_each(lambda x: jax.lax.psum(x, "member"))

    def reducing(count: int) -> Work:
        large = jnp.ones((devices.size, count // 4), jnp.float32, device=sharding)
        return lambda: reduce(large)

    rate = _rate(reducing, _FIRST_BYTES, size, _best_time(lambda: program(small)))
    return {Measure(Quantity.ALL_REDUCE, hosts): rate}
