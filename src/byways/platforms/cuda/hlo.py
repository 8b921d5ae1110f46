"""Reads what a GPU worker needs to know from a compiled program's HLO text."""

import math
import re

import numpy as np

from byways.base.errors import Code, refusal
from byways.platforms import Shard, raw_dtype
from byways.platforms.xla.callbacks import CALLBACK
from byways.platforms.xla.opcodes import COLLECTIVE_PATTERN

_COMPUTATION = re.compile(r"^(?:ENTRY )?%([^\s(]+) .*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_COLLECTIVE = re.compile(rf" {COLLECTIVE_PATTERN}\(")
_LOOP = re.compile(r" while\(.*condition=%([^\s,]+), body=%([^\s,]+)")
_NAME = re.compile(r"%([^\s,(){}]+)")
_SHAPE = re.compile(r"\b([a-z]+)([0-9]*)\w*\[([0-9,]*)\]")
_ALIAS = re.compile(r"\{([0-9]*)\}: \([0-9]+, \{")


def launch_waits_for_gpu(hlo_text: str) -> bool:
    """Whether the program has a branch or a loop whose condition XLA must read from the GPU."""
    return any(
        " conditional(" in line or (" while(" in line and "known_trip_count" not in line)
        for line in hlo_text.splitlines()
    )


def every_loop_has_a_collective(hlo_text: str) -> bool:
    communicating: set[str] = set()
    for name, body in _COMPUTATION.findall(hlo_text):  # Callees come before their callers.
        if _COLLECTIVE.search(body) or not communicating.isdisjoint(_NAME.findall(body)):
            communicating.add(name)
    return all(communicating.intersection(parts) for parts in _LOOP.findall(hlo_text))


def aliased_results(hlo_text: str) -> set[int]:
    """The indices of the results that reuse the buffer of a donated argument."""
    return {int(index or 0) for index in _ALIAS.findall(hlo_text.partition("\n")[0])}


def callback_results(hlo_text: str) -> dict[int, tuple[Shard | None, ...]]:
    """Zeros in the shapes of each host callback's results, by the callback's index.

    The arrays are broadcast from one element, and so take no memory.
    """
    results = {}
    for line in hlo_text.splitlines():
        if call := CALLBACK.search(line):
            shapes = _SHAPE.findall(line.partition(" custom-call(")[0].partition(" = ")[2])
            results[int(call[2])] = tuple(_zeros(*shape) for shape in shapes)
    return results


def _zeros(kind: str, bits: str, sides: str) -> Shard | None:
    if kind == "token":
        return None
    zero = np.zeros((), raw_dtype(max(int(bits or 8) // 8, 1)))
    return np.broadcast_to(zero, _shape(sides))


def _shape(sides: str) -> list[int]:
    return [int(side) for side in sides.split(",") if side]


def refuse_partial_bytes(hlo_text: str) -> None:
    """Refuse a host callback with a sub-byte array that ends mid-byte: jaxlib drops that byte."""
    for line in filter(CALLBACK.search, hlo_text.splitlines()):
        for kind, bits, sides in _SHAPE.findall(line.partition(" metadata={")[0]):
            if bits in ("2", "4") and math.prod(_shape(sides)) * int(bits) % 8:
                raise refusal(
                    f"on a GPU, jaxlib gives a host callback wrong values for {kind}{bits}[{sides}]"
                    ", which does not fill whole bytes. Convert the array to an 8-bit type first",
                    Code.UNIMPLEMENTED,
                )
