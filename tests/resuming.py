"""Runs programs again and again against a cluster with `--resume`."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

from byways.client.environment import pointed_at
from support import end_sessions, sharded, wait_until

MODULUS = 10007


@dataclasses.dataclass
class Outcome:
    result: object
    skipped: int
    recomputed: int
    computed: int
    status: dict

    @property
    def counts(self):
        return self.skipped, self.recomputed, self.computed


def wait_until_saved(cluster):
    wait_until(lambda: not cluster.status()["resume"]["saving"], "the run to be saved")


def run(cluster, program, *arguments, plugin=False, **options):
    """Runs `program` as a new client, which then leaves."""
    before = cluster.status()["resume"]
    try:
        with pointed_at(cluster.env | {"BYWAYS_PLUGIN": str(int(plugin))}):
            result = program(*arguments, **options)
    finally:
        end_sessions(cluster)  # JAX may keep an old backend.
        wait_until_saved(cluster)
    status = cluster.status()["resume"]
    counts = (status[name] - before[name] for name in ("skipped", "recomputed", "computed"))
    return Outcome(result, *counts, status)


def update(state, batch, rate):
    """In integers, so that NumPy gives the same bits."""
    weights = (state["weights"] * rate + batch + batch.sum()) % MODULUS
    return {"weights": weights, "step": state["step"] + 1}, weights.sum()


def batch_at(step, width, odd_step=None):
    return np.arange(width, dtype=np.int32) * step + (step == odd_step)


def train(steps=12, rate=3, seed=0, width=8, odd_step=None, after=None, on=None, each=None):
    """Returns the losses, and what `after` makes of the last weights. `on=np` uses no device."""
    state = {"weights": np.arange(seed, seed + width, dtype=np.int32), "step": np.int32(0)}

    def step(state, batch):
        return update(state, batch, rate)

    def put(batch):
        return batch if on is np else jax.device_put(batch, rows)

    if on is not np:
        rows = sharded(on or jax.devices(), "x")
        state = jax.device_put(state, {"weights": rows, "step": sharded(on or jax.devices())})
        step = jax.jit(step, donate_argnums=0)
    losses = []
    for index in range(steps):
        state, loss = step(state, put(batch_at(index, width, odd_step)))
        losses.append(int(loss))
        if each is not None:
            each(index, state)
    return losses, None if after is None else np.asarray(after(state["weights"])).tolist()


def check(cluster, plugin=False, **settings):
    """Trains on the cluster, and compares with NumPy."""
    outcome = run(cluster, train, plugin=plugin, **settings)
    assert outcome.result == train(**settings | {"on": np, "each": None})
    return outcome


def files_in(location, folder):
    return sorted(Path(location, "byways-resume/v1", folder).iterdir())
