"""The programs that are timed. The same code runs on Byways and under `jax.distributed`.

python workloads.py NAME...    prints, as JSON, samples of the seconds that each call took
"""

import functools
import json
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import train_transformer as model
from byways.base import process
from turns import SAMPLES, TURNS_VARIABLE, give_way

MIB = 1 << 20
DECODE_SECONDS = 0.002


def connect():
    process.end_with_parent()
    model.register_backend()
    if "CONTROLLER" in os.environ:
        port, processes, rank = map(int, os.environ["CONTROLLER"].split())
        for name in [name for name in os.environ if name.startswith("IFRT_PROXY_")]:
            del os.environ[name]  # JAX takes it for a web proxy, and warns.
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            processes,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        if TURNS_VARIABLE in os.environ:
            from jax.experimental import multihost_utils

            # The first process coordinates the others, so it must not give way while they start.
            multihost_utils.sync_global_devices("started")


def place(value, sharding):
    """Unlike `device_put`, this does not make controllers compare their copies."""
    return jax.make_array_from_callback(np.shape(value), sharding, np.asarray(value).__getitem__)


def chained(step, state, calls, samples=SAMPLES):
    """Returns the samples and the final state. The first batch of calls warms up."""
    times = []
    jax.block_until_ready(state)  # gRPC gives up on a connection that is stopped while it opens.
    for _ in range(samples + 1):
        give_way()
        started = time.perf_counter()
        for _ in range(calls):
            state = step(state)
        jax.block_until_ready(state)
        times.append((time.perf_counter() - started) / calls)
    return times[1:], state


def timed(action, samples=SAMPLES):
    return chained(lambda _: action(), None, 1, samples)[0]


def counter(body):
    """A program that applies `body` to a scalar on every device, and its first argument."""
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x")
    step = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    return step, place(np.zeros(jax.device_count(), np.int32), jax.NamedSharding(mesh, spec))


def counted(body, each, calls, samples=SAMPLES):
    """Time `body`, which adds `each`, and check that it did."""
    times, x = chained(*counter(body), calls, samples)
    assert x.addressable_data(0).item() == each * calls * (samples + 1)
    return times


def reduce_and_add(x):
    return jax.lax.psum(x, "x") // jax.device_count() + 1


def op_by_op():
    return {"op_by_op": counted(reduce_and_add, 1, 1500)}


def fused():
    def body(x):
        for _ in range(128):
            x = reduce_and_add(x)
        return x

    return {"fused": counted(body, 128, 25)}


def spin(x, rounds):
    """Work that cannot be optimized away, and is 0."""
    values = jax.lax.fori_loop(0, rounds, lambda _, v: jnp.sin(v), jnp.full(16, x[0], np.float32))
    return (values.sum() > 1e30).astype(np.int32)


def calibrate():
    rounds, work = 100_000, jax.jit(spin, static_argnums=1)
    return {"seconds": min(timed(lambda: work(np.ones(1, np.int32), rounds))) / rounds}


def parity(seconds_per_round, *milliseconds):
    results = {}
    for ms in map(float, milliseconds):
        rounds = round(ms / 1e3 / float(seconds_per_round))
        results[f"parity {ms:g}"] = counted(
            lambda x, rounds=rounds: reduce_and_add(x + spin(x, rounds)),
            1,
            max(round(200 / (ms + 0.3)), 3),
            SAMPLES // 2,
        )
    return results


def decode(seconds_per_round, calls=100):
    """Each call takes the token that the last one gave, by way of NumPy."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    rounds, tokens = round(DECODE_SECONDS / float(seconds_per_round)), []

    def body(cache, token):
        cache = cache + spin(token, rounds)
        return cache + 1, jax.lax.psum(token - cache[:1], "x") // jax.device_count() + cache[:1] + 1

    specs = jax.P("x"), jax.P()
    step = jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False),
        donate_argnums=0,
    )

    def advance(cache):
        cache, token = step(cache, tokens[-1])
        tokens.append(np.asarray(token))
        return cache

    tokens.append(np.zeros(1, np.int32))
    cache = place(np.zeros(256 * jax.device_count(), np.int32), jax.NamedSharding(mesh, specs[0]))
    times, _ = chained(advance, cache, calls)
    assert np.array_equal(np.concatenate(tokens), np.arange(calls * (SAMPLES + 1) + 1))
    return {"decode": times}


def decode_argmax(calls=100):
    """A matrix that is split by rows, times a vector made from the last token, and its `argmax`."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    rows, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
    values = np.random.default_rng(0).integers(-8, 8, (4096, 1024)).astype(np.float32)

    def choose(xp, matrix, token):  # Small integers keep the sums exact, in any order.
        vector = (xp.arange(1024) * (token + 1) % 251 - 125).astype(np.float32)
        return (matrix @ vector).argmax()

    step = jax.jit(functools.partial(choose, jnp), in_shardings=(rows, whole), out_shardings=whole)
    matrix, tokens = place(values, rows), [np.int32(0)]
    times, _ = chained(lambda _: tokens.append(np.int32(step(matrix, tokens[-1]))), None, calls)
    expected = {token: choose(np, values, token) for token in set(tokens)}
    assert tokens[1:] == [expected[token] for token in tokens[:-1]]
    return {"decode_argmax": times}


