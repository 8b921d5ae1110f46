"""Bugs to plant in the features. Each returns the words of the check that must catch it."""

from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Save
from byways.proxy.core.recovery.recordings import Recordings
from byways.proxy.core.recovery.sidecars import Sidecars
from byways.proxy.core.session.session import Session
from byways.worker.services.callbacks import PendingCallbacks
from byways.worker.sidecar.calls import Sidecar
from byways.worker.sidecar.repeats import Attempt, Repeats
from simulation.bugs import nothing, wrap


def an_interrupt_cancels_every_client(patch):
    def interrupt(real, self):
        for session in list(self._owner.slots):
            real(session)

    wrap(patch, Session, "interrupt", interrupt)
    return "cancelled for no interrupt"


def a_callbacks_answer_is_dropped(patch):
    patch.setattr(PendingCallbacks, "hear", nothing)
    return "a call has not ended"


def a_colocated_call_is_never_concluded(patch):
    patch.setattr(Sidecar, "_conclude", nothing)
    return "a call has not ended"


def a_replay_calls_back_again(patch):
    patch.setattr(Recordings, "_take", nothing)
    return "a callback was repeated"


def a_replay_saves_again(patch):
    def materialize(real, self, ops, sources):
        return real(self, ops | {op.number for op in self.history if type(op) is Save}, sources)

    wrap(patch, Log, "materialize", materialize)
    return "a save was repeated"


def a_survivor_makes_a_call_again(patch):
    patch.setattr(Repeats, "attempt_at", lambda *_: Attempt())
    return "a colocated call was repeated|a value is wrong|heard of a loss"


def a_lost_object_is_constructed_afresh(patch):
    patch.setattr(Sidecars, "lose", nothing)
    return "a value is wrong"


WITHOUT_REPAIR = (
    an_interrupt_cancels_every_client,
    a_callbacks_answer_is_dropped,
    a_colocated_call_is_never_concluded,
)
UNDER_REPAIR = (
    a_replay_calls_back_again,
    a_replay_saves_again,
    a_survivor_makes_a_call_again,
    a_lost_object_is_constructed_afresh,
)
