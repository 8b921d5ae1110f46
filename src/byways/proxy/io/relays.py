"""Admits relays, and keeps a relay's sessions alive while it is disconnected."""

import asyncio
import dataclasses
import logging
import secrets
from collections.abc import Callable

from byways.base.address import Address
from byways.base.errors import Code, Failure, FailureError, refusal
from byways.ifrt.grpc import Rpc
from byways.protocol.relay import Hello, Purpose, Welcome
from byways.proxy.core.proxy import Proxy
from byways.proxy.io.access import Access, monitor_refusal
from byways.proxy.io.relayed import Relayed
from byways.transport import admission
from byways.transport.aio_handshake import Opening

logger = logging.getLogger(__name__)

_OPENING_SECONDS = 30.0
_SILENCE_SECONDS = 10.0
"""The seconds of silence after which a relay's connection counts as broken. Reconnecting is cheap,
so this is much shorter than the client timeout."""


class Relays:
    """All the relays that the proxy has admitted, whether connected or awaited."""

    def __init__(
        self,
        proxy: Proxy,
        access: Access,
        serve: Callable[[Rpc], None],
        protocol_for: Callable[[bytes, Access], asyncio.Protocol],
        after: Callable[[], None],
        client_timeout: float,
        detach_timeout: float,
    ) -> None:
        self._proxy, self._access, self._serve, self._after = proxy, access, serve, after
        self._protocol_for, self._detach_timeout = protocol_for, detach_timeout
        self._silence = min(client_timeout, _SILENCE_SECONDS)
        self._by_ticket: dict[bytes, Relayed] = {}
        self._detached: dict[Relayed, float] = {}
        """For each disconnected relay, the seconds since it lost its connection."""
        self._openings: set[asyncio.Task[None]] = set()

    def admit(self, transport: asyncio.Transport, first_bytes: bytes) -> None:
        transport.set_protocol(opening := Opening())
        opening.connection_made(transport)
        task = asyncio.create_task(self._admit(opening, first_bytes))
        self._openings.add(task)
        task.add_done_callback(self._openings.discard)

    def tick(self, elapsed: float) -> None:
        for ticket, relayed in list(self._by_ticket.items()):
            relayed.link.tick(elapsed, self._silence)
            if relayed in self._detached:
                self._note(relayed, self._detached[relayed] + elapsed)
                if self._detached[relayed] > self._detach_timeout:
                    waited = f"--detach-timeout ({self._detach_timeout:g} s)"
                    self._end(ticket, f"its relay did not come back within {waited}")

    def close(self) -> None:
        for task in self._openings:
            task.cancel()
        for ticket in list(self._by_ticket):
            self._end(ticket, "the proxy is stopping")

    async def _admit(self, opening: Opening, first_bytes: bytes) -> None:
        ends = [opening.transport.get_extra_info(end) for end in ("peername", "sockname")]
        peer, own = (Address(*(end or ("?", 0))[:2]) for end in ends)
        tokens = list(filter(None, (self._access.token, self._access.monitor)))
        steps = admission.hear_out(first_bytes, tokens)
        try:
            async with asyncio.timeout(_OPENING_SECONDS):
                proved, hello = await opening.follow(steps, is_server=True)
            opening.check()
            try:
                self._welcome(opening, hello, proved, peer, own)
            except FailureError as error:
                opening.transport.write(admission.packed(Welcome(error.failure)))
                raise
        except Exception as error:
            if isinstance(error, FailureError):
                logger.warning("refused client %s: %s", peer, error)
            elif isinstance(error, OSError):
                logger.debug("could not admit %s: %s", peer, error)
            else:
                logger.exception("could not admit %s", peer)
            opening.close()

    def _welcome(
        self, opening: Opening, hello: Hello, proved: str | None, peer: Address, own: Address
    ) -> None:
        access = self._access
        if proved is None:
            access.check(peer, own, None)
        read_only = proved is not None and proved == access.monitor
        if hello.purpose is Purpose.HTTP:
            granted = dataclasses.replace(access, proved=proved) if proved else access
            opening.transport.write(admission.packed(Welcome()))
            opening.transport.set_protocol(protocol := self._protocol_for(b"GET", granted))
            return protocol.connection_made(opening.transport)
        if read_only:
            raise monitor_refusal()
        ticket = hello.ticket or self._open(peer, own)
        if (relayed := self._by_ticket.get(ticket)) is None:
            raise refusal(
                "it no longer has them: it was restarted, or waited longer than its "
                f"--detach-timeout ({self._detach_timeout:g} s)",
                Code.FAILED_PRECONDITION,
            )
        link, relayed.weight = relayed.link, hello.weight
        link.hang_up("the relay has made another")
        times = self._silence, self._detach_timeout
        welcome = Welcome(None, ticket, link.stream.received, *times, str(peer))
        opening.transport.write(admission.packed(welcome))
        link.take_over(opening, hello.received)
        if hello.ticket:
            logger.info("the relay at %s is back", peer)
        self._note(relayed, None)

    def _open(self, peer: Address, own: Address) -> bytes:
        ticket, access = secrets.token_bytes(32), Access(relayed=True)
        relayed = self._by_ticket[ticket] = Relayed(
            peer, own, self._serve, lambda data: self._protocol_for(data, access), self._after
        )
        self._detached[relayed] = 0.0

        def broke(reason: str) -> None:
            if relayed.link.closed:
                return self._end(ticket, None)
            logger.info("keeping the sessions of the relay at %s (%s)", peer, reason)
            self._note(relayed, 0.0)

        relayed.link.on_break = broke
        return ticket

    def _note(self, relayed: Relayed, detached: float | None) -> None:
        if detached is None:
            self._detached.pop(relayed, None)
        else:
            self._detached[relayed] = detached
        for session in relayed.sessions:
            session.detached = detached

    def _end(self, ticket: bytes, reason: str | None) -> None:
        if (relayed := self._by_ticket.pop(ticket, None)) is not None:
            self._detached.pop(relayed, None)
            for session in relayed.sessions:
                self._proxy.close(session, Failure.of(Code.UNAVAILABLE, reason) if reason else None)
            relayed.close()
