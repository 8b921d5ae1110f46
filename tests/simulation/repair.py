"""Random schedules under `--repair`, in which a client may be told of almost no loss."""

import random
from collections import defaultdict

from byways.base.errors import Code, Failure
from byways.base.stores import Folder
from byways.base.topology import SliceShape
from byways.protocol import reports
from byways.protocol.snapshots import join, name_of
from byways.proxy.core.cluster.fleet import State
from byways.proxy.core.control.recovery_coordinator import PATIENCE_SECONDS
from byways.proxy.core.leases import TIMEOUT_MARGIN, Lost
from byways.proxy.core.recovery import copies, pace
from byways.proxy.core.recovery.outages import RepairPolicy, Suspension
from byways.worker.storage import snapshots
from simulation.client import Client
from simulation.schedule import check_nothing_is_left
from simulation.world import TIMEOUT, World

FILES = defaultdict(dict)
UNPROTECTED = "cannot be redone", "would not give the same"
"""The errors of work that had no safe copy, of which the status must have warned."""
LOST_FOR_GOOD = "object is lost: its slice was lost [PlacementDataLoss]"


class Store:
    def __init__(self, folder, *_, **__):
        self._files = FILES[folder]
        self.read, self.keys = self._files.get, lambda: list(self._files)

    def write(self, key, *parts):
        self._files[key] = b"".join(parts)

    def delete(self, key):
        self._files.pop(key, None)

    def sync(self):
        pass

    write_all, delete_all = Folder.write_all, Folder.delete_all


def install(monkeypatch):
    monkeypatch.setattr(snapshots, "open_store", Store)
    monkeypatch.setattr("byways.protocol.snapshots.PART_BYTES", 10_000)
    monkeypatch.setattr(pace, "MIN_SECONDS_FOR_FILES", 1.0)
    monkeypatch.setattr(pace, "MAX_ENTRIES", 12)
    monkeypatch.setattr(pace, "OVERFLOW_ENTRIES", 120)
    monkeypatch.setattr(copies, "SMALL_BYTES", 4)


def _allocate(size):
    return memoryview(bytearray(size))


def _erase(folder, names):
    for key in list(FILES[folder]):
        if names is None or name_of(key) in names:
            del FILES[folder][key]


