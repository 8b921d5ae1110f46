"""Sums the last minute's time, by program and by what each slice was doing."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from byways.base.topology import Topology
from byways.protocol.readings import Spent

K = TypeVar("K", bound=Hashable)

WINDOW_SECONDS = 60
MAX_PROGRAMS = 1000
OTHERS = "(other programs)"
_MAX_NAME = 200
_BY_PRECEDENCE = Spent.REPAIR, Spent.ABSENT, Spent.RUNNING, Spent.UPLOADS, Spent.TRANSFERS


class ClientLabel(NamedTuple):
    """Identifies a client in the status and the metrics."""

    number: int
    """The small number that the status shows, which a later client may get again."""
    address: str
    session: int


class ProgramLabel(NamedTuple):
    """Identifies one client's program in the status and the metrics."""

    name: str
    client: ClientLabel


class _Window(Generic[K]):
    """Sums by key, over a sliding window of the last `WINDOW_SECONDS` ticks."""

    def __init__(self) -> None:
        self.sums: dict[K, float] = {}
        self._ticks = deque([defaultdict[K, float](float)])
        self._uses: Counter[K] = Counter()

    def add(self, key: K, amount: float) -> None:
        self._uses[key] += key not in self._ticks[-1]
        self._ticks[-1][key] += amount
        self.sums[key] = self.sums.get(key, 0.0) + amount

    def tick(self) -> None:
        self._ticks.append(defaultdict(float))
        if len(self._ticks) > WINDOW_SECONDS + 1:
            for key, amount in self._ticks.popleft().items():
                self.sums[key] -= amount
                self._uses[key] -= 1
                if not self._uses[key]:
                    del self.sums[key], self._uses[key]


class Usage:
    """The last minute's calls and seconds by program, and each slice's seconds by activity."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._calls, self._seconds, self._compiling = (_Window[ProgramLabel]() for _ in range(3))
        self._slices = _Window[tuple[int, Spent]]()
        self.totals: dict[tuple[int, Spent], float] = defaultdict(float)
        """Seconds by slice and activity, since the proxy started."""
        self.seconds = 0.0
        """The seconds that the recent sums cover: the proxy's age, up to `WINDOW_SECONDS`."""

    def tick(self, elapsed: float) -> None:
        self.seconds = min(self.seconds + elapsed, WINDOW_SECONDS)
        for window in (self._calls, self._seconds, self._compiling, self._slices):
            window.tick()

    def count(
        self, program: ProgramLabel, calls: int, seconds: float, compiling: float = 0.0
    ) -> None:
        program = program._replace(name=program.name[:_MAX_NAME])
        if program not in self._calls.sums and len(self._calls.sums) >= MAX_PROGRAMS:
            program = program._replace(name=OTHERS)
        self._calls.add(program, calls)
        self._seconds.add(program, seconds)
        self._compiling.add(program, compiling)

    def spend(self, index: int, what: Spent, seconds: float, whole_slice: bool = False) -> None:
        seconds /= 1 if whole_slice else self._topology.shapes[index].hosts
        self._slices.add((index, what), seconds)
        self.totals[index, what] += seconds

    def programs(self) -> Iterator[tuple[ProgramLabel, int, float, float]]:
        """Yields each recent program, with its number of calls, run seconds and compile seconds."""
        for program, calls in self._calls.sums.items():
            times = self._seconds.sums[program], self._compiling.sums[program]
            yield program, round(calls), max(times[0], 0.0), max(times[1], 0.0)

    def shares_of(self, index: int) -> dict[Spent, float]:
        """The fractions of a slice's recent time by activity, which add up to 1.

        Where activities overlap, the one that is earlier in `_BY_PRECEDENCE` gets the time.
        """
        shares, left = {}, 1.0
        for what in (*_BY_PRECEDENCE, Spent.COMPILATION):
            share = self._slices.sums.get((index, what), 0.0) / max(self.seconds, 1.0)
            shares[what] = min(max(share, 0.0), left)
            left -= shares[what]
        return shares | {Spent.CLIENT: left}
