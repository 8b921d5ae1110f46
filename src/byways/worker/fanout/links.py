"""The connections of a forwarder: a worker that passes the proxy's instructions on to a group.

A thread reads each of the proxy's two links, and one event loop serves the links to the group's
members. So a member that stops reading delays no instruction for the others.
"""

import asyncio
import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

from byways.base.address import Address
from byways.base.errors import LinkError
from byways.protocol import fanout
from byways.protocol.bulk import decode_bulk
from byways.protocol.instructions import Carry
from byways.protocol.messages import Decoder, Message
from byways.transport.aio_stream import DialedLink
from byways.transport.blocking_stream import StreamLink
from byways.transport.fallback_routes import FallbackRoutes
from byways.transport.stream import EndedError
from byways.worker.fanout.forwarder import Forwarder

logger = logging.getLogger(__name__)

_WINDOW_BYTES = 8 << 20
_OWED_BYTES = 64 << 10
_RETRY_SECONDS = 0.25


def acknowledge_if_due(link: StreamLink) -> None:
    """Acknowledge the bytes received on `link`, once enough of them are unacknowledged.

    Acknowledgements usually ride with other messages, but a fan-out link sends too few.
    """
    if link.stream.owed >= _OWED_BYTES:
        link.acknowledge()


class _MemberLink(DialedLink):
    """A connection to a worker that this one forwards instructions to.

    It redials for ever, since only the proxy may decide that a worker is lost.
    """

    def __init__(
        self,
        index: int,
        address: Address,
        secret: bytes,
        decode: Decoder,
        timeout: float,
        fallback_routes: FallbackRoutes,
    ) -> None:
        super().__init__(address, secret, decode, timeout)
        self._index, self._fallback_routes, self._direct = index, fallback_routes, True

    async def _connect(self, seconds: float) -> None:
        self._direct = True
        while True:
            try:
                await super()._connect(seconds)
            except EndedError:
                raise
            except OSError:
                self._direct, seconds = not self._direct, self._timeout
                await asyncio.sleep(_RETRY_SECONDS * self._direct)
            else:
                break
        if not self._direct:
            logger.warning("cannot reach %s, so its instructions go by the proxy", self._address)

    async def _dial(self, protocol: asyncio.BaseProtocol) -> None:
        if self._direct:
            return await super()._dial(protocol)
        sock = await self._fallback_routes.open(self._index)
        await asyncio.get_running_loop().create_connection(lambda: protocol, sock=sock)


class ForwarderLinks:
    """The connections over which this worker passes the proxy's instructions on to other workers.

    Call `run` on one thread, and `serve` on the thread of each connection from the proxy.
    """

    def __init__(self, opening: fanout.Forwarder, secret: bytes, timeout: float) -> None:
        self._opening, self._secret, self._timeout = opening, secret, timeout
        self._loop = asyncio.new_event_loop()
        self._proxy: StreamLink | None = None
        self._started, self._room = threading.Event(), threading.Event()
        self._heard, self._ended = asyncio.Event(), asyncio.Event()
        self._errors: list[BaseException] = []

    def run(self) -> None:
        """Forward until `end` is called. Raises if instructions can no longer be passed on."""
        self._loop.set_exception_handler(self._fail)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._forward())
        finally:
            self._started.set()
            self._room.set()
        if self._errors:
            raise self._errors[0]

    def end(self) -> None:
        """Make `run` return. Any thread may call this."""
        with contextlib.suppress(LinkError):
            self._call(self._ended.set)

    def serve(self, link: StreamLink, bulk: bool) -> None:
        """Read a link from the proxy until it ends, which raises `OSError`."""
        self._started.wait()
        if not bulk:
            self._proxy = link
            self._call(self._heard.set)
        while True:
            messages = link.receive(fanout.decode_spread if bulk else fanout.decode_to_forwarder)
            if bulk:
                self._room.clear()
            self._call(self._spread if bulk else self._hear, messages, link.read(link.payload_size))
            if bulk:
                self._room.wait()
            acknowledge_if_due(link)

    def _call(self, function: Callable[..., object], *arguments: Any) -> None:
        try:
            self._loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:
            raise LinkError("the fan-out group has ended") from None

    # The rest runs in the loop.

    async def _forward(self) -> None:
        lease, self._fallback_routes = self._opening.lease, FallbackRoutes(self._tell)
        members = self._links(fanout.Follow(lease), fanout.decode_from_member)
        self._bulk = self._links(Carry(lease, lease), decode_bulk)
        self._forwarder = Forwarder(members, self._bulk, self._tell)
        for index, (link, bulk) in enumerate(zip(members, self._bulk, strict=True)):
            link.on_messages = functools.partial(self._hear_member, index)
            bulk.on_messages = self._look_for_room
        self._started.set()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._keep(link)) for link in (*members, *self._bulk)]
                await self._ended.wait()
                for task in tasks:
                    task.cancel()
        finally:
            self._fallback_routes.close()
            # One more iteration of the loop lets the connections close their sockets.
            await asyncio.sleep(0)

    def _links(self, first: Message, decode: Decoder) -> list[_MemberLink]:
        # A silent route is given up early, to leave most of the timeout for the other route.
        seconds, links = max(self._timeout / 3, 1.0), []
        for index, address in enumerate(self._opening.members):
            links.append(
                _MemberLink(index, address, self._secret, decode, seconds, self._fallback_routes)
            )
            links[-1].send(first)
        return links

    async def _keep(self, link: _MemberLink) -> None:
        await self._heard.wait()
        try:
            await link.open()
            await link.keep()
        except OSError:
            await asyncio.sleep(self._timeout)  # If the member has left, the proxy reports that.
            raise

    def _fail(self, _: object, context: dict[str, Any]) -> None:
        if "handle" in context:  # One of our callbacks raised, as opposed to a broken connection.
            self._errors.append(context["exception"])
            self._ended.set()

    def _tell(self, *messages: Message) -> None:
        assert self._proxy is not None
        with contextlib.suppress(OSError):  # The lease is ending.
            self._proxy.send(*messages)

    def _hear(self, messages: list[fanout.ToForwarder], payload: bytes) -> None:
        for message in messages:
            if isinstance(message, fanout.FallbackRoute):
                self._fallback_routes.hear(message)
            else:
                self._forwarder.hear(message, payload)

    def _hear_member(self, index: int, answers: list[Any], _: object) -> None:
        self._forwarder.hear_member(index, answers)

    def _spread(self, messages: list[fanout.Spread], payload: bytes) -> None:
        self._forwarder.spread(messages[0], payload)
        self._look_for_room()

    def _look_for_room(self, *_: object) -> None:
        if all(link.stream.retained < _WINDOW_BYTES for link in self._bulk):
            self._room.set()
