"""Records slices' recent events, and how often each was lost or assigned workers.

The status and the metrics are built from this record.
"""

import logging
import time
from collections import Counter, deque
from typing import Any

from byways.base.topology import plural
from byways.protocol.readings import Histogram

logger = logging.getLogger(__name__)

MAX_EVENTS = 200


class History:
    """The proxy's record of what has happened to its slices: recent events, counts and times."""

    def __init__(self) -> None:
        self.started = time.time()
        self.events: deque[dict[str, Any]] = deque(maxlen=MAX_EVENTS)
        self.losses: Counter[int] = Counter()
        self.placements: Counter[int] = Counter()
        self.recoveries = Histogram()
        self.causes: dict[int, str] = {}
        """The cause of the loss of each slice that is still lost, by the slice's index."""
        self.obstacles: dict[int, str] = {}
        """Maps a slice's index to why the proxy could not use the workers last assigned to it."""
        self._lost_at: dict[int, float] = {}
        self._last_loss: dict[int, float] = {}
        self.repairs = Histogram()
        """A histogram of how long each successful repair took, from the start of the outage."""
        self.failures = self.arrays_lost = self.bytes_lost = 0
        self.last_failure: str | None = None
        self._noted = 0

    @property
    def dropped(self) -> int:
        return self._noted - len(self.events)

    def placed(self, index: int, physical: int) -> None:
        self.placements[index] += 1
        self.causes.pop(index, None)
        self.obstacles.pop(index, None)
        text = f"on physical slice {physical}"
        if index in self._lost_at:
            seconds = time.monotonic() - self._lost_at.pop(index)
            self.recoveries.observe(seconds)
            text += f", {seconds:.1f} s after its loss"
        self._note("placed", index, text)

    def lost(self, index: int, reason: str, silence: float) -> None:
        """Record the loss of slice `index`, whose outage began `silence` seconds ago."""
        self.losses[index] += 1
        self.causes[index] = reason
        self._lost_at[index] = self._last_loss[index] = time.monotonic() - silence
        self._note("lost", index, reason, since=time.time() - silence)

    def silent(self, index: int, host: int, seconds: float, over: bool) -> None:
        if over:
            self._note("answered", index, f"host {host}, after about {seconds:.0f} s of silence")
        else:
            self._note("silent", index, f"host {host} has not answered for {seconds:.0f} s")

    def slow(self, index: int, host: int, cause: str | None) -> None:
        if cause is None:
            return self._note("recovered", index, f"host {host} no longer holds the others up")
        logger.warning("slice %d host %d is slow: %s", index, host, cause)
        self._note("slow", index, f"host {host} holds the others up: {cause}")

    def repaired(self, index: int, who: str, calls: int, fields: dict[str, Any]) -> None:
        seconds = time.monotonic() - self._last_loss[index]
        self.repairs.observe(seconds)
        text = f"{who} lost {seconds:.1f} s, with {plural(calls, 'call')} replayed"
        # A warning, so that whoever saw the loss in the log also sees its repair.
        logger.warning("repaired slice %d: %s", index, text)
        self._note("repaired", index, text, **fields)

    def failed(self, index: int, text: str, arrays: int, size: int, fields: dict[str, Any]) -> None:
        """Record that the arrays of the lost slice `index` could not all be rebuilt.

        `arrays` arrays of `size` bytes in total are gone. `text` is the event's description, and
        `fields` are its further JSON fields.
        """
        self.failures += 1
        self.arrays_lost += arrays
        self.bytes_lost += size
        self.last_failure = text
        logger.error("could not repair slice %d: %s", index, text)
        self._note("failed", index, text, **fields, arrays=arrays, bytes=size)

    def restarted(self, index: int, host: int) -> None:
        text = f"host {host} took its arrays to a fresh process, to stop an abandoned program"
        logger.info("slice %d: %s", index, text)
        self._note("renewed", index, text)

    def removed(self, index: int) -> None:
        self._note("removed", index, "by `byways job resize`")

    def yielded(self, index: int) -> None:
        self._note("yielded", index, "to another proxy, with nothing on it")

    def _note(self, kind: str, index: int, text: str, **fields: Any) -> None:
        self._noted += 1
        event = {"time": time.time(), "event": kind, "slice": index, "detail": text}
        self.events.append(event | fields)
