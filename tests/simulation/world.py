"""The simulated cluster: links that deliver in order but at any time, and faults."""

import itertools
from collections import Counter, defaultdict, deque

import msgspec

from byways.base.topology import Topology
from byways.ifrt import ifrt_pb2 as pb
from byways.manager.registry import Registry
from byways.protocol import colocated, storage
from byways.protocol import instructions as ins
from byways.protocol.programs import Binary, Description, Signature, Slot
from byways.proxy.core import leases
from byways.proxy.core.cluster import fanout
from byways.proxy.core.cluster.fleet import HostSlot, State
from byways.proxy.core.control.policy import Policy
from byways.proxy.core.data import downloads, uploads
from byways.proxy.core.dispatch import gangs, throttle
from byways.proxy.core.ops import fused_loops
from byways.proxy.core.ops.ops import ColocatedCall
from byways.proxy.core.services.compiling import CompiledProgram
from byways.proxy.core.session import session
from byways.worker import active_lease
from byways.worker import session as worker_session
from byways.worker.services import callbacks
from byways.worker.sidecar import calls
from byways.worker.storage import checkpoints
from offline import MemoryDisk, ModelCompiler, offline_proxy
from simulation import effects, threads
from simulation.fanout import ForwarderWire
from simulation.worker import ThreadPools, Wire, Worker

TIMEOUT = 3.0
LARGE = ins.INLINE_BYTES // 4 + 100
"""The elements of an array that takes the bulk links."""


