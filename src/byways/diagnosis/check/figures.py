"""What `byways check` measures, and which figures are far worse than their peers."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from byways.observe.render import format_bytes, format_seconds

FAR = 4
"""How many times worse than its peers a figure must be to count as slow."""
_NOTICEABLE_SECONDS = 0.005  # Waking a thread can add nearly this much to a healthy delay.


@dataclass(frozen=True)
class Host:
    """A worker's host, or the head, as `byways check` names and groups it."""

    name: str
    machine: str
    slice: int | None = None
    """The index of the host's slice. It is None for the head, which also stands for the client."""
    rank: int | None = None
    devices: tuple[int, ...] = ()


class Quantity(enum.StrEnum):
    """A kind of figure that `byways check` measures. Its value is the field's name in JSON."""

    CALL = "call_seconds"
    SPEED = "flops_per_device"
    BANDWIDTH = "bytes_per_second"
    LATENCY = "latency_seconds"
    ALL_REDUCE = "all_reduce_bytes_per_second"

    @property
    def is_delay(self) -> bool:
        return self in (Quantity.CALL, Quantity.LATENCY)

    def cost(self, value: float) -> float:
        """Returns a measured `value` on a scale where lower is better: a delay, or 1 / a rate."""
        return value if self.is_delay else 1 / value

    def spell(self, value: float | None) -> str:
        if value is None or self.is_delay:
            return format_seconds(value)
        if self is Quantity.SPEED:
            return f"{value / 1e9:,.1f} GFLOP/s"
        return f"{format_bytes(int(value))}/s"


@dataclass(frozen=True)
class Measure:
    """What one figure measures: a quantity, on certain hosts."""

    quantity: Quantity
    hosts: tuple[Host, ...]
    """The hosts measured: one host, a link's sender and receiver, or a collective's members."""

    @property
    def is_link(self) -> bool:
        return self.quantity in (Quantity.BANDWIDTH, Quantity.LATENCY)

    @property
    def peer_group(self) -> tuple[object, ...]:
        """A key that is equal for measures whose figures can fairly be compared.

        Links within a machine, within a slice and between slices get different keys.
        """
        machines, slices = ({getattr(h, n) for h in self.hosts} for n in ("machine", "slice"))
        sizes = tuple(len(host.devices) for host in self.hosts)
        return self.quantity, sizes, len(machines) == 1, len(slices) == 1


Figures = dict[Measure, float]


def keep_best(figures: Figures, new: Mapping[Measure, float]) -> None:
    for measure, value in new.items():
        figures[measure] = min(value, figures.get(measure, value), key=measure.quantity.cost)


def find_slow(figures: Mapping[Measure, float]) -> Figures:
    """Finds the measures whose figures are far worse than those of comparable measures.

    Returns the usual figure for each of them. That is the best quartile of the comparable figures
    and not their median, since one bad host of three spoils most of the links.
    """
    groups = defaultdict(list)
    for measure, value in figures.items():
        groups[measure.peer_group].append(value)
    usual = {}
    for group, values in groups.items():
        values.sort(key=Quantity(str(group[0])).cost)
        usual[group] = values[(len(values) - 1) // 4]
    slow = {}
    for measure, value in figures.items():
        quantity, peers = measure.quantity, usual[measure.peer_group]
        slack = _NOTICEABLE_SECONDS * quantity.is_delay
        if quantity.cost(value) > FAR * quantity.cost(peers) + slack:
            slow[measure] = peers
    return slow


def common_causes(measures: Iterable[Measure], slow: Iterable[Measure]) -> list[Host]:
    """Finds the hosts to blame for slow links.

    A host is blamed if links to several other workers were measured, and all of them are slow.
    """
    tried, bad = _neighbours(measures), _neighbours(slow)
    return [host for host, others in bad.items() if len(others) > 1 and others == tried[host]]


def _neighbours(measures: Iterable[Measure]) -> dict[Host, set[Host]]:
    neighbours = defaultdict(set)
    for measure in measures:
        if measure.is_link and all(host.devices for host in measure.hosts):
            first, second = measure.hosts
            neighbours[first].add(second)
            neighbours[second].add(first)
    return neighbours
