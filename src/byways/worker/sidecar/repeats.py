"""What a worker remembers so that a colocated call can be sent again, and not be made twice."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from byways.base.errors import Code, Failure
from byways.protocol.colocated import CallFunction, ForgetCalls
from byways.worker.sidecar.child import Answer

SKIPPED = (Code.DATA_LOSS, Code.CANCELLED)
"""The error codes of a call that was not made, because of a lost slice or an interrupt."""


@dataclass(slots=True)
class Attempt:
    """This host's outcome of one colocated call, kept in case the proxy sends the call again."""

    answer: Future[Answer] | None = None
    """The future of the sidecar's answer, or None until the call has been sent to the sidecar."""
    saved: bool = False
    """Whether the call saved a colocated object's state.

    The call that loads that state has the same id, and so finds this record. It then does nothing,
    since this host still has the object.
    """


@dataclass(slots=True)
class Repeats:
    """What one session remembers of its colocated calls and lost objects on this host."""

    attempts: dict[int, Attempt] = field(default_factory=dict)
    """Each call's outcome by its operation's id, kept while the proxy may send the call again."""
    lost_objects: dict[int, str] = field(default_factory=dict)
    """The reason why this host has lost each of its lost colocated objects, by uid."""
    stateful: dict[int, Failure] = field(default_factory=dict)
    """By function id, the error for later calls of a function whose repeated call differed.

    Such a function has state of its own, which this host has lost.
    """

    def attempt_at(self, instruction: CallFunction) -> Attempt:
        if instruction.repeatable is None:
            return Attempt()
        return self.attempts.setdefault(instruction.repeatable.op, Attempt())

    def forget(self, instruction: ForgetCalls) -> None:
        for op in instruction.ops:
            self.attempts.pop(op, None)

    def refute(self, instruction: CallFunction, subject: str, what_happened: str) -> Failure:
        """Record that a replayed call gave other results than the first time, and return its error.

        The call's colocated object then counts as lost. If it has none, its function is refused.
        """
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