def training(name, layers, width, rows, mesh):
    text, state = model.read_text(), model.initial_state(layers, width)
    step, steps = model.compile_step(state, mesh), iter(range(10**9))
    state = jax.tree.map(place, state, model.state_shardings(state, mesh))

    def advance(carried):
        batch = model.batch_at(text, next(steps))[:rows]
        return step(carried[0], place(batch, model.batch_sharding(mesh)))

    times, (state, loss) = chained(advance, (state, None), 12)
    arrays = len(jax.tree.leaves(state))
    return {name: times, f"{name} loss": loss.addressable_data(0).item(), f"{name} arrays": arrays}


def mesh_of(data):
    return jax.sharding.Mesh(np.array(jax.devices()).reshape(data, -1), ("data", "model"))


def train_step():
    results = training("train_step", 9, 32, 24, mesh_of(2))
    assert results["train_step arrays"] > 200
    return results


def demo_step():
    return training("demo_step", 2, 64, model.BATCH, mesh_of(2))


def add_one(x):
    return x + 1


def chain():
    times, x = chained(jax.jit(add_one), jnp.int32(0), 5000)
    assert x == 5000 * (SAMPLES + 1)
    return {"chain": times}


def round_trips(call):
    """`call` returns 1, 2, 3..."""
    medians, tails, count = [], [], 0
    for _ in range(SAMPLES + 1):
        give_way()
        times = []
        for _ in range(500):
            started = time.perf_counter()
            value = call()
            times.append(time.perf_counter() - started)
            assert value == (count := count + 1)
        medians.append(np.median(times))
        tails.append(np.percentile(times, 99))
    return {"round_trip": medians[1:], "round_trip_p99": tails[1:]}


def round_trip():
    step, x = jax.jit(add_one), jnp.int32(0).block_until_ready()

    def call():
        nonlocal x
        x = step(x)
        return np.asarray(x)

    return round_trips(call)


def random_bytes(size):
    return np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)


def slice_to_slice():
    value, (source, target) = random_bytes(256 * MIB), jax.devices()
    x = jax.device_put(value, source)
    times = timed(lambda: jax.device_put(x, target))
    assert np.array_equal(jax.device_put(x, target), value)
    return {"slice_to_slice": times}


def trees():
    """Leaves of 16 KiB, each split over all the devices, or else whole on each."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
    values = list(np.random.default_rng(0).random((1000, 64, 64), np.float32))
    leaves = jax.device_put(values, split)
    # The client remembers what it has fetched, so each sample reads new arrays.
    unread = jax.block_until_ready(
        [jax.device_put(values[:100], split) for _ in range(SAMPLES + 1)]
    )
    works = {
        "tree_put": lambda: jax.device_put(values, split),
        "tree_put_whole": lambda: jax.device_put(values, whole),
        "tree_get": lambda: jax.device_get(unread.pop()),
        "tree_add": lambda: [leaf + 1 for leaf in leaves],
    }
    results = {}
    for name, work in works.items():
        results[name], last = chained(lambda _, work=work: work(), None, 1)
        expected = np.add(values, name == "tree_add")[: len(last)]
        assert np.array_equal(jax.device_get(last), expected)
    return results


def host_transfers(check="yes"):
    results, device = {}, jax.devices()[0]
    for name, count in (("one", 1), ("many", 200)):
        values = np.split(random_bytes(256 * MIB if count == 1 else count * MIB), count)
        results[f"upload_{name}"] = timed(lambda values=values: jax.device_put(values, device))
        arrays = jax.device_put(values, device)

        def fetch(arrays=arrays):  # The client remembers what it has fetched, so read copies.
            return jax.device_get(jax.device_put(arrays, device, may_alias=False))

        results[f"fetch_{name}"] = timed(fetch)
        assert check == "no" or all(map(np.array_equal, fetch(), values))
    return results


def from_afar():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    step = jax.jit(lambda tree: jax.tree.map(add_one, tree))
    x, tree = jnp.int32(0), jax.device_put([np.arange(16)] * 8, rows)
    results = {"far_call": timed(lambda: np.asarray(step(x)))}
    results["far_tree"] = timed(lambda: jax.device_get(step(tree)))
    value = random_bytes(256 * MIB)
    results["far_upload"] = timed(lambda: jax.device_put(value))
    array = jax.device_put(value)
    results["far_fetch"] = timed(lambda: np.asarray(jax.device_put(array, may_alias=False)))
    assert np.array_equal(array, value) and int(step(x)) == 1
    return results


if __name__ == "__main__":
    connect()
    results = {}
    for name, *arguments in (word.split(":") for word in sys.argv[1:]):
        results |= globals()[name](*arguments)
    print(json.dumps(results))
