"""The events that `LaneState` handles, and the actions that it returns."""

from typing import Any, Protocol

import msgspec

from byways.base.errors import Failure


class Traits(Protocol):
    """What `LaneState` knows of a program."""

    collective: bool
    """Whether the program's devices wait for one another."""
    gated: bool
    """Whether a run needs every member of the gang, and so must fail on all or on none."""
    repeatable: bool
    """Whether a run can be started again: the program has no donation and no host callback."""


class Work(Protocol):
    """What `LaneState` knows of a run."""

    @property
    def program(self) -> Traits: ...

    launch: int
    exclusive: bool
    """Whether the run may start only when no other run is in flight."""
    needs: frozenset[int]
    """The recent launches whose results the run depends on, directly or not."""


class Event(msgspec.Struct, gc=False):
    """Something that has happened to a lane, for `LaneState` to handle."""


class Action(msgspec.Struct, gc=False):
    """Something that `LaneState` tells its lane to do."""


# Events from the proxy.


class Submitted(Event):
    """The proxy has given the lane a run to queue."""

    run: Work
    ready: bool = True
    """Whether the run waits for nothing but earlier runs of its lane. If not, `Arrived` follows."""


class Decided(Event):
    """Every member of the gang has voted. `error` is the first error among the votes."""

    error: Failure | None = None


class HaltAsked(Event):
    """Another member failed in `launch`, so the lane must finish earlier runs and then stop."""

    launch: int


class Resumed(Event):
    """The halted gang is to form again. Its collective runs before `launch` fail with `error`."""

    launch: int
    error: Failure


class RetireAsked(Event):
    """The proxy wants the gang to end once its queued runs are over."""


class Killed(Event):
    """The lane must end at once, and fail all its runs with `error`."""

    error: Failure


# Events on this host.


class Arrived(Event):
    """A queued run may start: its turn has come, and its code and arguments are ready or failed."""

    launch: int


class Listening(Event):
    """The formation has opened this host's end of the gang, or has failed to."""

    epoch: int
    error: Failure | None = None


class Connected(Event):
    """The formation has connected to the gang's other members, or has failed to."""

    epoch: int
    error: Failure | None = None


class Prepared(Event):
    """The formation has loaded a run's program and reserved what it needs, or has failed to."""

    epoch: int
    error: Failure | None = None


class Ended(Event):
    """The oldest of the lane's runs in flight has ended, with `error` if it failed."""

    epoch: int
    error: Failure | None = None
    outcome: Any = None


class Stuck(Event):
    """A launch would wait for ever: a local device has failed, or a member cannot be reached."""

    epoch: int
    launch: int
    error: Failure


# Actions for the formation. Each of the first four is answered by an event.


class Listen(Action):
    """Start a new formation, and open this host's end of the gang."""

    epoch: int


class Connect(Action):
    """Connect the formation to the gang's other members."""


class Prepare(Action):
    """Load a run's program, place its arguments and reserve what it needs, ahead of a vote."""

    run: Work


class Launch(Action):
    """Start a run on the devices."""

    run: Work


class Withdraw(Action):
    """Release what was reserved for the run that was prepared."""


class Dispose(Action):
    """End the formation, if there is one."""


# Actions for results, and for the proxy.


class Finish(Action):
    """Complete the results of a run that has succeeded."""

    run: Work
    outcome: Any = None


class Fail(Action):
    """Fail the results of these runs with `error`."""

    runs: list[Work]
    error: Failure


class CastVote(Action):
    """Tell the proxy whether this member is ready to form, to run a program, or to retire."""

    epoch: int
    error: Failure | None = None
    retiring: bool = False


class ReportHalt(Action):
    """Tell the proxy that the lane has stopped: when asked to, or because `launch` failed.

    `spent` is the lane's last collective launch that cannot be run again.
    """

    epoch: int
    spent: int
    launch: int = 0
    error: Failure | None = None
