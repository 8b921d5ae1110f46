"""SIMULATED workers, all in one process. They speak the real link protocol, and run nothing.

    python simulated_workers.py MANAGER SLICES HOSTS

They form one gang of all hosts, with the messages that real CPU workers would send. A forwarder
hands instructions to its members within this process, so links between workers are left out.
"""

import asyncio
import contextlib
import functools
import os
import sys

import numpy as np
import uvloop

from byways.base import process
from byways.base.address import Address
from byways.base.topology import SliceShape
from byways.platforms.cpu import gloo_store
from byways.protocol import bulk, fanout, reports
from byways.protocol import instructions as ins
from byways.protocol import membership as mem
from byways.protocol.messages import Decoder
from byways.transport.aio import Link
from byways.transport.aio_handshake import Opening
from byways.transport.aio_stream import StreamLink
from byways.transport.opening import answer, hear_hello
from byways.worker.fanout.forwarder import Forwarder, lists_in

_TOPOLOGY = bytes(64)  # What XLA tells the gang about one host.
_ACKNOWLEDGED_BYTES = 64 << 10
_DIALING = 64
_decode = Decoder(
    ins.Attach | ins.Carry | bulk.Chunk | bulk.Sync | ins.Instruction
    | fanout.Forwarder | fanout.Spread | fanout.ToForwarder
)  # fmt: skip


def needs_following(instruction):
    return getattr(instruction, "query", True) and type(instruction) is not ins.Free


@functools.lru_cache(16)
def instructions_in(encoded):
    """Real hosts would decode these side by side, so here it is done once for all."""
    return list(filter(needs_following, _decode(encoded)))


@functools.cache
def gloo_address(hosts):
    return gloo_store.pack(os.urandom(8) + bytes(128) + np.arange(hosts, dtype="<u8").tobytes())


class Host:
    def __init__(self, link, rank):
        self._link, self._rank, self.answer = link, rank, link.send
        self._forming, self._unanswered, self._has_binary = None, [], False

    def follow(self, instruction):
        match instruction:
            case ins.Launch() | ins.Await() if instruction.query:
                self._unanswered.append(reports.Done(instruction.query))
            case ins.Ping():
                self._link.send(reports.Pong())
            case ins.Form():
                self._forming = self._form(instruction)
                next(self._forming)
            case ins.Verdict() | ins.Entry():
                self._advance()
            case bulk.Chunk() | ins.Deliver() if not self._has_binary:
                self._has_binary = True
                self._advance()
        while self._unanswered and not self._forming:
            self.answer(self._unanswered.pop(0))

    def _advance(self):
        if self._forming and next(self._forming, "formed") == "formed":
            self._forming = None

    def _form(self, form):
        """Each `yield` waits for a verdict, an entry, or the binary."""
        scope, hosts, send = (form.session, form.gang, 0), len(form.hosts), self._link.send
        awaits_binary = not self._has_binary
        send(reports.Vote(*scope, None, Address("127.0.0.1", 20_000 + self._rank)))
        yield
        if awaits_binary:
            yield  # It may come before or after the verdict.
        send(reports.Put(*scope, f"local_topology/cpu/{self._rank}", _TOPOLOGY))
        if self._rank == 0:
            send(*(reports.Get(*scope, f"local_topology/cpu/{rank}") for rank in range(hosts)))
            yield from range(hosts)
            send(reports.Put(*scope, "global_topology/cpu", _TOPOLOGY * hosts))
        else:
            send(reports.Get(*scope, "global_topology/cpu"))
            yield
        send(reports.Vote(*scope))
        yield
        send(reports.Put(*scope, "gloo", gloo_address(hosts), self._rank, hosts))
        yield


