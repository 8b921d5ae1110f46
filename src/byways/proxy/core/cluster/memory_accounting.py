"""Counts device memory in the order of the clients' requests, to enforce its limits.

The proxy counts, and not the workers, so that all hosts that run a program agree on what fits.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from byways.base.errors import Code, refusal
from byways.base.topology import Topology


@dataclass(slots=True, eq=False)
class Charge:
    """The memory that one buffer takes on one device. Arrays that alias the buffer share this."""

    device: int
    size: int
    holders: int = 0
    maker: Counter[int] | None = None
    """The usage counter (bytes by device id) of the client that is charged for this buffer.

    None unless `--client-memory` is set.
    """


class MemoryAccounting:
    """The device memory that all clients use. Nothing is counted unless there is a limit."""

    def __init__(self, topology: Topology, limit: int | None, client_limit: int | None) -> None:
        self._topology, self._limit, self.client_limit = topology, limit, client_limit
        self.limits = [limit] * len(topology.devices) + [None] * topology.first_cpu
        self.used = [0] * len(self.limits)
        self.peaks = [0] * len(self.limits)
        self.enabled = limit is not None or client_limit is not None

    def extend(self) -> None:
        """Add the devices that the topology has gained."""
        more = len(self._topology.all_devices) - len(self.limits)
        self.limits += [self._limit] * more
        self.used += [0] * more
        self.peaks += [0] * more

    def check(
        self, own: Counter[int], charges: Iterable[Charge], what: str, freed: Iterable[Charge] = ()
    ) -> None:
        needs: dict[int, int] = {}
        for charge in charges:
            if not charge.holders:
                needs[charge.device] = needs.get(charge.device, 0) + charge.size
        for charge in freed:
            if charge.holders == 1 and charge.device in needs:
                needs[charge.device] -= charge.size
        for number, need in needs.items():
            client_limit = self.client_limit if number < len(self._topology.devices) else None
            for limit, used, by, flag in (
                (self.limits[number], self.used[number], "", "--device-memory"),
                (client_limit, own[number], " by this client", "--client-memory"),
            ):
                if limit is not None and need > 0 and used + need > limit:
                    device = self._topology.devices[number]
                    raise refusal(
                        f"{what} needs {need:,} bytes on device {number} (slice {device.slice} "
                        f"host {device.host_in_slice}), where {used:,} of {limit:,} are in use{by}"
                        f". Free arrays, shard them further, or raise {flag}",
                        Code.RESOURCE_EXHAUSTED,
                    )

    def hold(self, own: Counter[int], charges: Sequence[Charge]) -> None:
        for charge in charges:
            charge.holders += 1
            if charge.holders == 1:
                if self.client_limit is not None:
                    charge.maker = own
                    own[charge.device] += charge.size
                used = self.used[charge.device] = self.used[charge.device] + charge.size
                if used > self.peaks[charge.device]:
                    self.peaks[charge.device] = used

    def release(self, charges: Sequence[Charge]) -> None:
        for charge in charges:
            charge.holders -= 1
            if not charge.holders:
                self.used[charge.device] -= charge.size
                if charge.maker is not None:
                    charge.maker[charge.device] -= charge.size
