"""The worker process: it joins the cluster, sends heartbeats, and serves one lease at a time."""

import contextlib
import gc
import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from typing import IO

from byways.base import process
from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.base.threads import Threads
from byways.base.topology import SliceShape
from byways.ifrt.versions import own_jaxlib
from byways.platforms import SlicePlatform, load_platform
from byways.platforms.preload import preload
from byways.protocol import fanout
from byways.protocol import instructions as ins
from byways.protocol import membership as mem
from byways.protocol.hardware import CPU
from byways.protocol.runtimes import RuntimeStarted, StartRuntime
from byways.protocol.sessions import RESTART_SECONDS
from byways.transport.blocking import Link
from byways.transport.blocking_stream import AcceptedLink, AcceptedLinks
from byways.transport.dialing import dial_manager
from byways.transport.secret import HandshakeError
from byways.transport.sockets import LISTENER_VARIABLE, tune
from byways.worker import restart
from byways.worker.active_lease import ActiveLease
from byways.worker.buffers.blocks import Block

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_FAREWELL_SECONDS = 2.0
_SPARE_ATTEMPTS = 1000


@dataclass(frozen=True)
class WorkerConfig:
    """A worker's settings: its manager, its position in its slice, its platform and timeouts."""

    manager: Address
    secret: bytes
    slice: int
    host: int
    shape: SliceShape
    advertise: str | None = None
    device_memory: int | None = None
    grace_period: float = mem.DEFAULT_GRACE_PERIOD
    startup_timeout: float = mem.DEFAULT_STARTUP_TIMEOUT
    sidecar_python: str = sys.executable
    platform: str = CPU
    preload: tuple[str, ...] = ()


class _PreemptedError(BaseException):
    pass


def _exit_for(error: Exception) -> None:
    logger.critical("a thread that the worker cannot do without has failed", exc_info=error)
    os._exit(1)


def _log(error: Exception) -> None:
    logger.error("ended a link, whose thread has failed", exc_info=error)


