"""Runs the proxy's compiler processes, and caches compiled programs in memory."""

import asyncio
import functools
import hashlib
import itertools
import logging
import os
import socket
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from byways.base.children import Child
from byways.base.errors import BywaysError, Failure
from byways.base.forking import Fork, Template
from byways.protocol import programs
from byways.protocol.hardware import CPU
from byways.protocol.messages import Buffer, encode
from byways.protocol.partitioning import questions_in
from byways.protocol.readings import Histogram
from byways.proxy.core.services.compilations import Compilations, Fail, Job, Kill, RunJob, Start
from byways.proxy.core.services.compiling import CompiledProgram
from byways.transport.aio import Link

logger = logging.getLogger(__name__)

_CACHE_BYTES = 64 << 20
_INLINE_BYTES = 1 << 20
_CHECK_SECONDS = 7.0
_TICK_SECONDS = 1.0

T = TypeVar("T")
Callback = Callable[[CompiledProgram | Failure], None]


@dataclass(slots=True)
class _Peer:
    child: Child | Fork
    link: Link
    checks: list["asyncio.Future[str | None]"] = field(default_factory=list)
    builds: dict[int, Callable[[bytes], None]] = field(default_factory=dict)

    def answer_checks(self, problem: str | None) -> None:
        while self.checks:
            self.checks.pop().set_result(problem)


def _identify(source: programs.Source) -> tuple[bytes, bytes]:
    encoded = encode(source)
    return hashlib.sha256(encoded).digest(), encoded


def _size(program: CompiledProgram) -> int:
    return len(program.binary) + len(program.description.text) + len(program.description.metadata)


def _deliver(callback: Callable[[T], None], outcome: T) -> None:
    try:
        callback(outcome)
    except Exception:
        logger.exception("could not hand a client its compiled program")


