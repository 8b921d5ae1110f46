"""Tracks which workers are alive and which proxy leases which slice, without sockets or a clock.

The registry keeps nothing that it cannot learn again: workers say which lease they serve, and
proxies say which leases they hold. A connection that breaks loses nothing: its worker or proxy is
only disconnected until it dials again, proves to be gone, or has been silent for too long.
"""

import itertools
import logging
import secrets
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from byways.base.silence import Isolation, Silence
from byways.base.topology import SliceShape, plural
from byways.manager import allotment
from byways.manager.allotment import Kind, Tenant
from byways.protocol import membership as mem
from byways.protocol.messages import Message

logger = logging.getLogger(__name__)

Peer = Hashable
"""Any object that identifies one connection to the manager."""
_COOL_DOWN = 0.5
_RETURN_SECONDS = 60.0


@dataclass(slots=True)
class _Member:
    peer: Peer
    info: mem.WorkerInfo
    lease: str | None
    attempt: int
    silence: Silence = field(default_factory=Silence)
    disconnected: bool = False


@dataclass(slots=True)
class _Slice:
    shape: SliceShape
    members: dict[int, _Member] = field(default_factory=dict)
    cooling: float = 0.0
    """Seconds until a slice that a proxy gave back may be leased again. The pause lets the manager
    notice first if one of its workers has died."""

    @property
    def whole(self) -> bool:
        return len(self.members) == self.shape.hosts

    @property
    def kind(self) -> Kind:
        platforms = {member.info.hardware.platform for member in self.members.values()}
        return self.shape, "+".join(sorted(platforms))


