"""An array's shape, and regions within it."""

import itertools
from collections.abc import Iterator
from typing import Any

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A region of an array: a start and a stop for each dimension."""


def cut_by_grid(box: Box, chunk: Shape) -> Iterator[Box]:
    """Cut the region `box` along a grid with cells of shape `chunk`, and yield the parts."""
    return itertools.product(
        *(
            [
                (max(at, start), min(at + size, stop))
                for at in range(start - start % size, stop, size)
            ]
            for (start, stop), size in zip(box, chunk, strict=True)
        )
    )


def slices_of(box: Box, outer: Box | None = None) -> tuple[Any, ...]:
    """The NumPy index that selects `box` from an array which holds the region `outer`.

    Indexing with it always gives a view, even of a scalar.
    """
    origins = [start for start, _ in outer] if outer else [0] * len(box)
    return (*(slice(a - at, b - at) for (a, b), at in zip(box, origins, strict=True)), ...)
