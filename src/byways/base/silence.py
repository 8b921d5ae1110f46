"""Timing a peer's silence."""

from collections.abc import Collection


class Silence:
    """The seconds since a peer was last heard.

    They are counted in the owner's ticks and not by the clock, so that a stall of this process is
    never taken for the peer's death.
    """

    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds = 0.0

    def hear(self, excused: float = 0.0) -> None:
        """Start the count again. The next `excused` seconds will not count."""
        self.seconds = -excused

    def tick(self, elapsed: float, heard: bool = False) -> float:
        """Count one tick, unless the peer was `heard` during it. Returns the seconds so far."""
        self.seconds = 0.0 if heard else self.seconds + elapsed
        return self.seconds


class Isolation:
    """Tells a head that is cut off from its workers from workers that have died.

    Several workers seldom die at one moment. So while all are silent, their silence does not count.
    """

    def __init__(self) -> None:
        self.seconds = 0.0

    def excuses(
        self, silences: Collection[Silence], elapsed: float, timeout: float, patience: float
    ) -> bool:
        """Count one tick. Returns whether the owner must leave `silences` as they are."""
        if len(silences) > 1 and all(each.seconds > timeout / 2 for each in silences):
            self.seconds += elapsed
            return self.seconds <= patience
        if 0 < self.seconds <= patience:  # The network is back, and the others need time to dial.
            for each in silences:
                each.hear()
        self.seconds = 0.0
        return False