def install(monkeypatch):
    """Take the workers' threads away, and shrink the limits so that short schedules reach them."""
    for module, values in {
        worker_session: {"ThreadPools": ThreadPools},
        callbacks: {"_Answers": threads.Queue},
        active_lease: {"available_memory": lambda: 1 << 40},
        calls: {"futures": threads.Futures, "Child": effects.Sidecar},
        checkpoints: {"saving": effects.Saving, "arrays": effects.Arrays},
        # Sets of host slots would be ordered by address, so a seed would not repeat its schedule.
        HostSlot: {"__hash__": lambda host_slot: host_slot.number},
        gangs: {
            "MAX_GANGS_PER_HOST": 2,
            "MAX_RETIRING_PER_HOST": 1,
            "IDLE_SECONDS": 2,
            "_LENIENCE": 1,
        },
        throttle: {"LIMIT": 6, "MARK": 2},
        # A fused loop waits for its runs, and here nothing may wait for another host.
        fused_loops: {
            "MIN_STREAK": 1,
            "SHARE": 1,
            "MAX_LENGTH": 3,
            "_can_fuse": lambda each: not (each.collective or each.callbacks),
        },
        session: {"MAX_HELD_OPS": 3},
        fanout: {"_FANOUT_GROUPS_PER_PAUSE": 1, "_BATCHES_PER_FRAME": 3, "_JOINED_BYTES": 100},
        uploads: {"_CHUNK_BYTES": 4096},
        downloads: {"_CHUNK_BYTES": 6000, "_BUDGET": 12_000, "MAX_TOLD": 3},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


class Compiler(ModelCompiler):
    """A module is some of the words `collective`, `callback`, `donate`, `impure` and `large`."""

    def compile(self, client, source, callback):
        words = source.module
        slot = Slot("int32", (LARGE,) * (b"large" in words), None)
        donated = (0,) * (b"donate" in words)
        kinds = b"collective" in words, words.count(b"callback"), b"impure" in words
        signature = Signature("model", (slot,), (slot,), donated, *kinds)
        description = Description(signature, pb.MetadataResponse().SerializeToString(), {}, b"")
        binary = msgspec.msgpack.encode(Binary(source, b"", ""))
        callback(CompiledProgram(description, binary, words, key=words))


def _not_made_by_the_history(repairer):
    protector = repairer.protector
    states = {op.arguments[0] for op in protector._log.history if _loads_an_object(op)}
    return protector.snapshotter.covered() | states


def _loads_an_object(op):
    return type(op) is ColocatedCall and op.function.name == colocated.LOAD


class World:
    """Towards the manager, it stands for the proxy."""

    frozen = False
    added_by_functions = 1

    def __init__(
        self, rng, shape, slices, spares, min_slices, group_size, repair=None, resume=None
    ):
        self.rng, self.numbers = rng, itertools.count(1)
        self.links, self.collectives = defaultdict(deque), defaultdict(dict)
        self.ordered, self.in_flight = rng.random() < 0.25, rng.choice([1, 1, 3])
        self.scarcity = rng.choice([0, 0, 0, 0.2])
        self.seen, self.errors, self.moved = Counter(), [], False
        self.losses, self.broken, self.broken_launches = [], set(), set()
        self.faulted = set()
        """Incarnations that were killed or frozen."""
        self.lenient = False
        """Whether a client has sent work while a slice had no workers, which raises its limits."""
        self.topology = Topology([shape] * slices)
        self.disk = MemoryDisk(rng.choice([1 << 30] * 4 + [10_000]))
        policy = Policy(min_slices, elastic_slices=slices, device_memory=1 << 30, repair=repair)
        self.proxy = offline_proxy(
            self.topology, policy, self.disk, 12_000, Compiler(), group_size, resume
        )
        self.leases, self._wires = leases.Leases(self.proxy, "proxy"), {}
        self.workers, self.registry, self.peers = {}, Registry(None, TIMEOUT), {}
        self.absent = [
            (i, host, shape) for i in range(slices + spares) for host in range(shape.hosts)
        ]
        self.threads, self.effects, self._stalled = [], set(), False
        self.saved, self.offered, self.names = {}, {}, set()
        """The arrays whose saves have ended, those given to `publish`, and the published names."""
        effects.CHUNKS.clear()
        effects.COMMITTED.clear()
        self.dial()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for thread in self.threads:
            thread.kill()

    def effect(self, *what):
        assert what not in self.effects, f"a {what[0]} was repeated"
        self.effects.add(what)
        self.seen[what[0]] += 1

    def check_loss(self, array, message):
        losses = self.losses
        touched = any(mask & lost for mask, since in array.exposure for lost in losses[since:])
        assert array.at_risk or touched, (
            f"an array was lost with slices that it never touched: {message}"
        )

    def post(self, link, receiver, action, *arguments):
        self.links[link].append((receiver, action, arguments))

    def active_lease_at(self, address, lease):
        active_leases = (w.active_lease for w in self.workers.values() if w.address == address)
        return next((each for each in active_leases if each and each.lease == lease), None)

    def overhear(self, instruction):
        if type(instruction) is storage.Save:
            assert instruction.arrays[0].stored.name not in self.saved, "a save was repeated"
        if type(instruction) is ins.Launch:
            self.seen["chain"] += instruction.fused_loop is not None
            launch = instruction.session, instruction.gang, instruction.launch
            if (instruction.session, instruction.results[0]) in self.broken:
                self.broken_launches.add(launch)

    def check_bounds(self, held):
        """`held` is a session on a worker."""
        lanes = [lane for lane in held.lanes.values() if len(lane._form.members) > 1]
        most = gangs.MAX_GANGS_PER_HOST + gangs.MAX_RETIRING_PER_HOST
        assert len(lanes) <= most, "a host has too many gangs"
        most = throttle.LIMIT + 2 * throttle.MARK + session.MAX_HELD_OPS
        most += fused_loops.MAX_LENGTH
        queues = (lane.state.queue for lane in held.lanes.values())
        depth = max(
            sum(run.fused_loop.length if run.fused_loop else 1 for run in each) for each in queues
        )
        assert self.lenient or depth <= most, "a lane has too many runs"

    # Links to the manager.

    def connect(self, party):
        party.link = next(self.numbers)
        self.peers[party.link] = party

    def tell_manager(self, party, message):
        if party.link in self.peers:
            self.post((party.link, "up"), None, self.registry.receive, party.link, message)

    def disconnect(self, party):
        if self.peers.pop(party.link, None):
            self.links.pop((party.link, "down"), None)
            self.post((party.link, "up"), None, self.registry.disconnect, party.link)

    def _cut(self, party):
        """What was on its way is lost, and the party dials again."""
        self.links.pop((party.link, "up"), None)
        self.disconnect(party)
        if party is self:
            self.leases.disconnected()
        self.post((party, "redial"), party, party.dial)

    # What the proxy's placement asks for.

    def dial(self):
        self.connect(self)
        self.leases.connected()

    def hear(self, message):
        self.leases.hear(message)

    def _obey(self, action):
        match action:
            case leases.Tell():
                self.tell_manager(self, action.message)
            case leases.Attach():
                self.post((action.lease.id, "attach"), None, self._attach, action.lease)
            case leases.Detach():
                self.links.pop((action.lease.id, "attach"), None)
                for wire in self._wires.pop(action.lease.id, ()):
                    wire.close()
            case leases.Lost():
                faulted = any(w.incarnation in self.faulted for w in action.lease.workers)
                assert faulted, f"a slice was lost for no fault: {action.reason}"
                self.losses.append(1 << action.lease.virtual)

    def _attach(self, lease):
        workers = [self.workers.get((info.slice, info.host)) for info in lease.workers]
        for host, (worker, info) in enumerate(zip(workers, lease.workers, strict=True)):
            if not worker or worker.address != info.address or worker.frozen or worker.active_lease:
                return self.leases.broke(lease.id, host, "it does not answer")
        wires = self._wires[lease.id] = [Wire(w, lease, host) for host, w in enumerate(workers)]
        ranges = self.proxy.fleet.fanout_group_hosts(lease.virtual)
        forwarders = [
            ForwarderWire([wires[host].active_lease for host in hosts]) for hosts in ranges
        ]
        before = self.proxy.fleet.lost_mask
        self.leases.attached(lease.id, wires, forwarders)
        for forwarder, fanout_group in zip(
            forwarders, self.proxy.fleet.fanout_groups_in(lease.virtual), strict=True
        ):
            forwarder.fanout_group = fanout_group
        self.losses.append(self.proxy.fleet.lost_mask & ~before)
        for wire, host_slot in zip(
            wires, self.proxy.fleet.host_slots_in(lease.virtual), strict=True
        ):
            wire.host_slot = host_slot
            wire.active_lease.worker.beat()

    # Events.

    def start_worker(self):
        if self.absent:
            index, host, shape = self.absent.pop(self.rng.randrange(len(self.absent)))
            self.workers[index, host] = Worker(self, index, host, shape)
            self.workers[index, host].dial()

    def kill(self, which=None):
        if self.workers:
            worker = self.workers.pop(which or self.rng.choice(list(self.workers)))
            self.faulted.add(worker.incarnation)
            worker.dead = worker.frozen = True
            self.disconnect(worker)
            self.post((worker.link, "up"), None, self.registry.gone, worker.link)
            worker.end_lease(worker.active_lease and worker.active_lease.lease)
            self.absent.append(worker.place)

    def freeze(self):
        if self.workers:
            worker = self.rng.choice(list(self.workers.values()))
            worker.frozen = True
            self.faulted.add(worker.incarnation)

    def thaw(self):
        for worker in self.workers.values():
            worker.frozen = False

    def reset_link(self):
        party = self.rng.choice([self, *self.workers.values()])
        if party.link in self.peers:
            self.seen["reset"] += 1
            self._cut(party)

    def restart_manager(self):
        for party in list(self.peers.values()):
            self._cut(party)
        self.registry = Registry(None, TIMEOUT)

    def stall_head(self):
        """The head stops for longer than every timeout, and then ticks before it reads anything."""
        self.pass_time()
        self._stalled = True
        for _ in range(int(TIMEOUT + leases.TIMEOUT_MARGIN) + 1):
            self._beat()
            self.settle()
        self._stalled = False
        self.seen["stalled head"] += 1
        self._tick()

    def cut_head_off(self):
        """No worker is heard for longer than every timeout. None may be given up for that."""
        self.pass_time()
        workers = list(self.workers.values())
        serving = [worker for worker in workers if worker.active_lease]
        if len(serving) < 2 or any(worker.frozen for worker in workers):
            return
        for worker in workers:
            worker.frozen = True
        for _ in range(int(TIMEOUT + leases.TIMEOUT_MARGIN) + 2):
            self.pass_time()
        self.thaw()
        self.pass_time()
        self.seen["head cut off"] += 1

    def pass_time(self):
        """A second, in which every message that can be delivered is."""
        self._beat()
        self.settle()
        self._tick()
        self.settle()

    def _beat(self):
        for worker in self.workers.values():
            if not worker.frozen:
                worker.beat()

    def _tick(self):
        self.registry.tick(1.0)
        self.leases.tick(1.0)
        self.proxy.tick(1.0)

    def step(self):
        """Do one thing that can be done. Returns whether there was any."""
        if self.errors:
            raise self.errors[0]
        if not self._stalled:
            self._collect()
        self.moved = False
        ready = [link for link, queue in self.links.items() if self._can_take(queue[0][0])]
        if not ready or self.rng.random() < 0.3:
            busy = [
                w.active_lease.work
                for w in self.workers.values()
                if w.active_lease and not w.frozen
            ]
            busy += [thread.step for thread in self.threads]
            busy += [self.disk.step] * (not self._stalled)
            self.rng.shuffle(busy)
            if any(work() for work in busy) or self.moved:
                return True
        if not ready:
            return self._pausing and not self._stalled
        link = self.rng.choice(ready)
        _, action, arguments = self.links[link].popleft()
        if not self.links[link]:
            del self.links[link]
        action(*arguments)
        self._obey_all()
        return True

    def _can_take(self, receiver):
        """A receiver of None is the head. Clients wait for the head, so they stall with it."""
        if self._stalled:
            return isinstance(receiver, Worker) and not receiver.frozen
        return not (receiver and receiver.frozen)

    def note_leniency(self):
        if self.proxy.fleet.count(State.WAITING):
            self.lenient = True

    def _obey_all(self):
        for action in self.leases.take_actions():
            self._obey(action)

    def _collect(self):
        self._obey_all()
        self.proxy.flush()
        self._pausing = self.proxy.acknowledge()
        for each in self.proxy.sessions.values():
            each.log.check(_not_made_by_the_history(each.repairer) if each.repairer else ())
        outbox, self.registry.outbox = self.registry.outbox, []
        for link, message in outbox:
            if peer := self.peers.get(link):
                self.post((link, "down"), peer, peer.hear, message)

    def settle(self):
        for _ in range(20_000):
            if not self.step():
                return
        raise AssertionError("the cluster never comes to rest")
