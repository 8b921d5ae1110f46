"""Keeps a failed save out of the steps that an Orbax checkpoint manager lists.

Orbax lists a step as soon as its save begins, and takes it back only when someone waits for the
save. A program that recovers from a lost slice asks for the latest step first.
"""

import functools
import logging
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from byways.base.errors import Code
from byways.client.internals.backends import channels

logger = logging.getLogger(__name__)

_witnesses: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
"""For each checkpoint manager, a one-byte array ("witness") on every slice of its last save.

A witness is lost with its slice, which shows that the save has failed without waiting for it.
"""
_beginning: dict[Any, list[Any]] = {}
"""For each checkpoint manager now inside `save`, the one-byte arrays that `watch` has made.

This is not thread-local, since Orbax's array handlers may run on other threads.
"""


def watch(arrays: Sequence[Any]) -> None:
    """Put a one-byte array on each slice of `arrays`, to detect a lost slice during their save.

    This raises if one of the arrays has failed, as a save through the client would.
    """
    shardings = {array.sharding for array in arrays}
    devices = {d.slice_index: d for sharding in shardings for d in sharding.device_set}
    witnesses = [jax.device_put(np.uint8(0), device) for device in devices.values()]
    jax.block_until_ready([*witnesses, *arrays])  # type: ignore[no-untyped-call]
    for each in list(_beginning.values()):
        each += witnesses


def _any_lost(witnesses: list[Any]) -> bool:
    try:
        # The client remembers that a single array was ready, but asks again about several.
        jax.block_until_ready(witnesses * 2)  # type: ignore[no-untyped-call]
    except jax.errors.JaxRuntimeError:
        return True
    return False


def _forget_failed(manager: Any, wait: bool = False) -> None:
    """Take the last save's step out of the manager's list, if that save has failed.

    Only with `wait` does this wait for a save that can still succeed. A failed save's error is left
    for whoever waits for that save.
    """
    witnesses, saving = _witnesses.get(manager), manager._finalize_thread.get()
    if witnesses is None or saving in (None, threading.current_thread()):
        return
    if saving.is_alive() and not (wait or _any_lost(witnesses)):
        return
    threading.Thread.join(saving)
    if _witnesses.pop(manager, None) is not None and saving.exception is not None:
        manager._checkpoints.set(manager._prior_checkpoints)


def _before_restoring(manager: Any, step: int | None) -> None:
    if not channels or (saving := manager._finalize_thread.get()) is None:
        return
    _forget_failed(manager, wait=step in (None, saving.step()))
    if f"{Code.DATA_LOSS.name}:" in str(saving.exception):
        try:
            manager.wait_until_finished()  # Or the next save would raise this old error.
        except jax.errors.JaxRuntimeError:
            if step == saving.step():
                raise
            logger.warning("byways: step %d was not saved, because a slice was lost", saving.step())


def patch_manager(module: Any) -> None:
    kind = module.CheckpointManager
    stock_save, stock_restore, _ = kind.save, kind.restore, module._FinalizeThread.exception
    listings = {name: getattr(kind, name) for name in ("all_steps", "latest_step", "best_step")}

    @functools.wraps(stock_save)
    def save(manager: Any, *args: Any, **kwargs: Any) -> Any:
        if not channels:
            return stock_save(manager, *args, **kwargs)
        witnesses = _beginning[manager] = []
        try:
            if began := stock_save(manager, *args, **kwargs):
                _witnesses[manager] = witnesses
            return began
        except jax.errors.JaxRuntimeError:
            # Otherwise a policy that saves whenever no save is under way never would again.
            manager._save_progress_tracker.set(False)
            raise
        finally:
            _beginning.pop(manager, None)

    @functools.wraps(stock_restore)
    def restore(manager: Any, step: int | None, *args: Any, **kwargs: Any) -> Any:
        _before_restoring(manager, step)
        return stock_restore(manager, step, *args, **kwargs)

    def listing(stock: Any) -> Any:
        @functools.wraps(stock)
        def method(manager: Any, *args: Any, **kwargs: Any) -> Any:
            # Skip Orbax's own calls: it asks at every step, and waits for one save before the next.
            if not sys._getframe(1).f_globals.get("__name__", "").startswith("orbax."):
                _forget_failed(manager)
            return stock(manager, *args, **kwargs)

        return method

    kind.save, kind.restore = save, restore
    for name, stock in listings.items():
        setattr(kind, name, listing(stock))


def patch_checkpointer(module: Any) -> None:
    """Patch Orbax's v1 `Checkpointer` so that it neither lists nor restores a failed save's step.

    It needs a patch of its own, since it bypasses the patched methods of its checkpoint manager.
    """
    kind = module.Checkpointer
    stock_list, stock_load = kind.checkpoints.fget, kind.load_checkpointables

    def checkpoints(checkpointer: Any) -> Any:
        _forget_failed(checkpointer._manager)
        return stock_list(checkpointer)

    @functools.wraps(stock_load)
    def load(checkpointer: Any, step: Any = None, *args: Any, **kwargs: Any) -> Any:
        _before_restoring(checkpointer._manager, getattr(step, "step", step))
        return stock_load(checkpointer, step, *args, **kwargs)

    kind.checkpoints, kind.load_checkpointables = (
        property(checkpoints, doc=stock_list.__doc__),
        load,
    )
