"""The types of an array's shape, and of a region within it."""

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A region of an array: a start and a stop for each dimension."""
