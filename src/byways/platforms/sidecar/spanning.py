"""Lets a sidecar compute on arrays that span hosts, as long as no data has to cross between them.

JAX's client for sidecars compiles only for its own devices, so even `x + 1` would fail. Here the
program is compiled for local stand-in devices, and then loaded with the real devices instead.
"""

import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax._src import compiler
from jaxlib import _jax

from byways.platforms.sidecar import fields
from byways.platforms.xla.opcodes import COLLECTIVE_PATTERN

MAX_DEVICES = 1024
"""The most devices that a sidecar's program may span. Each costs a thread and half a MiB."""

_FOREIGN = 2048  # XLA takes CPU devices from this id on for another process's, and skips them.
_ASSIGNMENT = (2, 3, 9)  # In a serialized executable: compile options, build options, devices.
_COLLECTIVE = re.compile(rf"[ )]({COLLECTIVE_PATTERN})\(")
_ADVICE = (
    "Work on `x.addressable_shards` or use `jax.make_array_from_callback`, and do the rest "
    "outside the colocated function"
)


class _Compiler:
    def __init__(self) -> None:
        self._compile = compiler.backend_compile_and_load
        self._stand_ins: Any = None
        self._lock = threading.Lock()

    def __call__(
        self, backend: Any, module: Any, devices: Any, options: Any, callbacks: Sequence[Any]
    ) -> Any:
        if devices.is_fully_addressable:
            return self._compile(backend, module, devices, options, callbacks)
        if callbacks or len(devices) > MAX_DEVICES:
            what = "has host callbacks" if callbacks else f"spans over {MAX_DEVICES} devices"
            raise NotImplementedError(
                f"a sidecar cannot run a program for several hosts that {what}. {_ADVICE}"
            )
        options = _jax.CompileOptions.ParseFromString(options.SerializeAsString())
        shape = options.num_replicas, options.num_partitions
        options.device_assignment = _assignment(range(len(devices)), shape)
        client = self._client_with(len(devices))
        stand_ins = _jax.DeviceList(tuple(client.devices()[: len(devices)]))
        executable: Any = self._compile(client, module, stand_ins, options, ())
        if found := _COLLECTIVE.search(executable.get_hlo_text()):
            raise NotImplementedError(
                f"this computation needs a collective ({found[1]}) on an array that spans hosts, "
                f"and sidecars do not talk to one another. {_ADVICE}"
            )
        ids = [
            device.local_hardware_id
            if device.process_index == backend.process_index()
            else _FOREIGN + index
            for index, device in enumerate(devices)
        ]
        data = memoryview(executable.serialize())
        start = sum(fields.read_varint(data, 0))  # IFRT's own description comes first.
        placed = fields.replace(data[start:], _ASSIGNMENT, _assignment(ids, shape).serialize())
        return backend.deserialize_executable(bytes(data[:start]) + placed, devices, None)

    def _client_with(self, devices: int) -> Any:
        with self._lock:
            if self._stand_ins is None or self._stand_ins.device_count() < devices:
                self._stand_ins = _jax.get_tfrt_cpu_client(num_devices=devices)
            return self._stand_ins


def _assignment(ids: Sequence[int], shape: tuple[int, int]) -> Any:
    return _jax.DeviceAssignment.create(np.array(ids).reshape(shape))


def install() -> None:
    setattr(compiler, "backend_compile_and_load", _Compiler())  # noqa: B010
