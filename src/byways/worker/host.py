"""The settings and services that all parts of a worker share while it serves one proxy."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from byways.platforms import Platform
from byways.protocol.messages import Message
from byways.worker.services.builds import Builds
from byways.worker.services.callbacks import PendingCallbacks
from byways.worker.services.launch_order import LaunchOrder
from byways.worker.services.meter import Meter


@dataclass(frozen=True, slots=True)
class Host:
    """This worker's identity, platform and shared services, while it is leased to one proxy."""

    platform: Platform
    name: str
    number: int
    """This host's number among the proxy's hosts."""
    ip: str
    timeout: float
    report: Callable[[Message], None]
    sidecar_python: str = sys.executable
    port: int = 0
    """The port on which the worker listens."""
    leaving: threading.Event = field(default_factory=threading.Event)
    """Set once the worker has a preemption notice, and is handing its arrays over."""
    callbacks: PendingCallbacks = field(default_factory=PendingCallbacks)
    builds: Builds = field(default_factory=Builds)
    meter: Meter = field(default_factory=Meter)
    launch_order: LaunchOrder = field(default_factory=LaunchOrder)
    abandoned: list[tuple[Any, float]] = field(default_factory=list)
    """Each `Formation` whose runs its client interrupted or left behind, with the time of that.

    If one goes on running a program for long, the worker reports a runaway to the proxy.
    """
    stranded: list[tuple[Any, float]] = field(default_factory=list)
    """Each `Formation` that was connected to a host which has been lost, with the time of the loss.

    Gloo may keep their threads waiting for ever.
    """
