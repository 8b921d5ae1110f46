"""Decides when a proxy takes and gives up leases, the manager's grants of a slice of workers.

It does no I/O: it is told of events, and returns the actions for its caller to perform.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from byways.base.address import Address
from byways.base.silence import Isolation, Silence
from byways.base.topology import SliceShape
from byways.protocol import instructions as ins
from byways.protocol import membership as mem
from byways.protocol.messages import encode
from byways.protocol.runtimes import StartRuntime
from byways.proxy.core.cluster.fleet import ForwarderLink, State, Wire
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.tpu_runtimes import by_block, plan_start

logger = logging.getLogger(__name__)

TIMEOUT_MARGIN = 2.0
"""How much longer than the manager the proxy waits for a silent worker, in seconds.

The manager should declare the loss first, since it also has the worker restarted.
"""
_NOTABLE_SECONDS = 4.0
"""A worker's silence is recorded as an event once it has lasted this long.

Workers are pinged once a second, so the event reports one second less.
"""
_PING = (encode(ins.Ping()),)


@dataclass(frozen=True, slots=True)
class Tell:
    """Send `message` to the manager."""

    message: mem.ToManager


@dataclass(frozen=True, slots=True)
class Attach:
    """Open the links to a lease's workers, and then call `Leases.attached` or `Leases.broke`."""

    lease: mem.Lease
    starts: Sequence[StartRuntime] = ()
    """On TPUs, the message that starts each worker's runtime.

    Send these first, and pass the workers' answers to `Leases.arrange`.
    """


@dataclass(frozen=True, slots=True)
class Detach:
    """Close a lease's links, open or opening, which makes its workers drop their arrays."""

    lease: mem.Lease


@dataclass(frozen=True, slots=True)
class Placed:
    """The links to a lease's workers are open, and its slice is now in use."""

    lease: mem.Lease


@dataclass(frozen=True, slots=True)
class Lost:
    """A slice that was in use has lost its workers."""

    lease: mem.Lease
    reason: str
    silence: float = 0.0
    """The longest that any of the lease's workers had been silent at the loss, in seconds."""


@dataclass(frozen=True, slots=True)
class Silent:
    """A worker has been silent for `seconds`. If `over`, it has just answered again."""

    lease: mem.Lease
    host: int
    seconds: float
    over: bool


@dataclass(frozen=True, slots=True)
class Yielded:
    """An unused slice went to another proxy."""

    lease: mem.Lease


@dataclass(frozen=True, slots=True)
class Obstructed:
    """An event: the proxy could not connect to workers that it was granted, due to `obstacle`."""

    lease: mem.Lease
    obstacle: str


Action = Tell | Attach | Detach | Placed | Lost | Silent | Yielded | Obstructed
"""What `Leases` gives its caller.

`Tell`, `Attach` and `Detach` ask for work, and the others are events to record.
"""


@dataclass(slots=True)
class _Holding:
    lease: mem.Lease
    wires: Sequence[Wire] = ()
    """The links to each of the lease's workers. Empty until the slice is placed."""
    silence: list[Silence] = field(default_factory=list)


