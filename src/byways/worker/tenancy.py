"""A worker's time in the service of one lease. When that ends, everything in it is dropped."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from byways.errors import Code, Failure
from byways.link import instructions as ins
from byways.link.blocking import Link
from byways.link.frames import Message
from byways.link.orders import decode_orders
from byways.link.readings import Timings
from byways.worker import shards
from byways.worker.courier import Courier
from byways.worker.formation import Host
from byways.worker.memory import weigh
from byways.worker.platforms import Platform
from byways.worker.porter import Porter
from byways.worker.reach import try_peers
from byways.worker.session import Session
from byways.worker.survey import survey

logger = logging.getLogger(__name__)

_CLOSED = Failure.of(Code.CANCELLED, "the client has left")
_THAW = (
    "import os, sys, time; time.sleep(float(sys.argv[2])); "
    "os.getppid() == int(sys.argv[1]) and os.kill(os.getppid(), int(sys.argv[3]))"
)


class Tenancy:
    def __init__(
        self,
        link: Link,
        attach: ins.Attach,
        platform: Platform,
        ip: str,
        secret: bytes,
        sidecar_python: str = sys.executable,
    ) -> None:
        self.lease = attach.lease
        self._link, self._secret = link, secret
        self._host = Host(platform, attach.name, ip, attach.timeout, self._report, sidecar_python)
        self._sessions: dict[int, Session] = {}
        self._closed_sessions: set[int] = set()
        self._couriers: dict[int, Courier] = {}
        self._bulk_links: dict[Link, str] = {}
        self._lock = threading.Lock()
        self.ended = threading.Event()
        self._handlers: dict[type, Callable[[Any], None]] = {
            ins.Ping: self._ping,
            ins.Peers: self._peers,
            ins.Lost: self._lost,
            ins.Measure: self._measure,
            ins.Weigh: lambda order: self._report(weigh(order, self._sessions)),
            ins.Reach: self._reach,
            ins.Sabotage: self._sabotage,
            ins.CloseSession: lambda order: self._close_session(order.session),
        }

    def end(self) -> None:
        """From any thread."""
        self._link.interrupt()

    def dispatch(self) -> None:
        """Follow the proxy's instructions until its link closes."""
        try:
            self._report(ins.Attached())
            while True:
                self._follow(self._link.receive(decode_orders))
        finally:
            with self._lock:
                self.ended.set()
                links = list(self._bulk_links)
            for link in (self._link, *links):
                link.interrupt()
            for courier in self._couriers.values():
                courier.close()
            for number in list(self._sessions):
                self._close_session(number)

    def _follow(self, orders: list[Any]) -> None:
        for order in orders:
            if not isinstance(order, ins.Scoped):
                self._handlers[type(order)](order)
            elif session := self._sessions.get(order.session) or self._open(order.session):
                try:
                    session.handlers[type(order)](order)
                except Exception as error:
                    context = f"{self._host.name} could not follow {type(order).__name__}"
                    logger.exception(context)
                    self._report(ins.Crashed(order.session, Failure.from_exception(error, context)))
                    self._close_session(order.session)

    def serve_bulk(self, link: Link, sender: str) -> None:
        with self._lock:
            if self.ended.is_set():
                return
            self._bulk_links[link] = sender
        if not sender:
            self._host.switchboard.connect(link)
        try:
            Porter(link, self._host, self._sessions, self._open).serve()
        finally:
            with self._lock:
                del self._bulk_links[link]

    def _report(self, *messages: Message) -> None:
        with contextlib.suppress(OSError):  # The dispatch thread notices, and ends the tenancy.
            self._link.send(*messages)

    def _report_with_timings(self, message: Message) -> None:
        """They never travel alone, so they wake nobody."""
        if histograms := self._host.meter.take():
            self._report(Timings(histograms), message)
        else:
            self._report(message)

    def _open(self, number: int) -> Session | None:
        """A peer's bytes may come before our first instruction, or after our last."""
        with self._lock:
            if self.ended.is_set() or number in self._closed_sessions:
                return None
            if number not in self._sessions:
                self._sessions[number] = Session(number, self._host, self._courier)
            return self._sessions[number]

    def _close_session(self, number: int) -> None:
        with self._lock:
            self._closed_sessions.add(number)
            session = self._sessions.pop(number, None)
        if session is not None:
            session.close(_CLOSED)
            for courier in self._couriers.values():
                courier.forget(number)

    def _courier(self, seat: int) -> Courier:
        if seat not in self._couriers:
            self._couriers[seat] = Courier(
                seat,
                lambda address: Link.dial(address, self._secret, self._host.timeout),
                self.lease,
                self._report,
                self._host.name,
                self._host.meter,
            )
        return self._couriers[seat]

    def _ping(self, _: ins.Ping) -> None:
        self._report_with_timings(ins.Pong())
        self._host.platform.collect()
        shards.pool.age()
        for session in list(self._sessions.values()):
            session.inspect()

    def _peers(self, order: ins.Peers) -> None:
        for seat, address, lease in order.seats:
            self._courier(seat).locate(address, lease)

    def _lost(self, order: ins.Lost) -> None:
        seats = set(order.seats)
        for seat in seats & self._couriers.keys():
            self._couriers.pop(seat).close()
        with self._lock:
            links = [link for link, sender in self._bulk_links.items() if sender == order.lease]
        for link in links:
            link.interrupt()
        for session in list(self._sessions.values()):
            session.lose(seats, order.error)

    def _measure(self, order: ins.Measure) -> None:
        by_number = self._sessions.copy()
        sessions = by_number.values()
        self._report_with_timings(
            ins.Usage(
                order.token,
                sum(session.bytes_in_use() for session in sessions),
                sum(len(session.blocks) for session in sessions),
                sum(not lane.over for session in sessions for lane in session.lanes.values()),
                survey(order.holdings, by_number),
            )
        )

    def _reach(self, order: ins.Reach) -> None:
        arguments = order, self.lease, self._secret, self._report
        threading.Thread(target=try_peers, args=arguments, name="reach", daemon=True).start()

    def _sabotage(self, order: ins.Sabotage) -> None:
        logger.warning("%s on request", "freezing" if order.freeze else "dying")
        thawer = None
        if order.freeze and order.thaw_after is not None:
            arguments = map(str, (os.getpid(), order.thaw_after, int(signal.SIGCONT)))
            thawer = subprocess.Popen([sys.executable, "-ISc", _THAW, *arguments])
        signal.raise_signal(signal.SIGSTOP if order.freeze else signal.SIGKILL)
        if thawer is not None:
            thawer.kill()
            thawer.wait()
