"""A program is compiled and tuned on one worker of each kind, and `--scratch` keeps the result."""

import hashlib
import random
import re
import sys
from collections import Counter

import jax
import msgspec
import numpy as np
import pytest

from byways.client.environment import pointed_at
from byways.compiler.cache import FOLDER, Build, ProgramCache
from byways.protocol.builds import SeekBuild, ShareBuild
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.services import builds
from roles import Roles
from support import per_device

X = np.arange(2, dtype=np.float32)


def compilations(logs):
    return Counter(name for log in logs for name in re.findall(r"compiled and tuned (\w+)", log))


def work():
    """One program on each of two devices, and one on both."""

    def alone(x):
        return x * 3

    results = [jax.jit(alone)(jax.device_put(X, device)) for device in jax.devices()]
    results.append(per_device(lambda x: x * 3, jax.devices())(X))
    np.testing.assert_array_equal(results, [3 * X] * len(results))


@pytest.mark.gpu
def test_one_worker_compiles_and_a_later_cluster_does_not(start_gpus, tmp_path):
    def run():
        for log in tmp_path.glob("*.log"):
            log.unlink()
        cluster = start_gpus(2, 1, 1, share=True, scratch=str(tmp_path / "scratch"), activate=False)
        with pointed_at(cluster.env):
            work()
        cluster.stop()
        return compilations(log.read_text() for log in tmp_path.glob("worker-*.log"))

    first = run()
    assert first["jit_alone"] == 1 and list(first.values()) == [1, 1]
    cache = ProgramCache(str(tmp_path / "scratch"), 1 << 30)
    kept = [path.read_bytes()[32:] for path in (tmp_path / "scratch" / FOLDER).glob("programs/*")]
    keys = [fields[1] for fields in map(msgspec.msgpack.decode, kept) if fields[0] == 1]
    assert len(keys) == 2
    cache.put(Build(1, keys[0], b"another driver's"))
    assert len(run()) == 1  # Only the one that does not load, which is then replaced.
    assert cache.get(keys[0], Build).executable != b"another driver's"


@pytest.mark.slow
@pytest.mark.pretend_gpus
def test_each_kind_of_gpu_has_its_own_build_and_a_replacement_compiles_nothing(processes):
    roles = Roles(processes)
    roles.manager()

    def worker(index, mebibytes):
        """Each has its GPU at another place on the bus, which must not make it another kind."""
        gpu = {"CUDA_VISIBLE_DEVICES": str(index), "PRETEND_GPU_MIB": str(mebibytes)}
        return roles.worker(index, "--platform=cuda", env=gpu)

    workers = [worker(index, mebibytes) for index, mebibytes in enumerate([256, 256, 512])]
    proxy = roles.proxy("--platform=cuda", "--slices=3", "--elastic-slices=1")
    proxy.wait_for_states("ready", "ready", "ready")
    script = """
    for device in jax.devices():
        assert int(-jax.device_put(2, device)) == -2
    """
    processes.client(proxy.env, script).finish()
    assert [compilations([each.output]).total() for each in workers] in ([1, 0, 1], [0, 1, 1])
    workers[2].kill()
    replacement = worker(2, 512)
    replacement.wait_for("serving as")
    proxy.wait_for_states("ready", "ready", "ready")
    processes.client(proxy.env, script).finish()
    assert not compilations([replacement.output])


def test_the_clients_cache_folders_stay_behind_and_a_chosen_one_does_not(processes):
    script = """
from byways.platforms.cuda import platform as cuda
from byways.protocol.programs import Source
import jax
from jax._src import compiler

def folders(options):
    flags = options.executable_build_options.debug_options
    return flags.xla_gpu_per_fusion_autotune_cache_dir, flags.xla_gpu_kernel_cache_file

def on_a_worker(options):
    source = Source(b"", options.SerializeAsString(), 1, 1)
    return folders(cuda.CudaWorld.options(source, jax.devices()[:1]))

jax.config.update("jax_compilation_cache_dir", "/home/client/cache")
jax.config.update("jax_persistent_cache_enable_xla_caches", "all")
options = compiler.get_compile_options(1, 1)
assert all(folder.startswith("/home/client/cache") for folder in folders(options))
assert on_a_worker(options) == ("", "")
options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir = "/shared"
assert on_a_worker(options) == ("/shared", "")
"""
    processes.start(sys.executable, "-c", script).finish()


class ModelWorker:
    """Follows `worker/services/builds.py`, one message at a time."""

    def __init__(self, world, key):
        self.world, self.key, self.got = world, key, None
        self.host_slot = HostSlot(0, 0, 0, 0, self)
        self.send(SeekBuild(1, key, volunteer=False))

    def send(self, request, *payload):
        step = self.world.builds.share if payload else self.world.builds.seek
        self.world.pending.append(
            lambda: self.host_slot.lost or step(self.host_slot, request, *payload)
        )

    def carry(self, answer, payload):
        assert self.got is None
        if payload or answer.ticket == 3:
            self.got = payload or self.made
        elif answer.ticket == 1:
            self.send(SeekBuild(2, self.key, volunteer=True))
        else:
            self.world.makers[self.key].append(self)
            self.made = b"" if self.key in self.world.failing else self.key.encode()
            self.send(ShareBuild(3, self.key, "model"), self.made)


class ModelWorld:
    def __init__(self, keys):
        self.builds, self.pending, self.stored = builds.Builds(self), [], {}
        self.makers, self.failing = {key: [] for key in keys}, keys[:1]

    def find_build(self, key, then):
        self.pending.append(lambda: then(self.stored.get(key, b"")))

    def keep_build(self, key, executable, then):
        self.stored[key] = executable
        self.pending.append(lambda: then(b""))


@pytest.mark.parametrize("seed", range(3))
def test_in_any_order_each_build_is_made_once_and_nobody_is_left_waiting(seed, monkeypatch):
    monkeypatch.setattr(builds, "MEMORY_BYTES", 100)
    rng, keys = random.Random(seed), [hashlib.sha256(bytes(n)).hexdigest() for n in range(4)]
    replaced = 0
    for _ in range(200):
        world, workers = ModelWorld(keys), []
        while len(workers) < 20 or world.pending:
            if len(workers) < 20 and rng.random() < 0.4:
                workers.append(ModelWorker(world, rng.choice(keys)))
            elif workers and rng.random() < 0.1:
                rng.choice(workers).host_slot.lost = True
                world.builds.forget_lost()
            elif world.pending:
                world.pending.pop(rng.randrange(len(world.pending)))()
        for worker in workers:
            wanted = b"" if worker.key in world.failing else worker.key.encode()
            assert worker.host_slot.lost or worker.got == wanted
        for key in keys[1:]:
            assert all(maker.host_slot.lost for maker in world.makers[key][:-1])
            replaced += len(world.makers[key]) > 1
    assert replaced
