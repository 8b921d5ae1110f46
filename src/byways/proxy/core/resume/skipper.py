"""Skips the ops that an earlier run has recorded in its journal.

Waits and fetches get the recorded answers. Other ops are *deferred*: kept in case they must run.
"""

import enum
import functools
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from byways.base.errors import Code, Failure
from byways.protocol.resume import Called, StoredArray
from byways.proxy.core.data.downloads import Downloads
from byways.proxy.core.ops import ops
from byways.proxy.core.ops.log import frees_of
from byways.proxy.core.ops.ops import Op
from byways.proxy.core.ops.reply_queue import ReplyQueue
from byways.proxy.core.resume.callbacks import SkippedCallbacks
from byways.proxy.core.resume.deferred import DeferredOp, KeptPiece
from byways.proxy.core.resume.keys import Key, digest
from byways.proxy.core.resume.materialization import Context
from byways.proxy.core.resume.progress import Progress
from byways.proxy.core.resume.recorder import Recorder, callbacks_key

_decode_call = msgspec.msgpack.Decoder(Called).decode
_NOT_PUSHED = Failure.of(Code.CANCELLED, "the result of a skipped call is fetched only on request")


class Verdict(enum.Enum):
    """What becomes of an op: it was skipped, must be held and tried again, or must be issued."""

    SKIPPED = enum.auto()
    HOLD = enum.auto()
    ISSUE = enum.auto()


