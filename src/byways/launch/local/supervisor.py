"""Starts the processes of a local cluster, restarts those that die, and ends them all."""

import contextlib
import functools
import itertools
import logging
import os
import queue
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from byways.base import logs
from byways.base.address import Address
from byways.base.children import Child
from byways.base.errors import BywaysError
from byways.base.forking import TEMPLATE_VARIABLE, Fork, OwnTemplate
from byways.base.threads import Threads
from byways.launch.local.gpus import share_gpus
from byways.launch.spec.cluster import ClusterSpec
from byways.launch.spec.settings import MANAGER, PROXY, WORKER
from byways.protocol import membership as mem
from byways.protocol.hardware import CPU
from byways.protocol.resume import LAST_SNAPSHOT_SECONDS
from byways.transport.blocking import Link
from byways.transport.dialing import dial_manager
from byways.transport.secret import SECRET_VARIABLE, TOKEN_VARIABLE
from byways.transport.sockets import LISTENER_VARIABLE, listen

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_DIAL_SECONDS = 0.1
_STOP_SECONDS = 3.0
_START_SECONDS = 120.0
_REJOIN_SECONDS = 3.0
TEMPLATE = "template"


@dataclass(eq=False)
class Role:
    """One supervised process: the proxy, the resource manager, a worker or the template."""

    name: str
    process: Child | Fork
    restart: Callable[[], None] | None
    position: tuple[int, int] | None = None
    """A worker's slice and host."""
    joined: bool = False
    absent: float = 0.0
    address: Address | None = None
    """Where a worker listened when the manager last listed it."""
    restarting: bool = False
    """Whether the worker has restarted in place (by `exec`), which is as slow as a first start."""
    started: float = field(default_factory=time.monotonic)


Event = Role | mem.Census | Callable[[], None] | None
"""An item in the supervisor's queue.

It is a child that has exited, the manager's list of workers, a function to call, or None to stop.
"""


