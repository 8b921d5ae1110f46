"""Finds Gloo's and NCCL's sockets in this process, so that a shutdown can end a collective."""

import contextlib
import os
import socket
import struct
from collections.abc import Collection, Iterator

from byways.base.address import Address

_SO_PEERNAME = 28
_ADDRESS_SIZE = {socket.AF_INET: 16, socket.AF_INET6: 28}


def _own_sockets() -> Iterator[socket.socket]:
    for name in os.listdir("/proc/self/fd"):
        try:
            descriptor = os.dup(int(name))  # A duplicate cannot be closed and reused under us.
        except OSError:
            continue
        try:
            sock = socket.socket(fileno=descriptor)
        except OSError:
            os.close(descriptor)
            continue
        with sock:
            if sock.family in _ADDRESS_SIZE:
                yield sock


def _peer(sock: socket.socket) -> Address:
    """The peer's address. Unlike `getpeername`, this works while the socket is still connecting."""
    raw = sock.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, _ADDRESS_SIZE[sock.family])
    host = raw[4:8] if sock.family == socket.AF_INET else raw[8:24]
    return Address(socket.inet_ntop(sock.family, host), struct.unpack_from(">H", raw, 2)[0])


def listeners() -> set[Address]:
    return {
        Address.of(sock)
        for sock in _own_sockets()
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    }


def bound_to(addresses: Collection[Address]) -> Iterator[socket.socket]:
    """The sockets that listen at these addresses, and the connections that they have accepted."""
    return (sock for sock in _own_sockets() if Address.of(sock) in addresses)


def connections(own: Address, endpoints: Collection[Address]) -> Iterator[socket.socket]:
    """The sockets that this process accepted at address `own`, or opened to one of `endpoints`."""
    with contextlib.suppress(OSError):  # Listing sockets fails if no descriptor is free.
        for sock in _own_sockets():
            matches = False
            with contextlib.suppress(OSError):  # The socket has no peer.
                matches = _peer(sock) in endpoints or Address.of(sock) == own
            if matches:
                yield sock
