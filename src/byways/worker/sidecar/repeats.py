"""What a worker remembers so that a colocated call can be sent again, and not be made twice."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from byways.base.errors import Code, Failure
from byways.protocol.colocated import CallFunction, ForgetCalls
from byways.worker.sidecar.child import Answer

SKIPPED = (Code.DATA_LOSS, Code.CANCELLED)
"""The errors with which a loss or an interrupt keeps a call from being made."""


@dataclass(slots=True)
class Attempt:
    answer: Future[Answer] | None = None
    """The sidecar's answer, from the moment that the call has been given to it."""
    saved: bool = False
    """Whether the call saved an object's state. The call that loads that state has its number."""


@dataclass(slots=True)
class Repeats:
    attempts: dict[int, Attempt] = field(default_factory=dict)
    """By op number, until the proxy says that no replay can need the call."""
    lost_objects: dict[int, str] = field(default_factory=dict)
    """The objects that this host has lost, each with the reason."""
    stateful: dict[int, Failure] = field(default_factory=dict)
    """The functions that have turned out to have state, which this host has lost."""

    def attempt_at(self, instruction: CallFunction) -> Attempt:
        if instruction.repeatable is None:
            return Attempt()
        return self.attempts.setdefault(instruction.repeatable.op, Attempt())

    def forget(self, instruction: ForgetCalls) -> None:
        for op in instruction.ops:
            self.attempts.pop(op, None)

    def refute(self, instruction: CallFunction, subject: str, what_happened: str) -> Failure:
        """Note that a repeated call has not given what it gave the first time."""
        terms = instruction.repeatable
        assert terms is not None
        reason = f"its slice was lost, and a call that was made again {what_happened}"
        if terms.uid:
            self.lost_objects.setdefault(terms.uid, reason)
            return Failure.data_loss(f"a colocated object cannot be rebuilt: {reason}")
        failure = self.stateful[terms.vouches_for] = Failure.data_loss(
            f"{subject} cannot go on: {reason}. So it has state of its own, or is random. Keep "
            "its state in a colocated object, and take its seed as an argument"
        )
        return failure
