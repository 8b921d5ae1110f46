"""The events that `LaneState` handles, and the actions that it returns."""

from typing import Any, Protocol

import msgspec

from byways.base.errors import Failure


class Traits(Protocol):
    """The properties of a program that decide when its runs may launch, and how they fail."""

    collective: bool
    """Whether the program's devices wait for one another."""
    gated: bool
    """Whether a run needs all of the program's hosts, and so must fail on all or on none."""
    repeatable: bool
    """Whether a run can be started again: the program has no donation and no host callback."""


class Work(Protocol):
    """One queued run of a program, reduced to the fields that decide when it may launch."""

    @property
    def program(self) -> Traits: ...

    launch: int
    exclusive: bool
    """Whether the run may start only when no other run is in flight."""
    needs: frozenset[int]
    """The `launch` numbers of the recent runs whose results this one needs, even indirectly."""


class Event(msgspec.Struct, gc=False):
    """An input to `LaneState`, which schedules runs: a proxy's instruction, or a local outcome."""


class Action(msgspec.Struct, gc=False):
    """An output of `LaneState`, which schedules runs: a step to take, such as launching a run."""


# Events from the proxy.


class Submitted(Event):
    """The proxy has asked for a run of a program, which joins the end of the queue."""

    run: Work
    ready: bool = True
    """Whether the run can start as soon as the runs before it in the queue allow.

    If not, it also waits for its code, an argument or a device, and an `Arrived` event follows.
    """


class Decided(Event):
    """Every host has told the proxy whether it is ready to connect, run a program or shut down.

    `error` is the first error that a host reported, or None if all can go ahead.
    """

    error: Failure | None = None


class HaltAsked(Event):
    """Run number `launch` failed on another host, so this one must finish earlier runs and stop."""

    launch: int


class Resumed(Event):
    """The proxy tells the hosts, which stopped after a failed run, to connect again and go on.

    Queued runs that need every host, and whose number is below `launch`, fail with `error`.
    """

    launch: int
    error: Failure


class RetireAsked(Event):
    """The proxy has no more runs for these devices. Their hosts disconnect after the last one."""


class Killed(Event):
    """Stop at once and for good, and fail every queued or launched run with `error`."""

    error: Failure


# Events on this host.


class Arrived(Event):
    """Queued run number `launch` may now start.

    Its code and arguments are ready or have failed, and no earlier run waits for its
    devices.
    """

    launch: int


class Listening(Event):
    """This host is ready for the program's other hosts to connect to it, unless `error` is set."""

    epoch: int
    error: Failure | None = None


class Connected(Event):
    """This host has connected to the program's other hosts, unless `error` is set."""

    epoch: int
    error: Failure | None = None


class Prepared(Event):
    """A run's program is loaded and its resources are reserved, unless `error` is set."""

    epoch: int
    error: Failure | None = None


class Ended(Event):
    """The oldest of the launched runs has ended, with `error` if it failed."""

    epoch: int
    error: Failure | None = None
    outcome: Any = None


class Stuck(Event):
    """Run number `launch` would never end: a local device has failed, or a host is unreachable."""

    epoch: int
    launch: int
    error: Failure


# Actions for the formation. Each of the first four is answered by an event.


class Listen(Action):
    """Get ready for the program's other hosts to connect to this one.

    `epoch` counts how often the hosts have started over after a failed run.
    """

    epoch: int


class Connect(Action):
    """Connect this host to the other hosts that run programs with it."""


class Prepare(Action):
    """Load a run's program, put its arguments on the devices and reserve the resources it needs.

    The hosts then tell the proxy whether that worked, and launch only if it did on all of them.
    """

    run: Work


class Launch(Action):
    """Start a run on the devices."""

    run: Work


class Withdraw(Action):
    """Release the resources that `Prepare` reserved, since some host cannot make the run."""


class Dispose(Action):
    """Disconnect from the program's other hosts, and end the threads that load and run programs."""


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
    """Tell the proxy whether this host is ready to connect, run a program or shut down.

    If it is not, `error` says why. The proxy's answer comes as a `Decided` event, once every host
    has voted.
    """

    epoch: int
    error: Failure | None = None
    retiring: bool = False


class ReportHalt(Action):
    """Tell the proxy that this host has stopped launching runs, on request or after a failure.

    `launch` and `error` are the number and error of the run that failed here, if one did. `spent`
    is the number of this host's last collective run that cannot be run again.
    """

    epoch: int
    spent: int
    launch: int = 0
    error: Failure | None = None