class FanoutGroup:
    def __init__(self, hosts):
        self._hosts, self.control = hosts, None
        self._forwarder = Forwarder(hosts, hosts, lambda *answers: self.control.send(*answers))
        for member, host in enumerate(hosts):
            host.answer = lambda done, member=member: self._forwarder.hear_member(member, [done])

    def hear(self, message, payload):
        if isinstance(message, fanout.Pass):
            for (mask, _), encoded in zip(message.lists, lists_in(message, payload), strict=True):
                for instruction in instructions_in(bytes(encoded)):
                    self._pass_on(mask, instruction)
        elif isinstance(message, fanout.Spread):
            if is_last(message.chunk, payload):
                self._pass_on(message.mask, message.chunk)
        else:
            self._forwarder.hear(message, payload)

    def _pass_on(self, mask, instruction):
        for member, host in enumerate(self._hosts):
            if mask >> member & 1:
                host.follow(instruction)


def is_last(chunk, payload):
    return chunk.offset + len(payload) == chunk.total


class Workers:
    def __init__(self, secret):
        self._secret, self._hosts, self._fanout_groups, self._tasks = secret, {}, {}, set()

    def accept(self):
        self._tasks.add(task := asyncio.create_task(self._serve(opening := Opening())))
        task.add_done_callback(self._tasks.discard)
        return opening

    async def _serve(self, opening):
        with contextlib.suppress(OSError):  # The manager only checks that the port is open.
            await opening.follow(hear_hello(self._secret))
            link = StreamLink(_decode)
            link.on_messages = functools.partial(self._open, link, opening.transport)
            opening.transport.write(answer(0))
            link.take_over(opening)

    def _open(self, link, transport, messages, _):
        first, own = messages[0], Address(*transport.get_extra_info("sockname"))
        if isinstance(first, ins.Attach):
            self._hosts[own] = Host(link, first.host)
            link.send(reports.Attached())
        if isinstance(first, fanout.Forwarder):
            if own not in self._fanout_groups:
                self._fanout_groups[own] = FanoutGroup(
                    [self._hosts[member] for member in first.members]
                )
            if not first.bulk:
                self._fanout_groups[own].control = link
            link.on_messages = functools.partial(
                self._hear_as_forwarder, link, self._fanout_groups[own]
            )
        else:
            link.on_messages = functools.partial(self._hear, link, self._hosts[own])

    @staticmethod
    def _hear(link, host, messages, payload):
        for message in messages:
            if isinstance(message, bulk.Sync):
                link.send(message)
            elif not isinstance(message, bulk.Chunk) or is_last(message, payload):
                host.follow(message)

    @staticmethod
    def _hear_as_forwarder(link, fanout_group, messages, payload):
        for message in messages:
            fanout_group.hear(message, payload)
        if link.stream.owed >= _ACKNOWLEDGED_BYTES:
            link.acknowledge()


async def simulate(manager, slices, hosts):
    secret, loop = os.environ["BYWAYS_SECRET"].encode(), asyncio.get_running_loop()
    workers, shape, links = Workers(secret), SliceShape(hosts, 1), []
    servers = [
        await loop.create_server(workers.accept, "127.0.0.1", 0) for _ in range(slices * hosts)
    ]

    async def join(waiting):
        for n, server in waiting:
            link = await Link.dial(manager, secret, mem.decode_from_manager, 60)
            address = Address(*server.sockets[0].getsockname())
            info = mem.WorkerInfo(str(n), *divmod(n, hosts), shape, address, "simulated", 0)
            link.send(mem.Join(info, None, 0))
            links.append(link)

    print("starting")
    async with asyncio.TaskGroup() as tasks:
        waiting = enumerate(servers)
        for _ in range(_DIALING):
            tasks.create_task(join(waiting))
        while not await asyncio.sleep(mem.HEARTBEAT_SECONDS):
            for link in links:
                link.send(mem.Beat(None))


if __name__ == "__main__":
    process.become_role("simulation", "error")
    uvloop.run(simulate(Address.parse(sys.argv[1], 0), int(sys.argv[2]), int(sys.argv[3])))