class Skipper:
    """Looks one client's ops up in the earlier run's journal, and skips those that it can."""

    def __init__(
        self,
        context: Context,
        recorder: Recorder,
        progress: Progress,
        callbacks: SkippedCallbacks,
        reply_queue: ReplyQueue,
        downloads: Downloads,
        materialize_all: Callable[[], None],
    ) -> None:
        self._context, self._log, self._keys = context, context.log, context.keys
        self._recorder, self._progress, self._callbacks = recorder, progress, callbacks
        self._reply_queue, self._downloads, self._materialize_all = (
            reply_queue,
            downloads,
            materialize_all,
        )
        self.stored: dict[bytes, StoredArray] = {}
        """The arrays that the earlier run stored and that are results of ops which this client has
        skipped, by their identifying hash."""
        self.taken: dict[int, list[list[KeptPiece]]] = {}
        """Maps the op number of an upload that is being skipped to the chunks saved so far, with
        one list of chunks for each buffer that the client sends."""

    def skip(self, op: Op, key: Key) -> Verdict:
        deferred, reads = self._log.deferred, op.reads()
        if isinstance(op, ops.Await | ops.Fetch | ops.Alias) and deferred.isdisjoint(reads):
            return Verdict.ISSUE
        if not key.value:
            return Verdict.HOLD
        if op.number in self.taken or type(op) is ops.Alias:
            return self._defer(op, key)
        if (found := self._progress.past.find(key.value)) is None:
            return self._skip_unknown(op, key)
        track, value = found
        if isinstance(op, ops.Await | ops.Fetch):
            if not self._answer(op, value):
                return Verdict.HOLD
            self._recorder.note_skipped(key.value, value)
            return Verdict.SKIPPED
        if type(op) is not ops.Run:
            # Deferring a copy of arrays that are on the workers would cost snapshots of those.
            pinned = self._context.protector.snapshotter.by_handle
            is_cheap = reads and not any(h in deferred or h in pinned for h in reads)
            return Verdict.ISSUE if is_cheap else self._defer(op, key)
        called = _decode_call(value)
        if not called.skippable:
            return Verdict.ISSUE
        if called.callbacks and self._callbacks.is_behind:
            return Verdict.HOLD
        if (verdict := self._defer(op, key, called)) is Verdict.SKIPPED:
            self._recorder.note_program(op.program)
            self._recorder.note_skipped(key.value, value)
            self._progress.skip(track, called.seconds)
        return verdict

    def _skip_unknown(self, op: Op, key: Key) -> Verdict:
        """Decide what to do with an op that the earlier run's journal lacks.

        Most such ops are issued. But copies, and results sent before the client asks, can depend on
        timing. So neither is a reason to compute a skipped input: the copy is put off too, and the
        result is not sent.
        """
        if isinstance(op, ops.Run | ops.Await) or not any(map(self.is_unmade, op.reads())):
            return Verdict.ISSUE
        if not isinstance(op, ops.Fetch):
            return self._defer(op, key)
        if not op.is_push:
            return Verdict.ISSUE
        self._downloads.offer(op.buffer, None, _NOT_PUSHED)
        return Verdict.SKIPPED

    def is_unmade(self, handle: int) -> bool:
        """Whether the op of the array `handle` was skipped, and no stored copy can be loaded."""
        return handle in self._log.deferred and self._keys.of[handle].value not in self.stored

    def _answer(self, op: ops.Await | ops.Fetch, value: bytes) -> bool:
        awaited = self._callbacks.awaited_by(op.reads())
        if isinstance(op, ops.Fetch):
            self._callbacks.after(
                awaited, lambda error: self._downloads.offer(op.buffer, op.waiter, error or value)
            )
            return True
        deferred = self._log.deferred
        rest = {d: [h for h in each if h not in deferred] for d, each in op.handles.items()}
        if rest := {device_list: handles for device_list, handles in rest.items() if handles}:
            return not awaited and self._context.issue(replace(op, handles=rest))
        self._callbacks.after(awaited, functools.partial(self._reply_queue.settle, op.waiter))
        return True

    def _defer(self, op: Op, key: Key, called: Called | None = None) -> Verdict:
        context, log, keys = self._context, self._log, self._keys
        # Two uploads that were read back from disk in turns could each wait for the other's room.
        if type(op) is ops.Upload and next(iter(log.held), op.number) != op.number:
            return Verdict.ISSUE if self._callbacks.is_under_way else Verdict.HOLD
        if context.deferred.is_behind or not self._make_room(op):
            return Verdict.HOLD
        inputs = {h: keys.arrays[h] for h in op.reads() if h not in log.deferred}
        snapshotter = context.protector.snapshotter
        if inputs and (context.protector.repairing or not snapshotter.keep(inputs)):
            return Verdict.HOLD
        if not all(map(snapshotter.can_load, inputs)):
            return Verdict.ISSUE
        if isinstance(op, ops.Upload) and not self._take_bytes(op):
            return Verdict.HOLD
        for free in frees_of({h: inputs[h] for h in op.frees() if h in inputs}):
            context.issue(free)

        source, writes = key.value, op.writes()
        if isinstance(op, ops.Run) and op.program.signature.callbacks:
            source = digest(b"callbacks" + source + callbacks_key([]))
        results = keys.results(Key(source), len(writes), keys.is_computed(op))
        in_snapshot = self._progress.past.arrays
        stored = {
            each.value: in_snapshot[each.value] for each in results if each.value in in_snapshot
        }
        self.stored |= stored
        pieces = self.taken.pop(op.number, [])
        unawaited = op if op.waiter is None else replace(op, waiter=None)
        context.deferred.append(DeferredOp(unawaited, source, bool(stored), called, pieces), inputs)
        self._call_back(op, called)
        self._recorder.note_made(op, results)
        log.defer(writes, op.frees())
        if called is None and type(op) is not ops.Alias:
            self._recorder.note_skipped(key.value, b"")
        return Verdict.SKIPPED

    def _call_back(self, op: Op, called: Called | None) -> None:
        callbacks = self._callbacks
        awaited, recorded = callbacks.awaited_by(op.reads()), called.callbacks if called else []
        if recorded and isinstance(op, ops.Run):
            awaited = callbacks.add(op.program.number, recorded)
        callbacks.forget(op.frees())
        callbacks.mark(op.writes(), awaited)
        if op.waiter is not None:
            callbacks.after(awaited, functools.partial(self._reply_queue.settle, op.waiter))
        callbacks.start(len(recorded))

    def _make_room(self, op: Op) -> bool:
        """Make room on disk to defer `op`. Returns False if the op must be held for now.

        At the size limit, the oldest deferred ops are dropped. If the earlier run shows that their
        results will be needed, all deferred arrays are made on the workers instead.
        """
        deferred, progress = self._context.deferred, self._progress
        if op.number in self.taken or not deferred.is_full:
            return True
        until = max((track.computed_until for track in progress.past.tracks.values()), default=0)
        if self._log.deferred and until and progress.calls <= until:
            self._materialize_all()
            return False
        deferred.drop_older_file()
        return True

    def _take_bytes(self, op: ops.Upload) -> bool:
        """Save the bytes of a skipped upload as they arrive. Returns True once all are saved."""
        deferred, taken = self._context.deferred, self.taken.setdefault(op.number, [[]])
        while len(taken) <= len(op.buffers):
            handle = op.buffers[len(taken) - 1].handle
            if deferred.is_behind or (chunk := self._context.uploads.take_chunk(handle)) is None:
                return False
            taken[-1].append(None if isinstance(chunk, Failure) else deferred.keep(chunk[0]))
            if isinstance(chunk, Failure) or chunk[1]:
                taken.append([])
        taken.pop()
        return True
