"""One client's arrays, programs and queued runs on this host, and the instructions about them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from time import monotonic, perf_counter
from typing import Any

import numpy as np

from byways.base.errors import Failure
from byways.platforms import AnyShard, Shard
from byways.protocol import instructions as ins
from byways.protocol import reports
from byways.protocol.readings import Spent, Timed
from byways.protocol.sessions import Adopt, Interrupt
from byways.worker.buffers import shards
from byways.worker.buffers.blocks import (
    Block,
    Result,
    root_of,
    shared_root,
    when_all_done,
    when_all_settled,
)
from byways.worker.execution.lane import Lane
from byways.worker.execution.programs import HostProgram, HostRun
from byways.worker.host import Host
from byways.worker.services.meter import Staged
from byways.worker.sidecar.calls import Sidecar
from byways.worker.storage.checkpoints import Checkpoints
from byways.worker.storage.snapshots import SnapshotStore
from byways.worker.storage.traces import Traces
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.assembly import Assembly
from byways.worker.transfer.inbox import Inbox
from byways.worker.transfer.packs import Packs
from byways.worker.transfer.placement import Placement
from byways.worker.transfer.reading import bring_to_host, derive, read, when_all_ready
from byways.worker.transfer.sender import Sender
from byways.worker.transfer.sends import Sends
from byways.worker.transfer.staging import Window

_MAX_COPIED_BYTES = 16 << 20
_MAX_COPIED_SHARDS = 4096
_GONE = Failure.data_loss("an array was deleted or lost just as it changed hands")
_PATIENCE = 0.25
"""The fraction of the worker timeout for which incoming array data waits for a busy device.

