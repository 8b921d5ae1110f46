"""Connects this host to the others that run a program with it, and loads and runs programs.

These steps can block, so they happen on a `Formation`'s own threads, at a `Lane`'s request.
"""

import contextlib
import functools
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic, perf_counter, sleep
from typing import Any

import msgspec

from byways.base.address import Address
from byways.base.errors import Code, Failure, FailureError
from byways.platforms import Activity, Caller, DeviceArray, Loaded, Meeting, Runner
from byways.platforms.keyvalues import KeyValues
from byways.platforms.remedies import explain
from byways.protocol.instructions import Form
from byways.protocol.programs import FusedLoop
from byways.protocol.readings import Spent
from byways.protocol.reports import Get, Put, Resign
from byways.worker.buffers.blocks import Block, when_all_settled
from byways.worker.execution import lane_events as ev
from byways.worker.execution.programs import Ahead, HostProgram, HostRun
from byways.worker.execution.silence import find_silent
from byways.worker.host import Host
from byways.worker.thread_pools import ThreadPools

# Gloo retries a refused connection for minutes. Aborting stops sooner, as the port may be reused.
_ABORT_SECONDS = 5.0
_STUCK_TIMEOUTS = 3
"""How long an aborted collective may hold an idle device, in multiples of `--worker-timeout`.

After that the worker restarts its process.
"""
_SAMPLE_SECONDS = 1.0
_ENDED = Failure.of(Code.CANCELLED, "its gang has ended")
_DEADLOCKED = "failed on some of its devices, and XLA has the others wait for them for ever"


class Flight(msgspec.Struct, gc=False):
    """A run that has been launched."""

    run: HostRun
    loaded: Loaded | None
    results: list[DeviceArray]
    wait: Callable[[], object] | Failure
    """A function that waits for the run to end, or the error if the launch failed.

    A failed launch is queued like any other, so that runs are reported in order.
    """


