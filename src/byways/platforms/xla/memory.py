"""Shards in an accelerator's own memory, and the copies to it, from it and within it.

XLA would donate a buffer even if another holder still needs it. So each holder has a `Share` of its
own, and a program that is to donate a buffer with other shares gets a copy.
"""

import contextlib
import functools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import lax
from jax.experimental.layout import Format
from jaxlib import _jax

from byways.base.shapes import Box, Shape
from byways.platforms import AnyShard, Shard, raw_dtype

DEVICE, PINNED = "device", "pinned_host"
# Slices and pastes wait behind the device's programs, so many chunks are queued to use each gap
# between two programs.
_CUTS_AHEAD = 16
_PASTES_BEHIND = 8
_READS_AHEAD = 3
# Before jax 0.12, programs misread the copy of an array that is not row-major.
_COPIES_KEEP_LAYOUT = jax.__version_info__ >= (0, 12)
launching: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
"""The context manager to hold around every launch. The platform sets it to `World.launching`."""


@functools.cache
def sharding_on(device: Any, memory: str = DEVICE) -> Any:
    single: Any = jax.sharding.make_single_device_sharding
    return single(device, memory_kind=memory)


def _starts(box: Box) -> Shard:
    return np.array([start for start, _ in box], np.int64)


@functools.partial(jax.jit, static_argnums=2)
def _slice(array: Any, starts: Any, shape: Shape) -> Any:
    return lax.dynamic_slice(array, list(starts), shape, allow_negative_indices=False)


@functools.partial(jax.jit, donate_argnums=0)
def _paste(array: Any, piece: Any, starts: Any) -> tuple[Any, Any]:
    """Write `piece` into `array`, which is donated, at the offsets `starts`.

    Returns the new array and a small marker. The caller can wait for the marker even after the next
    paste has donated the new array.
    """
    pasted = lax.dynamic_update_slice(array, piece, list(starts), allow_negative_indices=False)
    return pasted, starts + 1


@functools.partial(jax.jit, static_argnums=2)
def _begin(piece: Any, starts: Any, shape: Shape) -> Any:
    blank = lax.full(shape, 0, piece.dtype)
    return lax.dynamic_update_slice(blank, piece, list(starts), allow_negative_indices=False)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _reinterpret(
    array: Any, source_order: Shape | None, dtype: str, shape: Shape, order: Shape | None
) -> Any:
    laid_out = array if source_order is None else array.transpose(source_order)
    flat = laid_out.reshape(-1).view(np.dtype(dtype))
    if order is None:
        return flat.reshape(shape)
    return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


@jax.jit
def _in_default_layout(array: Any) -> Any:
    return array


def copy_to(array: Any, sharding: Any, may_alias: bool = True) -> Any:
    """Copy `array` to any device or memory of this host, and keep its layout."""
    layout = None if _COPIES_KEEP_LAYOUT else array.format.layout
    if layout is None or layout.major_to_minor == tuple(range(array.ndim)):
        return jax.device_put(array, sharding, may_alias=may_alias)
    with launching():
        plain = jax.device_put(_in_default_layout(array), sharding, may_alias=may_alias)
        return jax.device_put(plain, Format(layout, sharding))


def _in_device_memory(array: Any) -> Any:
    if array.sharding.memory_kind != PINNED:
        return array
    return copy_to(array, array.sharding.with_memory_kind(DEVICE))


def _cut(array: Any, box: Box | None) -> Any:
    shape = tuple(stop - start for start, stop in box or ())
    if not box or shape == array.shape:
        return array.clone()  # JAX caches a host copy on the object that was read.
    array = _in_device_memory(array)
    with launching():
        return _slice(array, _starts(box), shape)


def _read(array: Any) -> Shard:
    values, copied = array._single_device_array_to_np_array_did_copy()
    # A view of pinned memory would keep the buffer from being donated.
    return cast(Shard, (values if copied else values.copy()).view(raw_dtype(values.itemsize)))


def raise_if_failed(array: Any) -> None:
    """Raise the error of an array that has already failed, as after a failed allocation."""
    if array.is_ready():
        array.block_until_ready()


def _wait(array: Any) -> None:
    try:
        array.block_until_ready()
    except RuntimeError:
        if not array.is_deleted():  # A deleted array was donated, which is no error.
            raise


class _Buffer:
    def __init__(self, array: Any) -> None:
        self.array = array
        self.shares: weakref.WeakSet[Share] = weakref.WeakSet()
        self.readings: weakref.WeakSet[_Reading] = weakref.WeakSet()


class _Reading:
    """A deferred copy to the host, made by its reader or before a donation, whichever is first."""

    def __init__(self, array: Any, box: Box | None) -> None:
        self._array, self._box, self._lock = array, box, threading.Lock()
        self._outcome: Shard | Exception | None = None

    def complete(self) -> None:
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = _read(_cut(self._array, self._box))
                except Exception as error:
                    self._outcome = error.with_traceback(None)
                self._array = None

    def __call__(self) -> Shard:
        self.complete()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return cast(Shard, self._outcome)