class Leases:
    """Gets workers for the proxy's slices from the manager, and notices when they are lost.

    After each call that reports an event, the caller must do what `take_actions` returns.
    """

    def __init__(self, proxy: Proxy, name: str) -> None:
        self._proxy, self._name = proxy, name
        self._holdings: dict[str, _Holding] = {}
        self._granted: dict[int, int] = {}
        """Maps each physical slice that this proxy was granted to the virtual slice that it served.

        Lost slices stay listed, since a launcher may restart them for this proxy.
        """
        self._actions: list[Action] = []
        self._attempts, self._isolation = 0, Isolation()
        self._own: Address | None = None
        self._one_runtime = proxy.tpu is not None and not proxy.policy.elastic_slices
        """Whether programs may span TPU slices, which takes one runtime for all of them."""
        self._declared: mem.Demand | None = None
        self.in_touch = False
        self.timeout = mem.DEFAULT_WORKER_TIMEOUT
        self.census = mem.Census([], [], [])

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def attaching(self, index: int) -> bool:
        return any(holding.lease.virtual == index for holding in self._holdings.values())

    def connected(self, own: Address | None = None) -> None:
        """Claim the proxy's slices on a new connection to the manager, which may have restarted."""
        self.in_touch, self._own = True, own
        self._claim()

    def resize(self, shapes: Sequence[SliceShape]) -> None:
        for holding in list(self._holdings.values()):
            if holding.lease.virtual >= len(shapes):
                self._release(holding.lease)
        self._granted = {n: index for n, index in self._granted.items() if index < len(shapes)}
        self._proxy.availability.resize(shapes)
        self._claim()

    def _claim(self) -> None:
        fleet, platform, own = self._proxy.fleet, self._proxy.policy.platform, self._own
        shapes, self._attempts = list(fleet.topology.shapes[: fleet.wanted]), self._attempts + 1
        held = [holding.lease for holding in self._holdings.values()]
        self._tell(mem.Claim(self._name, shapes, held, self._attempts, platform, own))
        self._declared = None
        self._declare()

    def disconnected(self) -> None:
        self.in_touch = False

    def leave(self) -> None:
        """Give up all leases and tell the manager, because the proxy is exiting."""
        self._actions += [Detach(holding.lease) for holding in self._holdings.values()]
        self._holdings.clear()
        self._tell(mem.Leave(self._name))
        self.in_touch = False

    def hear(self, message: mem.FromManager) -> None:
        match message:
            case mem.Welcome():
                self.timeout = message.worker_timeout
            case mem.Census():
                self.census = message
                for worker in message.workers:
                    self._proxy.learn(worker.hardware)
                self._give_up_hopeless()
            case mem.Revoke() if message.lease in self._holdings:
                self._lose(self._holdings[message.lease], message.reason)
            case mem.Recall():
                if message.lease in self._demand().unused:
                    self._yield(self._holdings[message.lease].lease)
                self._declare()
            case mem.Grant() if message.lease.virtual >= self._proxy.fleet.wanted:
                pass  # The grant crossed the claim that dropped this slice.
            case mem.Grant() if self._proxy.availability.failure is None:
                self._holdings[message.lease.id] = _Holding(message.lease)
                self._granted[message.lease.physical] = message.lease.virtual
                self._attach(message.lease)

    def _give_up_hopeless(self) -> None:
        """Stop waiting for each lost slice that no spare or restarted slice can replace.

        With a `patient` repair policy, or during a suspension, the proxy keeps waiting.
        """
        proxy, census = self._proxy, self.census
        if (outages := proxy.outages) is None or outages.policy.patient or outages.suspended:
            return
        held = {holding.lease.physical for holding in self._holdings.values()}
        others = Counter(w.slice for w in census.workers if w.slice not in held)
        shapes = {worker.slice: worker.shape for worker in census.workers}
        for index, outage in outages.awaited.items():
            shape = proxy.fleet.topology.shapes[index]
            spare = any(shapes[n] == shape and count == shape.hosts for n, count in others.items())
            restarted = (
                outages.policy.restarts and self._granted.keys() - held - census.abandoned.keys()
            )
            if outage.timed and not (spare or restarted or self.attaching(index)):
                proxy.availability.give_up(index, outage.reason)

    def _attach(self, granted: mem.Lease) -> None:
        if (tpu := self._proxy.tpu) is None:
            return self._actions.append(Attach(granted))
        together = self._runtime_sharers() if self._one_runtime else [granted]
        for lease in together:
            starts = plan_start(lease, together, tpu, self.timeout + TIMEOUT_MARGIN)
            self._actions.append(Attach(lease, starts))

    def _runtime_sharers(self) -> list[mem.Lease]:
        """The leases that start and end together, as one TPU runtime. Empty until all are held."""
        started = self._one_runtime and len(self._holdings) == self._proxy.fleet.wanted
        return [holding.lease for holding in self._holdings.values()] if started else []

    def arrange(self, lease: str, blocks: Sequence[int]) -> mem.Lease:
        """Renumber a lease's hosts once their TPU runtimes have started, and return the lease.

        `blocks` has the host number that each worker's chips turned out to have in the slice.
        """
        holding = self._holdings[lease]
        holding.lease = by_block(holding.lease, blocks)
        return holding.lease

    def attached(
        self, lease: str, wires: Sequence[Wire], forwarders: Sequence[ForwarderLink] = ()
    ) -> None:
        """Put a leased slice into use, now that the connections to all of its workers are open."""
        if holding := self._holdings.get(lease):
            holding.wires, holding.silence = wires, [Silence() for _ in wires]
            self._actions.append(Placed(holding.lease))
            self._proxy.availability.place(holding.lease, wires, forwarders)
            # A demand may list every lease, so send only one for slices that are placed together.
            if self._proxy.fleet.count(State.READY) >= len(self._holdings):
                self._declare()

    def heard(self, lease: str, host: int) -> None:
        """Note that a worker has sent something, which ends its silence.

        The caller need not call `take_actions` until after the next event.
        """
        if holding := self._holdings.get(lease):
            if (silence := holding.silence[host]).seconds >= _NOTABLE_SECONDS:
                self._actions.append(Silent(holding.lease, host, silence.seconds - 1, True))
            silence.hear()

    def broke(self, lease: str, host: int, reason: str) -> None:
        """Give up a lease, because a link to one of its workers did not open or has ended."""
        if (holding := self._holdings.get(lease)) is None:
            return
        worker = holding.lease.workers[host]
        if not holding.wires:
            where = f"{worker} at {worker.address}"
            logger.warning("cannot use %s for slice %d: %s", where, holding.lease.virtual, reason)
            self._actions.append(Obstructed(holding.lease, f"{where} ({reason})"))
        self._lose(holding, f"{worker} is gone: {reason}")

    def tick(self, elapsed: float) -> None:
        """Ping the workers, and give up a slice if one of its workers is silent for too long.

        The manager watches them too, but it may be down or not notice.
        """
        away = {(s.slice, s.host_in_slice) for s in self._proxy.restarts.pending if s.away}
        silences = [each for holding in self._holdings.values() for each in holding.silence]
        patience = mem.CUT_OFF_TIMEOUTS * self.timeout
        if self._isolation.excuses(silences, elapsed, self.timeout + TIMEOUT_MARGIN, patience):
            return self._declare()
        for holding in list(self._holdings.values()):
            if holding.lease.id not in self._holdings:  # Lost with an earlier slice of its runtime.
                continue
            for host, wire in enumerate(holding.wires):
                # A restarting worker cannot answer. The manager still watches it.
                if (holding.lease.virtual, host) in away:
                    continue
                seconds = holding.silence[host].tick(elapsed)
                if 0 <= seconds - _NOTABLE_SECONDS < elapsed:
                    self._actions.append(Silent(holding.lease, host, _NOTABLE_SECONDS - 1, False))
                if seconds > self.timeout + TIMEOUT_MARGIN:
                    worker = holding.lease.workers[host]
                    self._lose(holding, f"{worker} did not answer the proxy for {self.timeout:g} s")
                    break
                wire.instruct(_PING)
        self._declare()

    def _demand(self) -> mem.Demand:
        proxy, policy = self._proxy, self._proxy.policy
        needed = max(proxy.fleet.wanted - policy.elastic_slices, 1)
        if proxy.fleet.count(State.WAITING):
            needed = max(needed, proxy.availability.min_slices)
        busy = proxy.wants_slices()
        # Slices that share a runtime are useless until all of them are leased.
        idle = self._one_runtime and not self._runtime_sharers()
        running = busy and len(self._holdings) >= needed
        leases = [holding.lease for holding in self._holdings.values() if holding.wires or idle]
        unused = [
            lease.id for lease in leases if not (running or proxy.availability.uses(lease.virtual))
        ]
        return mem.Demand(
            needed, busy, unused, tuple(proxy.outages.awaited if proxy.outages else ())
        )

    def _declare(self) -> None:
        if (demand := self._demand()) != self._declared:
            self._declared = demand
            self._tell(demand)

    def _yield(self, recalled: mem.Lease) -> None:
        for lease in self._runtime_sharers() or [recalled]:
            placed = self._holdings[lease.id].wires
            self._granted.pop(lease.physical, None)
            self._release(lease)
            if placed:
                self._actions.append(Yielded(lease))
                self._proxy.availability.unplace(lease.virtual)

    def _tell(self, message: mem.ToManager) -> None:
        if self.in_touch:  # Otherwise the next `Claim` tells the manager.
            self._actions.append(Tell(message))

    def _lose(self, holding: _Holding, reason: str) -> None:
        lost = holding.lease
        others = [self._holdings[each.id] for each in self._runtime_sharers() if each is not lost]
        shared = f"it shares a TPU runtime with slice {lost.virtual}, where {reason}"
        for each in (holding, *others):
            self._release(each.lease)
            if each.wires:
                cause = reason if each is holding else shared
                longest = max(silence.seconds for silence in each.silence)
                self._actions.append(Lost(each.lease, cause, max(longest - 1, 0)))
                self._proxy.availability.lose(each.lease.virtual, cause)
        self._declare()

    def _release(self, lease: mem.Lease) -> None:
        del self._holdings[lease.id]
        self._actions.append(Detach(lease))
        self._tell(mem.Release(lease.id))
