"""Network addresses, and the socket options that every link wants."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
from typing import Any, NamedTuple

from byways.errors import BywaysError

PROXY_PORT = 29000
MANAGER_PORT = 29001
WORKER_PORT = 29005
LISTENER_VARIABLE = "BYWAYS_LISTEN_FD"

_ADDRESS = re.compile(r"(?:\w+://)?(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?/?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str, default_port: int) -> "Address":
        match = _ADDRESS.fullmatch(text.strip())
        if match is None or int(match[3] or 0) > 65535:
            raise BywaysError(f"{text!r} is not an address: write HOST or HOST:PORT")
        return cls(match[1] or match[2], int(match[3] or default_port))

    @classmethod
    def of(cls, sock: socket.socket) -> "Address":
        return cls(*sock.getsockname()[:2])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise BywaysError(
                f"port {address.port} is in use on {address.host}: stop what listens there, or "
                "choose another with --port (0 takes any free one)"
            ) from None
        raise BywaysError(f"cannot listen on {address}: {error}") from None


def inherit_or_listen(address: Address) -> socket.socket:
    """A launcher binds first and passes the socket on, so that roles start side by side."""
    descriptor = os.environ.pop(LISTENER_VARIABLE, None)
    if descriptor is None:
        return listen(address)
    sock = socket.socket(fileno=int(descriptor))
    sock.set_inheritable(False)
    return sock


def unpace(sock: Any) -> None:
    """Loopback has no congestion, and where BBR is the default, its timers slow bulk bytes."""
    with contextlib.suppress(OSError, AttributeError):  # Clients need not be on Linux.
        if sock.family != socket.AF_UNIX and is_loopback(sock.getsockname()[0]):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def tune(sock: Any, timeout: float | None = None) -> None:
    """Send without delay, and have the kernel give up on a silent network after `timeout`."""
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if timeout is not None:
        probe = max(int(timeout / 3), 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout * 1000))