class Share:
    """One holder's reference to a device buffer. It implements `DeviceShard`."""

    def __init__(self, buffer: _Buffer, device: int) -> None:
        self.buffer, self.device = buffer, device
        self.shape: Shape = buffer.array.shape
        self.itemsize: int = buffer.array.dtype.itemsize
        self.nbytes = math.prod(self.shape) * self.itemsize
        buffer.shares.add(self)

    @classmethod
    def of(cls, array: Any, device: int) -> "Share":
        return cls(_Buffer(array), device)

    def replace(self, array: Any) -> None:
        """Point this share at `array`, which has the same values in another layout or memory."""
        old, new = self.buffer, _Buffer(array)
        new.shares.add(self)
        self.buffer = new
        old.shares.discard(self)

    def share(self) -> "Share":
        return Share(self.buffer, self.device)

    def pending(self) -> Callable[[], None] | None:
        array = self.buffer.array
        return None if array.is_deleted() or array.is_ready() else functools.partial(_wait, array)

    def to_host(self, box: Box | None = None) -> Callable[[], Shard]:
        buffer = self.buffer
        buffer.readings.add(reading := _Reading(buffer.array, box))
        return reading

    def stream(self, boxes: Iterable[Box]) -> Iterator[Shard]:
        array, waiting = _in_device_memory(self.buffer.array), iter(boxes)
        cuts: deque[Any] = deque()
        reads: deque[Any] = deque()
        while True:
            while len(cuts) < _CUTS_AHEAD and (box := next(waiting, None)) is not None:
                cuts.append(_cut(array, box))
            while cuts and len(reads) < _READS_AHEAD:
                reads.append(cuts.popleft())
                reads[-1]._copy_single_device_array_to_host_async()
            if not reads:
                return
            yield _read(reads.popleft())

    def reinterpret(
        self, source_order: Shape | None, dtype: str, shape: Shape, order: Shape | None
    ) -> "Share":
        array = _in_device_memory(self.buffer.array)
        with launching():
            return Share.of(_reinterpret(array, source_order, dtype, shape, order), self.device)


@functools.cache
def _zeros_on(sharding: Any) -> Any:
    return jax.jit(jax.numpy.zeros, static_argnums=(0, 1), out_shardings=sharding)


class DeviceDraft:
    """A shard that is being assembled on a device. It implements `Draft`."""

    def __init__(self, device: Any, index: int, dtype: str, shape: Shape) -> None:
        self._device, self._index, self._dtype, self._shape = device, index, np.dtype(dtype), shape
        self._array: Any = None
        self._pastes: deque[Any] = deque()

    def write(self, source: AnyShard, box: Box | None, into: Box | None) -> None:
        sharding = sharding_on(self._device)
        if isinstance(source, np.ndarray):
            aval, values = jax.core.ShapedArray(source.shape, self._dtype), source.view(self._dtype)
            piece = _jax.batched_device_put(
                aval, sharding, [values], [self._device], enable_x64=True
            )
        else:
            piece = _cut(cast(Share, source).buffer.array, box)
            alias = piece.shape == source.shape and piece.sharding == sharding
            piece = copy_to(piece, sharding, may_alias=not alias)
        if not into or piece.shape == self._shape:
            self._array = piece
        elif self._array is None:
            with launching():
                self._array = _begin(piece, _starts(into), self._shape)
        else:
            with launching():
                self._array, mark = _paste(self._array, piece, _starts(into))
            self._pastes.append(mark)
            if len(self._pastes) > _PASTES_BEHIND:
                self._pastes.popleft().block_until_ready()

    def finish(self) -> Share:
        array, self._array = self._array, None
        if array is None:
            with launching():
                array = _zeros_on(sharding_on(self._device))(self._shape, self._dtype)
        return Share.of(array, self._index)


class Resident:
    """A program's argument or result in accelerator memory.

    Once its shards have other holders, it keeps a `Share` of each, so that a donation can tell
    which buffers to copy first.
    """

    __slots__ = ("_shares", "array")
    _sharing = threading.Lock()

    def __init__(self, array: Any, shares: Sequence[Share] | None = None) -> None:
        self.array, self._shares = array, shares

    def share(self, position: int, split: Callable[[Any], list[Share]]) -> Share:
        with self._sharing:
            if self._shares is None:
                self._shares = split(self.array)
        return self._shares[position].share()

    def for_donation(self, join: Callable[[list[Any]], Any]) -> Any:
        """An array that is safe to donate: any buffer that has other shares is copied first."""
        if self._shares is None:
            return self.array
        arrays = []
        for buffer in (share.buffer for share in self._shares):
            if len(buffer.shares) > 1:
                arrays.append(copy_to(buffer.array, buffer.array.sharding, may_alias=False))
                continue
            for reading in list(buffer.readings):  # Waiting for these takes no device memory.
                reading.complete()
            arrays.append(buffer.array)
        return join(arrays)
