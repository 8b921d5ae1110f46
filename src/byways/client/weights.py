"""`byways.load_safetensors`, which has each worker read its own shards of safetensors files."""

import os
from typing import Any

import jax
import numpy as np

from byways.base.errors import BywaysError
from byways.client.internals.storage.tensors import (
    Placement,
    load_tensors,
    locate,
    plain_errors,
    saved_type,
)
from byways.safetensors.catalog import find_tensors
from byways.safetensors.header import Header


def load_safetensors(
    path: str | os.PathLike[str],
    like: Any = None,
    *,
    sharding: Placement = None,
    dtype: Any = None,
    upload: bool = False,
) -> Any:
    """Load the tensors at `path`, which is a safetensors file, an index of several, or a folder.

    Without `like`, returns a dict of every tensor, with floating ones converted to `dtype`. `like`
    is a tree of arrays or `ShapeDtypeStruct`s, whose paths, joined with dots, name the tensors.
    `sharding` places each tensor that `like` does not, and may be a function of its name and shape.
    With `upload`, this process reads the files, for workers that cannot see them.
    """
    with plain_errors(path):
        catalog = find_tensors(locate(path))
    if like is None:
        like = {name: _as_saved(name, catalog[name], dtype) for name in catalog}
    elif dtype is not None:
        raise BywaysError("give `like` or `dtype`, since `like` has each tensor's type")
    leaves, tree = jax.tree.flatten_with_path(like)
    names = [jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in leaves]
    wanted = [(name, leaf) for name, (_, leaf) in zip(names, leaves, strict=True)]
    return jax.tree.unflatten(tree, load_tensors(path, catalog, wanted, sharding, upload))


def _as_saved(name: str, header: Header, floating: Any) -> Any:
    dtype = saved_type(name, header)
    if floating is not None and jax.numpy.issubdtype(dtype, np.floating):
        dtype = floating
    return jax.ShapeDtypeStruct(header.tensors[name].shape, dtype)  # type: ignore[no-untyped-call]
