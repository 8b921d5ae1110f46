"""Handing shards to the links that lead to other workers."""

import math
from collections.abc import Callable

import numpy as np

from byways.base.errors import Failure
from byways.ifrt.sharding import box_shape
from byways.platforms import AnyShard, Shard
from byways.protocol.instructions import Send
from byways.protocol.reports import Undelivered
from byways.worker.buffers.blocks import Block
from byways.worker.host import Host
from byways.worker.services.launch_order import OUTGOING, Turn
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.reading import bring_to_host, read
from byways.worker.transfer.sender import OutgoingShard, Sender
from byways.worker.transfer.staging import Outflow

_UNSTAGED_BYTES = 256 << 10


class Sends:
    """Sends one client's shards to other workers, as the proxy's `Send` instructions say.

    On an accelerator, a copy queues behind the device's programs. If such a program waited for a
    host that waits for the copy, neither would end. So later collectives between hosts wait until
    the shard has left its device.
    """

    def __init__(
        self,
        host: Host,
        thread_pools: ThreadPools,
        blocks: dict[int, Block],
        sender_to: Callable[[int], Sender],
    ) -> None:
        self._host, self._thread_pools, self._blocks, self._sender_to = (
            host,
            thread_pools,
            blocks,
            sender_to,
        )
        self._turns: set[Turn] = set()

    def close(self) -> None:
        for turn in list(self._turns):
            turn.leave()

    def send(self, instruction: Send) -> None:
        sender, thread_pools, box = (
            self._sender_to(instruction.host_slot),
            self._thread_pools,
            instruction.box,
        )
        session, transfer, source = instruction.session, instruction.transfer, instruction.handle
        turn = None
        if self._host.platform.ordered:
            self._turns.add(turn := self._host.launch_order.queue([OUTGOING], Sends))

        def leave() -> None:
            if turn is not None:
                self._turns.discard(turn)
                turn.leave()

        def send(taken: list[Shard] | Failure) -> None:
            if isinstance(taken, Failure):
                self._host.report(Undelivered(session, instruction.host_slot, transfer, taken))
            else:
                sender.send(OutgoingShard(session, transfer, taken[0]))
            leave()

        def take(taken: list[AnyShard] | Failure) -> None:
            if turn is None or isinstance(taken, Failure) or isinstance(taken[0], np.ndarray):
                return bring_to_host(taken, send, thread_pools, box)
            shard = taken[0]
            size = math.prod(box_shape(box) if box else shard.shape) * shard.itemsize
            if size <= _UNSTAGED_BYTES:
                return bring_to_host(taken, send, thread_pools, box)
            # Wait for the turn, or the link would block behind a collective that may need the link.
            outgoing = OutgoingShard(session, transfer, Outflow(shard, box, leave))
            turn.come.when_done(lambda _: sender.send(outgoing), thread_pools.fail)

        read(self._blocks[source], [instruction.position], take, thread_pools)
