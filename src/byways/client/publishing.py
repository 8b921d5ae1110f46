"""Publishes trees of arrays under names, so that they outlive their client and reach others."""

import io
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from byways.base.errors import BywaysError
from byways.client import structures
from byways.client.builtin import ask_proxy, cluster_backend
from byways.client.internals import leaves
from byways.ifrt.builtin_programs import MAX_NAME
from byways.ifrt.dtypes import BY_NAME

_TRIES = 5
_NUMPY_ARRAY, _NUMPY_SCALAR, _NUMPY_STRINGS = "numpy array", "numpy scalar", "numpy strings"


def _checked(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise BywaysError(
            f"{name!r:.100} is not a name: give a string of 1 to {MAX_NAME} printable characters"
        )
    return name


def _offer(backend: Any, arrays: list[Any]) -> tuple[list[Any], list[tuple[int, int]]]:
    """Tell the proxy which arrays are to be published, by running no-op programs that take them.

    Returns those "offer" programs, which the caller must keep alive. It also returns, for each
    array, the id of its program and its position among that program's arguments.
    """
    groups: dict[int, list[int]] = {}
    for index, array in enumerate(arrays):
        groups.setdefault(array.sharding.num_devices, []).append(index)
    programs, places = [], [(0, 0)] * len(arrays)
    for group in groups.values():
        devices = [device.id for device in arrays[group[0]].sharding.device_set]
        programs.append(program := ask_proxy(backend, "offer", {"devices": devices}))
        program.execute_sharded([arrays[index] for index in group])
        for position, index in enumerate(group):
            places[index] = int(program.fingerprint), position
    return programs, places


def _run(program: Any, sources: list[Any], handlers: list[Any]) -> list[Any]:
    """Run the proxy's built-in `program` that publishes or looks up arrays, and return its arrays.

    It first waits for the arrays `sources`. If a slice is lost while the arrays change owner, it
    tries again, since with --repair the previous owner still has them.
    """
    tries = _TRIES
    while True:
        jax.block_until_ready(sources)  # type: ignore[no-untyped-call]
        results = program.execute_sharded([], with_tokens=True)
        token, arrays = results.consume_token(), results.consume_with_handlers(handlers)
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            if not (tries := tries - 1) or "DATA_LOSS" not in str(error):
                raise
        else:
            return list(arrays)


def _as_array(leaf: Any, backend: Any) -> tuple[Any, str | None]:
    """Convert a leaf of a tree to an array that can be published.

    Returns the array, which is on `backend` or in NumPy, and a label that tells `_as_leaf` how to
    convert it back. A random key's label is its implementation. A NumPy value that JAX would round
    or refuse is serialized to bytes.
    """
    if isinstance(leaf, jax.Array):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            if not isinstance(impl := jax.random.key_impl(leaf), str):
                raise BywaysError("cannot publish a custom kind of key: publish its `key_data`")
            return _as_array(jax.random.key_data(leaf), backend)[0], impl
        if next(iter(leaf.devices())).client is backend:
            return leaf, None
        if leaf.weak_type and not leaf.ndim:
            return leaf.item(), None
        leaf = np.asarray(leaf)
    if not isinstance(leaf, np.ndarray | np.generic) or isinstance(leaf, np.ma.MaskedArray):
        raise BywaysError(
            f"cannot publish a {type(leaf).__name__}: leaves must be arrays, numbers or strings"
        )
    dtype = leaf.dtype
    if isinstance(dtype, np.dtypes.StringDType):
        text = json.dumps([leaf.shape, leaf.ravel().tolist()])
        return np.frombuffer(text.encode(), np.uint8), _NUMPY_STRINGS
    if dtype.isnative and dtype.name in BY_NAME and jax.dtypes.canonicalize_dtype(dtype) == dtype:
        return leaf, None
    if dtype.hasobject or descr_to_dtype(dtype_to_descr(dtype)) != dtype:
        raise BywaysError(f"cannot publish an array of {dtype}: make it one of numbers or strings")
    np.save(file := io.BytesIO(), leaf, allow_pickle=False)
    form = _NUMPY_ARRAY if isinstance(leaf, np.ndarray) else _NUMPY_SCALAR
    return np.frombuffer(file.getbuffer(), np.uint8), form


def _as_leaf(array: Any, form: str | None) -> Any:
    if form == _NUMPY_STRINGS:
        shape, strings = json.loads(np.asarray(array).tobytes())
        return np.array(strings, np.dtypes.StringDType()).reshape(shape)
    if form in (_NUMPY_ARRAY, _NUMPY_SCALAR):
        value = np.load(io.BytesIO(np.asarray(array).data), allow_pickle=False)
        return value if form == _NUMPY_ARRAY else value[()]
    return array if form is None else jax.random.wrap_key_data(array, impl=form)


def publish(name: str, tree: Any) -> None:
    """Keep `tree` on the cluster under `name`, replacing any tree that has that name.

    This waits until the arrays are ready, and copies none. The leaves may be arrays, random keys,
    and Python's numbers, strings and bytes.
    """
    backend, arrays, described = cluster_backend("publish"), list[Any](), list[Any]()

    def enter(leaf: Any) -> tuple[int, str | None]:
        array, form = _as_array(leaf, backend)
        if not isinstance(array, jax.Array):
            default = jax.config.jax_default_device  # It may be the client's own CPU.
            with jax.default_device(default if default in backend.devices() else None):
                array = jax.device_put(array)
        arrays.append(array)
        described.append(leaves.describe(array))
        return len(arrays) - 1, form

    request: dict[str, Any] = {"name": _checked(name)}
    request["description"] = json.dumps([structures.describe(tree, enter), described]).encode()
    request["shardings"] = list(map(leaves.op_sharding, arrays))
    _offers, request["leaves"] = _offer(backend, arrays)
    _run(ask_proxy(backend, "publish", request), arrays, [])


def lookup(name: str, like: Any = None) -> Any:
    """The tree that is published under `name`, with its shardings. Nothing is copied.

    Dicts, ordered dicts, lists, tuples and named tuples come back as such, and other containers as
    dicts. With `like`, a tree of the same structure, the result has `like`'s container types.
    """
    backend = cluster_backend("lookup")
    program = ask_proxy(backend, "lookup", {"name": _checked(name)})
    structure, described = json.loads(program.fingerprint)
    arrays = _run(program, [], leaves.handlers_for(backend, described))

    def leaf(entry: tuple[int, str | None]) -> Any:
        return _as_leaf(arrays[entry[0]], entry[1])

    if like is None:
        return structures.build(structure, leaf)
    return structures.build_like(like, structure, leaf)


def unpublish(name: str) -> None:
    """Forget `name`. Clients that have looked it up keep their arrays."""
    ask_proxy(cluster_backend("unpublish"), "unpublish", {"name": _checked(name)})


def published() -> list[str]:
    """The names under which something is published, sorted."""
    return list(json.loads(ask_proxy(cluster_backend("published"), "names", {}).fingerprint))
