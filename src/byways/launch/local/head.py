"""The head process of a local, SSH or Slurm workload. It awaits slices, and runs the command."""

import contextlib
import functools
import itertools
import logging
import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

from byways.base.address import MANAGER_PORT, Address
from byways.base.children import Command
from byways.base.errors import BywaysError
from byways.base.process import GRACE_VARIABLE
from byways.client.environment import client_defaults, client_variables
from byways.launch import suspension
from byways.launch.engine import now
from byways.launch.local.folder import RESIZE, SUSPEND, Folder, decode
from byways.launch.local.size import SIZE_FORMAT, Size, shape_of
from byways.launch.resizing import resize_proxy
from byways.observe import remote
from byways.protocol.membership import Abandon
from byways.transport.dialing import dial_manager
from byways.transport.secret import TOKEN_VARIABLE, load_secret

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_ASK_SECONDS = 1.0
# When the cluster ends first, the command gets this long to see the error and say so.
COMMAND_GRACE_SECONDS = 3.0


class Service(ABC):
    """The interface for starting and stopping a workload's proxy, resource manager and workers.

    Each place where workloads run, such as Slurm or SSH, has a subclass.
    """

    port: int
    """The proxy's port."""
    host = "127.0.0.1"
    """The host at which clients find the proxy."""

    @abstractmethod
    def check(self, ready: bool) -> str:
        """Checks on the cluster's processes, and raises if the cluster cannot go on.

        Returns what the cluster is waiting for, or "". `ready` says whether it has finished
        starting.
        """

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def start_slices(self, indices: Collection[int]) -> None: ...

    @abstractmethod
    def end_slices(self, indices: Collection[int]) -> None:
        """Stops these slices' workers on purpose, so that their absence counts as no fault."""

    def keep_alive(self) -> None:  # noqa: B027
        """Sends a heartbeat to the workers' machines, for use while `check` is not being called."""

    @property
    def proxy(self) -> Address:
        return Address("127.0.0.1", self.port)


@dataclass(frozen=True)
class Outcome:
    """How one attempt at a workload ended."""

    exit_code: int | None
    """The command's exit status, if it exited by itself."""
    reason: str


def abandon(folder: Folder, index: int, reason: str) -> None:
    """Tells the manager that a slice will not be restarted, so that the status can say why."""
    with contextlib.suppress(OSError, BywaysError):
        manager = Address.parse(folder.read("manager") or "", MANAGER_PORT)
        secret = load_secret(str(folder.path / "secret"))
        with contextlib.closing(dial_manager(manager, secret, 0)) as link:
            link.send(Abandon(index, reason))


