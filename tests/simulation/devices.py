"""Model devices. A program adds 1 to each element, or the sum over all devices.

A program with a host callback then adds what that returns, on each device.

They are as strict as real ones: a donated array is gone, launches end later, and the members of a
gang pair their collectives by counting them.
"""

import dataclasses
import errno
import itertools

import numpy as np

from byways.base.errors import FailureError
from simulation.threads import Thread

ALONE = "INVALID_ARGUMENT: this member failed alone"
MODULUS = 1009


class Array:
    def __init__(self, shards=None):
        self.shards, self.error, self.donated = shards, None, False
        self.maker = None


class Port:
    def __init__(self, copies):
        self.fit, self.copies = object(), copies

    def place(self, shards):
        return Array(list(shards))

    def view(self, array, position):
        assert not array.donated, "an array was read after its donation"
        return array.shards[position]


@dataclasses.dataclass(eq=False)
class Execution:
    runner: "Runner"
    argument: Array
    result: Array
    peers: dict | None
    """For a collective: each member's sum, once it has got there."""
    fails: bool
    caller: object
    thread: Thread | None = None
    returned: list = dataclasses.field(default_factory=list)
    error: Exception | None = None

    def has_ended(self):
        """Only the first of a lane's runs in flight is asked, which is when it starts."""
        if not self._has_met_peers():
            return False
        if self.caller is None or self.fails or self.argument.error:
            return True
        if self.thread is None:
            world, platform = self.runner.world, self.runner.platform
            self.thread = Thread(world, platform.active_lease.worker, self._call_back)
            world.moved = True
        return self.thread.done

    def _call_back(self):
        meeting = self.runner.meeting
        try:
            for device, (rank, _) in enumerate(meeting.members):
                if rank == meeting.rank:
                    self.returned += self.caller(0, np.array(device, np.int32))
        except FailureError as error:
            self.error = error

    def _has_met_peers(self):
        if self.peers is None or self.fails or self.argument.error:
            return True
        meeting = self.runner.meeting
        if meeting.rank not in self.peers:
            self.peers[meeting.rank] = sum(self.argument.shards)
            self.runner.world.moved = True
        return len(self.peers) == len(meeting.hosts)

    def __call__(self):
        if self.argument.maker and self.argument.shards is None and not self.argument.error:
            self.argument.maker()  # A device runs what it was given, whether or not anyone waits.
        if error := self.argument.error or (self.fails and ALONE):
            self.result.error = error
            raise RuntimeError(error)
        if self.error:
            self.result.error = str(self.error)
            raise self.error
        step = 1 if self.peers is None else sum(self.peers.values())
        shards = self.argument.shards
        returned = [0 if each is None else each for each in self.returned]
        pairs = zip(shards, returned if self.caller else [0] * len(shards), strict=True)
        self.result.shards = [((shard + step + more) % MODULUS)[...] for shard, more in pairs]


class Loaded:
    def __init__(self, runner, signature, caller):
        self.runner, self.signature = runner, signature
        self.caller = caller if signature.callbacks else None
        self.parameters = self.results = [runner.port]

    def reserve(self):
        self.runner.platform.take_descriptors()

    def launch(self, arguments, launch):
        (argument,), runner, peers = arguments, self.runner, None
        world, meeting = runner.world, runner.meeting
        assert not argument.donated, "an array was used after its donation"
        argument.donated = bool(self.signature.donated)
        fails = meeting.rank == 0 and (*meeting.name[:2], launch) in world.broken_launches
        if fails and world.rng.random() < 0.5:
            raise RuntimeError(ALONE)
        if self.signature.collective:
            peers = world.collectives[meeting.name, next(runner.collectives)]
        result = Array()
        result.maker = Execution(runner, argument, result, peers, fails, self.caller)
        return [result], result.maker

    def fault(self, results):
        return None


class Runner:
    endpoint = None

    def __init__(self, platform, meeting):
        self.platform, self.world, self.meeting = platform, platform.world, meeting
        self.port, self.collectives = Port(self.world.rng.random() < 0.3), itertools.count()

    def load(self, binary, signature, caller):
        return Loaded(self, signature, caller)

    def close(self):
        self.platform.runners.remove(self)

    def connect(self, *_):
        pass

    withdraw = watch = activity = abort = connect


class Platform:
    own_memory = False

    def __init__(self, world):
        self.world, self.runners = world, []
        self.ordered, self.in_flight = world.ordered, world.in_flight
        self.disposable = not world.ordered

    def take_descriptors(self):
        if self.world.rng.random() < self.world.scarcity:
            self.world.seen["no descriptors"] += 1
            raise OSError(errno.EMFILE, "Too many open files")

    def runner(self, meeting):
        self.take_descriptors()
        self.runners.append(Runner(self, meeting))
        return self.runners[-1]

    def collect(self):
        pass
