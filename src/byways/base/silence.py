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
        """Note that the peer was heard. The next `excused` seconds of silence will not count."""
        self.seconds = -excused

    def tick(self, elapsed: float, heard: bool = False) -> float:
        """Add `elapsed` to the silence, or reset it if the peer was `heard`. Returns the total."""
        self.seconds = 0.0 if heard else self.seconds + elapsed
        return self.seconds


class Isolation:
    """Distinguishes a head that has lost its network from one whose workers have died.

    Several workers seldom die at one moment. So while all are silent, their silence does not count.
    """

    def __init__(self) -> None:
        self.seconds = 0.0

    def excuses(
        self, silences: Collection[Silence], elapsed: float, timeout: float, patience: float
    ) -> bool:
        """Return whether the head seems cut off, so that this tick must not add to `silences`.

        The head seems cut off while several workers have all been silent for over half of
        `timeout`, but for at most `patience` seconds.
        """
        if len(silences) > 1 and all(each.seconds > timeout / 2 for each in silences):
            self.seconds += elapsed
            return self.seconds <= patience
        if 0 < self.seconds <= patience:  # The network is back, and the others need time to dial.
            for each in silences:
                each.hear()
        self.seconds = 0.0
        return False
