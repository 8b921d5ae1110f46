"""Tells a workload's proxy about a new number of slices, in the same way on every engine."""

from collections.abc import Collection, Sequence

from byways.observe.remote import Ask


def resize_proxy(
    ask: Ask, slices: int, physical: Collection[int], shapes: Sequence[str] = ()
) -> list[int]:
    """Tells the proxy to serve `slices` slices, and returns which of `physical` to shut down.

    `physical` has the numbers of the running slices, spares included.
    """
    answer = ask("/resize", {"slices": slices, "shapes": list(shapes)})
    freed = [index for index in answer["freed"] if index is not None]
    idle = sorted(set(physical) - {*answer["kept"], *freed}, reverse=True)
    return [*freed, *idle][: len(answer["freed"])]
