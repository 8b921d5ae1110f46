"""The parts of a GPU worker that need no GPU."""

import random
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from byways.platforms.cuda import hlo
from byways.platforms.cuda.memory_check import merge_small
from byways.platforms.cuda.unloading import Unloader
from support import per_device


def text_of(function, *arguments):
    return function.lower(*arguments).compile().as_text()


def loop(body):
    return lambda x: jax.lax.while_loop(lambda x: x[0] < 9, body, x)


def psum(x):
    return jax.lax.psum(x, "x")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (psum, True),
        (loop(psum), True),
        (loop(loop(psum)), True),
        (lambda x: jax.lax.while_loop(lambda x: psum(x)[0] < 9, jnp.exp, x), True),
        (lambda x: psum(loop(jnp.exp)(x)), False),
        (loop(lambda x: psum(loop(jnp.exp)(x))), False),
    ],
)
def test_loops_that_an_abort_would_not_end_are_found(function, expected):
    program = per_device(function, jax.devices("cpu")[:2])
    assert hlo.every_loop_has_a_collective(text_of(program, np.ones(2))) == expected


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (jnp.exp, False),
        (lambda x: jax.lax.fori_loop(0, 9, lambda _, x: jnp.sin(x), x), False),
        (lambda x: jax.lax.while_loop(lambda x: x[0] > 0, jnp.sin, x), True),
        (lambda x: jax.lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x), True),
    ],
)
def test_which_launches_wait_for_their_gpu(program, expected):
    assert hlo.launch_waits_for_gpu(text_of(jax.jit(program), np.ones(4))) == expected


def test_results_that_take_a_donated_arguments_place_are_found():
    x, y = jnp.ones(4), jnp.ones(8)
    assert hlo.aliased_results(text_of(jax.jit(jnp.exp), x)) == set()
    assert hlo.aliased_results(text_of(jax.jit(jnp.exp, donate_argnums=0), x)) == {0}
    both = jax.jit(lambda x, y: (x.sum(), y + 1, x + 1), donate_argnums=1)
    assert hlo.aliased_results(text_of(both, x, y)) == {1}


def test_a_failed_callbacks_zeros_have_its_results_sizes():
    kinds = [((2, 3), jnp.bfloat16), ((), jnp.bool), ((0,), jnp.complex64), ((4,), jnp.int4)]
    shapes = [jax.ShapeDtypeStruct(*kind) for kind in [*kinds, ((1,), jnp.float8_e4m3fn)]]

    def calls(x):
        jax.debug.print("{}", x, ordered=True)
        return jax.pure_callback(print, shapes, x), jax.pure_callback(print, x, x)

    found = hlo.callback_results(text_of(jax.jit(calls), np.ones(5, np.float32)))
    sizes = [[None if z is None else (z.shape, z.itemsize) for z in found[n]] for n in range(3)]
    assert sizes == [[None], [(each.shape, each.dtype.itemsize) for each in shapes], [((5,), 4)]]


@pytest.mark.parametrize("seed", range(20))
def test_a_few_blocks_stand_for_any_number_of_buffers(seed):
    rng = random.Random(seed)
    sizes = [int(2 ** rng.uniform(0, 30)) for _ in range(rng.choice([0, 1, 5, 3000]))]
    blocks, total = merge_small(sizes), sum(sizes)
    assert len(blocks) <= 17 and total <= sum(blocks) <= total + 256 * len(sizes)
    largest = max(sizes, default=0) + 256
    assert all(block <= max(largest, sum(blocks) // 8) for block in blocks)


class Thing:
    pass


@pytest.mark.parametrize("seed", range(20))
def test_an_executable_is_unloaded_once_unused_and_only_while_its_gpus_are_idle(seed):
    rng, unloader = random.Random(seed), Unloader()
    users, runs, loaded = [], [], {}

    def unloaded(number):
        gpus = loaded.pop(number)
        too_early.extend(run for theirs, run in runs if set(theirs) & set(gpus))

    too_early = []
    for number in range(200):
        gpus, move = rng.sample(range(4), rng.randint(1, 2)), rng.randrange(5)
        if move == 0:
            users.append(Thing())
            unloader.keep(executable := Thing(), gpus, users[-1])
            loaded[number] = gpus
            weakref.finalize(executable, unloaded, number)
            del executable
        elif move == 1 and users:
            users.pop(rng.randrange(len(users)))
        elif move == 2:
            runs.append((gpus, unloader.begin_run(gpus)))
        elif runs:
            unloader.end_run(*runs.pop(0))
        assert len(loaded) >= len(users) and not too_early
    while runs:
        unloader.end_run(*runs.pop(0))
    unloader.unload_idle()
    assert len(loaded) == len(users)
