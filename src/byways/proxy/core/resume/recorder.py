"""Records a client's ops in its journal, by their hashes, so that a later run can skip them.

A wait, a fetch, or a call whose outcome the client awaits is written only once it has succeeded. So
a later run never sees a success where this one saw an error.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from byways.base.errors import Failure
from byways.protocol.instructions import INLINE_BYTES
from byways.protocol.messages import Buffer, encode
from byways.protocol.resume import MAX_VALUE_BYTES, Called
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.ops import ops
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Op
from byways.proxy.core.recovery.copier import distinct_shards
from byways.proxy.core.recovery.protector import Protector
from byways.proxy.core.resume.journal import Journal
from byways.proxy.core.resume.keys import Key, Keys, digest
from byways.proxy.core.resume.progress import Progress

MAX_LARGE_VALUES = 1 << 30
"""The most bytes that a journal holds in all of its values that are over `INLINE_BYTES` each."""


@dataclass(slots=True)
class _Awaited:
    """An unfinished op whose outcome is needed for a journal entry, or to hash some arrays."""

    ticket: int | None
    key: Key
    inputs: Sequence[Key] = ()
    results: Sequence[Key] = ()
    """The arrays' hashes that depend on what this op returns, and stay empty until it has ended."""
    calls: int = 0
    maker: int = 0
    """If the pending op is a `Hash`: the number of the op whose results it hashes."""
    data: bytearray = field(default_factory=bytearray)


@dataclass(slots=True)
class _Hashed:
    """The hashes of an op's results, held back while a repair might still recompute the results."""

    maker: int
    digests: dict[int, tuple[Key, bytes]]
    losses: int


