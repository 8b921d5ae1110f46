"""Decides which proxy gets the next free slice, and which must give one back, without deadlock.

A proxy is *short* while it has fewer slices than it needs to run. If several are short, each may
hold what another waits for. So one whose need can be met becomes the *favourite*: free slices go to
it first, and the other proxies are asked for their unused slices. It stays the favourite until its
need is met or no longer can be, which keeps slices from going back and forth.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from byways.base.silence import Silence
from byways.base.topology import SliceShape
from byways.protocol import membership as mem

Kind = tuple[SliceShape, str]
"""A slice's shape and platform."""


@dataclass(slots=True, eq=False)
class Tenant:
    """A proxy, as the manager knows it."""

    name: str
    shapes: list[SliceShape]
    attempt: int
    platform: str
    leases: dict[int, mem.Lease] = field(default_factory=dict)
    """The proxy's leases on physical slices, keyed by the slice number that its clients see."""
    revoked: dict[str, tuple[mem.Lease, str]] = field(default_factory=dict)
    """Revoked leases that the proxy has yet to release, by id, each with the reason."""
    demand: mem.Demand = field(default_factory=lambda: mem.Demand(0, False, []))
    recalled: set[str] = field(default_factory=set)
    disconnected: bool = False
    silence: Silence = field(default_factory=Silence)

    @property
    def missing(self) -> int:
        return max(self.demand.needed - len(self.leases), 0)

    @property
    def blocked(self) -> bool:
        """Whether the proxy has clients, and too few slices for them."""
        return self.demand.busy and self.missing > 0

    def kind_of(self, virtual: int) -> Kind:
        return self.shapes[virtual], self.platform

    def vacancies(self) -> list[int]:
        return [virtual for virtual in range(len(self.shapes)) if virtual not in self.leases]

    def unused(self) -> list[mem.Lease]:
        return [lease for lease in self.leases.values() if lease.id in self.demand.unused]

    def yields_to(self, other: "Tenant") -> bool:
        """Whether this proxy must give its unused slices to `other`.

        A proxy with clients yields only while it cannot run, and only to another with clients.
        """
        if self.demand.busy:
            return self.missing > 0 and other.demand.busy
        return self.missing > 0 or other.demand.busy


def queue(tenants: Sequence[Tenant], favourite: Tenant | None) -> list[Tenant]:
    """The order in which proxies get free slices. `tenants` is in the order of their arrival."""

    def urgency(tenant: Tenant) -> tuple[bool, int]:
        # Slices with arrays come back only once their proxy has run, so serve that proxy first,
        # before another proxy's clients put arrays on the remaining slices.
        pinned = len(tenant.unused()) < len(tenant.leases)
        return not pinned, tenant.missing * pinned

    present = [tenant for tenant in tenants if not tenant.disconnected]
    blocked = iter(sorted((tenant for tenant in present if tenant.blocked), key=urgency))
    order = [next(blocked) if tenant.blocked else tenant for tenant in present]
    return sorted(order, key=lambda tenant: (not tenant.demand.busy, tenant is not favourite))


def choose(
    tenants: Sequence[Tenant], favourite: Tenant | None, unleased: Mapping[Kind, int]
) -> tuple[Tenant | None, list[tuple[Tenant, mem.Lease]]]:
    """Choose which proxy gets slices next, among those that have too few and can be given enough.

    Returns that proxy or None, and the (holder, lease) pairs to take back for it. `favourite` is
    the last choice, and `unleased` counts the slices of each kind that are free, or soon will be.
    """
    order = queue(tenants, favourite)
    for taker in (tenant for tenant in order if tenant.missing):
        if (leases := _make_whole(taker, order, unleased)) is not None:
            return taker, leases
    return None, []


def _make_whole(
    taker: Tenant, order: Sequence[Tenant], unleased: Mapping[Kind, int]
) -> list[tuple[Tenant, mem.Lease]] | None:
    wanted = Counter(map(taker.kind_of, taker.vacancies()))
    at_hand = wanted & Counter(unleased)
    wanted, missing = wanted - at_hand, taker.missing - at_hand.total()
    givers = [giver for giver in reversed(order) if giver is not taker and giver.yields_to(taker)]
    offers = [(giver, lease) for giver in givers for lease in giver.unused()]
    taken = []
    for giver, lease in sorted(offers, key=lambda offer: offer[1].id not in offer[0].recalled):
        if missing > 0 and wanted[kind := giver.kind_of(lease.virtual)] > 0:
            wanted[kind] -= 1
            missing -= 1
            taken.append((giver, lease))
    return taken if missing <= 0 else None
