"""Connects the relay to the proxy, and after a drop retries for the proxy's `--detach-timeout`."""

import asyncio
import concurrent.futures
import socket
from collections.abc import Callable
from dataclasses import dataclass

from byways.base.address import Address
from byways.base.errors import BywaysError, FailureError, LinkError
from byways.base.threads import Threads
from byways.client.own_weight import own_weight
from byways.protocol.relay import Hello, Purpose, Welcome
from byways.transport import admission
from byways.transport.aio_handshake import Opening
from byways.transport.aio_retry import retry
from byways.transport.relay_link import RelayLink
from byways.transport.retry import Backoff
from byways.transport.sockets import tune

DIAL_SECONDS = 10.0
_OPENING_SECONDS = 30.0
_LONGEST_PAUSE = 1.0
_TICK_SECONDS = 1.0


class GoneError(BywaysError):
    """The link has ended for good, so waiting will not bring its sessions back."""


@dataclass(frozen=True)
class Route:
    """How a relay reaches its proxy: a function that connects, and the token to present."""

    name: str
    """The proxy's name in messages to the user."""
    dial: Callable[[], socket.socket]
    """Connects to the proxy, and may block. Raises `GoneError` if it knows that the proxy ended."""
    token: str | None

    @classmethod
    def to(cls, address: Address, token: str | None) -> "Route":
        return cls(str(address), lambda: socket.create_connection(address, DIAL_SECONDS), token)


class Uplink:
    """Keeps the relay connected to the proxy, and resumes the link after each drop."""

    def __init__(self, route: Route, link: RelayLink, tell: Callable[[str], None]) -> None:
        self._route, self._link, self._tell = route, link, tell
        self._welcome, self._direct = Welcome(), False
        self._breaks: asyncio.Queue[str] = asyncio.Queue()
        link.on_break = self._breaks.put_nowait

    async def keep(self) -> None:
        """Connect to the proxy, and reconnect after every drop. This returns only by raising.

        It raises the first connection's error if that fails, or `GoneError` once the proxy is gone.
        """
        loop, name = asyncio.get_running_loop(), self._route.name
        await self._connect()
        while True:
            try:
                reason = await asyncio.wait_for(self._breaks.get(), _TICK_SECONDS)
            except TimeoutError:
                self._link.tick(_TICK_SECONDS, self._welcome.silence)
                continue
            if self._link.closed:
                raise GoneError("it has stopped")
            began, patience = loop.time(), self._welcome.detach_timeout
            self._tell(
                f"the link to {name} has dropped ({reason}). Nothing is lost: calls wait for up "
                f"to {patience:g} s while it is made again"
            )
            await self._reconnect(patience)
            self._tell(f"the link to {name} is back, after {loop.time() - began:.0f} s")

    async def _reconnect(self, patience: float) -> None:
        backoff = Backoff(patience, DIAL_SECONDS + _OPENING_SECONDS, _LONGEST_PAUSE)

        async def attempt() -> None:
            try:
                await self._connect()
            except GoneError:
                raise
            except FailureError as error:
                raise GoneError(str(error)) from None
            # A server that is not the proxy may be a captive portal, so keep trying.
            except BywaysError as error:
                raise LinkError(str(error)) from None

        def pause_after(error: OSError, elapsed: float) -> float:
            if self._direct and isinstance(error, ConnectionRefusedError):
                raise GoneError("its port refuses connections, so it has ended") from None
            if backoff.spent:
                text = f"it could not be reached within its --detach-timeout ({error})"
                raise GoneError(text) from None
            return backoff.pause_after(elapsed)

        await retry(attempt, pause_after)

    async def _connect(self) -> None:
        sock, opening, link = await self._dial(), Opening(), self._link
        own = None if sock.family == socket.AF_UNIX else str(Address.of(sock))

        def hello() -> Hello:
            return Hello(Purpose.RELAY, self._welcome.ticket, link.stream.received, own_weight())

        tune(sock)
        await asyncio.get_running_loop().create_connection(lambda: opening, sock=sock)
        try:
            async with asyncio.timeout(_OPENING_SECONDS):
                steps = admission.ask_in(self._route.name, self._route.token, hello)
                self._welcome = await opening.follow(steps)
            self._direct = self._welcome.peer == own
            link.take_over(opening, self._welcome.received)
        except BaseException:
            opening.transport.abort()
            raise

    async def _dial(self) -> socket.socket:
        """Open a socket to the proxy, on a new thread: asyncio's own threads would delay exit."""
        future = concurrent.futures.Future[socket.socket]()
        future.set_running_or_notify_cancel()
        dialing = Threads(future.set_exception)
        dialing.start("byways-dial", lambda: future.set_result(self._route.dial()))
        return await asyncio.wrap_future(future)
