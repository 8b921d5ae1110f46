"""A worker's records of the programs and the runs that it has been given."""

import math

import msgspec

from byways.base.errors import Failure, FailureError
from byways.ifrt.dtypes import BY_NAME
from byways.platforms import AnyShard, Caller, DeviceArray, Loaded, Port
from byways.protocol.programs import Binary, FusedLoop, Signature
from byways.protocol.readings import Timed
from byways.worker.buffers.blocks import Block, OnError
from byways.worker.services.launch_order import Turn
from byways.worker.services.meter import Tally

Ahead = dict[Block, tuple[Port, DeviceArray] | Failure]
"""Maps each result of a run that is still in flight to its device array, or to its error.

The array comes with the `Port` of the program's result, which gives its layout. Later runs take
their arguments from here, and so can launch before the earlier run has ended.
"""


class HostProgram:
    """A program's signature and code on this host, and its executable once that is loaded.

    A client that runs the same program on several lists of devices has one of these for each list.
    """

    def __init__(
        self,
        signature: Signature,
        code: Block,
        devices: int,
        gates: bool,
        caller: Caller,
        latest: list[int],
    ) -> None:
        self.signature, self.code, self.caller = signature, code, caller
        self.collective, self.gated = signature.collective, signature.collective and gates
        self.repeatable = not (signature.donated or signature.callbacks)
        self.latest = latest
        """A one-item list with the id that the proxy gave the program's latest run, or 0 if none.

        `caller` shares the list, to tell the proxy which run a host callback comes from.
        """
        self.loaded: dict[object, Loaded] = {}
        """The loaded executable, by the `Formation` (one attempt to connect hosts) that loaded it.

        There can be several, since an earlier formation may still be ending.
        """
        self.tally = Tally(signature.name, Timed.COLLECTIVE if self.collective else Timed.PROGRAM)
        self.result_sizes = [
            (math.prod(slot.shape) * BY_NAME[slot.dtype].itemsize,) * devices
            for slot in signature.results
        ]

    def binary(self) -> Binary:
        if self.code.error is not None:
            raise FailureError(self.code.error)
        return msgspec.msgpack.decode(self.code.host_view(0).data, type=Binary)


class HostRun(msgspec.Struct, eq=False):
    """One call of a program on this host, with this host's shards of its arguments and results."""

    program: HostProgram
    launch: int
    arguments: list[Block]
    results: list[Block]
    kept: list[int]
    query: int
    since: float
    """The `perf_counter` time of the run's launch, or before that, of its arrival here."""
    turn: Turn | None = None
    exclusive: bool = False
    fused_loop: FusedLoop | None = None
    contested: tuple[int, ...] = ()
    """Indices of the donated arguments that something else had yet to read when the run was queued.

    Any that is still unread at the launch is not given up: the program gets a copy.
    """
    needs: frozenset[int] = frozenset()
    unfinished: Block | None = None
    """None unless devices may be working on this run. Then, an event that says they have stopped.

    The event is the `closed` of the `Formation` that was given the run.
    """

    def inherited_error(self, ahead: Ahead) -> Failure | None:
        for block in self.arguments:
            if isinstance(error := ahead.get(block) or block.error, Failure):
                return error
        return None

    def device_arguments(self, loaded: Loaded, ahead: Ahead | None) -> list[DeviceArray]:
        """The device arrays to launch the run with. Raises the error of any argument that failed.

        Every argument must be done, or be in `ahead` as the result of a run in flight.
        """
        arrays: list[DeviceArray] = []
        ports = loaded.parameters
        # Errors come first, since an earlier launch of this run may have donated other arguments.
        if ahead is not None and (error := self.inherited_error(ahead)):
            raise FailureError(error)
        for block in self.arguments:
            port = ports[len(arrays)]
            if block.fit is port.fit:
                arrays.append(block.array)
            elif ahead and (made := ahead.get(block)):
                if isinstance(made, Failure):
                    raise FailureError(made)
                fits = made[0].fit is port.fit
                arrays.append(made[1] if fits else port.place(_views(block, ahead)))
            elif block.error is not None:
                raise FailureError(block.error)
            else:
                block.shards = block.shards or block.views()
                block.array, block.fit = port.place(block.shards), port.fit
                arrays.append(block.array)
        kept = self.kept
        if self.contested:
            kept = kept + [index for index in self.contested if self.arguments[index].readers]
        for index in kept:
            arrays[index] = ports[index].place(_views(self.arguments[index], ahead))
        return arrays

    def succeed(self, loaded: Loaded, arrays: list[DeviceArray]) -> None:
        self.arguments = []
        for index, block in enumerate(self.results):
            block.array = arrays[index]
            block.port = port = loaded.results[index]
            block.fit, block.done = port.fit, True
            if block.waiters:
                block.fire(at_once=True)  # Views must be taken before a later run can donate.
        if self.turn is not None:
            self.turn.leave()

    def fail(self, error: Failure, on_error: OnError) -> None:
        for block in self.results:
            block.fail(error)
        if (turn := self.turn) is not None:
            if (unfinished := self.unfinished) is None:
                turn.leave()
            else:  # Another gang's collective must not start while this one may still run.
                unfinished.when_done(lambda _: turn.leave(), on_error)


def _views(block: Block, ahead: Ahead | None) -> list[AnyShard]:
    if ahead and isinstance(made := ahead.get(block), tuple):
        return [made[0].view(made[1], position) for position in range(len(block.sizes))]
    return block.views()
