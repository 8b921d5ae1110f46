"""A script that is run again and again under `--resume`, with crashes and edits in between.

A *life* is one start of the whole cluster. Only the run's storage outlasts it.
"""

import errno
import random
import types
from collections import Counter

from byways.base.topology import SliceShape
from byways.protocol import reports
from byways.protocol.snapshots import name_of
from byways.proxy.core.recovery.outages import RepairPolicy
from byways.proxy.core.resume import deferred, journal, recorder
from byways.proxy.core.resume.record import Setup
from byways.proxy.io import run_storage
from byways.worker.storage import snapshots
from offline import MemoryDisk
from simulation import repair
from simulation.repair import FILES, RepairingWorld
from simulation.scripts import ALWAYS_RUN, PURE, Reader, Script, ScriptClient
from simulation.world import World

LOCATION = "/run"
NO_LIMIT = 1 << 40


class Crash(BaseException):
    """Every process is killed at once."""


class Store(repair.Store):
    world = None

    def write(self, key, *parts):
        self.world.use_storage()
        if self.world.is_full:
            self.world.seen["full storage"] += 1
            raise OSError(errno.ENOSPC, "No space left on device")
        super().write(key, *parts)

    def delete(self, key):
        self.world.use_storage()
        super().delete(key)


def install(monkeypatch):
    for module in snapshots, run_storage:
        monkeypatch.setattr(module, "open_store", Store)
    monkeypatch.setattr(run_storage, "RunLock", lambda *_: types.SimpleNamespace(require=bool))
    monkeypatch.setattr(journal, "CHUNK_BYTES", 300)
    monkeypatch.setattr(deferred, "BATCH_OPS", 4)
    monkeypatch.setattr(deferred, "SMALL_PIECE_BYTES", 100)
    for module, name in (deferred, "MAX_BYTES"), (recorder, "MAX_VALUE_BYTES"):
        monkeypatch.setattr(module, name, getattr(module, name))  # Each seed chooses these.


class ResumingWorld(RepairingWorld):
    is_full, patient, memory, reckless, scratch = False, True, None, False, LOCATION
    operations_left = None
    """How many more files may be written or removed before a crash."""

    def __init__(self, rng, shape, slices, max_replay, past):
        Store.world, self.storage = self, run_storage.RunStorage(LOCATION)
        self.storage.read_manifest()
        self.deferred_disk = MemoryDisk()
        self.deferred_disk.frozen = False
        policy = RepairPolicy(1e9, max_replay, 1e9, LOCATION, read=self._read)
        setup = Setup(self.storage, self._aside, self.deferred_disk)
        World.__init__(self, rng, shape, slices, 0, slices, 0, policy, setup)
        self.scarcity, self.disk.capacity, self.lenient = 0, NO_LIMIT, True
        self.saw_trouble, self.calm, self.doubled = False, False, 0
        self._hear_outcomes()
        self.offered, self.names, self.numbers = past.offered, past.names, past.numbers
        hear = self.proxy.hear

        def hear_without_times(host_slot, report):  # Real times would make a seed vary.
            is_done = type(report) is reports.Done
            hear(host_slot, reports.Done(report.query, report.error) if is_done else report)

        self.proxy.hear = hear_without_times

    def use_storage(self):
        if self.operations_left is not None:
            self.operations_left -= 1
            if self.operations_left < 0:
                self.seen["crash among files"] += 1
                raise Crash

    def _aside(self, work, then):
        def attempt():
            try:
                outcome = work()
            except OSError as error:
                outcome = self.storage.failure_of(error)
            self.post((self, "storage"), None, then, outcome)

        self.post((self, "storage"), None, attempt)

    def _collect(self):
        super()._collect()
        if len(self.deferred_disk.queue) > len(self.links.get((self, "disk"), ())):
            self.post((self, "disk"), None, self.deferred_disk.step)

    def check_storage(self):
        """Once no client is left, the storage has what its manifest names, and nothing else."""
        found = {
            name_of(file)
            for folder in ("arrays", "journals")
            for file in FILES[f"{LOCATION}/byways-resume/v1/{folder}"]
        }
        needed = self.proxy.resumption.record.manifest.names()
        assert found <= needed, "the storage holds files that nothing needs"
        return found == needed


