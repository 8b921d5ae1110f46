"""Programs that name the host as `jax.devices("cpu")[0]`, against their run on one machine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import byways
from support import sharded

VALUE = np.arange(32, dtype=np.float32).reshape(8, 4)
single = jax.sharding.make_single_device_sharding


class Names:
    """What a program calls its devices: `cpu` and `cpus` by platform, and the others by default."""

    def __init__(self, devices):
        self.cpu, self.first, self.second = jax.local_devices(backend="cpu")[0], *devices[:2]
        self.cpus, self.rows = sharded(jax.devices("cpu")[:2], "x"), sharded(devices[:2], "x")

    def staged(self, make):
        with jax.default_device(self.cpu):
            return make()


def on(place):
    return jax.device_put(VALUE, place)


def call(*arguments, compiled_for=None, **options):
    """Call a function often enough that JAX takes its C++ path."""
    function = jax.jit(lambda *terms: sum(terms) * 2, **options)
    if compiled_for:
        function = function.lower(*compiled_for).compile()
    return [function(*arguments) for _ in range(3)]


def noise(key, x):
    return x + jax.random.normal(key, x.shape)


def add_in_place(reference, x):
    jax.jit(lambda r, x: r.__setitem__(..., r[...] + x))(reference, x)
    return reference[...]


def under(mesh, x):
    with jax.set_mesh(mesh):
        return x * 2


PROGRAMS = {
    "there and back": lambda n: jax.device_put(jax.device_put(on(n.rows), n.cpu) + 1, n.rows),
    "a tree": lambda n: jax.device_put([on(n.cpu), on(n.rows), VALUE], [n.rows, n.cpu, n.cpu]),
    "staged": lambda n: call(n.staged(lambda: jnp.ones((8, 4))), on(n.rows)),
    "a staged key": lambda n: jax.jit(noise)(n.staged(lambda: jax.random.key(1)), on(n.rows)),
    "a committed key": lambda n: jax.jit(noise)(
        jax.device_put(jax.random.key(1), n.cpu), on(n.first)
    ),
    "beside the first device": lambda n: call(on(n.cpu), on(n.first)),
    "beside a mesh": lambda n: call(on(n.cpus), on(n.rows)),
    "donated": lambda n: jax.jit(jnp.add, donate_argnums=(0, 1))(on(n.cpus), on(n.rows)),
    "eagerly": lambda n: jnp.concatenate([on(n.cpu), on(n.first)]),
    "a gradient": lambda n: jax.grad(lambda a, b: (a * b).sum())(on(n.cpu), on(n.first)),
    "out to the host": lambda n: call(on(n.first), out_shardings=single(n.cpu)),
    "out to the host's mesh": lambda n: call(on(n.rows), out_shardings=n.cpus),
    "out of the host": lambda n: call(on(n.cpu), out_shardings=single(n.first)),
    "out to both": lambda n: jax.jit(
        lambda: (1, 2), out_shardings=(single(n.cpu), single(n.first))
    )(),
    "a constraint": lambda n: jax.jit(lambda x: jax.lax.with_sharding_constraint(x, n.cpus))(
        on(n.rows)
    ),
    "under a mesh": lambda n: under(n.rows.mesh, on(n.cpus)),
    "compiled": lambda n: call(on(n.cpus), compiled_for=[on(n.rows)]),
    "compiled for the host": lambda n: call(on(n.first), compiled_for=[on(n.cpu)]),
    "a reference": lambda n: add_in_place(jax.new_ref(on(n.cpu)), on(n.first)),
    "from shards": lambda n: jax.make_array_from_single_device_arrays(
        (16, 4), n.rows, [on(n.cpu), on(n.second)]
    ),
}
MISTAKES = {
    "another device": lambda n: call(on(n.cpu), on(n.second)),
    "more devices": lambda n: call(on(n.rows), out_shardings=single(n.cpu)),
    "compiled for another": lambda n: call(on(n.cpu), compiled_for=[on(n.second)]),
}


def traits(x):
    return sorted(device.id for device in x.devices()), x.committed, str(jax.typeof(x)), x.tolist()


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_as_on_one_machine(devices, name):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.map(traits, PROGRAMS[name](Names(jax.devices("cpu"))))
    assert jax.tree.map(traits, PROGRAMS[name](Names(devices))) == expected


@pytest.mark.parametrize("name", MISTAKES)
def test_what_one_machine_refuses_is_refused(devices, name):
    for each in (jax.devices("cpu"), devices):
        with pytest.raises(ValueError, match=r"incompatible devices|that disagree"):
            MISTAKES[name](Names(each))


def test_the_workers_compute_unless_the_results_belong_on_the_host(devices):
    names = Names(devices)
    assert (on(names.cpu) + on(names.first)).devices() == {names.first}
    assert PROGRAMS["out to the host"](names)[-1].devices() == {names.cpu}


def test_a_tree_that_is_staged_on_the_host_is_published(devices):
    with jax.default_device(jax.devices("cpu")[0]):
        byways.publish("staged", [jnp.asarray(VALUE), jnp.asarray(1.5), jax.random.key(2), VALUE])
        array, weak, key, uploaded = byways.lookup("staged")
    byways.unpublish("staged")
    assert array.devices() == uploaded.devices() == {devices[0]}
    assert array.tolist() == uploaded.tolist() == VALUE.tolist()
    assert weak.weak_type and weak == 1.5 and key == jax.random.key(2)