class Registry:
    """The resource manager's record of all workers, proxies and leases.

    After each event, the caller sends the messages in `outbox`. A `Fence`, which expels a worker,
    is the last message on its connection.
    """

    def __init__(self, expected_slices: int | None, worker_timeout: float) -> None:
        self.outbox: list[tuple[Peer, Message]] = []
        self._expected, self._timeout = expected_slices, worker_timeout
        self._slices: dict[int, _Slice] = {}
        self._members: dict[Peer, _Member] = {}
        self._tenants: dict[Peer, Tenant] = {}
        """The proxies, in the order of their arrival."""
        self._favourite: Tenant | None = None
        self._returning: dict[int, tuple[Kind, float]] = {}
        """The physical slices that proxies gave back on request, each with its kind and the seconds
        for which it still counts as soon free. GPU workers restart in that time."""
        self._contenders: dict[Peer, _Member] = {}
        """Workers that joined with a slice and host number that another worker has. Each waits, in
        case that other worker has died unnoticed."""
        self._watchers: set[Peer] = set()
        self._fenced: dict[tuple[int, int], mem.WorkerInfo] = {}
        self._ended: dict[int, str] = {}
        """For each physical slice, the id of its last ended lease, which workers must drop."""
        self._abandoned: dict[int, str] = {}
        self._isolation = Isolation()
        self._ready = 0
        self._changed = False

    def receive(self, peer: Peer, message: mem.ToManager) -> None:
        member = self._members.get(peer)
        match message:
            case mem.Beat() if member is not None:
                member.silence.hear(excused=message.away)
                if member.lease == message.lease:
                    return
                member.lease = message.lease
                self._dismiss(member)
                if member.lease is not None:
                    self._changed = True
                    return  # A new lease frees no slice, and every worker may report one at once.
            case mem.Leave():
                self._leave(peer, message.identity)
            case mem.Join() if member is None:
                self._join(_Member(peer, message.worker, message.lease, message.attempt))
                if (physical := self._slices.get(message.worker.slice)) and not physical.whole:
                    self._changed = True
                    return
            case mem.Claim():
                self._claim(peer, message)
            case mem.Release() if peer in self._tenants:
                self._release(self._tenants[peer], message.lease)
            case mem.Demand() if peer in self._tenants:
                self._tenants[peer].demand = message
                self._tenants[peer].recalled.intersection_update(message.unused)
            case mem.Watch():
                self._watchers.add(peer)
            case mem.Abandon():
                self._abandoned[message.slice] = message.reason
        self._place()

    def disconnect(self, peer: Peer) -> None:
        self._watchers.discard(peer)
        self._contenders.pop(peer, None)
        if party := self._members.get(peer) or self._tenants.get(peer):
            party.disconnected = self._changed = True

    def awaits(self, peer: Peer) -> bool:
        """Whether `peer` was the last connection of a worker or proxy that may yet dial again."""
        party = self._members.get(peer) or self._tenants.get(peer)
        return party is not None and party.disconnected

    def gone(self, peer: Peer) -> None:
        """Remove the worker or proxy that had connection `peer`, given proof that it has ended."""
        if member := self._members.get(peer):
            self._remove(member, "closed its connection, and no longer listens")
        elif peer in self._tenants:
            self._evict(peer)
        self._place()

    def tick(self, elapsed: float) -> None:
        """Advance the timeouts. `elapsed` must leave out time when this process was not running."""
        silences = [member.silence for member in self._members.values()]
        patience = mem.CUT_OFF_TIMEOUTS * self._timeout
        cut_off = self._isolation.excuses(silences, elapsed, self._timeout, patience)
        for member in [] if cut_off else list(self._members.values()):
            if member.silence.tick(elapsed) > self._timeout:
                self._fenced[member.info.slice, member.info.host] = member.info
                self._remove(member, self._fence(member))
        for peer, tenant in list(self._tenants.items()):
            if tenant.silence.tick(elapsed * tenant.disconnected) > self._timeout:
                # The proxy may still reach its workers, so its slices are free only when they say.
                logger.info("proxy %s has been away for %g s", tenant.name, self._timeout)
                del self._tenants[peer]
                self._changed = True
        for contender in list(self._contenders.values()):
            # By now the worker that has this slice and host would have timed out, had it died.
            if contender.silence.tick(elapsed) > self._timeout + 1:
                reason = (
                    f"a living worker is already slice {contender.info.slice} host "
                    f"{contender.info.host}. Give each worker its own --slice and --host"
                )
                self.outbox.append((contender.peer, mem.Fence(reason, final=True)))
                del self._contenders[contender.peer]
        for physical in self._slices.values():
            self._changed |= physical.cooling > 0
            physical.cooling -= elapsed if physical.cooling > 0 else 0
        for index, (kind, left) in list(self._returning.items()):
            self._returning[index] = kind, left - elapsed
            if left <= elapsed:
                del self._returning[index]
                self._changed = True
        if self._changed:
            self._place()
            self._changed = False
            workers = [member.info for member in self._members.values()]
            fenced = list(self._fenced.values())
            free, leased = self._free(), self._leased()
            for peer in (*self._watchers, *self._tenants):
                own = self._tenants[peer].leases.values() if peer in self._tenants else ()
                others = leased - {lease.physical for lease in own}
                census = mem.Census(workers, free, fenced, list(others), dict(self._abandoned))
                self.outbox.append((peer, census))

    def _fence(self, member: _Member) -> str:
        reason = f"sent no heartbeat for {self._timeout:g} s"
        self.outbox.append((member.peer, mem.Fence(f"it {reason}", final=False)))
        return reason

    def _leave(self, peer: Peer, identity: str) -> None:
        for member in list(self._members.values()):
            if member.peer == peer or member.info.incarnation == identity:
                self._remove(member, "got a preemption notice")
        for other in [p for p, tenant in self._tenants.items() if tenant.name == identity]:
            self._evict(other)

    def _evict(self, peer: Peer) -> None:
        tenant = self._tenants.pop(peer)
        logger.info("proxy %s left, returning %s", tenant.name, plural(len(tenant.leases), "slice"))
        for lease in (*(lease for lease, _ in tenant.revoked.values()), *tenant.leases.values()):
            self._end(lease)

    def _end(self, lease: mem.Lease) -> None:
        """Tell a lease's workers that it has ended.

        Workers cannot see that for themselves, since a dead proxy looks like a broken link.
        """
        self._ended[lease.physical] = lease.id
        if physical := self._slices.get(lease.physical):
            for member in physical.members.values():
                self._dismiss(member)

    def _dismiss(self, member: _Member) -> None:
        if member.lease is not None and member.lease == self._ended.get(member.info.slice):
            reason = "its proxy is gone, or has given the slice up"
            self.outbox.append((member.peer, mem.Revoke(member.lease, reason)))

    def _join(self, member: _Member) -> None:
        info = member.info
        if info == self._fenced.get((info.slice, info.host)):  # The worker missed its `Fence`.
            self._fence(member)
            return
        where = f"slice {info.slice} host {info.host}"
        physical = self._slices.get(info.slice)
        if physical is not None and (earlier := physical.members.get(info.host)):
            if earlier.info.incarnation == info.incarnation:  # The same worker dialed again.
                if earlier.attempt > member.attempt:
                    return
                del self._members[earlier.peer], physical.members[info.host]
            else:
                logger.warning("%s is taken: pid %d on %s waits", where, info.pid, info.hostname)
                self._contenders[member.peer] = member
                return
        if physical is None or not physical.members:
            physical = self._slices[info.slice] = _Slice(info.shape)
        if info.shape != physical.shape or not 0 <= info.host < info.shape.hosts:
            reason = (
                f"{where} with {info.shape} does not fit that slice, which has {physical.shape}. "
                "Give the workers of a slice the same --hosts and --devices"
            )
            return self.outbox.append((member.peer, mem.Fence(reason, final=True)))
        for tenant in self._tenants.values():
            self._revoke(tenant, info, "was restarted", keep=info.incarnation)
        physical.members[info.host] = self._members[member.peer] = member
        self._fenced.pop((info.slice, info.host), None)
        if physical.whole:
            self._abandoned.pop(info.slice, None)
        self.outbox.append((member.peer, mem.Welcome(self._timeout)))
        self._dismiss(member)
        logger.info("%s joined from %s", where, info.address)

    def _remove(self, member: _Member, reason: str) -> None:
        info = member.info
        logger.info("slice %d host %d is gone: it %s", info.slice, info.host, reason)
        del self._members[member.peer], self._slices[info.slice].members[info.host]
        for tenant in self._tenants.values():
            self._revoke(tenant, info, reason)
        for contender in list(self._contenders.values()):
            if (contender.info.slice, contender.info.host) == (info.slice, info.host):
                contender.silence.hear()
                self._join(self._contenders.pop(contender.peer))

    def _revoke(self, tenant: Tenant, info: mem.WorkerInfo, reason: str, keep: str = "") -> None:
        """Revoke a proxy's lease on the slice of the worker `info`.

        The lease stays if it includes the worker process whose id (`incarnation`) is `keep`.
        """
        for lease in list(tenant.leases.values()):
            if lease.physical == info.slice and all(w.incarnation != keep for w in lease.workers):
                del tenant.leases[lease.virtual]
                text = f"{info} {reason}"
                tenant.revoked[lease.id] = lease, text
                self._tell(tenant, mem.Revoke(lease.id, text))

    def _claim(self, peer: Peer, claim: mem.Claim) -> None:
        earlier = next((t for t in self._tenants.values() if t.name == claim.proxy), None)
        if earlier is not None and earlier.attempt > claim.attempt:
            return
        tenant = Tenant(claim.proxy, claim.shapes, claim.attempt, claim.platform)
        if earlier is not None:  # The same proxy dialed again, and keeps its turn in the queue.
            tenant.demand = earlier.demand
            self._favourite = tenant if self._favourite is earlier else self._favourite
        self._tenants = dict(
            (peer, tenant) if other is earlier else (key, other)
            for key, other in self._tenants.items()
        ) | {peer: tenant}
        self.outbox.append((peer, mem.Welcome(self._timeout)))
        revoked = earlier.revoked if earlier else {}
        granted = earlier.leases.values() if earlier else ()
        held, taken = {lease.id for lease in claim.held}, self._leased()
        for lease in (*(lease for lease, _ in revoked.values()), *granted):
            if lease.id not in held:
                self._end(lease)
        for lease in claim.held:
            if lease.id in revoked or lease.physical in taken:
                ending = revoked.get(lease.id, (lease, "another proxy has it now"))
                tenant.revoked[lease.id] = ending
                self.outbox.append((peer, mem.Revoke(lease.id, ending[1])))
                continue
            tenant.leases[lease.virtual] = lease
            physical = self._slices.get(lease.physical)
            for member in physical.members.values() if physical else ():
                self._revoke(tenant, member.info, "was restarted", keep=member.info.incarnation)
        logger.info("proxy %s asks for %s", claim.proxy, plural(len(claim.shapes), "slice"))

    def _release(self, tenant: Tenant, lease_id: str) -> None:
        if ending := tenant.revoked.pop(lease_id, None):
            self._end(ending[0])
        for lease in list(tenant.leases.values()):
            if lease.id == lease_id:
                del tenant.leases[lease.virtual]
                self._end(lease)
                if lease_id in tenant.recalled:
                    self._returning[lease.physical] = tenant.kind_of(lease.virtual), _RETURN_SECONDS
                if lease.physical in self._slices:
                    self._slices[lease.physical].cooling = _COOL_DOWN

    def _leased(self) -> set[int]:
        return {lease.physical for t in self._tenants.values() for lease in t.leases.values()}

    def _free(self) -> list[int]:
        leased = self._leased()
        return [
            index
            for index, physical in sorted(self._slices.items())
            if physical.whole
            and index not in leased
            and physical.cooling <= 0
            and all(m.lease is None and not m.disconnected for m in physical.members.values())
        ]

    def _place(self) -> None:
        self._changed = True
        ready = sum(physical.whole for physical in self._slices.values())
        if ready != self._ready:
            self._ready = ready
            total = self._expected or len(self._slices)
            logger.info("*** %d/%d Pathways Slices Now Ready ***", ready, total)
        free, tenants = self._free(), list(self._tenants.values())
        for tenant in allotment.queue(tenants, self._favourite) if free else ():
            self._grant(tenant, free)
        if len(tenants) > 1:
            self._recall(tenants)
        else:
            self._favourite = None

    def _grant(self, tenant: Tenant, free: list[int]) -> None:
        # Where possible, virtual slice N gets physical slice N, as operators expect.
        pairs = [(index, index) for index in free if index < len(tenant.shapes)]
        others = ((virtual, index) for virtual in tenant.vacancies() for index in list(free))
        # A slice that clients wait for goes first, so that an added slice can stand in for it.
        awaited = tenant.demand.awaited
        own = [(index, index) for index in awaited if index in free]
        urgent = [(virtual, index) for virtual in awaited for index in free]
        for virtual, index in itertools.chain(own, urgent, pairs, others):
            physical = self._slices[index]
            vacant = index in free and virtual not in tenant.leases and virtual < len(tenant.shapes)
            if vacant and physical.kind == tenant.kind_of(virtual):
                free.remove(index)
                self._returning.pop(index, None)
                workers = tuple(member.info for _, member in sorted(physical.members.items()))
                lease = tenant.leases[virtual] = mem.Lease(secrets.token_hex(8), virtual, workers)
                self._tell(tenant, mem.Grant(lease))
                logger.info(
                    "slice %d goes to proxy %s as its slice %d", index, tenant.name, virtual
                )

    def _recall(self, tenants: list[Tenant]) -> None:
        kinds = {index: kind for index, (kind, _) in self._returning.items()}
        kinds |= {index: each.kind for index, each in self._slices.items() if each.whole}
        unleased = Counter(kinds[index] for index in kinds.keys() - self._leased())
        self._favourite, leases = allotment.choose(tenants, self._favourite, unleased)
        for giver, lease in leases:
            if lease.id not in giver.recalled:
                giver.recalled.add(lease.id)
                self._tell(giver, mem.Recall(lease.id))
                logger.info("asking proxy %s to give slice %d back", giver.name, lease.physical)

    def _tell(self, tenant: Tenant, message: Message) -> None:
        peer = next(peer for peer, other in self._tenants.items() if other is tenant)
        self.outbox.append((peer, message))
