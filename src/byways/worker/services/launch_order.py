"""Makes runs launch in the order that the proxy sent them, across all clients and device lists.

A GPU runs its kernels one after another. If two hosts launched two collectives in opposite orders,
each would wait for the other for ever. So all hosts launch in the proxy's order of instructions.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from byways.worker.buffers.blocks import Block

COLLECTIVES = -1
"""The id of a queue that every run on several devices joins.

It keeps the collectives of different clients or device lists from running at the same time.

The other queues in a `LaunchOrder` are `OUTGOING` and one for each device, whose id is its index.
"""
OUTGOING = -2
"""The id of a queue that keeps sends to other hosts and collectives between hosts in order.

Both join it, so neither overtakes an earlier one of the other kind, which could deadlock.
"""


class Turn:
    """One run's or send's place in the queue of each resource that it needs, such as a device."""

    def __init__(self, launch_order: "LaunchOrder", resources: Sequence[int]) -> None:
        self._launch_order, self.resources = launch_order, resources
        self.come = Block(())
        """An event that fires once the run or send may go ahead.

        That is when no work of another owner is ahead of it in any of its queues.
        """
        self.ahead = 0
        self.groups: list[set[Turn]] = []

    def leave(self) -> None:
        """Give up this place in every queue, even while still waiting. Any thread may call this."""
        self._launch_order.leave(self)


class _TurnGroup(NamedTuple):
    """Consecutive entries in one resource's queue that have the same owner, such as a `Lane`.

    They are all admitted at once, since the owner keeps them in order itself.
    """

    owner: object
    turns: set[Turn]


class LaunchOrder:
    """A queue for each resource, such as a device, that admits work in the order of its arrival."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[int, deque[_TurnGroup]] = defaultdict(deque)

    def queue(self, resources: Sequence[int], owner: object = None) -> Turn:
        turn = Turn(self, resources)
        with self._lock:
            for queue in (self._queues[resource] for resource in resources):
                if not queue or owner is None or queue[-1].owner is not owner:
                    queue.append(_TurnGroup(owner, set()))
                queue[-1].turns.add(turn)
                turn.groups.append(queue[-1].turns)
                turn.ahead += len(queue) > 1
            turn.come.done = not turn.ahead
        return turn

    def leave(self, turn: Turn) -> None:
        due: list[Turn] = []
        with self._lock:
            while turn.groups:
                turn.groups.pop().remove(turn)
            for queue in (self._queues[resource] for resource in turn.resources):
                while queue and not queue[0].turns:
                    queue.popleft()
                    for waiting in queue[0].turns if queue else ():
                        waiting.ahead -= 1
                        due += [waiting] * (not waiting.ahead)
        for waiting in due:
            waiting.come.fill([])
