"""Formats the figures that `byways check` measured, as text tables or as JSON."""

from collections import defaultdict
from typing import Any

from byways.base.logs import printable
from byways.diagnosis.check.figures import Figures, Host, Measure, Quantity
from byways.diagnosis.check.verdicts import subject_of
from byways.observe.render import table

_Rows = dict[tuple[Host, ...], dict[Quantity, float]]


def _rows(figures: Figures, *quantities: Quantity) -> _Rows:
    rows: _Rows = defaultdict(dict)
    for measure, value in figures.items():
        if measure.quantity in quantities:
            rows[measure.hosts][measure.quantity] = value
            if measure.quantity is Quantity.LATENCY:  # A latency is half of a round trip.
                rows[measure.hosts[::-1]][measure.quantity] = value
    return rows


def _hosts(figures: Figures) -> _Rows:
    return _rows(figures, Quantity.CALL, Quantity.SPEED)


def _links(figures: Figures) -> _Rows:
    return _rows(figures, Quantity.BANDWIDTH, Quantity.LATENCY)


def _collectives(figures: Figures) -> dict[Measure, float]:
    return {m: value for m, value in figures.items() if m.quantity is Quantity.ALL_REDUCE}


def _identify(host: Host) -> dict[str, Any]:
    return {"slice": host.slice, "host": host.rank, "hostname": host.machine}


def as_json(figures: Figures) -> dict[str, Any]:
    return {
        "hosts": [_identify(host) | row for (host,), row in _hosts(figures).items()],
        "links": [
            {"from": _identify(sender), "to": _identify(receiver), **row}
            for (sender, receiver), row in _links(figures).items()
        ],
        "collectives": [
            {"slices": sorted({host.slice or 0 for host in measure.hosts}), measure.quantity: value}
            for measure, value in _collectives(figures).items()
        ],
    }


def as_text(figures: Figures) -> str:
    def lines(rows: _Rows) -> list[list[str]]:
        return [
            [printable(host.name) for host in hosts]
            + [quantity.spell(row[quantity]) for quantity in Quantity if quantity in row]
            for hosts, row in rows.items()
        ]

    collectives = [[subject_of(m), m.quantity.spell(v)] for m, v in _collectives(figures).items()]
    tables = (
        (["HOST", "CALL", "SPEED A DEVICE"], lines(_hosts(figures))),
        (["FROM", "TO", "BANDWIDTH", "LATENCY"], lines(_links(figures))),
        (["COLLECTIVES", "ALL-REDUCE"], collectives),
    )
    return "".join(f"\n{table([head, *rows])}\n" for head, rows in tables if rows)
