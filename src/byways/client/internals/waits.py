"""Raises an error, instead of deadlocking, when a host callback waits for its own devices.

Those devices are waiting for the callback. Only the client knows which thread is waiting for an
array. It cannot know whether that array depends on the callback, so it limits the time of the wait.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from byways.base.errors import Code, refusal
from byways.client.internals.backends import channels, private

LIMIT_VARIABLE = "BYWAYS_CALLBACK_WAIT_SECONDS"
_DEFAULT_SECONDS = 10.0
_LONGEST_PAUSE = 0.02


class _Thread(threading.local):
    held: Collection[int] = ()
    """While this thread runs a host callback, the ids of the devices that are waiting for it."""


_thread = _Thread()


@contextlib.contextmanager
def holding(devices: Collection[int]) -> Iterator[None]:
    _thread.held = devices
    try:
        yield
    finally:
        _thread.held = ()


def in_callback() -> bool:
    return bool(_thread.held)


def limiting_waits() -> Callable[[], None]:
    """Return a function that patches JAX to limit how long a host callback waits for an array.

    Call that function once a program has host callbacks, so that others pay nothing.
    """
    kind, client = private("array").ArrayImpl, private("lib").xla_client
    read, wait, wait_for_all = (
        kind._value.fget,
        kind.block_until_ready,
        client.batched_block_until_ready,
    )

    def limited(stock: Callable[[Any], Any], several: bool = False) -> Callable[[Any], Any]:
        def call(subject: Any) -> Any:
            if _thread.held:
                _wait(subject if several else [subject])
            return stock(subject)

        return call

    @functools.cache
    def install() -> None:
        kind._value, kind.block_until_ready = property(limited(read)), limited(wait)
        client.batched_block_until_ready = limited(wait_for_all, several=True)

    return install


def _is_held(device: Any) -> bool:
    return device.id in _thread.held and device.client in channels


def _wait(arrays: Iterable[Any]) -> None:
    for array in arrays:
        if array.is_deleted() or not any(map(_is_held, array.sharding.device_set)):
            continue
        limit, start = _limit(), time.monotonic()
        while not array.is_ready():
            waited = time.monotonic() - start
            if waited > limit:
                raise refusal(
                    f"a host callback waited {limit:g} s for an array on the devices that are "
                    "waiting for that callback. Compute on its arguments or on other devices, as "
                    "in np.asarray(w) * 2 instead of w * 2. If the array is only slow, raise "
                    f"{LIMIT_VARIABLE}",
                    Code.FAILED_PRECONDITION,
                )
            time.sleep(min(waited / 4, _LONGEST_PAUSE))


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_SECONDS)
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise refusal(f"{LIMIT_VARIABLE} is {text!r}: give a positive number of seconds")
