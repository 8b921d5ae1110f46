"""Listening, and the socket options that every link wants."""

import contextlib
import errno
import os
import socket
from typing import Any

from byways.base.address import Address, is_loopback
from byways.base.errors import BywaysError

LISTENER_VARIABLE = "BYWAYS_LISTEN_FD"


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
    """Return the listening socket inherited from the launcher, or else listen anew at `address`.

    A launcher binds the port early, so that other processes can dial before this one has started.
    """
    descriptor = os.environ.pop(LISTENER_VARIABLE, None)
    if descriptor is None:
        return listen(address)
    sock = socket.socket(fileno=int(descriptor))
    sock.set_inheritable(False)
    return sock


def unpace(sock: Any) -> None:
    """Switch a loopback socket to TCP Reno, since BBR's pacing only slows bulk bytes there."""
    with contextlib.suppress(OSError, AttributeError):  # Clients need not be on Linux.
        if sock.family != socket.AF_UNIX and is_loopback(sock.getsockname()[0]):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def tune(sock: Any, timeout: float | None = None) -> None:
    """Send without delay, and have the kernel give up on a silent network after `timeout`."""
    if sock is None or sock.family == socket.AF_UNIX:  # Only TCP sockets have these options.
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if timeout is not None:
        probe = max(int(timeout / 3), 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout * 1000))
