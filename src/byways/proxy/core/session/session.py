"""One client's session, which takes its requests in order and passes each to a handler.

    requests -> table and log -> scheduler -> workers

Handlers check a request against the table, and append ops to the log. Only the scheduler, uploads
and downloads know which workers there are.
"""

import functools
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from byways.base.errors import Code, Failure, FailureError, refusal
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.replies import ReplyTo
from byways.ifrt.wire import first_unknown_field
from byways.protocol import instructions as ins
from byways.protocol.sessions import Interrupt
from byways.proxy.core.cluster.device_lists import DeviceLists
from byways.proxy.core.cluster.memory_accounting import MemoryAccounting
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.downloads import Downloads
from byways.proxy.core.data.mover import Mover
from byways.proxy.core.data.plugin_transfers import EarlyRequestError, PluginTransfers
from byways.proxy.core.data.spill_buffer import SpillBuffer
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.dispatch import throttle
from byways.proxy.core.dispatch.scheduler import Scheduler
from byways.proxy.core.dispatch.shares import Account, Shares
from byways.proxy.core.ops.log import REORDERABLE, Log
from byways.proxy.core.ops.ops import Op, Unload
from byways.proxy.core.ops.reply_queue import ReplyQueue
from byways.proxy.core.ops.table import Table
from byways.proxy.core.programs.loading import Loader
from byways.proxy.core.recovery.assembly import make_repairer
from byways.proxy.core.recovery.outages import Outages
from byways.proxy.core.recovery.repairer import Repairer
from byways.proxy.core.resume.resumer import Resumer, Shared
from byways.proxy.core.services.callbacks import Callbacks
from byways.proxy.core.services.compiling import Compiler, Compiling
from byways.proxy.core.services.published import Published
from byways.proxy.core.session.array_requests import ArrayRequests
from byways.proxy.core.session.client import Client, Nobody
from byways.proxy.core.session.failures import Failures
from byways.proxy.core.session.host_requests import HostRequests
from byways.proxy.core.session.program_requests import ProgramRequests

logger = logging.getLogger(__name__)

Handler = Callable[[ReplyTo, Any], None]
MAX_HELD_OPS = 128
_INTERRUPTED = Failure.of(
    Code.CANCELLED, "its program was interrupted, with `byways interrupt` or `byways.interrupt()`"
)
_FIELDS = {field.name: field.number for field in pb.Request.DESCRIPTOR.fields}


class Owner(Protocol):
    """What a session needs of the proxy."""

    device_lists: DeviceLists
    memory_accounting: MemoryAccounting
    spill_buffer: SpillBuffer
    outages: Outages | None
    published: Published
    shares: Shares
    direct_moves: bool
    clock: Callable[[], float]
    compiler: Compiler
    wake: Callable[[], None]
    now: Callable[[], datetime]

    @property
    def resumption(self) -> Shared | None: ...

    def compiled(self, session: "Session", name: str, seconds: float) -> None: ...

    def init(self, session: "Session", reply_to: ReplyTo) -> None: ...

    def close(
        self, session: "Session", failure: Failure | None = None, saves: bool = True
    ) -> None: ...


