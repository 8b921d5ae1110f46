"""Instructions that interrupt a session, share arrays between sessions, and restart a worker.

XLA cannot stop a running program. So a worker with a runaway program *restarts*: it takes its
arrays through an `exec`, and keeps its pid, port, lease and host slot.
"""

from byways.base.errors import Failure
from byways.protocol.instructions import Scoped
from byways.protocol.messages import Message

RESTART_SECONDS = 600.0
"""The longest that a worker's restart may take. A worker that dies in it is noticed at once."""


class Adopt(Scoped):
    """Make each of `handles` an alias of the matching array in `sources`, of session `owner`."""

    handles: list[int]
    owner: int
    sources: list[int]
    shards: list[int]
    """How many shards this host has of each array."""


class Interrupt(Scoped):
    """Tells a worker to stop running this session's programs, and to fail their unfinished runs."""

    error: Failure


class Withhold(Message):
    """Tells a worker to hold back its data for the worker `host_slot`, which is about to restart.

    Once a `Peers` message names that worker again, this one reconnects to it and goes on sending.
    """

    host_slot: int


class RestartProcess(Message):
    """Asks a worker to restart, keeping its arrays.

    If the worker answers `Restarting` with `ready`, it restarts when the proxy closes the link.
    """


Instruction = Adopt | Interrupt | Withhold | RestartProcess
