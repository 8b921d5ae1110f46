"""A worker's records of the colocated functions and the calls that it has been given."""

from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from byways.base.errors import Failure
from byways.platforms import Shard
from byways.protocol import colocated
from byways.protocol.colocated import CallFunction, DefineFunction
from byways.worker.buffers.blocks import Block
from byways.worker.sidecar.repeats import Attempt


class HostFunction(NamedTuple):
    definition: DefineFunction
    code: Block

    @property
    def name(self) -> str:
        return self.definition.name.removesuffix(colocated.PUSH)

    @property
    def is_method(self) -> bool:
        return colocated.is_method(self.name)

    @property
    def subject(self) -> str:
        return "a colocated call" if self.is_method else f"the colocated function {self.name}"


@dataclass(slots=True, eq=False)
class HostCall:
    instruction: CallFunction
    function: HostFunction
    arguments: list[Block]
    results: list[Block]
    """The call's result blocks. The list is emptied when they are filled or failed."""
    attempt: Attempt
    after: Block | None
    """Done once a replay's earlier calls have rebuilt the sidecar's state."""
    over: Block = field(default_factory=lambda: Block(()))
    """Done once the call has been made or has failed. It fails only if a loss skipped the call."""
    at_risk: Failure | None = None
    """The error of the last loss that came while the call was unfinished, under repair."""
    values: list[list[Shard]] = field(default_factory=list)
    ran: bool = False
    lost: futures.Future[Any] = field(default_factory=futures.Future)

    @property
    def expected(self) -> dict[int, int] | None:
        """The checksums that the call gave the first time, if a replay is repeating it."""
        return self.instruction.repeatable.expected if self.instruction.repeatable else None
