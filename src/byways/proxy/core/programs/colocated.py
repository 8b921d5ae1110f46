"""The `Executable` for a colocated Python function, which checks each call and makes its op."""

import hashlib

from byways.base.errors import Code, refusal
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.colocated_pb2 import CustomCallProgram
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import ColocatedCall, DropFunction, Function, Waiter
from byways.proxy.core.ops.table import Table
from byways.proxy.core.programs.builtin import NO_DONATION

PROGRAM_TYPE = "xla::ifrt::CustomCallProgram"
_CALL_TYPE = "jax_colocated_python_v0.0.1"


class ColocatedExecutable:
    """A colocated Python function that a client has loaded. Each run is a `ColocatedCall` op."""

    def __init__(self, table: Table, log: Log, number: int, serialized: bytes) -> None:
        program = CustomCallProgram.FromString(serialized)
        if program.type != _CALL_TYPE:
            raise refusal(
                f"Byways runs custom call programs of type {_CALL_TYPE}, not {program.type!r}. Use "
                "the same jax version in the client and on the cluster",
                Code.UNIMPLEMENTED,
            )
        self._table, self._log = table, log
        self.name, self.fingerprint = program.name, hashlib.sha256(serialized).hexdigest().encode()
        self.device_list = table.device_lists.of(tuple(program.devices.device_ids))
        if min(self.device_list.devices) < table.device_lists.topology.first_cpu:
            raise refusal(
                f"{self.name} is colocated Python, which runs on CPU devices: move its arguments "
                "to colocated_python.colocated_cpu_devices(devices)"
            )
        self.metadata = NO_DONATION
        self.outputs = [
            pb.ExecuteResponse.Output(dtype=spec.dtype, shape=spec.shape, sharding=spec.sharding)
            for spec in program.output_specs
        ]
        self._parameters = [table.read_spec(spec) for spec in program.input_specs]
        self._results = [table.read_spec(spec) for spec in program.output_specs]
        for index, result in enumerate(self._results):
            if not result.device_list.hosts.keys() <= self.device_list.hosts.keys():
                raise refusal(
                    f"result {index} of {self.name} is on devices "
                    f"{list(result.device_list.devices)}, but the function runs only on the hosts "
                    f"of {list(self.device_list.devices)}. Name them all with "
                    "specialize(devices=...)"
                )
        code = program.serialized_program_text
        self._function = Function(
            number, self.name, code, self.device_list, self._parameters, self._results
        )
        self.stream = 0
        """The execution stream of the next call. JAX gives each of the client's threads one."""

    def donated(self, arguments: list[int], kept: list[int]) -> list[int]:
        return []

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        table = self._table
        table.require(self.device_list)
        self._check(arguments)
        if table.memory_accounting.enabled:
            table.charge_results(self.name, zip(results, self._results, strict=True))
        self._log.append(ColocatedCall(waiter, self._function, self.stream, arguments, results))
        table.entries.update(zip(results, self._results, strict=True))

    def unload(self) -> None:
        self._log.append(DropFunction(None, self._function.number))

    def _check(self, arguments: list[int]) -> None:
        """Check the arguments, since JAX does not once a function has been given its `in_specs`."""
        if len(arguments) != len(self._parameters):
            raise refusal(
                f"{self.name} takes {len(self._parameters)} arguments, not {len(arguments)}"
            )
        for index, (handle, wanted) in enumerate(zip(arguments, self._parameters, strict=True)):
            given = self._table.get(handle)
            if not _fits(given, wanted):
                raise refusal(
                    f"argument {index} of {self.name} is {_spell(given)}, but the function was "
                    f"specialized for {_spell(wanted)}"
                )


def _fits(given: Array, wanted: Array) -> bool:
    if given.dtype is not wanted.dtype or given.shard_shapes != wanted.shard_shapes:
        return False
    if given.sharding.replicated and wanted.sharding.replicated:
        return set(given.device_list.devices) == set(wanted.device_list.devices)
    ours, theirs = given.sharding.tiling, wanted.sharding.tiling
    same_tiles = (
        not (ours and theirs and ours.counts and theirs.counts) or ours.tiles == theirs.tiles
    )
    return same_tiles and given.device_list.devices == wanted.device_list.devices


def _spell(array: Array) -> str:
    return (
        f"{array.dtype.name}{list(array.shape)} in shards of {list(array.shard_shapes[0])} on "
        f"devices {list(array.device_list.devices)}"
    )
