"""A sample of JAX, for 4 devices and any release. It prints each check's numbers, or its error.

`version_matrix.py` runs this through clusters and on local devices. Arguments choose checks.
"""

import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.extend import backend
from jax.sharding import AxisType

X = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))


def put(value, *spec, **options):
    return jax.device_put(value, jax.NamedSharding(mesh(), P(*spec), **options))


def per_shard(function, result=("x", "y")):
    mapped = jax.shard_map(function, mesh=mesh(), in_specs=P("x", "y"), out_specs=P(*result))
    return jax.jit(mapped)(put(X, "x", "y"))


@check
def transfers():
    x = put(X, "x", "y")
    narrow = [put(X.astype(dtype), "y") for dtype in (jnp.bfloat16, jnp.int8, jnp.bool)]
    moved = jax.device_put(x, jax.devices()[3]), put(x, "y"), put(x, memory_kind="pinned_host")
    return x, narrow, moved, x.addressable_shards[2].data


@check
def sharded_jit():
    def loss(w, x):
        hidden = lax.with_sharding_constraint(x @ w, jax.NamedSharding(mesh(), P("x", "y")))
        return jax.nn.log_softmax(jax.nn.gelu(hidden)).mean()

    return jax.jit(jax.value_and_grad(loss))(put(X, None, "y"), put(X.T, "x"))


@check
def explicit_sharding():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x, w = jax.device_put(X, P("x", "y")), jax.device_put(X.T, P("y"))
        return jax.jit(lambda x, w: jnp.dot(x, w, out_sharding=P("x")))(x, w)


@check
def unreduced_axes():
    def product(x, w):
        return jax.reshard(jnp.dot(x, w, out_sharding=P("x", unreduced={"y"})), P("x"))

    with jax.set_mesh(mesh(AxisType.Explicit)):
        return jax.jit(product)(jax.device_put(X, P("x", "y")), jax.device_put(X.T, P("y")))


@check
def shard_map():
    return per_shard(lambda x: x * lax.axis_index("x") + lax.axis_index("y"))


@check
def collectives():
    def exchange(x):
        x = lax.ppermute(x, "x", [(0, 1), (1, 0)]) + lax.all_to_all(x, "x", 0, 0, tiled=True)
        x = lax.psum_scatter(lax.all_gather(x, "y", tiled=True), "y", tiled=True)
        return lax.psum(x, "x")

    return per_shard(exchange, (None, "y"))


@check
def pmap():
    return jax.pmap(lambda x: x - lax.pmean(x, "i"), "i")(X[:4])


@check
def random_keys():
    def draw(keys):
        return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, 1), (3,)))(keys)

    keys = put(jax.random.split(jax.random.key(7), 4), "x")
    return jax.random.key_data(keys), jax.jit(draw)(keys)


@check
def control_flow():
    def run(x):
        total, sums = lax.scan(lambda total, row: (total + row, total.sum()), x[0], x)
        return lax.while_loop(lambda x: abs(x).sum() < 99, lambda x: 2 * x, total), sums

    return jax.jit(run)(put(X, None, "x"))


@check
def sort_and_gather():
    return jax.jit(lambda x: (lax.top_k(x, 2), x[x[:, 0].argsort()], x.at[1].add(2)))(put(X, "x"))


@check
def fft_and_convolution():
    return jax.jit(lambda x: (abs(jnp.fft.fft(x)), jnp.convolve(x[0], x[1])))(X)


@check
def linear_algebra():
    def decompose(x):
        square = x @ x.T + jnp.eye(8)
        values = jnp.linalg.eigvalsh(square), jnp.linalg.svd(x, compute_uv=False)
        return values, jnp.linalg.cholesky(square), jnp.linalg.solve(square, x), jnp.linalg.qr(x)

    return jax.jit(decompose)(X)


@check
def batched_linear_algebra():
    return jax.jit(jnp.linalg.inv)(put(X.reshape(4, 4, 4) + 5 * np.eye(4, dtype=X.dtype), "x"))


@check
def donation():
    step, x = jax.jit(lambda x: 2 * x + 1, donate_argnums=0), put(X, "x", "y") + 0
    return step(step(x)), x.is_deleted()


def outcome(function):
    try:
        leaves = jax.tree.leaves(function())
        return np.concatenate([np.asarray(leaf).astype(float).ravel() for leaf in leaves]).tolist()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def connect():
    proxy = backend.ifrt_proxy
    return proxy.get_client(os.environ["JAX_BACKEND_TARGET"], proxy.ClientConnectionOptions())


if __name__ == "__main__":
    if os.environ.get("JAX_PLATFORMS") == "proxy" and jax.__version_info__ < (0, 12):
        backend.register_backend_factory("proxy", connect)  # Later releases do this themselves.
    print(json.dumps({name: outcome(CHECKS[name]) for name in sys.argv[1:] or CHECKS}))
