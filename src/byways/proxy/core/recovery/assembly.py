"""Builds a session's `Repairer`, which copies its arrays and rebuilds those that are lost."""

from collections.abc import Callable
from typing import Protocol

from byways.base.errors import Failure
from byways.proxy.core.cluster.device_lists import DeviceLists
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.downloads import Downloads
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch.scheduler import Scheduler
from byways.proxy.core.dispatch.throttle import Throttle
from byways.proxy.core.dispatch.transfers import Transfers
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.reply_queue import ReplyQueue
from byways.proxy.core.recovery.files import ScratchFiles, SnapshotFiles
from byways.proxy.core.recovery.outages import Outages
from byways.proxy.core.recovery.protector import Protector
from byways.proxy.core.recovery.recordings import Recordings
from byways.proxy.core.recovery.repairer import Repairer
from byways.proxy.core.recovery.sidecars import Sidecars
from byways.proxy.core.recovery.snapshotter import Snapshotter
from byways.proxy.core.recovery.stand_ins import StandIns
from byways.proxy.core.services.callbacks import Callbacks


class Parts(Protocol):
    """The parts of a `Session` that repair uses."""

    log: Log
    scheduler: Scheduler
    throttle: Throttle
    reply_queue: ReplyQueue
    uploads: Uploads
    downloads: Downloads
    callbacks: Callbacks


def make_repairer(
    session: Parts,
    workers: Workers,
    device_lists: DeviceLists,
    outages: Outages,
    files: SnapshotFiles | None,
    fail_arrays: Callable[[set[int], Failure], None],
    wake: Callable[[], None],
) -> Repairer:
    log, scheduler, uploads = session.log, session.scheduler, session.uploads
    handles = session.reply_queue.handles
    # Safe copies get their own throttle, so that they put no backpressure on the client.
    transfers = Transfers(workers, Throttle(workers, session.callbacks, wake), uploads)
    policy = outages.policy
    files = files or ScratchFiles(policy.scratch, policy.owner, policy.erase, outages.discard)
    snapshotter = Snapshotter(workers, device_lists, transfers, handles, outages, files, wake)
    sidecars = Sidecars(workers, log, scheduler, snapshotter, device_lists, handles)
    recordings = Recordings(workers, session.callbacks)
    return Repairer(
        workers,
        log,
        scheduler,
        session.throttle,
        uploads,
        session.downloads,
        Protector(workers, log, scheduler, uploads, recordings, snapshotter, sidecars, outages),
        StandIns(
            workers.fleet,
            log,
            scheduler,
            snapshotter,
            device_lists,
            handles,
            session.downloads,
            outages.policy,
        ),
        outages,
        fail_arrays,
        wake,
    )
