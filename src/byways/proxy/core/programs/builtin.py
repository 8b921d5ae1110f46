"""The base class of built-in programs, which the proxy implements without compiling."""

from collections.abc import Sequence

from byways.base.errors import refusal
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.sharding import Sharding
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Await, Waiter
from byways.proxy.core.ops.table import Table

# Without this metadata the client would ask, for each argument, whether it has been donated.
NO_DONATION = pb.MetadataResponse(donated_input_indices={}).SerializeToString()


class Builtin:
    """An `Executable` that the proxy implements itself. Subclasses provide `name` and `run`."""

    name: str
    fingerprint = b""
    metadata = b""

    def __init__(self, table: Table, log: Log, devices: tuple[int, ...]) -> None:
        self._table, self._log = table, log
        # Fall back to device 0: with no devices, the client would neither wait nor see errors.
        self.device_list = table.device_lists.of(devices or (0,))
        self.outputs: list[pb.ExecuteResponse.Output] = []

    def donated(self, arguments: list[int], kept: list[int]) -> list[int]:
        return []

    def unload(self) -> None:
        pass

    def _report(self, waiter: Waiter, results: dict[DeviceList, list[int]]) -> None:
        """Tell `waiter` that the run has ended, once its `results` are ready."""
        if waiter is not None:
            self._log.append(Await(waiter, results))

    def _arguments(self, handles: list[int], shardings: Sequence[Sharding]) -> list[Array]:
        if len(handles) != len(shardings):
            raise refusal(f"{self.name} takes {len(shardings)} arguments, not {len(handles)}")
        arrays = list(map(self._table.get, handles))
        for index, (array, sharding) in enumerate(zip(arrays, shardings, strict=True)):
            if set(array.device_list.devices) != set(sharding.devices):
                raise refusal(
                    f"argument {index} of {self.name} is on devices "
                    f"{list(array.device_list.devices)}, but the request says "
                    f"{list(sharding.devices)}"
                )
        return arrays


def output_of(array: Array, op_sharding: bytes) -> pb.ExecuteResponse.Output:
    """Describe a result to the client. `op_sharding` is the encoded `OpSharding` to report."""
    devices, kind = array.device_list.devices, array.sharding.memory_kind
    message: pb.SingleDeviceSharding | pb.HloSharding
    if len(devices) == 1:
        message = pb.SingleDeviceSharding(device_id=devices[0], memory_kind=kind)
    else:
        message = pb.HloSharding(
            devices={"device_ids": devices},
            xla_op_sharding=pb.OpSharding.FromString(op_sharding),
            memory_kind=kind,
        )
    serialized = pb.Serialized(
        type_name=f"xla::ifrt::{type(message).__name__}", data=message.SerializeToString()
    )
    return pb.ExecuteResponse.Output(
        dtype={"kind": array.dtype.kind},
        shape={"dims": array.shape},
        sharding=pb.Sharding(serialized_sharding=serialized),
    )
