"""Calling a proxy's HTTP routes."""

import contextlib
import functools
import json
import os
import socket
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from byways.base.address import PROXY_PORT, Address, is_loopback
from byways.base.errors import BywaysError, FailureError
from byways.protocol.relay import Hello, Purpose
from byways.transport import admission

_TIMEOUT_SECONDS = 10.0

Dial = Callable[[], socket.socket]
Ask = Callable[[str, Any], dict[str, Any]]
"""The function `call`, bound to one proxy, so that it takes only the path and the body."""


class RefusedError(BywaysError):
    """The proxy refused a request. `status` is the HTTP status code."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def target_address(target: str | None) -> Address:
    """The address of the proxy to contact.

    That is `target` if given, else `JAX_BACKEND_TARGET`, else where `byways up` listens by default.
    """
    return Address.parse(target or os.environ.get("JAX_BACKEND_TARGET") or "127.0.0.1", PROXY_PORT)


def _open(target: Address, token: str | None, dial: Dial) -> tuple[socket.socket, str | None]:
    """Connect to the proxy. Returns the socket, and the token if the request has to carry it."""
    if admission.is_own_relay(target):
        token = None
    if token and not admission.tls_is_off():
        try:
            return admission.enter(dial(), target, token, Hello(Purpose.HTTP)), None
        except FailureError as error:
            raise RefusedError(str(error), HTTPStatus.UNAUTHORIZED) from None
        except admission.UnableError:
            if not is_loopback(target.host):
                raise
    return dial(), token


def call(
    target: Address, token: str | None, path: str, body: Any = None, dial: Dial | None = None
) -> dict[str, Any]:
    """GET `path` from the proxy at `target`, or POST `body` to it, and return its JSON answer.

    `dial` opens the socket in place of a direct connection, such as through a tunnel.
    """
    import http.client  # Imported late, since most commands never call a proxy.

    dial = dial or functools.partial(socket.create_connection, target, _TIMEOUT_SECONDS)
    headers = {"Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    try:
        with contextlib.closing(http.client.HTTPConnection(*target)) as connection:
            connection.sock, token = _open(target, token, dial)
            if token:
                headers["Authorization"] = f"Bearer {token}"
            connection.request("GET" if data is None else "POST", path, data, headers)
            with connection.getresponse() as response:
                content = json.load(response)
    except OSError as error:
        raise BywaysError(
            f"no cluster answers at {target} ({error}). To reach a workload, put `byways connect "
            "NAME --` before this command. Otherwise start a cluster with `byways up`, or name one "
            "with --target or JAX_BACKEND_TARGET"
        ) from None
    except (http.client.HTTPException, ValueError):
        content = None
    if not isinstance(content, dict):
        raise BywaysError(f"what listens at {target} is not a Byways proxy: check the port")
    if response.status != http.client.OK:
        text = content.get("error", f"{target} answered {response.status}")
        raise RefusedError(text, response.status)
    return content
