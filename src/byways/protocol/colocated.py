"""Instructions about colocated Python, which runs in a sidecar process for each host and client."""

import msgspec

from byways.base.errors import Failure
from byways.protocol.instructions import Scoped

SAVE, LOAD = "save an object", "load an object"
"""The names of the two built-in functions that take an object's state, and give it back."""
RAISED = -1
"""The checksum of a call that raised an exception."""
PUSH, POP = "_output_specs_and_push_result", "_pop_result"
"""JAX makes a function's first call as two. One runs it and stashes the result, and one takes that
result out. Their names end in these words."""


def is_method(name: str) -> bool:
    """Whether a function may be a method of a colocated object. JAX gives methods no name."""
    return name.removesuffix(PUSH).removesuffix(POP) in ("unknown", SAVE, LOAD)


class Result(msgspec.Struct, frozen=True, array_like=True):
    """The shards that one host holds of a function's result. There may be none."""

    itemsize: int
    shapes: list[tuple[int, ...]]


class DefineFunction(Scoped):
    """Define a colocated function. Its pickle arrives as a transfer, for the sidecar to read."""

    function: int
    name: str
    transfer: int
    host: int
    devices: list[int]
    """How many devices each of the cluster's hosts has."""
    held: list[bool]
    """For each argument, whether this host has any of its shards."""
    results: list[Result]
    first_id: int = 0
    """The device id of the cluster's first CPU device."""


class Repeatable(msgspec.Struct, frozen=True, array_like=True):
    """Makes a call safe to send again: a host that has made it answers from memory."""

    op: int
    uid: int = 0
    """The object that the call belongs to, if the proxy knows of one."""
    expected: dict[int, int] | None = None
    """In a replay of a finished call: the checksum that each host reported the first time."""
    vouches_for: int = 0
    """The function that must not be called again if this call returns other bytes."""
    refusal: Failure | None = None
    """Why the function must not be called, if so."""
    error: Failure | None = None
    """How a finished call failed. It is the answer of a host that had not made the call."""


class CallFunction(Scoped):
    """Call a colocated function, and answer `Done`. Only calls on one stream run in order."""

    function: int
    stream: int
    query: int
    host_slots: list[int]
    """The hosts that make the call."""
    arguments: list[int]
    results: list[int]
    repeatable: Repeatable | None = None

    @property
    def needs_conclusion(self) -> bool:
        """Whether the results wait for `ConcludeCall`, so that none is used before it counts."""
        return len(self.host_slots) > 1 or self.repeatable is not None


class ConcludeCall(Scoped):
    """Tells each host that a colocated call has succeeded on every host, or failed on one."""

    query: int
    error: Failure | None


class DropFunction(Scoped):
    function: int


class LoseObjects(Scoped):
    """These objects are gone from this host. Their methods must fail, and not construct them."""

    reasons: dict[int, str]


class ForgetCalls(Scoped):
    """No replay will send these ops again, or rebuild these objects."""

    ops: list[int]
    uids: list[int]


ColocatedInstruction = (
    DefineFunction | CallFunction | ConcludeCall | DropFunction | LoseObjects | ForgetCalls
)
