"""The parts of compiling, passing arguments and running that are the same on every platform."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import ml_dtypes  # noqa: F401  # Teaches NumPy the names of the narrow types.
import numpy as np
from jaxlib import _jax, xla_client

from byways.ifrt.versions import unreadable
from byways.platforms import AnyShard, DeviceArray, Launched, Port, raw_dtype
from byways.platforms.xla.partitioning import answering
from byways.protocol.programs import Slot, Source

_LAUNCH_IDS = 2**31 - 1
_UNREADABLE = ("failed to deserialize", "failed to parse", "unable to parse", "bytecode")


def configure() -> None:
    jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]
    _jax.set_tracebacks_enabled(False)


def options_for(source: Source, devices: Sequence[Any]) -> Any:
    options = _jax.CompileOptions.ParseFromString(source.options)
    ids = np.array([device.id for device in devices]).reshape(source.replicas, source.partitions)
    options.device_assignment = _jax.DeviceAssignment.create(ids)
    return options


@contextlib.contextmanager
def reading(source: Source) -> Iterator[None]:
    try:
        with answering(source):
            yield
    except jax.errors.JaxRuntimeError as error:
        if not any(words in str(error).lower() for words in _UNREADABLE):
            raise
        raise unreadable(source.module, error) from None


def manual_sharding(devices: Sequence[Any], memory_kind: str | None = None) -> Any:
    """The sharding that workers give every array on `devices`.

    It is XLA's manual sharding, which treats the shards as unrelated arrays of the same shape.
    """
    listed = _jax.DeviceList(tuple(devices))
    return _jax.GSPMDSharding(listed, xla_client.HloSharding.manual(), memory_kind)


def first_error(results: Sequence[Any]) -> Exception | None:
    """The error of a local device on which a run has already failed, or None. Never waits."""
    for array in results[:1]:
        try:
            for shard in array._arrays or ():
                if shard.is_ready():
                    shard.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            return cast(Exception, error)
    return None


class XlaPort:
    """The base of each platform's `Port`: a parameter or result of a loaded program."""

    fit: object
    copies = False

    def __init__(self, slot: Slot, sharding: Any, local: list[Any]) -> None:
        self._sharding, self._local = sharding, local
        token = slot.dtype == "token"
        self._shape, self._order = (0,) if token else slot.shape, slot.order
        self._dtype = np.dtype("bool" if token else slot.dtype)
        self._raw = raw_dtype(self._dtype.itemsize)
        self._empty = math.prod(self._shape) == 0
        self._aval = jax.core.ShapedArray(self._shape, self._dtype)
        try:
            self.handler = _jax.array_result_handler(self._aval, sharding, True, True)
        except TypeError:  # Newer releases skip the checks without being asked.
            self.handler = _jax.array_result_handler(self._aval, sharding, True)

    def place(self, shards: Sequence[Any]) -> DeviceArray:
        if self._empty:
            return self._put([np.empty(self._shape, self._dtype)] * len(self._local))
        return self._place(shards)

    def view(self, array: DeviceArray, position: int) -> AnyShard:
        return np.empty(self._shape, self._raw) if self._empty else self._view(array, position)

    def _put(self, values: Sequence[Any]) -> DeviceArray:
        """Upload one value to each local device. JAX uploads only in the row-major layout."""
        return _jax.batched_device_put(
            self._aval, self._sharding, values, self._local, enable_x64=True
        )

    def _place(self, shards: Sequence[Any]) -> DeviceArray:
        raise NotImplementedError

    def _view(self, array: DeviceArray, position: int) -> AnyShard:
        raise NotImplementedError


class XlaLoaded:
    """A loaded XLA executable, with its parameters and results. It implements `Loaded`."""

    def __init__(
        self,
        executable: Any,
        parameters: Sequence[XlaPort],
        results: Sequence[XlaPort],
        launches: "itertools.count[int] | None" = None,
    ) -> None:
        self.parameters: Sequence[Port] = parameters
        self.results: Sequence[Port] = results
        self._execute = executable.execute_sharded
        self._handlers = [port.handler for port in results]
        self._launches = launches

    def reserve(self) -> None:
        pass

    def launch(self, arguments: list[DeviceArray], launch: int) -> Launched:
        if self._launches is not None:
            launch = next(self._launches)
        execution = self._execute(arguments, True, launch % _LAUNCH_IDS + 1)
        finished = execution.consume_token()
        return execution.consume_with_handlers(self._handlers), finished.block_until_ready

    def fault(self, results: list[DeviceArray]) -> Exception | None:
        return first_error(results)
