"""Just enough HTTP/1.1 for JSON routes: one small request a connection."""

import asyncio
import email.parser
import json
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from email.message import Message
from http import HTTPStatus
from typing import Any, cast

from byways.errors import BywaysError, Code, FailureError, refusal
from byways.link.address import Address, is_loopback

MAX_REQUEST_BYTES = 64 << 10
_DEADLINE_SECONDS = 30.0
_STATUSES = {
    Code.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    Code.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    Code.UNIMPLEMENTED: HTTPStatus.NOT_FOUND,
    Code.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Message
    body: bytes
    peer: Address
    own: Address

    @property
    def token(self) -> bytes | None:
        value = str(self.headers.get("Authorization", "")).removeprefix("Bearer ")
        return value.encode(errors="replace") or None

    def json(self) -> Any:
        # A web page cannot send this content type to another site without asking first.
        if self.headers.get_content_type() != "application/json":
            raise refusal("send the request as application/json")
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError) as error:
            raise refusal(f"the request is not JSON: {error}") from None

    def check_host_is_loopback(self) -> None:
        """Keeps out a web page that has pointed its own name at this machine."""
        try:
            local = is_loopback(Address.parse(str(self.headers.get("Host", "")), 80).host)
        except BywaysError:
            local = False
        if not local:
            raise refusal("address this proxy as localhost or 127.0.0.1", Code.PERMISSION_DENIED)


class HttpConnection(asyncio.Protocol):
    def __init__(self, serve: Callable[[Request], Coroutine[Any, Any, dict[str, Any]]]) -> None:
        self._serve, self._data = serve, b""
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(_DEADLINE_SECONDS, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()

    def data_received(self, data: bytes) -> None:
        if self._task is not None:
            return
        self._data += data
        if len(self._data) > MAX_REQUEST_BYTES or not self._data[:3].isupper():
            return self._transport.abort()
        head, complete, body = self._data.partition(b"\r\n\r\n")
        if not complete:
            return
        line, _, fields = head.partition(b"\r\n")
        headers = email.parser.BytesHeaderParser().parsebytes(fields)
        try:
            method, target, _ = line.decode().split()
            if len(body) < int(str(headers.get("Content-Length", 0))):
                return
            ends = (self._transport.get_extra_info(end) for end in ("peername", "sockname"))
            peer, own = (Address(*end[:2]) for end in ends)
        except (ValueError, TypeError):
            return self._transport.abort()
        request = Request(method, target.partition("?")[0], headers, body, peer, own)
        self._task = asyncio.create_task(self._answer(request))

    async def _answer(self, request: Request) -> None:
        try:
            status, content = HTTPStatus.OK, await self._serve(request)
        except FailureError as error:
            status = _STATUSES.get(Code(error.failure.code), HTTPStatus.BAD_REQUEST)
            content = {"error": error.failure.message}
        body = json.dumps(content).encode()
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        if not self._transport.is_closing():
            self._transport.write(head.encode() + body)
            self._transport.close()
