"""Restores the state of a lost sidecar, the process that runs a client's colocated Python.

A colocated object is rebuilt from its state at a snapshot, and from the calls since. A function is
taken to have no state. A new sidecar checks that by repeating the function's last finished call.
Either way, each repeated call must return the bytes that it returned the first time.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from byways.base.errors import Code, Failure
from byways.protocol import colocated, reports
from byways.protocol.colocated import POP, PUSH, is_method
from byways.proxy.core.cluster.device_lists import DeviceLists
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.dispatch.objects import ColocatedObject
from byways.proxy.core.dispatch.scheduler import Scheduler
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import ColocatedCall, DropFunction, Function, Op, SaveObject
from byways.proxy.core.recovery.object_states import Saving, StateSaver
from byways.proxy.core.recovery.snapshotter import Snapshotter

MAX_CHECKED_BYTES = 64 << 20
"""The most bytes that a colocated call's arguments and results may take on a device, if it is kept.

A function's last call is kept so that the process which replaces a lost one can repeat it. An equal
result suggests that the function had no state to lose.
"""
_REPLAY_STREAM = -1
_NEVER_REPORTED = -2
_NAMELESS = "<lambda>", "unknown"
_SNAPSHOTS_BETWEEN_TRIES = 16


@dataclass(slots=True, eq=False)
class _Call:
    op: ColocatedCall
    push: int = 0
    """For the second half of a function's first call, the op number of the first half, or else 0.

    JAX splits that call in two: one half runs the function and stashes the result, and one returns
    it.
    """
    uid: int = 0
    """The uid of the object whose saved state this call loads, or 0 for any other call."""
    ended: bool = False
    error: Failure | None = None
    checksums: dict[int, int] = field(default_factory=dict)
    vouches_for: int = 0


def _bytes_of(function: Function) -> int:
    return sum(array.shard_bytes(0) for array in (*function.parameters, *function.results))


def _base_name(function: Function) -> str:
    return function.name.removesuffix(PUSH).removesuffix(POP)


class Sidecars:
    """Tracks one client's colocated Python calls and objects, and picks the calls to repeat after
    the processes that ran them, the sidecars, are lost."""

    def __init__(
        self,
        workers: Workers,
        log: Log,
        scheduler: Scheduler,
        snapshotter: Snapshotter,
        device_lists: DeviceLists,
        handles: Iterator[int],
    ) -> None:
        self._workers, self._log = workers, log
        self._snapshotter, self._device_lists = snapshotter, device_lists
        self._saver = StateSaver(workers, log, scheduler, snapshotter, device_lists, handles)
        self._objects = scheduler.calls.objects
        self._objects.repaired = True
        scheduler.calls.terms, scheduler.calls.on_end = self._terms, self._note_end
        self._calls: dict[int, _Call] = {}
        """The colocated Python calls that are kept for replay, by op number, oldest first."""
        self._pushes: dict[int, int] = {}
        """Maps a JAX execution stream to the op number of its last call, if that was the first half
        of a split call. JAX splits a function's first call: one half runs it, and one returns the
        result."""
        self._last: dict[int | str, int] = {}
        """The op number of each colocated function's last finished call, by the function's number.

        A function's first call is filed under its name instead, since JAX makes that call through
        wrappers that have numbers of their own.
        """
        self._unchecked: set[int | str] = set()
        """The keys in `_last` of the functions whose process was lost. The new process has yet to
        repeat their last call, to check that it gets the same result."""
        self._savings: dict[int, Saving] = defaultdict(Saving)
        self._refusals: dict[int, Failure] = {}
        """The error for each colocated function that may not be called again, by its number.

        Its process was lost, and its last call could not be repeated to check that it had no state.
        """
        self._lost: set[int] = set()
        """The lost slices that held colocated Python state, until `take_stock` handles them."""
        self.redo: set[int] = set()
        """The finished calls that the next replay must repeat."""

    @property
    def trouble(self) -> str | None:
        gap = next(filter(None, (each.gap for each in self._savings.values())), None)
        return gap and f"a colocated object is not saved: {gap}"

    @property
    def unsaved(self) -> bool:
        """Whether some colocated object has changes that are not saved yet, and can be."""
        return any(each.dirty or each.load for each in self._savings.values() if not each.gap)

    # While all is well.

    def note(self, op: ColocatedCall) -> None:
        """Record a colocated Python call, new or replayed, that was just sent to the workers."""
        self._unchecked.difference_update(k for k, n in self._last.items() if n == op.number)
        if op.number in self._calls:
            return
        function = op.function
        call = self._calls[op.number] = _Call(op)
        if (push := self._pushes.pop(op.stream, 0)) and function.name.endswith(POP):
            call.push = push
        if function.name.endswith(PUSH):
            self._pushes[op.stream] = op.number
        if is_method(function.name):
            known = self._owner(call)
            for uid, saving in self._savings.items():
                # A call on another stream may run before or during the save.
                load = saving.load if known is None or known.uid == uid else None
                if load and load.stream != op.stream and load.number in self._log.pending:
                    saving.load, saving.dirty = None, True
        if owner := self._owner(call):
            self._savings[owner.uid].dirty = True
        elif _bytes_of(function) <= MAX_CHECKED_BYTES:
            arguments = dict(zip(op.arguments, function.parameters, strict=True))
            # The call may be kept to check a new sidecar. Without a snapshot of its arguments, the
            # ops that made them would have to be kept too.
            self._snapshotter.pin(arguments, urgent=True)

    def hear(self, host: int, report: reports.Checksums) -> None:
        if (call := self._calls.get(report.op)) is None or call.uid:
            return
        if not call.ended or host not in call.checksums:
            call.checksums[host] = report.values[0]

    def _note_end(self, op: ColocatedCall, error: Failure | None) -> None:
        if (call := self._calls.get(op.number)) is None or call.ended or call.uid:
            return
        call.ended, call.error, function = True, error, op.function
        first = self._calls.get(call.push, call)
        if owner := self._owner(first):
            saving = self._savings[owner.uid]
            saving.dirty |= saving.load is None or saving.load.number < op.number
        elif error is None and function.results and not function.name.endswith(PUSH):
            self._last.pop(_base_name(function), None)
            small = max(_bytes_of(function), _bytes_of(first.op.function)) <= MAX_CHECKED_BYTES
            if small and not (call.push and _base_name(function) in _NAMELESS):
                self._last[_base_name(function) if call.push else function.number] = op.number
        if error is not None and self._pushes.get(op.stream) == op.number:
            del self._pushes[op.stream]

    def _owner(self, call: _Call) -> ColocatedObject | None:
        objects, call = self._objects, self._calls.get(call.push, call)
        return objects.by_uid.get(call.uid) or objects.by_function.get(call.op.function.number)

    def _terms(self, op: ColocatedCall) -> colocated.Repeatable:
        call = self._calls.get(op.number) or _Call(op)
        owner, expected = self._owner(call), None
        if call.uid and type(op) is not SaveObject:
            expected = {}
        elif call.ended:
            hosts = () if call.error else op.function.device_list.hosts
            expected = dict.fromkeys(hosts, _NEVER_REPORTED) | call.checksums
        vouches_for = call.vouches_for or op.function.number
        uid, refusal = owner.uid if owner else 0, self._refusals.get(op.function.number)
        return colocated.Repeatable(op.number, uid, expected, vouches_for, refusal, call.error)

    def save_objects(self, usable: int) -> None:
        """Save the state of each changed object whose slices are all in the bit mask `usable`."""
        for uid, saving in self._savings.items():
            saving.rest -= 1
            owner = self._objects.by_uid.get(uid)
            if owner is None or saving.load or not saving.dirty or saving.rest > 0:
                continue
            calls = [
                call.op
                for call in self._calls.values()
                if self._owner(call) in (owner, None) and is_method(call.op.function.name)
            ]
            streams = {op.stream for op in calls if op.number in self._log.pending}
            stashed = any(op.number in self._pushes.values() for op in calls)
            devices = tuple(d for host, d in owner.devices.items() if host not in owner.lost)
            if len(streams) > 1 or stashed or not devices:
                continue
            if not self._device_lists.of(devices).mask & ~usable:
                stream = streams.pop() if streams else calls[-1].stream if calls else 0
                note = functools.partial(self._note_load, uid)
                saving.load, saving.dirty = self._saver.save(devices, stream, note), False

    def _note_load(self, uid: int, load: ColocatedCall) -> None:
        self._calls[load.number] = _Call(load, uid=uid)

    def give_up(self, reason: str) -> None:
        """Stop keeping the calls that rebuild objects.

        A changed object then cannot survive a loss until its state is next saved.
        """
        for saving in self._savings.values():
            if saving.dirty or saving.load:
                saving.gap = reason

    def _follow_savings(self) -> None:
        for saving in self._savings.values():
            if saving.load is None:
                continue
            (handle,) = saving.load.arguments
            snapshot = self._snapshotter.by_handle.get(handle)
            if snapshot is None:
                saving.dirty = True
            elif snapshot.failure is not None:
                saving.dirty = True
                if snapshot.failure.code != Code.RESOURCE_EXHAUSTED:  # A shortage may pass.
                    saving.gap, saving.rest = snapshot.failure.message, _SNAPSHOTS_BETWEEN_TRIES
            elif snapshot.safe:
                self._calls[saving.load.number].ended, saving.gap = True, None
            else:
                continue
            saving.load = None

    def _members(self) -> dict[ColocatedObject, list[_Call]]:
        """For each colocated object, the recorded calls that would rebuild its state, in order."""
        members = defaultdict(list)
        for call in self._calls.values():
            never_ran = call.error is not None and not call.checksums
            if (owner := self._owner(call)) and not never_ran and (call.ended or not call.uid):
                members[owner].append(call)
        return members

    def to_keep(self) -> tuple[set[int], dict[int, list[int]]]:
        """Say which colocated calls must be kept, in case the process that ran them is lost.

        Returns their op numbers, and a map from a call's number to those of the earlier calls that
        must be replayed before it.
        """
        self._follow_savings()
        live = self._objects.live
        self._last = {key: n for key, n in self._last.items() if type(key) is str or key in live}
        keep = {*self._last.values(), *self._pushes.values(), *self.redo}
        keep.update(each.load.number for each in self._savings.values() if each.load)
        links = self._links_to_pushes()
        methods, doubt = self._objects.by_function.items(), self._has_unknown_method()
        alive = {owner for number, owner in methods if number in live or doubt}
        for owner, calls in self._members().items():
            if self._savings[owner.uid].gap is None and not owner.lost:
                for earlier, call in itertools.pairwise(calls):
                    if not call.uid:
                        links[call.op.number].append(earlier.op.number)
                if owner in alive:
                    keep.add(calls[-1].op.number)
        return keep, links

    def _has_unknown_method(self) -> bool:
        """Whether an unfinished call may be a method of an object that is not identified yet.

        If so, no object may be forgotten, since the call could belong to any of them.
        """
        unfinished = (call for call in self._calls.values() if not call.ended)
        return any(
            is_method(each.op.function.name) and not self._owner(each) for each in unfinished
        )

    def bytes_kept(self) -> int:
        """About how many bytes each host holds for results of colocated calls kept for replay."""
        results = (array for call in self._calls.values() for array in call.op.function.results)
        return sum(array.shard_bytes(0) for array in results)

    def _links_to_pushes(self) -> dict[int, list[int]]:
        return defaultdict(list, {n: [call.push] for n, call in self._calls.items() if call.push})

    def standing(self) -> set[int]:
        """The op numbers of the calls that stay kept for replay however many snapshots are taken.

        They are each function's last call, and the calls that load objects' saved states.
        """
        last = set(self._last.values())
        loads = {number for number, call in self._calls.items() if call.uid and call.ended}
        return last | {self._calls[number].push for number in last} | loads

    def keep_only(self, ops: set[int]) -> None:
        gone = [self._calls.pop(number).op for number in list(self._calls) if number not in ops]
        functions = {call.op.function.number for call in self._calls.values()}
        uids = [] if self._has_unknown_method() else self._objects.keep_only(functions)
        for uid in uids:
            self._savings.pop(uid, None)
        if gone or uids:
            workers = self._workers
            forget = colocated.ForgetCalls(workers.session, [op.number for op in gone], uids)
            workers.post_later([each for each in workers.fleet.host_slots if each.wire], forget)

    # After a loss.

    def lose(self, index: int) -> None:
        self._follow_savings()
        for saving in self._savings.values():  # The new sidecar will not have made that save.
            if saving.load is not None:
                saving.load, saving.dirty = None, True
        calls = self._calls.values()
        there = any(call.op.function.device_list.mask >> index & 1 for call in calls)
        if there or self._objects.by_uid:
            self._lost.add(index)

    @property
    def needs_replay(self) -> bool:
        return bool(self._lost or self.redo)

    def take_stock(self) -> None:
        """Work out which finished calls the new sidecars must repeat after a loss.

        Call this once the calls that were pending at the loss have ended.
        """
        while self._lost:
            self._take_stock_of(self._lost.pop())

    def _take_stock_of(self, index: int) -> None:
        def was_there(call: _Call) -> bool:
            return bool(call.op.function.device_list.mask >> index & 1)

        hosts, members = self._workers.fleet.topology.hosts_of_slice[index], self._members()
        for owner in self._objects.by_uid.values():
            if owner.devices.keys().isdisjoint(hosts):
                continue
            if gap := self._savings[owner.uid].gap or next(iter(owner.lost.values()), None):
                self._objects.lose(owner, hosts, f"its slice was lost, and it was not saved: {gap}")
            else:
                self.redo.update(call.op.number for call in members[owner] if call.ended)
        self.redo.update(n for n in self._pushes.values() if was_there(self._calls[n]))
        self._unchecked.update(k for k, n in self._last.items() if was_there(self._calls[n]))

    def must_wait(self, op: ColocatedCall | DropFunction, lost: int) -> bool:
        """Whether `op` must wait until a repair has repeated the colocated calls that it needs.

        Those may use the same object or execution stream. `lost` has a bit for each lost slice.
        """
        earlier = [self._calls[n] for n in (*self._log.broken, *self.redo) if n in self._calls]
        if isinstance(op, DropFunction):
            return bool(self._lost) or any(
                call.op.function.number == op.function or is_method(call.op.function.name)
                for call in earlier
            )
        method = is_method(op.function.name)
        return bool(self._lost or op.function.device_list.mask & lost) or any(
            call.op.stream == op.stream or (method and is_method(call.op.function.name))
            for call in earlier
        )

    def check_before(self, op: ColocatedCall) -> int:
        """Returns the op number of an earlier call that must be repeated before `op`, or 0 if none.

        After a colocated function's process is lost, the new one first repeats the function's last
        call, to check that it gets the same result.
        """
        function = op.function
        if self._unchecked and not function.name.endswith(POP):
            name, keys = _base_name(function), list[int | str]([function.number])
            if function.number not in self._last and name not in _NAMELESS:
                keys.append(name)
                if function.name.endswith(PUSH):  # The same function, with other shapes.
                    keys += [
                        k for k, n in self._last.items() if self._calls[n].op.function.name == name
                    ]
            for key in keys:
                if key in self._unchecked and 0 < self._last.get(key, 0) < op.number:
                    self._calls[self._last[key]].vouches_for = function.number
                    return self._last[key]
        return 0

    def links(self) -> dict[int, list[int]]:
        links = self._links_to_pushes()
        for number, call in self._calls.items():
            if not call.ended and (check := self.check_before(call.op)):
                links[number].append(check)
        return links

    def obstacle(self, op: ColocatedCall) -> Failure | None:
        call = self._calls[op.number]
        return None if call.checksums else call.error

    def fail(self, op: Op, error: Failure) -> None:
        """Note that a repair cannot repeat the colocated call `op`, because of `error`.

        An object that needed the call is then lost, and a function that it was to check is refused.
        """
        if (call := self._calls.get(op.number)) is None:
            return
        if op.number in self.redo and (owner := self._owner(call)):
            reason = f"its slice was lost, and its calls cannot be repeated: {error.message}"
            self._objects.lose(owner, list(owner.devices), reason)
        if call.vouches_for:
            self._refusals[call.vouches_for] = error
        self.redo.discard(op.number)
        self._unchecked.difference_update(k for k, n in self._last.items() if n == op.number)
        self._note_end(call.op, error)

    def prepare(self, steps: Iterable[Op]) -> list[Op]:
        """Adjust the ops that a repair is about to replay, and return them.

        Colocated calls that had finished move to one execution stream, so that they run in order.
        Ops are added at the end to drop the functions that the client had already dropped.
        """
        prepared: list[Op] = []
        revived: dict[int, None] = {}
        for op in steps:
            if type(op) is ColocatedCall:
                if op.function.number not in self._objects.live:
                    revived[op.function.number] = None
                if self._calls[op.number].ended:
                    op = replace(op, stream=_REPLAY_STREAM)
            prepared.append(op)
        return [*prepared, *(DropFunction(None, number) for number in revived)]
