"""Trees with names, from one client to another."""

import collections
import contextlib
import dataclasses
import enum
import gc
import json
import os
import random
import signal

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import byways
from byways.client import structures
from byways.client.environment import pointed_at
from support import bytes_in_use, sharded, wait_until, wait_until_ready, worker_pid

Pair = collections.namedtuple("Pair", "first second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    kernel: object
    bias: object


@jax.tree_util.register_pytree_with_keys_class
class Keyed:
    """A container with any keys, which need not be distinct or have an order."""

    def __init__(self, keys, children):
        self.keys, self.children = tuple(keys), list(children)

    def tree_flatten_with_keys(self):
        return list(zip(self.keys, self.children, strict=True)), self.keys

    @classmethod
    def tree_unflatten(cls, keys, children):
        return cls(keys, children)


@jax.tree_util.register_pytree_node_class
class Half(collections.namedtuple("Half", "child static")):
    def tree_flatten(self):
        return [self.child], self.static

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*children, static)


@contextlib.contextmanager
def as_client(cluster):
    with pointed_at(cluster.env):
        yield
    gc.collect()  # JAX's backend is in a cycle, and its session lasts as long as it does.


@pytest.fixture(scope="module")
def own_cluster(no_process_is_left_behind):
    with byways.Cluster(slices=2, hosts=2, devices=2, repair=False, activate=False) as cluster:
        yield cluster


@pytest.fixture
def cluster(own_cluster):
    yield own_cluster
    with as_client(own_cluster):
        for name in byways.published():
            byways.unpublish(name)
        for array in jax.live_arrays():
            array.delete()
    wait_until(lambda: not any(bytes_in_use(own_cluster)), "the workers to hold nothing", 20)


def make_tree():
    devices, value = jax.devices(), np.arange(64, dtype=np.float32).reshape(8, 8)
    grid = sharded(devices[::-1], "b", "a", shape=(2, 4), names=("a", "b"))
    explicit = jax.sharding.Mesh(devices, "x", axis_types=(jax.sharding.AxisType.Explicit,))
    explicit = jax.NamedSharding(explicit, jax.P(None, "x"))
    keys = jax.device_put(jax.random.split(jax.random.key(7), 4), sharded(devices[4:], "x"))
    params = {"w": jax.device_put(value, grid) * 2, "e": jax.device_put(value, explicit)}
    return {
        "params": params,
        "optimizer": optax.adam(0.1).init({"w": params["w"]}),
        "others": [jax.device_put(value.astype(jnp.bfloat16), devices[5]), jnp.asarray(1.5), None],
        "keys": Pair(keys, jax.random.key(1, impl="rbg")),
        "host": jax.device_put(value, grid.with_memory_kind("pinned_host")),
        "plain": (3, 0.5, "text", True, np.zeros((0, 2), np.int8), (), {}),
    }


