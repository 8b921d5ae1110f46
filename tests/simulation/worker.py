"""A real worker's active lease, sessions and lanes, with their threads and sockets taken away."""

import contextlib
import types

from byways.base.address import Address
from byways.base.errors import Code, Failure
from byways.protocol import bulk
from byways.protocol import instructions as ins
from byways.protocol import membership as mem
from byways.protocol.messages import encode_list, parts_of
from byways.protocol.reports import Attached, Undelivered
from byways.protocol.to_worker import decode_to_worker
from byways.worker import active_lease, thread_pools
from byways.worker.buffers import shards
from byways.worker.receiver import Receiver
from simulation.devices import Platform
from simulation.threads import Thread

_UNCONFIRMED = Failure.of(Code.UNAVAILABLE, "the bytes arrived, and their sender never heard so")


class ThreadPools(thread_pools.ThreadPools):
    """What a thread would do is done in steps, when the world says."""

    def fail(self, error):
        self._host.platform.world.errors.append(error)

    def start(self, name, work, *arguments):
        if name == "lane":
            work.__self__._lands_at_once = False  # It would wait.
            self._host.platform.active_lease.formations.append(work.__self__)
        elif name == "stream":
            platform = self._host.platform
            Thread(platform.world, platform.active_lease.worker, lambda: work(*arguments))

    def pool(self, name, size):
        def submit(*work):
            platform.world.post((object(), name), platform.active_lease.worker, *work)

        platform = self._host.platform
        return types.SimpleNamespace(submit=submit)

    def soon(self, size, work):
        platform = self._host.platform
        if size > ins.INLINE_BYTES:
            platform.world.post((work, "copy"), platform.active_lease.worker, work)
        else:
            work()


def _steps_of(formation):
    """What its two threads could do now. A platform with one run in flight has only the first."""
    if formation.stopped:
        return [formation.close]
    steps = [formation.step] * (not formation.actions.empty())
    if formation.flights:
        wait = formation.flights[0].wait
        if isinstance(wait, Failure) or wait.has_ended():
            return [formation.land, *steps]
    return steps


class Link:
    """A worker's end of a link. It has ended by the time that anyone waits on it."""

    def __init__(self, send=None, payload=b""):
        self.send, self._payload, self.payload_size = send, payload, len(payload)

    def read(self, size):
        return self._payload[:size]

    def read_into(self, buffer):
        buffer[:] = self._payload

    def receive(self, _):
        raise ConnectionError

    def interrupt(self):
        pass


class Sender:
    def __init__(self, active_lease, host_slot):
        self._active_lease, self._host_slot = active_lease, host_slot
        self.queued, self._destination, self._closed = [], None, False

    def locate(self, *destination):
        self._destination = destination
        self._flush()

    def send(self, outgoing):
        if not self._closed:
            self.queued.append(outgoing)
            self._flush()

    def forget(self, session):
        self.queued = [outgoing for outgoing in self.queued if outgoing.session != session]

    def close(self):
        self._closed, self.queued = True, []

    def _flush(self):
        world = self._active_lease.world
        while self._destination and self.queued:
            outgoing = self.queued.pop(0)
            if peer := world.active_lease_at(*self._destination):
                world.post((self, peer), peer.worker, self._arrive, peer, outgoing)

    def _arrive(self, peer, outgoing):
        """Even after its sender's loss, since a thread may have been reading it."""
        world, data = self._active_lease.world, shards.flat_bytes(outgoing.shard).tobytes()
        world.seen["bulk send"] += len(data) > ins.INLINE_BYTES
        peer.take(bulk.Chunk(outgoing.session, outgoing.transfer, 0, len(data)), data)
        if world.rng.random() < 0.1 and not peer.ended.is_set():
            late = Undelivered(outgoing.session, self._host_slot, outgoing.transfer, _UNCONFIRMED)
            self._active_lease.wire.report(late)


