"""Records what host callbacks return, so that a replayed run does not call them again."""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, field

from byways.base.errors import Code, Failure
from byways.protocol.messages import Buffer
from byways.protocol.plugin import Call, Return, Value
from byways.protocol.resume import MAX_VALUE_BYTES, Callback
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.ops.ops import Run
from byways.proxy.core.services.callbacks import Callbacks, send_answer

_OVER = Failure.of(Code.CANCELLED, "the run that made this host callback is over")
_BYTES_FOR_AN_ENTRY = 512
_Caller = tuple[int, int, int | None]
"""A host, a callback's index, and the calling device if that is known."""


@dataclass(slots=True, eq=False)
class _Entry:
    digest: bytes
    waiting: list[tuple[HostSlot, int]] = field(default_factory=list)
    answer: tuple[Return, bytes] | None = None


@dataclass(slots=True)
class _Recording:
    entries: dict[_Caller, list[_Entry]] = field(default_factory=dict)
    """The run's recorded calls by caller, in the order in which they were made."""
    unused: dict[tuple[int, _Caller], list[_Entry]] = field(default_factory=dict)
    """The recorded host callback calls that each attempt at the run has yet to repeat.

    A run is attempted again after a slice is lost. Each key is an attempt's id and a `_Caller`, and
    each list has the next call last.
    """
    ended: bool = False
    size: int = 0
    calls: list[tuple[Call, bytes, _Entry]] | None = field(default_factory=list)
    """Under `--resume`: the calls and their arguments in order, or None if those are too large."""
    argument_bytes: int = 0
    muted: dict[int, list[Value | None]] | None = None
    """Set if the client has already run this run's callbacks, so that they must not run again.

    It maps each callback's index in the program to the recorded results, which hold no data, that
    the proxy sends back instead.
    """


class Recordings:
    """The results of one client's host callbacks, by run. A replay is answered from them."""

    def __init__(self, workers: Workers, callbacks: Callbacks) -> None:
        self._workers, self._callbacks = workers, callbacks
        callbacks.deliver = self._deliver
        self._by_run: dict[int, _Recording] = {}
        self._asked: dict[tuple[HostSlot, int], tuple[_Recording, _Entry]] = {}
        self.size = 0
        self.keeps_arguments = False

    def call(self, host_slot: HostSlot, call: Call, payload: Buffer) -> None:
        run = self._workers.subject_of(call.run)
        if not isinstance(run, Run) or host_slot.lost:
            return send_answer(host_slot, Return(call.call, [], _OVER))
        recording = self._by_run.setdefault(run.number, _Recording())
        if recording.muted is not None:
            return send_answer(host_slot, Return(call.call, recording.muted.get(call.index, [])))
        # A host's devices call in any order. Those that get a result say which they are.
        several = len(run.program.device_list.hosts[host_slot.host]) > 1 and call.device is None
        caller = host_slot.host, call.index, call.device
        digest = hashlib.blake2b(payload, digest_size=16).digest() if several else b""
        entries, attempt = recording.entries.setdefault(caller, []), call.run
        if (unused := recording.unused.get((attempt, caller))) is None:
            unused = recording.unused[attempt, caller] = entries[::-1]
        if entry := self._take(unused, digest, recording.ended):
            entry.waiting.append((host_slot, call.call))
            return self._answer(entry)
        entries.append(entry := _Entry(digest, [(host_slot, call.call)]))
        for (other, where), rest in recording.unused.items():  # An earlier attempt may still run.
            if other != attempt and where == caller:
                rest.insert(0, entry)
        self._asked[host_slot, call.call] = recording, entry
        if self.keeps_arguments:
            recording.argument_bytes += len(payload) + _BYTES_FOR_AN_ENTRY
            if recording.calls is None or recording.argument_bytes > MAX_VALUE_BYTES:
                recording.calls = None
            else:
                recording.calls.append((call, bytes(payload), entry))
                recording.size += len(payload)
        self._callbacks.call(host_slot, call, payload)

    def returned_by(self, run: int) -> list[object]:
        """Returns what the host callbacks of a successful run returned, in a fixed order."""
        entries = self._by_run.get(run, _Recording()).entries
        answers = (
            (str(by), each.answer) for by in sorted(entries, key=str) for each in entries[by]
        )
        return [(by, a[0].results, a[1]) for by, a in answers if a and any(a[0].results)]

    def calls_of(self, run: int) -> list[Callback] | None:
        """Returns a successful run's host callbacks, or None if their arguments were too large."""
        if (calls := self._by_run.get(run, _Recording()).calls) is None:
            return None
        return [
            Callback(call.index, call.arguments, payload, entry.answer[0].results)
            for call, payload, entry in calls
            if entry.answer is not None
        ]

    def mute(self, run: int, calls: list[Callback]) -> None:
        """Keep the host callbacks of the op numbered `run` from reaching the client again.

        The client has already run them as `calls`, so the proxy answers with those calls' results.
        """
        self._by_run[run] = _Recording(muted={call.index: call.results for call in calls})

    def note_ended(self, unfinished: Container[int]) -> None:
        for number, recording in self._by_run.items():
            recording.ended |= number not in unfinished

    def keep_only(self, runs: Container[int]) -> None:
        self._by_run = {number: each for number, each in self._by_run.items() if number in runs}
        self.size = sum(recording.size for recording in self._by_run.values())

    @staticmethod
    def _take(unused: list[_Entry], digest: bytes, ended: bool) -> _Entry | None:
        """Remove and return the recorded callback in `unused` whose arguments hash to `digest`.

        If none matches, this returns None, unless the original run had `ended`. Then it takes the
        next one anyway, since the replay of a finished run must not call the client again, even if
        a GPU now rounds the arguments differently.
        """
        for at in range(len(unused) - 1, -1, -1):
            if unused[at].digest == digest:
                return unused.pop(at)
        return unused.pop() if ended and unused else None

    def _deliver(self, host_slot: HostSlot, answer: Return, payload: Buffer = b"") -> None:
        recording, entry = self._asked.pop((host_slot, answer.call))
        entry.answer = answer, bytes(payload)
        recording.size += len(payload) + _BYTES_FOR_AN_ENTRY
        self.size += len(payload) + _BYTES_FOR_AN_ENTRY
        self._answer(entry)

    @staticmethod
    def _answer(entry: _Entry) -> None:
        while entry.answer is not None and entry.waiting:
            (host_slot, number), (answer, payload) = entry.waiting.pop(), entry.answer
            send_answer(host_slot, Return(number, answer.results, answer.error), payload)