class Worker:
    """The worker process. It stays joined to the manager, and serves one lease at a time."""

    def __init__(self, config: WorkerConfig, listener: socket.socket) -> None:
        self._config, self._listener = config, listener
        self._platform = load_platform(config.platform, config.shape.counts[config.host])
        preload(config.preload)
        self._worker_id = secrets.token_hex(8)
        self._ip = ""
        self._manager: Link | None = None
        self._active_lease: ActiveLease | None = None
        self._lock = threading.Lock()
        self._links = AcceptedLinks(config.secret)
        self._vital_threads, self._link_threads = Threads(_exit_for), Threads(_log)
        """Two groups of threads. If a vital thread fails, the process exits.

        If a link's thread fails, only that link ends.
        """
        self._attempts = 0
        self._restart_file: IO[bytes] | None = None
        """The file of saved arrays. Once it is set, the worker is about to restart."""
        self._restored: tuple[str, dict[int, dict[int, Block]]] | None = None
        """After a restart: the lease's id, and the arrays by session number and array id.

        They are kept here until the proxy attaches again.
        """
        self._expected_until = time.monotonic() + config.grace_period
        if unpacked := restart.unpack():
            identity, blocks = unpacked
            self._worker_id, self._attempts = identity.worker_id, identity.attempts
            self._restored = identity.lease, blocks
        self._leaving = self._handing_over = self._runtime_taken = False
        gc.freeze()  # Keeps later collections, which hold the GIL, short.

    def run(self) -> int:
        """Serve until the worker is preempted or replaced, or has lost the head for too long."""
        signal.signal(signal.SIGTERM, self._preempt)
        self._vital_threads.start("accept", self._accept)
        self._vital_threads.start("heartbeat", self._beat_for_ever)
        logger.info("Pathways Server serving on %s", Address.of(self._listener))
        try:
            while True:
                self._follow_manager(self._dial_manager())
        except _PreemptedError:
            logger.info("got SIGTERM: leaving the cluster")
            self._announce_leaving()
            return 128 + signal.SIGTERM

    def _announce_leaving(self) -> None:
        """Tell the manager that we leave, so that the proxy hears why before our sockets close."""
        leave, active_lease = mem.Leave(self._worker_id), self._active_lease
        if self._manager is not None:
            with contextlib.suppress(OSError):
                self._manager.send(leave)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while (
            active_lease
            and not active_lease.ended.wait(_RETRY_SECONDS)
            and time.monotonic() < deadline
        ):
            with contextlib.suppress(OSError):  # The connection may have broken.
                link = Link.dial(self._config.manager, self._config.secret, _RETRY_SECONDS)
                with contextlib.closing(link):
                    link.send(leave)

    def _preempt(self, *_: object) -> None:
        first, self._leaving, active_lease = not self._leaving, True, self._active_lease
        if first and active_lease is not None and active_lease.grace:
            self._handing_over = True
            self._vital_threads.start("hand-over", self._hand_over, active_lease)
        elif not self._handing_over:  # Slurm may send the signal twice.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            raise _PreemptedError

    def _hand_over(self, active_lease: ActiveLease) -> None:
        logger.info("got SIGTERM: handing arrays over, for up to %g s", active_lease.grace)
        if not active_lease.hand_over():
            logger.warning("--preemption-grace is over, so some work will be replayed")
        self._handing_over = False
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _dial_manager(self) -> Link:
        config = self._config
        patience = config.grace_period if self._attempts else config.startup_timeout
        # Keep dialing while we serve a proxy: it outlasts its manager for a time, and then exits.
        return dial_manager(
            config.manager, config.secret, patience, lambda: bool(self._active_lease)
        )

    def _follow_manager(self, link: Link) -> None:
        config = self._config
        # The address that reaches the manager is the one that other hosts are likeliest to reach.
        self._ip = config.advertise or Address.of(link.socket).host
        info = mem.WorkerInfo(
            self._worker_id,
            config.slice,
            config.host,
            config.shape,
            Address(self._ip, Address.of(self._listener).port),
            socket.gethostname(),
            os.getpid(),
            config.device_memory,
            own_jaxlib(),
            self._platform.hardware,
            self._platform.runtime_ports if isinstance(self._platform, SlicePlatform) else (),
        )
        try:
            with self._lock:
                self._attempts += 1
                link.send(mem.Join(info, self._lease(), self._attempts))
                self._manager = link
            while True:
                for message in link.receive(mem.decode_from_manager):
                    if isinstance(message, mem.Welcome):
                        tune(link.socket, message.worker_timeout)
                    elif isinstance(message, mem.Revoke):
                        if (
                            active_lease := self._active_lease
                        ) and active_lease.lease == message.lease:
                            active_lease.end()
                        elif (restored := self._restored) and restored[0] == message.lease:
                            self._restored = None
                    elif isinstance(message, mem.Fence):
                        return self._obey(message, link)
        except OSError as error:
            logger.info("lost the resource manager (%s)", error)
            link.close()

    def _obey(self, fence: mem.Fence, link: Link) -> None:
        link.close()
        if fence.final:
            raise BywaysError(fence.reason)
        logger.warning("fenced off (%s): dropping every array, and joining again", fence.reason)
        self._worker_id, self._restored = secrets.token_hex(8), None
        if active_lease := self._active_lease:
            active_lease.end()

    def _lease(self) -> str | None:
        if time.monotonic() > self._expected_until:
            self._restored = None
        restored, active_lease = self._restored, self._active_lease
        return active_lease.lease if active_lease else restored[0] if restored else None

    def _beat(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # The main thread notices, and dials again.
            if self._manager is not None:
                self._manager.send(
                    mem.Beat(self._lease(), RESTART_SECONDS * bool(self._restart_file))
                )

    def _beat_for_ever(self) -> None:
        while True:
            time.sleep(mem.HEARTBEAT_SECONDS)
            self._beat()

    def _accept(self) -> None:
        while True:
            sock = None
            try:
                sock, _ = self._listener.accept()
                self._link_threads.start("link", self._serve, sock)
            except (OSError, RuntimeError) as error:
                logger.warning("cannot accept a connection: %s", error)
                if sock is not None:
                    sock.close()
                time.sleep(_RETRY_SECONDS)

    def _serve(self, sock: socket.socket) -> None:
        if self._restart_file is not None:
            return sock.close()  # The dialer tries again, and finds the restarted worker.
        try:
            link = self._links.accept(sock)
        except OSError as error:
            # The manager connects and hangs up, to learn whether we live.
            level = logging.INFO if isinstance(error, HandshakeError) else logging.DEBUG
            return logger.log(level, "refused a connection: %s", error)
        if link is None:
            return
        try:
            for opening in link.receive(fanout.decode_opening)[:1]:
                if isinstance(opening, ins.Attach):
                    self._serve_lease(link, opening)
                elif isinstance(opening, StartRuntime):
                    self._start_runtime(link, opening)
                elif (active_lease := self._active_lease) and active_lease.lease == opening.lease:
                    link.patience = None  # The link may stay broken until its dialer needs it.
                    active_lease.serve(link, opening)
        except OSError as error:
            logger.debug("a link closed: %s", error)
        finally:
            link.close()

    def _start_runtime(self, link: AcceptedLink, start: StartRuntime) -> None:
        """Start the TPU runtime on another thread, and serve the proxy's `link` on this one.

        This thread must keep reading the link: if the start hangs, only the link's closing can end
        the wait.
        """
        with self._lock:
            platform, taken, self._runtime_taken = self._platform, self._runtime_taken, True
        if taken or not isinstance(platform, SlicePlatform):
            return logger.warning("refused a proxy: this worker already serves one")

        def answer() -> None:
            try:
                started = RuntimeStarted(platform.start_runtime(start))
            except Exception as error:
                started = RuntimeStarted(0, f"its TPU runtime did not start: {error}")
            with contextlib.suppress(OSError):
                link.send(started)

        try:
            logger.info("starting the TPU runtime for slice %d", start.slice)
            link.give_up_after(start.timeout)
            self._link_threads.start("runtime", answer)
            self._serve_lease(link, link.receive(fanout.decode_opening)[0])
        finally:
            self._restart_process()

    def _pack(self, sessions: dict[int, dict[int, Block]]) -> None:
        # Skip ahead, since the manager ignores an attempt number below the last that it saw.
        attempts = self._attempts + _SPARE_ATTEMPTS
        identity = restart.Identity(self._worker_id, attempts, self._lease() or "")
        self._restart_file = restart.pack(identity, sessions)
        self._beat()

    def _restart_process(
        self, why: str = "since a process has only one client for its devices"
    ) -> None:
        if not self._leaving:
            logger.info("starting afresh, %s", why)
            inherited = {}
            if self._restart_file is not None:
                inherited[restart.RESTART_FILE_VARIABLE] = self._restart_file.fileno()
                inherited[LISTENER_VARIABLE] = self._listener.fileno()
            process.start_again(f"--startup-timeout={self._config.grace_period}", inherited)

    def _serve_lease(self, link: AcceptedLink, attach: ins.Attach) -> None:
        secret, python = self._config.secret, self._config.sidecar_python
        port = Address.of(self._listener).port
        active_lease = ActiveLease(
            link, attach, self._platform, self._ip, secret, python, port, self._pack
        )
        with self._lock:
            if self._active_lease is not None:
                return logger.warning("refused a proxy: this worker already serves one")
            if (restored := self._restored) and restored[0] == attach.lease:
                active_lease.restore_blocks(restored[1])
                restored[1].clear()
            self._active_lease, self._restored = active_lease, None
        logger.info("serving as %s", attach.name)
        try:
            devices = [count for hosts, count in attach.devices for _ in range(hosts)]
            self._platform.enlist(attach.host, devices, self._ip)
            link.give_up_after(attach.timeout, mem.CUT_OFF_TIMEOUTS * attach.timeout)
            self._beat()
            active_lease.dispatch()
        finally:
            if self._restart_file is not None:
                self._restart_process("with its arrays, to stop an abandoned program")
            logger.info("no longer serving as %s: every array is dropped", attach.name)
            if self._platform.spent:
                self._restart_process()
            if active_lease.has_runaway:
                self._restart_process("to stop a cancelled program")
            self._active_lease = None
            self._beat()
            self._platform.collect()
