"""Sends one client's ops to the workers, through a handler for each kind of op."""

from collections.abc import Callable
from typing import Any

from byways.base.errors import Failure
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.downloads import Downloads
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch.calls import Calls
from byways.proxy.core.dispatch.direct_moves import DirectMoves
from byways.proxy.core.dispatch.gangs import Gangs
from byways.proxy.core.dispatch.reads import Reads
from byways.proxy.core.dispatch.runs import Runs
from byways.proxy.core.dispatch.storage import Storage
from byways.proxy.core.dispatch.throttle import Throttle
from byways.proxy.core.dispatch.transfers import Transfers
from byways.proxy.core.ops import ops
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.reply_queue import ReplyQueue
from byways.proxy.core.services.callbacks import Callbacks


class Scheduler:
    """Turns each of one client's ops into instructions for workers, or says that it must wait."""

    def __init__(
        self,
        workers: Workers,
        log: Log,
        throttle: Throttle,
        reply_queue: ReplyQueue,
        uploads: Uploads,
        downloads: Downloads,
        callbacks: Callbacks,
        direct_moves: bool,
    ) -> None:
        self._log, self._reply_queue, self._uploads = log, reply_queue, uploads
        self.gangs = Gangs(workers, throttle)
        self.runs = Runs(workers, log, throttle, reply_queue, uploads, self.gangs, callbacks)
        self.calls = Calls(workers, log, throttle, reply_queue, uploads)
        self.storage = Storage(workers, log, reply_queue)
        self._reads = reads = Reads(workers, log, reply_queue, downloads, self.runs.prefetcher)
        transfers = Transfers(workers, throttle, uploads)
        self._upload, self._send_to_devices = transfers.upload, transfers.send_to_devices
        self._direct = (
            DirectMoves(workers, throttle, self.gangs, self.runs, transfers)
            if direct_moves
            else None
        )
        self._issuers: dict[type, Callable[[Any], None]] = {
            ops.Unload: self.runs.unload,
            ops.ColocatedCall: self.calls.call,
            ops.SaveObject: self.calls.call,
            ops.DropFunction: self.calls.drop,
            ops.Constant: transfers.constant,
            ops.Pack: transfers.pack,
            ops.Unpack: transfers.unpack,
            ops.Move: transfers.move,
            ops.Alias: transfers.move,
            ops.Bitcast: transfers.bitcast,
            ops.Adopt: transfers.adopt,
            ops.Free: transfers.free,
            ops.Await: reads.wait,
            ops.Hash: reads.hash,
            ops.Fetch: reads.fetch,
            ops.Save: self.storage.save,
            ops.Restore: self._restore,
            ops.ToggleTrace: self.storage.toggle_trace,
            ops.DropTrace: self.storage.drop_trace,
        }

    @property
    def has_state(self) -> bool:
        """Whether workers keep colocated functions or traces, which cannot be made again."""
        return bool(self.calls.defined or self.storage.tracing)

    def issue(self, op: ops.Op) -> bool:
        """Give an op to the workers. Returns False if it has to be tried again later."""
        if type(op) is ops.Run:
            return self.runs.run(op)
        if type(op) is ops.Upload:
            return self._upload(op)
        if self._direct is not None and type(op) is ops.Move:
            return self._direct.issue(op)
        self._issuers[type(op)](op)
        return True

    def _restore(self, op: ops.Restore) -> None:
        self.storage.restore(op)
        for handle, array in op.targets.items():
            self._send_to_devices(handle, array)

    def cancel(self, op: ops.Op, error: Failure) -> None:
        """Report `error` to whoever awaits an op that will not be sent, or resent, to workers."""
        self._log.finish(op)
        match op:
            case ops.Run():
                self.runs.end(op, error)
            case ops.Fetch():
                self._reads.cancel_fetch(op, error)
            case ops.Save():
                self.storage.cancel_save(op, error)
            case ops.Upload():
                for buffer in op.buffers:
                    self._uploads.name(buffer.handle, [])
            case _:
                self._reply_queue.settle(op.waiter, error)
