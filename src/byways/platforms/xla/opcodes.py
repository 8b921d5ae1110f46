"""Tells which HLO opcodes communicate between devices."""

COLLECTIVE_PREFIXES = ("all-", "collective-", "reduce-scatter", "ragged-all-", "send", "recv")
COLLECTIVE_PATTERN = f"(?:{'|'.join(COLLECTIVE_PREFIXES)})[a-z-]*"
"""A regular expression for the whole of such an opcode."""
