"""One client's arrays, gangs and programs on this host, and the instructions about them."""

import functools
import time
from collections.abc import Callable
from typing import Any

from byways.errors import Failure
from byways.link import instructions as ins
from byways.link.readings import Timed
from byways.worker import shards
from byways.worker.assembly import Assembly, derive, soon
from byways.worker.blocks import Block, bytes_held, root_of, when_all_done
from byways.worker.courier import Courier, Parcel
from byways.worker.formation import Host
from byways.worker.inbox import Inbox
from byways.worker.lane import Lane
from byways.worker.meter import Staged
from byways.worker.platforms import Shard
from byways.worker.programs import Program, Run
from byways.worker.sidecar.calls import Sidecar
from byways.worker.storage.checkpoints import Checkpoints
from byways.worker.storage.traces import Traces


class Session:
    """Handlers run on the dispatch thread, in the proxy's order, and never wait."""

    def __init__(self, number: int, host: Host, courier: Callable[[int], Courier]) -> None:
        self._number, self._host, self._courier = number, host, courier
        self.blocks: dict[int, Block] = {}
        self.lanes: dict[int, Lane] = {}
        self.inbox = Inbox(host.name)
        host.switchboard.open_session(number)
        self._programs: dict[int, dict[int, Program]] = {}
        self._sidecar = Sidecar(host, self.blocks, self.inbox)
        self.handlers: dict[type, Callable[[Any], None]] = {
            ins.Launch: self._launch,
            ins.Free: self._free,
            ins.Assemble: self._assemble,
            ins.Bitcast: self._bitcast,
            ins.Send: self._send,
            ins.Await: self._await,
            ins.Fetch: self._fetch,
            ins.Form: self._form,
            ins.Load: self._load,
            ins.Retire: self._retire,
            ins.Deliver: lambda m: self.inbox.deliver(m.transfer, m.data),
            ins.FailTransfer: lambda m: self.inbox.settle(m.transfer, m.error),
            ins.Unload: lambda m: self._programs[m.gang].__delitem__(m.program),
            ins.Verdict: lambda m: self.lanes[m.gang].hear_verdict(m),
            ins.Entry: lambda m: self.lanes[m.gang].hear_entry(m),
            ins.Halt: lambda m: self.lanes[m.gang].halt(m.launch),
            ins.Resume: lambda m: self.lanes[m.gang].resume(m),
            **self._sidecar.handlers(),
        }
        self._checkpoints, self._traces = Checkpoints(host, self.blocks), Traces(host)
        self.handlers |= self._checkpoints.handlers | self._traces.handlers

    def lose(self, seats: set[int], error: Failure) -> None:
        for gang, lane in list(self.lanes.items()):
            if not lane.seats.isdisjoint(seats):
                self.lanes.pop(gang).kill(error)
                self._programs.pop(gang, None)
        self._sidecar.lose(seats, error)
        self.inbox.fail_from(seats, error)

    def close(self, error: Failure) -> None:
        for lane in self.lanes.values():
            lane.kill(error)
        self._sidecar.close(error)
        self.inbox.close(error)
        self._host.switchboard.close_session(self._number, error)
        self._checkpoints.close(error)
        self._traces.close()
        for table in (self.lanes, self.blocks, self._programs, self.handlers):
            table.clear()

    def inspect(self) -> None:
        for gang, lane in list(self.lanes.items()):
            if lane.over:
                del self.lanes[gang]
            else:
                lane.inspect()

    def side_work(self) -> tuple[list[tuple[int, str, list[Block], bool]], list[int]]:
        """The colocated calls and the checkpoint jobs that are under way."""
        return self._sidecar.under_way(), self._checkpoints.under_way()

    def bytes_in_use(self) -> int:
        return bytes_held(self.blocks) + self.inbox.bytes_held()

    def _launch(self, order: ins.Launch) -> None:
        blocks, lane = self.blocks, self.lanes[order.gang]
        program = self._programs[order.gang][order.program]
        arguments = [
            block if (block := blocks[handle]).home is lane else self._rehome(handle, lane)
            for handle in order.arguments
        ]
        for index in program.signature.donated:
            if index not in order.kept:
                blocks.pop(order.arguments[index], None)
        results = [Block(sizes, lane) for sizes in program.result_sizes]
        blocks.update(zip(order.results, results, strict=True))
        lane.submit(Run(program, order.launch, arguments, results, order.kept, order.token))

    def _rehome(self, handle: int, lane: Lane) -> Block:
        block = self.blocks[handle]
        if block.home is not None:
            alias = Block(block.sizes)
            alias.roots = block.roots
            block = self.blocks[handle] = derive(block, alias, lambda view: view, self._host.name)
        block.home = lane
        return block

    def _free(self, order: ins.Free) -> None:
        for handle in order.handles:
            self.blocks.pop(handle, None)

    def _assemble(self, order: ins.Assemble) -> None:
        assembly, began = Assembly(order, self._host.name), self.inbox.upload_began(order)
        self.blocks[order.handle] = assembly.start(self.blocks, self.inbox.expect)
        if began is not None:
            self._host.meter.record_upload(self.blocks[order.handle], began)

    def _bitcast(self, order: ins.Bitcast) -> None:
        def convert(shard: Shard) -> Shard:
            return shards.reinterpret(
                shard, order.source_order, order.shape, order.itemsize, order.order
            )

        source = self.blocks[order.source]
        result = Block(source.sizes)
        result.roots = [root_of(source, order.source, at) for at in range(len(source.sizes))]
        self.blocks[order.handle] = derive(source, result, convert, self._host.name)

    def _send(self, order: ins.Send) -> None:
        courier = self._courier(order.seat)

        def send(block: Block) -> None:
            shard = self._shard_or_error(block, order.position)
            if isinstance(shard, Failure):
                self._host.report(ins.Undelivered(self._number, order.seat, order.transfer, shard))
            else:
                courier.send(Parcel(self._number, order.transfer, shards.cut(shard, order.box)))

        self.blocks[order.handle].when_done(send)

    def _await(self, order: ins.Await) -> None:
        blocks = [self.blocks[handle] for handle in order.handles]
        when_all_done(blocks, lambda error: self._host.report(ins.Done(order.token, error)))

    def _fetch(self, order: ins.Fetch) -> None:
        source, report = self.blocks[order.handle], self._host.report
        staged = self.blocks[order.staged] = Staged([0])

        def flatten(shard: Shard) -> None:
            try:
                memory = shards.flat_bytes(shard, order.strides)
            except (MemoryError, ValueError) as error:
                failure = Failure.from_exception(error, f"reading an array on {self._host.name}")
                return report(ins.Done(order.token, failure))
            if memory.size <= ins.INLINE_BYTES:
                report(ins.Fetched(order.token, memory.size, memory.tobytes()))
                return self._host.meter.record(Timed.DEVICE_TO_HOST, staged.began, memory.size)
            staged.fill([memory])
            report(ins.Fetched(order.token, memory.size, None))

        def take(block: Block) -> None:
            staged.began = time.perf_counter()
            shard = self._shard_or_error(block, 0)
            if isinstance(shard, Failure):
                return report(ins.Done(order.token, shard))
            copies = order.strides is not None or not shard.flags.c_contiguous
            soon(shard.nbytes * copies, lambda: flatten(shard))

        source.when_done(take)

    def _shard_or_error(self, block: Block, position: int) -> Shard | Failure:
        try:
            return block.error or block.view(position)
        except Exception as error:
            return Failure.from_exception(error, f"reading an array on {self._host.name}")

    def _form(self, order: ins.Form) -> None:
        self.lanes[order.gang] = Lane(self._host, order)
        self._programs[order.gang] = {}

    def _load(self, order: ins.Load) -> None:
        lane, code = self.lanes[order.gang], self.inbox.expect(order.transfer, ins.PROXY_SEAT)
        caller = functools.partial(self._host.switchboard.call, self._number, order.program)
        program = Program(order.signature, code, lane.devices, len(lane.seats), caller)
        self._programs[order.gang][order.program] = program

    def _retire(self, order: ins.Retire) -> None:
        del self._programs[order.gang]
        self.lanes[order.gang].retire()