After that, the data piles up in host memory.
"""


class Session:
    """One client's arrays, programs and runs on this host.

    `handlers` has a function for each type of instruction. One thread calls them in the proxy's
    order, so they must never wait.
    """

    def __init__(
        self,
        number: int,
        host: Host,
        sender_to: Callable[[int], Sender],
        others: Mapping[int, "Session"],
    ) -> None:
        self._number, self._host, self._others = number, host, others
        self._thread_pools = thread_pools = ThreadPools(host, number)
        self._pipelined = host.platform.in_flight > 1
        self.blocks: dict[int, Block] = {}
        self.lanes: dict[int, Lane] = {}
        patience = host.timeout * _PATIENCE if host.platform.own_memory else 0.0
        self.inbox = Inbox(host.name, patience)
        self._windows: dict[int, Window] = defaultdict(lambda: Window(patience))
        self._sends = Sends(host, thread_pools, self.blocks, sender_to)
        host.callbacks.open_session(number)
        self._programs: dict[int, dict[int, HostProgram]] = {}
        self._sidecar = Sidecar(host, thread_pools, self.blocks, self.inbox)
        self.handlers: dict[type, Callable[[Any], None]] = {
            ins.Launch: self._launch,
            ins.Free: self._free,
            ins.Assemble: self._assemble,
            ins.Bitcast: self._bitcast,
            Adopt: self._adopt,
            Interrupt: self._interrupt,
            ins.Send: self._sends.send,
            ins.Await: self._await,
            ins.Inspect: self._inspect,
            ins.Fetch: self._fetch,
            ins.Form: self._form,
            ins.Load: self._load,
            ins.Retire: self._retire,
            ins.Deliver: lambda m: self.inbox.deliver(m.transfer, m.data),
            ins.FailTransfer: lambda m: self.inbox.settle(m.transfer, m.error),
            ins.Unload: lambda m: self._programs[m.gang].__delitem__(m.program),
            ins.Verdict: self._verdict,
            ins.Entry: lambda m: self.lanes[m.gang].hear_entry(m),
            ins.Halt: lambda m: self.lanes[m.gang].halt(m.launch),
            ins.Resume: lambda m: self.lanes[m.gang].resume(m),
            **self._sidecar.handlers(),
            **Packs(thread_pools, host.meter, self.blocks).handlers,
            **SnapshotStore(host, thread_pools, self.blocks, self.inbox).handlers,
        }
        self._checkpoints, self._traces = (
            Checkpoints(host, thread_pools, self.blocks),
            Traces(host, thread_pools),
        )
        self.handlers |= self._checkpoints.handlers | self._traces.handlers

    def lose(self, host_slots: set[int], error: Failure) -> None:
        self._sidecar.lose(host_slots, error)
        for gang, lane in list(self.lanes.items()):
            if not lane.host_slots.isdisjoint(host_slots):
                if lane.formation and self._host.platform.disposable:
                    self._host.stranded.append((lane.formation, monotonic()))
                self.lanes.pop(gang).kill(error)
                self._programs.pop(gang, None)
        self.inbox.fail_from(host_slots, error)

    def _interrupt(self, instruction: Interrupt) -> None:
        self._sidecar.interrupt(instruction.error)
        self._end_lanes(instruction.error)

    def _end_lanes(self, error: Failure) -> None:
        for lane in self.lanes.values():
            if formation := lane.formation:
                self._host.abandoned.append((formation, monotonic()))
            lane.kill(error)
        self.lanes.clear()
        self._programs.clear()

    @property
    def at_rest(self) -> bool:
        """Whether the session has no queue of runs, unfinished work or array still to be made."""
        return (
            not (self.lanes or self.inbox.transfers() or any(self.side_work()))
            and all(block.done for block in self.blocks.values())
            and self._thread_pools.idle
        )

    def close(self, error: Failure) -> None:
        self._end_lanes(error)
        self._sidecar.close(error)
        self.inbox.close(error)
        self._sends.close()
        self._host.callbacks.close_session(self._number, error)
        self._checkpoints.close(error)
        self._traces.close()
        shards.pool.keep(self._number, 0, 0)
        self._thread_pools.close()
        for table in (self.blocks, self.handlers):
            table.clear()

    def inspect(self) -> None:
        for gang, lane in list(self.lanes.items()):
            if lane.over:
                self._release(gang)
            else:
                lane.inspect()

    def running_programs(self) -> list[str]:
        """The name of the program launched last on each device list that has a run in flight.

        Any thread may call this.
        """
        lanes = [lane for lane in list(self.lanes.values()) if lane.state.launched]
        return [each.last_program for lane in lanes if (each := lane.formation)]

    def side_work(self) -> tuple[list[tuple[int, str, list[Block], bool]], list[int]]:
        """The unfinished colocated Python calls, and the ids of the unfinished saves and restores.

        Each call is described as in `Sidecar.under_way`.
        """
        return self._sidecar.under_way(), self._checkpoints.under_way()

    def _launch(self, instruction: ins.Launch) -> None:
        blocks, lane = self.blocks, self.lanes[instruction.gang]
        program = self._programs[instruction.gang][instruction.program]
        arguments, awaited = [], [] if program.code.done else [program.code]
        for handle in instruction.arguments:
            block = blocks[handle]
            if block.home is not lane:
                block = self._rehome(handle, lane)
            if not block.done and type(block) is not Result:
                awaited.append(block)
            arguments.append(block)
        results: list[Block] = []
        kept, query = instruction.kept, instruction.query
        run = HostRun(program, instruction.launch, arguments, results, kept, query, perf_counter())
        run.fused_loop = instruction.fused_loop
        for index in program.signature.donated:
            if index not in kept:
                blocks.pop(instruction.arguments[index], None)
                if arguments[index].readers:
                    run.contested += (index,)
        if self._pipelined:
            # The errors of two runs' callbacks could not be told apart.
            run.exclusive = bool(run.contested or program.signature.callbacks)
            lane.trace(run, instruction.arguments, instruction.results)
        for handle in instruction.results:
            results.append(result := Result(program.result_sizes[len(results)], lane))
            blocks[handle] = result
        lane.submit(run, awaited)

    def _rehome(self, handle: int, lane: Lane) -> Block:
        block = self.blocks[handle]
        if block.home is not None:
            alias = Block(block.sizes)
            alias.roots = block.roots
            block = self.blocks[handle] = derive(block, alias, None, self._thread_pools)
        block.home = lane
        return block

    def _free(self, instruction: ins.Free) -> None:
        for handle in instruction.handles:
            self.blocks.pop(handle, None)

    def _assemble(self, instruction: ins.Assemble) -> None:
        began, inbox, thread_pools = (
            self.inbox.upload_began(instruction),
            self.inbox,
            self._thread_pools,
        )
        if instruction.residence is None:
            block = Assembly(instruction, thread_pools).start(self.blocks, inbox.expect)
        else:
            placement = Placement(instruction, thread_pools, self._host.platform, self._windows)
            block = placement.start(self.blocks, inbox)
        self.blocks[instruction.handle] = block
        if began is not None:
            self._host.meter.record_upload(block, began, thread_pools.fail)
        elif not block.done:
            waited = functools.partial(self._host.meter.waited, Spent.TRANSFERS, perf_counter())
            block.when_done(lambda _: waited(), thread_pools.fail)

    def _adopt(self, instruction: Adopt) -> None:
        owner = self._others.get(instruction.owner)
        for handle, original, count in zip(
            instruction.handles, instruction.sources, instruction.shards, strict=True
        ):
            source = owner.blocks.get(original) if owner else None
            block = self.blocks[handle] = Block(source.sizes if source else [0] * count)
            if source is None:
                block.fail(_GONE)
            else:
                block.roots = [
                    shared_root(instruction.owner, source, original, at) for at in range(count)
                ]
                derive(source, block, None, self._thread_pools)

    def _bitcast(self, instruction: ins.Bitcast) -> None:
        source_order, shape, order = instruction.source_order, instruction.shape, instruction.order

        def convert(shard: AnyShard) -> AnyShard:
            if isinstance(shard, np.ndarray):
                return shards.reinterpret(shard, source_order, shape, instruction.itemsize, order)
            return shard.reinterpret(source_order, instruction.dtype, shape, order)

        source = self.blocks[instruction.source]
        result = Block(source.sizes)
        result.roots = [root_of(source, instruction.source, at) for at in range(len(source.sizes))]
        self.blocks[instruction.handle] = derive(source, result, convert, self._thread_pools)

    def _await(self, instruction: ins.Await) -> None:
        blocks = [self.blocks[handle] for handle in instruction.handles]
        report, query = self._host.report, instruction.query

        def answer(error: Failure | None) -> None:
            report(reports.Done(query, error))

        if self._host.platform.own_memory:
            when_all_ready(blocks, answer, self._thread_pools)
        else:
            when_all_done(blocks, answer, self._thread_pools.fail)

    def _inspect(self, instruction: ins.Inspect) -> None:
        blocks = {handle: self.blocks[handle] for handle in instruction.handles}

        def answer() -> None:
            failures = {handle: block.error for handle, block in blocks.items() if block.error}
            self._host.report(reports.Inspected(instruction.query, failures))

        when_all_settled(list(blocks.values()), answer, self._thread_pools.fail)

    def _fetch(self, instruction: ins.Fetch) -> None:
        source, report = self.blocks[instruction.handle], self._host.report
        staged = Staged([0])
        if instruction.staged:
            self.blocks[instruction.staged] = staged

        def flatten(shard: Shard) -> None:
            try:
                memory = shards.flat_bytes(shard, instruction.strides)
            except (MemoryError, ValueError) as error:
                failure = Failure.from_exception(error, f"reading an array on {self._host.name}")
                return report(reports.Done(instruction.query, failure))
            if memory.size <= ins.INLINE_BYTES:
                report(reports.Fetched(instruction.query, memory.size, memory.tobytes()))
                return self._host.meter.record(Timed.DEVICE_TO_HOST, staged.began, memory.size)
            staged.fill([memory])
            report(reports.Fetched(instruction.query, memory.size, None))

        def arrived(taken: list[Shard] | Failure) -> None:
            if isinstance(taken, Failure):
                return report(reports.Done(instruction.query, taken))
            (shard,) = taken
            copies = instruction.strides is not None or not shard.flags.c_contiguous
            self._thread_pools.soon(shard.nbytes * copies, lambda: flatten(shard))

        def take(taken: list[AnyShard] | Failure) -> None:
            staged.began = perf_counter()
            bring_to_host(taken, arrived, self._thread_pools)

        read(source, (instruction.position,), take, self._thread_pools)

    def _form(self, instruction: ins.Form) -> None:
        self.lanes[instruction.gang] = Lane(self._host, self._thread_pools, instruction)
        self._programs[instruction.gang] = {}

    def _load(self, instruction: ins.Load) -> None:
        lane, code = (
            self.lanes[instruction.gang],
            self.inbox.expect(instruction.transfer, ins.PROXY_HOST_SLOT),
        )
        call, latest = self._host.callbacks.call, [0]
        caller = functools.partial(call, self._number, instruction.program, latest)
        program = HostProgram(
            instruction.signature, code, lane.devices, lane.gates_collectives, caller, latest
        )
        program.tally.session = self._number * lane.is_first
        self._programs[instruction.gang][instruction.program] = program

    def _retire(self, instruction: ins.Retire) -> None:
        del self._programs[instruction.gang]
        self.lanes[instruction.gang].retire()

    def _verdict(self, instruction: ins.Verdict) -> None:
        lane = self.lanes[instruction.gang]
        lane.hear_verdict(instruction)
        if lane.over:
            self._release(instruction.gang)

    def _release(self, gang: int) -> None:
        """Drop the finished `Lane` of device list `gang`, and move arrays off its own PJRT client.

        An array on that client keeps all its threads and sockets alive. So results are copied out
        if that is cheap, and arguments that were only placed there go back to their own shards.
        """
        lane = self.lanes.pop(gang)
        if lane.shares_client:
            return
        held = [(h, b) for h, b in self.blocks.items() if b.home is lane and b.error is None]
        sizes = [size for _, block in held for size in block.sizes]
        cheap = len(sizes) <= _MAX_COPIED_SHARDS and sum(sizes) <= _MAX_COPIED_BYTES
        for handle, block in held:
            plain = Block(block.sizes)
            if cheap:
                self.blocks[handle] = derive(block, plain, shards.copy, self._thread_pools)
            elif type(block) is not Result and block.shards is not None:
                plain.roots = block.roots
                plain.fill(block.shards)
                self.blocks[handle] = plain
