"""A decoding loop, and counts of what takes the plugin's transfer connections."""

import jax
import numpy as np

from byways.client.internals import programs
from byways.client.internals.backends import channels
from byways.client.transfers import Receiver, Transfers
from support import (
    sharded,
)


def count_transfers(monkeypatch):
    """Loads every program at its first use, and counts what takes the plugin's connections."""
    counts = dict.fromkeys(("send_small", "sending", "read", "receiver"), 0)

    def count(kind, name):
        stock = getattr(kind, name)

        def counted(*arguments):
            result = stock(*arguments)
            counts[name] += 1
            return result

        monkeypatch.setattr(kind, name, counted)

    monkeypatch.setenv("BYWAYS_PLUGIN", "1")
    monkeypatch.setattr(programs, "WORTH_LOADING", 0)
    for name in counts:
        count(Receiver if name == "read" else Transfers, name)
    return counts


def pushes(seen):
    return seen["read"] - seen["receiver"]


def transfers():
    return channels[jax.devices()[0].client].transfers


def decoder(devices):
    """A step from a state on the devices and a token on the host to the next of each."""
    rows, whole = sharded(devices, "x"), sharded(devices)
    step = jax.jit(
        lambda state, token: (state + token, (state.sum() + 3 * token + 1) % 101),
        in_shardings=(rows, whole),
        out_shardings=(rows, whole),
        donate_argnums=0,
    )
    return step, jax.device_put(np.zeros(len(devices), np.int32), rows)


def decode(devices, steps, before_step=lambda _: None, is_fetched=lambda _: True):
    (step, state), token, total = decoder(devices), 0, 0
    for number in range(steps):
        before_step(number)
        state, result = step(state, np.int32(token))
        token, total = (total * len(devices) + 3 * token + 1) % 101, total + token
        assert not is_fetched(number) or int(result) == token
    assert np.asarray(state).tolist() == [total] * len(devices)
