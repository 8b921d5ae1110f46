"""Writes metrics in Prometheus's text format.

This module is slow to import, so import it on first use.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from byways.observe.http import Response
from byways.protocol.readings import BOUNDS, Histogram

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
"""The content type of a scrape. The library's own constant differs between its releases."""
_LIMITS = [*(f"{bound:g}" for bound in BOUNDS), "+Inf"]

Labels = Mapping[str, int | str]


class Exposition(Collector):
    """The metrics of one scrape. All rows of a metric have the same labels, in the same order."""

    def __init__(self) -> None:
        self._families: list[Metric] = []

    def numbers(self, name: str, about: str, rows: float | Sequence[tuple[Labels, float]]) -> None:
        """Add a metric: a counter if `name` ends in `_total`, and otherwise a gauge."""
        rows = rows if isinstance(rows, Sequence) else [({}, rows)]
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        self._families.append(family := kind(name, about, labels=list(rows[0][0] if rows else ())))
        for labels, value in rows:
            family.add_metric(list(map(str, labels.values())), value)

    def histograms(self, name: str, about: str, rows: Sequence[tuple[Labels, Histogram]]) -> None:
        family = HistogramMetricFamily(name, about, labels=list(rows[0][0] if rows else ()))
        self._families.append(family)
        for labels, histogram in rows:
            buckets = list(zip(_LIMITS, itertools.accumulate(histogram.counts), strict=True))
            family.add_metric(list(map(str, labels.values())), buckets, histogram.seconds)

    def collect(self) -> Iterable[Metric]:
        return self._families

    def response(self) -> Response:
        return Response(generate_latest(self), _CONTENT_TYPE)