class Session:
    """All that the proxy keeps for one client: its arrays, its log, and the parts that serve it."""

    def __init__(self, owner: Owner, workers: Workers, client: Client, name: str) -> None:
        self._owner, self._workers, self.client, self.name = owner, workers, client, name
        self.number = workers.session
        self.id = secrets.randbits(64)
        """The session's id. It is the only credential on host buffer RPCs, so it is random."""
        self.requests = 0
        self.admitted = self.closed = False
        self.detached: float | None = None
        """Seconds spent waiting for the client to reconnect, or None while it is connected."""
        self._unread: deque[bytes] = deque()
        self._interrupted_requests = 0
        """How many of the unread requests came before the last interrupt."""
        self._interrupts = 0
        """The serial number of the client's last completed interrupt."""
        self._handlers: dict[str | None, Handler] = {
            "init_request": lambda reply_to, _: owner.init(self, reply_to)
        }
        self.log = log = Log(owner.outages is not None, owner.wake)
        self.table = table = Table(owner.device_lists, workers.fleet, owner.memory_accounting, log)
        self.account = Account(owner.shares, lambda: log.backlogged)
        self.reply_queue = reply_queue = ReplyQueue(owner.wake)
        self.uploads = uploads = Uploads(workers, owner.spill_buffer, owner.wake)
        self.downloads = Downloads(workers, log, reply_queue)
        self.transfers = transfers = PluginTransfers(
            table, log, uploads, self.downloads, reply_queue.handles, owner.wake
        )
        self.callbacks = Callbacks(owner.wake)
        self.throttle = throttle.Throttle(workers, self.callbacks, owner.wake)
        self.scheduler = Scheduler(
            workers,
            log,
            self.throttle,
            reply_queue,
            uploads,
            self.downloads,
            self.callbacks,
            owner.direct_moves,
        )
        self._failures = Failures(table, log, self.scheduler)
        self.repairer: Repairer | None = None
        self.resumer: Resumer | None = None
        if (outages := owner.outages) is not None:
            shared, fail = owner.resumption, self._failures.fail_arrays
            files = shared.record if shared else None
            self.repairer = repairer = make_repairer(
                self, workers, owner.device_lists, outages, files, fail, owner.wake
            )
            if shared and not isinstance(client, Nobody):
                self.resumer = Resumer(self, repairer, workers, outages, shared, fail, owner.wake)
                self._failures.before = self.resumer.note_failure
        log.issue, log.live = (self.resumer or self.repairer or self.scheduler).issue, table.arrays
        self.compiling = Compiling(
            self.number,
            owner.compiler,
            owner.device_lists,
            uploads,
            reply_queue,
            self.guard,
            owner.clock,
        )
        self.compiling.on_compiled = functools.partial(owner.compiled, self)
        mover = Mover(table, log)
        loader = Loader(
            self,
            owner.published,
            self._end_interrupt,
            mover,
            transfers,
            workers.numbers,
            reply_queue.handles,
            owner.now,
        )
        self.programs = ProgramRequests(table, loader, reply_queue, self.compiling, transfers)
        self._once_admitted: dict[str, Any] = {
            "check_future": reply_queue.check_future,
            "loaded_executable_fetch_execute_result": reply_queue.check_execution,
            **self.programs.handlers,
            **ArrayRequests(table, log, mover, reply_queue).handlers,
            **HostRequests(table, log, mover, reply_queue, uploads, transfers).handlers,
        }

    def admit(self) -> None:
        self._handlers = {f"{name}_request": each for name, each in self._once_admitted.items()}
        self.admitted = True

    @property
    def held_back(self) -> bool:
        """True while backpressure pauses this client, because it has too much unfinished work."""
        load, untold, held = self.throttle, self.downloads.untold, self.log.held
        if load.units <= throttle.LIMIT and not (untold or held):
            return False
        return (
            load.exceeds(load.units, throttle.LIMIT)
            or load.exceeds(len(untold), throttle.LIMIT)
            or load.exceeds(len(held), MAX_HELD_OPS)
        )

    def uses(self, index: int) -> bool:
        """Whether this client may still need the slice `index`.

        Once the client has used the slice, an array on any other slice counts too, since its data
        may still be in transit from this one.
        """
        return bool(
            self.log.held
            or self.log.absent
            or (
                self._workers.touched >> index & 1
                and (
                    any(self.table.arrays())
                    or self.downloads.busy
                    or self.scheduler.has_state
                    or self._workers.open_queries()
                )
            )
        )

    def receive(self, data: bytes) -> None:
        if self._unread or self.held_back:
            self._unread.append(data)
            self.client.holding = True
        else:
            self._handle(data)

    def resume(self) -> None:
        """Continue with the ops and requests that had to wait, as far as backpressure allows."""
        if (repairer := self.repairer) is not None and repairer.repair is not None:
            repairer.advance()
        if (resumer := self.resumer) is not None:
            resumer.advance()
        if self.log.held:
            self.log.resume()
        if repairer is not None:
            repairer.protector.snapshot_if_due()
        if self._unread:
            if self._interrupted_requests:
                self._handle_interrupted()
            while self._unread and not (self.held_back or self.transfers.awaited):
                self._handle(self._unread.popleft())
            if not self._unread:
                self.client.release()
        if resumer is not None and resumer.may_await_callback:
            self.log.resume_independent()
        self.uploads.pump()
        if resumer is not None and resumer.unreadable:
            self._owner.close(self, resumer.unreadable)
        elif resumer is not None and resumer.has_failures:
            self.resume()

    def catch_up(self) -> None:
        """Issue the ops that were delayed only in the hope of combining them with later data."""
        self.log.catch_up()
        if self.log.held:
            self.uploads.may_wait = False
            self.log.resume()
            self.uploads.may_wait = True
            self.resume()

    def tick(self, elapsed: float) -> None:
        held: Iterable[Op] = self.log.held.values()
        if self.resumer is not None and self.resumer.may_await_callback:
            held = (op for op in held if not isinstance(op, (*REORDERABLE, Unload)))
        waits = self.held_back or bool(self._unread) or any(held)
        self.callbacks.tick(elapsed, waits and self.detached is None)
        # `Account.may_run` sets this again if the client's next run must still wait its turn.
        self.account.waiting = False
        self.scheduler.gangs.tick(elapsed, self.table.arrays())
        if self.repairer is not None:
            self.repairer.protector.tick(elapsed)
        if self.resumer is not None:
            self.resumer.tick(elapsed)

    def take_turns(self, enforced: bool) -> None:
        self.account.reset()
        self.log.allow_fused_loops(not enforced)
        self.scheduler.runs.account = self.account if enforced else None

    def send_replies(self, timely: bool = False) -> None:
        if replies := self.reply_queue.take(timely):
            self.client.send(*replies)

    def guard(self, step: Callable[..., object], *arguments: Any) -> None:
        """Call `step` unless the session is closed. An exception ends only this session."""
        try:
            if not self.closed:
                step(*arguments)
        except Exception as error:
            self.abort(error)

    def abort(self, error: Exception) -> None:
        """End the session after an unexpected error, since a request may have half taken effect."""
        if not isinstance(error, DecodeError | ValueError):
            logger.error("failed on a request of client %s", self.name, exc_info=error)
        text = f"the proxy could not follow a request: {type(error).__name__}: {error}"
        self._owner.close(self, Failure.of(Code.INVALID_ARGUMENT, text), saves=False)

    def _handle(self, data: bytes) -> None:
        try:
            request = pb.Request.FromString(data)
            name, metadata = request.WhichOneof("request"), request.request_metadata
            reply_to = ReplyTo(
                metadata.op_id, metadata.user_context_id, _FIELDS[name] if name else 0
            )
            try:
                if name is None or (handler := self._handlers.get(name)) is None:
                    raise self._unknown(request, name)
                handler(reply_to, getattr(request, name))
            except FailureError as error:
                self.reply_queue.reply(reply_to, error.failure)
            except EarlyRequestError:
                self.client.holding = True
                return self._unread.appendleft(data)
            self.requests += 1
            if self.repairer is not None:
                self.repairer.protector.snapshot_if_due()
        except Exception as error:
            self.abort(error)

    def _unknown(self, request: pb.Request, name: str | None) -> FailureError:
        if not self.admitted or name == "init_request":
            return refusal("a session begins with one InitRequest", Code.FAILED_PRECONDITION)
        what = name.title().replace("_", "") if name else f"field {first_unknown_field(request)}"
        return refusal(f"Byways does not implement the IFRT request {what}", Code.UNIMPLEMENTED)

    def lose(self, index: int, error: Failure, awaited: bool) -> None:
        """Give up on the lost slice `index`: fail the arrays and the unsent ops that need it.

        The workers fail the ops already sent. `awaited` says whether the proxy had waited for a
        replacement.
        """
        self.scheduler.gangs.lose(1 << index)
        self.scheduler.calls.objects.lose_slice(index)
        lost = self._failures.fail_slice(index, error)
        self.downloads.lose(error)
        if self.repairer is not None:
            self.repairer.give_up(index, error, lost, awaited)

    def repair(self, index: int, by_fault: bool) -> None:
        """Start to repair a lost slice: ops that need its arrays are held until it is replaced."""
        assert self.repairer is not None
        self.scheduler.gangs.lose(1 << index)
        self.repairer.lose(index, by_fault)

    def interrupt(self) -> None:
        """Cancel every run that this client has requested so far, whether running or waiting."""
        workers = self._workers
        self.scheduler.gangs.lose(-1)
        self.account.reset()
        workers.post(workers.fleet.in_use(), Interrupt(self.number, _INTERRUPTED))
        self.callbacks.fail_all(_INTERRUPTED)
        self._failures.fail_runs(_INTERRUPTED)
        if self.repairer is not None:
            self.repairer.interrupt(_INTERRUPTED)
        self._interrupted_requests = len(self._unread)
        self._handle_interrupted()
        self.client.release()
        self.resume()
        self._owner.wake()

    def _handle_interrupted(self) -> None:
        """Handle the requests that were paused at an interrupt, and cancel their runs."""
        programs, later = self.programs, len(self._unread) - self._interrupted_requests
        before, programs.cancelled = programs.cancelled, _INTERRUPTED
        while len(self._unread) > later and programs.cancelled and not self.transfers.awaited:
            self._handle(self._unread.popleft())
        self._interrupted_requests = max(len(self._unread) - later, 0) if programs.cancelled else 0
        programs.cancelled = programs.cancelled and before

    def interrupt_until(self, serial: int) -> None:
        """Cancel the client's runs, including those that are still on their way to the proxy.

        The client also sends the interrupt numbered `serial` in line with its requests, and every
        run that arrives before that is cancelled.
        """
        if serial > self._interrupts:
            self.programs.cancelled = _INTERRUPTED
            self.interrupt()

    def _end_interrupt(self, serial: int) -> None:
        self._interrupts, begun, self.programs.cancelled = serial, self.programs.cancelled, None
        if not begun:
            # These requests came after the interrupt, so their runs must not be cancelled.
            unread, self._unread = self._unread, deque()
            self.interrupt()
            self._unread = unread

    def is_safe(self, handles: Sequence[int]) -> bool:
        """Whether the safe copies of all these arrays have ended. Always True if repair is off."""
        if (repairer := self.repairer) is None:
            return True
        settled = repairer.protector.snapshotter.has_settled
        return all(map(settled, handles)) and self.log.absent.isdisjoint(handles)

    def leave(self) -> None:
        """Cut the session off from its client. Its arrays stay for a last snapshot."""
        assert self.resumer is not None
        self.client, self._handlers = Nobody(), {}
        self._unread.clear()
        self.resumer.leave()
        self.compiling.close()
        self.transfers.close()
        self.callbacks.close()
        self.uploads.cut_off(0, "the client has left")

    def close(self) -> None:
        self.closed = True
        self._unread.clear()
        self.log.close()
        if self.repairer is not None:
            self.repairer.close()
        if self.resumer is not None:
            self.resumer.close()
        self.compiling.close()
        self.programs.close()
        self.table.close()
        self.transfers.close()
        self.uploads.close()
        self.downloads.lose(Failure.of(Code.CANCELLED, "the session has ended"), everything=True)
        if self.admitted:
            self.callbacks.close()
            self._workers.post(self._workers.fleet.in_use(), ins.CloseSession(self.number))
