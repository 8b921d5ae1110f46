"""Has the proxy send a jit call's small results before the program asks for them (a push).

A result is pushed if the program fetched the same result of an earlier call, and its fetch then
needs no request. Only a call with a small NumPy or scalar argument can ask for a push, since that
argument's upload is the plugin's only means to name a run.
"""

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from byways.client.packs import Leaf
from byways.client.transfers import Receiver, Transfers
from byways.protocol import plugin

_MAX_RESULTS = 16


def receive(
    transfers: Transfers, receiver: Receiver, arrays: list[Any], leaves: list[Leaf]
) -> None:
    """Read the values of `arrays` from `receiver`, and cache each in its `jax.Array`.

    After a failure no array has a value, and the receiver is not used again.
    """
    values, targets, scattered = [], [], []
    for leaf in leaves:
        values.append(value := np.empty(leaf.shape, leaf.dtype))
        for index in leaf.indices:
            part = value[index] if len(leaf.indices) > 1 else value
            if not part.flags.c_contiguous:
                scattered.append((part, part := np.empty(leaf.shard_shape, leaf.dtype)))
            targets.append(part.reshape(-1).view(np.uint8).data)
    try:
        receiver.read(targets)
    except OSError:
        receiver.close()
        return
    transfers.give_back(receiver, len(targets))
    for part, shard in scattered:
        part[...] = shard
    for array, value in zip(arrays, values, strict=True):
        value.flags.writeable = False
        if array is not None and not array.is_deleted():
            array._npy_value = value


class Pushable:
    """Records which results of one jitted function the program fetches, to have those pushed."""

    def __init__(self, transfers: Transfers, leaves: Sequence[Leaf | None], guard: Any) -> None:
        """Begin with no result to push.

        `leaves` describes each of the function's results, with None for one that cannot be pushed.
        `guard` is JAX's transfer guard option for fetches.
        """
        self.transfers, self.leaves, self.guard = transfers, leaves, guard
        self.wanted: dict[int, Leaf] = {}
        self.arguments: list[Any] = []
        """Arrays uploaded for the latest call, kept alive until its pushed results are read.

        One request then frees them all.
        """
        self.weak = weakref.ref(self)
        """A weak reference for thread-local state, which must not keep an old backend connected."""


class _Push(NamedTuple):
    function: weakref.ref[Pushable]
    receiver: Receiver
    indices: list[int]
    results: list[weakref.ref[Any]]
    era: object


class _Latest(threading.local):
    """Tracks each thread's latest jit call with a small argument, and the push of its results."""

    era: ClassVar[object] = None
    """A token that is replaced whenever any array's contents are, as happens to a `jax.Ref`.

    A push that was asked for under an earlier token may be stale, and is not used.
    """
    call: tuple[weakref.ref[Pushable], list[int]] | None = None
    """The jitted function that this thread called last, and the `id` of each of its results."""
    asked: _Push | None = None
    """The push that a call has asked for, until that call returns."""
    push: _Push | None = None

    def ask(self, function: Pushable, arguments: list[Any]) -> plugin.Push | None:
        """Note that a call of `function` begins, and return a request to push its results, if any.

        The caller sends that request with the upload of the call's last small argument.
        """
        self.forget()
        wanted = function.wanted
        if not wanted or (receiver := function.transfers.idle_receiver()) is None:
            return None
        function.arguments = arguments
        self.asked = _Push(function.weak, receiver, list(wanted), [], self.era)
        return plugin.Push(receiver.tag, [(at, leaf.spread.holders) for at, leaf in wanted.items()])

    def returned(self, function: Pushable, results: Sequence[Any]) -> None:
        asked, self.asked = self.asked, None
        self.call = function.weak, list(map(id, results))
        if asked is not None and asked.function is function.weak:
            asked.results.extend([weakref.ref(results[at]) for at in asked.indices])
            self.push = asked

    def forget(self) -> None:
        """Discard this thread's unread push, if any, and stop pushing that function's results."""
        push, self.push, self.asked = self.push, None, None
        if push is not None and (function := push.function()) is not None:
            function.wanted, function.arguments = {}, []
            shards = sum(len(leaf.indices) for leaf in _leaves_of(function, push))
            function.transfers.give_back(push.receiver, shards)

    def learn(self, fetched: Iterable[Any]) -> None:
        """Note which `fetched` arrays are results of the latest call, to push those next time.

        Arrays are matched by `id`. One that Python has reused costs only a needless push.
        """
        if self.call is not None and (function := self.call[0]()) is not None:
            for at in map(self.call[1].index, set(map(id, fetched)).intersection(self.call[1])):
                if (leaf := function.leaves[at]) and len(function.wanted) < _MAX_RESULTS:
                    function.wanted = function.wanted | {at: leaf}

    def receive(self, array: Any) -> bool:
        """Read `array`'s value if the proxy has pushed it. Returns whether the value is cached."""
        if (push := self.push) is None or (function := push.function()) is None:
            return False
        results = [result() for result in push.results]
        is_pushed = array is not None and id(array) in map(id, results)
        is_valid = push.era is self.era and function.transfers.usable
        if not (is_pushed and is_valid) or function.guard.value not in (None, "allow"):
            return False
        self.push = None
        receive(function.transfers, push.receiver, results, _leaves_of(function, push))
        function.arguments = []
        return array._npy_value is not None


def _leaves_of(function: Pushable, push: _Push) -> list[Leaf]:
    return [leaf for at in push.indices if (leaf := function.leaves[at])]


def begin_new_era() -> None:
    _Latest.era = object()


latest = _Latest()