class Formation:
    """One attempt to connect the hosts that run programs together, and this host's runs in it.

    Its thread performs the actions, such as a launch, that its `Lane` puts in `actions`, and
    reports each outcome to `tell` as an event. After a failure the `Lane` makes a new formation.
    """

    def __init__(
        self,
        host: Host,
        thread_pools: ThreadPools,
        form: Form,
        epoch: int,
        tell: Callable[[ev.Event], None],
    ) -> None:
        self._host, self._thread_pools, self._form, self._tell = host, thread_pools, form, tell
        self.epoch = epoch
        self.actions: queue.SimpleQueue[ev.Action] = queue.SimpleQueue()
        self.runner: Runner | None = None
        scope, report = (form.session, form.gang, epoch), host.report
        self.keyvalues = KeyValues(
            lambda *entry: report(Put(*scope, *entry)), lambda key: report(Get(*scope, key))
        )
        self.endpoints: frozenset[Address] = frozenset()
        self._programs: weakref.WeakSet[HostProgram] = weakref.WeakSet()
        self.flights: deque[Flight] = deque()
        self._launched: queue.Queue[bool] = queue.Queue()
        """Wakes the thread that waits for runs: True for each launch, and False to end it."""
        self._launching: Flight | None = None
        self._landing: Flight | None = None
        self._lander: threading.Thread | None = None
        self.closed = Block(())
        """An event that fires once the formation has closed and its runs no longer use devices."""
        self.stopped = self._broken = False
        self.halted = False
        """True once a failure has made the `Lane` give up the runs that are in flight here.

        The proxy's `Resume` instruction then replaces this formation with a new one.
        """
        self.last_program = ""
        self._ahead: Ahead | None = {} if host.platform.in_flight > 1 else None
        self._lands_at_once = self._ahead is None
        self._meter, self._landed = host.meter, 0.0
        self.busy = 0.0
        """The seconds spent on runs since that total was last reported to the proxy."""
        self._thread: threading.Thread | None = None
        self._closing = threading.Lock()

    @property
    def awaited(self) -> Flight | None:
        """The run that a thread is blocked on, or None.

        That is the run whose end is being waited for, or else one whose launch has not returned.
        """
        return self._landing or self._launching

    def start(self, after: Sequence[Block] = ()) -> None:
        """Start the threads, which begin to connect once every event in `after` has fired."""
        listen = functools.partial(self.actions.put, ev.Listen(self.epoch))
        when_all_settled(list(after), listen, self._thread_pools.fail)
        try:
            if self._ahead is not None:
                self._lander = self._thread_pools.start("landing", self._serve_landings)
            self._thread = self._thread_pools.start("lane", self._serve)
        except RuntimeError:
            self._launched.put(False)
            text = f"{self._host.name} has run out of threads: raise its `ulimit -u` or pids limit"
            self._tell(ev.Listening(self.epoch, Failure.of(Code.RESOURCE_EXHAUSTED, text)))

    def dispose(self) -> None:
        """Make the formation's threads end and free their resources. This does not wait."""
        self.stopped = True
        self._meter.end(self, perf_counter())
        self.actions.put(ev.Dispose())
        if self._thread is not None and len(self._form.members) > 1:
            try:
                self._thread_pools.start("janitor", self._unblock, self._thread)
            except RuntimeError:  # There is no thread to spare, and this may free some.
                self._abort()

    def fault_in(self, flight: Flight) -> Failure | None:
        results = [array for each in (flight, *self.flights.copy()) for array in each.results]
        error = flight.loaded.fault(results) if flight.loaded else None
        return None if error is None else self._failure(flight.run, error)

    @property
    def endpoint(self) -> Address | None:
        """The address that the program's other hosts probe to check that they can reach this one.

        It is Gloo's listener if there is one, and otherwise the worker's own port.
        """
        if (runner := self.runner) is None:
            return None
        return runner.endpoint or Address(self._host.ip, self._host.port)

    def watch(self, run: HostRun) -> None:
        if (runner := self.runner) and runner.endpoint:
            runner.watch(self.endpoints, self._host.timeout)
        elif run.program.gated and (own := self.endpoint):
            with contextlib.suppress(RuntimeError):  # Out of threads. Other members watch too.
                self._thread_pools.start("watch", self._watch_peers, own, run)
                self._thread_pools.start("watch", self._watch_devices, run)

    def _is_running(self, run: HostRun) -> bool:
        return not (self.stopped or self.halted) and run.unfinished is not None

    def _activity(self) -> Activity:
        with self._closing:
            return self.runner.activity() if self.runner else Activity.WAITING

    def _watch_devices(self, run: HostRun) -> None:
        while self._is_running(run):
            if self._activity() is Activity.DEADLOCKED:
                return self._resign(run, _DEADLOCKED)
            sleep(_SAMPLE_SECONDS)

    def _watch_peers(self, own: Address, run: HostRun) -> None:
        host, matters = self._host, functools.partial(self._is_running, run)
        if peer := find_silent(own, self.endpoints, host.timeout, matters):
            text = (
                f"{run.program.signature.name} failed on {host.name}: the worker at {peer} could "
                f"not be reached for {host.timeout:g} s of a collective. `byways doctor` tries the "
                "links between workers"
            )
            self._tell(ev.Stuck(self.epoch, run.launch, Failure.of(Code.UNAVAILABLE, text)))

    def _unblock(self, thread: threading.Thread) -> None:
        deadline = monotonic() + _ABORT_SECONDS
        thread.join(0.005)
        while thread.is_alive() and monotonic() < deadline:
            self._abort()
            thread.join(0.05)
        if self._host.platform.ordered:
            self._resign_if_stuck(thread)

    def _resign_if_stuck(self, thread: threading.Thread) -> None:
        """Restart the worker if an aborted run does not end: its device can run nothing else."""
        patience, samples = _STUCK_TIMEOUTS * self._host.timeout, 0
        while thread.is_alive():
            flight = self.awaited
            self._abort()
            thread.join(_SAMPLE_SECONDS)
            if flight is None or flight is not self.awaited or not flight.run.program.collective:
                samples = 0  # A compilation, or a program with no collective, ends by itself.
                continue
            if (activity := self._activity()) is Activity.DEADLOCKED:
                return self._resign(flight.run, _DEADLOCKED)
            samples = 0 if activity is Activity.WORKING else samples + 1
            if samples * _SAMPLE_SECONDS >= patience:
                held = f"still held its devices {patience:g} s after it was aborted"
                return self._resign(flight.run, held)

    def _resign(self, run: HostRun, what_it_did: str) -> None:
        name = run.program.signature.name
        self._host.report(Resign(f"{name} {what_it_did}, so the worker starts a new process"))

    def _abort(self) -> None:
        self.keyvalues.close()
        with self._closing:
            if self.runner is not None:
                self.runner.abort(self.endpoints)

    # The rest runs on the formation's threads.

    def _serve(self) -> None:
        try:
            while not self.stopped:
                self.step()
        finally:
            self.close()

    def _serve_landings(self) -> None:
        """Wait for runs on a thread of its own, so that later runs can be launched meanwhile."""
        while self._launched.get():
            try:
                self.land()
            except Exception as error:  # The later runs must still be waited for.
                self._thread_pools.fail(error)
            self._launched.task_done()

    def step(self) -> None:
        action: Any = self.actions.get()
        if self.stopped or self._broken:
            return
        kind = type(action)
        if kind is ev.Launch:
            self.flights.append(self._launch(action.run))
            self._launching = None
            self.land() if self._lands_at_once else self._launched.put(True)
        elif kind is ev.Prepare:
            error, action.run.unfinished = self._prepare(action.run), None
            self._tell(ev.Prepared(self.epoch, error))
        elif kind is ev.Listen:
            self._tell(ev.Listening(self.epoch, self._join(self._listen)))
        elif kind is ev.Connect and self.runner is not None:
            self._tell(ev.Connected(self.epoch, self._join(self.runner.connect)))
        elif kind is ev.Withdraw and self.runner is not None:
            self.runner.withdraw()

    def land(self) -> None:
        """Wait for the oldest launched run to end, and report its outcome to the `Lane`."""
        flight = self._landing = self.flights.popleft()
        run, wait = flight.run, flight.wait
        if isinstance(wait, Failure):
            ended = ev.Ended(self.epoch, wait)
        else:
            try:
                wait()
                if self._ahead is not None and (inherited := run.inherited_error(self._ahead)):
                    raise FailureError(inherited)
            except Exception as error:
                ended = ev.Ended(self.epoch, self._give_up(run, error))
            else:
                began, self._landed = max(run.since, self._landed), perf_counter()
                self.busy += (seconds := self._landed - began)
                self._meter.count(run.program.tally, seconds)
                ended = ev.Ended(self.epoch, None, flight)
        self._landing = None
        # A failed collective run may still hold its devices.
        if not (ended.error and run.program.gated):
            run.unfinished = None
        if not self.flights:
            self._meter.end(self, perf_counter() if ended.error else self._landed)
        if (ahead := self._ahead) is not None:
            for block in run.results:  # Later launches read results from `ahead` until done.
                block.when_done(lambda block: ahead.pop(block, None), self._thread_pools.fail)
        self._tell(ended)

    def _give_up(self, run: HostRun, error: Exception) -> Failure:
        inherited = None if self._ahead is None else run.inherited_error(self._ahead)
        failure = inherited or self._failure(run, error)
        # The other members still wait in this collective, and could mistake a later one for it.
        self._broken |= run.program.gated
        if self._ahead is not None:
            self._ahead.update(dict.fromkeys(run.results, failure))
        return failure

    def close(self) -> None:
        try:
            if self._lander is not None:
                self._launched.put(False)
                self._lander.join()
            self._free()
        finally:
            self.closed.fill([])

    def _free(self) -> None:
        self.keyvalues.close()
        self.flights.clear()
        self._meter.end(self, perf_counter())
        for program in self._programs:
            del program.loaded[self]
        self._ahead = None
        while not self.actions.empty():
            self.actions.get()
        with self._closing:
            if self.runner is not None:
                self.runner.close()
            self.runner = None
        self._host.platform.collect()

    def _listen(self) -> None:
        form, host = self._form, self._host
        name = form.session, form.gang, self.epoch
        rank = form.hosts.index(host.number)
        obtain = functools.partial(host.builds.obtain, self._drain)
        meeting = Meeting(form.members, form.hosts, rank, name, host.ip, self.keyvalues, obtain)
        self.runner = host.platform.runner(meeting)

    def _drain(self) -> None:
        self._launched.join()
        if self.stopped or self._broken:
            raise FailureError(_ENDED)

    def _join(self, step: Callable[[], None]) -> Failure | None:
        try:
            step()
        except Exception as error:
            return explain(error, f"{self._host.name} could not join the other hosts of a program")
        return None

    def _prepare(self, run: HostRun) -> Failure | None:
        try:
            loaded = run.program.loaded.get(self) or self._load(run.program)
            run.device_arguments(loaded, self._ahead)
            loaded.reserve()
        except Exception as error:
            return self._failure(run, error)
        return None

    def _launch(self, run: HostRun) -> Flight:
        run.program.latest[0], self.last_program = run.query, run.program.signature.name
        try:
            loaded = run.program.loaded.get(self) or self._load(run.program)
            arguments = run.device_arguments(loaded, self._ahead)
            if run.fused_loop is not None:
                self._meter.begin(self, perf_counter())
                self._run_all_but_last(run, run.fused_loop, loaded, arguments)
            if run.program.collective:  # XLA may run it to its end inside the launch.
                self._launching = Flight(run, loaded, [], tuple)
            run.since = perf_counter()
            self._meter.begin(self, run.since)
            results, wait = loaded.launch(arguments, run.launch)
        except Exception as error:
            return Flight(run, None, [], self._give_up(run, error))
        if self._ahead is not None:
            made = zip(loaded.results, results, strict=True)
            self._ahead.update(zip(run.results, made, strict=True))
        return Flight(run, loaded, results, wait)

    def _run_all_but_last(
        self, run: HostRun, fused_loop: FusedLoop, loaded: Loaded, arguments: list[DeviceArray]
    ) -> None:
        """Run a program repeatedly on its own results, as `fused_loop` says, but not the last time.

        The arguments for that last run are left in `arguments`.
        """
        flight = self._launching = Flight(run, loaded, [], tuple)
        tally, positions = run.program.tally, range(len(run.results[0].sizes))
        feeds = [(to, at, loaded.parameters[to], loaded.results[at]) for to, at in fused_loop.feeds]
        waits = self._ahead is None or any(to.fit is not at.fit for *_, to, at in feeds)
        for launch in range(run.launch - fused_loop.length + 1, run.launch):
            if self.stopped:
                raise FailureError(_ENDED)
            run.since = perf_counter()
            flight.results, wait = loaded.launch(arguments, launch)
            if waits:
                wait()
            self._meter.count(tally, seconds := perf_counter() - run.since)
            self.busy += seconds
            for to, at, parameter, result in feeds:
                array = flight.results[at]
                if parameter.fit is not result.fit:
                    array = parameter.place([result.view(array, each) for each in positions])
                arguments[to] = array
            flight.results = []

    def _load(self, program: HostProgram) -> Loaded:
        assert self.runner is not None
        began = perf_counter()
        loaded = self.runner.load(program.binary(), program.signature, self._caller(program))
        self._meter.waited(Spent.COMPILATION, began)
        program.loaded[self] = loaded
        self._programs.add(program)
        return loaded

    def _caller(self, program: HostProgram) -> Caller:
        """Returns the function through which `program` calls its host callbacks.

        On an accelerator, the function refuses calls after an abort, since their arguments may then
        be garbage.
        """
        call = program.caller

        def call_unless_aborted(*arguments: Any) -> tuple[Any, ...]:
            if self.halted or self.stopped:
                raise FailureError(_ENDED)
            return call(*arguments)

        return call_unless_aborted if self._host.platform.ordered else call

    def _failure(self, run: HostRun, error: Exception) -> Failure:
        return explain(error, f"{run.program.signature.name} failed on {self._host.name}")
