"""Instructions about colocated Python, which runs in a sidecar process for each host and client."""

import msgspec

from byways.base.errors import Failure
from byways.protocol.instructions import Scoped

SAVE, LOAD = "save an object", "load an object"
"""The names of the built-in functions that save a colocated object's state, and load it again."""
RAISED = -1
"""The value that stands for the results' checksum when a colocated call raised an exception."""
PUSH, POP = "_output_specs_and_push_result", "_pop_result"
"""The name suffixes of the two functions into which JAX splits a colocated function's first call.

`PUSH` runs the function and stashes its result, and `POP` returns the stashed result.
"""


def is_method(name: str) -> bool:
    """Whether a function may be a method of a colocated object. JAX gives methods no name."""
    return name.removesuffix(PUSH).removesuffix(POP) in ("unknown", SAVE, LOAD)


class Result(msgspec.Struct, frozen=True, array_like=True):
    """The shards that one host holds of a function's result. There may be none."""

    itemsize: int
    shapes: list[tuple[int, ...]]


class DefineFunction(Scoped):
    """Registers a colocated Python function on a host, under the number `function`.

    The pickled function is sent separately, under the id `transfer`.
    """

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
    """The extra fields that let the proxy send a colocated call again after a slice is lost.

    A host that has made the call already repeats its answer, and does not run the function twice.
    """

    op: int
    uid: int = 0
    """The id of the colocated object whose method is called, or 0 if the proxy knows of none."""
    expected: dict[int, int] | None = None
    """In a replay of a finished call: the checksum that each host reported the first time."""
    vouches_for: int = 0
    """If not 0, the number of a colocated function that may have hidden state. If this call gives
    other results when repeated after a slice's loss, the host fails that function from then on."""
    refusal: Failure | None = None
    """If set, the host fails the call with this error, and does not run the function."""
    error: Failure | None = None
    """In a replay of a call that failed: the error. A host that never made the call answers with
    this error, and does not make the call now."""


class CallFunction(Scoped):
    """Tells a worker to call a colocated function, and then to send `Done` with the id `query`.

    Only calls with the same `stream` number are sure to run in order.
    """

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
        """Whether the results stay unready until `ConcludeCall` says that all hosts succeeded."""
        return len(self.host_slots) > 1 or self.repeatable is not None


class ConcludeCall(Scoped):
    """Tells each host that a colocated call has succeeded on every host, or failed on one."""

    query: int
    error: Failure | None


class DropFunction(Scoped):
    function: int


class LoseObjects(Scoped):
    """Tells a host that it has lost the colocated objects in `reasons`, which are keyed by id.

    Calls of their methods must then fail, and not construct the objects afresh.
    """

    reasons: dict[int, str]


class ForgetCalls(Scoped):
    """Lets a worker drop what it remembers of the calls in `ops` and the objects in `uids`.

    The proxy sends this once no replay can repeat those calls or rebuild those objects.
    """

    ops: list[int]
    uids: list[int]


ColocatedInstruction = (
    DefineFunction | CallFunction | ConcludeCall | DropFunction | LoseObjects | ForgetCalls
)
