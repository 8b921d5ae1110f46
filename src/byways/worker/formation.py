"""One formation of a gang on this host, from its rendezvous to its disposal."""

import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from byways.link.address import Address
from byways.link.frames import Message
from byways.link.instructions import Form, Get, Put, Verdict
from byways.worker.callbacks import Switchboard
from byways.worker.meter import Meter
from byways.worker.platforms import Loaded, Meeting, Platform, Runner
from byways.worker.programs import Program
from byways.worker.relay import Relay
from byways.worker.turnstile import Turnstile

# Gloo retries a refused connection for minutes. By then its port may be someone else's.
_ABORT_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Host:
    """What every part of a worker needs to know about where it runs."""

    platform: Platform
    name: str
    ip: str
    timeout: float
    report: Callable[[Message], None]
    sidecar_python: str = sys.executable
    switchboard: Switchboard = field(default_factory=Switchboard)
    meter: Meter = field(default_factory=Meter)
    turnstile: Turnstile = field(default_factory=Turnstile)


class Formation:
    thread: threading.Thread

    def __init__(self, host: Host, form: Form, epoch: int) -> None:
        self._host, self._form, self.epoch = host, form, epoch
        self.runner: Runner | None = None
        scope, report = (form.session, form.gang, epoch), host.report
        self.relay = Relay(
            lambda key, value: report(Put(*scope, key, value)), lambda key: report(Get(*scope, key))
        )
        self.endpoints: frozenset[Address] = frozenset()
        self.loaded: weakref.WeakKeyDictionary[Program, Loaded] = weakref.WeakKeyDictionary()
        self.agreed: weakref.WeakSet[Program] = weakref.WeakSet()
        """Programs that every member has been ready to run."""
        self.formed = False
        self.stopped = False
        self.halt_at: int | None = None
        self.verdict: Verdict | None = None

    def listen(self) -> Runner:
        form, host = self._form, self._host
        name = form.session, form.gang, self.epoch
        meeting = Meeting(form.members, form.hosts, form.rank, name, host.ip, self.relay)
        self.runner = host.platform.runner(meeting)
        return self.runner

    def dispose(self) -> None:
        """Unblock the formation's thread, and free all, without making the caller wait."""
        self.stopped = True
        if len(self._form.members) > 1:
            threading.Thread(target=self._clean_up, name="janitor", daemon=True).start()

    def _clean_up(self) -> None:
        deadline = time.monotonic() + _ABORT_SECONDS
        self.thread.join(0.005)
        while self.thread.is_alive() and time.monotonic() < deadline:
            self.relay.close()
            if self.runner is not None:
                self.runner.abort(self.endpoints)
            self.thread.join(0.05)
        self.thread.join()
        self.relay.close()
        if self.runner is not None:
            self.runner.close()
        self.runner = None
        self.loaded.clear()
        self._host.platform.collect()
        gc.collect()  # A client and its devices form a cycle.
