"""One client's ops, numbered in program order. The log alone knows the state of each.

    append ──▶ HELD ──issue──▶ PENDING ──finish──▶ FINISHED ──trim──▶ dropped
                                │   ▲                 │
                          a loss▼   │                 │
                              BROKEN┴── materialize ──┘

An op is *held* until the scheduler can issue it, which is usually at once. It is *pending* while
the proxy waits to hear how it ends. Most ops are awaited by nobody, and skip that state. Under
repair, issued ops stay in the *history* until a snapshot covers them, and a pending op that a loss
makes fail is *broken* until a replay issues it again. Otherwise a finished op is dropped at once.

Under `--resume`, a held op that an earlier run has done is *deferred* instead of issued. It leaves
the log, and comes back under a new number if its results are needed after all.

Aliases and the runs of a tight loop are delayed a little before they are numbered, since later ops
may spare the workers most of them. Any other op releases the delayed ones, so aliases and runs are
never delayed at the same time.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from msgspec.structs import force_setattr

from byways.base.errors import Code, Failure
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.ops.aliases import Aliases
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.fused_loops import FusedLoops
from byways.proxy.core.ops.ops import Alias, Await, Fetch, Free, Make, Op, Pack, Run, Unpack
from byways.proxy.core.ops.replay import Links, Plan, Sources, dependencies, plan_replay

_REPAIRABLE = (Code.DATA_LOSS, Code.CANCELLED)
REORDERABLE = (Run, Make, Unpack, Await, Fetch, Free)


def frees_of(arrays: dict[int, Array]) -> list[Free]:
    handles: dict[DeviceList, list[int]] = {}
    for handle, array in arrays.items():
        handles.setdefault(array.device_list, []).append(handle)
    return [Free(None, device_list, each) for device_list, each in handles.items()]


class Log:
    """One client's ops in program order, with the state of each, such as held or pending."""

    issue: Callable[[Op], bool]
    """Gives an op to the workers, or returns False if it has to wait. The session sets this."""
    live: Callable[[], Iterable[tuple[int, Array]]]
    """Lists the arrays that the client can still name. The session sets this."""

    def __init__(self, keeps_history: bool, wake: Callable[[], None]) -> None:
        self._keeps_history, self._wake = keeps_history, wake
        self.records_issued = keeps_history
        """Whether the log itself adds each op that `issue` accepts to `history`, for a later rerun.

        If False under `--repair`, `issue` must call `record` for the ops that may have to run
        again.
        """
        self.on_answer: Callable[[Op, object], None] | None = None
        """Called with an op and the workers' answer, unless a lost slice makes the op rerun."""
        self._numbers = itertools.count(1)
        self.held: OrderedDict[int, Op] = OrderedDict()
        """The ops that cannot be sent to workers yet, by number, in the order to send them in."""
        self.pending: dict[int, Op] = {}
        """The ops whose end the proxy waits to hear of, by number, in the order of sending."""
        self.history: list[Op] = []
        """The ops that may have to rerun if a slice is lost, in the order they were first sent."""
        self.at_risk: set[int] = set()
        """The numbers of the unanswered ops that may still fail because a slice was just lost."""
        self.broken: set[int] = set()
        self.absent: set[int] = set()
        """The handles of needed arrays that were lost with a slice, or may have been."""
        self.deferred: set[int] = set()
        """The handles of arrays that no worker has, because `--resume` skipped their ops."""
        self.temporaries: dict[int, Array] = {}
        """The intermediate arrays, by handle, of ops that `--resume` skipped but now has to run.

        Only other such ops read them, and not the client.
        """
        self.made: Mapping[int, Array] = {}
        """Under `--resume`: the arrays, by handle, of ops that were run or skipped, until freed.

        It includes arrays that the client has deleted, since a skipped op may yet have to read
        them. This is a view of `Keys.arrays`.
        """
        self.delays_frees = False
        self.deleted: dict[int, Array] = {}
        """The arrays that the client has deleted, but that are not freed until it next makes one.

        This is empty unless `delays_frees` is set.
        """
        self._succeeded: set[int] = set()
        """The ops of the history that workers have reported as successful."""
        self._unwritten: set[int] = set()
        """The handles of the arrays that will be made by ops that still wait in `held`."""
        self._last_passed = 0
        """The newest op number in `held` when `resume_independent` last found no more to send.

        That method skips its search until a newer op is waiting.
        """
        self._aliases, self._fused_loops = Aliases(self._enter), FusedLoops(self._enter)

    # From the client to the workers.

    def append(self, op: Op) -> None:
        aliases, fused_loops = self._aliases, self._fused_loops
        if type(op) is Free:
            if fused_loops.waiting:
                return fused_loops.free(op)
            return aliases.free(op) if aliases.waiting else self._enter(op)
        if self.deleted and op.writes() and not isinstance(op, Alias | Pack):
            self.free_deleted()
        if type(op) is Run:
            if aliases.waiting:
                aliases.release()
            return fused_loops.add(op)
        fused_loops.end()
        if type(op) is Alias:
            return aliases.add(op)
        if type(op) is Fetch:
            return aliases.fetch(op)
        if aliases.waiting:
            aliases.release()
        self._enter(op)

    def delete(self, arrays: dict[int, Array]) -> None:
        """Note that the client has deleted arrays, but free them only when it next makes one.

        A program deletes all its arrays as it ends, and its last snapshot must still have them.
        """
        aliases = {h: arrays.pop(h) for h in arrays.keys() & self._aliases.waiting.keys()}
        self.deleted |= arrays
        for op in frees_of(aliases):
            self.append(op)

    def free_deleted(self) -> None:
        deleted, self.deleted = self.deleted, {}
        for op in frees_of(deleted):
            self.append(op)

    def _enter(self, op: Op) -> None:
        force_setattr(op, "number", next(self._numbers))
        if (self.held and not self._may_overtake(op)) or not self.issue(op):
            self._hold(op)
        elif self.records_issued and op.replayable:
            self.history.append(op)

    def _may_overtake(self, op: Op) -> bool:
        """Whether `op` may go to the workers ahead of earlier ops that are still waiting.

        An `Await`, a `Fetch` or a `Make` may, unless it reads the result of a waiting op.
        """
        harmless = isinstance(op, Await | Fetch | Make)
        return harmless and self._unwritten.isdisjoint(op.reads())

    def number(self, op: Op) -> None:
        if not op.number:
            force_setattr(op, "number", next(self._numbers))

    def _hold(self, op: Op) -> None:
        self.number(op)
        self.held[op.number] = op
        self._unwritten.update(op.writes())

    def resume(self) -> None:
        """Send waiting ops to the workers in order, until one still cannot be sent."""
        while self.held and self.issue(op := next(iter(self.held.values()))):
            self._note_issued(op)
            self._last_passed = 0

    def resume_independent(self) -> None:
        """Send waiting ops out of order, if they need no earlier waiting op and have no effects.

        The first waiting op may be blocked by a host callback, which in turn waits for these ops.
        """
        if not self.held or (last := next(reversed(self.held))) == self._last_passed:
            return
        self._last_passed, first = last, next(iter(self.held))
        written, used = set[int](), set[int]()
        for op in list(self.held.values()):
            is_free = written.isdisjoint(op.reads()) and used.isdisjoint(op.frees())
            if is_free and isinstance(op, REORDERABLE) and op.number != first:
                if self.issue(op):
                    self._note_issued(op)
                    continue
                self._last_passed = 0
            written.update(op.writes())
            used.update(op.reads(), op.writes())

    def _note_issued(self, op: Op) -> None:
        del self.held[op.number]
        self._unwritten.difference_update(op.writes())
        if self.records_issued and op.replayable:
            self.history.append(op)

    def begin(self, op: Op) -> None:
        """Note that the proxy awaits the workers' answer to an op. Call `finish` when it ends."""
        self.pending[op.number] = op
        if self.broken:
            self.broken.discard(op.number)

    def breaks(self, op: Op, outcome: object) -> bool:
        """Record the workers' answer to an op, and return whether a lost slice made it fail.

        If so, `--repair` will run the op again, and the caller must not finish it.
        """
        if not self._keeps_history:
            return False
        at_risk = op.number in self.at_risk
        if at_risk:
            self.at_risk.remove(op.number)
            self._wake()
        if not isinstance(outcome, Failure):
            self._succeeded.add(op.number)
        elif at_risk and outcome.code in _REPAIRABLE:
            self.mark_broken(op)
            return True
        if self.on_answer is not None:
            self.on_answer(op, outcome)
        return False

    def mark_at_risk(self, op: Op) -> None:
        self.at_risk.add(op.number)

    def mark_broken(self, op: Op) -> None:
        del self.pending[op.number]
        self.broken.add(op.number)

    def finish(self, op: Op) -> None:
        if self.pending.pop(op.number, None) is None or self.at_risk:
            self.broken.discard(op.number)
            self.at_risk.discard(op.number)

    @property
    def backlogged(self) -> bool:
        """Whether more runs are queued up: True if a `Run` closely follows the first waiting op."""
        return any(type(op) is Run for op in itertools.islice(self.held.values(), 1, 16))

    def allow_fused_loops(self, allowed: bool) -> None:
        """Set whether consecutive runs of a tight loop may be merged into one op.

        They may not while clients take turns on the devices, since such an op may outlast a turn.
        """
        self._fused_loops.end()
        self._fused_loops.enabled = allowed

    def forbid_fused_loops(self, forbidden: bool) -> None:
        """Forbid merging a loop's runs into one op, despite `allow_fused_loops`, or lift that ban.

        Under `--resume`, runs must stay separate while they are being skipped, since skipping may
        end at any one of them.
        """
        self._fused_loops.forbidden = forbidden

    def catch_up(self) -> None:
        """Send the runs that were delayed for merging into one op. This is called on a timer."""
        if self._fused_loops.waiting:
            self._fused_loops.catch_up()

    # Ops that will never be issued.

    def withdraw(self, doomed: Callable[[Op], bool]) -> list[Op]:
        """Remove and return the unsent ops that are `doomed`, and those that read their results."""
        self._aliases.release()  # An alias on another slice outlives its source.
        ops = [*self._take_held(), *self._fused_loops.take()]
        withdrawn, missing = [], set[int]()
        for op in ops:
            if doomed(op) or not missing.isdisjoint(op.reads()):
                withdrawn.append(op)
                missing.update(op.writes())
            else:
                self._hold(op)
        return withdrawn

    def _take_held(self) -> list[Op]:
        ops = list(self.held.values())
        self.held.clear()
        self._unwritten.clear()
        return ops

    def close(self) -> None:
        self._take_held()
        self._aliases.waiting.clear()
        self._fused_loops.take()
        for table in (self.pending, self.history, self.at_risk, self.broken):
            table.clear()

    # Arrays that the workers lack, or have only for a while.

    def mark_absent(self, handles: Iterable[int]) -> None:
        self.absent.update(handles)

    def mark_present(self, handles: Iterable[int]) -> None:
        """Note that arrays thought lost with a slice have survived, or are being made again."""
        self.absent.difference_update(handles)

    def enable_resume(self, made: Mapping[int, Array]) -> None:
        """Switch to `--resume`, under which frees are delayed and the caller fills `history`.

        The caller keeps `made` up to date, with the unfreed results of the ops that were run or
        skipped.
        """
        self.records_issued, self.delays_frees, self.made = False, True, made

    def defer(self, writes: Iterable[int], frees: Iterable[int]) -> None:
        """Note that `--resume` skipped an op, so no worker has the arrays `writes` that it makes.

        The arrays `frees`, which the op frees, are no longer tracked as skipped.
        """
        self.deferred.difference_update(frees)
        self.deferred.update(writes)

    def mark_materialized(self, handle: int) -> None:
        """Note that an array whose op `--resume` had skipped is now being loaded or computed."""
        self.deferred.remove(handle)

    def add_temporary(self, handle: int, array: Array) -> None:
        self.temporaries[handle] = array

    def drop_temporary(self, handle: int) -> None:
        del self.temporaries[handle]

    def take_temporaries(self) -> dict[int, Array]:
        """Remove and return the intermediate arrays of the ops that `--resume` ran after all.

        The caller must free them.
        """
        taken = self.temporaries.copy()
        self.temporaries.clear()
        return taken

    # Snapshots and replays. Call these between requests, when the client's table is up to date.

    def needed_arrays(self) -> set[int]:
        """The handles of the arrays made so far that the client or an unsent op can read."""
        unissued = [
            *self.held.values(),
            *self._aliases.waiting.values(),
            *self._fused_loops.waiting,
        ]
        needed = {handle for handle, _ in self._held_arrays()}
        needed.update(handle for op in unissued for handle in op.reads())
        needed.difference_update(handle for op in unissued for handle in op.writes())
        return (needed - self.deferred).union(self.temporaries) if self.delays_frees else needed

    def _held_arrays(self) -> Iterator[tuple[int, Array]]:
        return itertools.chain(self.live(), self.made.items(), self.temporaries.items())

    def describe(self, handles: set[int]) -> dict[int, Array]:
        """Maps each of `handles` to its `Array`, if it exists or an op in `history` made it."""
        found = {handle: array for handle, array in self._held_arrays() if handle in handles}
        rest = handles - found.keys()
        for op in reversed(self.history):
            if not rest:
                break
            if not rest.isdisjoint(op.writes()):
                found.update(pair for pair in op.made() if pair[0] in rest)
                rest.difference_update(op.writes())
        return found

    def record(self, op: Op) -> None:
        """Keep an op that the caller has sent to workers itself, to rerun it if a slice is lost."""
        self.number(op)
        self.history.append(op)

    def known_to_have_run(self, arrays: Iterable[int] = (), since: int = 0) -> set[int]:
        """Returns the numbers of the history's ops that are known to have run, and remembers them.

        An op has run if workers reported its success, if it made one of the ready `arrays`, or if
        it made an input of an op that has run. The search goes back to index `since` of the
        history.
        """
        ready, succeeded = set(arrays), self._succeeded
        for op in reversed(self.history[since:]):
            if op.number in succeeded or not ready.isdisjoint(op.writes()):
                succeeded.add(op.number)
                ready.update(op.reads())
        return succeeded

    def trim(self, covered: Container[int], keep: Iterable[int], links: Links) -> set[int]:
        """Drop from `history` the ops that would not have to run again if a slice were lost.

        The `covered` arrays need no op to make them again, and the ops numbered in `keep` always
        stay. Returns the handles of the arrays that are still needed, or that the remaining ops
        read.
        """
        ops = (*self.pending, *self.broken, *keep)
        kept, used = dependencies(self.history, self.needed_arrays(), ops, covered, links)
        numbers = {op.number for op in kept}
        if kept:
            first = next(at for at, op in enumerate(self.history) if op is kept[0])
            self.known_to_have_run(since=first)
        self.history, self._succeeded = kept, self._succeeded & numbers
        return used

    def materialize(self, ops: set[int], sources: Sources) -> Plan:
        """Plan to remake lost arrays, and to rerun the numbered `ops` and those that a loss failed.

        The plan reads the surviving arrays where they are, and changes none of them.
        """
        needed = self.needed_arrays()
        self.absent &= needed
        present = needed - self.absent
        return plan_replay(self.history, self.absent, ops | self.broken, present, sources)

    def check(self, safe: Container[int]) -> None:
        """Assert the log's invariants. The simulation calls this after every step."""
        issued = {op.number for op in self.history}
        assert len(issued) == len(self.history), "an op is in the history twice"
        assert all(number == op.number for number, op in self.held.items())
        assert self.held.keys().isdisjoint(issued | self.pending.keys()), "a held op was issued"
        unwritten = {handle for op in self.held.values() for handle in op.writes()}
        assert unwritten == self._unwritten, "a fetch could overtake the op that makes its array"
        if not self._keeps_history:
            return
        replayable = {number for number, op in self.pending.items() if op.replayable}
        assert replayable | self.broken <= issued, "an unfinished op could not be replayed"
        assert self.at_risk <= self.pending.keys(), "a repair waits for an op that has finished"
        assert self.broken.isdisjoint(self.pending), "an op is both broken and pending"
        made: set[int] = set()
        for op in self.history:
            assert all(h in made or h in safe for h in op.reads()), f"{op} has lost an input"
            made.update(op.writes())
        lost = [h for h in self.needed_arrays() if h not in made and h not in safe]
        assert not lost, f"arrays {lost} are neither in the history nor in a snapshot"
