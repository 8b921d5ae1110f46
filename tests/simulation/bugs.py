"""Bugs to plant in the product. Each returns the words of the check that must catch it."""

import msgspec

from byways.base.errors import Failure
from byways.manager.registry import Registry
from byways.proxy.core.cluster.memory_accounting import MemoryAccounting
from byways.proxy.core.data.spill_buffer import SpillBuffer
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch.gangs import Gangs
from byways.proxy.core.dispatch.throttle import Throttle
from byways.proxy.core.ops.log import Log
from byways.proxy.core.session.session import Session
from byways.worker import session as worker
from byways.worker.execution.lane import Lane
from byways.worker.execution.programs import HostRun
from byways.worker.fanout.forwarder import Forwarder
from byways.worker.transfer.inbox import Inbox

ALL = []


def bug(function):
    ALL.append(function)
    return function


def nothing(*_):
    pass


def wrap(patch, owner, name, wrapper):
    """`wrapper` gets the real method first."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: wrapper(real, *arguments))


@bug
def an_answer_leaves_its_weight_on_the_load(patch):
    def lighten(real, self, weight):
        real(self, weight)
        self.units = max(self.units, 1)

    wrap(patch, Throttle, "_lighten", lighten)
    return "a load has not drained"


@bug
def a_client_is_never_held_back(patch):
    patch.setattr(Session, "held_back", False)
    return "a lane has too many runs"


@bug
def gangs_form_while_others_still_retire(patch):
    wrap(patch, Gangs, "_make_room", lambda real, *arguments: real(*arguments) or True)
    return "a host has too many gangs"


@bug
def held_ops_outlast_the_loss_of_their_slice(patch):
    patch.setattr(Log, "withdraw", lambda *_: [])
    return "a call has not ended|KeyError"


@bug
def a_worker_frees_nothing(patch):
    patch.setattr(worker.Session, "_free", nothing)
    return "holds what was deleted.*blocks"


@bug
def the_inbox_takes_what_comes_late(patch):
    patch.setattr(Inbox, "_is_late", nothing)
    return "holds what was deleted.*transfers"


@bug
def a_closed_session_keeps_its_lanes(patch):
    def close(real, self, error):
        self.lanes.clear()
        real(self, error)

    wrap(patch, worker.Session, "close", close)
    return "has left something"


@bug
def a_lane_ignores_a_halt(patch):
    patch.setattr(Lane, "halt", nothing)
    return "a call has not ended"


@bug
def a_failed_run_keeps_its_turn(patch):
    def fail(real, self, *arguments):
        self.turn = None
        real(self, *arguments)

    wrap(patch, HostRun, "fail", fail)
    return "a call has not ended|turns|has left something"


@bug
def a_resume_fails_one_launch_too_many(patch):
    def resume(real, self, instruction):
        real(self, msgspec.structs.replace(instruction, launch=instruction.launch + 1))

    wrap(patch, Lane, "resume", resume)
    return "an error is not due"


@bug
def a_donation_overtakes_a_reader(patch):
    def submit(real, self, run, awaited):
        run.contested, run.exclusive = (), False
        real(self, run, awaited)

    wrap(patch, Lane, "submit", submit)
    return "after its donation"


@bug
def a_wait_hides_an_error(patch):
    def answer(real, blocks, report, on_error):
        real(blocks, lambda _: report(None), on_error)

    wrap(patch, worker, "when_all_done", answer)
    return "an error was swallowed"


@bug
def a_loss_ends_every_gang(patch):
    def lose(real, self, host_slots, error):
        for lane in self.lanes.values():
            for run in lane.state.queue:
                run.fail(error, nothing)
        real(self, host_slots, error)

    wrap(patch, worker.Session, "lose", lose)
    return "slices that it never touched"


@bug
def an_error_passes_for_a_lost_slice(patch):
    def fail(real, self, error, on_error):
        real(self, Failure(error.code, f"{error.message} INTERNAL"), on_error)

    wrap(patch, HostRun, "fail", fail)
    return "passes for a lost slice"


@bug
def a_forwarder_waits_for_members_that_were_not_asked(patch):
    def hear(real, self, message, payload):
        real(self, message, payload)
        for query in self.queries.values():
            query.unanswered |= 1 << 3

    wrap(patch, Forwarder, "hear", hear)
    return "a call has not ended"


@bug
def a_reset_is_taken_for_a_death(patch):
    patch.setattr(Registry, "disconnect", Registry.gone)
    return "lost for no fault"


@bug
def a_slice_that_was_given_back_is_never_free(patch):
    def free(real, self):
        return [index for index in real(self) if index not in self._ended]

    wrap(patch, Registry, "_free", free)
    return "a slice has not come back"


@bug
def the_spill_buffer_reads_from_the_wrong_place(patch):
    def read(real, self, client_buffer, segment, file):
        segment.offset = 0
        real(self, client_buffer, segment, file)

    wrap(patch, SpillBuffer, "_read", read)
    return "a value is wrong"


@bug
def an_abandoned_upload_stays_in_the_spill_buffer(patch):
    patch.setattr(Uploads, "_discard", nothing)
    return "the spill buffer holds bytes"


@bug
def the_memory_accounting_is_never_repaid(patch):
    patch.setattr(MemoryAccounting, "release", nothing)
    return "memory is still accounted for"
