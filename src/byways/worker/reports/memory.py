"""Counting a worker's memory, for the status, the metrics and `memory_stats()`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from byways.protocol.instructions import Measure
from byways.protocol.readings import Holding, Memory, Totals
from byways.worker.buffers.blocks import Root, shared_root
from byways.worker.session import Session


def _buffers(
    number: int, session: Session, shards: Iterable[tuple[int, int]], seen: set[Root]
) -> list[int]:
    """The byte sizes of a session's `shards`, each given as an array id and a local shard index.

    Memory that is in `seen` is skipped, and the rest is added to it, so shared memory counts once.
    """
    sizes, blocks = [], session.blocks
    for handle, position in shards:
        if (block := blocks.get(handle)) is not None and block.error is None:
            root = shared_root(number, block, handle, position)
            if root not in seen and block.sizes[position]:
                seen.add(root)
                sizes.append(block.sizes[position])
    return sizes


def totals(asked: Measure, sessions: Mapping[int, Session]) -> Totals:
    """All the bytes that these sessions hold, whether or not the proxy knows of them."""
    seen, by_session = set[Root](), {}

    def size(number: int, handles: Iterable[int]) -> int:
        blocks = sessions[number].blocks
        shards = ((h, at) for h in handles if h in blocks for at in range(len(blocks[h].sizes)))
        return sum(_buffers(number, sessions[number], shards, seen))

    for number in sorted(sessions, key=lambda number: number == asked.published):
        arrays = sessions[number].blocks.keys() - asked.copies.get(number, ())
        by_session[number] = size(number, arrays) + sessions[number].inbox.bytes_held()
    return Totals(by_session, sum(size(n, asked.copies.get(n, ())) for n in sessions))


def by_device(holdings: list[Holding], sessions: Mapping[int, Session]) -> list[Memory]:
    """Each session's memory on each device. Shared memory counts for the first session only."""
    shards: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for holding in holdings:
        for position, device in enumerate(holding.devices):
            shards[holding.session, device] += [(handle, position) for handle in holding.handles]
    counted, seen = [], defaultdict[int, set[Root]](set)
    for (number, device), each in shards.items():
        sizes = _buffers(number, sessions[number], each, seen[device]) if number in sessions else []
        counted.append(Memory(number, device, sum(sizes), len(sizes)))
    return counted