class RepairingWorld(World):
    def __init__(self, rng, shape, slices, fanout):
        FILES.clear()
        self.scratch = "/scratch" if slices == 1 or rng.random() < 0.3 else None
        self.patient = rng.random() < 0.85
        self.memory = rng.choice([None] * 9 + [40_000])
        times = 1e9 if self.patient else 2.0, 30.0, 1e9
        policy = RepairPolicy(*times, self.scratch, _erase, self.memory, read=self._read)
        super().__init__(rng, shape, slices, rng.randint(0, 1), slices, fanout, policy)
        self._hear_outcomes()
        self.saw_trouble = self.calm = False
        """Whether every slice has been there, with nothing left to do, since the last loss."""
        self.reckless = rng.random() < 0.4
        self.doubled = 0
        """How many losses came before the copies had been made good."""
        self.lenient = True  # A replay keeps no count with the work from before its loss.

    def _hear_outcomes(self):
        self.proxy.outages.on_repair = self._note_outcome
        self._failed = set()
        """The sessions whose repairs have been reported as failed."""

    def _note_outcome(self, session, index, outcome):
        self.seen["repair failed" if outcome.failure else "repaired"] += 1
        if outcome.failure:
            self._failed.add(session)
            assert outcome.failure.code == Code.DATA_LOSS, "a repair failed with no loss"

    def _check_outcomes(self, session):
        repairs = {number: each.repairer.repair for number, each in self.proxy.sessions.items()}
        failed = self._failed | {n for n, each in repairs.items() if each and each.outcome.failure}
        # Through a published tree, a session may get the error of another's failed repair.
        if not (session.number in failed or (failed and self.seen["published"])):
            errors = (each for each in session.table.entries.values() if type(each) is Failure)
            lost = [error for error in errors if "array cannot be rebuilt" in error.message]
            assert not lost, f"no repair is said to have failed, though {lost[0].message}"

    def _read(self, folder, keys, then):
        def read():
            self.seen["read on the head"] += 1
            then(b"".join(join(key, FILES[folder].get, _allocate) for key in keys))

        self.post((folder, "read"), None, read)

    def check_loss(self, array, message):
        super().check_loss(array, message)  # No worse than without repair.
        if "--repair-timeout" in message or message.endswith(LOST_FOR_GOOD):
            assert not self.patient, "a repair did not wait"
            self.seen["given up"] += 1
        elif "copies do not fit" in message or "fell so far behind" in message:
            assert self.memory or "fit" not in message, "copies did not fit with no limit"
            self.seen["unprotected"] += 1
        elif self.saw_trouble and any(words in message for words in UNPROTECTED):
            self.seen["unprotected"] += 1
        elif "TMPDIR" in message:
            assert self.disk.written > self.disk.capacity, "an upload was lost on a sound disk"
        elif "ulimit -n" in message:  # A replay that rebuilds an object met that error itself.
            assert self.seen["no descriptors"], "descriptors ran out with no shortage"
        elif "is not tried again" in message:
            assert self.doubled >= 2, "a program was blamed without three tries"
            self.seen["blamed"] += 1
        else:
            both = "its only copy was on" in message or "would not give the same" in message
            assert both, f"a client heard of a loss: {message}"
            assert self.doubled and len(self.topology.shapes) > 1, (
                f"one loss took both copies: {message}"
            )
            self.seen["both copies"] += 1

    def _collect(self):
        super()._collect()
        for session in self.proxy.sessions.values():
            reasons = session.repairer.protector.snapshotter.unprotected.values()
            self.saw_trouble |= any("only copy" not in reason for _, reason in reasons)
            self._check_outcomes(session)
            for copy in session.repairer.protector.snapshotter.copies():
                slices = (self.proxy.fleet.host_slots[host].slice for host in copy.sizes)
                is_there = not copy.intact or all(copy.intact >> index & 1 for index in slices)
                assert is_there, "the lost part of a copy still takes from the budget"
        most = max(self.proxy.outages.budget.used.values(), default=0)
        assert most <= (self.memory or most), "a host holds more copies than its budget"

    def _tick(self):
        before = self.proxy.fleet.lost_mask
        super()._tick()
        self.losses.append(self.proxy.fleet.lost_mask & ~before)  # The slices that are given up.

    def overhear(self, instruction):
        super().overhear(instruction)
        self.seen[type(instruction).__name__] += 1

    def _obey(self, action):
        if isinstance(action, Lost):
            self.doubled += not self.calm
            self.calm = False
        super()._obey(action)

    def _note_loss(self):
        repairers = [session.repairer for session in self.proxy.sessions.values()]
        self.seen["loss during a cut"] += any(
            not each.protector.snapshotter.idle for each in repairers
        )
        self.seen["loss during a repair"] += any(each.repair for each in repairers)

    @property
    def whole(self):
        ready = self.proxy.fleet.count(State.READY) == len(self.topology.shapes)
        return ready and not any(worker.frozen for worker in self.workers.values())

    def pass_time(self):
        super().pass_time()
        self.calm |= self.whole

    def heal(self):
        for _ in range(int(TIMEOUT + TIMEOUT_MARGIN) + 1 if not self.whole else 0):
            self.pass_time()
        self.thaw()
        while self.absent:
            self.start_worker()
        for _ in range(int(TIMEOUT) + 3):
            self.pass_time()
            if self.whole:
                return
        raise AssertionError("a slice has not come back")

    def strike(self):
        if not self.reckless and not (self.calm and self.whole and not self.absent):
            return self.heal()
        self._note_loss()
        self.rng.choice([self.kill, self.kill, self.freeze, self.preempt, self.suspend])()

    def _wait_for_hand_over(self):
        self.settle()
        if self.whole:  # A client's work may wait behind that of a detached one.
            self.proxy.recovery_coordinator.tick(PATIENCE_SECONDS)
            self.settle()

    def preempt(self):
        if serving := [
            (at, w)
            for at, w in self.workers.items()
            if w.active_lease and w.active_lease.wire.host_slot
        ]:
            which, worker = self.rng.choice(serving)
            active_lease = worker.active_lease
            active_lease._report(reports.Notice())
            self._wait_for_hand_over()
            self.seen["handed over"] += active_lease._dismissed.is_set()
            assert active_lease._dismissed.is_set() or not self.calm or not self.whole, (
                "no dismissal"
            )
            self.kill(which)

    def suspend(self):
        sessions = self.proxy.sessions.values()
        if self.scratch is None or any(session.scheduler.has_state for session in sessions):
            return
        self.proxy.recovery_coordinator.suspend()
        self._wait_for_hand_over()
        if self.proxy.outages.suspension is Suspension.SAVED:
            self.seen["suspended"] += 1
            doubled = self.doubled
            while self.workers:
                self.kill()
            self.pass_time()
            self.doubled = doubled
        else:
            refused = self.proxy.outages.suspension is Suspension.NONE
            assert refused or not self.calm or not self.whole, "a suspension did not end"
            assert not refused or self.proxy.outages.refusal, "a suspension was refused in silence"
        self.proxy.recovery_coordinator.resume()


def simulate(seed, client_kind=Client):
    """Returns a count of the kinds of thing that happened."""
    rng = random.Random(seed)
    slices, fanout = rng.randint(1, 3), rng.choice([0, 0, 0, 0, 0, 2])
    shape = SliceShape(rng.randint(1, 2) + bool(fanout), rng.randint(1, 2))
    with RepairingWorld(rng, shape, slices, fanout) as world:
        _run(world, rng, client_kind)
    return world.seen


def _run(world, rng, client_kind):
    world.heal()
    clients = [client_kind(world) for _ in range(rng.randint(1, 2))]
    events = [*[world.strike] * 4, *[world.start_worker, world.pass_time] * 2]
    events += [world.reset_link, world.stall_head, world.cut_head_off]
    for _ in range(30):
        chance = rng.random()
        if chance < 0.25:
            rng.choice(events)()
        elif chance < 0.26:
            world.proxy.close(clients.pop(0).session)
            clients.append(client_kind(world))
        else:
            rng.choice(clients).act()
        for _ in range(rng.choice([0, 0, 3, 30])):
            world.step()

    for client in clients:
        client.attach()
        for handle in list(client.arrays):
            client.fetch(handle)
    if rng.random() < 0.5:  # In the middle of those fetches.
        for _ in range(rng.randrange(60)):
            world.step()
        world.strike()
    world.heal()
    assert not any(client.pending for client in clients), "a call has not ended"
    assert not any(client.session.repairer.repair for client in clients), "a repair goes on"
    check_nothing_is_left(world, clients, world.pass_time, world.pass_time)
    world.proxy.outages.sweep(600)
    assert not any(FILES.values()), "the scratch location holds files"
