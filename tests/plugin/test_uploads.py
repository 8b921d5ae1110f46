"""An array keeps its values when the NumPy buffer that it came from is refilled at once."""

import math
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.experimental.layout import Format, Layout

import byways
from byways.client.internals import programs, uploads
from byways.client.internals.uploads import LARGE_BYTES
from support import sharded, slow

REFILLS = 4
SMALL_BYTES = 64 << 10
MEDIUM = SMALL_BYTES // 16
UNUSED = np.zeros(3)


class Subclass(np.ndarray):
    pass


def aligned(rows):
    """Local JAX borrows only memory that is aligned to 64 bytes."""
    memory = np.zeros(rows * 32 + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: rows * 32].view(np.float32).reshape(rows, 8)


def buffers():
    for size, rows in ("small", 8), ("medium", MEDIUM):
        yield size, aligned(rows)
        yield f"{size}, narrowed to 32 bits", np.zeros((rows, 8), np.float64)
        yield f"{size}, strided", np.zeros((rows, 16), np.float32)[:, ::2]
        yield f"{size}, reversed", aligned(rows)[::-1]
        yield f"{size}, of a subclass", aligned(rows).view(Subclass)


def wrong_batches(upload, buffer, refills=REFILLS):
    batches = []
    for number in range(refills):
        buffer[...] = number
        batches.append(upload(buffer))
        buffer[...] = -1
    return [
        number
        for number, batch in enumerate(jax.device_get(batches))
        if any((leaf != number).any() for leaf in jax.tree.leaves(batch))
    ]


def compiled_for_each_type(function):
    compiled = {}

    def call(b):
        if (b.shape, b.dtype) not in compiled:
            compiled[b.shape, b.dtype] = jax.jit(function).lower(UNUSED, b=b).compile()
        return compiled[b.shape, b.dtype](UNUSED, b=b)

    return call


def routes(devices):
    one, rows, whole = devices[1], sharded(devices[:4], "x"), sharded(devices[:4])
    grid = jax.sharding.Mesh(np.array(devices[:4]).reshape(2, 2), ("x", "y"))
    columns = jax.NamedSharding(grid, jax.P(None, "y"))
    zero, local = jnp.zeros(()), jax.devices("cpu")[0]
    mixed = jax.jit(lambda unused, key, zero, b: b + zero + 0 * jax.random.uniform(key))
    key, add = jax.random.key(0), jax.jit(jnp.add)
    mapped = jax.pmap(lambda b: b + 0)
    on_one = jax.device_put(zero, one)
    by_columns = Format(Layout((1, 0)), on_one.sharding)

    def from_shards(b):
        parts = rows.devices_indices_map(b.shape).items()
        shards = [jax.device_put(b[index], device) for device, index in parts]
        return jax.make_array_from_single_device_arrays(b.shape, rows, shards)

    def on_local(b):
        return jax.device_put(b, local).block_until_ready()

    return {
        "array": jnp.array,
        "array with a dtype": lambda b: jnp.array(b, jnp.float32),
        "asarray": jnp.asarray,
        "asarray with copy": lambda b: jnp.asarray(b, copy=True),
        "device_put": jax.device_put,
        "device_put that may alias": lambda b: jax.device_put(b, one, may_alias=True),
        "device_put that may not alias": lambda b: jax.device_put(b, rows, may_alias=False),
        "device_put that donates": lambda b: jax.device_put(b, whole, donate=True),
        "device_put of partial replicas": lambda b: jax.device_put(b, columns),
        "device_put with a layout": lambda b: jax.device_put(b, by_columns),
        "device_put of a pack": lambda b: jax.device_put([b[:4]] * 12, rows),
        "device_put of a tree": lambda b: jax.device_put({"a": b, "b": [b, b[1:]]}, one),
        "from a callback": lambda b: jax.make_array_from_callback(b.shape, rows, b.__getitem__),
        "from shards": from_shards,
        "from local data": lambda b: jax.make_array_from_process_local_data(rows, b),
        "eager": lambda b: jax.lax.max(b, b),
        "operator": lambda b: zero + b,
        "jit": lambda b: mixed(UNUSED, key, zero, b=b),
        "jit on several devices": jax.jit(lambda b: b, in_shardings=rows),
        "pmap": lambda b: mapped(b.reshape(2, -1)),
        "grad": jax.grad(lambda b: (b * b).sum() / 2),
        "compiled": compiled_for_each_type(lambda unused, b: b + 0),
        "local array to a device": lambda b: jax.device_put(on_local(b), one),
        "local array to several": lambda b: jax.device_put(on_local(b), whole),
        "local array to jit": lambda b: add(on_one, np.asarray(on_local(b))),
    }


