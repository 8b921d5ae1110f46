"""Issues the calls of colocated Python functions.

A call fails on all of its hosts or on none: a client reads a replicated result from one host, and
would otherwise miss another's exception. So each host answers, and then hears the conclusion.
"""

from collections.abc import Callable
from dataclasses import dataclass

from byways.base.errors import Failure
from byways.protocol import colocated
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch.objects import Objects
from byways.proxy.core.dispatch.throttle import Throttle
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import ColocatedCall, DropFunction, Function
from byways.proxy.core.ops.reply_queue import ReplyQueue


@dataclass(slots=True)
class _Issued:
    op: ColocatedCall
    host_slots: list[HostSlot]
    query: int = 0
    needs_conclusion: bool = False


class Calls:
    """Sends one client's colocated Python functions and calls to workers, and collects answers."""

    def __init__(
        self,
        workers: Workers,
        log: Log,
        throttle: Throttle,
        reply_queue: ReplyQueue,
        uploads: Uploads,
    ) -> None:
        self._workers, self._log, self._throttle = workers, log, throttle
        self._reply_queue, self._uploads = reply_queue, uploads
        self.defined: dict[int, list[HostSlot]] = {}
        """Maps each colocated Python function's number to the hosts that were sent its code."""
        self.objects = Objects(workers)
        self.terms: Callable[[ColocatedCall], colocated.Repeatable | None] = lambda _: None
        """Returns the settings with which workers make a call so that it can be safely repeated.

        Under `--repair`, the recovery code sets this and `on_end`. Otherwise it returns None.
        """
        self.on_end: Callable[[ColocatedCall, Failure | None], None] = lambda *_: None

    def call(self, op: ColocatedCall) -> None:
        workers, function = self._workers, op.function
        self._log.begin(op)
        issued = _Issued(op, workers.host_slots_of(function.device_list))
        if issued.host_slots != self.defined.get(function.number):
            self._define(function, issued.host_slots)
        weight, self._throttle.new_array_weight = 1 + self._throttle.new_array_weight, 0
        terms = self.terms(op)
        issued.query = self._throttle.mark(
            issued.host_slots, weight, issued, self._conclude, gathered=terms is None
        )
        instruction = colocated.CallFunction(
            workers.session,
            function.number,
            op.stream,
            issued.query,
            [host_slot.number for host_slot in issued.host_slots],
            op.arguments,
            op.results,
            terms,
        )
        issued.needs_conclusion = instruction.needs_conclusion
        workers.post(issued.host_slots, instruction)

    def drop(self, op: DropFunction) -> None:
        instruction = colocated.DropFunction(self._workers.session, op.function)
        self._workers.post(self.defined.pop(op.function, ()), instruction)
        self.objects.drop(op.function)

    def _conclude(self, issued: _Issued, outcome: object) -> None:
        error = outcome if isinstance(outcome, Failure) else None
        if issued.needs_conclusion:
            conclusion = colocated.ConcludeCall(self._workers.session, issued.query, error)
            self._workers.post(issued.host_slots, conclusion)
        if self._log.breaks(issued.op, outcome):
            return
        self.on_end(issued.op, error)
        self._log.finish(issued.op)
        self._reply_queue.settle(issued.op.waiter, outcome)

    def _define(self, function: Function, host_slots: list[HostSlot]) -> None:
        """Send a colocated Python function to those of `host_slots` that do not have it yet.

        The others are left alone, so that they keep the Python objects that it has made.
        """
        workers, known = self._workers, set(self.defined.get(function.number, ()))
        pairs = zip(function.device_list.hosts, host_slots, strict=True)
        new = {host: host_slot for host, host_slot in pairs if host_slot not in known}
        transfer = self._uploads.send(function.code, list(new.values()))
        self.objects.define(function)
        for host, host_slot in new.items():
            self.objects.tell_losses(host, host_slot)
            results = [
                colocated.Result(
                    array.dtype.itemsize,
                    [array.shard_shapes[index] for index in array.device_list.hosts.get(host, ())],
                )
                for array in function.results
            ]
            instruction = colocated.DefineFunction(
                workers.session,
                function.number,
                function.name,
                transfer,
                host,
                workers.fleet.topology.devices_per_host,
                [host in array.device_list.hosts for array in function.parameters],
                results,
                workers.fleet.topology.first_cpu,
            )
            workers.post([host_slot], instruction)
        self.defined[function.number] = host_slots