class CompilerProcess:
    """Starts, feeds and kills compiler processes, as `Compilations` decides."""

    def __init__(self, settings: programs.Settings) -> None:
        self.settings = settings
        self.counts: Counter[programs.Origin] = Counter()
        """The number of programs so far, by origin. Hits in the memory cache are not counted."""
        self.times = {origin: Histogram() for origin in programs.Origin}
        self.failures = self._memory_hits = 0
        self._compilations: Compilations[Callback] = Compilations()
        self._peers: dict[int, _Peer] = {}
        self._tasks: asyncio.TaskGroup | None = None
        self._cache: OrderedDict[bytes, CompiledProgram] = OrderedDict()
        self._cached_bytes = 0
        self._build_jobs = itertools.count(1)
        self._template = Template.inherited()
        self._problem: str | None = None
        self._checked = asyncio.Event()
        refusable = settings.scratch is not None or settings.xla_flags or settings.preload
        if not refusable and settings.platform == CPU:
            self._checked.set()

    async def start(self) -> "asyncio.Task[None]":
        """Start the compiler, and return the task that runs it. Cancel that task to stop it.

        Raises `BywaysError` if the compiler refuses its settings.
        """
        running, checked = (
            asyncio.create_task(self._run()),
            asyncio.create_task(self._checked.wait()),
        )
        await asyncio.wait([running, checked], return_when=asyncio.FIRST_COMPLETED)
        checked.cancel()
        if running.done():
            running.result()
        if self._problem is not None:
            running.cancel()
            await asyncio.wait([running])
            raise BywaysError(self._problem)
        return running

    def cache_hits(self) -> dict[str, int]:
        return {"memory": self._memory_hits, "scratch": self.counts[programs.Origin.SCRATCH]}

    def ages(self) -> list[float]:
        """For each unfinished compilation, the seconds since it was requested."""
        return [time.monotonic() - job.began for job in self._compilations.jobs.values()]

    async def check_scratch(self) -> str | None:
        """Why the compiler cannot write to the scratch location, or None if no problem is known."""
        if (peer := next(iter(self._peers.values()), None)) is None:
            return None
        peer.checks.append(answer := asyncio.get_running_loop().create_future())
        peer.link.send(programs.Check())
        await asyncio.wait([answer], timeout=_CHECK_SECONDS)
        return answer.result() if answer.done() else f"no answer in {_CHECK_SECONDS:g} s"

    def compile(self, client: int, source: programs.Source, callback: Callback) -> None:
        def identified(identity: tuple[bytes, bytes]) -> None:
            key, encoded = identity
            if client not in self._compilations.clients:  # The client left during the hashing.
                return
            if key in self._cache:
                self._cache.move_to_end(key)
                self._memory_hits += 1
                return callback(self._cache[key])
            self._compilations.ask(client, key, encoded, callback, time.monotonic())
            self._act()

        self._compilations.clients.add(client)
        if len(source.module) <= _INLINE_BYTES:
            return identified(_identify(source))
        self.aside(functools.partial(_identify, source), identified)

    def find_build(self, key: str, then: Callable[[bytes], None]) -> None:
        self.keep_build(key, b"", then)

    def keep_build(self, key: str, executable: bytes, then: Callable[[bytes], None]) -> None:
        peer = next(iter(self._peers.values()), None)
        if peer is None or self.settings.scratch is None:
            return then(b"")
        peer.builds[job := next(self._build_jobs)] = then
        peer.link.send(programs.UseBuild(job, key), payload=executable)

    def aside(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        future = asyncio.get_running_loop().run_in_executor(None, work)
        future.add_done_callback(lambda _: _deliver(then, future.result()))

    def forget(self, client: int) -> None:
        self._compilations.forget(client)
        self._act()

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            try:
                while True:
                    self._act()
                    await asyncio.sleep(_TICK_SECONDS)
                    self._compilations.tick(_TICK_SECONDS)
            finally:
                self._tasks = None

    def _act(self) -> None:
        if self._tasks is None:
            return
        failed = []
        for action in self._compilations.take_actions():
            match action:
                case Start(number):
                    self._tasks.create_task(self._keep(number))
                case Kill(number):
                    self._peers.pop(number).child.kill()
                case RunJob(number, job):
                    self._peers[number].link.send(programs.Compile(job.number), payload=job.source)
                case Fail():
                    failed.append(action)
        for action in failed:  # Failures come last, since a callback may cause further events.
            self._finish(action.job, action.failure)

    async def _keep(self, number: int) -> None:
        """Run one compiler process, and report its death unless the proxy killed it."""
        try:
            fate = await self._serve(number)
        except OSError as error:
            fate = f"could not be started: {error}"
        if fate is None:
            return
        logger.warning("a compiler process %s", fate)
        if not self._checked.is_set():
            self._check(
                f"the compiler could not start with the XLA flags {self.settings.xla_flags!r}: "
                "XLA's own message is in the proxy's log"
            )
        self._compilations.died(number, fate)
        self._act()

    async def _serve(self, number: int) -> str | None:
        """Start a process and wait for its end. Returns how it ended, or None if we killed it."""
        link, closed = Link(programs.decode_from_compiler), asyncio.Event()
        link.on_messages = functools.partial(self._hear, number)
        link.on_close = lambda _: closed.set()
        ours, theirs = socket.socketpair()
        with theirs:
            await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=ours)
            child = self._start(theirs.fileno())
        self._peers[number] = peer = _Peer(child, link)
        try:
            # Once the link closes, the process has freed its memory, so reaping it does not block.
            await closed.wait()
        finally:
            link.close()
            child.end()
            peer.answer_checks(None)
            while peer.builds:
                _deliver(peer.builds.popitem()[1], b"")
        return child.fate if self._peers.pop(number, None) else None

    def _start(self, link: int) -> Child | Fork:
        module, arguments = "byways.compiler.server", [msgspec.json.encode(self.settings).decode()]
        variables = {"XLA_FLAGS": self.settings.xla_flags}
        if self._template is not None:
            return self._template.fork(module, arguments, variables, stdin=link)
        return Child(module, arguments, os.environ | variables, stdin=link, own_session=True)

    def _hear(self, number: int, messages: list[Any], payload: Buffer) -> None:
        for message in messages:
            if number not in self._peers:
                return
            if isinstance(message, programs.Checked):
                self._peers[number].answer_checks(message.problem)
            elif isinstance(message, programs.BuildUsed):
                _deliver(self._peers[number].builds.pop(message.job), bytes(payload))
            elif isinstance(message, programs.Ready):
                self._check(message.problem)
                self._compilations.ready(number)
                self._act()
            else:
                job = self._compilations.finished(number, message.job)
                self._act()
                failed = isinstance(message, programs.CompileFailed)
                self._finish(job, message.error if failed else self._accept(job, message, payload))

    def _check(self, problem: str | None) -> None:
        if not self._checked.is_set():
            self._problem = problem
            self._checked.set()
        elif problem is not None:  # A problem is fatal only in the first process.
            logger.warning("%s", problem)

    def _accept(
        self, job: Job[Callback], message: programs.Compiled, binary: Buffer
    ) -> CompiledProgram:
        fingerprint = job.key.hex().encode()
        program = CompiledProgram(message.description, bytes(binary), fingerprint, message.key)
        name, seconds = message.description.signature.name, time.monotonic() - job.began
        self.counts[message.origin] += 1
        self.times[message.origin].observe(seconds)
        logger.info("program %s: %s in %.2f s", name, message.origin, seconds)
        self._cache[job.key] = program
        self._cached_bytes += _size(program)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= _size(self._cache.popitem(last=False)[1])
        return program

    def _finish(self, job: Job[Callback], outcome: CompiledProgram | Failure) -> None:
        self.failures += isinstance(outcome, Failure) and not questions_in(outcome.message)
        for callbacks in job.waiters.values():
            for callback in callbacks:
                _deliver(callback, outcome)
