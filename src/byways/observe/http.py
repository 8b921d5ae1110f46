"""A small HTTP/1.1 server for the proxy's routes, which takes one request per connection.

h11 is imported with the first request, so that a proxy starts without it.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, cast

from byways.base.address import Address, is_loopback
from byways.base.errors import BywaysError, Code, FailureError, refusal

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 << 10
_DEADLINE_SECONDS = 30.0
_ALWAYS = {
    "Connection": "close",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
}
_STATUSES = {
    Code.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    Code.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    Code.UNIMPLEMENTED: HTTPStatus.NOT_FOUND,
    Code.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
}


@dataclass(frozen=True)
class Request:
    """An HTTP request, with the addresses of both ends of its connection."""

    method: str
    path: str
    headers: Mapping[bytes, bytes]
    """The request's headers, by their names in lower case."""
    body: bytes
    peer: Address
    own: Address

    @property
    def token(self) -> bytes | None:
        return self.headers.get(b"authorization", b"").removeprefix(b"Bearer ") or None

    def json(self) -> Any:
        # A web page cannot send this content type to another site without asking first.
        kind = self.headers.get(b"content-type", b"").partition(b";")[0]
        if kind.strip().lower() != b"application/json":
            raise refusal("send the request as application/json")
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError) as error:
            raise refusal(f"the request is not JSON: {error}") from None

    @property
    def host(self) -> Address | None:
        """The address in the request's Host header, or None if that is unreadable."""
        try:
            return Address.parse(self.headers.get(b"host", b"").decode("ascii", "replace"), 80)
        except BywaysError:
            return None

    @property
    def names_loopback(self) -> bool:
        return (host := self.host) is not None and is_loopback(host.host)

    def check_host_is_loopback(self) -> None:
        """Refuse the request unless its Host header names a loopback address.

        This stops DNS rebinding, in which a web page points its own name at this machine.
        """
        if not self.names_loopback:
            raise refusal("address this proxy as localhost or 127.0.0.1", Code.PERMISSION_DENIED)


@dataclass(frozen=True)
class Response:
    """An HTTP response: its body, content type and status."""

    body: bytes
    content_type: str
    status: HTTPStatus = HTTPStatus.OK

    @classmethod
    def json(cls, content: dict[str, Any], status: HTTPStatus = HTTPStatus.OK) -> "Response":
        return cls(json.dumps(content).encode(), "application/json", status)


class HttpConnection(asyncio.Protocol):
    """Reads one HTTP request from a connection, answers it with `serve`, and closes."""

    def __init__(self, serve: Callable[[Request], Coroutine[Any, Any, Response]]) -> None:
        import h11

        self._serve, self._http = serve, h11.Connection(h11.SERVER, MAX_REQUEST_BYTES)
        self._size, self._opening = 0, b""
        self._head: h11.Request | None = None
        self._body = b""
        self._task: asyncio.Task[Response] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(_DEADLINE_SECONDS, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        if self._task is not None:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        import h11

        if self._task is not None or self._transport.is_closing():
            return
        self._size, self._opening = self._size + len(data), (self._opening + data[:3])[:3]
        if self._size > MAX_REQUEST_BYTES or not self._opening.isupper():
            return self._transport.abort()
        self._http.receive_data(data)
        try:
            while (event := self._http.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    self._head = event
                elif isinstance(event, h11.Data):
                    self._body += event.data
                else:
                    return self._begin()
        except h11.RemoteProtocolError:  # The error's text may quote a token.
            text = "the request is not valid HTTP/1.1: check its first line, Host and length"
            self._send(Response.json({"error": text}, HTTPStatus.BAD_REQUEST))

    def _begin(self) -> None:
        assert self._head is not None
        method, path = self._head.method.decode(), self._head.target.decode().partition("?")[0]
        headers = dict(reversed(self._head.headers))  # Of repeated headers, the first counts.
        peer, own = (self._transport.get_extra_info(end) for end in ("peername", "sockname"))
        if peer is None or own is None:  # The client has disconnected.
            return self._transport.abort()
        request = Request(method, path, headers, self._body, Address(*peer[:2]), Address(*own[:2]))
        self._task = asyncio.create_task(self._answer(request))
        self._task.add_done_callback(self._answered)

    async def _answer(self, request: Request) -> Response:
        try:
            return await self._serve(request)
        except FailureError as error:
            status = _STATUSES.get(Code(error.failure.code), HTTPStatus.BAD_REQUEST)
            return Response.json({"error": error.failure.message}, status)
        except Exception:
            logger.exception("failed on a request for %r", request.path)
            content = {"error": "the proxy failed on this request: see its log"}
            return Response.json(content, HTTPStatus.INTERNAL_SERVER_ERROR)

    def _answered(self, task: asyncio.Task[Response]) -> None:
        if not (task.cancelled() or self._transport.is_closing()):
            self._send(task.result())

    def _send(self, response: Response) -> None:
        import h11

        status, body = response.status, response.body
        fields = {"Content-Type": response.content_type, "Content-Length": str(len(body))} | _ALWAYS
        head = h11.Response(status_code=status, reason=status.phrase, headers=[*fields.items()])
        data = self._http.send(head)
        if self._head is None or self._head.method != b"HEAD":
            data += self._http.send(h11.Data(body))
        self._transport.write(data)
        self._transport.close()
