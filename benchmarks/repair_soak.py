"""A program that knows nothing of faults, through random ones, under the default repair.

    python benchmarks/repair_soak.py --faults 500

It has a colocated Grain loader, a host callback in each step, and Orbax saves. Its losses must be
those of a run without faults, bit for bit. No batch may be read twice, and no callback run twice.
Cutting the head off takes root and iptables, which this uses in a network namespace of its own.
"""

import itertools
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time

_IN_NAMESPACE = "BYWAYS_SOAK_IN_NAMESPACE"
if __name__ == "__main__" and _IN_NAMESPACE not in os.environ:
    os.environ[_IN_NAMESPACE] = "1"
    inside = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", ["unshare", "--net", "sh", "-c", inside, "sh", *sys.orig_argv])
os.environ["ENABLE_PATHWAYS_PERSISTENCE"] = "1"

# ruff: noqa: E402 (the variables above must be set first)
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pathwaysutils
import psutil
from jax.experimental import io_callback
from jax.experimental.colocated_python import colocated_python_class

import byways
import soak
from soak import STEPS, Soak, resets

WIDTH, SAVE_EVERY = 32, 10
STEP_SECONDS = 0.05
"""A pause in each step, which leaves the machine's cores to the recovery."""


@colocated_python_class
class Loader:
    """Each host reads its own shuffled rows, the same in every epoch, and numbers them."""

    def __init__(self):
        import grain

        seed = jax.process_index()
        rows = np.random.default_rng(seed).normal(size=(STEPS, WIDTH)).astype("f")
        epoch = list(grain.MapDataset.source(rows).shuffle(seed))
        self.dataset = grain.MapDataset.source(epoch).repeat().map_with_index(lambda *pair: pair)
        self.iterator = iter(self.dataset.to_iter_dataset(grain.ReadOptions(0, 0)))

    def next(self, like):
        number, row = next(self.iterator)
        values = np.append(row, np.float32(number))[None]
        return jax.make_array_from_callback(like.shape, like.sharding, lambda _: values)


def iptables(*words):
    subprocess.run(["iptables", *map(str, words)], check=True)


class RepairSoak(Soak):
    faults = {f: n for f, n in soak.FAULTS.items() if "manager" not in f} | {"cut the head off": 1}
    tolerance = 0

    def strike(self, fault):
        if fault != "cut the head off":
            return super().strike(fault)
        links = resets.links_of(self.cluster)
        for pids, ports in links["proxy-worker"], links["worker-manager"]:
            for pid in pids:
                for each in psutil.Process(pid).net_connections("tcp"):
                    if each.raddr and each.raddr.port in ports:
                        for end in "--sport", "--dport":
                            iptables("-A", "INPUT", "-p", "tcp", end, each.laddr.port, "-j", "DROP")
            for port in ports:
                iptables("-A", "INPUT", "-p", "tcp", "--syn", "--dport", port, "-j", "DROP")
        time.sleep(1)
        steps = self.steps
        time.sleep(self.options.worker_timeout + 3)
        assert self.steps == steps, "the head still reached its workers"
        iptables("-F", "INPUT")
        return []

    def whole(self, victims):
        """Whether the repair is over. The next fault may come while copies are still being made."""
        repair = self.cluster.status()["repair"]
        busy = repair["under_way"] or repair["waiting"] or repair["trouble"]
        return super().whole(victims) and not busy

    def run(self):
        byways.connect()
        pathwaysutils.initialize()
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
        whole, split = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
        like = jax.device_put(np.zeros((mesh.size, WIDTH + 1), "f"), split)
        read = Loader().next.specialize(out_specs_fn=lambda like: like)
        calls = itertools.count()

        def count_call(_):
            return np.int32(next(calls))

        def loss_of(weights, rows):
            return jnp.mean((jnp.tanh(rows @ weights) - jnp.roll(rows, 1, axis=1)) ** 2)

        @jax.jit(donate_argnums=0, out_shardings=whole)
        def train(weights, batch):
            loss, gradient = jax.value_and_grad(loss_of)(weights, batch[:, :WIDTH])
            return (
                weights - gradient,
                loss,
                batch[:, WIDTH],
                io_callback(count_call, np.int32(0), loss),
            )

        threading.Thread(target=self.run_injector, daemon=True).start()
        saver = ocp.StandardCheckpointer()
        with tempfile.TemporaryDirectory() as folder:
            for number in itertools.takewhile(lambda _: not self.finished, itertools.count()):
                if not (step := number % STEPS):
                    weights = jax.device_put(np.eye(WIDTH, dtype="f"), whole)
                weights, *results = train(weights, read(like))
                loss, batches, call = jax.device_get(results)
                assert set(batches) == {number}, f"step {number} got the batches {batches}"
                assert call == number, f"step {number} got the result of callback {call}"
                if step % SAVE_EVERY == SAVE_EVERY - 1:
                    saver.save(path := f"{folder}/{number}", {"weights": weights})
                    saver.wait_until_finished()
                    weights = saver.restore(path, {"weights": weights})["weights"]
                    shutil.rmtree(f"{folder}/{number - STEPS}", ignore_errors=True)
                self.report(step, float(loss), self.options.slices)
                time.sleep(STEP_SECONDS)
        repairs, losses = self.cluster.status()["repair"]["repairs"], sum(self.losses())
        print(f"\n{losses} slices were lost, in {repairs} repairs")


if __name__ == "__main__":
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns at every save.
    soak.run(RepairSoak, soak.parse(__doc__, RepairSoak, hosts=1))
