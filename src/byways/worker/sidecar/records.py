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
    """A colocated function that this host has been given. `code` is a future of its pickle."""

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
    """A future of this host's shards of each result. The list is emptied once they are set."""
    attempt: Attempt
    after: Block | None
    """An event that the call must wait for, or None.

    It fires when the earlier calls that rebuild the sidecar's state after a loss have ended.
    """
    over: Block = field(default_factory=lambda: Block(()))
    """An event that fires once the call has been made or has failed.

    It carries an error only if the call was skipped because of a lost slice or an interrupt.
    """
    at_risk: Failure | None = None
    """The error of the last slice loss or interrupt that came while this call was unfinished.

    It is set only if the proxy repairs losses, and so may send the call again.
    """
    values: list[list[Shard]] = field(default_factory=list)
    ran: bool = False
    lost: futures.Future[Any] = field(default_factory=futures.Future)

    @property
    def expected(self) -> dict[int, int] | None:
        """If the call is repeated after a loss, its first results' checksums by host number."""
        return self.instruction.repeatable.expected if self.instruction.repeatable else None
