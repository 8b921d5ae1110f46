"""Watches JAX construct colocated objects, and saves and loads their state.

This runs in the sidecar, whose interpreter need not have Byways or its other dependencies.
"""

import contextlib
import copyreg
import functools
import hashlib
import inspect
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl
from jax.experimental.colocated_python import obj_backend, serialization

MAX_STATE_BYTES = 64 << 20
MAX_SETUP_CALLS, MAX_SETUP_BYTES = 4, 256 << 10
_NOT_CONSTRUCTED = b"-"
_ADVICE = "Give its class the methods get_state() and set_state(state)"


class LostError(Exception):
    """A method was called on an object that this host has lost."""


class UnsavableError(Exception):
    """The state of a colocated object cannot be saved."""


class _Call(threading.local):
    function = 0
    lost: dict[int, str]
    saving = False


_call = _Call()


class Origins:
    """Records how one colocated object got its iterators and datasets, so it can be rebuilt.

    Those that the constructor made need not be pickled, since it would make them again. But a
    constructor gets no arrays, so a data loader may make them in a method instead, as MaxText's
    does. The object's first calls, up to the one that adds an attribute with `get_state`, are
    therefore recorded as its `setup`, to be repeated in a rebuild.
    """

    def __init__(self, target: Any) -> None:
        self._made = weakref.WeakValueDictionary[str, Any]()
        self._note(target, lambda value: _is_dataset(value) or _keeps_state(value))
        self._sampled = weakref.WeakValueDictionary[str, Any]()
        self._samples: dict[str, tuple[Any, bytes]] = {}
        self._constructed = set(_stateful(target))
        self.setup: tuple[bytes, ...] = ()
        self.recording = not _keeps_state(target)
        """True while method calls are still being recorded in `setup`."""

    def _note(self, target: Any, wanted: Callable[[Any], bool]) -> None:
        for name, value in getattr(target, "__dict__", {}).items():
            if wanted(value):
                with contextlib.suppress(TypeError):  # The value cannot be referred to weakly.
                    self._made[name] = value

    def call(self, target: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if not self.recording:
            return getattr(target, method)(*args, **kwargs)
        calls = (*self.setup, _pickle_call(method, args, kwargs))
        self.setup, self.recording = (), False  # A call that raises cannot be repeated.
        result = getattr(target, method)(*args, **kwargs)
        if all(calls) and _stateful(target).keys() - self._constructed:
            self.setup = calls
            self._note(target, _is_dataset)
        elif all(calls) and len(calls) < MAX_SETUP_CALLS:
            self.setup, self.recording = calls, True
        return result

    def repeat_setup(self, target: Any) -> None:
        for call in self.setup:
            method, args, kwargs = serialization._deserialize(call)
            getattr(target, method)(*args, **kwargs)
        self._note(target, _is_dataset)

    def is_original(self, name: str, value: Any) -> bool:
        return self._made.get(name) is value

    def sample(self, name: str, iterator: Any) -> tuple[Any, bytes]:
        """Returns a state of `iterator`, and a digest of the element that follows that state.

        A rebuild uses the pair to check that it has made the same iterator. The pair is taken once
        for each iterator, and leaves the iterator's position as it was.
        """
        if self._sampled.get(name) is not iterator:
            state = iterator.get_state()
            self._samples[name] = state, (digest := _digest_of_next(iterator))
            iterator.set_state(state)
            if digest:
                self._sampled[name] = iterator
        return self._samples[name]


def _pickle_call(method: str, args: Any, kwargs: Any) -> bytes:
    """Pickles a method call. Returns b"" if its arguments are too large or cannot be pickled."""
    with contextlib.suppress(Exception), _saving():
        if sum(leaf.nbytes for leaf in jax.tree.leaves((args, kwargs))) <= MAX_SETUP_BYTES:
            return serialization._serialize((method, args, kwargs))
    return b""


class _Recorded:
    """A stand-in for a colocated object, which records its method calls in `Origins`.

    JAX only looks up methods on the object, so every attribute is taken for a method.
    """

    def __init__(self, target: Any, origins: Origins) -> None:
        self.call = functools.partial(origins.call, target)

    def __getattribute__(self, method: str) -> Any:
        return functools.partial(object.__getattribute__(self, "call"), method)


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    _call.saving = True
    try:
        yield
    finally:
        _call.saving = False


def _digest_of_next(iterator: Any) -> bytes:
    leaves = jax.tree.leaves(next(iterator, None))
    data = b"".join(pickle.dumps(np.asarray(leaf)) for leaf in leaves)
    return data and hashlib.sha256(data).digest()


class Objects:
    """Tracks this sidecar's colocated objects by JAX's uid, and saves and loads their state."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._origins: dict[int, Origins] = {}
        self._half_built: set[int] = set()
        self._uid_of: dict[int, int] = {}
        self._states: dict[int, bytes] = {}
        """Loaded states, by uid, whose objects do not exist yet.

        Only a call of one of its methods constructs an object, which then gets its state.
        """
        self._rebuilt: dict[int, Any] = {}
        """Strong references, by uid, to the objects that are being rebuilt after a loss.

        JAX keeps an object alive only through its methods, and a new sidecar has only some of them.
        """

    def install(self) -> None:
        store: Any = obj_backend.SINGLETON_OBJECT_STORE
        get_or_create = store.get_or_create

        def watched(uid: int, construct: Callable[[], Any]) -> Any:
            if sys._getframe(1).f_code.co_name == "__del__" or not _call.function:
                return get_or_create(uid, construct)
            self._uid_of[_call.function] = uid
            _refuse_if_lost(uid)
            target = get_or_create(uid, lambda: self._construct(uid, construct))()
            origins = self._origins.get(uid)
            return lambda: _Recorded(target, origins) if origins and origins.recording else target

        store.get_or_create = watched
        copyreg.pickle(ArrayImpl, _reduce_array)

    def _construct(self, uid: int, construct: Callable[[], Any]) -> Any:
        reference = construct()
        target = self._live[uid] = reference.strong_ref
        self._origins[uid] = Origins(target)
        weakref.finalize(target, self._origins.pop, uid, None).atexit = False
        if uid in self._states:
            self._half_built.add(uid)
            _set_state(target, self._origins[uid], self._states.pop(uid))
            self._half_built.remove(uid)
        if uid in self._rebuilt:
            self._rebuilt[uid] = target
        return reference

    @contextlib.contextmanager
    def calling(self, function: int, lost: dict[int, str]) -> Iterator[None]:
        _call.function, _call.lost = function, lost
        try:
            _refuse_if_lost(self._uid_of.get(function, 0))
            yield
        finally:
            _call.function = 0

    def found_by(self, function: int) -> list[tuple[int, int]]:
        return [(function, self._uid_of[function])] if function in self._uid_of else []

    def save(self, uid: int) -> bytes:
        _refuse_if_lost(uid)
        if uid in self._half_built:
            raise UnsavableError("an object could not be given its state after a loss")
        if (target := self._live.get(uid)) is None:
            return self._states.get(uid, _NOT_CONSTRUCTED)
        name = type(target).__name__
        try:
            with _saving():
                state = _get_state(target, self._origins[uid])
        except Exception as error:
            raise UnsavableError(
                f"the state of a {name} cannot be taken: {error}. {_ADVICE}"
            ) from None
        if len(state) > MAX_STATE_BYTES:
            raise UnsavableError(
                f"a {name} has over {MAX_STATE_BYTES >> 20} MiB of state. {_ADVICE}"
            )
        return state

    def hold(self, uid: int) -> Any:
        """Keep an object that is being rebuilt alive until `release`."""
        target = self._rebuilt[uid] = self._live.get(uid)
        return target

    def hold_all(self) -> None:
        self._rebuilt.update(self._live)

    def load(self, uid: int, state: bytes) -> None:
        target = self.hold(uid)
        if state == _NOT_CONSTRUCTED:
            return
        if target is None:
            self._states[uid] = state
        else:
            _set_state(target, self._origins[uid], state)

    def release(self, uids: Iterable[int]) -> None:
        for uid in uids:
            self._rebuilt.pop(uid, None)
            self._states.pop(uid, None)


def _refuse_if_lost(uid: int) -> None:
    if reason := _call.lost.get(uid):
        raise LostError(
            f"its colocated object is lost, since {reason}. The object is not constructed afresh, "
            "which would repeat what it has done: make a new one"
        )


def _keeps_state(value: Any) -> bool:
    if isinstance(value, type) or not (hasattr(value, "get_state") and hasattr(value, "set_state")):
        return False
    try:
        inspect.signature(value.get_state).bind()
    # This `get_state` takes an argument, so it is meant for the client to call, with an array.
    except TypeError:
        return False
    except ValueError:  # A compiled function need not have a signature.
        pass
    return True


def _stateful(target: Any) -> dict[str, Any]:
    attributes = dict(getattr(target, "__dict__", {}))
    return {name: it for name, it in attributes.items() if _keeps_state(it)}


def _get_state(target: Any, origins: Origins) -> bytes:
    """Pickles an object's state: what its `get_state` returns, or else its attributes' states."""
    if _keeps_state(target):
        return serialization._serialize((True, target.get_state()))
    attributes = dict(vars(target))
    states = {name: it.get_state() for name, it in attributes.items() if _keeps_state(it)}
    # A dataset beside an iterator only describes the data. The constructor makes it again, so it is
    # not saved.
    described = [
        name
        for name, it in attributes.items()
        if states and _is_dataset(it) and origins.is_original(name, it)
    ]
    rest = {name: it for name, it in attributes.items() if name not in (*states, *described)}
    samples = {
        name: origins.sample(name, it)
        for name, it in attributes.items()
        if name in states and isinstance(it, Iterator) and not origins.is_original(name, it)
    }
    setup = origins.setup, origins.recording
    return serialization._serialize((False, (states, rest, described, samples, setup)))


def _is_dataset(value: Any) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return "grain" in packages and not isinstance(value, Iterator)


def _set_state(target: Any, origins: Origins, saved: bytes) -> None:
    own, state = serialization._deserialize(saved)
    if own:
        target.set_state(state)
        return
    (states, rest, described, samples, setup), attributes = state, vars(target)
    origins.setup, origins.recording = setup
    if states.keys() - attributes.keys():
        origins.repeat_setup(target)
    for name in attributes.keys() - {*states, *rest, *described}:
        del attributes[name]
    attributes.update(rest)
    for name, each in states.items():
        if name in attributes and name in samples:
            attributes[name].set_state(samples[name][0])
        if name not in attributes or (
            name in samples and _digest_of_next(attributes[name]) != samples[name][1]
        ):
            raise LostError(
                f"a colocated object cannot be rebuilt: the constructor of {type(target).__name__} "
                f"does not make the {name} that it had. {_ADVICE}"
            )
        attributes[name].set_state(each)


def _reduce_array(array: Any) -> Any:
    """Pickles a JAX array. Within an object's saved state, only this host's shards are kept."""
    if not _call.saving:
        return array.__reduce__()
    shape = array.shape

    def bounds(part: Any) -> Any:
        return tuple(span.indices(size) for span, size in zip(part, shape, strict=True))

    shards = {bounds(shard.index): np.asarray(shard.data) for shard in array.addressable_shards}
    # Local functions, since a sidecar cannot import this module by name.
    arguments = shape, array.sharding, lambda part: shards[bounds(part)], array.dtype
    return jax.make_array_from_callback, arguments
