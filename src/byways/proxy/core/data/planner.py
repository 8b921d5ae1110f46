"""Plans a reshard: which regions of which source shards fill each target shard."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from byways.base.shapes import Box
from byways.base.topology import VirtualDevice


class Copy(NamedTuple):
    """A copy of the region `box` of source shard number `source` to `into` of a target shard.

    A region of None is the whole shard.
    """

    source: int
    box: Box | None = None
    into: Box | None = None


Plan = tuple[tuple[Copy, ...], ...]
"""For each target shard, the copies that fill it."""


def _overlap(one: Box, other: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return box if all(start < stop for start, stop in box) else None


def _within(box: Box, outer: Box) -> Box | None:
    if box == outer:
        return None
    return tuple((a - origin, b - origin) for (a, b), (origin, _) in zip(box, outer, strict=True))


def _nearest(holders: list[int], devices: Sequence[VirtualDevice], target: VirtualDevice) -> int:
    """Returns the one of `holders`, which are indices into `devices`, that is nearest to `target`.

    The same device is best, then the same host, then the same slice. Ties are spread over hosts.
    """
    for near in (
        [at for at in holders if devices[at].id == target.id],
        [at for at in holders if devices[at].host == target.host],
        [at for at in holders if devices[at].slice == target.slice],
    ):
        if near:
            holders = near
            break
    hosts = sorted({devices[at].host for at in holders})
    return next(at for at in holders if devices[at].host == hosts[target.host % len(hosts)])


@functools.lru_cache(256)
def plan_copies(
    source_boxes: tuple[Box, ...],
    source_devices: tuple[VirtualDevice, ...],
    target_boxes: tuple[Box, ...],
    target_devices: tuple[VirtualDevice, ...],
) -> Plan:
    replicas: dict[Box, list[int]] = {}
    for index, box in enumerate(source_boxes):
        replicas.setdefault(box, []).append(index)
    return tuple(
        tuple(
            Copy(
                _nearest(holders, source_devices, device), _within(part, box), _within(part, target)
            )
            for box, holders in replicas.items()
            if (part := _overlap(box, target)) is not None
        )
        for target, device in zip(target_boxes, target_devices, strict=True)
    )
