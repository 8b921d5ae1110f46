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
    """A colocated function that this host has been given. `code` is the block of its pickle."""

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
    """One call of a colocated function on this host, and how far it has got."""

    instruction: CallFunction
    function: HostFunction
    arguments: list[Block]
    results: list[Block]
    """The call's result blocks. The list is emptied when they are filled or failed."""
    attempt: Attempt
    after: Block | None
    """A block to wait for, which is done once a replay has rebuilt the sidecar's state, or None."""
    over: Block = field(default_factory=lambda: Block(()))
    """A block that is done once the call has been made or has failed.

    The block itself fails only if the call was skipped because of a lost slice or an interrupt.
    """
    at_risk: Failure | None = None
    """The error of the last slice loss or interrupt that came while this call was unfinished.

    It is set only when repair is on, and so may send the call again.
    """
    values: list[list[Shard]] = field(default_factory=list)
    ran: bool = False
    lost: futures.Future[Any] = field(default_factory=futures.Future)

    @property
    def expected(self) -> dict[int, int] | None:
        """The checksums that the call gave the first time, if a replay is repeating it."""
        return self.instruction.repeatable.expected if self.instruction.repeatable else None