class Recorder:
    """Records a client's ops for later runs to skip, each once its hash and outcome are known."""

    def __init__(
        self,
        log: Log,
        keys: Keys,
        journal: Journal,
        protector: Protector,
        progress: Progress,
        issue: Callable[[Op], bool],
    ) -> None:
        self._log, self._keys, self._journal = log, keys, journal
        self._protector, self._progress, self._issue = protector, progress, issue
        self._recordings, protector.recordings.keeps_arguments = protector.recordings, True
        self._hashed: list[_Hashed] = []
        self._awaited: dict[int, _Awaited] = {}
        self._programs: set[bytes] = set()
        self._large_bytes = 0
        self._sources: dict[int, list[Key]] = {}
        """For the handle of each array that only repackages others, as one shard or as joined
        bytes: the hashes of the program results whose data it holds."""

    def note_program(self, program: ops.BoundProgram) -> None:
        """Add a program's key to the journal, once.

        A later run can then tell a changed program from a call with changed arguments.
        """
        if (key := self._keys.of_program(program)) not in self._programs:
            self._programs.add(key)
            self._journal.add(key)

    def note_made(self, op: Op, results: Sequence[Key]) -> None:
        """Record `results` as the hashes of the arrays that `op` makes, whether it ran or not."""
        if isinstance(op, ops.Alias | ops.Pack):
            self._sources[op.handle] = self._keys_behind(op.reads())
        self._keys.add(op, results)

    def note_freed(self, handles: Sequence[int]) -> None:
        self._keys.forget(handles)
        for handle in handles if self._sources else ():
            self._sources.pop(handle, None)

    def _keys_behind(self, handles: Sequence[int]) -> list[Key]:
        """The hashes of the arrays in `handles` that derive from a program's results.

        An array that only repackages others, as one shard or as joined bytes, stands for those.
        """
        of, sources = self._keys.of, self._sources
        keys = (key for handle in handles for key in sources.get(handle, (of[handle],)))
        return [key for key in keys if key.computed]

    def note_need(self, handles: Sequence[int], purpose: str) -> None:
        self._keys.note_need(self._keys_behind(handles), (self._progress.calls, purpose))

    def note_skipped(self, key: bytes, value: bytes) -> None:
        self._large_bytes += len(value) * (len(value) > INLINE_BYTES)
        self._journal.add(key, value)

    def read(self, op: ops.Await | ops.Fetch, key: Key) -> bool:
        """Issue a wait or a fetch, and add it to the journal once it succeeds.

        Returns False if the op must be held. The answer may come before this returns.
        """
        inputs = self._keys_behind(op.reads()) if type(op) is ops.Fetch else ()
        ticket, calls = self._journal.reserve(), self._progress.calls
        self._awaited[op.number] = _Awaited(ticket, key, inputs, calls=calls)
        if not (issued := self._issue(op)):
            self._give_up(self._awaited.pop(op.number))
        return issued

    def note_issued(self, op: Op, keys: Sequence[Key]) -> None:
        """Record an issued op in the journal, and give its results their keys.

        For a run, `keys` has one key for each call. For any other op, it has the op's key, if any.
        """
        if type(op) is ops.Run:
            return self._note_run(op, keys)
        if keys:
            self.note_made(
                op, self._keys.results(keys[0], len(op.writes()), self._keys.is_computed(op))
            )
            if type(op) is not ops.Alias:  # Whether an alias is made at all depends on timing.
                self._write(keys[0], b"", self._journal.reserve())
        elif type(op) is ops.Save:
            self.note_need(op.reads(), "a save")
        elif op.writes():
            self._hash_results(op)

    def _note_run(self, op: ops.Run, calls: Sequence[Key]) -> None:
        signature, journal = op.program.signature, self._journal
        self.note_program(op.program)
        if signature.impure:
            self.note_need(op.arguments, f"{signature.name}, which has a side effect or is random")
            self._write(calls[0], encode(Called(0.0, skippable=False)), journal.reserve())
            return self._hash_results(op)
        source = calls[-1]
        if signature.callbacks:
            inputs, calls_so_far = self._keys_behind(op.arguments), self._progress.calls
            awaited = _Awaited(journal.reserve(), source, inputs, [Key()], calls_so_far)
            self._awaited[op.number] = awaited
            source = self._keys.combine(b"callbacks", [source, *awaited.results])
        elif op.waiter is not None:
            self._awaited[op.number] = _Awaited(journal.reserve(), source)
        else:
            value = encode(Called(self._progress.seconds_of(op.program)))
            for key in calls:
                self._write(key, value, journal.reserve())
        self.note_made(op, self._keys.results(source, len(op.results)))

    def _write(self, key: Key, value: bytes, ticket: int | None) -> None:
        self._keys.when_known([key], lambda values: self._journal.add(values[0], value, ticket))

    def _hash_results(self, op: Op) -> None:
        """Have workers hash the contents of `op`'s results, to identify them in later runs.

        This is for ops whose inputs do not determine their results, such as a checkpoint's restore.
        """
        handles: dict[DeviceList, list[int]] = defaultdict(list)
        shards: dict[int, list[tuple[int, list[int]]]] = defaultdict(list)
        contents, results = {}, []
        for handle, array in op.made():
            places, positions = array.device_list, defaultdict(list)
            handles[places].append(handle)
            for at in distinct_shards(array):
                positions[places.host_of[at]].append(places.position_of[at])
            for host, each in positions.items():
                shards[host].append((handle, each))
            contents[handle] = Key()
            start = b"contents" + self._keys.description(array)
            results.append(self._keys.combine(start, [contents[handle]]))
        self.note_made(op, results)
        if results:
            self._log.number(hashing := ops.Hash(None, dict(handles), shards=dict(shards)))
            in_order = [contents[handle] for handle in hashing.reads()]
            self._awaited[hashing.number] = _Awaited(None, Key(), results=in_order, maker=op.number)
            issued = self._issue(hashing)
            assert issued, "a wait for the results of an issued op is never held"

    # Answers.

    def hear_answer(self, op: Op, answer: object) -> None:
        if type(op) is ops.Fetch and not isinstance(answer, Failure):
            return  # The bytes follow.
        if (awaited := self._awaited.pop(op.number, None)) is None:
            return
        if isinstance(answer, Failure):
            self._give_up(awaited)
        elif type(op) is ops.Run:
            self._end_run(op, awaited)
        elif isinstance(answer, dict):
            pairs = zip(op.reads(), awaited.results, strict=True)
            digests = {handle: (key, digest(answer[handle])) for handle, key in pairs}
            self._hashed.append(_Hashed(awaited.maker, digests, self._protector.losses))
            self.advance()
        else:
            self._write(awaited.key, b"", awaited.ticket)

    def advance(self) -> None:
        """Identify arrays by the content hashes that workers have sent, once those are final.

        A hash is not final while a lost slice could make its array be computed again, differently.
        """
        log, protector, unsure = self._log, self._protector, []
        for each in self._hashed:
            is_outdated = protector.losses != each.losses
            is_unfinished = each.maker in log.pending or each.maker in log.broken
            is_impure = each.maker in protector.uncommitted
            if not is_outdated and (
                is_unfinished or (is_impure and protector.is_uncommitted(each.digests))
            ):
                unsure.append(each)
            else:
                for key, value in each.digests.values():
                    self._keys.learn(key, None if is_outdated else value)
        self._hashed = unsure

    def _end_run(self, op: ops.Run, awaited: _Awaited) -> None:
        called = functools.partial(Called, self._progress.seconds_of(op.program))
        value, name = encode(called()), op.program.signature.name
        if op.program.signature.callbacks:
            returned = self._recordings.returned_by(op.number)
            self._keys.learn(awaited.results[0], callbacks_key(returned))
            calls = None if returned else self._recordings.calls_of(op.number)
            value = encode(called(callbacks=calls or []))
            if calls is None or not self._has_room_for(len(value)):
                value = encode(called(skippable=False))
                self._need(awaited, f"the host callbacks of {name}")
        self._write(awaited.key, value, awaited.ticket)

    def hear_bytes(self, op: ops.Fetch, data: Buffer, size: int) -> None:
        if (awaited := self._awaited.get(op.number)) is None:
            return
        if not awaited.data and not self._has_room_for(size):
            self._need(awaited, f"a fetch of {size:,} bytes")
            return self._give_up(self._awaited.pop(op.number))
        awaited.data += data
        if len(awaited.data) == size:
            del self._awaited[op.number]
            self._write(awaited.key, bytes(awaited.data), awaited.ticket)

    def _has_room_for(self, size: int) -> bool:
        if size <= INLINE_BYTES:
            return True
        has_room = size <= MAX_VALUE_BYTES and self._large_bytes + size <= MAX_LARGE_VALUES
        self._large_bytes += size * has_room
        return has_room

    def _need(self, awaited: _Awaited, purpose: str) -> None:
        self._keys.note_need(awaited.inputs, (awaited.calls, purpose))

    def _give_up(self, awaited: _Awaited) -> None:
        if awaited.ticket is not None:
            self._journal.cancel(awaited.ticket)
        for key in awaited.results:
            self._keys.learn(key, None)

    def forget_unanswered(self, fetches_too: bool = False) -> bool:
        """Stop waiting to record the ops that ended with no answer.

        With `fetches_too`, also stop waiting for large fetches that are still under way. Returns
        whether a later run would have to compute again for one of these ops.
        """
        log, is_costly = self._log, False
        for number in [n for n in self._awaited if n not in log.broken]:
            op = log.pending.get(number)
            if op is None or (fetches_too and type(op) is ops.Fetch and op.staged):
                self._give_up(awaited := self._awaited.pop(number))
                is_costly |= any(key.is_freed for key in awaited.inputs)
        return is_costly


def callbacks_key(returned: list[object]) -> bytes:
    """Hash the values that a run's host callbacks returned, for the keys of the run's results."""
    return digest(encode(returned))