def traits(tree):
    def of(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        value = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        devices = [device.id for device in leaf.sharding._device_assignment]
        return str(jax.typeof(leaf)), str(leaf.sharding), devices, leaf.committed, value.tobytes()

    leaves, structure = jax.tree.flatten(tree)
    return structure, [of(jnp.asarray(x) if isinstance(x, np.ndarray) else x) for x in leaves]


def test_a_tree_outlives_its_client_and_keeps_its_types_and_shardings(cluster):
    with as_client(cluster):
        byways.publish("state", tree := make_tree())
        expected = traits(tree)
        del tree
    with as_client(cluster):
        wait_until(lambda: len(cluster.status()["clients"]) <= 1, "the publisher to leave")
        assert byways.published() == ["state"]
        tree = byways.lookup("state")
        assert traits(tree) == expected
        assert float(tree["params"]["w"].sum()) == 64 * 63
        assert float(tree["params"]["e"].sum()) == 32 * 63
        assert jax.random.uniform(tree["keys"].second).shape == ()


def test_nothing_is_copied_and_no_donation_changes_it(cluster, processes):
    def moved():
        latencies = cluster.status()["latencies"]
        return {name: each["count"] for name, each in latencies.items() if "_to_" in name}

    add_one = jax.jit(lambda x: x + 1, donate_argnums=0)
    with as_client(cluster):
        zeros = jax.jit(lambda: jnp.zeros(1 << 20), out_shardings=sharded(jax.devices(), "x"))
        w = zeros().block_until_ready()
        before = bytes_in_use(cluster), moved()
        byways.publish("w", w)
        found = byways.lookup("w")
        assert (bytes_in_use(cluster), moved()) == before
        assert before[1] and sum(before[0]) == 4 << 20
        assert float(add_one(w).sum()) == float(add_one(found).sum()) == 1 << 20
        assert w.is_deleted() and found.is_deleted()
        assert float(byways.lookup("w").sum()) == 0
        del w, found
    wait_until(lambda: sum(bytes_in_use(cluster)) == 4 << 20, "only what is published to be left")
    (entry,) = cluster.status()["published"]
    assert (entry["name"], entry["arrays"], entry["bytes"]) == ("w", 1, 4 << 20)
    assert "4.0 MiB" in processes.byways("status", env=cluster.env).finish().split("PUBLISHED")[1]


def test_a_reader_never_sees_parts_of_two_trees(cluster, processes):
    script = """
        import byways
        tree = [jax.device_put(0, device) for device in jax.devices()]
        while True:
            byways.publish("tree", tree := [x + 1 for x in tree])
            print("published")
    """
    processes.client(cluster.env, script).wait_for("published")
    with as_client(cluster):
        seen = set()
        while len(seen) < 20:
            (value,) = set(map(int, byways.lookup("tree")))
            seen.add(value)
    processes.kill_all()


def test_a_tree_that_has_failed_replaces_nothing(cluster):
    with as_client(cluster):
        byways.publish("x", jnp.ones(2))
        (gone := jnp.zeros(2)).delete()
        with pytest.raises(RuntimeError, match="deleted"):
            byways.publish("x", [jnp.zeros(2), gone])
        assert byways.lookup("x").tolist() == [1, 1]


def test_containers_of_one_s_own_come_back_as_dicts_or_like_a_given_tree(cluster):
    with as_client(cluster):
        byways.publish("layer", [layer := Layer(jnp.ones(2), 3)])
        assert jax.tree.map(np.sum, byways.lookup("layer")) == [{"kernel": 2, "bias": 3}]
        (found,) = byways.lookup("layer", like=jax.eval_shape(lambda: [layer]))
        assert (type(found), found.kernel.tolist(), found.bias) == (Layer, [1, 1], 3)
        with pytest.raises(byways.BywaysError, match="has no leaf at 0/weight"):
            byways.lookup("layer", like=[{"weight": 0}])


def test_leaves_that_jax_would_round_or_refuse_come_back_exactly(cluster):
    strings = np.array([["a", "é\0"]], np.dtypes.StringDType())
    numbers = np.array([2**40]), np.float64(0.1), np.arange(2, dtype=">f4"), 1 + 2j, 2**70
    others = strings, np.array(["bc"]), np.str_("d"), b"\xff", np.datetime64("2020-01-02")
    tree = [*numbers, *others, np.zeros(2, jax.dtypes.float0), np.zeros(1, "i4,f8")]
    with as_client(cluster):
        tree.append(jax.device_put(strings, jax.devices()[3]))
        byways.publish("tree", tree)
    with as_client(cluster):
        found = byways.lookup("tree")
        assert list(map(type, found)) == list(map(type, tree))
        assert repr(found[:-1]) == repr(tree[:-1])
        assert np.asarray(found[-1]).tolist() == strings.tolist() and found[-1].device.id == 3


@pytest.mark.slow
def test_a_flax_model_goes_to_another_client(cluster):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def build(seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(4, 8, rngs=rngs), nnx.relu, nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Linear(8, 2, rngs=rngs))

    def arrays(tree):
        return sorted(map(repr, traits(tree)[1]))

    x = np.ones((3, 4), np.float32)
    with as_client(cluster):
        byways.publish("model", model := build(1))
        byways.publish("state", nnx.state(model))
        expected, outputs = arrays(model), np.asarray(model(x))
    with as_client(cluster):
        graph, state = nnx.split(other := build(2))
        assert not np.array_equal(other(x), outputs)
        assert arrays(byways.lookup("model")) == arrays(byways.lookup("state")) == expected
        np.testing.assert_array_equal(byways.lookup("model", like=other)(x), outputs)
        merged = nnx.merge(graph, byways.lookup("state", like=state))
        np.testing.assert_array_equal(merged(x), outputs)


def test_mistakes_are_named(cluster):
    like = jax.extend.random.threefry_prng_impl
    parts = ("key_shape", "seed", "split", "random_bits", "fold_in")
    custom = jax.extend.random.define_prng_impl(**{part: getattr(like, part) for part in parts})
    deep = []
    for _ in range(300):
        deep = [deep]
    with as_client(cluster):
        for name in ("b", "ä <b>"):
            byways.publish(name, 1)
        for function in (byways.lookup, byways.unpublish):
            with pytest.raises(byways.BywaysError, match=r"as 'c'. The names are: 'b', 'ä <b>'$"):
                function("c")
        for name, tree, words in [
            ("", 1, "is not a name"),
            ("a\nb", 1, "is not a name"),
            (jnp.ones(1), "x", "is not a name"),
            ("x", {"f": object()}, "cannot publish a object"),
            ("x", {"a": [0, len]}, r"builtin_function_or_method: .* has it at a/1\)"),
            ("x", np.array([None]), "an array of object"),
            ("x", np.zeros(1, [("a", jnp.bfloat16)]), "an array of .*bfloat16"),
            ("x", np.ma.masked_equal([1], 1), "a MaskedArray"),
            ("x", jax.random.key(0, impl=custom), "custom kind of key"),
            ("x", deep, "nested more than 200"),
        ]:
            with pytest.raises(byways.BywaysError, match=words):
                byways.publish(name, tree)
        assert byways.published() == ["b", "ä <b>"]


def test_it_counts_against_the_cap_once_and_is_lost_with_its_slice(start_cluster):
    cluster = start_cluster(device_memory="3MiB", elastic_slices=1, max_clients=1, activate=False)
    with as_client(cluster):
        byways.publish("w", np.zeros(2 << 20, np.uint8))
    with as_client(cluster):
        assert not np.asarray(byways.lookup("w")).any()
        with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
            jax.device_put(np.zeros(2 << 20, np.uint8)).block_until_ready()
        os.kill(worker_pid(cluster, 0), signal.SIGKILL)
        wait_until(lambda: cluster.status()["published"][0]["lost"], "the loss")
        wait_until_ready(cluster)
        with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
            byways.lookup("w")
        byways.publish("w", jnp.ones(2))
        assert byways.lookup("w").tolist() == [1, 1]


def test_under_repair_it_outlives_losses_with_and_without_clients(start_cluster):
    cluster, value = start_cluster(slices=2, repair=True, activate=False), np.arange(1 << 16)

    def kill(index):
        losses = cluster.status()["slices"][index]["losses"]
        os.kill(worker_pid(cluster, index), signal.SIGKILL)
        wait_until(lambda: cluster.status()["slices"][index]["losses"] > losses, "the loss")

    with as_client(cluster):
        byways.publish("w", jax.device_put(value, sharded(jax.devices(), "x")) + 1)
    wait_until(lambda: not cluster.status()["clients"], "the publisher to leave")
    kill(0)
    with as_client(cluster):
        found = byways.lookup("w")
        byways.unpublish("w")
        kill(1)
        np.testing.assert_array_equal(found, value + 1)


@pytest.mark.parametrize("seed", range(20))
def test_any_plain_tree_is_built_again_as_it_was(seed):
    draw = random.Random(seed)

    def grow(depth):
        children = [grow(depth - 1) for _ in range(draw.randrange(4) if depth else 0)]
        keys = draw.choice([range(9), "abcdefghi"])
        leaves = [None, 1, 2.5, "s", False, np.int8(draw.randrange(9))]
        nodes = [children, tuple(children), dict(zip(keys, children, strict=False))]
        return draw.choice([*nodes, Pair(children, None)] if depth else leaves)

    tree = grow(4)
    described = json.loads(json.dumps(structures.describe(tree, int)))
    built = structures.build(described, np.int8)
    assert jax.tree.flatten(built) == jax.tree.flatten(tree)


def sent(tree):
    return json.loads(json.dumps(structures.describe(tree, int)))


def test_keys_and_orders_are_kept():
    keys = "b", 2, None, 0.5, (1, ("x", b"y")), b"z", 1j, frozenset("pq")
    tree = [collections.OrderedDict(zip(keys, range(8), strict=True)), {(2, 1): 0, (1, 2): 1}]
    assert jax.tree.flatten(structures.build(sent(tree), int)) == jax.tree.flatten(tree)


@pytest.mark.parametrize("seed", range(20))
def test_any_tree_is_built_so_that_jax_can_walk_it_and_like_itself(seed):
    color, kinds = enum.Enum("color", "RED"), jax.tree_util
    odd = type("not a name", (collections.namedtuple("Odd", "a def", rename=True),), {})

    def grow(draw, depth, sign):
        if not depth:
            return draw.choice([None, (), sign * draw.random(), np.int8(sign * draw.randrange(9))])
        children = [grow(draw, depth - 1, sign) for _ in range(draw.randrange(4))]
        names = ["a", "0", 0, 1, True, None, float("nan"), (0, "a"), np.int64(2), color.RED]
        keys = [draw.choice([*names, object()]) for _ in children]
        entry = draw.choice([kinds.DictKey, kinds.DictKey, lambda key: key])
        return draw.choice(
            [
                Keyed(map(entry, keys), children),
                collections.OrderedDict(zip(keys, children, strict=True)),
                collections.defaultdict(list, enumerate(children)),
                kinds.Partial(print, *children, end=children),
                Layer(children, None),
                Half(children, "static"),
                odd(children, None),
            ]
        )

    tree, like = (grow(random.Random(seed), 4, sign) for sign in (1, -1))
    leaves = jax.tree.leaves(tree)
    assert sorted(jax.tree.leaves(structures.build(sent(tree), np.int8))) == sorted(leaves)
    built = structures.build_like(like, sent(tree), np.int8)
    assert jax.tree.flatten(built) == (leaves, jax.tree.structure(like))