@pytest.mark.parametrize("size", [256, 64 << 10, 2 << 20])
def test_a_loader_may_refill_its_buffer_after_a_copy(devices, size):
    """JAX documents that these copy."""
    buffer = np.zeros(size // 4, np.float32)
    for route in "array", "array with a dtype", "asarray with copy":
        assert wrong_batches(routes(devices)[route], buffer, refills=30) == []


@pytest.mark.parametrize("way", ["copied", "sent by the plugin", slow("waited for")])
def test_a_buffer_may_be_refilled_after_any_upload(devices, monkeypatch, way):
    monkeypatch.setattr(programs, "WORTH_LOADING", 0 if way == "sent by the plugin" else math.inf)
    if way == "waited for":
        monkeypatch.setattr(uploads, "LARGE_BYTES", 0)
    wrong = [
        (route, kind, batches)
        for route, upload in routes(devices).items()
        for kind, buffer in buffers()
        if (batches := wrong_batches(upload, buffer))
    ]
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize("upload", [jnp.array, jax.jit(lambda b: b + 0)], ids=["array", "jit"])
def test_an_array_without_dimensions_may_follow_a_scalar(devices, upload):
    """jit would keep one entry for both, although only one of them can change."""
    assert [upload(np.float32(7)) for _ in range(2)] == [7, 7]
    assert wrong_batches(upload, np.zeros((), np.float32)) == []


def test_a_scalar_may_follow_an_array_without_dimensions(devices):
    double = jax.jit(lambda b: b * 2)
    values = np.array(1, np.float32).view(Subclass), np.float32(2), np.array(3, np.float32)
    assert [double(value) for value in values] == [2, 4, 6]


def test_constants_and_results_of_callbacks_may_be_refilled(devices):
    def closed_over(b):
        return jax.jit(lambda: jnp.asarray(b) + 0)()

    buffer = aligned(MEDIUM)

    def refill(number):
        buffer[...] = number
        return buffer

    returned = jax.jit(lambda n: jax.pure_callback(refill, jax.typeof(buffer), n))
    batches = [returned(number) for number in range(REFILLS)]
    assert [np.unique(batch).tolist() for batch in batches] == [[n] for n in range(REFILLS)]
    assert wrong_batches(closed_over, aligned(8)) == []


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="the option is newer")
def test_a_buffer_may_be_refilled_when_jax_shards_it_in_cpp(devices):
    jax.config.update("jax_use_cpp_shard_args", True)
    try:
        assert wrong_batches(jax.device_put, aligned(MEDIUM)) == []
    finally:
        jax.config.update("jax_use_cpp_shard_args", False)


def copies(upload, buffer):
    """How many times over the upload allocates the buffer's size."""
    for _ in range(2):
        upload(buffer).block_until_ready()
    tracemalloc.start()
    try:
        upload(buffer)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return round(peak / buffer.nbytes)


@pytest.mark.parametrize(
    "route",
    [
        "array",
        "device_put that donates",
        "device_put of partial replicas",
        "jit",
        "jit on several devices",
        "compiled",
    ],
)
def test_an_upload_by_the_stock_client_makes_one_copy(devices, monkeypatch, route):
    monkeypatch.setattr(programs, "WORTH_LOADING", math.inf)
    upload = routes(devices)[route]
    assert [copies(upload, aligned(rows)) for rows in (SMALL_BYTES // 32, 1 << 15)] == [1, 1]


@pytest.mark.parametrize(
    "route", ["array", "device_put that may not alias", "jit", "local array to a device"]
)
@pytest.mark.parametrize("worth", [0, math.inf], ids=["by the plugin", "by the stock client"])
def test_a_large_upload_is_waited_for_and_not_copied(devices, monkeypatch, route, worth):
    monkeypatch.setattr(programs, "WORTH_LOADING", worth)
    upload, buffer = routes(devices)[route], aligned(LARGE_BYTES // 32 + 4)
    assert wrong_batches(upload, buffer, refills=2) == []
    assert copies(upload, buffer) == 0


@pytest.mark.parametrize("dtype", ["bool", "int4", "float8_e5m2", "bfloat16", "float64"])
def test_an_upload_that_is_waited_for_keeps_its_type(devices, monkeypatch, dtype):
    monkeypatch.setattr(uploads, "LARGE_BYTES", 0)
    monkeypatch.setattr(programs, "WORTH_LOADING", math.inf)
    value = np.arange(8).reshape(4, 2).astype(dtype)
    with jax.enable_x64():
        for each in value, value.T, value[:0], value[1, 1, ...]:
            np.testing.assert_array_equal(jax.device_put(each), each, strict=True)


@pytest.mark.parametrize("worth", ["0", "1e9"], ids=["by the plugin", "by the stock client"])
def test_the_wait_for_an_upload_ends_with_the_proxy(start_client, worth):
    script = f"""
        from byways.client import sender
        from byways.client.internals import programs
        def pause(*_, stock=time.sleep):
            print("waiting")
            stock(0.05)
        programs.WORTH_LOADING, value = {worth}, np.zeros({LARGE_BYTES + 1}, np.uint8)
        print("connected to", jax.device_put(value).block_until_ready().device)
        input()
        time.sleep = sender.Sender._wait_for_room = pause
        try:
            jax.device_put(value).block_until_ready()
        except jax.errors.JaxRuntimeError:
            print("the upload failed")
    """
    with byways.Cluster(activate=False) as cluster:
        client, proxy = start_client(cluster.env, script), psutil.Process(cluster.pids["proxy"])
        client.wait_for("connected to")
        proxy.suspend()
        try:
            client.proceed()
            client.wait_for("waiting\nwaiting")
        finally:
            proxy.kill()
        assert "the upload failed" in client.finish()
