"""Describes a pytree as JSON, so that another process can rebuild it without a pickle."""

import collections
import contextlib
import enum
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from byways.base.errors import BywaysError

MAX_DEPTH = 200
_PLAIN = (bool, int, float, str, type(None))
_ENTRY_FIELDS = ("key", "name", "idx")

Path = tuple[Any, ...]


def _encode(value: Any) -> Any:
    """Encode a dict key or a plain Python value for JSON. Other types are reduced to strings."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple):
        return ["tuple", *map(_encode, value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, frozenset):  # Its text would differ from one process to the next.
        return ["frozenset", *sorted(map(_encode, value), key=json.dumps)]
    return value.name if isinstance(value, enum.Enum) else str(value)


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value if value == value else math.nan  # As a key, a NaN equals only itself.
    kind, *parts = value
    if kind in ("tuple", "frozenset"):
        return (tuple if kind == "tuple" else frozenset)(map(_decode, parts))
    return bytes.fromhex(*parts) if kind == "bytes" else complex(*parts)


def _keys(entries: list[Any]) -> list[Any]:
    """Encode the keys of a pytree node's children for JSON, given their key path `entries`.

    Returns 0, 1, 2... instead if two keys encode alike, or if one's text is a memory address.
    """
    keys = [
        next((getattr(entry, field) for field in _ENTRY_FIELDS if hasattr(entry, field)), entry)
        for entry in entries
    ]
    encoded = list(map(_encode, keys))
    pairs = zip(keys, encoded, strict=True)
    has_address = any(text == object.__repr__(key) for key, text in pairs)
    are_distinct = len(set(map(_decode, encoded))) == len(keys)
    return encoded if are_distinct and not has_address else list(range(len(keys)))


def _named(path: Path) -> str:
    return "/".join(map(str, path)) or "its root"


def describe(node: Any, leaf: Callable[[Any], Any], path: Path = ()) -> list[Any]:
    """Describe a pytree as JSON. `leaf` describes each leaf that is not a plain Python value."""
    if type(node) in (*_PLAIN, bytes, complex):
        return ["value", _encode(node)]
    if len(path) > MAX_DEPTH:
        raise BywaysError(f"cannot publish a tree that is nested more than {MAX_DEPTH} deep")
    first = iter([False])
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(first, True))
    if pairs and not pairs[0][0]:
        try:
            return ["leaf", leaf(node)]
        except BywaysError as error:
            raise BywaysError(f"{error} (the tree has it at {_named(path)})") from None
    keys = _keys([entries[0] for entries, _ in pairs])
    children = [
        describe(child, leaf, (*path, _decode(key)))
        for key, (_, child) in zip(keys, pairs, strict=True)
    ]
    kind = type(node)
    if kind in (list, tuple):
        return [kind.__name__, children]
    if isinstance(node, tuple) and getattr(node, "_fields", None) == tuple(keys):
        return ["namedtuple", children, kind.__module__, kind.__name__, keys]
    return ["ordered" if kind is collections.OrderedDict else "dict", children, keys]


def build(described: list[Any], leaf: Callable[[Any], Any]) -> Any:
    kind, content, *more = described
    if kind in ("value", "leaf"):
        return _decode(content) if kind == "value" else leaf(content)
    children = [build(child, leaf) for child in content]
    if kind == "namedtuple":
        return tuple.__new__(_namedtuple(*more), children)
    if kind in ("list", "tuple"):
        return children if kind == "list" else tuple(children)
    items = dict(zip(map(_decode, more[0]), children, strict=True))
    if kind == "dict":
        with contextlib.suppress(TypeError):  # JAX cannot walk a dict whose keys have no order.
            sorted(items)
            return items
    return collections.OrderedDict(items)


def _namedtuple(module: str, name: str, fields: list[str]) -> Any:
    """The named tuple class `module.name` if it is already imported, or else a new one like it.

    Looking up a published tree must never import a module.
    """
    known = vars(sys.modules[module]).get(name) if module in sys.modules else None
    is_tuple = isinstance(known, type) and issubclass(known, tuple)
    if is_tuple and getattr(known, "_fields", None) == tuple(fields):
        return known
    made = collections.namedtuple("made", fields, rename=True)  # type: ignore[misc]
    made.__name__ = made.__qualname__ = name  # A class's name need not be an identifier.
    return made


def _leaves(described: list[Any], path: Path = ()) -> Iterator[tuple[Path, list[Any]]]:
    """The path and the description of each leaf, in JAX's order."""
    kind, content, *more = described
    if kind not in ("value", "leaf"):
        for key, child in zip(more[-1] if more else range(len(content)), content, strict=True):
            yield from _leaves(child, (*path, _decode(key)))
    elif described != ["value", None]:
        yield path, described


def build_like(like: Any, described: list[Any], leaf: Callable[[Any], Any]) -> Any:
    """Rebuild the tree that `described` describes, with the container types of `like`.

    `leaf` makes each array from its description. Raises if the two trees' paths differ.
    """
    found, wanted = dict(_leaves(described)), dict(_leaves(describe(like, lambda _: None)))
    for lacking, others, own in (("tree", wanted, found), ("`like`", found, wanted)):
        if missing := [path for path in others if path not in own]:
            raise BywaysError(
                f"`like` does not fit the published tree: the {lacking} has no leaf at "
                f"{_named(missing[0])}"
            )
    leaves = [build(found[path], leaf) for path in wanted]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
