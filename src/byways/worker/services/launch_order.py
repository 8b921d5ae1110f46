"""Making runs take their turns in the proxy's order, across gangs and clients.

A GPU runs its kernels one after another. If two hosts launched two collectives in opposite orders,
each would wait for the other for ever. So all hosts launch in the proxy's order of instructions.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from byways.worker.buffers.blocks import Block

COLLECTIVES = -1
"""The id of the resource that every gang of several devices needs, so only one runs at a time.

The other resources in a `LaunchOrder` are `OUTGOING` and the devices, whose ids are their indices.
"""
OUTGOING = -2
"""The id of the resource that orders sends to other hosts against collectives between hosts."""


class Turn:
    """The place of one run or send in the launch order, for the resources that it needs."""

    def __init__(self, launch_order: "LaunchOrder", resources: Sequence[int]) -> None:
        self._launch_order, self.resources = launch_order, resources
        self.come = Block(())
        """A block that is done once this turn may go ahead.

        That is when all earlier turns of other owners have left the resources that it needs.
        """
        self.ahead = 0
        self.groups: list[set[Turn]] = []

    def leave(self) -> None:
        """Release this turn, even if it is still waiting. Any thread may call this."""
        self._launch_order.leave(self)


class _TurnGroup(NamedTuple):
    """Consecutive turns of one owner, such as a lane.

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
