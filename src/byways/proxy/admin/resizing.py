"""Adds slices to a running proxy, or removes its last slices."""

from typing import Any

from byways.base.errors import BywaysError, Code, refusal
from byways.base.topology import SliceShape, Topology, parse_topology
from byways.proxy.core.proxy import Proxy
from byways.proxy.io.placement import Placement


def _shapes(proxy: Proxy, order: Any) -> list[SliceShape]:
    """The shapes of all slices after a resize. A new slice with no shape copies the last one's."""
    match order:
        case {"slices": int(count), "shapes": list(given)} if all(type(s) is str for s in given):
            pass
        case _:
            raise refusal("resize takes a number of slices, and a list of the new ones' shapes")
    shapes = list(proxy.fleet.topology.shapes[: proxy.fleet.wanted])
    try:
        shapes += map(parse_topology, given)
        Topology(shapes := (shapes + shapes[-1:] * min(count, 10**4))[: max(count, 0)])
    except BywaysError as error:
        raise refusal(str(error)) from None
    return shapes


def resize(proxy: Proxy, placement: Placement, order: Any) -> dict[str, Any]:
    """Resize the cluster. Returns the physical slices that are kept, and those that are freed."""
    fleet, shapes, outages = proxy.fleet, _shapes(proxy, order), proxy.outages
    known = fleet.topology.shapes
    for index, (old, new) in enumerate(zip(known, shapes, strict=False)):
        if old != new:
            raise refusal(f"slice {index} has been {old}, so it cannot come back as {new}")
    if len(shapes) > len(known) and fleet.topology.first_cpu:
        raise refusal(f"accelerators cannot grow past the {len(known)} slices that they began with")
    if outages is not None and outages.suspended:
        raise refusal("it is suspended: resume it first", Code.FAILED_PRECONDITION)
    if outages and outages.policy.patient and len(shapes) == 1 and not outages.policy.scratch:
        raise refusal("--repair needs a second slice for its safe copies, or --scratch")
    physical = [each.lease and each.lease.physical for each in fleet.slices[: fleet.wanted]]
    placement.resize(shapes)
    return {"kept": physical[: len(shapes)], "freed": physical[len(shapes) :]}
