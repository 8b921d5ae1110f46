"""Parsing a client's weight: the number that sets its share of devices that others also use."""

import contextlib

from byways.base.errors import BywaysError

LEAST, MOST = 0.001, 1000


def parse_weight(given: object, source: str) -> float:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not isinstance(given, bool) and LEAST <= (weight := float(given)) <= MOST:  # type: ignore[arg-type]
            return weight
    raise BywaysError(f"{source} is {given!r:.40}: give a number from {LEAST} to {MOST}, such as 2")