class Lives:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.seen, self.offered, self.names = Counter(), {}, set()
        self.numbers = iter(range(1000, 1 << 40))
        self.slices, self.shape = (
            rng.randint(1, 2),
            SliceShape(rng.randint(1, 2), rng.randint(1, 2)),
        )
        self.max_replay = rng.choice([0.003, 0.01, 30.0])
        self.is_plain = rng.random() < 0.35
        """Whether the script is never edited or interrupted, and all of it can be skipped."""
        kinds = PURE + ALWAYS_RUN * (not self.is_plain and rng.random() < 0.7)
        self.script, self.is_damaged = Script.random(rng, kinds), False
        if self.is_plain and len(self.script.threads) > 1:
            self.max_replay = 30.0  # Or else one thread's new calls would end the other's skipping.
        deferred.MAX_BYTES = rng.choice([NO_LIMIT, NO_LIMIT, NO_LIMIT, 40_000])
        recorder.MAX_VALUE_BYTES = NO_LIMIT if self.is_plain else rng.choice([NO_LIMIT, 100])
        FILES.clear()

    def run(self):
        for _ in range(4):
            self.live(may_crash=True)
            if not self.is_plain:
                self.disturb()
        self.live(may_crash=False)
        if self.is_plain:
            assert not self.live(may_crash=False).computed, "a finished run was computed again"
        return self.seen

    def disturb(self):
        rng = self.rng
        if rng.random() < 0.6:
            self.script.edit(rng)
            self.seen["edit"] += 1
        files = [(folder, name) for folder in FILES.values() for name in folder]
        if files and rng.random() < 0.2:
            folder, name = rng.choice(files)
            data = folder.pop(name)
            if damaged := rng.choice([None, data[:-1], data[:-1] + bytes([data[-1] ^ 1])]):
                folder[name] = damaged
            self.is_damaged = True
            self.names.clear()
            self.seen["damage"] += 1

    def live(self, may_crash):
        with ResumingWorld(self.rng, self.shape, self.slices, self.max_replay, self) as world:
            totals = world.proxy.resumption.totals
            try:
                self._serve(world, may_crash)
            except Crash:
                world.seen["crash"] += 1
        self.seen += world.seen
        self.seen.update(skipped=totals.skipped, recomputed=totals.recomputed)
        return totals

    def _serve(self, world, may_crash):
        rng = self.rng
        world.heal()
        if self.names:
            reader = Reader(world)
            world.settle()
            assert reader.arrays and not reader.pending, "a published array is gone"
            world.proxy.close(reader.session)
            world.seen["published before a crash"] += 1
        if may_crash and rng.random() < 0.3:
            world.operations_left = rng.randrange(40)
        while not self._run_client(world, may_crash):
            pass
        world.is_full = False
        world.heal()
        world.pass_time()
        for _ in range(2):
            world.proxy.resumption.tick(600)
            world.settle()
        assert world.proxy.resumption.idle, "a last snapshot has not ended"
        assert world.check_storage() or self.is_damaged, "the manifest names a missing file"
        assert not world.deferred_disk.files, "deferred ops are left on disk"
        spill_buffer = world.proxy.spill_buffer
        assert not (spill_buffer.in_memory or spill_buffer.on_disk), "the spill buffer holds bytes"
        if not world.proxy.published.trees:
            leases = [worker.active_lease for worker in world.workers.values()]
            assert all(each.holds_nothing() for each in leases if each), "a client left something"

    def _run_client(self, world, may_crash):
        """Returns whether the life is over. Otherwise another client starts in the same cluster."""
        rng, resumption = self.rng, world.proxy.resumption
        world.settle()
        saved = sum(track.calls for track in resumption.record.manifest.tracks.values())
        totals, is_alone = resumption.totals, not resumption.leaving
        skipped, recomputed = totals.skipped, totals.recomputed
        client, fate = ScriptClient(world, self.script), None
        for _ in range(3000):
            for _ in range(rng.choice([1, 3, 30])):
                is_busy = world.step()
            chance = rng.random()
            if client.has_finished or client.error or fate:
                break
            if chance < 0.02 and may_crash:
                fate = rng.choice(
                    ["crash", "crash", "killed", *["interrupted"] * (not self.is_plain)]
                )
            elif chance < 0.035 and not world.is_full:
                world.strike()
            elif chance < 0.04 and may_crash and not self.is_plain and world.calm:
                world.is_full = True
                world.names = set()  # What is published from now on may not be stored.
                self.names.clear()
            elif chance < 0.12:
                world.proxy.tick(1.0)
            elif not is_busy:
                world.pass_time() if world.whole else world.heal()
        else:
            raise AssertionError("a call has not ended")
        # A call after the snapshot is skipped too if it repeats an earlier one.
        repeats = max(totals.skipped - skipped - saved, 0)
        if self.is_plain and is_alone:
            assert totals.recomputed - recomputed <= repeats, (
                "a skipped call was computed after all"
            )
        if fate == "crash":
            raise Crash
        if client.error:
            assert deferred.MAX_BYTES < NO_LIMIT, f"deferred ops were dropped: {client.error}"
            assert not self.is_plain, f"a dropped op was needed: {client.error}"
            world.seen["dropped"] += 1
        elif client.has_finished and self.is_plain and is_alone:
            assert totals.skipped - skipped >= saved, "a saved call was computed"
        elif fate == "interrupted":
            client.is_ending = True
            client.session.interrupt()
            client.is_ending = False
        world.seen[fate or "finished"] += 1
        client.end(tidy=fate != "killed")
        if may_crash and rng.random() < 0.3:
            for _ in range(rng.randrange(60)):
                world.step()
            if rng.random() < 0.5:
                raise Crash
            return False
        return True


def simulate(seed, _=None):
    """Returns a count of the kinds of thing that happened."""
    return Lives(seed).run()
