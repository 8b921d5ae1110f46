"""One client under `--resume`. Each op that leaves its log comes here, on the way to repair.

    log ──▶ key ──▶ in the earlier run's journal? ──yes──▶ deferred, or answered from the journal
                            │ no
                            ▼
              its deferred inputs are materialized ──▶ issued, and written to this run's journal

A client skips until its own first snapshot begins, since that replaces the earlier run's.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from byways.base.errors import Code, Failure, FailureError
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.ops import ops
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import frees_of
from byways.proxy.core.ops.ops import Free, Op, Run
from byways.proxy.core.recovery import assembly
from byways.proxy.core.recovery.outages import Outages
from byways.proxy.core.recovery.repairer import HARMLESS, Repairer
from byways.proxy.core.resume import deferred
from byways.proxy.core.resume.callbacks import SkippedCallbacks
from byways.proxy.core.resume.journal import Journal
from byways.proxy.core.resume.keys import Key, Keys
from byways.proxy.core.resume.materialization import Context, DroppedError, Materialization
from byways.proxy.core.resume.progress import Progress, Totals
from byways.proxy.core.resume.record import Past, Record
from byways.proxy.core.resume.recorder import Recorder
from byways.proxy.core.resume.saver import Saver
from byways.proxy.core.resume.skipper import Skipper, Verdict


class Shared(Protocol):
    """The `--resume` state that all clients of a proxy share: the storage, and counts of calls."""

    record: Record
    totals: Totals

    def past(self) -> Past | Failure | None:
        """What earlier runs have stored, for a client that begins now. None if it must wait."""


class Resumer:
    """Decides for each of one client's ops whether to skip it, hold it, or issue and record it."""

    def __init__(
        self,
        session: assembly.Parts,
        repairer: Repairer,
        workers: Workers,
        outages: Outages,
        shared: Shared,
        fail_arrays: Callable[[set[int], Failure], None],
        wake: Callable[[], None],
    ) -> None:
        log, protector, record = session.log, repairer.protector, shared.record
        self._log, self._repairer, self._outages, self._shared = log, repairer, outages, shared
        self._fail_arrays, self._wake = fail_arrays, wake
        self._keys = keys = Keys(workers.fleet.topology, session.uploads, wake)
        self._deferred = deferred.DeferredOps(record, wake)
        self._callbacks = SkippedCallbacks(session.callbacks, wake)
        self._context = context = Context(
            log,
            keys,
            self._deferred,
            protector,
            workers,
            session.uploads,
            session.throttle,
            session.reply_queue.handles,
            self._pass_on,
            wake,
        )
        self._progress = progress = Progress(
            shared.totals, session.scheduler.runs, outages.policy.max_replay, record
        )
        journal = Journal(record.store_chunk)
        self._recorder = recorder = Recorder(log, keys, journal, protector, progress, self._pass_on)
        self._skipper = Skipper(
            context,
            recorder,
            progress,
            self._callbacks,
            session.reply_queue,
            session.downloads,
            lambda: self._begin(set(log.deferred), None),
        )
        self.saver = Saver(log, keys, journal, protector, outages, record, progress)
        self.saver.may_begin, protector.follower = self._may_replace, self
        log.enable_resume(keys.arrays)
        log.on_answer = recorder.hear_answer
        log.forbid_fused_loops(True)
        session.downloads.on_bytes = recorder.hear_bytes

        self._has_begun = self._is_skipping = self._has_left = False
        self.unreadable: Failure | None = None
        """Why the earlier run cannot be read. The proxy then ends the session."""
        self._held_keys: dict[int, list[Key]] = {}
        """The hashes of each op that had to wait, by op number, kept for its next try."""
        self._materialization: Materialization | None = None
        self._trigger: Op | None = None
        """The waiting op, if any, whose skipped inputs are now being loaded or computed."""
        self._failure: tuple[set[int], Failure] | None = None
        self._wanted: set[int] = set()
        """The handles of skipped ops' results that must be loaded or computed when possible."""
        self._afterwards: list[Op] = []
        """`Free` and `Unload` ops that are yet to be issued, since a repair may hold them up."""
        self._unloaded: set[int] = set()

    # From the log to repair.

    def issue(self, op: Op) -> bool:
        log = self._log
        if self._has_left or not (self._has_begun or self._read_past()):
            return False
        if self._materialization is not None or self._failure or self._callbacks.failed:
            if not isinstance(op, ops.Await | ops.Fetch) or not log.deferred.isdisjoint(op.reads()):
                return False
        elif type(op) is Free:
            return self._free(op)
        elif type(op) is ops.Unload:
            return self._unload(op)
        if self._outages.paused and not isinstance(op, HARMLESS):
            return False
        if (keys := self._held_keys.pop(op.number, None)) is None:
            keys = self._keys_of(op)
        if not (issued := self._skip_or_issue(op, keys)):
            self._held_keys[op.number] = keys
        return issued

    def _read_past(self) -> bool:
        if isinstance(past := self.unreadable or self._shared.past(), Failure):
            self.unreadable = past
        elif past is not None:
            self._progress.past, self._has_begun = past, True
            self._is_skipping = bool(past.tracks)
            self._log.forbid_fused_loops(self._is_skipping)
        return self._has_begun

    def _keys_of(self, op: Op) -> list[Key]:
        if type(op) is Run:
            return self._keys.of_calls(op)
        return [] if (key := self._keys.of_op(op)) is None else [key]

    def _skip_or_issue(self, op: Op, keys: list[Key]) -> bool:
        log, differs = self._log, True
        if (self._is_skipping and keys) or op.number in self._skipper.taken:
            self._keys.advance()
            if (verdict := self._skipper.skip(op, keys[0])) is not Verdict.ISSUE:
                self._step()
                return verdict is Verdict.SKIPPED
            differs = type(op) is Run and self._differs(op, keys[0])
        if log.deferred and (targets := log.deferred.intersection(op.reads())):
            self._begin(targets, op)
            self._step()
            if not log.deferred.isdisjoint(targets) or self._materialization is not None:
                return False
        if isinstance(op, ops.Await | ops.Fetch):
            return self._recorder.read(op, keys[0])
        if not self._pass_on(op):
            return False
        if type(op) is Run:
            self._progress.compute(op.program, op.calls, differs)
            self.saver.count(
                op.program.device_list, op.calls * self._progress.seconds_of(op.program)
            )
        self._recorder.note_issued(op, keys)
        return True

    def _differs(self, op: Run, key: Key) -> bool:
        """Whether the earlier run lacks this call. The first such call is recorded and logged.

        A call that the earlier run made too, but that cannot be skipped, does not differ.
        """
        progress = self._progress
        differs = progress.past.find(key.value) is None
        if differs and progress.first_difference is None:
            is_known = progress.past.find(self._keys.of_program(op.program)) is not None
            progress.note_difference(op.program, is_known)
        return differs

    def _pass_on(self, op: Op) -> bool:
        if not self._repairer.issue(op):
            return False
        if op.replayable:
            self._log.record(op)
        return True

    def _free(self, op: Free) -> bool:
        unmade = self._log.deferred
        made = [h for h in op.handles if h not in unmade] if unmade else op.handles
        if made and not self._pass_on(Free(None, op.device_list, made)):
            return False
        self._recorder.note_freed(op.handles)
        if unmade:
            unmade.difference_update(op.handles)
            self._callbacks.forget(op.handles)
            self._drop_deferred_ops()
        return True

    def _unload(self, op: ops.Unload) -> bool:
        self._progress.count_timed(op.program.number)
        if self._log.deferred:
            self._unloaded.add(op.program.number)
        if op.program.signature.callbacks and (last := self._callbacks.last()):
            later = ops.Unload(None, op.program)
            self._callbacks.after(last, lambda _: self._afterwards.append(later))
            return True
        return self._pass_on(op)

    def _drop_deferred_ops(self) -> None:
        if not (self._log.deferred or self._skipper.taken):
            self._deferred.clear()
            self._unloaded.clear()
            if not self._is_skipping:
                self._skipper.stored.clear()
                self._shared.record.erase(set())

    # Materializing.

    def _begin(self, targets: set[int], trigger: Op | None) -> None:
        """Begin to make the deferred arrays `targets` on the workers, for the held op `trigger`.

        This does nothing while other work, such as a repair, must end first. The caller tries
        again.
        """
        is_busy = self._materialization or self._afterwards or self._repairer.repair
        if is_busy or self._skipper.taken or self._callbacks.awaited_by(targets):
            return

        def count(call: deferred.DeferredOp) -> None:
            assert call.called is not None and isinstance(call.op, Run)
            self._progress.recompute()
            if not self._is_skipping:
                self.saver.count(call.op.program.device_list, call.called.seconds)
            if call.op.program.signature.callbacks:
                self._repairer.protector.recordings.mute(call.op.number, call.called.callbacks)

        self._trigger = trigger
        self._materialization = Materialization(self._context, targets, self._skipper.stored, count)

    def _step(self) -> None:
        if (materialization := self._materialization) is None or self._has_left:
            return
        try:
            next(materialization.steps)
        except StopIteration:
            self._end(materialization)
            self._drop_deferred_ops()
        except (FailureError, DroppedError) as error:
            self._end(materialization)
            failure = error.failure if isinstance(error, FailureError) else self._dropped()
            self._failure = materialization.targets, failure
            self._wake()

    def _end(self, materialization: Materialization) -> None:
        log, self._materialization = self._log, None
        temporaries = log.take_temporaries()
        self._afterwards += frees_of(temporaries)
        self._keys.forget([handle for handle in temporaries if handle not in log.deferred])
        for buffer in materialization.unsent:
            self._context.uploads.name(buffer, [])
        revived = (each for each in materialization.programs() if each.number in self._unloaded)
        self._afterwards += (ops.Unload(None, program) for program in revived)
        self._catch_up()

    def _catch_up(self) -> None:
        while self._afterwards and self._pass_on(self._afterwards[0]):
            del self._afterwards[0]

    def _dropped(self) -> Failure:
        location, first = self._shared.record.location, self._progress.first_difference
        if error := self._deferred.disk_error:
            why = f"the proxy could not keep those calls on disk ({error}): make room in its TMPDIR"
        else:
            why = (
                f"it keeps at most {deferred.MAX_BYTES / 2**30:g} GiB of skipped calls and uploads"
            )
        what = first or f"a fetch, wait or save after call {self._progress.calls:,}"
        return Failure.of(
            Code.FAILED_PRECONDITION,
            f"this run needs the results of calls that it has skipped, but {why}. The first thing "
            f"that differed from the earlier run is {what}. Undo that change to go on from "
            f"{location}, or delete that location to compute everything again",
        )

    def has_made(self, handles: list[int]) -> bool:
        """Return whether all these arrays are really made, and start to make any that were skipped.

        Another session can take the arrays over, as `byways.publish` needs, only once this is True.
        """
        self._recorder.note_need([h for h in handles if h in self._keys.of], "a publication")
        if unmade := self._log.deferred.intersection(handles):
            self._wanted |= unmade
            self.advance()
        return self._log.deferred.isdisjoint(handles)

    def note_failure(self, is_doomed: Callable[[int, Array], bool], error: Failure) -> None:
        """Prepare for the failure, with `error`, of the arrays for which `is_doomed` is true.

        Call this before those arrays fail. Any such failure, or an interrupt, ends the attempt
        under way to load or compute skipped arrays.
        """
        log, materialization = self._log, self._materialization
        self.saver.failures += 1
        made = (*log.made.items(), *log.temporaries.items())
        doomed = {handle for handle, array in made if is_doomed(handle, array)}
        is_interrupt = error.code == Code.CANCELLED
        if materialization and (doomed or is_interrupt):
            is_hopeless = not doomed.isdisjoint(log.temporaries)
            self._end(materialization)
            if is_hopeless or (is_interrupt and not isinstance(self._trigger, Run)):
                self._failure = materialization.targets, error
        self._keys.mark_lost(doomed - log.deferred)
        log.free_deleted()

    # Calls from the proxy's event loop.

    def advance(self) -> None:
        """Continue the background work: hashing ops, making skipped arrays, and storing snapshots.

        Arrays that cannot be made fail here. Call this between the client's requests.
        """
        log, callbacks = self._log, self._callbacks
        self._recorder.advance()
        self._keys.advance()
        self._catch_up()
        self._step()
        self._wanted &= log.deferred
        if self._wanted and self._materialization is None and not self._failure:
            self._begin(set(self._wanted), None)
            self._step()
        if self._materialization is None:
            for handles, error in filter(None, (self._failure, callbacks.failed)):
                self._fail_arrays(handles & log.deferred, error)
                self._wanted -= handles
            self._failure = callbacks.failed = None
        self.saver.advance()
        if log.deleted and self.saver.is_saving and not self.saver.is_unsaved:
            log.free_deleted()

    @property
    def may_await_callback(self) -> bool:
        """Whether the client's oldest waiting op may be blocked by a running host callback."""
        is_resuming = self._is_skipping or bool(self._log.deferred)
        return is_resuming and self._callbacks.is_under_way

    @property
    def has_failures(self) -> bool:
        """Whether `advance` has arrays to fail, and ops are held until then."""
        return self._materialization is None and bool(self._failure or self._callbacks.failed)

    def tick(self, elapsed: float) -> None:
        log = self._log
        self._progress.count_timed()
        self.saver.failures += self._recorder.forget_unanswered(self._has_left)
        self._held_keys = {n: keys for n, keys in self._held_keys.items() if n in log.held}
        self._skipper.taken = {n: each for n, each in self._skipper.taken.items() if n in log.held}
        self.saver.pace.tick(elapsed)
        if log.deleted and not (log.held or (self.saver.is_unsaved and self._may_replace())):
            log.free_deleted()

    def leave(self) -> None:
        """Issue nothing more, since the client has left."""
        self._has_left = self.saver.is_last = True
        self.saver.failures += self._recorder.forget_unanswered(fetches_too=True)

    def close(self) -> None:
        self._progress.close()
        self._deferred.clear()

    # Snapshots.

    def _may_replace(self) -> bool:
        if self._materialization is not None and self._materialization.is_loading:
            return False
        keys, is_unmade = self._keys.of, self._skipper.is_unmade
        is_on_its_way = any(keys[h].computed and is_unmade(h) for h in self._log.deferred)
        return self._progress.may_replace(is_on_its_way)

    @property
    def is_saving(self) -> bool:
        return self.saver.is_saving

    def weigh_snapshot(self) -> None:
        self.saver.weigh()

    def note_snapshot(self) -> None:
        log, skipper = self._log, self._skipper
        if not self.saver.offer(skipper.stored):
            return
        if self._is_skipping:
            self._is_skipping, self._progress.past = False, Past()
            log.forbid_fused_loops(False)
            # Deferred ops can go once nothing is deferred, and the stored files once all are read.
            self._wanted.update(h for h in log.deferred if not skipper.is_unmade(h))
            self._drop_deferred_ops()

    def kept_arrays(self) -> Iterable[int]:
        return (*self._deferred.inputs.values(), *self.saver.kept_arrays())

    def names_in_use(self) -> Iterator[str]:
        yield from self.saver.names_in_use()
        for arrays in self._progress.past.arrays, self._skipper.stored:
            yield from (array.files for array in arrays.values())