class Head:
    """Supervises one workload: runs its command, and acts on requests to suspend or resize it."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.record = folder, folder.record()
        self.workload, self.token = folder.workload(), folder.read("token")
        self.stopped = threading.Event()
        self._reason, self._suspended = "", False
        self._awaited, self._next_ask = "", 0.0
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signum, lambda *_: self.stopped.set())

    def serve(self, service: Service) -> Outcome | None:
        """Runs one attempt at the workload. Returns None if a signal stopped the head."""
        try:
            while self._ready_slices(service) < self.workload.minimum:
                if not self._pause(service, ready=False):
                    return None
            variables = client_variables(Address(service.host, service.port))
            variables |= {TOKEN_VARIABLE: self.token} if self.token else {}
            self.folder.announce(variables)
            self._reason, self._suspended = "", False
            logger.info("READY: the client's variables are in %s/cluster.env", self.folder.path)
            if not self.workload.headless:
                return self._run_command(service, variables)
            while self._pause(service, ready=True):
                pass
            return None
        except BywaysError as error:
            return Outcome(None, str(error))
        finally:
            self.folder.withdraw()

    def finish(self, outcome: Outcome) -> int:
        logger.info("the workload has ended: %s", outcome.reason or "its command succeeded")
        self.folder.update(completed=now(), exit_code=outcome.exit_code, reason=outcome.reason)
        return 1 if outcome.exit_code is None else outcome.exit_code

    def has_computed(self, service: Service) -> bool:
        """Whether this run of a `--resume` workload has got further than the earlier runs did.

        Returns False if the proxy cannot be asked.
        """
        try:
            return bool(self._asker(service)("/status", None)["resume"]["computed"])
        except BywaysError:
            return False

    def _ready_slices(self, service: Service) -> int:
        try:
            status = remote.call(service.proxy, self.token, "/status")
        except BywaysError:
            return 0
        return sum(slice_["state"] == "ready" for slice_ in status["slices"])

    def _pause(self, service: Service, ready: bool) -> bool:
        time.sleep(_POLL_SECONDS)
        if self.stopped.is_set():
            return False
        if ready and self._should_suspend() != self._suspended:
            self._resume(service) if self._suspended else self._suspend(service)
        if ready and (text := self.folder.read(RESIZE)):
            self._resize(service, text)
        reason = service.check(ready)
        if ready and self.workload.repairs:
            reason = "; ".join(filter(None, (self._awaited_slices(service), reason)))
        if reason != self._reason:
            self._reason = reason
            self.folder.update(reason=reason)
            logger.info("%s", reason or "no slice is waiting")
        return True

    def _awaited_slices(self, service: Service) -> str:
        """A message that names the lost slices that await replacement, or "" if there are none.

        The proxy is asked at most once a second.
        """
        if time.monotonic() >= self._next_ask:
            self._next_ask, self._awaited = time.monotonic() + _ASK_SECONDS, ""
            with contextlib.suppress(BywaysError):
                repair = self._asker(service)("/repair", None)["repair"]
                if repair and repair["state"] == "running" and repair["waiting"]:
                    slices = ", ".join(str(outage["slice"]) for outage in repair["waiting"])
                    self._awaited = f"its clients wait for a replacement of slice {slices}"
        return self._awaited

    def _resize(self, service: Service, text: str) -> None:
        size = self.folder.size()
        try:
            wanted = decode(text, Size, RESIZE)
            free = (index for index in itertools.count() if index not in size.physical)
            added = dict(zip(free, wanted.physical.values(), strict=False))
            shapes = [shape_of(machines).spelling for machines in added.values() if machines]
            gone = resize_proxy(self._asker(service), wanted.slices, size.physical, shapes)
            service.end_slices(gone)
            physical = {
                n: machines for n, machines in size.physical.items() if n not in gone
            } | added
            self.folder.keep_size(Size(SIZE_FORMAT, wanted.slices, physical))
            self.workload = self.folder.workload()
            service.start_slices(added)
            logger.info("resized: it now has %d slices", wanted.slices)
        except BywaysError as error:
            logger.warning("cannot resize: %s", error)
            self.folder.update(refusal=str(error))
        self.folder.erase(RESIZE)

    def _should_suspend(self) -> bool:
        return self.folder.read(SUSPEND) is not None and not self.stopped.is_set()

    def _asker(self, service: Service) -> remote.Ask:
        return functools.partial(remote.call, service.proxy, self.token)

    def _suspend(self, service: Service) -> None:
        def wanted() -> bool:
            service.keep_alive()
            return self._should_suspend()

        try:
            suspension.save(self._asker(service), wanted)
        except BywaysError as error:
            logger.warning("cannot suspend: %s", error)
            self.folder.update(refusal=str(error))
            return self.folder.erase(SUSPEND)
        logger.info("suspended: giving the slices back")
        service.end_slices(self.folder.size().physical)
        self._suspended = True
        self.folder.update(suspended=True)

    def _resume(self, service: Service) -> None:
        logger.info("resumed: asking for the slices")
        service.start_slices(self.folder.size().physical)
        suspension.resume_proxy(self._asker(service))
        self._suspended = False
        self.folder.update(suspended=False)

    def _run_command(self, service: Service, variables: dict[str, str]) -> Outcome | None:
        environment = {**client_defaults(), "PYTHONUNBUFFERED": "1", **os.environ, **variables}
        environment[GRACE_VARIABLE] = str(self.workload.termination_grace)
        log = self.folder.logs / "command.log"
        try:
            child = Command(
                self.workload.argv, environment, cwd=self.record.workdir, stdout=log, stderr=log
            )
        except OSError as error:
            raise BywaysError(f"cannot run the command in {self.record.workdir}: {error}") from None
        try:
            while child.poll() is None:
                if not self._pause(service, ready=True):
                    return None
        except BywaysError as error:
            child.exits_within(COMMAND_GRACE_SECONDS)
            return Outcome(child.returncode or None, str(error))
        finally:
            child.terminate()
            # `byways.base.guard` kills the command once the grace period is over.
            while not child.exits_within(_POLL_SECONDS):
                service.keep_alive()
        code = child.status()
        return Outcome(code, f"its command exited with status {code}" if code else "")
