"""One client's colocated functions on this host, and the calls of them that are under way."""

import contextlib
import functools
import logging
import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np

from byways.base.errors import Code, Failure
from byways.platforms import Shard
from byways.protocol import colocated
from byways.protocol.colocated import CallFunction, ConcludeCall, DefineFunction, DropFunction
from byways.protocol.instructions import PROXY_HOST_SLOT
from byways.protocol.reports import Checksums, Confirmed, Constructed, Done
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import Block, when_all_done
from byways.worker.host import Host
from byways.worker.sidecar.child import Answer, CallFailure, Child
from byways.worker.sidecar.records import HostCall, HostFunction
from byways.worker.sidecar.repeats import SKIPPED, Repeats
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.inbox import Inbox
from byways.worker.transfer.reading import host_copy

logger = logging.getLogger(__name__)

_CRASHED = "its sidecar process ended"


class Sidecar:
    """Runs one client's colocated Python calls on this host, in a child process: the sidecar.

    That process starts with the first call, and again with the first call after a crash. The thread
    that follows the proxy's instructions calls the public methods, so they never wait.
    """

    def __init__(
        self, host: Host, thread_pools: ThreadPools, blocks: dict[int, Block], inbox: Inbox
    ) -> None:
        self._host, self._thread_pools, self._blocks, self._inbox = (
            host,
            thread_pools,
            blocks,
            inbox,
        )
        self._functions: dict[int, HostFunction] = {}
        self._calls: dict[int, HostCall] = {}
        """The calls by the proxy's id. Each stays until it has run and its results are set."""
        self._unfinished: set[HostCall] = set()
        """The calls that are still queued or running, even if their results have already failed."""
        self._streams: dict[int | None, deque[Callable[[], None]]] = {}
        """The queued jobs, by execution stream id. JAX gives each of the client's threads a stream.

        One thread runs each stream's jobs in order. A stream with no work has no entry.
        """
        self._child: Child | None = None
        self._lock = threading.RLock()
        self._repeats = Repeats()
        self._rebuilding: HostCall | None = None
        """The latest call that is being repeated to recover from a lost slice, until it finishes.

        Later calls wait for it, since such calls rebuild the sidecar's state.
        """
        self._skipping: dict[int, Failure] = {}
        """By execution stream id: the error of the last slice loss that made it skip a call."""
        self._reported: set[int] = set()
        """The ids of the functions reported to the proxy as colocated objects' methods."""

    def handlers(self) -> dict[type, Callable[[Any], None]]:
        return {
            DefineFunction: self._define,
            CallFunction: self._call,
            ConcludeCall: self._conclude,
            DropFunction: self._drop,
            colocated.LoseObjects: lambda m: self._repeats.lost_objects.update(m.reasons),
            colocated.ForgetCalls: self._forget,
        }

    def under_way(self) -> list[tuple[int, str, list[Block], bool]]:
        """Each unfinished call's id, function name and arguments, and whether it has run here."""
        with self._lock:
            calls = self._calls.items()
            return [(t, c.function.definition.name, c.arguments[:], c.ran) for t, c in calls]

    def lose(self, host_slots: set[int] | None, error: Failure) -> None:
        """Fail the calls in which the hosts with these numbers take part. None fails every call."""
        with self._lock:
            for call in self._unfinished:
                call.at_risk = error if call.instruction.repeatable else None
            doomed = [
                self._calls.pop(query)
                for query, call in list(self._calls.items())
                if host_slots is None or not host_slots.isdisjoint(call.instruction.host_slots)
            ]
            for call in doomed:
                call.lost.set_result(None)
        for call in doomed:
            self._settle(call, error)
            self._host.report(Done(call.instruction.query, error))

    def interrupt(self, error: Failure) -> None:
        """Mark the calls that the client's interrupt may cut short, so that they can be made again.

        An interrupt cancels the work that is being repeated after the loss of a slice. That affects
        the calls among that work, and the calls that wait for those.
        """
        with self._lock:
            for call in self._unfinished:
                if call.expected is not None or call.after is not None:
                    call.at_risk = error

    def close(self, error: Failure) -> None:
        self.lose(None, error)  # Now no call can start another process.
        self._functions.clear()
        self._repeats.attempts.clear()
        if self._child is not None:
            self._child.end()

    def _define(self, instruction: DefineFunction) -> None:
        code = self._inbox.expect(instruction.transfer, PROXY_HOST_SLOT)
        self._functions[instruction.function] = HostFunction(instruction, code)

    def _call(self, instruction: CallFunction) -> None:
        function, arguments, results = self._functions[instruction.function], [], []
        for handle, held in zip(instruction.arguments, function.definition.held, strict=True):
            if held:  # Views, which a later donation of the argument leaves intact.
                arguments.append(host_copy(self._blocks[handle], None, self._thread_pools))
        for handle, result in zip(instruction.results, function.definition.results, strict=True):
            results.append(Block([math.prod(shape) * result.itemsize for shape in result.shapes]))
            if result.shapes:
                self._blocks[handle] = results[-1]
        with self._lock:
            after = self._rebuilding.over if self._rebuilding else None
            attempt = self._repeats.attempt_at(instruction)
            call = HostCall(instruction, function, arguments, results, attempt, after)
            self._calls[instruction.query] = call
            if call.expected is not None:
                self._rebuilding = call
            self._unfinished.add(call)
            self._submit(instruction.stream, functools.partial(self._run, call))

    def _conclude(self, instruction: ConcludeCall) -> None:
        if call := self._calls.get(instruction.query):
            self._settle(call, instruction.error)

    def _forget(self, instruction: colocated.ForgetCalls) -> None:
        self._repeats.forget(instruction)
        with self._lock:
            if instruction.uids and (child := self._child):
                child.release(instruction.uids)
                self._submit(None, functools.partial(_flush, child))

    def _drop(self, instruction: DropFunction) -> None:
        """Make the sidecar forget a function, once the calls that may need it have ended.

        Those are its own calls, and all calls of colocated objects' methods.
        """
        del self._functions[instruction.function]
        self._reported.discard(instruction.function)

        def drop() -> None:
            with self._lock:
                if child := self._child:
                    child.drop(instruction.function)
                    self._submit(None, functools.partial(_flush, child))

        def passed(stream: int) -> None:
            with self._lock:
                busy.remove(stream)
                if not busy:
                    drop()

        with self._lock:
            busy = {
                call.instruction.stream
                for call in self._unfinished
                if call.instruction.function == instruction.function or call.function.is_method
            }
            for stream in busy:
                self._submit(stream, functools.partial(passed, stream))
            if not busy:
                drop()

    def _submit(self, stream: int | None, job: Callable[[], None]) -> None:
        if stream not in self._streams:
            # The thread takes our lock first, so it finds the queue that is made below.
            self._thread_pools.start("stream", self._serve, stream)
            self._streams[stream] = deque()
        self._streams[stream].append(job)

    def _settle(self, call: HostCall, error: Failure | None) -> None:
        """Fill or fail a call's results, unless that has been done."""
        with self._lock:
            results, values, call.results, call.values = call.results, call.values, [], []
            if call.ran:
                self._calls.pop(call.instruction.query, None)
        for index, block in enumerate(results):
            block.fill(values[index]) if error is None else block.fail(error)

    # The rest runs on a stream's thread.

    def _serve(self, stream: int | None) -> None:
        while True:
            with self._lock:
                if not self._streams[stream]:
                    del self._streams[stream]
                    return
                job = self._streams[stream].popleft()
            try:
                job()
            except Exception as error:  # The later jobs must still be done.
                self._thread_pools.fail(error)

    def _run(self, call: HostCall) -> None:
        """Run a call, even one that failed on another host, so that all hosts' objects agree."""
        context = f"{call.function.subject} failed on {self._host.name}"
        try:
            error = self._attempt(call, context)
        except Exception as problem:
            error = Failure.from_exception(problem, context)
        with self._lock:
            self._unfinished.remove(call)
            if self._rebuilding is call:
                self._rebuilding = None
        cut_short = call.lost.done() or (error is not None and error.code in SKIPPED)
        if call.at_risk is not None and cut_short and call.attempt.answer is None:
            self._skipping[call.instruction.stream] = call.at_risk
            if call.function.is_method and (child := self._child):
                child.hold_objects()  # The skipped call might have become an object's only user.
            call.over.fail(call.at_risk)
        else:
            error = self._check(call, error)
            call.over.fill([])
        if call.lost.done():
            return
        if error is not None and not call.instruction.results:
            logger.warning("%s", error.message)  # No result carries it to the client.
        with self._lock:
            call.ran = True
        if error is not None or not call.instruction.needs_conclusion or not call.results:
            self._settle(call, error)
        query, confirms = call.instruction.query, call.instruction.repeatable and error is None
        self._host.report(Confirmed(query) if confirms else Done(query, error))

    def _check(self, call: HostCall, error: Failure | None) -> Failure | None:
        """Checks that a call repeated after a loss returned the same bytes as the first time.

        For a first call, this reports its checksum to the proxy instead. Returns the error that the
        call ends with, which is `error` unless the check fails.
        """
        instruction, answer = call.instruction, call.attempt.answer
        if instruction.repeatable is None:
            return error
        value = None
        if answer is not None and answer.done():
            outcome = answer.result()
            failed = isinstance(outcome, CallFailure)
            value = colocated.RAISED if failed else _checksum(outcome)
        elif answer is not None:  # A loss has ended the wait. The call's next attempt checks it.
            return error
        if (expected := call.expected) is None:
            if value is not None:
                self._host.report(
                    Checksums(instruction.session, instruction.repeatable.op, {0: value})
                )
            return error
        loads = call.function.name == colocated.LOAD
        if (loads and error) or expected.get(self._host.number, value) != value:
            happened = f"failed ({error.message})" if error else "returned other bytes"
            return self._repeats.refute(instruction, call.function.subject, happened)
        return error

    def _wait_for(self, call: HostCall, blocks: list[Block]) -> Failure | None:
        ready: futures.Future[Failure | None] = futures.Future()
        when_all_done(blocks, ready.set_result, self._thread_pools.fail)
        futures.wait([ready, call.lost], return_when=futures.FIRST_COMPLETED)
        return ready.result() if ready.done() else None

    def _begin(self, call: HostCall) -> Failure | None:
        """Wait for a call's code and arguments, and then send the call to the sidecar.

        Returns the error that keeps the call from being sent, if there is one.
        """
        instruction = call.instruction
        # A call that a loss has skipped will be made again, and its object's later calls after it.
        skipping = call.at_risk and self._skipping.get(instruction.stream) is call.at_risk
        if skipping and call.function.is_method:
            return call.at_risk
        terms = instruction.repeatable
        if terms and terms.expected and self._host.number not in terms.expected:
            return terms.error
        earlier = [call.after] if call.after else []
        if error := self._wait_for(call, [call.function.code, *earlier, *call.arguments]):
            return error
        refusal = terms.refusal if terms else None
        if error := refusal or self._repeats.stateful.get(instruction.function):
            return error
        call.attempt.answer = self._send(call)
        return None

    def _attempt(self, call: HostCall, context: str) -> Failure | None:
        error = self._begin(call) if call.attempt.answer is None else None
        call.arguments = []
        if (answer := call.attempt.answer) is None:
            return error
        futures.wait([answer, call.lost], return_when=futures.FIRST_COMPLETED)
        # Slurm signals the sidecar together with its worker. The repair then makes the call again.
        if self._host.leaving.is_set() and self._child and self._child.spent:
            futures.wait([call.lost])
        if call.lost.done():
            # The function cannot be stopped, and may be waiting for the lost host. So later calls
            # wait for it only up to the worker timeout.
            futures.wait([answer], self._host.timeout)
        self._report_object(call.instruction)
        if call.lost.done():
            return None
        if call.function.name == colocated.LOAD and call.attempt.saved:
            return None  # This host still has the object.
        call.attempt.saved = call.function.name == colocated.SAVE
        outcome = answer.result()
        if isinstance(outcome, CallFailure):
            reason = outcome.reason.encode(errors="backslashreplace").decode()
            text = f"{context}: {reason}"
            # Only lost devices may give DATA_LOSS, which elastic clients try again.
            lost = outcome.code is Code.DATA_LOSS and _CRASHED not in reason
            return Failure.data_loss(text) if lost else Failure.of(outcome.code, text)
        buffers = (np.frombuffer(buffer, np.uint8) for buffer in outcome)
        call.values = [
            [_shard(next(buffers), shape, result.itemsize) for shape in result.shapes]
            for result in call.function.definition.results
        ]
        return None

    def _report_object(self, instruction: CallFunction) -> None:
        function, child = instruction.function, self._child
        if child and (uid := child.objects.get(function)) and function not in self._reported:
            self._reported.add(function)
            self._host.report(
                Constructed(instruction.session, function, uid, instruction.host_slots)
            )

    def _send(self, call: HostCall) -> futures.Future[Answer] | None:
        instruction, (definition, code) = call.instruction, call.function
        arguments, call.arguments = call.arguments, []
        with self._lock:
            if call.lost.done():
                return None
            if self._child is None or self._child.spent:
                for uid in self._child.objects.values() if self._child else ():
                    self._repeats.lost_objects.setdefault(uid, _CRASHED)
                python, name = self._host.sidecar_python, self._host.name
                place = definition.host, definition.devices, definition.first_id
                self._child = Child(python, name, *place)
            child = self._child
        views = [block.host_view(at) for block in arguments for at in range(len(block.sizes))]
        # Replicas that share their memory are sent once.
        keys = [(view.ctypes.data, view.shape, view.strides, view.itemsize) for view in views]
        flat = {
            key: shards.flat_bytes(view)
            for key, view in dict(zip(keys, views, strict=True)).items()
        }
        buffers = [flat[key] for key in keys]
        notes: dict[str, Any] = {"lost": list(self._repeats.lost_objects.items())}
        if instruction.repeatable and definition.name in (colocated.SAVE, colocated.LOAD):
            notes["save" if definition.name == colocated.SAVE else "load"] = (
                instruction.repeatable.uid
            )
        elif instruction.repeatable and instruction.repeatable.uid and call.expected is not None:
            notes["rebuild"] = instruction.repeatable.uid
        return child.call(
            instruction.query,
            instruction.stream,
            instruction.function,
            code.host_view(0),
            buffers,
            notes,
        )


def _checksum(buffers: Any) -> int:
    return shards.checksum(np.frombuffer(buffer, np.uint8) for buffer in buffers)


def _shard(memory: Shard, shape: tuple[int, ...], itemsize: int) -> Shard:
    return shards.shaped(memory, shape, itemsize) if itemsize else memory


def _flush(child: Child) -> None:
    with contextlib.suppress(OSError):  # The next call finds out, or tries again.
        child.flush()
