"""Has the proxy send ("push") a jit call's small results before the program asks for them.

A result is pushed if the program fetched the same result of an earlier call, which saves a round
trip. The request to push travels with the upload of a small NumPy or scalar argument, so only calls
that have such an argument can make it.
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
    """Records which results of one jitted function the program reads back to the client.

    On later calls the proxy sends ("pushes") those results without waiting to be asked.
    """

    def __init__(self, transfers: Transfers, leaves: Sequence[Leaf | None], guard: Any) -> None:
        """Create the record of a jitted function, with no result yet chosen to be sent unasked.

        `leaves` has the type and shards of each result, or None for one that cannot be sent so.
        `guard` is JAX's transfer guard option for device-to-host transfers.
        """
        self.transfers, self.leaves, self.guard = transfers, leaves, guard
        self.wanted: dict[int, Leaf] = {}
        self.arguments: list[Any] = []
        """The small arguments that were uploaded for the function's latest call.

        They are kept until that call's results have been read, so that one request frees them all.
        """
        self.weak = weakref.ref(self)
        """A weak reference to this object, for thread-local state to hold.

        A strong one would keep the backend connected after JAX has dropped it.
        """


class _Push(NamedTuple):
    function: weakref.ref[Pushable]
    receiver: Receiver
    indices: list[int]
    results: list[weakref.ref[Any]]
    era: object


class _Latest(threading.local):
    """Remembers each thread's latest jit call that uploaded a small argument.

    It also tracks those results of the call that the proxy sends ahead of any fetch (a push).
    """

    era: ClassVar[object] = None
    """A marker that is replaced whenever any array changes in place, as a `jax.Ref` does.

    Results that the proxy was asked to send under an earlier marker may be stale, and are not used.
    """
    call: tuple[weakref.ref[Pushable], list[int]] | None = None
    """The jitted function that this thread called last, and the `id` of each of its results."""
    asked: _Push | None = None
    """The running jit call's request to have its results sent early, until the call returns."""
    push: _Push | None = None

    def ask(self, function: Pushable, arguments: list[Any]) -> plugin.Push | None:
        """Build the request that has the proxy send a jit call's results as soon as they exist.

        The caller sends it with the last of the call's small uploaded `arguments`. Returns None if
        no result of `function` is known to be wanted, or if no connection is idle.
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
        """Discard any results that the proxy sent early and that this thread has not read.

        Later calls of their function stop asking for early results, since these went unused.
        """
        push, self.push, self.asked = self.push, None, None
        if push is not None and (function := push.function()) is not None:
            function.wanted, function.arguments = {}, []
            shards = sum(len(leaf.indices) for leaf in _leaves_of(function, push))
            function.transfers.give_back(push.receiver, shards)

    def learn(self, fetched: Iterable[Any]) -> None:
        """Note which results of the latest jit call were `fetched`, to send them early next time.

        Arrays are matched by `id`. If Python has reused an id, that only costs a needless transfer.
        """
        if self.call is not None and (function := self.call[0]()) is not None:
            for at in map(self.call[1].index, set(map(id, fetched)).intersection(self.call[1])):
                if (leaf := function.leaves[at]) and len(function.wanted) < _MAX_RESULTS:
                    function.wanted = function.wanted | {at: leaf}

    def receive(self, array: Any) -> bool:
        """Cache `array`'s NumPy value if the proxy has sent it unasked. Returns whether it did."""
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
