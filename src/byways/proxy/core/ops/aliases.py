"""Delays the ops that make an array out of one shard of another array.

To fetch an array, the client takes it apart into such aliases, fetches those that it needs, and
drops them all. The workers need to hear only of the fetches.
"""

from collections.abc import Callable

import msgspec

from byways.proxy.core.ops.ops import Alias, Fetch, Free, Op


class Aliases:
    """Holds back ops that make an array of one shard of another, in case it is only fetched.

    A fetch of such an array reads the original shard instead, so workers may never have to make it.
    """

    def __init__(self, pass_on: Callable[[Op], None]) -> None:
        self._pass_on = pass_on
        self.waiting: dict[int, Alias] = {}
        self._sources: set[int] = set()

    def add(self, op: Alias) -> None:
        if op.part.handle in self.waiting:
            self.release()
        self.waiting[op.handle] = op
        self._sources.add(op.part.handle)

    def fetch(self, op: Fetch) -> None:
        if alias := self.waiting.get(op.handle):
            source, array, shard, *_ = alias.part
            position = array.device_list.position_of[shard]
            op = msgspec.structs.replace(op, handle=source, position=position)
        self._pass_on(op)

    def free(self, op: Free) -> None:
        made = [handle for handle in op.handles if not self.waiting.pop(handle, None)]
        if not (self.waiting and self._sources.isdisjoint(made)):
            self.release()
        if made:
            self._pass_on(Free(None, op.device_list, made))

    def release(self) -> None:
        waiting, self.waiting = self.waiting, {}
        self._sources.clear()
        for op in waiting.values():
            self._pass_on(op)