def _refuses(address: Address) -> bool:
    try:
        socket.create_connection(address, _DIAL_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


class Supervisor:
    """Runs a local cluster's processes.

    One thread starts every child, since the kernel ends a child when the thread that started it
    ends. CPU workers and compilers are forks of a template, so that jax is imported only once.
    """

    def __init__(
        self,
        spec: ClusterSpec,
        proxy_listener: socket.socket,
        token: str | None,
        log_level: str,
        log_dir: Path | None,
        log_format: str | None = None,
        gated: bool = False,
        physical: Collection[int] | None = None,
    ) -> None:
        """Starts the cluster's processes, on a background thread.

        With `gated`, the proxy keeps its first clients waiting until every worker has joined.
        `physical` has the numbers of the slices to start, which by default are all those of `spec`.
        """
        self._spec, self._log_level, self._log_dir = spec, log_level, log_dir
        self._proxy_listener, self._token, self._gated = proxy_listener, token, gated
        self._first = range(spec.physical_slices) if physical is None else physical
        self._secret = secrets.token_hex(32)
        self._environment = os.environ | {
            logs.FORMAT_VARIABLE: logs.chosen_format(log_format),
            SECRET_VARIABLE: self._secret,
        }
        self._gpus = share_gpus(spec, self._environment)
        self._gpu_rows: dict[int, int] = {}
        """Maps each running slice's number to the group of GPUs that it uses.

        Groups count from 0, as in the keys of `_gpus`, but a resize can leave gaps in slice
        numbers.
        """
        # We keep this socket, so that a restarted manager has the same port.
        self._manager_listener = listen(Address("127.0.0.1", 0))
        self._manager = Address.of(self._manager_listener)
        self._template = OwnTemplate() if spec.platform == CPU and sys.platform == "linux" else None
        self.children: dict[str, Role] = {}
        self.established = False
        """Whether the cluster has started. Until then, any child's exit fails the whole cluster."""
        self.failure: str | None = None
        self.failed_child: str | None = None
        """The name of the child process whose exit made the cluster fail, if one did."""
        self.ended = threading.Event()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._present: dict[int, Address] = {}
        self._restarts: Counter[int] = Counter()
        self._abandoned: dict[int, str] = {}
        self._due: dict[str, tuple[float, Callable[[], None]]] = {}
        self._watch_link: Link | None = None
        self._threads = Threads(self._failed)
        self._threads.start("byways-supervisor", self._run)

    def establish(self) -> None:
        """Marks the cluster as started, after which a child that dies is restarted if it can be.

        All workers count as joined from now on, even if the manager has not listed them yet.
        """
        for child in self.children.copy().values():
            child.joined, child.absent = True, 0.0
        self.established = True

    def start_workers(self, indices: Collection[int]) -> None:
        self._events.put(functools.partial(self._start_workers, indices))

    def end_workers(self, indices: Collection[int]) -> None:
        """Ends these slices' workers and waits for them. This does not use up allowed restarts."""
        done = threading.Event()
        self._events.put(functools.partial(self._end_workers, indices))
        self._events.put(done.set)
        while not (done.wait(_POLL_SECONDS) or self.ended.is_set()):
            pass

    def stop(self) -> None:
        self._events.put(None)
        self._threads.join()

    def _failed(self, error: Exception) -> None:
        logger.error("the supervisor has failed", exc_info=error)
        self.failure = self.failure or f"the cluster has ended, because of a bug: {error!r}"
        self._events.put(None)

    def _run(self) -> None:
        try:
            self._threads.start("byways-watch", self._watch)
            self._start_template()
            self._start_proxy()
            self._start_manager()
            self._start_workers(self._first)
            while self.failure is None and self._step():
                pass
        except OSError as error:
            self.failure = f"cannot start a process: {error}"
        except Exception as error:  # Whoever waits for `ended` must find the reason.
            self._failed(error)
        finally:
            self._end_children()
            self.ended.set()
            self._manager_listener.close()
            if self._watch_link is not None:
                self._watch_link.interrupt()

    def _step(self) -> bool:
        try:
            event = self._events.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            self._end_stuck_workers()
        else:
            if event is None:
                return False
            if isinstance(event, Role):
                self._exited(event)
            elif isinstance(event, mem.Census):
                self._on_census(event)
            else:
                event()
        for name, (when, restart) in list(self._due.items()):
            if when <= time.monotonic():
                del self._due[name]
                restart()
        return True

    def _start_template(self) -> None:
        if self._template is not None:
            log = self._log_of(TEMPLATE)
            process = self._template.start("byways.cli.template", self._environment, log)
            self._follow(Role(TEMPLATE, process, self._start_template))

    def _start_proxy(self) -> None:
        variables, shared = {TOKEN_VARIABLE: self._token or ""}, []
        if self._gated:
            variables[mem.WORKERS_VARIABLE] = str(self._spec.workers)
        if self._template is not None:
            shared.append(self._template.requests)
            variables[TEMPLATE_VARIABLE] = str(self._template.requests.fileno())
        with self._proxy_listener as listener:
            arguments = self._spec.arguments(PROXY, self._manager)
            process = self._spawn("proxy", arguments, variables, listener, shared)
        self._follow(Role("proxy", process, None))

    def _start_manager(self) -> None:
        process = self._spawn("rm", self._spec.arguments(MANAGER), {}, self._manager_listener)
        self._follow(Role("rm", process, self._start_manager))

    def _start_workers(self, indices: Collection[int]) -> None:
        for index in indices:
            taken = self._gpu_rows.values()
            self._gpu_rows.setdefault(index, next(n for n in itertools.count() if n not in taken))
            for host in range(self._spec.shape.hosts):
                self._start_worker(index, host)

    def _end_workers(self, indices: Collection[int]) -> None:
        self._gpu_rows = {n: row for n, row in self._gpu_rows.items() if n not in indices}
        theirs = tuple(f"worker-{index}-" for index in indices)
        self._due = {name: due for name, due in self._due.items() if not name.startswith(theirs)}
        workers = [child for child in self.children.values() if child.name.startswith(theirs)]
        for child in workers:
            self.children.pop(child.name).process.kill()
        for child in workers:
            child.process.wait()

    def _start_worker(self, index: int, host: int) -> None:
        name, flags = f"worker-{index}-{host}", [f"--slice={index}", f"--host={host}", "--port=0"]
        arguments = [*self._spec.arguments(WORKER, self._manager), *flags]
        process: Child | Fork
        if self._template is None:
            gpus = self._gpus.get((self._gpu_rows[index], host), {})
            process = self._spawn(name, arguments, gpus)
        else:
            arguments.append(f"--log-level={self._log_level}")
            process = self._template.fork("byways", arguments, {}, stderr=self._log_of(name))
        restart = functools.partial(self._start_worker, index, host)
        self._follow(Role(name, process, restart, (index, host)))

    def _spawn(
        self,
        name: str,
        arguments: list[str],
        variables: dict[str, str],
        listener: socket.socket | None = None,
        shared: Sequence[socket.socket] = (),
    ) -> Child:
        environment = self._environment | variables
        if listener is not None:
            environment[LISTENER_VARIABLE] = str(listener.fileno())
        return Child(
            "byways",
            [*arguments, f"--log-level={self._log_level}"],
            environment,
            inherited=[listener, *shared] if listener else shared,
            stdout=subprocess.DEVNULL,
            stderr=self._log_of(name),
            own_session=True,  # Ctrl-C is for the user's program.
        )

    def _log_of(self, name: str) -> Path | None:
        return self._log_dir and self._log_dir / f"{name}.log"

    def _follow(self, child: Role) -> None:
        self.children[child.name] = child

        def wait() -> None:
            child.process.wait()
            self._events.put(child)

        self._threads.start(f"byways-{child.name}", wait)

    def _exited(self, child: Role) -> None:
        if self.children.get(child.name) is not child:  # It was ended on purpose.
            return
        del self.children[child.name]
        how = child.process.fate
        if child.name == TEMPLATE and self._template is not None:
            self._template.refuse_waiting()
        if child.restart is None or not self.established:
            where = f"; its log is in {self._log_dir}" if self._log_dir else ""
            self.failure = f"the cluster has ended, because its {child.name} {how}{where}"
            self.failed_child = child.name
            return
        if child.position is not None and not self._may_restart(child, child.position[0]):
            return
        logger.warning("%s %s: restarting it", child.name, how)
        # A child that dies before it joins waits a little, to avoid a tight loop of restarts.
        self._due[child.name] = (0 if child.joined else child.started + 1), child.restart

    def _may_restart(self, child: Role, index: int) -> bool:
        others = [c for c in self.children.values() if c.position and c.position[0] == index]
        # Workers that die together are one restart of their slice.
        if not child.joined or all(other.joined for other in others):
            self._restarts[index] += 1
        if self._restarts[index] > self._spec.max_slice_restarts:
            limit = self._spec.max_slice_restarts
            logger.warning(
                "%s stays down: its slice has used --max-slice-restarts %d", child.name, limit
            )
            self._abandoned[index] = f"it has used --max-slice-restarts {limit}"
            self._report_abandoned()
            return False
        return True

    def _report_abandoned(self) -> None:
        if link := self._watch_link:
            # If this is lost, it is sent again after the manager's next list of workers.
            with contextlib.suppress(OSError):
                link.send(*(mem.Abandon(*each) for each in self._abandoned.items()))

    def _on_census(self, census: mem.Census) -> None:
        if self._abandoned.keys() - census.abandoned.keys():
            self._report_abandoned()
        self._present = {worker.pid: worker.address for worker in census.workers}
        fenced = {worker.pid for worker in census.fenced}
        for child in self.children.values():
            if address := self._present.get(child.process.pid or 0):
                child.joined, child.restarting = True, False
                child.absent, child.address = 0.0, address
            elif child.process.pid in fenced:
                child.process.kill()

    def _end_stuck_workers(self) -> None:
        for child in self.children.values():
            if child.position is not None and child.process.pid not in self._present:
                child.absent += _POLL_SECONDS
                # A frozen worker's port still takes connections. An `exec` closes it.
                if child.address is not None and not child.restarting:
                    child.restarting = _refuses(child.address)
                # A restarted manager cannot fence a worker that froze before joining it.
                timeout = self._spec.worker_timeout or mem.DEFAULT_WORKER_TIMEOUT
                starting = child.restarting or not child.joined
                patience = _START_SECONDS if starting else timeout + _REJOIN_SECONDS
                if child.absent > patience and self.established:
                    child.process.kill()

    def _watch(self) -> None:
        def wanted() -> bool:
            return not self.ended.is_set()

        while wanted():
            try:
                secret = self._secret.encode()
                link = self._watch_link = dial_manager(self._manager, secret, 0, wanted)
            except BywaysError:
                if wanted():
                    raise
                return
            with contextlib.closing(link), contextlib.suppress(OSError):
                link.send(mem.Watch())
                while wanted():
                    for census in link.receive(mem.decode_from_manager):
                        self._events.put(census)

    def _end_children(self) -> None:
        """Ends all the cluster's processes, the proxy first so that it reports no other as lost."""
        saving = 0.0 if self._spec.resume is None else LAST_SNAPSHOT_SECONDS
        for name, patience in ("proxy", _STOP_SECONDS + saving), (TEMPLATE, _STOP_SECONDS):
            if (child := self.children.get(name)) and isinstance(child.process, Child):
                child.process.end(patience)
        if self._template is not None:
            self._template.close()
        for child in self.children.values():
            child.process.kill()
        for child in self.children.values():
            child.process.wait()