class ActiveLease(active_lease.ActiveLease):
    def __init__(self, worker, wire):
        self.world, self.worker, self.wire = worker.world, worker, wire
        self.platform, self.formations = Platform(worker.world), []
        self.platform.active_lease, self.forwarder = self, None
        attach = ins.Attach(wire.lease, f"worker {worker.address.port}", 1.0, wire.number, [])
        super().__init__(Link(wire.report), attach, self.platform, "", b"")
        self._host.callbacks.connect(Link(wire.call))

    def _sender_to(self, host_slot):
        if host_slot not in self._senders:
            self._senders[host_slot] = Sender(self, host_slot)
        return self._senders[host_slot]

    def follow(self, encoded):
        if not self.ended.is_set():
            self._follow(decode_to_worker(encode_list([encoded])))

    def _follow(self, instructions):
        for instruction in instructions:
            self.world.overhear(instruction)
            super()._follow([instruction])
            if isinstance(instruction, ins.Launch | ins.Form):
                self.world.check_bounds(self._sessions[instruction.session])

    def take(self, message, payload=b""):
        link = Link(self.wire.answer, payload)
        Receiver(link, self._host, self._sessions, self._open)._handle(message)

    def finish(self):
        with contextlib.suppress(ConnectionError):
            self.dispatch()

    def work(self):
        """Let one lane's thread take a step. Returns whether any could."""
        able = [step for formation in self.formations for step in _steps_of(formation)]
        if able:
            step = self.world.rng.choice(able)
            formation = step.__self__
            if formation.stopped:
                self.formations.remove(formation)
            step()
            self.world.seen["several in flight"] += len(formation.flights) > 1
        return bool(able)

    def leftovers(self):
        """What it holds for clients that have no arrays and wait for nothing."""
        sessions = self._sessions.values()
        held = {
            "blocks": [handle for session in sessions for handle in session.blocks],
            "transfers": [each for session in sessions for each in session.inbox.transfers()],
            "runs": [
                run for s in sessions for lane in s.lanes.values() for run in lane.state.queue
            ],
            "parcels": [
                outgoing for sender in self._senders.values() for outgoing in sender.queued
            ],
            "turns": [turn for queue in self._host.launch_order._queues.values() for turn in queue],
        }
        return {kind: things for kind, things in held.items() if things}

    def holds_nothing(self):
        gathering = self.forwarder and self.forwarder.queries and not self.ended.is_set()
        busy = self._sessions or self.formations or self.platform.runners
        return not (busy or gathering or self.leftovers())


class Wire:
    """The proxy's links to one worker. A reset of theirs is only a delay, so it needs no model."""

    def __init__(self, worker, lease, host):
        self.world, self.lease, self._host = worker.world, lease.id, host
        self.number = self.world.topology.hosts_of_slice[lease.virtual][host]
        self.active_lease = worker.active_lease = ActiveLease(worker, self)
        self._worker, self.host_slot, self._closed = worker, None, False

    @property
    def congested(self):
        congested = len(self.world.links.get((self, "bulk"), ())) > 1
        self.world.seen["congestion"] += congested
        return congested

    def instruct(self, encoded):
        for each in encoded:
            self.world.post((self, "down"), self._worker, self.active_lease.follow, each)

    def carry(self, message, payload=b""):
        self.world.seen[f"bulk {type(message).__name__}"] += 1
        data = b"".join(parts_of(payload))
        self.world.post((self, "bulk"), self._worker, self.active_lease.take, message, data)

    def close(self):
        self._closed = True
        for link in ("down", "bulk"):
            self.world.links.pop((self, link), None)
        self.world.post((self, "down"), self._worker, self._worker.end_lease, self.lease)

    def report(self, *reports):
        for report in reports if not self.active_lease.ended.is_set() else ():
            if not isinstance(report, Attached):
                self.world.post((self, "up"), None, self._hear, report)

    def answer(self, chunk, payload):
        self.world.post((self, "bulk up"), None, self._hear_chunk, chunk, bytes(payload))

    def call(self, call, payload):
        self.world.post((self, "bulk up"), None, self._hear_call, call, bytes(payload))

    def hang_up(self):
        broke = self.world.leases.broke
        self.world.post((self, "up"), None, broke, self.lease, self._host, "its link has ended")

    def _hear(self, report):
        if not self._closed:
            self.world.seen[type(report).__name__] += 1
            self.world.leases.heard(self.lease, self._host)
            self.world.proxy.hear(self.host_slot, report)

    def _hear_call(self, call, data):
        if not self._closed:
            self.world.proxy.hear_call(self.host_slot, call, data)

    def _hear_chunk(self, chunk, data):
        if not self._closed:
            self.world.proxy.hear_chunk(chunk, data)


class Worker:
    """The process around an active lease."""

    def __init__(self, world, index, host, shape):
        self.world, self.place = world, (index, host, shape)
        self.address = Address("worker", next(world.numbers))
        self.frozen, self.dead, self.active_lease, self.link = False, False, None, None
        self.incarnation = str(next(world.numbers))

    def dial(self):
        self.world.connect(self)
        info = mem.WorkerInfo(
            self.incarnation, *self.place, self.address, "host", self.address.port
        )
        self.world.tell_manager(self, mem.Join(info, self._lease(), self.link))

    def beat(self):
        self.world.tell_manager(self, mem.Beat(self._lease()))

    def hear(self, message):
        if isinstance(message, mem.Revoke):
            self.end_lease(message.lease)
        elif isinstance(message, mem.Fence):
            assert not message.final
            self.incarnation = str(next(self.world.numbers))
            self.end_lease(self._lease())
            self.world.disconnect(self)
            self.dial()

    def end_lease(self, lease):
        if self.active_lease and self.active_lease.lease == lease:
            active_lease, self.active_lease = self.active_lease, None
            active_lease.ended.set()  # Its link is closed, so that nothing more is reported.
            active_lease.wire.hang_up()
            if not self.dead:
                active_lease.finish()
                while active_lease.work():
                    pass
                assert active_lease.holds_nothing(), "a lease has left something behind"
                self.beat()

    def _lease(self):
        return self.active_lease and self.active_lease.lease
