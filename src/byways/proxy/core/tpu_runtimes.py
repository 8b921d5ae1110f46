"""Plans the start of a TPU slice's runtime, and numbers its hosts by the chips that they find."""

from collections.abc import Sequence

import msgspec

from byways.base.address import Address
from byways.base.tpus import TpuShape
from byways.protocol.membership import Lease
from byways.protocol.runtimes import StartRuntime


def plan_start(
    lease: Lease, together: Sequence[Lease], shape: TpuShape, timeout: float
) -> list[StartRuntime]:
    """Returns the message that starts the TPU runtime on each worker of `lease`.

    `together` lists the leases whose slices share one runtime, including `lease`.
    """
    hosts = [Address(worker.address.host, worker.runtime_ports[0]) for worker in lease.workers]
    first = min(together, key=lambda each: each.virtual).workers[0]
    coordinator = Address(first.address.host, first.runtime_ports[1])
    return [
        StartRuntime(timeout, str(shape), hosts, rank, lease.virtual, len(together), coordinator)
        for rank in range(len(hosts))
    ]


def by_block(lease: Lease, blocks: Sequence[int]) -> Lease:
    """Returns `lease` with worker `i` renumbered as host `blocks[i]`, and sorted by that number.

    `blocks` says where in the slice each worker's chips are, so clients see their true coordinates.
    """
    workers = [
        msgspec.structs.replace(worker, host=block)
        for worker, block in zip(lease.workers, blocks, strict=True)
    ]
    return Lease(lease.id, lease.virtual, tuple(sorted(workers, key=lambda worker: worker.host)))
