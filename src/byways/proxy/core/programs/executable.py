"""The `Executable` interface, and its implementation for compiled XLA programs."""

import dataclasses
import math
from typing import Protocol

from byways.base.errors import Failure, refusal
from byways.ifrt import dtypes
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.sharding import DEFAULT_MEMORY, read_sharding, result_sharding
from byways.protocol.plugin import mark_fingerprint
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.cluster.memory_accounting import Charge
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import BoundProgram, Run, Unload, Waiter
from byways.proxy.core.ops.table import DELETED, Table
from byways.proxy.core.services.compiling import CompiledProgram


class Executable(Protocol):
    """What the request handlers need of any kind of program."""

    name: str
    device_list: DeviceList
    fingerprint: bytes
    metadata: bytes
    """The encoded `MetadataResponse` that tells the client the program's donations and layouts."""
    outputs: list[pb.ExecuteResponse.Output]

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        """Queue one run of the program for the workers, or raise `FailureError`.

        `arguments` and `results` are array handles. `kept` has the positions of the arguments that
        must not be donated. `waiter`, unless None, is told when the run has ended.
        """

    def donated(self, arguments: list[int], kept: list[int]) -> list[int]:
        """The handles in `arguments` that a run donates, even if it fails.

        `kept` has the positions of the arguments that the client has asked not to donate.
        """

    def unload(self) -> None: ...


class XlaExecutable:
    """A compiled XLA program on certain devices. Each run is checked, and becomes a `Run` op."""

    def __init__(
        self, table: Table, log: Log, number: int, program: CompiledProgram, device_list: DeviceList
    ) -> None:
        self._table, self._log, self.program, self.device_list = table, log, program, device_list
        self._signature = signature = program.description.signature
        self.name, self.fingerprint = signature.name, program.fingerprint
        self.metadata = program.description.metadata
        if signature.callbacks:
            self.fingerprint = mark_fingerprint(self.fingerprint, number)
        self._accepted: list[Array | Failure | None] = [DELETED] * len(signature.parameters) + [
            None
        ]
        """The descriptions of the last arguments that passed `_check`. A run whose arguments have
        the same descriptions is not checked again."""

        metadata = pb.MetadataResponse.FromString(self.metadata)
        self._scratch = metadata.compiled_memory_stats.temp_size_in_bytes
        shardings = metadata.output_shardings.shardings
        kinds = [
            k
            for kinds in metadata.output_memory_kinds.memory_kind_lists
            for k in kinds.memory_kinds
        ]
        self.outputs, self._results = [], []
        for index, slot in enumerate(signature.results):
            dtype = dtypes.BY_NAME[slot.dtype]
            shape, sharding = result_sharding(
                device_list.devices,
                kinds[index] if index < len(kinds) else DEFAULT_MEMORY,
                shardings[index] if index < len(shardings) else None,
                slot.shape,
            )
            self.outputs.append(
                pb.ExecuteResponse.Output(
                    dtype={"kind": dtype.kind}, shape={"dims": shape}, sharding=sharding
                )
            )
            array = table.describe(dtype, shape, read_sharding(sharding), slot.order)
            self._results.append(dataclasses.replace(array, program=self.name))
        self._bound = BoundProgram(
            number, signature, program.binary, device_list, self._results, program.key
        )

    def donated(self, arguments: list[int], kept: list[int]) -> list[int]:
        return [
            arguments[i] for i in self._signature.donated if i < len(arguments) and i not in kept
        ]

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        table = self._table
        table.require(self.device_list, self.name)
        given = list(map(table.entries.get, arguments))
        if given != self._accepted:
            self._check(arguments, given)
        donated = self.donated(arguments, kept) if self._signature.donated else None
        if table.memory_accounting.enabled:
            scratch = [Charge(device, self._scratch) for device in self.device_list.devices]
            pairs = zip(results, self._results, strict=True)
            table.charge_results(self.name, pairs, scratch, donated or ())
        self._log.append(Run(waiter, self._bound, arguments, results, kept))
        if donated:
            table.drop(donated, DELETED, free=False)
        table.entries.update(zip(results, self._results, strict=True))

    def unload(self) -> None:
        self._log.append(Unload(None, self._bound))

    def _check(self, arguments: list[int], given: list[Array | Failure | None]) -> None:
        """Raise unless the arguments have the devices, types and shapes that the program takes.

        XLA itself checks little but sizes, and only after other hosts may have started the run.
        """
        parameters = self._signature.parameters
        if len(given) != len(parameters):
            raise refusal(f"{self.name} takes {len(parameters)} arguments, not {len(given)}")
        for index, (entry, accepted) in enumerate(zip(given, self._accepted, strict=False)):
            if entry is accepted and entry is not DELETED:
                continue
            array, slot = self._table.get(arguments[index]), parameters[index]
            devices = array.device_list.devices
            if devices != self.device_list.devices and not (
                array.sharding.replicated and set(devices) == set(self.device_list.devices)
            ):
                raise refusal(
                    f"argument {index} of {self.name} is on devices {list(devices)}, but the "
                    f"program runs on {list(self.device_list.devices)}"
                )
            shapes = set(array.shard_shapes)
            fits = array.dtype.name == slot.dtype and shapes == {slot.shape}
            if not (
                fits
                or (_is_empty(slot.dtype, {slot.shape}) and _is_empty(array.dtype.name, shapes))
            ):
                raise refusal(
                    f"argument {index} of {self.name} has shards of "
                    f"{array.dtype.name}{list(array.shard_shapes[0])}, but the program takes "
                    f"{slot.dtype}{list(slot.shape)}"
                )
        self._accepted = given


def _is_empty(dtype: str, shapes: set[tuple[int, ...]]) -> bool:
    """Whether a value is an XLA token, or has only empty shards.

    JAX may pass either of these where a program takes the other.
    """
    return dtype == "token" or not any(map(math.prod, shapes))
